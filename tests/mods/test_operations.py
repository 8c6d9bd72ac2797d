"""Each operation that can be traced has torch's value and gradient, on every backend that evaluates it."""

import math

import numpy
import pytest
import torch
from torch.nn import functional

import attnx
from attnx._core.call import Call
from attnx._mods.functions import FUNCTIONS
from attnx._mods.recorder import Recorder
from attnx._mods.tracing import trace
from tests.conformance.support import DEVICE, OWN_KERNELS
from tests.mods.formula import assert_same_step, attention, operands


def score_terms(table, wide, gate, flags):
    """Functions of the score s, the distance d, the head h and the key j, by kind."""
    return {
        "arithmetic": lambda s, d, h, j: (
            torch.add(s, d, alpha=0.1) - torch.sub(gate, s, alpha=2) * s / (s.square() + 1) - (+s).neg()
            + (s.abs() + 1).reciprocal() + numpy.float32(0.5) * s + (1 - s).clone() + s * s.detach()
        ),
        "powers": lambda s, d, h, j: (
            s**3 / 9 + (s.abs() + 0.5) ** gate + 1.5**s + (-s.abs() - 1) ** -3 + 2**h * s + d**2 / 99 + s**0
            + (s * s + 1).sqrt() + (s * s + 1).rsqrt()
        ),
        "exponentials": lambda s, d, h, j: (
            (s / 3).exp() + torch.exp2(s / 3) + (s / 3).expm1() + s.abs().log1p() + (s * s + 1).log()
            + (s * s + 1).log2() + (s * s + 1).log10() + torch.ops.aten.sin(s) + s.cos() + s.erf() + s.tanh()
        ),
        "activations": lambda s, d, h, j: (
            functional.gelu(s) - functional.gelu(s, approximate="tanh") * 2 + functional.silu(s) + s.relu()
            + functional.softplus(s * 15) / 15 + functional.logsigmoid(s) + functional.elu(s) + s.sigmoid()
            + functional.leaky_relu(s, 0.2)
        ),
        "choices": lambda s, d, h, j: (
            torch.where(d > 1, s, 0.5) + s.where(d < 0, gate) + gate.where(d == 2, s) + s.clamp(-0.5, 0.7)
            + s.masked_fill(flags[j], 2) + torch.maximum(s, gate) + torch.min(s, -s) + s.clamp_min(gate)
            + s.clamp_max(0.1) + s.sign() + torch.maximum(gate, gate + 0 * d) + d.clamp(max=2)
        ),
        "division": lambda s, d, h, j: s + 0.3 * (
            d // 3 + d // -4 + d % 5 + d % -3 + d // (h + 2) + d % (h - 3) + torch.fmod(d, 4) + 7 // (j + 1)
            + torch.div(d, 3, rounding_mode="trunc") + torch.div(d, -2, rounding_mode="floor") + d // 1
            + wide[j] // 7 % 5 + (wide[j] + 2**40) % 3
        ),
        "rounding": lambda s, d, h, j: s + 0.3 * (
            (d / 3).floor() + (d / 3).ceil() + (d / 3).trunc() + (d / 2).round() + (d / 7).int() + d / 4 % 1.5
            + (d / 4) // 0.5 + d.bool().long() + d.to(torch.float32).type_as(table)
        ),
        "remainders": lambda s, d, h, j: (
            s + j.float() % 0.2 * 10 + d.float() // 0.1 % 2 + d / 8 % -0.3 + torch.fmod(d / 8, 0.3)
            + j / 9 % math.inf + (s * 3) % gate + torch.fmod(s * 3, -gate)
        ),
        "thresholds": lambda s, d, h, j: s + 0.5 * (
            ((d * d + 16) ** 0.5 <= 5).float() + (3.0 ** (j % 5).float()).long() % 2
            + ((j + 1.0) ** -0.5 >= 0.5) + ((j + d) * 0.1 - j * 0.1 >= 0)
        ),
        "casts": lambda s, d, h, j: s + 0.3 * (
            (d / 4).to(int) + d.to(bool) + d.to(float).float() + (d / 3).to(wide[:, None][j].dtype)
            + (d / 2).type_as(wide.expand(2, -1)[:, j]) + torch.ones_like(j, dtype=int) * j / 4
            + table.type_as(s)[h, j] + s.to(s.device, non_blocking=True)
        ),
        "bits": lambda s, d, h, j: s + 0.2 * (
            (d & 5) + (d | 2) - (d ^ j) + (~d >> 1) + (d << h) + (d >> 40) + (d << 33) + (flags[j] ^ (d > 0))
            + ((d >= 0) + flags[j]) * 2 + torch.logical_and(d, j) + torch.logical_or(d, h) * ~flags[j]
            + torch.logical_not(d) + torch.logical_xor(d, j) + (d != 1) * (d <= 3)
        ),
        "tests": lambda s, d, h, j: s * (1 / d).isinf() + (d / d).isnan() + (1 / d).isfinite() * 2.0,
        "makers": lambda s, d, h, j: (
            s * torch.ones_like(s) + torch.zeros_like(d) + torch.full_like(s, 2.5) * d / 9
            + s.new_ones(()) * s + s.new_full((), 0.1) * j + d.new_zeros(()) + torch.tensor(0.3) * s
        ),
        "indices": lambda s, d, h, j: (
            s + table[h, d] + table[-1][j] + table[:, -j].sum() + table[..., 2][h] + table[h, 1::2][j // 3]
            + table.exp()[h, wide[j] % 11] + functional.embedding(j, table.T)[1]
        ),
        "vectors": lambda s, d, h, j: (
            torch.dot(table[:, j], table[:, d]) * s + (table[:, j] > d.unsqueeze(-1)).any(-1)
            + table[:, j].amax() + (table[:, j] * s).mean() + (table[:, j] < 1).all()
            + torch.stack([s, -s]).amin(0) + table[:1, j].squeeze()
            + torch.stack([gate, gate + 0, s, gate * 1]).amax(0) * s
        ),
    }  # fmt: skip


KINDS = list(score_terms(*[None] * 4))


def check_kind(kind, backend, device):
    qkv, learned = (
        operands(batch=1),
        [torch.randn(2, 11, requires_grad=True), torch.tensor(0.7, requires_grad=True)],
    )
    read = learned[0], torch.randint(-99, 99, (11,)), learned[1], torch.rand(11) < 0.5

    def score_mod(place):
        term = score_terms(*(x.to(place) for x in read))[kind]
        return lambda score, b, h, q_idx, kv_idx: term(score, q_idx - kv_idx, h, kv_idx)

    moved = (x.to(device) for x in qkv)
    found = attnx.scaled_dot_product_attention(*moved, score_mod=score_mod(device), backend=backend).cpu()
    assert_same_step(found, attention(*qkv, score_mod("cpu")), [*qkv, *learned], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["math", "chunked", *OWN_KERNELS[:1]])
def test_operations_mean_what_they_do_in_torch(backend, kind):
    check_kind(kind, backend, DEVICE)


def test_those_kinds_call_every_function(monkeypatch):
    called, call = set(), Recorder.call
    monkeypatch.setattr(
        Recorder, "call", lambda r, name, *x: called.add(FUNCTIONS[name]) or call(r, name, *x)
    )
    for kind in KINDS:
        check_kind(kind, "math", "cpu")
    simple = {"bfloat16", "double", "float", "half", "divmod", "new_tensor", "max", "minimum"}
    assert {x for x in FUNCTIONS if FUNCTIONS[x] not in called and "__" not in x} <= simple


def test_dividing_by_a_reciprocal_is_exact():
    pytest.importorskip("triton")
    from attnx.backends.triton.host.mods import reciprocal

    for divisor in (*range(1, 300), 2**16 + 1, 2**30 - 1, 2**30, 2**30 + 1, 2**31 - 1):
        multiplier, shift = reciprocal(divisor)
        assert -(2**31) <= multiplier < 0
        top = (2**31 - 1) // divisor * divisor
        for x in (0, divisor - 1, divisor, top - 1, top, 2**31 - 1):
            assert x * (multiplier + 2**32) >> 31 + shift == x // divisor


@pytest.mark.parametrize("backend", ["math", "chunked", *OWN_KERNELS[:1]])
@pytest.mark.parametrize("index", [5, -6, 2**31 - 1, -(2**31), 2**40, -(2**40)])
def test_an_index_out_of_range_reads_the_last_element_and_nothing_beyond(index, backend):
    qkv, memory = operands(batch=1, device=DEVICE), torch.full((15,), math.nan, device=DEVICE)
    memory[5:10] = torch.randn(5)
    table = memory.requires_grad_()[5:10]

    def attend(place):
        return attnx.scaled_dot_product_attention(
            *qkv, score_mod=lambda s, b, h, i, j: s * table[torch.where(j > 3, place, j)], backend=backend
        )

    torch.testing.assert_close(attend(index), attend(4))
    gradients = [torch.autograd.grad(attend(x).square().sum(), table)[0] for x in (index, 4)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.half, torch.bfloat16, torch.double]
)
@pytest.mark.parametrize("backend", ["chunked", *OWN_KERNELS[:1]])
def test_a_captured_tensor_of_any_dtype(backend, dtype):
    qkv = [x.detach() for x in operands(batch=1, heads=1, device=DEVICE)]
    table = torch.randint(-128, 128, (11,), device=DEVICE).to(dtype)
    found = attnx.scaled_dot_product_attention(
        *qkv, score_mod=lambda s, b, h, i, j: s + table[j] / 64, backend=backend
    )
    expected = attnx.scaled_dot_product_attention(*qkv, bias=table.float() / 64, backend="math")
    torch.testing.assert_close(found, expected)


