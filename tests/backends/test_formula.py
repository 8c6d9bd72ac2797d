"""The math backend against the formula spelled out entry by entry, and the dropout mask's statistics."""

import functools
import itertools
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attnx
from attnx._core.call import Call
from attnx._core.dropout import draw_seeds, kept
from attnx.backends.math import formula

B, H, HKV, L, S, D, DV = 2, 4, 2, 3, 5, 4, 3


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def score(query, key, b, h, i, j, options):
    """The logit of query i for key j, or None where the key is hidden."""

    def entry(name):
        term = options[name]
        return term[
            tuple(n if size > 1 else 0 for n, size in zip((b, h, i, j), term.shape, strict=True))
        ].item()

    offset = options.get("q_offset", 0)
    d = j - (i + (offset if isinstance(offset, int) else int(offset[b])))
    left, right = options.get("window", (None, None))
    if (options.get("is_causal") and d > 0) or (left is not None and d < -left):
        return None
    if (right is not None and d > right) or ("attn_mask" in options and entry("attn_mask") is False):
        return None
    s = options.get("scale", 1 / math.sqrt(len(query))) * sum(x * y for x, y in zip(query, key, strict=True))
    if "softcap" in options:
        s = options["softcap"] * math.tanh(s / options["softcap"])
    if "bias" in options:
        s += entry("bias")
    if "relative_bias" in options:
        reach = options["relative_bias"].shape[1] // 2
        s += options["relative_bias"][h, max(-reach, min(reach, d)) + reach].item()
    if "alibi_slopes" in options:
        slopes = options["alibi_slopes"]
        s -= (slopes[h] if slopes.dim() == 1 else slopes[b, h]).item() * abs(d)
    if "attn_mask" in options and options["attn_mask"].is_floating_point():
        s += entry("attn_mask")
    return s


def by_loops(query, key, value, **options):
    out, lse = query.new_zeros(*query.shape[:3], value.shape[3]), query.new_zeros(query.shape[:3])
    for b, h, i in itertools.product(*map(range, lse.shape)):
        g = h // (query.shape[1] // key.shape[1])
        row = query[b, h, i].tolist()
        logits = {j: score(row, k, b, h, i, j, options) for j, k in enumerate(key[b, g].tolist())}
        weights = {j: math.exp(s) for j, s in logits.items() if s is not None}
        total = sum(weights.values()) + (math.exp(options["sinks"][h]) if "sinks" in options else 0)
        lse[b, h, i] = math.log(total) if total else -math.inf
        for j, weight in weights.items():
            out[b, h, i] += weight / total * value[b, g, j]
    return out, lse


def by_math(*tensors, **options):
    return attnx.scaled_dot_product_attention(
        *tensors, **options, enable_gqa=True, return_lse=True, backend="math"
    )


def operands(queries=L):
    return normal(B, H, queries, D), normal(B, HKV, S, D), normal(B, HKV, S, DV)


def sequence_options():
    """Every option that all three calls take."""
    return {
        "scale": 0.7, "is_causal": True, "window": (3, None), "softcap": 1.5, "sinks": normal(H),
        "relative_bias": normal(H, 3), "alibi_slopes": normal(B, H),
    }  # fmt: skip


OPTIONS = {
    "plain": dict,
    "scale": lambda: {"scale": -0.3},
    "causal": lambda: {"is_causal": True},
    "bottom-right": lambda: {"is_causal": True, "q_offset": S - L},
    "one-short-of-the-last-key": lambda: {"is_causal": True, "q_offset": S - 2},
    "at-the-last-key": lambda: {"is_causal": True, "q_offset": S - 1, "window": (2, 1)},
    "empty-rows": lambda: {"is_causal": True, "q_offset": -2},
    "empty-rows-with-sinks": lambda: {"is_causal": True, "q_offset": -2, "sinks": normal(H)},
    "window": lambda: {"window": (1, 2)},
    "window-left": lambda: {"window": (0, None), "q_offset": 1},
    "window-wider-than-int32": lambda: {"window": (2**40, 0)},
    "causal-narrows-the-window": lambda: {"window": (1, 2), "is_causal": True},
    "softcap-before-bias": lambda: {"softcap": 0.5, "bias": normal(1, H, L, S)},
    "alibi": lambda: {"alibi_slopes": normal(H), "q_offset": 1},
    "relative": lambda: {"relative_bias": normal(H, 3)},
    "relative-long": lambda: {"relative_bias": normal(H, 21), "q_offset": torch.tensor([4, -1])},
    "bool-mask": lambda: {"attn_mask": normal(B, 1, L, S) > 0},
    "padding": lambda: {"attn_mask": normal(B, 1, 1, S) > 0},
    "everything": lambda: (
        sequence_options()
        | {"attn_mask": normal(B, 1, 1, S), "bias": normal(1, H, L, S), "q_offset": torch.tensor([2, -1])}
    ),
}


