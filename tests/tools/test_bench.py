import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import attnx
from attnx._tools.bench import (
    WORKLOADS,
    Workload,
    attnx_passes,
    make_inputs,
    median_ms,
    results,
    tables,
    timing,
)
from attnx._tools.bench.contestant import CannotRun, Contestant, Side
from attnx._tools.bench.flash_peers import fa2_passes, fa4_passes
from attnx._tools.bench.reference import SampledReference, WrongResult
from attnx._tools.bench.runner import run_jobs
from attnx._tools.bench.selection import Lineup, select_workloads
from attnx._tools.bench.torch_peers import flex_passes, sdpa_passes
from attnx._tools.bench.worker import Assignment
from attnx._tools.bench.workloads import layer
from attnx._tools.cli import main


def shrunk(name, **changes):
    """The workload with all its options, at a size that suits a CPU."""
    w = WORKLOADS[name]
    small = {
        "batch": min(w.batch, 3),
        "heads": 4,
        "kv_heads": 4 if w.kv_heads == w.heads else 2,
        "q_len": min(w.q_len, 150),
        "kv_len": min(w.kv_len, 150),
        "head_size": 16,
        "value_size": 16 if w.value_size == w.head_size else 8,
        "dtype": torch.float32,
        "window": w.window and (20, 0),
        "softcap": w.softcap and 2.0,
        "radius": w.radius and 8,
        "documents": w.documents and (4, 60),
    }
    return replace(w, **small | changes)


SHIFTED = layer(
    "shifted", 2, (4, 2), (40, 70), 16, dtype=torch.float32, q_offset=9, alibi=True, window=(12, 3)
)
SMALL = {name: shrunk(name) for name in WORKLOADS if not name.startswith(("length", "head"))}
SMALL["shifted"] = SHIFTED


def check(inputs, passes):
    return SampledReference(inputs).check(passes.output_and_query_gradient())


@pytest.mark.parametrize("name", SMALL)
def test_attnx_and_sdpa_compute_the_workload(name):
    w = SMALL[name]
    inputs = make_inputs(w, "cpu")
    limit = 0.5 if w.dropout_p else 1e-5
    assert check(inputs, attnx_passes(inputs, "math")) < limit
    if name in ("gemma2", "sinks", "packed", "paged"):
        with pytest.raises(CannotRun):
            sdpa_passes(inputs)
    else:
        assert check(inputs, sdpa_passes(inputs)) < limit


@pytest.mark.parametrize("name", ["gemma2", "sinks", "t5-16k", "pair-bias", "packed", "shifted"])
def test_flex_computes_the_workload(name, monkeypatch):
    monkeypatch.setattr("attnx._tools.bench.torch_peers._BLOCK_MASK_ROWS", 128)
    torch.compiler.reset()
    inputs = make_inputs(replace(SMALL[name], trains=False), "cpu")  # it has no backward on a CPU
    assert check(inputs, flex_passes(inputs, compiler="eager")) < 1e-5


def like_flash_attn(q, k, v, *, softmax_scale, causal, window_size, softcap, num_splits=1, **given):
    """flash-attn's public functions in one: its layouts and its keywords, computed by the formula."""
    options = {
        "scale": softmax_scale,
        "is_causal": causal,
        "window": tuple(None if side == -1 else side for side in window_size),
        "softcap": softcap or None,
        "sinks": given.pop("learnable_sink", None),
        "backend": "math",
    }
    if "cu_seqlens_q" in given:
        return attnx.varlen_attention(q, k, v, **options, **given)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    lengths, table = given.pop("seqused_k", None), given.pop("page_table", None)
    if table is not None:
        return attnx.kvcache_attention(q, k, v, lengths, block_table=table, **options, **given).transpose(
            1, 2
        )
    mask = None if lengths is None else torch.arange(k.shape[2]) < lengths.view(-1, 1, 1, 1)
    options |= {"enable_gqa": True, "q_offset": k.shape[2] - q.shape[2]}
    return attnx.scaled_dot_product_attention(q, k, v, mask, **options, **given).transpose(1, 2)


