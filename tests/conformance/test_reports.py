"""Faults that people met in other attention libraries, each unforced and on every backend that takes it."""

from dataclasses import replace

import pytest
import torch

import attnx
from attnx._routing import registry
from attnx._tools.conformance import Case, build
from attnx._tools.conformance.case import QKV
from tests.conformance.support import (
    DEVICE,
    ROUTES,
    assert_right_or_refused,
    sharing_kernels,
    skip_if_refused,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning"),
    pytest.mark.parametrize("backend", ROUTES),
]

FP32 = torch.float32
ON_GPU = DEVICE.type == "cuda"
SMALL = Case("", batch=1, layout="contiguous", d_out_layout="contiguous")
BOOL_MASK = replace(SMALL, mask="B1LS")
FLOAT_MASK = replace(SMALL, mask="B1LS", mask_kind="float")
PACKED = Case("", "packed", q_lengths=(23, 9))
CACHED = Case("", "cached", q_len=1, is_causal=True)


def exactly(case, **fields):
    """The case at these very lengths on every device."""
    return replace(case, stretches=False, **fields)


def fill(name, index, number):
    """An edit that writes a number into part of a tensor. "lowest" is its dtype's finfo.min."""

    def edit(arguments):
        tensor = arguments[name]
        tensor[index] = torch.finfo(tensor.dtype).min if number == "lowest" else number

    return edit


ALL, ROW = ..., (..., 0, slice(None))
LEADING_KEYS = (..., slice(128 if ON_GPU else 32))
OPEN = fill("attn_mask", ALL, 0)

# Name -> the case, and edits of its tensors. A comment gives the report.
TRIGGERS = {
    # pytorch/pytorch#109517
    "leading-tiles-lowest": (
        replace(FLOAT_MASK, dtype=FP32, heads=1, q_len=49),
        OPEN,
        fill("attn_mask", LEADING_KEYS, "lowest"),
    ),
    "leading-tiles-hidden": (FLOAT_MASK, OPEN, fill("attn_mask", LEADING_KEYS, -torch.inf)),
    # pytorch/pytorch#110213
    "lowest-row-float32": (
        replace(FLOAT_MASK, dtype=FP32, heads=1, q_len=3),
        fill("attn_mask", ALL, 1),
        fill("attn_mask", ROW, "lowest"),
    ),
    "lowest-row": (FLOAT_MASK, OPEN, fill("attn_mask", ROW, "lowest")),
    # pytorch/pytorch#103749
    "row-all-false": (BOOL_MASK, fill("attn_mask", ROW, False)),
    "row-all-minus-infinity": (FLOAT_MASK, fill("attn_mask", ROW, -torch.inf)),
    # ROCm/aotriton#54
    "huge-scores": (
        replace(SMALL, heads=1, q_len=1, head_size=16, scale=0.25, gradients=()),
        fill("query", ALL, 133120),
        fill("key", ALL, 133120),
    ),
    # vllm-project/vllm#56578: scores of 5000 and -5000
    "softcap-saturates": (
        replace(SMALL, softcap=50.0),
        fill("query", ROW, 25),
        fill("key", ROW, 25),
        fill("key", (..., 1, slice(None)), -25),
    ),
    # Dao-AILab/flash-attention#1745
    "nan-in-unused-cache-slots": (replace(CACHED, heads=1, kv_lengths=(1, 3)),),
    # Dao-AILab/flash-attention#1254
    "empty-sequences": (
        replace(PACKED, head_size=128, heads=1, q_lengths=(0, 0, 31), kv_lengths=(0, 1, 61), is_causal=True),
    ),
    # huggingface/transformers#39408
    "window-of-four": (replace(SMALL, q_len=8, is_causal=True, window=(3, 0)),),
    # pytorch/pytorch#108108
    "top-left-2-by-5": (replace(SMALL, q_len=2, kv_len=5, is_causal=True),),
    "top-left-5-by-2": (replace(SMALL, q_len=5, kv_len=2, is_causal=True),),
    # huggingface/diffusers#12605
    "mask-all-false": (exactly(BOOL_MASK, q_len=10), fill("attn_mask", ALL, False)),
    # pytorch/pytorch#148476
    "only-the-mask-learns": (replace(FLOAT_MASK, dtype=FP32, heads=1, gradients=("attn_mask",)),),
    # pytorch/pytorch#191937
    "shared-keys-33": (exactly(BOOL_MASK, q_len=33, kv_layout="shared"),),
    "shared-keys-33-head-512": (exactly(BOOL_MASK, q_len=33, kv_layout="shared", head_size=512),),
    "shared-keys-33-inference": (exactly(BOOL_MASK, q_len=33, kv_layout="shared", gradients=()),),
    "shared-keys-65-inference": (exactly(BOOL_MASK, q_len=65, kv_layout="shared", gradients=()),),
    # facebookresearch/xformers#813
    "unaligned-bias-rows": (exactly(FLOAT_MASK, batch=2, q_len=1, kv_len=43, mask="BH1S"),),
    # Dao-AILab/flash-attention#355, ROCm/flash-attention#41
    **{
        f"d-out-{layout}": (exactly(SMALL, head_size=128, kv_heads=1, q_len=32, d_out_layout=layout),)
        for layout in ("swapped", "constant")
    },
    "packed-d-out-sliced": (replace(PACKED, d_out_layout="sliced"),),
    # pytorch/pytorch#143832
    "float32-head-256": (exactly(SMALL, dtype=FP32, heads=1, q_len=32, head_size=256),),
    # The rest were seen in torch's own kernels: 2.11 on an H100, and 2.13 on a CPU.
    "row-far-below-zero": (
        exactly(FLOAT_MASK, heads=1, q_len=192 if ON_GPU else 48, head_size=128),
        OPEN,
        fill("attn_mask", ROW, -100),
    ),
    "scores-far-below-zero-bool-mask": (
        exactly(BOOL_MASK, heads=1, q_len=192 if ON_GPU else 48),
        fill("key", (..., 0), 16),
        fill("query", (..., 0, 0), -64),
    ),
    "float32-mask": (replace(FLOAT_MASK, term_dtype=FP32),),
    "float32-mask-float64": (replace(FLOAT_MASK, dtype=torch.float64, term_dtype=FP32),),
    "causal-negative-scale": (replace(SMALL, is_causal=True, scale=-0.125),),
    "causal-zero-scale": (replace(SMALL, is_causal=True, scale=0.0),),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=sharing_kernels(trigger[0])) for name, trigger in TRIGGERS.items()]
)
def test_trigger(name, backend, request):
    if (name, backend) == ("huge-scores", "flash.fa4"):
        reason = "a limit of the library that no route can see: docs/builds.md"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    case, *edits = TRIGGERS[name]
    problem = build(case, DEVICE)
    for edit in edits:
        edit(problem.arguments)
    assert_right_or_refused(problem, backend)


