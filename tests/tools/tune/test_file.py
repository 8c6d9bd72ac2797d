"""The tuning file: its place, its format, and what a damaged, stale or newer one does."""

import json
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import attnx
from attnx._routing import registry, tuned, tuning_file
from tests.tools.tune.support import X, add, of_length, restart, route, tune

VERSION_1 = Path(__file__).parents[2] / "data" / "tuning-v1.json"  # frozen: every release must open it

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def only_warning():
    """Of a new process, which must take the default order."""
    restart()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert route() == route(of_length(33)) == route(is_causal=True) == "usual"
    (warning,) = caught
    return str(warning.message)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda text: text[:-20], "is damaged"),
        (lambda text: b"\0" * len(text), "is damaged"),
        (lambda text: b"\xff" + text, "is damaged"),
        (lambda text: b"[" * 100_000, "is damaged"),
        (lambda text: b"[]", "no format version"),
        (lambda text: text.replace(b'"version": 1', b'"version": true'), "no format version"),
        (lambda text: text.replace(b'"order"', b'"odder"'), "a field is missing"),
        (lambda text: text.replace(b'"quick",', b"7,"), "wrong type"),
        (lambda text: text.replace(b'"version": 1', b'"version": 2'), "has format 2"),
    ],
)
def test_a_damaged_or_newer_file_warns_once_and_is_never_overwritten(file, spoil, problem):
    tune()
    file.write_bytes(content := spoil(file.read_bytes()))
    assert problem in only_warning()
    with pytest.raises(attnx.InvalidInputError, match=problem), attnx.tune():
        pytest.fail("the block must not run in vain")
    assert file.read_bytes() == content


@pytest.mark.parametrize("change", ["attnx is 9", "torch is 9", "backend usual is 9", "backend new is 1.0"])
def test_a_stale_entry_warns_once_and_tuning_again_keeps_it(file, monkeypatch, change):
    tune(), tune(is_causal=True)
    (before,) = tuning_file.read(file)
    owners = {"attnx": (tuned, "VERSION"), "torch": (torch, "__version__")}
    if (name := change.split()[-3]) in owners:
        monkeypatch.setattr(*owners[name], "9")
    elif name == "new":
        add("new", 5.0)
    else:
        registry.backends()[name].version = "9"
    assert f"is stale: {change}" in only_warning()
    tune()
    restart()
    assert route() == "quick"
    assert tuning_file.read(file)[0] == before


def test_the_variable_pins_a_file_or_switches_tuning_off(file, tmp_path, monkeypatch):
    tune()
    monkeypatch.setenv("ATTNX_TUNING_FILE", "off")
    restart()
    assert route() == "usual"
    with pytest.raises(attnx.InvalidInputError, match="is 'off'"):
        tune()
    monkeypatch.setenv("ATTNX_TUNING_FILE", str(file / "below-a-file.json"))
    with pytest.raises(attnx.InvalidInputError, match="cannot be written"):
        tune()
    link, target = tmp_path / "link.json", tmp_path / "target.json"
    monkeypatch.setenv("ATTNX_TUNING_FILE", str(link))
    assert "link.json cannot be read" in only_warning()
    link.symlink_to(target)
    tune(is_causal=True)
    restart()
    assert (route(), route(is_causal=True), link.is_symlink()) == ("usual", "quick", True)


def test_a_version_1_file_is_followed_and_survives_a_merge(file, monkeypatch):
    monkeypatch.setattr(tuned, "device_name", lambda device: "cpu x86_64 AVX2")
    monkeypatch.setattr(tuned, "VERSION", "0.1.0")
    monkeypatch.setattr(torch, "__version__", "2.11.0")
    file.parent.mkdir()
    shutil.copy(VERSION_1, file)
    file.chmod(0o660)
    assert route(is_causal=True) == route(bias=torch.zeros(2, 32, 32), window=(7, None)) == "quick"
    tune()
    merged = json.loads(file.read_text())
    del merged["setups"][1]["calls"]["float32 B~1 H=2/2 L~32 S~32 D=8/8"]
    assert merged == json.loads(VERSION_1.read_text())
    assert file.stat().st_mode & 0o777 == 0o660