def test_a_float64_score_has_that_dtype():
    qkv, table = operands(dtype=torch.float64), torch.randn(11, dtype=torch.float64)
    found = attnx.scaled_dot_product_attention(*qkv, score_mod=lambda s, b, h, i, j: s + table.to(s.dtype)[j])
    torch.testing.assert_close(
        found, attnx.scaled_dot_product_attention(*qkv, bias=table), atol=1e-12, rtol=0
    )


@pytest.mark.parametrize("backend", ["math", "chunked", *OWN_KERNELS])
@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.bfloat16).min, -math.inf])
def test_a_learned_factor_on_a_float_mask_with_a_padded_row(lowest, backend):
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    qkv = operands(16, 16, batch=1, heads=1, size=64, dtype=dtype, device=DEVICE)
    factor = torch.tensor([0.7], device=DEVICE, requires_grad=True)
    mask = torch.zeros(16, 16, dtype=dtype, device=DEVICE)
    mask[:, :3] = mask[0] = lowest

    def step(**options):
        out = attnx.scaled_dot_product_attention(*qkv, score_mod=lambda s, b, h, *_: s * factor[h], **options)
        return torch.autograd.grad(out[:, :, 1:].float().square().sum(), [*qkv, factor])

    found, expected = step(attn_mask=mask, backend=backend), step(attn_mask=mask == 0, backend="math")
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x, y, atol=8 * torch.finfo(dtype).eps * y.abs().max().item(), rtol=1e-4)


