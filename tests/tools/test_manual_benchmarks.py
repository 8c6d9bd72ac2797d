"""benchmarks.manual, on two quick stand-ins for its benchmarks."""

import json

import pytest

from benchmarks import manual

WRITES = "import sys; open(sys.argv[-1], 'w').write('[1]')"


@pytest.fixture
def run(monkeypatch, tmp_path):
    (tmp_path / "writes.py").write_text(WRITES)
    (tmp_path / "fails.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(manual.COMMANDS, "cpu", {"bad": "fails", "good": "writes --flag"})
    return lambda *flags: manual.main(["cpu", "--folder", str(tmp_path), *flags])


def exit_codes(folder):
    ran = json.loads((folder / "run.json").read_text())["benchmarks"]
    return {name: x["exit_code"] for name, x in ran.items()}


def test_a_failure_stops_no_other_benchmark_and_leaves_no_older_figures(run, tmp_path):
    (tmp_path / "bad.json").write_text("[0]")
    assert run() == 1
    assert exit_codes(tmp_path) == {"bad": 3, "good": 0}
    assert (tmp_path / "good.json").read_text() == "[1]"
    assert not (tmp_path / "bad.json").exists()


def test_a_repeat_joins_only_a_run_of_the_same_machine(run, tmp_path, capsys):
    assert run("--only", "good") == 0
    assert run("--only", "bad") == 1
    assert exit_codes(tmp_path) == {"good": 0, "bad": 3}
    index = tmp_path / "run.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"name": "another"}))
    with pytest.raises(SystemExit):
        run("--only", "good")
    assert "another machine" in capsys.readouterr().err