def test_concurrent_writers_lose_nothing_and_readers_see_whole_files(file):
    entry = {"order": [], "failed": {}, "shape": [], "milliseconds": {}}

    def write(index):
        tuning_file.add(file, [{"device": str(index % 2), "versions": {}, "calls": {str(index): entry}}])
        return tuning_file.read(file)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(24)))
    assert sorted(int(kind) for setup in tuning_file.read(file) for kind in setup["calls"]) == [*range(24)]


def test_a_file_system_without_locks_is_refused_with_a_remedy(monkeypatch):
    def no_locks(*arguments, **options):
        raise NotImplementedError("no flock")

    monkeypatch.setattr("filelock.FileLock", no_locks)
    with pytest.raises(attnx.InvalidInputError, match=r"no flock.*Name another"):
        tune()


def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    tune()
    before = file.read_bytes()
    with pytest.raises(attnx.InvalidInputError, match="no space left"), attnx.tune():
        route(is_causal=True), monkeypatch.setattr(os, "fsync", full_disk)
    assert (file.read_bytes(), list(file.parent.glob("*.tmp"))) == (before, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_that_an_editor_saved_is_followed_and_merged_into(file, encoding):
    tune()
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    tune(is_causal=True)
    restart()
    assert route() == route(is_causal=True) == "quick"


@pytest.mark.parametrize("content", [b"", b"\n", b" \t\r\n", "".encode("utf-8-sig"), "\r\n".encode("utf-16")])
def test_a_blank_file_has_no_entries_yet(file, content):
    file.parent.mkdir()
    file.write_bytes(content)
    assert route() == "usual"
    tune()
    restart()
    assert route() == "quick"


def edit(file, **fields):
    document = json.loads(file.read_text())
    (entry,) = document["setups"][0]["calls"].values()
    entry.update(fields)
    file.write_text(json.dumps(document))
    restart()


@pytest.mark.parametrize(
    ("order", "failed", "first"),
    [
        ([" Quick", "USUAL"], [], ["quick", "usual", "kin.one", "kin.two"]),
        (["kin", "quick"], [], ["kin.one", "kin.two", "quick", "usual"]),
        (["KIN", "quick", "kin.one"], [], ["kin.two", "quick", "kin.one", "usual"]),
        (["kin"], ["Kin.One", "Usual"], ["kin.two", "quick", "math", "usual"]),
        (["kin.two"], ["kin"], ["kin.two", "usual", "quick", "math"]),
    ],
)
def test_an_entry_may_name_families_in_any_letter_case(file, order, failed, first):
    add("kin.one", 3.0), add("kin.two", 4.0)
    tune()
    edit(file, order=order, failed=dict.fromkeys(failed, "wrong"))
    assert attnx.explain(X, X, X).fitting[:4] == first
    assert route() == first[0]


@pytest.mark.parametrize("fields", [{"order": ["quik", "quick"]}, {"failed": {"quik": "wrong"}}])
def test_an_unknown_name_warns_once_and_the_others_hold(file, fields):
    tune()
    edit(file, **fields)
    with pytest.warns(RuntimeWarning, match="unknown backend, 'quik'.*known names are math, quick") as caught:
        assert route() == route(of_length(33)) == "quick"
    assert len(caught) == 1


def test_tuning_removes_the_drafts_of_killed_processes_and_nothing_else(file):
    file.parent.mkdir()
    others = ["tuning.json.mine.tmp", "other.json.7.tmp", "tuning.json.7.tmp.tmp"]
    for name in ("tuning.json.7.tmp", "tuning.json.4194304.tmp", *others):
        (file.parent / name).write_text("{")
    tune()
    assert {path.name for path in file.parent.glob("*.tmp")} == set(others)


def test_tuning_never_displaces_a_special_file(file):
    file.parent.mkdir()
    os.mkfifo(file)
    with pytest.raises(attnx.InvalidInputError, match="no regular file"):
        tune()
    assert file.is_fifo()
