"""What cannot be traced is an error that names it, and says what to write."""

import math

import numpy
import pytest
import torch

import attnx
from attnx._mods.graph import Graph
from attnx.compat.flex_attention import AuxRequest, create_block_mask, flex_attention, noop_mask
from tests.mods.formula import operands

TABLE = torch.randn(2, 300)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, d_x: d_x)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, "branches on a tensor's value.*torch.where"),
        (lambda s, b, h, i, j: s + max(i, j), "branches on a tensor's value.*torch.maximum"),
        (lambda s, b, h, i, j: s + [1, 2][h], "as a Python number.*make a list"),
        (lambda s, b, h, i, j: s + numpy.arange(64)[i], "make that a tensor"),
        (lambda s, b, h, i, j: math.exp(s), "as a Python number"),
        (lambda s, b, h, i, j: s + i.item(), "as a Python number"),
        (lambda s, b, h, i, j: torch.lgamma(s), "calls lgamma.*beforehand"),
        (lambda s, b, h, i, j: s.add_(1), "calls add_.*new tensor"),
        (lambda s, b, h, i, j: StraightThrough.apply(s), "autograd.Function.*detach"),
        (lambda s, b, h, i, j: s.type(torch.LongTensor), "casts to .*LongTensor.*Name a dtype"),
        (lambda s, b, h, i, j: s.type("torch.LongTensor"), "casts to .*LongTensor.*Name a dtype"),
        (lambda s, b, h, i, j: s + TABLE[:, j].unsqueeze(1).sum(), "unsqueeze on a vector"),
        (lambda s, b, h, i, j: s + (TABLE[:, j] * 2)[h], "vector that it has computed.*Index first"),
        (lambda s, b, h, i, j: s + TABLE, r"shape \[2, 300\].*index the tensor"),
        (lambda s, b, h, i, j: s + TABLE[h].sum(), r"shape \[300\].*256"),
        (lambda s, b, h, i, j: s + TABLE[:, j], "returns 2 elements"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], r"3 indices.*\[2, 300\]"),
        (lambda s, b, h, i, j: s + TABLE[2, j], "index 2 for a dimension of size 2"),
        (lambda s, b, h, i, j: s + TABLE[h, j / 2], "with a float.*long"),
        (lambda s, b, h, i, j: s + TABLE[:0][h, j], r"shape \[0, 300\]"),
        (lambda s, b, h, i, j: s + TABLE.to("meta")[h, j], "on meta, but query is on cpu"),
        (lambda s, b, h, i, j: s + TABLE.cfloat()[h, j], "complex64"),
        (lambda s, b, h, i, j: s + sum(x[h] for x in TABLE.T[:49]), "more than 48 tensors"),
        (lambda s, b, h, i, j: s + i // 0, "by 0"),
        (lambda s, b, h, i, j: s + 3**h, r"3\.0 \*\* h"),
        (lambda s, b, h, i, j: s + (s & i), "bitwise 'and' to a float"),
        (lambda s, b, h, i, j: i >= j, "returns a bool.*mask_mod"),
        (lambda s, b, h, i, j: None, "None where a scalar belongs"),
        (lambda b, h, i, j: i, r"must take \(score, b, h, q_idx, kv_idx\)"),
    ],
)
def test_a_bad_score_function(score_mod, message):
    with pytest.raises(attnx.InvalidInputError, match=f"^score_mod .*{message}"):
        attnx.scaled_dot_product_attention(*operands(), score_mod=score_mod)


def blocks(*sizes):
    return create_block_mask(noop_mask, *sizes, "cpu")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            lambda: {"mask_mod": lambda b, h, i, j: i - j},
            ValueError,
            "returns torch.int32, but must return a bool",
        ),
        (lambda: {"mask_mod": TABLE}, TypeError, "mask_mod must be a function"),
        (lambda: {"block_mask": TABLE}, TypeError, "not Tensor.*attn_mask"),
        (lambda: {"block_mask": blocks(1, 1, 9, 12)}, ValueError, r"lengths \(9, 12\).*\(9, 11\)"),
        (lambda: {"block_mask": blocks(3, 1, 9, 11)}, ValueError, r"\[3, 1, 1\].*\[2 or 1, 2 or 1, 1\]"),
        (lambda: {"block_mask": blocks(2, 1, 9, 11)[:1]}, RuntimeError, "sliced BlockMask"),
        (lambda: {"block_mask": blocks(1, 1, 9, 0)}, ValueError, "KV_LEN is 0"),
        (lambda: {"return_max": "yes"}, TypeError, "return_max"),
    ],
)
def test_a_bad_mask_or_flag(options, error, message):
    with pytest.raises(error, match=message):
        attnx.scaled_dot_product_attention(*operands(), **options())


def test_a_function_of_too_many_operations():
    with pytest.raises(attnx.UnsupportedError, match="more than 4096 operations"):
        attnx.scaled_dot_product_attention(*operands(), score_mod=lambda s, *_: sum([s] * 5000))


def test_the_compat_function_takes_one_way_to_ask_for_the_lse():
    with pytest.raises(attnx.InvalidInputError, match="both given"):
        flex_attention(*operands(), return_lse=True, return_aux=AuxRequest(lse=True))


@pytest.mark.parametrize("text", ["score:float:;print(0):float:0", "score:text:", "neg:float:0"])
def test_a_saved_graph_holds_only_known_operations_on_earlier_nodes(text):
    with pytest.raises(attnx.UnsupportedError, match=r"later attnx|damaged"):
        Graph(text)