@pytest.mark.parametrize("backend", ["math", "chunked", *OWN_KERNELS])
def test_a_learned_factor_on_a_score_that_the_function_has_hidden(backend):
    qkv = operands(16, 16, batch=1, heads=1, size=64, dtype=torch.float16, device=DEVICE)
    factor = torch.tensor([0.7], device=DEVICE, requires_grad=True)
    found = attnx.scaled_dot_product_attention(
        *qkv, score_mod=lambda s, b, h, i, j: torch.where(i >= j, s, -math.inf) * factor[h], backend=backend
    )
    expected = attnx.scaled_dot_product_attention(
        *qkv, score_mod=lambda s, b, h, *_: s * factor[h], is_causal=True, backend="math"
    )
    assert_same_step(found, expected, [*qkv, factor], atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("backend", ["chunked", *OWN_KERNELS])
def test_a_mask_that_compares_products_hides_the_same_pairs_in_both_passes(backend):
    qkv = operands(40, 40, batch=1, heads=1, size=64, dtype=torch.float16, device=DEVICE)
    found = attnx.scaled_dot_product_attention(
        *qkv, mask_mod=lambda b, h, i, j: i * 0.1 - j * 0.1 >= 0, backend=backend
    )
    expected = attnx.scaled_dot_product_attention(*qkv, is_causal=True, backend="math")
    assert_same_step(found, expected, qkv, atol=1e-2, rtol=1e-2)


def test_a_fresh_closure_has_the_same_kernels_and_its_own_values():
    pytest.importorskip("triton")
    from attnx.backends.triton.backend import PortableBackend
    from attnx.backends.triton.runtime.compiler import kernel_key
    from tests.backends.triton.test_plans import H100

    kernels, state = set(), {}
    for length, width, factor in ((200, 1, 0.0), (333, 16, 1.0), (1000, 7, -2.5)):
        state.update(table=torch.randn(2, length), width=width, factor=factor)

        def score_mod(score, b, h, q_idx, kv_idx):
            return score + state["table"][h, kv_idx // state["width"]] * state["factor"]

        def mask_mod(b, h, q_idx, kv_idx, width=width):
            return q_idx + width >= kv_idx

        qkv = operands(length, length, batch=1)
        found = attnx.scaled_dot_product_attention(*qkv, score_mod=score_mod, mask_mod=mask_mod)
        torch.testing.assert_close(found, attention(*qkv, score_mod, mask_mod))
        call, passes = (
            Call(*qkv, 0.25, mods=trace(found.device, score_mod, mask_mod)),
            PortableBackend().passes,
        )
        plans = (
            passes.forward_plan(call, True, H100),
            passes.backward_plan(call, frozenset({"capture0"}), H100),
        )
        kernels.add(tuple(kernel_key(launch) for plan in plans for launch in plan.launches))
    assert len(kernels) == 1
