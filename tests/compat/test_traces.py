"""flash-attn's functions, the module and the position biases, traced at one size and run at another."""

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import attnx
from attnx.compat import flash_attn as flash

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def by_jit(function, example, _other):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.trace(Function(function), example, check_trace=False)


def by_export(function, example, other):
    """Every size in which the two sets of tensors differ is dynamic."""
    shapes = [
        [Dim.STATIC if size == new else Dim.DYNAMIC for size, new in zip(x.shape, y.shape, strict=True)]
        for x, y in zip(example, other, strict=True)
    ]
    return torch.export.export(Function(function), example, dynamic_shapes=(tuple(shapes),)).module()


def by_make_fx(function, example, _other):
    return make_fx(Function(function), tracing_mode="symbolic")(*example)


def assert_serves(trace, function, example, other):
    """The result agrees, and so does whatever the function writes into its arguments."""
    traced, copies = trace(function, example, other), [x.clone() for x in other]
    torch.testing.assert_close((traced(*copies), copies), (function(*other), list(other)))


def randn(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


# Export and make_fx take a size of 1 for a constant, and make_fx takes equal sizes for one symbol.
each_tracer = pytest.mark.parametrize(
    ("trace", "small"), [(by_jit, (1, 1, 1)), (by_export, (3, 3, 3)), (by_make_fx, (3, 5, 7))]
)
LARGE = (6, 11, 13)


@each_tracer
def test_dense(trace, small):
    def attend(q, kv):
        return flash.flash_attn_kvpacked_func(q, kv, causal=True, window_size=(7, -1), return_attn_probs=True)

    def tensors(batch, queries, keys):
        return randn((batch, queries, 4, 8), (batch, keys, 2, 2, 8))

    assert_serves(trace, attend, tensors(*small), tensors(*LARGE))


@each_tracer
def test_varlen_with_the_longest_length_as_a_tensor(trace, small):
    def attend(qkv, offsets):
        return flash.flash_attn_varlen_qkvpacked_func(qkv, offsets, offsets.diff().max(), causal=True)

    def tensors(sequences, length, _):
        return torch.randn(sequences * length, 3, 2, 8), torch.arange(sequences + 1) * length

    assert_serves(trace, attend, tensors(*small), tensors(*LARGE))


def cache_tensors(batch, new, cached):
    """q, the caches, k, the angles, the lengths and an order of the rows."""
    cache, order = (batch, new + cached, 2, 8), torch.arange(batch).flip(0)
    floats = randn((batch, new, 4, 8), cache, cache, (batch, new, 2, 8), (new + cached, 2))
    return *floats, cached - order % 2, order


ADDRESSING = {
    "rows": lambda lengths, order, room: {"cache_seqlens": lengths},
    "one length": lambda lengths, order, room: {"cache_seqlens": room},
    "left padding": lambda lengths, order, room: {
        "cache_seqlens": lengths,
        "cache_batch_idx": order,
        "cache_leftpad": lengths // 2,
    },
    "pages": lambda lengths, order, room: {"cache_seqlens": lengths, "block_table": order[:, None]},
}


def decoder(addressing):
    def decode(q, keys, values, new, angles, lengths, order):
        where = ADDRESSING[addressing](lengths, order, keys.shape[1] - new.shape[1])
        rotary = angles.cos(), angles.sin()
        return flash.flash_attn_with_kvcache(q, keys, values, new, -new, *rotary, window_size=(7, 0), **where)

    return decode


@pytest.mark.parametrize(
    ("addressing", "trace", "small"),
    [
        *((addressing, by_jit, (1, 1, 1)) for addressing in ADDRESSING),
        ("rows", by_export, (3, 3, 3)),
        ("one length", by_make_fx, (3, 5, 7)),
    ],
)
def test_kvcache(addressing, trace, small):
    assert_serves(trace, decoder(addressing), cache_tensors(*small), cache_tensors(*LARGE))


def test_a_traced_append_still_notices_a_full_cache():
    traced = by_jit(decoder("rows"), cache_tensors(2, 1, 3), None)
    q, keys, *others, lengths, order = cache_tensors(2, 1, 3)
    before, lengths[0] = keys.clone(), 4
    out = traced(q, keys, *others, lengths, order)
    assert out.isnan().flatten(1).all(1).tolist() == [True, False]
    assert torch.equal(keys[0], before[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda length: {"causal": length > 1}, "causal is a tensor"),
        (lambda length: {"window_size": (length // 2, 0)}, "computed from a size"),
    ],
)
def test_jit_refuses_an_option_that_it_would_fix(options, message):
    with pytest.raises(attnx.UnsupportedError, match=message):
        by_jit(lambda x: flash.flash_attn_func(x, x, x, **options(x.shape[1])), randn((1, 1, 2, 8)), None)


@each_tracer
def test_the_module_with_alibi(trace, small):
    module = attnx.nn.DotProductAttention(layout="sbhd", alibi=True, is_causal=True, window=(7, 0))

    def tensors(heads, queries, keys):
        return randn((queries, 2, heads, 8), (keys, 2, heads, 8))

    def attend(q, k):
        return module(q, k, k, q_offset=k.shape[0] - q.shape[0])

    assert_serves(trace, attend, tensors(*small), tensors(*LARGE))


@each_tracer
def test_slopes(trace, small):
    traced = trace(lambda x: attnx.alibi_slopes(x.shape[0]), randn(small[0]), randn(9))
    for heads in range(2, 130):
        torch.testing.assert_close(traced(torch.ones(heads)), attnx.alibi_slopes(heads), atol=0, rtol=3e-7)


@pytest.mark.parametrize("trace", [by_jit, by_export, by_make_fx])
@pytest.mark.parametrize("bidirectional", [True, False])
def test_t5_buckets(trace, bidirectional):
    def relative(table, x):
        return attnx.t5_relative_bias(table, bidirectional=bidirectional, max_distance=x.shape[0])

    assert_serves(trace, relative, randn((8, 2), 20), randn((32, 3), 128))
