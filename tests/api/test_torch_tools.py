"""torch's tools, and its rarer kinds of tensor, give with attnx what they give with torch's own function."""

import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnx
from attnx import scaled_dot_product_attention as sdpa
from attnx._runtime import checks
from attnx._torch import private
from tests.calls import CALLS, HEADS, dense, inputs, packed, paged, results
from tests.conformance.support import DEVICE, OWN_KERNELS

HALF_TOLERANCE = {"atol": 0.03, "rtol": 0.03}
BACKENDS = [None, "chunked", *OWN_KERNELS]


def half_operands():
    return [
        torch.randn(1, 2, 20, 64, device=DEVICE, dtype=torch.float16, requires_grad=True) for _ in range(3)
    ]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gradient_without_memory_counts_as_zeros(backend):
    operands = half_operands()
    gradients = torch.autograd.grad(sdpa(*operands, backend=backend).sgn().sum(), operands)
    assert not any(x.any() for x in gradients)


@pytest.mark.parametrize("backend", OWN_KERNELS)
def test_an_lse_gradient_without_memory_counts_as_zeros(backend):
    operands = half_operands()
    out, lse = sdpa(*operands, return_lse=True, backend=backend)
    found = torch.autograd.grad(out.sum() + lse.sgn().sum(), operands, retain_graph=True)
    assert_close(found, torch.autograd.grad(out.sum(), operands), **HALF_TOLERANCE)


@pytest.mark.parametrize("backend", BACKENDS)
def test_operands_and_gradients_that_torch_holds_lazily(backend):
    query, key, value = half_operands()
    zeros = torch._efficientzerotensor(key.shape, dtype=key.dtype, device=DEVICE)
    sdpa(query, key.detach(), value.detach(), backend=backend)  # the lazy ones must not ride on this
    for lazy in ((torch._neg_view(key.detach()), value.detach()), (zeros, torch._neg_view(value.detach()))):
        out, d_out = sdpa(query, *lazy, backend=backend), torch._neg_view(torch.randn_like(query))
        expected = sdpa(query, *(x.clone() for x in lazy), backend="math")
        assert_close(out, expected, **HALF_TOLERANCE)
        assert_close(*(torch.autograd.grad(x, query, d_out) for x in (out, expected)), **HALF_TOLERANCE)


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_the_flop_counter_sees_both_passes(dropout_p):
    operands, products = half_operands(), 2 * (2 * 20 * 20 * 64)
    assert count_flops(lambda: sdpa(*operands, dropout_p=dropout_p).sum().backward()) == (2 + 5) * products
    with torch.inference_mode():
        assert count_flops(lambda: sdpa(*operands, dropout_p=dropout_p)) == 2 * products


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_a_checkpoint_may_be_recomputed_outside_the_flop_counter(dropout_p, use_reentrant):
    query, key, value = half_operands()
    with FlopCounterMode(display=False):
        out = checkpoint(sdpa, query, key, value, None, dropout_p, use_reentrant=use_reentrant)
    out.sum().backward()
    # The output is linear in the values, if both runs drew one mask.
    assert_close((value.grad.float() * value).sum(), out.float().sum(), atol=0.5, rtol=0.01)


def test_a_slice_of_a_tensor_without_memory_counts_as_zeros():
    query, key, value = (x.detach() for x in half_operands())
    zeros = torch._efficientzerotensor((2, *query.shape[1:]), dtype=query.dtype, device=DEVICE)[1:]
    for _ in range(2):
        assert_close(sdpa(zeros, key, value), value.mean(2, keepdim=True).expand_as(value), **HALF_TOLERANCE)


def test_symbolic_trace_takes_a_constant_query():
    query, key, value = (x.detach() for x in half_operands())
    graph = torch.fx.symbolic_trace(lambda k, v: sdpa(query, k, v))
    assert_close(graph(key, value), sdpa(query, key, value))


def test_the_flop_counter_sees_packed_and_cached_calls():
    assert count_flops(lambda: packed(*inputs(packed))) == 4 * HEADS * 8 * (2 * 3 + 3 * 4)
    assert count_flops(lambda: paged(*inputs(paged))) == 4 * HEADS * 8 * (2 * 5 * 14)


@pytest.mark.parametrize("call", CALLS)
def test_symbolic_trace_records_one_node_that_can_be_saved(call):
    graph = torch.fx.symbolic_trace(
        {
            dense: lambda q, k, v: sdpa(
                q, k, v, is_causal=True, enable_gqa=True, q_offset=k.shape[2] - q.shape[2]
            ),
            packed: lambda q, k, v, rows, keys: packed(q, k, v, rows, keys),
            paged: lambda q, k, v, lengths, table: paged(q, k, v, lengths, table),
        }[call]
    )
    assert "attnx._" not in graph.code
    arguments = inputs(call, trains=True)
    assert_close(results(pickle.loads(pickle.dumps(graph)), *arguments), results(call, *arguments))


