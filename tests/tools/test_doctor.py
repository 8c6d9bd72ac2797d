"""`attnx doctor`, and the pages that are generated from the same declarations."""

import importlib.util
import json
import shlex
import subprocess
import sys

import pytest
import torch
from packaging.version import Version

from attnx._core.device import find_device
from attnx._routing import registry
from attnx._tools.cli import main
from attnx.backends.flash.advice import Toolchain, advice_for
from tests.backends.flash.builds import flash2_files, installed

NO_FLASH = ("--assume", "flash=none")
OLDER_TRITON = ("--assume", "triton=3.8.0")


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.13.0")  # the advice depends on it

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
        ("sm_75", ["needs installing"], "pip install"),
    ],
)
def test_it_gives_the_command_for_a_card(doctor, device, wanted, unwanted):
    printed = doctor("--device", device, *NO_FLASH, *OLDER_TRITON)
    assert all(words in printed for words in wanted)
    assert unwanted not in printed


# The lines of 2.8.3.post2's setup.py that the advice has to change.
STANDARD, TARGET = '"-std=c++17"', '"arch=compute_80,code=sm_80"'


@pytest.mark.skipif(sys.platform != "linux", reason="the commands are for Linux")
@pytest.mark.parametrize(
    ("device", "version", "standard", "target"),
    [
        ("sm_80", "2.14.0+cu132", 20, 80),
        ("sm_120", "2.14.0.dev20260801+cu130", 20, 80),
        ("gfx942", "2.16.0+rocm7.2", 20, 80),
        ("sm_87", "2.11.0", 17, 87),
        ("sm_87", "2.15.0a0+git1234abc", 20, 87),
    ],
)
def test_it_edits_the_source_where_the_release_would_not_serve(
    doctor, monkeypatch, tmp_path, device, version, standard, target
):
    monkeypatch.setattr(torch, "__version__", version)
    *_, edit, install = doctor("--device", device, "--json", *NO_FLASH)["install"]["commands"]
    setup = tmp_path / install.split()[-1] / "setup.py"
    setup.parent.mkdir()
    setup.write_text(f"{STANDARD}\n{TARGET}\n")
    subprocess.run(shlex.split(edit), cwd=tmp_path, check=True)
    assert setup.read_text() == f'"-std=c++{standard}"\n"arch=compute_{target},code=sm_{target}"\n'
    assert "FLASH_ATTENTION_FORCE_BUILD=TRUE" in install


@pytest.mark.parametrize(
    ("device", "version"), [("sm_80", "2.13.1"), ("gfx942", "2.9.0"), ("gfx1100", "2.14.0")]
)
def test_it_takes_the_release_as_it_is_elsewhere(doctor, monkeypatch, device, version):
    monkeypatch.setattr(torch, "__version__", version)
    commands = doctor("--device", device, "--json", *NO_FLASH, *OLDER_TRITON)["install"]["commands"]
    assert commands[-1].endswith('"flash-attn>=2.8.3.post2"')


@pytest.mark.parametrize("triton", ["3.9.0", "3.9.0+git1234abc", "3.10.0"])
def test_it_advises_no_build_that_triton_cannot_import(doctor, triton):
    assert (
        doctor("--device", "gfx1100", "--json", *NO_FLASH, "--assume", f"triton={triton}")["install"] is None
    )


@pytest.mark.parametrize(
    ("arch", "family", "wave_size", "shared_kib"),
    [
        ("gfx1250", "CDNA5", 32, 320),
        ("gfx1251", "CDNA5", 32, 320),
        ("gfx1170", "RDNA4m", 32, 64),
        ("gfx90c", "GCN5", 64, 64),
        ("sm_88", "Ampere", 32, 99),
        ("sm_107", "Rubin", 32, 227),
    ],
)
def test_it_knows_the_cards_that_triton_and_llvm_know(doctor, arch, family, wave_size, shared_kib):
    card = doctor("--device", arch, "--json")["device"]
    assert (card["family"], card["wave_size"], card["shared_memory"]) == (
        family,
        wave_size,
        shared_kib * 1024,
    )


@pytest.mark.parametrize(
    "arch", ["sm_80", "sm_90", "sm_103", "sm_110", "sm_121", "gfx90a", "gfx950", "gfx1151"]
)
def test_following_the_advice_settles_it(doctor, arch):
    advice = advice_for(find_device(arch), Toolchain(Version("2.13.0"), "13.0"))
    report = doctor("--device", arch, "--json", "--assume", f"{advice.backend}={advice.version}")
    assert state_of(advice.backend, report)["problem"] is None
    assert report["install"] is None


@pytest.mark.parametrize(("version", "applies"), [("2.7.4.post1", True), ("2.8.3.post2", False)])
def test_it_lists_the_faults_of_the_version(doctor, version, applies):
    flags = ("--device", "gfx1100", "--assume", f"flash.amd_triton={version}", *OLDER_TRITON)
    assert ("flash.amd_triton: the backward ignores ALiBi" in doctor(*flags)) == applies
    assert (doctor(*flags, "--json")["install"] is not None) == applies