@pytest.mark.parametrize(
    ("prepare", "function", "names"),
    [
        (fa2_passes, like_flash_attn, ["alibi-dropout", "gemma2", "bert-pad", "packed", "decode"]),
        (
            fa4_passes,
            lambda *qkv, **options: (like_flash_attn(*qkv, **options), None),
            ["mla", "gemma2", "sinks", "bert-pad", "packed", "paged", "decode"],
        ),
    ],
)
def test_flash_attn_is_given_the_workload(prepare, function, names, monkeypatch):
    interface = SimpleNamespace(flash_attn_func=function, flash_attn_varlen_func=function)
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", interface)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(interface=interface))
    for name in names:
        inputs = make_inputs(replace(SMALL[name], dtype=torch.bfloat16), "cpu")
        assert check(inputs, prepare(inputs)) < (0.5 if "dropout" in name else 0.01), name
    with pytest.raises(CannotRun, match="bottom right"):
        prepare(make_inputs(replace(SHIFTED, dtype=torch.bfloat16), "cpu"))


@pytest.mark.parametrize("name", ["sinks", "t5-2k", "bias-grad"])
def test_a_step_includes_the_gradient_of_what_is_learned(name):
    inputs = make_inputs(SMALL[name], "cpu")
    (learned,) = (x for x in (inputs.sinks, inputs.relative_bias, inputs.bias) if x is not None)
    assert attnx_passes(inputs, "math").step()[4].shape == learned.shape
    if name != "sinks":
        assert sdpa_passes(inputs).step()[4].shape == (1, 4, 150, 150)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("causal-8k", {"is_causal": False}),
        ("window", {"window": (21, 0)}),
        ("gemma2", {"softcap": None}),
        ("gpt2-dropout", {"dropout_p": 0.0}),
        ("alibi-dropout", {"alibi": False}),
        ("bert-pad", {"padding": False}),
    ],
)
def test_the_reference_rejects_another_computation(name, mistake):
    wrong = attnx_passes(make_inputs(replace(SMALL[name], **mistake), "cpu"), "math")
    with pytest.raises(WrongResult, match="output is off"):
        check(make_inputs(SMALL[name], "cpu"), wrong)


def test_the_reference_rejects_a_wrong_gradient_and_a_nan_in_any_row():
    inputs = make_inputs(SMALL["plain-8k"], "cpu")
    out, d_query = attnx_passes(inputs, "math").output_and_query_gradient()
    with pytest.raises(WrongResult, match="gradient of query is off"):
        SampledReference(inputs).check([out, d_query * 1.01])
    out[0, 3, 100, 0] = torch.nan
    with pytest.raises(WrongResult, match="not finite"):
        SampledReference(inputs).check([out, d_query])


def test_the_reference_allows_for_a_gradient_that_cancels_and_for_no_more():
    inputs = make_inputs(layer("two keys", 1, 1, (1, 2), 16), "cpu")
    inputs.key.detach()[:, :, 1] = inputs.key.detach()[:, :, 0] * 1.01
    out, d_query = attnx_passes(inputs, "math").output_and_query_gradient()
    SampledReference(inputs).check([out, d_query + 2e-3])  # a rounding of the terms that cancel
    with pytest.raises(WrongResult, match="gradient of query is off"):
        SampledReference(inputs).check([out, d_query + 0.1])


@pytest.mark.parametrize("name", ["causal-8k", "window", "bert-pad", "shifted"])
def test_visible_entries_are_those_that_the_softmax_sums(name):
    x = make_inputs(replace(SMALL[name], alibi=False), "cpu")
    _, lse = attnx.scaled_dot_product_attention(
        x.query * 0, x.key, x.value, **x.dense_options(), return_lse=True, backend="math"
    )
    assert x.workload.visible_entries() == lse.detach().exp().round().sum()


