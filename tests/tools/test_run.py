"""`attnx run`, with and without --flash-attn."""

import subprocess
import sys

import pytest

from attnx._tools.cli import main

SCRIPT = """
import sys, threading, torch, neighbour
from torch.nn.functional import scaled_dot_product_attention as attend

def late():
    threading.main_thread().join()
    attend(x, x, x, dropout_p=0.5)

print(__name__, sys.argv[1:])
for length in (3, 9, 4):
    x = torch.randn(1, 2, length, 8)
    attend(x, x, x)
threading.Thread(target=late).start()
sys.exit(7)
"""


def test_it_keeps_arguments_and_status_and_ends_with_a_summary(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = ["--", "-m", "--help"]
    command = [sys.executable, "-m", "attnx", "run", str(tmp_path / "train.py"), *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (7, f"__main__ {flags}\n"), result.stderr
    summary = " ".join(result.stderr.split())
    assert "3 sdpa.cpu cpu float32 B=1 H=2 L=9 S=9 D=8" in summary
    assert "1 chunked cpu float32 B=1 H=2 L=4 S=4 D=8" in summary
    assert "not sdpa.cpu: does not support dropout" in summary


def test_it_shows_a_modules_traceback(exit_handlers, tmp_path, capsys):
    (tmp_path / "failing.py").write_text("import attnx\nattnx.alibi_slopes(0)")
    assert main(["run", "-m", "failing"]) == 1
    exit_handlers.pop()()
    errors = capsys.readouterr().err
    assert 'failing.py", line 2' in errors
    assert "saw no attention call" in errors


@pytest.mark.parametrize(
    "line",
    ["", "missing.py", ".", "python train.py", "-m missing.train", "-m .train", "-m json", "-m json.missing"],
)
def test_what_cannot_be_started_is_refused(line, exit_handlers, capsys):
    assert main(["run", *line.split()]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert ("Give a script's path" if line else "Name a script") in message
    assert not exit_handlers


@pytest.mark.parametrize("error", ["BrokenPipeError", "ImportError", "FileNotFoundError", "MemoryError"])
def test_a_scripts_own_error_keeps_its_traceback(error, exit_handlers, tmp_path, capsys):
    (tmp_path / "train.py").write_text(f"raise {error}('mine')", encoding="utf-8-sig")
    code, err = main(["run", "--", "train.py"]), capsys.readouterr().err
    assert (code, 'train.py", line 1' in err, err.splitlines()[-1]) == (1, True, f"{error}: mine")


FLASH_SCRIPT = """
import multiprocessing, subprocess, sys
import torch
from flash_attn import flash_attn_func

def work():
    print("worker", flash_attn_func.__module__, flush=True)

if __name__ == "__main__":
    x = torch.ones(1, 3, 2, 8)
    print(sys.argv[1:], flash_attn_func(x, x, x).sum().item(), flush=True)
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    probe = "import importlib.util as u; print('stand-in' in str(u.find_spec('flash_attn')))"
    subprocess.run([sys.executable, "-c", probe])
"""


def test_the_script_and_its_workers_get_the_stand_in_and_other_programs_do_not(tmp_path):
    (tmp_path / "train.py").write_text(FLASH_SCRIPT)
    command = [sys.executable, "-m", "attnx", "run", "--flash-attn", tmp_path / "train.py", "--flash-attn"]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = ["['--flash-attn'] 48.0", "worker attnx.compat.flash_attn", "False"]
    assert (result.returncode, result.stdout.splitlines()) == (0, lines), result.stderr
    assert "B=1 H=2 L=3" in result.stderr