def test_autocast_is_seen_on_a_device_that_torchs_combined_probe_omits(monkeypatch):
    casts, x = [], torch.ones(1, 1, 2, 8, device="meta")
    monkeypatch.setattr(
        "attnx._api.sdpa.cast_for_autocast", lambda *x: casts.append(1) or checks.cast_for_autocast(*x)
    )
    sdpa(x, x, x)
    assert casts == [1]
    assert not private.may_autocast(torch.ones(1))


@pytest.mark.parametrize("has_holes", [False, True])
def test_jagged_tensors_with_ragged_heads(has_holes):
    whole = torch.randn(2, 4, 8, 10, requires_grad=True)
    x = torch.nested.narrow(whole, 1, torch.tensor([0, 1]), torch.tensor([2, 3]), layout=torch.jagged)
    x = x if has_holes else x.contiguous()
    heads = torch.cat([whole[0, :2], whole[1, 1:]])
    out, lse = sdpa(x, x, x, is_causal=True, return_lse=True)
    assert out.offsets().tolist() == [0, 2, 5]
    assert_close((out.values(), lse.values()), sdpa(heads, heads, heads, is_causal=True, return_lse=True))


def _step(batch, rows, keys, size):
    return [torch.randn(batch, 2, length, size) for length in (rows, keys, keys)]


def _five_dimensions(batch, rows, keys, _size):
    x = torch.randn(batch, 3, 2, keys, 4)
    return x[..., :rows, :], x, torch.randn(1, 3, 2, rows, keys), torch.rand(batch, 3, 2)


def _sequences(batch, rows, _keys, size):
    return torch.randn(batch * rows, 2, size), torch.arange(batch + 1) * rows, torch.rand(batch, 2)


TRACED = {
    "decoding": (_step, lambda q, k, v: sdpa(q, k, v, is_causal=True, q_offset=k.shape[2] - q.shape[2])),
    "fixed offset": (_step, lambda q, k, v: sdpa(q, k, v, is_causal=True, q_offset=2, window=(3, None))),
    "scale from a size": (_step, lambda q, k, v: sdpa(q, k, v, scale=q.shape[3] ** -0.3)),
    "slopes": (_step, lambda q, k, v: sdpa(q, k, v, alibi_slopes=q[:, :, 0, 0].abs())),
    "offsets": (_step, lambda q, k, v: sdpa(q, k, v, is_causal=True, q_offset=(q[:, 0, 0, 0] > 0).long())),
    "shared bias": (
        _five_dimensions,
        lambda q, k, bias, slopes: sdpa(q, k, k, bias=bias, alibi_slopes=slopes),
    ),
    "packed": (
        _sequences,
        lambda x, cu, slopes: attnx.varlen_attention(x, x, x, cu, cu, 9, 9, alibi_slopes=slopes),
    ),
    "cached": (
        _step,
        lambda q, k, v: attnx.kvcache_attention(q, k, v, (q[:, 0, 0, 0] > 0) + 1, window=(2, 0)),
    ),
}


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TRACED)
def test_a_trace_keeps_no_shortcut_of_its_example(name):
    make, function = TRACED[name]
    for example in ((1, 1, 2, 4), (2, 3, 3, 4)):
        function(*make(*example))
        traced = torch.jit.trace(function, make(*example))
        for sizes in ((3, 5, 9, 8), (1, 1, 7, 4)):
            arguments = make(*sizes)
            assert_close(traced(*arguments), function(*arguments))


@pytest.mark.parametrize("name", ["attn_mask", "bias"])
def test_the_advice_for_a_tokenizers_mask_hides_its_zeros(name):
    x, mask = torch.randn(1, 1, 4, 8), torch.tensor([1, 1, 0, 0])
    with pytest.raises(attnx.InvalidInputError, match=r"pass its \.bool\(\) as attn_mask\.$"):
        sdpa(x, x, x, **{name: mask})
    assert_close(sdpa(x, x, x, mask.bool()), sdpa(x, x[:, :, :2], x[:, :, :2]))
    with pytest.raises(attnx.InvalidInputError, match=r"added to the scores: cast it with \.float\(\)"):
        sdpa(x, x, x, mask.double())


def test_a_page_behind_the_window_may_have_any_number():
    query, cache, lengths = torch.randn(1, 1, 2, 8), torch.randn(3, 1, 4, 8), torch.tensor([11])

    def attend(first_page, left):
        table = torch.tensor([[first_page, 1, 2]])
        return attnx.kvcache_attention(query, cache, cache, lengths, block_table=table, window=(left, 0))

    assert_close(attend(-1, 5), attend(0, 5))
    with pytest.raises(attnx.InvalidInputError, match="names page -1"):
        attend(-1, 6)