def test_the_standard_workloads_have_their_stated_sizes():
    assert len(select_workloads(["standard"])) == 20
    assert WORKLOADS["plain-8k"].flops() == (2**40, 3.5 * 2**40)
    assert WORKLOADS["decode"].cache_bytes() == 2**30
    documents = WORKLOADS["packed"].key_counts()
    assert (sum(documents), min(documents), max(documents)) == (32768, 64, 8192)
    assert WORKLOADS["packed"].visible_entries() == 32 * sum(n * (n + 1) // 2 for n in documents)
    assert WORKLOADS["paged"].cache_bytes() == 4096 * sum(WORKLOADS["paged"].key_counts())
    assert make_inputs(WORKLOADS["llama-gqa"], "meta").key.transpose(1, 2).is_contiguous()


def test_choosing_workloads_and_contestants():
    assert [w.name for w in select_workloads(["t5-*", "t5-2k", "mla"])] == ["t5-2k", "t5-16k", "mla"]

    def admitted(lineup, workload):
        names = ("attnx", "attnx/flash.fa2", "attnx/math", "fa2", "sdpa")
        entered = (Contestant(name, Side.TORCH, sdpa_passes, on_request="math" in name) for name in names)
        return [contestant.name for contestant in entered if lineup.admits(WORKLOADS[workload], contestant)]

    assert admitted(Lineup(skips=["gemma2:fa2"]), "gemma2") == ["attnx", "sdpa"]
    assert admitted(Lineup(skips=["gemma2:fa2"]), "mla") == ["attnx", "attnx/flash.fa2", "fa2", "sdpa"]
    assert admitted(Lineup(only=["math", "sdpa"]), "mla") == ["attnx/math", "sdpa"]
    assert admitted(Lineup(), "swap-gpt2") == ["attnx", "sdpa"]
    assert admitted(Lineup(only=["fa2"]), "swap-gpt2") == ["attnx/flash.fa2", "fa2"]
    assert len(select_workloads(["swap"])) == 16
    assert [w.kv_len for w in select_workloads(["decode-b1", "swap-decode-b1"])] == [65536, 200]


def entry(side, forward_ms, step_ms, route=None, **more):
    return {
        "side": side,
        "route": route,
        "forward_ms": forward_ms,
        "step_ms": step_ms,
        "peak_mib": 450,
        **more,
    }


def measured():
    return {
        "copy_gb_per_s": 2**30 / 1e6,
        "contestants": {
            "attnx": entry("unforced", 1, 4, "flash.fa4"),
            "attnx-no-flash": entry("without_flash", 2, 5, "triton.portable"),
            "attnx/triton.portable": entry("own_kernel", 2, 5, "triton.portable", graph_ms=2),
            "attnx/triton.hopper": entry("own_kernel", 0.1, 0.1, "triton.hopper", failed="crashed " * 99),
            "sdpa-efficient": entry("torch", 3, 10),
            "flex": entry("torch", 4, 8),
            "fa4": entry("flash_attn", 1.5, 6),
            "fa2": {"side": "flash_attn", "refused": "does not take sinks"},
        },
    }


def test_ratios_take_the_fastest_peer_of_each_pass_and_no_failed_contestant():
    result = results.completed(WORKLOADS["decode"], measured())
    assert result["ratios"]["unforced"] == {
        "torch": {"forward": 3, "step": 2},
        "all": {"forward": 1.5, "step": 1.5},
    }
    assert result["ratios"]["without_flash"]["torch"] == {"forward": 1.5, "step": 1.6}
    assert result["ratios"]["own_kernel"]["all"] == {"forward": 0.75, "step": 1.2}
    assert result["contestants"]["attnx/triton.portable"]["cache_gb_per_s"] == result["copy_gb_per_s"] / 2


def test_chains_are_compared_with_sdpa_and_the_swap_has_its_own_mean():
    report = results.new_report(torch.device("cpu"))
    for name, sdpa_us in {"bert-pad": 300, "swap-vit-b": 800, "swap-gpt2": 50, "swap-flux": None}.items():
        times = measured()
        times["contestants"]["attnx"]["chain_us"] = 100
        times["contestants"]["sdpa"] = entry("torch", 3, 10, chain_us=sdpa_us)
        report["workloads"][name] = results.completed(WORKLOADS[name], times)

    def rows(title):
        table = tables.summary(report).partition(title)[2].partition("\n\n")[0]
        return [line.split() for line in table.splitlines()[3:]]

    assert rows("Short steps") == [["bert-pad", "300", "100", "flash.fa4", "3.00"]]
    assert rows("The swap") == [
        ["swap-vit-b", "800", "100", "flash.fa4", "8.00"],
        ["swap-gpt2", "50", "100", "flash.fa4", "0.50"],
        ["swap-flux", "-", "100", "flash.fa4", "-"],
        ["geometric", "mean", "of", "2", "2.00"],
    ]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ([], "attnx attnx-no-flash attnx/triton.portable fa4 flex sdpa-efficient"),
        (["--brief"], "attnx fa4"),
    ],
)
def test_one_workload_gets_a_verdict_and_one_table(flags, names, tmp_path, capsys):
    report = results.new_report(torch.device("cpu"))
    report["workloads"]["custom"] = results.completed(WORKLOADS["decode"], measured())
    results.save(report, path := tmp_path / "results.json")
    assert main(["bench", "--load", str(path), *flags]) == 0
    verdict, table, failures, _ = capsys.readouterr().out.split("\n\n")
    assert "4 ms for a step, on flash.fa4: 1.50 times the speed of the fastest peer, fa4" in verdict
    rows = {name: cells for name, *cells in map(str.split, table.splitlines()[3:])}
    assert list(rows) == names.split()
    assert rows["fa4"][:2] == ["1.5/6", "1.50/1.50"]
    assert ("in a graph" in table, "in a chain" in table) == (not flags, False)
    assert "triton.hopper: crashed" in failures


