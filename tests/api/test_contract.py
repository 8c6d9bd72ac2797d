"""attnx.scaled_dot_product_attention against torch's own, on torch's math kernel, edge by edge."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attnx
from attnx import scaled_dot_product_attention as attention

Q, KV = (2, 3, 4, 8), (2, 3, 6, 8)
FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
TOLERANCES = {FP16: 4e-3, BF16: 3e-2, FP32: 1e-5, FP64: 1e-12}


def torch_math(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*arguments, **options)


def operands(q=Q, k=KV, v=None, dtype=FP32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in (q, k, v or k)]


def results(function, arguments, options):
    out = function(*arguments, **options)
    leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    d_out = torch.arange(out.numel()).cos().view(out.shape).to(out.dtype)
    # Where a dimension is empty, torch's output does not depend on every input.
    return out, *torch.autograd.grad(out, leaves, d_out, materialize_grads=True)


def assert_like_torch(*arguments, reference=torch_math, **options):
    """Twice, since a repeated call skips its checks and its routing."""
    expected = results(reference, arguments, options)
    tolerance = TOLERANCES[expected[0].dtype]
    for _ in range(2):
        found = results(attention, arguments, options)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    return found


def assert_both_refuse(*arguments, error=attnx.InvalidInputError, **options):
    with pytest.raises((RuntimeError, TypeError, IndexError, ValueError)):
        torch_math(*arguments, **options)
    for _ in range(2):
        with pytest.raises(error):
            attention(*arguments, **options)


SHAPES = {
    "2-D": ((4, 8), (6, 8)),
    "3-D": ((3, 4, 8), (3, 6, 8)),
    "4-D": (Q, KV),
    "5-D": ((2, *Q), (2, *KV)),
    "6-D": ((2, 1, *Q), (1, 2, *KV)),
    "query-batch-1": ((1, 3, 4, 8), KV),
    "key-batch-1": (Q, (1, 3, 6, 8), KV),
    "value-batch-1": (Q, KV, (1, 3, 6, 8)),
    "only-value-has-a-batch": ((3, 4, 8), (3, 6, 8), KV),
    "query-2-D": ((4, 8), KV),
    "keys-2-D": (Q, (6, 8)),
    "one-key-head": (Q, (2, 1, 6, 8)),
    "one-value-head": (Q, KV, (2, 1, 6, 8)),
    "one-query-head": ((2, 1, 4, 8), KV),
    "value-size": (Q, KV, (2, 3, 6, 5)),
    "one-query": ((2, 3, 1, 8), KV),
    "one-key": (Q, (2, 3, 1, 8)),
    "more-queries-than-keys": ((2, 3, 9, 8), KV),
    "no-batch": ((0, 3, 4, 8), (0, 3, 6, 8)),
    "no-heads": ((2, 0, 4, 8), (2, 0, 6, 8)),
    "no-queries": ((2, 3, 0, 8), KV),
    "no-value-size": (Q, KV, (2, 3, 6, 0)),
    "no-keys": (Q, (2, 3, 0, 8)),
    "no-head-size": ((2, 3, 4, 0), (2, 3, 6, 0), KV),
}


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(name, is_causal):
    assert_like_torch(*operands(*SHAPES[name]), is_causal=is_causal)


def test_without_keys_the_query_is_not_broadcast():
    """As in torch 2.13. torch 2.11 does broadcast it."""
    assert torch.equal(attention(*operands((1, 3, 4, 8), (2, 3, 0, 8))), torch.zeros(1, 3, 4, 8))


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 8, 4, 8), (2, 2, 6, 8)),
        ((2, 8, 4, 8), (2, 2, 6, 8), (2, 4, 6, 8)),
        ((2, 6, 4, 8), (2, 2, 6, 8), (2, 3, 6, 8)),
        ((2, 8, 4, 8), (1, 1, 6, 8), (2, 4, 6, 8)),
        ((8, 4, 8), (2, 6, 8)),
        ((3, 2, 4, 4, 8), (2, 2, 6, 8)),
    ],
)
def test_grouped_heads(shapes):
    assert_like_torch(*operands(*shapes), enable_gqa=True)
    assert_like_torch(*operands(*shapes), torch.randn(shapes[0][-3], 4, 6), enable_gqa=True)


@pytest.mark.parametrize(
    ("shapes", "enable_gqa"),
    [
        (((8,), (8,)), False),
        ((Q, (3, 3, 6, 8)), False),
        (((2, 4, 4, 8), (2, 2, 6, 8)), False),
        (((2, 4, 4, 8), KV), True),
        ((Q, (2, 3, 6, 7), KV), False),
        ((Q, KV, (2, 3, 7, 8)), False),
    ],
)
def test_shapes_that_do_not_fit(shapes, enable_gqa):
    assert_both_refuse(*operands(*shapes), enable_gqa=enable_gqa)


def mask_of(shape, kind):
    return torch.rand(shape) < 0.7 if kind == "bool" else torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize(
    "shape",
    [(), (6,), (4, 6), (1, 6), (4, 1), (3, 4, 6), (2, 1, 1, 6), (2, 1, 4, 6), (2, 1, 1, 1), (2, 3, 4, 6)],
)
def test_mask_shapes(shape, kind):
    assert_like_torch(*operands(), mask_of(shape, kind))


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((), (4, 6)),
        ((3,), (6,)),
        ((3,), (3, 1, 6)),
        ((2, 5, 3), (2, 1, 3, 4, 6)),
        ((2, 5, 3), (5, 1, 1, 6)),
        ((2, 5, 3), (2, 5, 1, 1, 6)),
        ((2, 3, 2, 1), (2, 1, 2, 1, 4, 6)),
        ((2, 0, 3), (2, 1, 3, 4, 6)),
    ],
)
def test_masks_at_other_ranks(leading, shape, kind):
    *tensors, mask = *operands((*leading, 4, 8), (*leading, 6, 8)), mask_of(shape, kind)
    assert_like_torch(*tensors, mask.detach() if 0 in leading else mask)


@pytest.mark.parametrize("shape", [(2, 6), (2, 4, 6), (4, 3, 4, 6), (1, 2, 3, 4, 6), (4, 5)])
def test_masks_that_do_not_broadcast(shape):
    assert_both_refuse(*operands(), torch.randn(shape))


def test_a_mask_does_not_enlarge_the_batch():
    assert_both_refuse(*operands((1, 3, 4, 8), (1, 3, 6, 8)), torch.randn(2, 3, 4, 6))


@pytest.mark.parametrize("dtype", [FP16, BF16, FP64])
def test_a_float32_mask_suits_every_dtype(dtype):
    assert_like_torch(*operands(k=(2, 3, 32, 8), dtype=dtype), torch.randn(4, 32))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, FP16, FP64])
def test_other_mask_dtypes(dtype):
    assert_both_refuse(*operands(), torch.ones(4, 6, dtype=dtype))


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_mask_and_is_causal_both_apply(kind):
    def combined(query, key, value, mask, is_causal):
        hidden = torch.ones(4, 6).triu(1).bool()
        return torch_math(
            query, key, value, mask.masked_fill(hidden, False if kind == "bool" else -torch.inf)
        )

    assert_like_torch(*operands(), mask_of((4, 6), kind), is_causal=True, reference=combined)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
@pytest.mark.parametrize("filler", ["False", "-inf", "finfo.min"])
def test_a_row_that_is_masked_out(filler, dtype):
    mask = torch.ones(4, 6, dtype=torch.bool) if filler == "False" else torch.zeros(4, 6, dtype=dtype)
    mask[1] = {"False": False, "-inf": -torch.inf, "finfo.min": torch.finfo(dtype).min}[filler]
    out, d_query, *_ = assert_like_torch(*operands(dtype=dtype), mask)
    assert bool(out[:, :, 1].any()) == bool(d_query[:, :, 1].any()) == (filler == "finfo.min")


def test_a_row_at_minus_1e9():
    assert_like_torch(*operands(), torch.tensor([0, -1e9, 0, 0])[:, None].repeat(1, 6))


def test_dropout_of_everything():
    out, d_query, *_ = assert_like_torch(*operands(), dropout_p=1)
    assert not out.any()
    assert not d_query.any()


def test_dropout_applies_without_gradients():
    tensors = operands()
    with torch.no_grad():
        assert not torch.equal(attention(*tensors, dropout_p=0.5), attention(*tensors, dropout_p=0.5))


@pytest.mark.parametrize("dropout_p", [1.5, -0.1, float("nan")])
def test_dropout_out_of_range(dropout_p):
    with pytest.raises(RuntimeError, match="dropout_p"):
        attention(*operands(), dropout_p=dropout_p)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("scale", [0, -0.5, 2, torch.tensor(0.3)])
def test_scale(scale, is_causal):
    assert_like_torch(*operands(), scale=scale, is_causal=is_causal)


def test_a_tensor_scale_is_read_at_every_call():
    scale = torch.tensor(0.3)
    assert_like_torch(*operands(), scale=scale)
    assert_like_torch(*operands(), scale=scale.fill_(1.5))


def test_arguments_by_position_and_by_name():
    query, key, value = operands()
    assert torch.equal(
        attention(query, key, value, None, 0.0, True),
        attention(query=query, key=key, value=value, attn_mask=None, dropout_p=0.0, is_causal=True),
    )
    assert_both_refuse(query, key, value, None, 0.0, False, 0.5, error=TypeError)


@pytest.mark.parametrize("options", [{"is_causal": 1}, {"is_causal": None}, {"dropout_p": None}])
def test_argument_types(options):
    attention(*operands(), is_causal=True)  # a cached True must not admit 1
    assert_both_refuse(*operands(), error=TypeError, **options)


@pytest.mark.parametrize("dtypes", [(FP32, FP16, FP32), (FP32, FP32, FP64), (torch.int64,) * 3])
def test_mixed_or_integer_operands(dtypes):
    assert_both_refuse(*(x.detach().to(dtype) for x, dtype in zip(operands(), dtypes, strict=True)))


def test_float64_passes_gradcheck_to_second_order():
    tensors = operands((1, 2, 3, 2), (1, 2, 4, 2), dtype=FP64)
    function = functools.partial(attention, is_causal=True)
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, tensors)


def forward_mode(function, query, key, value):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(query, query.cos()), key, value)).tangent


def double_backward(function, query, key, value):
    query = query.clone().requires_grad_()
    (d_query,) = torch.autograd.grad(function(query, query, query).sin().sum(), query, create_graph=True)
    return torch.autograd.grad(d_query.square().sum(), query)


def loss_of(function):
    return lambda *tensors: function(*tensors).sin().sum()


TRANSFORMS = {
    "double-backward": double_backward,
    "forward-ad": forward_mode,
    "jvp": lambda f, *x: torch.func.jvp(f, x, x),
    "vmap": lambda f, *x: torch.vmap(f)(*x),
    "vmap-over-masks": lambda f, *x: torch.vmap(lambda mask: f(*x, mask))(x[1][0, :, :4, :6] > -1),
    "vmap-over-queries": lambda f, q, k, v: torch.vmap(f, (0, None, None))(torch.stack([q, -q]), k, v),
    "grad": lambda f, *x: torch.func.grad(loss_of(f), (0, 1, 2))(*x),
    "vmap-grad": lambda f, *x: torch.vmap(torch.func.grad(loss_of(f)))(*x),
    "hessian": lambda f, *x: torch.func.hessian(loss_of(f))(*(each[0, 0] for each in x)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    tensors = [x.detach() for x in operands()]
    attention(*tensors)  # a route cached outside a transform must not serve inside one
    for _ in range(2):
        found = TRANSFORMS[name](attention, *tensors)
        torch.testing.assert_close(found, TRANSFORMS[name](torch_math, *tensors), atol=1e-4, rtol=1e-4)


def test_dropout_under_vmap():
    twins = [x.detach().expand(2, *x.shape) for x in operands()]
    dropping = functools.partial(attention, dropout_p=0.5)
    assert torch.equal(*torch.vmap(dropping, randomness="same")(*twins))
    assert not torch.equal(*torch.vmap(dropping, randomness="different")(*twins))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropping)(*twins)


def test_meta_tensors():
    tensors = [x.to("meta") for x in operands(v=(2, 3, 6, 5), dtype=BF16)]
    for _ in range(2):
        out = attention(*tensors, is_causal=True, dropout_p=0.1)
        assert (out.shape, out.dtype, out.is_meta, out.requires_grad) == ((2, 3, 4, 5), BF16, True, True)


def jagged(lengths, heads=3):
    """The leaf [tokens, H, D], and the jagged [B, H, length, D] over it."""
    rows = torch.randn(sum(lengths), heads, 8, requires_grad=True)
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return rows, torch.nested.nested_tensor_from_jagged(rows, offsets).transpose(1, 2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(is_causal):
    lengths = ([3, 5, 1], [4, 2, 6], [4, 2, 6])
    leaves, nested = zip(*map(jagged, lengths), strict=True)

    def in_turn(*rows):
        sequences = zip(
            *(x.transpose(0, 1).split(n, 1) for x, n in zip(rows, lengths, strict=True)), strict=True
        )
        return torch.cat([torch_math(*each, is_causal=is_causal) for each in sequences], 1).transpose(0, 1)

    def at_once(*rows):
        out = attention(*nested, is_causal=is_causal)
        assert (out.layout, out.shape) == (torch.jagged, nested[0].shape)
        return out.transpose(1, 2).values()

    torch.testing.assert_close(results(at_once, leaves, {}), results(in_turn, leaves, {}))


def test_jagged_tensors_with_holes_or_without_heads():
    padded, lengths = torch.randn(2, 6, 8), torch.tensor([3, 5])
    nested = torch.nested.narrow(padded, 1, torch.tensor([1, 0]), lengths, layout=torch.jagged)
    out, lse = attention(nested, nested, nested, return_lse=True)
    for found, found_lse, rows in zip(
        out.unbind(), lse.unbind(), (padded[0, 1:4], padded[1, :5]), strict=True
    ):
        torch.testing.assert_close(found, torch_math(rows, rows, rows))
        torch.testing.assert_close(found_lse, (rows @ rows.T / 8**0.5).logsumexp(1))


def test_jagged_tensors_take_no_mask_or_dense_keys():
    _, nested = jagged([3, 5])
    assert_both_refuse(nested, nested, nested, torch.ones(5, 5, dtype=torch.bool), error=ValueError)
    assert_both_refuse(nested, torch.randn(KV), torch.randn(KV), error=ValueError)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("queries", [1, 4, 6, 9])
@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_causal_bias(make, queries):
    visible = torch.ones(queries, 6, dtype=torch.bool).tril(6 - queries if make is causal_lower_right else 0)

    def with_dense_mask(*tensors, attn_mask):
        return torch_math(*tensors, visible)

    assert_like_torch(*operands((2, 3, queries, 8)), attn_mask=make(queries, 6), reference=with_dense_mask)


def test_causal_bias_that_conflicts():
    assert_both_refuse(*operands(), causal_upper_left(4, 6), is_causal=True, error=ValueError)
    assert_both_refuse(*operands(), causal_lower_right(3, 6), error=RuntimeError)
    assert_like_torch(*operands(), attn_mask=causal_upper_left(3, 5))


@pytest.mark.parametrize("target", [BF16, FP16])
@pytest.mark.parametrize("dtypes", [(FP32,) * 3, (FP32, FP16, BF16), (FP64,) * 3])
def test_autocast(dtypes, target):
    tensors = [x.detach().to(dtype).requires_grad_() for x, dtype in zip(operands(), dtypes, strict=True)]
    attention(*operands())  # the route of float32 must not serve under autocast
    expected = results(torch.autocast("cpu", target)(torch_math), tensors, {})
    for _ in range(2):
        found = results(torch.autocast("cpu", target)(attention), tensors, {})
        torch.testing.assert_close(found, expected, atol=TOLERANCES[BF16], rtol=TOLERANCES[BF16])


def test_autocast_leaves_float64_alone():
    query, key, value = operands()
    with torch.autocast("cpu"):
        assert_both_refuse(query.double(), key, value)


def test_autocast_turns_a_float32_finfo_min_into_minus_infinity():
    mask = torch.zeros(4, 6)
    mask[1] = torch.finfo(FP32).min
    with torch.autocast("cpu"):
        out, *_ = assert_like_torch(*operands(), mask)
    assert not out[:, :, 1].any()


@pytest.mark.parametrize("shapes", [SHAPES[name] for name in ("2-D", "3-D", "4-D", "5-D", "one-query-head")])
def test_contiguous_inputs_give_a_contiguous_output(shapes):
    assert attention(*operands(*shapes)).is_contiguous()


def test_the_output_follows_the_layout_of_a_transposed_query():
    tensors = [x.transpose(1, 2) for x in operands((2, 4, 3, 8), (2, 6, 3, 8))]
    for _ in range(2):
        assert attention(*tensors).stride() == F.scaled_dot_product_attention(*tensors).stride()


def test_parameters_are_tensors_too():
    assert_like_torch(*map(torch.nn.Parameter, operands()), torch.nn.Parameter(torch.randn(4, 6)))