def test_the_json_keeps_its_released_keys(doctor):
    report = doctor("--device", "sm_80", "--json", *NO_FLASH)
    backend = state_of("flash.fa2", report)
    for found, keys in [
        (report, "attnx torch device backends other_devices torch_advice install"),
        (report["device"], "kind arch family wave_size shared_memory processors name"),
        (report["install"], "backend version why commands"),
        (backend, "name version problem remedy faults"),
        (backend["faults"][0], "problem versions cure source"),
    ]:
        assert set(keys.split()) <= found.keys()


def test_the_state_and_the_command_come_first(doctor):
    state, install, calls, *_ = doctor("--device", "RTX", "4090", *NO_FLASH, *OLDER_TRITON).split("\n\n")
    assert state.startswith("All would be well on sm_89 (Ada, RTX 4090)")
    assert "needs installing" not in state
    assert install.startswith("Recommended, flash.fa2")
    assert install.endswith('"flash-attn>=2.8.3.post2"')
    assert "training, 4096 tokens sdpa.flash flash.fa2" in " ".join(calls.split())
    assert doctor("--device", "cpu").startswith("All is well on cpu.\n")


@pytest.mark.parametrize(
    ("device", "triton", "takes"),
    [
        ("H100", "3.8.0", ["deterministic"]),
        ("H100", "none", ["4096 tokens", "deterministic", "4096 tokens"]),
        ("MI300X", "3.8.0", ["4096 tokens"]),
        ("RX 7900 XTX", "3.8.0", []),
    ],
)
def test_a_build_is_optional_if_it_would_take_no_common_call(doctor, device, triton, takes):
    flags = ("--device", device, *NO_FLASH, "--assume", f"triton={triton}")
    report, printed = doctor(*flags, "--json"), doctor(*flags)
    taken = [x["call"] for x in report["calls_after_install"] if x["backend"] == report["install"]["backend"]]
    assert [call.rpartition(", ")[2] for call in taken] == takes
    is_optional = "4096 tokens" not in takes
    assert report["install"]["is_optional"] == is_optional
    assert ("needs installing" in printed, "Optional, flash" in printed) == (is_optional, is_optional)


@pytest.mark.parametrize(
    ("flags", "forced", "trouble"),
    [
        ("--device A100 --assume triton=none", "", "triton.short, triton.portable: assumed to be missing"),
        ("--device A100 --assume flash.fa2=2.5.8", "", "2.7 or later"),
        ("--device H100 --assume triton=3.10.0", "", "triton.hopper: is written for Triton"),
        ("--device V100", "", "slow path"),
        ("--device cpu", "flash", "fit no backend (forced to flash)"),
        ("--device cpu", "flush", "ATTNX_BACKEND: Unknown backend 'flush'"),
    ],
)
def test_trouble_comes_first(doctor, monkeypatch, flags, forced, trouble):
    monkeypatch.setenv("ATTNX_BACKEND", forced)
    state = doctor(*flags.split()).partition("\n\n")[0]
    assert state.startswith("Not all is well")
    assert trouble in state


def test_it_prints_no_fault_of_a_missing_build_and_none_that_is_cured(doctor):
    flags = ("--device", "A100", *NO_FLASH)
    dropped_gradient, cured = "the gradient of the lse is dropped", "is_causal with a scale of 0"
    with_build = doctor(*flags, "--assume", "flash.fa2=2.8.3")
    assert dropped_gradient in with_build
    assert dropped_gradient not in doctor(*flags)
    assert cured not in with_build
    assert cured in str(doctor(*flags, "--json"))


def test_too_old_a_build_is_not_ready(doctor):
    report = doctor("--device", "sm_80", "--json", "--assume", "flash.fa2=2.5.8")
    assert "2.7 or later" in state_of("flash.fa2", report)["problem"]


def test_it_shows_the_error_of_a_broken_build(doctor, tmp_path):
    with installed(flash2_files("2.8.3", "raise ImportError('undefined symbol')"), tmp_path):
        report = doctor("--device", "sm_80", "--json")
    assert "undefined symbol" in state_of("flash.fa2", report)["problem"]
    assert "undefined symbol" in report["troubles"][0]
    assert report["install"]["backend"] == "flash.fa2"


@pytest.mark.skipif(importlib.util.find_spec("flash_attn") is not None, reason="a real build would be found")
def test_a_missing_build_is_no_trouble(doctor):
    report = doctor("--device", "sm_80", "--json")
    assert state_of("flash.fa2", report)["problem"] == "flash-attn is not installed"
    assert "flash" not in str(report["troubles"])


def test_an_unknown_card_is_an_error(capsys):
    assert main(["doctor", "--device", "voodoo2"]) == 2
    assert "voodoo2" in capsys.readouterr().err


@pytest.mark.parametrize(("is_here", "verdict"), [(True, "All is well"), (False, "All would be well")])
def test_it_says_whether_apples_gpu_is_only_named(is_here, verdict, doctor, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: is_here)
    assert doctor("--device", "mps").startswith(verdict)