def admitted(case, backend):
    problem = build(case, DEVICE)
    skip_if_refused(problem, backend)
    return problem


def results(problem, backend):
    problem = problem.with_leaves()
    torch.manual_seed(1)
    out, _ = problem.run(backend)
    leaves = [problem.arguments[name] for name in problem.gradients]
    return out, *torch.autograd.grad(out, leaves, out.detach().cos())


@sharing_kernels(CACHED)
def test_a_full_cache_is_only_read(backend):
    """Dao-AILab/flash-attention#638"""
    problem = admitted(replace(CACHED, kv_lengths=(32,)), backend)
    before = [problem.arguments[name].clone() for name in QKV]
    problem.run(backend)
    assert all(torch.equal(problem.arguments[name], copy) for name, copy in zip(QKV, before, strict=True))


@sharing_kernels(replace(CACHED, alibi="H"))
def test_alibi_counts_positions_alike_in_all_three_calls(backend):
    """Dao-AILab/flash-attention#907"""
    cached = admitted(replace(CACHED, q_len=4, kv_lengths=(30,), alibi="H", is_causal=False), backend)
    query, key, value, slopes = (cached.arguments[name] for name in (*QKV, "alibi_slopes"))
    length = key.shape[2]
    expected = attnx.scaled_dot_product_attention(
        query, key, value, alibi_slopes=slopes, q_offset=length - 4, backend="math"
    )
    torch.testing.assert_close(cached.run(backend)[0], expected, atol=2e-2, rtol=2e-2)

    packed = admitted(replace(PACKED, q_lengths=(4,), kv_lengths=(30,), alibi="H", gradients=()), backend)
    rows = {name: cached.arguments[name][0].transpose(0, 1) for name in QKV}
    out, _ = packed.changed(**rows, alibi_slopes=slopes).run(backend)
    torch.testing.assert_close(packed.folded(out), expected, atol=2e-2, rtol=2e-2)


@sharing_kernels(replace(SMALL, dropout_p=0.5))
def test_dropout_follows_torchs_generator(backend):
    """Dao-AILab/flash-attention#2088"""
    problem = admitted(replace(SMALL, q_len=16, dropout_p=0.5), backend).with_leaves()
    torch.manual_seed(3)
    first, second = problem.run(backend)[0], problem.run(backend)[0]
    torch.manual_seed(3)
    assert torch.equal(problem.run(backend)[0], first)
    assert not torch.equal(second, first)


@sharing_kernels(SMALL)
def test_autocast_unifies_mixed_dtypes(backend):
    """huggingface/diffusers#14104"""
    problem = admitted(replace(SMALL, q_len=16), backend)
    mixed = problem.changed(**{name: problem.arguments[name].float() for name in ("query", "key")})
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out, _ = mixed.with_leaves().run(backend)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, problem.with_leaves().run(backend)[0])


MANY_KEY_TILES = exactly(
    SMALL, batch=2, kv_heads=1, q_len=530 if ON_GPU else 17, kv_len=4096 if ON_GPU else 70, deterministic=True
)
REPEATED = {
    "plain": MANY_KEY_TILES,
    "dropout": replace(MANY_KEY_TILES, dropout_p=0.1),
    "bias": replace(MANY_KEY_TILES, bias="1H1S", gradients=(*QKV, "bias")),
    "dense-bias": replace(MANY_KEY_TILES, batch=17, kv_len=64, bias="LS", gradients=(*QKV, "bias")),
    "relative": replace(MANY_KEY_TILES, relative_reach=9, gradients=(*QKV, "relative_bias")),
    "slopes": replace(MANY_KEY_TILES, alibi="H", gradients=(*QKV, "alibi_slopes")),
    "sinks": replace(MANY_KEY_TILES, sinks=True, gradients=(*QKV, "sinks")),
    "packed": replace(PACKED, kv_lengths=(70, 40), deterministic=True),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=sharing_kernels(c)) for name, c in REPEATED.items()]
)
def test_the_backward_repeats_bitwise_from_the_first_call(name, backend):
    """Dao-AILab/flash-attention#2244, triton-lang/triton#4217"""
    if not ON_GPU and name != "plain" and registry.family(backend or "") == "triton":
        pytest.skip("the interpreter runs one program at a time, so it always repeats")
    problem = admitted(REPEATED[name], backend)
    first = results(problem, backend)
    for _ in range(30 if ON_GPU else 1):
        assert all(map(torch.equal, results(problem, backend), first))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current(backend):
    """triton-lang/triton#2441"""
    with torch.cuda.device(0):
        assert_right_or_refused(build(SMALL, torch.device("cuda", 1)), backend)
