"""The check of every architecture, on a few of them. It must also be able to fail."""

import subprocess
import sys
from pathlib import Path

import pytest

from attnx._integrations.transformers import _describe
from attnx._integrations.transformers._documents import Documents
from benchmarks.architectures import comparing


def test_the_command():
    command = [
        sys.executable,
        "-m",
        "benchmarks.architectures",
        "--only",
        "qwen2_vl",
        "deepseek_v4",
        "gpt_neo",
    ]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "matches; as if alone; image_grid_thw pixel_values" in run.stdout
    assert "{'matches': 2, 'refused at enable': 1}" in run.stdout


def test_a_layer_whose_causal_flag_is_wrong():
    assert comparing.check("bridgetower").outcome == comparing.MATCHES


@pytest.mark.parametrize(
    ("owner", "function", "case"), [(_describe, "_real_keys", "padded"), (Documents, "keep_apart", "packed")]
)
def test_a_fault_is_found(owner, function, case, monkeypatch):
    monkeypatch.setattr(owner, function, lambda *arguments: None)
    verdict = comparing.check("llama")
    assert verdict.outcome == comparing.FAILED
    assert f"MismatchError: {case}" in verdict.detail