def test_results_that_were_saved_without_chains_load(capsys):
    saved = Path(__file__).parents[1] / "data" / "bench-v1.json"  # two workloads, as attnx 0.1.0 wrote them
    assert "chain_us" not in saved.read_text()
    assert main(["bench", "--load", str(saved)]) == 0
    printed = capsys.readouterr().out
    assert "0.134/0.889 triton.portable" in printed
    assert "0.106/0.106 sdpa.cudnn" in printed


def test_the_summary_of_every_workload_stays_short():
    report = results.new_report(torch.device("cpu"))
    report["workloads"] = {name: results.completed(w, measured()) for name, w in WORKLOADS.items()}
    for name, result in report["workloads"].items():
        if not WORKLOADS[name].decodes:
            del result["contestants"]["attnx/triton.portable"]["graph_ms"]
    summary = tables.summary(report)
    assert len(summary) < 8000
    assert "50%" in summary
    assert "Failures (41;" in summary


def test_the_command_measures_saves_and_redraws(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    saved, chart = tmp_path / "results.json", tmp_path / "chart.png"
    flags = "--device cpu --shape 2,4/2,48,16 --causal --alibi --contestants attnx,math,sdpa --budget 5"
    assert main(["bench", *flags.split(), "--json", str(saved)]) == 0
    result = json.loads(saved.read_text())["workloads"]["custom"]
    assert set(results.timed_entries(result)) == {"attnx", "attnx/math", "sdpa"}
    ours, theirs = (result["contestants"][name]["step_ms"] for name in ("attnx", "sdpa"))
    assert result["ratios"]["unforced"]["torch"]["step"] == theirs / ours
    assert capsys.readouterr().err == ""  # no progress bar outside a terminal

    assert main(["bench", "--load", str(saved), "--markdown", "--chart", str(chart)]) == 0
    assert f"/{theirs / ours:.2f} |" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")


BROKEN_PLUG_INS = """
import os, time
from attnx.backends.math import MathBackend

class Wrong(MathBackend):
    name, ranks_before = "broken.wrong", "math"
    def attend(self, call):
        return super().attend(call._replace(is_causal=False))

class Exits(Wrong):
    name = "broken.exits"
    def attend(self, call):
        os._exit(7)

class ExitsLater(Wrong):
    name, calls = "broken.later", 0
    def attend(self, call):
        self.calls += 1
        return MathBackend.attend(self, call) if self.calls == 1 else os._exit(8)

class Hangs(Wrong):
    name = "broken.hangs"
    def attend(self, call):
        time.sleep(600)
"""


def test_a_broken_contestant_is_recorded_and_costs_no_other_result(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text(BROKEN_PLUG_INS)
    (metadata := tmp_path / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    entry_points = (f"{name} = broken:{name}" for name in ("Wrong", "Exits", "ExitsLater", "Hangs"))
    (metadata / "entry_points.txt").write_text("\n".join(["[attnx.backends]", *entry_points]))
    attnx.feature_table()  # this process loads its backends first, so only the workers see the plug-ins
    monkeypatch.syspath_prepend(tmp_path)

    lineups = (["exits", "later", "wrong", "sdpa"], ["hangs", "sdpa"])
    jobs = [
        Assignment(SMALL["causal-8k"], torch.device("cpu"), Lineup(only), budget_ms=2) for only in lineups
    ]
    first, second = (result for _, result in run_jobs(jobs, workers=2, timeout_s=5))
    assert list(results.timed_entries(first)) == list(results.timed_entries(second)) == ["sdpa"]
    failed = {name: x.get("failed") for name, x in (first["contestants"] | second["contestants"]).items()}
    assert "output is off" in failed["attnx/broken.wrong"]
    assert "exit code 7" in failed["attnx/broken.exits"]
    assert "exit code 8" in failed["attnx/broken.later"]
    assert "stopped after 5 s" in failed["attnx/broken.hangs"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--shape 1,8,1024,64"),
        ("--only t6", "No workload matches 't6'"),
        ("--only mla --contestants flux", "No contestant matches 'flux'"),
        ("--only mla --skip fa2", "WORKLOAD:CONTESTANT"),
        ("--only mla --skip gema2:fa2", "No workload matches 'gema2'"),
        ("--only mla --causal", "Add --shape"),
        ("--shape 1,2,8,8 --softcap -1", "softcap"),
        ("--shape 1,3/2,8,8", "heads"),
        ("--shape 1,2,8,8 --device sm_90", "Cannot measure on 'sm_90'"),
        ("--shape 1,2,8,8 --json missing/results.json", "folder that exists"),
        ("--shape 1,2,8,8 --chart chart.txt", ".png"),
        ("--load results.json", "--load measures nothing"),
    ],
)
def test_bad_flags_are_refused_before_any_measuring(flags, message, capsys):
    assert main(["bench", "--device", "cpu", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        pytest.param("[" * 100_000, id="deep"),
        '{"format": "other"}',
        '{"format": "attnx-bench-1"}',
        '{"format": "attnx-bench-1", "workloads": {"mla": []}}',
    ],
)
def test_a_foreign_file_is_not_loaded(text, tmp_path, capsys):
    (path := tmp_path / "results.json").write_text(text)
    assert main(["bench", "--load", str(path)]) == 2
    assert "attnx bench --json" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_results_load_in_any_encoding(encoding, tmp_path, monkeypatch, capsys):
    report = results.new_report(torch.device("cpu"))
    report["workloads"] = {
        name: results.completed(WORKLOADS["decode"], measured()) for name in ("custom", "mla")
    }
    (draft := tmp_path / "results.json.7.tmp").touch()  # as a killed run leaves it
    results.save(report, path := tmp_path / "results.json")
    assert not draft.exists()
    path.write_text(path.read_text(), encoding=encoding)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["bench", "--load=~/results.json", "--brief", "--only", "Custom, MLA,"]) == 0
    assert capsys.readouterr().out == tables.summary(report) + "\n"


def test_a_worker_without_memory_for_its_inputs_says_so(capfd):
    job = Assignment(Workload("huge", 1, 2**20, 1, 2**20, 1, 2**19, 1), torch.device("cpu"), Lineup())
    ((_, result),) = run_jobs([job], workers=1, timeout_s=60)
    assert "memory ran out" in result["failed"]
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.gpu
def test_the_gpu_timers_run_the_function_and_see_its_memory(device):
    count = torch.zeros((), device=device)
    assert median_ms(lambda: count.add_(1), count.device, 1) > 0
    before = int(count)
    assert timing.graph_ms(lambda: count.add_(1), count.device, 1) > 0
    assert int(count) - before > 30  # only replays can have added so many
    _, peak = timing.samples_and_peak(lambda: torch.empty(2**22, device=device), count.device, 1)
    assert 2**24 <= peak < 2**25
