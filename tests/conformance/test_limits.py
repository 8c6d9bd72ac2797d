"""What only a GPU shows: 32-bit offsets, grid limits, unchecked indices, memory and cuDNN's builds."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attnx._routing import announcing, registry, router
from attnx._tools.conformance import Case, build, check_problem
from attnx._tools.conformance.case import QKV
from tests.conformance.support import (
    DEVICE,
    OWN_KERNELS,
    ROUTES,
    assert_right_or_refused,
    sharing_kernels,
    skip_if_refused,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning")]

GIB = 2**30
takes_much_memory = pytest.mark.xdist_group("large")


@pytest.fixture
def room():
    """Skips unless 25 GiB are free, and hands them back afterwards."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 25 * GIB:
        pytest.skip("needs 25 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def spread_out(tensors, dimension):
    """Copies in one buffer, whose last slices along `dimension` start past element 2^31."""
    moved = [x.movedim(dimension, 0) for x in tensors]
    count, sizes = len(moved[0]), [x[0].numel() for x in moved]
    # The last quarter of the slices lie beyond it. An aligned stride keeps every kernel's fast path open.
    stride = (2**31 // max((count - 1) * 3 // 4, 2) // 128 + 1) * 128
    buffer = tensors[0].new_empty((count - 1) * stride + sum(sizes))
    parts = buffer.as_strided((count, sum(sizes)), (stride, 1)).split(sizes, dim=1)
    return [part.view(x.shape).copy_(x).movedim(0, dimension) for part, x in zip(parts, moved, strict=True)]


DENSE = Case("", batch=3, heads=3, is_causal=True)
BIASED = replace(DENSE, bias="BHLS", gradients=(*QKV, "bias"))
CACHED = Case("", "cached", q_len=1, kv_lengths=(70, 33, 64), is_causal=True)
PACKED = Case("", "packed", q_lengths=(37, 21, 3), is_causal=True)
FAR_APART = {
    "batch": (DENSE, QKV, 0),
    "heads": (DENSE, QKV, 1),
    "rows": (DENSE, QKV, 2),
    "bias-batch": (BIASED, ("bias",), 0),
    "bias-rows": (BIASED, ("bias",), 2),
    "mask-rows": (replace(DENSE, mask="B1LS"), ("attn_mask",), 2),
    "packed-tokens": (PACKED, QKV, 0),
    "cache-batch": (CACHED, ("key", "value"), 0),
    "cache-rows": (CACHED, ("key", "value"), 2),
    "pages": (replace(CACHED, page_size=256), ("key", "value"), 0),
}


@takes_much_memory
@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("backend", ROUTES)
@pytest.mark.parametrize("name", FAR_APART)
def test_strides_that_reach_past_2_to_the_31(name, backend):
    case, names, dimension = FAR_APART[name]
    problem = build(case, DEVICE)
    skip_if_refused(problem, backend)
    far_apart = spread_out([problem.arguments[name] for name in names], dimension)
    check_problem(problem.changed(**dict(zip(names, far_apart, strict=True))), backend)


@takes_much_memory
@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("backend", ROUTES)
def test_a_packed_d_out_that_reaches_past_2_to_the_31(backend):
    """Dao-AILab/flash-attention#2611"""
    problem = build(PACKED, DEVICE).with_leaves()
    skip_if_refused(problem, backend)
    out, _ = problem.run(backend)
    leaves, d_out = [problem.arguments[name] for name in QKV], torch.randn_like(out)
    expected = torch.autograd.grad(out, leaves, d_out, retain_graph=True)
    found = torch.autograd.grad(out, leaves, spread_out([d_out], 0))
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=2e-2)


@takes_much_memory
@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("backend", [None, *OWN_KERNELS])
def test_an_output_of_more_than_2_to_the_31_elements(backend):
    """Every batch entry is the same view, so only the output takes memory and all entries must agree."""
    problem = build(Case("", batch=1, heads=8, q_len=1024, kv_len=128, stretches=False, gradients=()), DEVICE)
    batch = 2**31 // problem.arguments["query"].numel() + 2
    large = problem.changed(**{name: problem.arguments[name].expand(batch, -1, -1, -1) for name in QKV})
    skip_if_refused(large, backend)
    sampled, expected = large.run(backend)[0][[0, batch // 2, -2, -1]], problem.run("math")[0]
    torch.testing.assert_close(sampled, expected.expand_as(sampled), atol=2e-2, rtol=2e-2)


@takes_much_memory
@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("backend", ROUTES)
@pytest.mark.parametrize(
    "case",
    [
        Case("batch", batch=65537, heads=1, q_len=4),
        Case("heads", batch=1, heads=65537, q_len=4),
        Case("cache", "cached", heads=1, q_len=1, kv_lengths=(3,) * 65537, is_causal=True),
        # Mostly empty, since the formula is quadratic in the number of tokens.
        Case("packed", "packed", heads=1, q_lengths=(5,) + (0,) * 65535 + (7,)),
    ],
    ids=lambda case: case.name,
)
def test_more_than_65535(case, backend):
    """pytorch/pytorch#146704"""
    assert_right_or_refused(build(case, DEVICE), backend)


GUARD = 1 << 16
GARBAGE = (-1, -(2**31), 2**31 - 1, 5000, 700, 3, 0)


def guarded(tensor):
    """A copy with NaN on both sides of it, where a stray read shows in the result."""
    buffer = tensor.new_full((tensor.numel() + 2 * GUARD,), torch.nan)
    return buffer[GUARD:-GUARD].view(tensor.shape).copy_(tensor.nan_to_num())


@pytest.fixture
def guard_regions(monkeypatch):
    """Makes each tensor that a backend allocates zeros between margins of ones, and returns those margins."""
    margins = []

    class Margins(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            made = function(*arguments, **(options or {}))
            if ("empty" not in function.__name__ and "zeros" not in function.__name__) or made.is_meta:
                return made
            size = made.untyped_storage().nbytes() // made.element_size()
            buffer = made.new_zeros(size + 2 * GUARD)
            margins.extend([buffer[:GUARD].fill_(1), buffer[-GUARD:].fill_(1)])
            return made.set_(buffer.untyped_storage(), GUARD, made.shape, made.stride())

    monkeypatch.delenv("ATTNX_CHECK", raising=False)
    with Margins():
        yield margins


@pytest.mark.parametrize("backend", OWN_KERNELS)
@pytest.mark.parametrize(
    ("case", "names"),
    [
        pytest.param(case, names, id="-".join(names), marks=sharing_kernels(case))
        for case, names in [
            (PACKED, ("cu_seqlens_q",)),
            (PACKED, ("cu_seqlens_k",)),
            (PACKED, ("cu_seqlens_q", "cu_seqlens_k")),
            (CACHED, ("cache_seqlens",)),
            (replace(CACHED, page_size=16), ("block_table",)),
            (replace(CACHED, page_size=16), ("block_table", "cache_seqlens")),
            (replace(DENSE, q_offset=(0, 0, 0)), ("q_offset",)),
        ]
    ],
)
def test_garbage_indices_touch_nothing_outside_the_tensors(case, names, backend, guard_regions):
    problem = build(case, DEVICE)
    skip_if_refused(problem, backend)
    problem = problem.changed(**{name: guarded(problem.arguments[name]) for name in QKV})
    garbage = torch.tensor(GARBAGE, dtype=torch.int32, device=DEVICE)
    for _ in range(20):
        indices = {
            name: garbage[torch.randint(len(GARBAGE), problem.arguments[name].shape)] for name in names
        }
        leaves = problem.changed(**indices).with_leaves()
        out, _ = leaves.run(backend)
        if problem.gradients:
            out.backward(guarded(torch.ones_like(out)))
        assert not out.isnan().any()
    assert guard_regions
    assert all((margin == 1).all() for margin in guard_regions)


@pytest.fixture
def routes(monkeypatch):
    """The routes of the calls that a test makes, starting with no shape built."""
    monkeypatch.setattr(router, "_built_shapes", defaultdict(set))
    registry.forget_choices()
    seen = []
    announcing.observers.append(seen.append)
    yield seen
    announcing.observers.remove(seen.append)
    registry.forget_choices()


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=sharing_kernels(case))
        for case in (Case("plain", gradients=()), Case("padded", mask="B11S", gradients=()))
    ],
)
def test_changing_lengths_cost_a_bounded_number_of_builds(case, routes):
    """modelscope/FunASR#3704"""
    lengths = range(300, 300 + 16 * 3 * router.MAX_SHAPE_BUILDS, 16)
    for length in lengths:
        build(replace(case, q_len=length, stretches=False), DEVICE).run(None)
    assert len(routes) == len(lengths)
    built = {route.spec for route in routes if route.backend.capabilities.builds_per_shape}
    assert len(built) <= router.MAX_SHAPE_BUILDS


MASKED_GQA = Case("", batch=1, heads=8, kv_heads=2, q_len=8192, stretches=False, mask="B11S")


@sharing_kernels(MASKED_GQA)
def test_masked_gqa_does_not_fall_to_quadratic_memory():
    """huggingface/diffusers#14518"""
    problem = build(MASKED_GQA, DEVICE).with_leaves()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    problem.run(None)[0].sum().backward()
    scores = MASKED_GQA.heads * MASKED_GQA.q_len**2 * MASKED_GQA.dtype.itemsize
    assert torch.cuda.max_memory_allocated() - before < scores / 2