@pytest.mark.parametrize("queries", [L, 1])
@pytest.mark.parametrize("name", OPTIONS)
def test_dense(name, queries):
    tensors, options = operands(queries), OPTIONS[name]()
    for term in {"attn_mask", "bias"} & options.keys():
        options[term] = options[term][:, :, :queries]
    for _ in range(2):
        torch.testing.assert_close(by_math(*tensors, **options), by_loops(*tensors, **options))


@pytest.mark.parametrize("bias_batch", [(B, 1), (1, 3), (B, 3)])
def test_five_dimensions_are_a_loop_over_the_second(bias_batch):
    tensors = [torch.stack(three, 1) for three in zip(operands(), operands(), operands(), strict=True)]
    options = {
        "bias": normal(*bias_batch, H, L, S),
        "attn_mask": normal(B, 3, 1, 1, S) > 0,
        "alibi_slopes": normal(B, 3, H),
        "q_offset": torch.randint(3, (B, 3)),
    }
    out, lse = by_math(*tensors, **options)
    for n in range(3):
        parts = {name: x.expand(B, 3, *x.shape[2:])[:, n] for name, x in options.items()}
        torch.testing.assert_close((out[:, n], lse[:, n]), by_loops(*(x[:, n] for x in tensors), **parts))


def one_sequence(query, key, value, b, options):
    """Sequence b by loops, from [H, length, size] tensors, with its last query at its last key."""
    own = options | {"alibi_slopes": options["alibi_slopes"][b], "q_offset": key.shape[1] - query.shape[1]}
    return [x[0] for x in by_loops(query[None], key[None], value[None], **own)]


def test_packed_sequences():
    cu_q, cu_k = [0, 2, 2, 6, 7], [0, 5, 6, 8, 8]
    query, key, value = normal(9, H, D), normal(10, HKV, D), normal(10, HKV, DV)
    query[7:] = key[8:] = value[8:] = torch.nan
    options = sequence_options() | {"alibi_slopes": normal(4, H)}
    out, lse = attnx.varlen_attention(
        query,
        key,
        value,
        torch.tensor(cu_q),
        torch.tensor(cu_k),
        4,
        5,
        **options,
        return_lse=True,
        backend="math",
    )
    for b in range(4):
        rows, keys = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
        expected = one_sequence(
            *(x.transpose(0, 1) for x in (query[rows], key[keys], value[keys])), b, options
        )
        torch.testing.assert_close([out[rows].transpose(0, 1), lse[:, rows]], expected)
    assert not out[7:].any()


@pytest.mark.parametrize("is_paged", [False, True])
def test_caches(is_paged):
    lengths, options = [5, 2], sequence_options()
    query, keys, values = normal(B, H, L, D), normal(B, HKV, 6, D), normal(B, HKV, 6, DV)
    for b, length in enumerate(lengths):
        keys[b, :, length:] = values[b, :, length:] = torch.nan
    caches, table = (keys, values), None
    if is_paged:
        caches = [torch.stack([x[0, :, 3:], x[1, :, :3], x[0, :, :3]]) for x in caches]
        table = torch.tensor([[2, 0], [1, -7]])
    out, lse = attnx.kvcache_attention(
        query, *caches, torch.tensor(lengths), block_table=table, **options, return_lse=True, backend="math"
    )
    for b, length in enumerate(lengths):
        expected = one_sequence(query[b], keys[b, :, :length], values[b, :, :length], b, options)
        torch.testing.assert_close([out[b], lse[b]], expected)


