"""`attnx doctor`, and the pages that are generated from the same declarations."""

import json

import pytest

from attnx._core.device import find_device
from attnx._routing import registry
from attnx._tools.cli import main
from attnx.backends.flash.advice import advice_for
from docs import generate
from tests.backends.flash.builds import flash2_files, installed

NO_FLASH = ("--assume", "flash=none")


@pytest.fixture
def doctor(capsys):
    def run(*flags):
        assert main(["doctor", *flags]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def state_of(name, report):
    return next(backend for backend in report["backends"] if backend["name"] == name)


def test_it_accounts_for_every_backend_on_this_machine(doctor):
    report = doctor("--json")
    names = [backend["name"] for backend in report["backends"]] + report["other_devices"]
    assert sorted(names) == sorted(registry.backends())
    assert state_of("math", report)["problem"] is None
    assert report["device"]["arch"] in doctor()


@pytest.mark.parametrize(
    ("device", "wanted", "unwanted"),
    [
        ("gfx1100", ["export FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE", "BUILD_TARGET=rocm"], "GPU_ARCHS"),
        ("gfx90a", ["GPU_ARCHS=gfx90a BUILD_TARGET=rocm"], "flash-attn-4"),
        ("sm_89", ["FLASH_ATTN_CUDA_ARCHS=80 pip install"], "rocm"),
        ("sm_90", ['pip install "flash-attn-4'], "GPU_ARCHS"),
        ("sm_75", ["No flash-attn build needs installing"], "pip install"),
    ],
)
def test_it_gives_the_command_for_a_card(doctor, device, wanted, unwanted):
    printed = doctor("--device", device, *NO_FLASH)
    assert all(words in printed for words in wanted)
    assert unwanted not in printed


@pytest.mark.parametrize(
    "arch", ["sm_80", "sm_90", "sm_103", "sm_110", "sm_121", "gfx90a", "gfx950", "gfx1151"]
)
def test_following_the_advice_settles_it(doctor, arch):
    advice = advice_for(find_device(arch), "13.0")
    report = doctor("--device", arch, "--json", "--assume", f"{advice.backend}={advice.version}")
    assert state_of(advice.backend, report)["problem"] is None
    assert report["install"] is None


@pytest.mark.parametrize(("version", "applies"), [("2.7.4.post1", True), ("2.8.3.post2", False)])
def test_it_lists_the_faults_of_the_version(doctor, version, applies):
    flags = ("--device", "gfx1100", "--assume", f"flash.amd_triton={version}")
    assert ("avoided: the backward ignores ALiBi" in doctor(*flags)) == applies
    assert (doctor(*flags, "--json")["install"] is not None) == applies


def test_too_old_a_build_is_not_ready(doctor):
    report = doctor("--device", "sm_80", "--json", "--assume", "flash.fa2=2.5.8")
    assert "2.7 or later" in state_of("flash.fa2", report)["problem"]


def test_it_shows_the_error_of_a_broken_build(doctor, tmp_path):
    with installed(flash2_files("2.8.3", "raise ImportError('undefined symbol')"), tmp_path):
        report = doctor("--device", "sm_80", "--json")
    assert "undefined symbol" in state_of("flash.fa2", report)["problem"]
    assert report["install"]["backend"] == "flash.fa2"


def test_an_unknown_card_is_an_error(capsys):
    assert main(["doctor", "--device", "voodoo2"]) == 2
    assert "voodoo2" in capsys.readouterr().err


@pytest.mark.parametrize("name", generate.PAGES)
def test_a_generated_page_is_current(name):
    written = (generate.FOLDER / name).read_text(encoding="utf-8")
    assert written == generate.PAGES[name](), "run `python -m docs.generate`"
