"""The ring's own code on every kind of backend, with its ranks run in turn in this process."""

import itertools
import weakref
from collections import deque
from dataclasses import replace

import pytest
import torch

import attnx
from attnx._routing import registry
from attnx.backends.chunked import CHUNKED, ChunkedBackend
from attnx.distributed import _partial, _ring
from attnx.distributed._blocks import Block, blocks
from attnx.distributed._layout import Layout
from attnx.plugin import Feature
from benchmarks import ring as benchmark
from tests.backends.flash.builds import BUILDS, running
from tests.calls import TRITON_ROUTES
from tests.distributed.problems import OPTIONS, assert_within_rounding, make


def assert_right(problem, backend=None, ranks=2, layout="zigzag"):
    """Returns the names of the backends that ran."""
    ring = benchmark.Simulation(*problem, Layout(layout, ranks), backend)
    ring.run_rounds(benchmark.SETTLING_ROUNDS + 1)
    assert_within_rounding(ring.result, problem)
    return ring.backends


@pytest.mark.parametrize("backend", ["math", "chunked", "sdpa.cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_forced_backend(backend, dtype):
    assert assert_right(make(dtype, is_causal=True, sinks=True, kv_heads=2), backend, ranks=4) == {backend}


def test_triton_is_handed_its_own_stats(device):
    pytest.importorskip("triton")
    dtype, size = (torch.bfloat16, 64) if device.type == "cuda" else (torch.float32, 16)
    options = OPTIONS["everything"] | {"heads": 2, "kv_heads": 1, "alibi": (2,), "value_size": size}
    if dtype == torch.bfloat16:  # the slopes' gradient cancels too much for this allowance
        options["learns"] = (*benchmark.RESULTS, "relative_bias", "sinks")
    problem = make(dtype, device, head_size=size, **options)
    backends = assert_right(problem, TRITON_ROUTES[1], layout="contiguous")
    assert {registry.family(name) for name in backends} == {"triton"}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "sdpa.flash", "sdpa.efficient", *TRITON_ROUTES])
def test_a_causal_ring_on_a_gpu(backend, device):
    problem = make(torch.bfloat16, device, length=1024, head_size=64, kv_heads=2, is_causal=True, sinks=True)
    assert all(registry.backends()[name].capabilities.fused for name in assert_right(problem, backend, 4))


@pytest.mark.parametrize("key", ["cuda", "ck", "fa3", "fa4"])
def test_flash_is_handed_the_merged_lse(key, tmp_path, monkeypatch):
    build = BUILDS[key]
    monkeypatch.setattr(_partial, "probe", lambda _: build.device)
    with running(build, tmp_path):
        problem = make(torch.float16, head_size=64, is_causal=True, sinks=True, kv_heads=2)
        assert assert_right(problem, build.backend) == {build.backend}


class OwnDelta(ChunkedBackend):
    """Named like the backends that take delta from `out`, which it ignores."""

    name = "flash.own_delta"


class ConstantLse(ChunkedBackend):
    name = "constant_lse"
    capabilities = replace(CHUNKED.capabilities, features=CHUNKED.capabilities.features - {Feature.LSE_GRAD})


@pytest.mark.parametrize(("plug_in", "runs"), [(OwnDelta, OwnDelta.name), (ConstantLse, "chunked")])
def test_a_plug_in_is_not_trusted_to_read_the_merged_output(plug_in, runs):
    attnx.register_backend(plug_in)
    try:
        assert assert_right(make(torch.float32, is_causal=True, softcap=2.0)) == {runs}
    finally:
        registry.unregister_backend(plug_in.name)


@pytest.mark.parametrize("name", ["contiguous", "zigzag"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_blocks_cover_just_what_is_visible(name, is_causal):
    layout, positions = Layout(name, 3), torch.arange(18)
    local, _ = make(length=6, is_causal=is_causal)

    def visible(call, distance):
        left, right = (torch.inf if side is None else side for side in call.reach)
        return (-left <= distance) & (distance <= right)

    sides = (None, 0, 1, 2, 3, 5, 6, 11)
    for left, right, rank, source in itertools.product(sides, sides, range(3), range(3)):
        call = local._replace(window=None if left is right is None else (left, right))
        seen = torch.zeros(6, 6, dtype=torch.int64)
        for block in blocks(call, layout, rank, source):
            part = seen[block.rows, block.keys]
            distance = torch.arange(part.shape[1]) - torch.arange(part.shape[0])[:, None] - block.q_offset
            mask = visible(call._replace(is_causal=block.is_causal, window=block.window), distance)
            assert mask.any()
            assert mask.all() == (not block.is_causal and block.window is None)
            part += mask
        distance = layout.take(positions, 0, source) - layout.take(positions, 0, rank)[:, None]
        assert torch.equal(seen, visible(call, distance).long())


def test_a_causal_zigzag_step_is_one_plain_call_of_half_the_scores():
    call, layout = make(length=8, is_causal=True)[0], Layout("zigzag", 4)
    assert blocks(call, layout, 1, 0) == [Block(slice(0, 8), slice(0, 4))]
    assert blocks(call, layout, 1, 1) == [Block(slice(0, 8), slice(0, 8), is_causal=True)]
    assert blocks(call, layout, 1, 2) == [Block(slice(4, 8), slice(0, 8))]


class WatchedRing:
    """Receives zeros, and records its transfers and how much of what it received is still held."""

    def __init__(self, size):
        self.rank, self.size, self.events = 0, size, []
        self.storages, self.most_held = [], 0

    def pass_on(self, tensors):
        received = [torch.zeros_like(x) for x in tensors]
        self.storages += [weakref.ref(x.untyped_storage()) for x in received]
        self.most_held = max(self.most_held, sum(storage() is not None for storage in self.storages))
        self.events.append(f"send {tensors[0].dtype}")
        return lambda: self.events.append(f"wait {received[0].dtype}") or received


def watched_step(ring):
    call, d_out = make(torch.bfloat16, is_causal=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.nbytes) or x.detach(), lambda x: x
    ):
        out = _ring.run_ring(*_ring.plan_ring(call, ring, Layout("zigzag", ring.size)))
    benchmark.training_step(call, out, d_out)
    return sum(saved), ring.most_held


def test_memory_does_not_grow_with_the_number_of_ranks():
    assert watched_step(WatchedRing(4)) == watched_step(WatchedRing(12))


def test_work_lies_between_a_send_and_its_wait(monkeypatch):
    ring = WatchedRing(2)
    for name in ("run_forward", "run_backward"):
        run = getattr(_ring, name)
        monkeypatch.setattr(_ring, name, lambda *given, run=run: ring.events.append("work") or run(*given))
    watched_step(ring)
    send, wait, send_sums, wait_sums = (
        f"{verb} {dtype}" for dtype in (torch.bfloat16, torch.float32) for verb in ("send", "wait")
    )
    forward = [send, "work", wait, "work"]
    assert ring.events == [*forward, send, "work", send_sums, wait, "work", wait_sums, send_sums, wait_sums]


def test_the_benchmark_notices_lost_messages(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    arguments = ["--length", "128", "--head-size", "16", "--rounds", "1"]
    assert benchmark.main(arguments) == 0
    assert "rank 7" in capsys.readouterr().out
    relay = benchmark.Relay
    monkeypatch.setattr(benchmark, "Relay", lambda rank, size, _: relay(rank, size, deque()))
    assert benchmark.main(arguments) == 1
    assert "WRONG" in capsys.readouterr().out