def test_every_gradient_is_the_derivative():
    options = OPTIONS["everything"]()
    names = [name for name, x in options.items() if torch.is_tensor(x) and x.is_floating_point()]

    def function(*tensors):
        return by_math(*tensors[:3], **options | dict(zip(names, tensors[3:], strict=True)))

    inputs = [x.requires_grad_() for x in (*operands(), *(options[name] for name in names))]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def test_empty_rows_and_padding_pass_back_zeros():
    query, key, value = operands()
    mask = torch.tensor([[False] * S, [True, True, False, False, False]])[:, None, None]
    leaves = [query, *(x.masked_fill(~mask.mT, torch.nan) for x in (key, value))]
    results = by_math(*(x.requires_grad_() for x in leaves), mask)
    d_query, d_key, d_value = torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results])
    assert d_query[1].isfinite().all()
    assert not any(x.any() for x in (d_query[0], d_key[0], d_key[1, :, 2:], d_value[0], d_value[1, :, 2:]))


def packed(query, key, value, offsets):
    return attnx.varlen_attention(query, key, value, offsets, offsets, 4, 4, is_causal=True, backend="math")


def test_packed_sequences_have_second_and_forward_derivatives():
    inputs = [normal(7, 1, 2).requires_grad_() for _ in range(3)]
    attend = functools.partial(packed, offsets=torch.tensor([0, 2, 2, 6]))
    assert torch.autograd.gradcheck(
        attend, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


def test_packed_sequences_stay_apart_where_the_offsets_cannot_be_read():
    tokens, offsets = normal(7, H, D), torch.tensor([[0, 2, 2, 6], [0, 1, 4, 7]])
    tokens[0] = torch.nan

    def step(own_offsets):
        out, pull_back = torch.func.vjp(lambda x: packed(x, x, x, own_offsets), tokens)
        return torch.stack([out, *pull_back(out)])[:, 2:]

    expected = []
    for own_offsets in offsets:
        leaf = tokens.clone().requires_grad_()
        out = packed(leaf, leaf, leaf, own_offsets)
        expected.append(torch.stack([out, *torch.autograd.grad(out, leaf, out)])[:, 2:])
    torch.testing.assert_close(torch.vmap(step)(offsets), torch.stack(expected))
    graph = make_fx(packed)(tokens, tokens, tokens, offsets[0])
    torch.testing.assert_close(graph(tokens, tokens, tokens, offsets[1])[2:], expected[1][0])


def dense_tensors(batch, heads, kv_heads, queries, keys, term_batch):
    return {
        "query": normal(batch, heads, queries, D),
        "key": normal(batch, kv_heads, keys, D),
        "value": normal(batch, kv_heads, keys, DV),
        "attn_mask": normal(term_batch, 1, queries, keys) > -0.5,
        "bias": normal(term_batch, heads, queries, keys),
        "relative_bias": normal(heads, 2 * queries - 1),
        "alibi_slopes": normal(batch, heads),
        "sinks": normal(heads),
        "dropout_keys": draw_seeds((batch, heads, queries + keys), torch.device("cpu")),
    }


def packed_tensors(heads, kv_heads, cu_q, cu_k):
    tensors = dense_tensors(1, heads, kv_heads, cu_q[-1], cu_k[-1], 1)
    del tensors["attn_mask"], tensors["bias"]
    offsets = {"cu_seqlens_q": torch.tensor(cu_q), "cu_seqlens_k": torch.tensor(cu_k)}
    return tensors | offsets | {"alibi_slopes": normal(len(cu_q) - 1, heads)}


def paged_tensors(heads, queries, page_size, lengths, table):
    tensors = dense_tensors(1 + max(map(max, table)), heads, 1, queries, page_size, 1)
    indices = {"cache_seqlens": torch.tensor(lengths), "block_table": torch.tensor(table)}
    caches = {name: tensors[name] for name in ("key", "value")}
    return {"query": normal(len(lengths), heads, queries, D), **caches, **indices}


TRACED = {
    "dense": (
        dense_tensors,
        (1, 1, 1, 1, 1, 1),
        (4, H, HKV, L, S, 2),
        (B, H, H, S, S, B),
        (B, H, 1, 1, S, 1),
    ),
    "packed": (packed_tensors, (1, 1, [0, 1], [0, 1]), (H, HKV, [0, 2, 2, 7], [0, 5, 6, 9])),
    "paged": (paged_tensors, (1, 1, 1, [1], [[0]]), (H, L, 3, [5, 2], [[2, 0], [1, -7]])),
}


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("layout", TRACED)
def test_a_trace_keeps_none_of_the_examples_sizes(layout):
    make, *sizes = TRACED[layout]
    examples = [make(*own) for own in sizes]

    def attend(*tensors):
        options = {"is_causal": True, "window": (2, 0), "q_offset": None, "dropout_p": 0.2}
        fields = dict(zip(examples[0], tensors, strict=True))
        return formula(Call(scale=0.4, max_seqlen_q=1, max_seqlen_k=1, **options, **fields), torch.float64)

    for example in examples:
        traced = torch.jit.trace(attend, tuple(example.values()), check_trace=False)
        with torch.jit.optimized_execution(False):
            for other in examples:
                torch.testing.assert_close(traced(*other.values()), attend(*other.values()))


def test_dropout_scales_the_kept_weights_and_leaves_the_lse():
    query, key, _ = operands(40)
    identity = torch.eye(S, dtype=torch.float64).expand(B, HKV, S, S)
    weights, lse = by_math(query, key, identity)
    dropped, dropped_lse = by_math(query, key, identity, dropout_p=0.25)
    torch.testing.assert_close((dropped, dropped_lse), (weights * (dropped != 0) / 0.75, lse))
    assert 0.2 < (dropped == 0).double().mean() < 0.3


SIDE = 512
DEVIATIONS = 4.5  # for one statistic; the largest of many gets more


@pytest.fixture(params=[0.1, 0.5, 0.9])
def masks(request):
    """Two heads of attnx's mask and two of independent draws, each entry with mean 0 and variance 1."""
    p = request.param
    ours = kept(*draw_seeds((2, 2 * SIDE), torch.device("cpu")).chunk(2, dim=1), p)
    return [
        (mask.double() - (1 - p)) / math.sqrt(p * (1 - p)) for mask in (ours, torch.rand(ours.shape) >= p)
    ]


def z_score(entries, dimension=None):
    entries = entries.flatten() if dimension is None else entries.movedim(dimension, -1)
    return entries.sum(-1) / math.sqrt(entries.shape[-1])


def test_dropout_rate_overall_and_in_every_row_and_column(masks):
    mask, _ = masks
    assert z_score(mask).abs() < DEVIATIONS
    for dimension in (1, 2):
        assert z_score(mask, dimension).abs().max() < 5.5
        assert 0.9 < z_score(mask, dimension).std() < 1.1


def test_neighbours_heads_and_rectangles_are_uncorrelated(masks):
    mask, _ = masks
    assert z_score(mask[0] * mask[1]).abs() < DEVIATIONS
    assert z_score((mask * mask.mT).triu(1)).abs() < DEVIATIONS
    for step in (1, 2, 16, 128):
        right, below, across = mask.roll(step, 2), mask.roll(step, 1), mask.roll((step, step), (1, 2))
        for other in (right, below, across, right * below * across):
            assert z_score(mask * other).abs() < DEVIATIONS


def test_no_two_rows_or_columns_are_more_alike_than_chance_makes_them(masks):
    for orient in (torch.Tensor.clone, lambda x: x.mT):
        ours, independent = ((orient(x) @ orient(x).mT).triu(1) for x in masks)
        assert ours.std() == pytest.approx(independent.std().item(), rel=0.03)
        assert ours.abs().max() < 1.5 * independent.abs().max()


def test_the_mask_has_no_low_rank_part(masks):
    ours, independent = (torch.linalg.matrix_norm(x, 2).max() for x in masks)
    assert ours < 1.05 * independent
