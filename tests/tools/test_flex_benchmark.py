"""The comparison with FlexAttention, at its toy sizes."""

import json

import pytest

from benchmarks import flex


def test_a_toy_run_checks_and_times_and_a_later_one_reuses_its_peers(tmp_path, capsys):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    toy = ["--toy", "--device", "cpu", "--budget", "1"]
    assert flex.main([*toy, "--only", "block-sparse", "forget-gate", "mask-128k", "--json", str(first)]) == 0
    assert "create_block_mask takes" in capsys.readouterr().out
    report = json.loads(first.read_text())
    sparse, gated = report["rows"]["block-sparse"], report["rows"]["forget-gate"]
    assert list(sparse) == ["attnx", "attnx-mask-mod", "attnx-dense", "flex"]
    assert all(0 < sparse[name]["errors"]["out"] < 0.01 for name in list(sparse)[:3])
    ours, theirs = gated["attnx"], gated["flex"]
    assert ours["ratios"]["flex"] == {"forward": theirs["ms"]["forward"] / ours["ms"]["forward"]}

    # On a CPU FlexAttention has no gradients, so lend it ours, with one of them a tenth too large.
    theirs["sketches"] = ours["sketches"] | {"d_learned": [1.1 * x for x in ours["sketches"]["d_learned"]]}
    theirs["ms"]["step"] = 1000.0
    first.write_text(json.dumps(report))
    again = ["--only", "forget-gate", "--contestants", "attnx", "--kernels", "--peers-from", str(first)]
    assert flex.main([*toy, *again, "--json", str(second)]) == 1
    printed = capsys.readouterr().out
    assert "wrong: d_learned is off by 0.091\n" in printed
    assert f"taken from {first}" in printed
    ours = json.loads(second.read_text())["rows"]["forget-gate"]["attnx"]
    assert ours["ratios"]["flex"]["step"] == pytest.approx(1000.0 / ours["ms"]["step"])
    assert ours["kernels_us"]
