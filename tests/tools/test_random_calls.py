"""The random calls, and the harness that times many calls in one process."""

import functools
import json
import os
import time
from dataclasses import replace

import pytest
import torch

from attnx._routing import registry, router
from attnx._tools.bench import make_inputs
from attnx._tools.bench.torch_peers import sdpa_passes
from attnx._tools.bench.workloads import MaskForm, layer
from attnx.backends.math import MathBackend
from benchmarks import chains, pool, random_calls
from benchmarks.draws import draw_call, share_of_limits

CPU = torch.device("cpu")
CALLS = [draw_call(0, index) for index in range(200)]
TINY = layer("tiny", 2, 2, 9, 8, dtype=torch.float32, is_causal=True)


def test_the_draws_repeat_and_keep_to_their_limits():
    assert draw_call(0, 17) == CALLS[17]
    assert replace(draw_call(1, 17), name=CALLS[17].name) != CALLS[17]
    for w in (draw_call(seed, index) for seed in range(10) for index in range(200)):
        assert w.is_torch_call
        assert share_of_limits(w) <= 1
        assert w.heads % w.kv_heads == 0
        assert 1 <= min(w.q_len, w.kv_len) <= max(w.q_len, w.kv_len) <= 4096
        assert w.trains or not w.dropout_p


def test_200_draws_cover_every_kind_of_call():
    assert {w.mask_form for w in CALLS if w.padding or w.bias} == set(MaskForm)
    assert {w.dtype for w in CALLS} == {torch.float16, torch.bfloat16, torch.float32}
    assert {8, 24, 40, 64, 72, 80, 96, 128, 160, 192, 256} <= {w.head_size for w in CALLS}
    kinds = [
        (w.is_causal, w.trains, w.dropout_p, w.decodes, w.q_len == w.kv_len, w.heads == w.kv_heads,
         w.batch > 1000, w.batch <= 2, w.kv_len > 2048)
        for w in CALLS
    ]  # fmt: skip
    assert all(5 <= sum(map(bool, column)) <= 195 for column in zip(*kinds, strict=True))
    assert sum(w.kv_len % 8 != 0 for w in CALLS) > 150


def test_torch_takes_the_draws_and_both_compute_them():
    small = [replace(w, batch=min(w.batch, 2)) for w in CALLS if w.heads * w.q_len * w.kv_len < 2000]
    assert len(small) > 40
    for w in small:
        inputs = make_inputs(replace(w, dropout_p=0.0), CPU)
        reference = chains.SampledReference(inputs)
        for prepare in (sdpa_passes, chains.unforced_passes):
            reference.check(prepare(inputs).output_and_query_gradient())


def test_each_row_is_routed_as_in_a_new_process():
    router._built_shapes[False].add(("sdpa.cudnn", None))
    router._built_lengths.add((9, 9))
    router._routes.keep("stale", "route")
    chains.time_row(TINY, chains.Settings(CPU, budget_ms=0))
    assert not any(router._built_shapes.values())
    assert not router._built_lengths
    assert router._routes.get("stale") is None


class Wrong(MathBackend):
    name, ranks_before = "wrong", "math"

    def attend(self, call):
        return super().attend(call._replace(is_causal=False))


class Raises(Wrong):
    name = "raises"

    def attend(self, call):
        raise RuntimeError("no luck")


def test_a_row_tells_of_each_forced_backend():
    registry.register_backend(Wrong)
    registry.register_backend(Raises)
    try:
        row = chains.time_row(TINY, chains.Settings(CPU, ("math", "wrong", "raises", "flash"), budget_ms=0))
    finally:
        registry.unregister_backend("wrong")
        registry.unregister_backend("raises")
    entries = row["contestants"]
    assert row["ratio"] == entries["sdpa"]["us"] / entries["attnx"]["us"]
    assert (row["route"], entries["attnx/math"]["route"]) == ("sdpa.cpu", "math")
    assert "output is off" in entries["attnx/wrong"]["wrong"]
    assert entries["attnx/raises"]["failed"] == "RuntimeError: no luck"
    assert entries["attnx/flash"].keys() == {"refused"}


def test_a_task_that_raises_crashes_or_hangs_costs_no_other():
    worker = pool.Worker(CPU, timeout_s=60)
    runs = [(int, "x"), (os._exit, 7), (dict, {"a": 1}), (time.sleep, 600), (dict, {"b": 2})]

    def tasks():
        for row, run in enumerate(runs):
            worker._timeout_s = 0.1 if run[0] is time.sleep else 60
            yield pool.Task(row, functools.partial(*run))

    try:
        found = dict(pool.run_tasks({worker: tasks()}))
    finally:
        pool.stop([worker])
    assert "ValueError" in found[0]["failed"]
    assert "exit code 7" in found[1]["failed"]
    assert "stopped after 0.1 s" in found[3]["failed"]
    assert (found[2], found[4]) == ({"a": 1}, {"b": 2})


def test_the_script_saves_every_row_and_survives_a_failing_one(tmp_path, monkeypatch, capsys):
    calls = {3: TINY, 5: replace(TINY, heads=2**40, q_len=2**10), 8: replace(TINY, trains=False)}
    monkeypatch.setattr(random_calls, "draw_call", lambda seed, index: calls[index])
    saved, save = [], random_calls.results.save
    monkeypatch.setattr(
        random_calls.results, "save", lambda x, path: (saved.append(len(x["rows"])), save(x, path))
    )
    flags = f"--device cpu --only 3 5 8 --also math --kernels --jobs 1 --budget 1 --json {tmp_path}/r.json"
    assert random_calls.main(flags.split()) == 1
    assert saved[:4] == [0, 1, 2, 3]
    first, huge, last = json.loads((tmp_path / "r.json").read_text())["rows"]
    assert (first["index"], first["description"], first["workload"]["q_len"]) == (3, str(TINY), 9)
    assert "failed" in huge
    assert last["kernels"].keys() == last["contestants"].keys() == {"sdpa", "attnx", "attnx/math"}
    assert all(last["kernels"].values())
    assert "2 of 3 calls were timed" in capsys.readouterr().out


def test_the_summary_lists_the_slow_rows_and_the_statistics():
    rows = [
        {"index": i, "name": "", "description": f"call-{i}", "route": "x", "contestants": {}, "ratio": ratio}
        for i, ratio in enumerate([2.0] * 20 + [0.5, 0.25] + [1.0] * 18)
    ]
    lines = random_calls.summary(rows).splitlines()
    assert [line.split()[-1] for line in lines[2:4]] == ["call-21", "call-20"]
    assert lines[5:] == [
        "40 of 40 calls were timed, and 2 are under 0.85.",
        "Worst: 0.25, index 21 (call-21)",
        "Quantiles: 5% 1.00, 10% 1.00, 25% 1.00, 50% 2.00, 75% 2.00, 90% 2.00, 95% 2.00",
        f"Geometric mean: {2 ** (17 / 40):.3f}",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--also nope", "Unknown backend"), ("--swap --only 16", "last index"), ("--json no/r.json", "write")],
)
def test_bad_flags_are_refused_before_any_measuring(flags, message, capsys):
    with pytest.raises(SystemExit):
        random_calls.main(["--device", "cpu", *flags.split()])
    assert message in capsys.readouterr().err
