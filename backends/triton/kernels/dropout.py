"""Dropout on a tile of weights. An entry's fate follows from the seeds of its row and its column."""

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.geometry import Sequence

_KEEP_PTX = tl.constexpr("{ .reg .pred keep; setp.ge.s32 keep, $2, $3; selp.f32 $0, $1, 0f00000000, keep; }")


@triton.jit
def load_seeds(
    P: Problem,
    seq: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    positions: tl.tensor,
    OF_KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """The seeds of some rows or columns, counted from `first`; a placeholder without dropout."""
    seeds = positions
    if P.dropout_keys is not None:
        start = P.dropout_keys + (seq.entry * P.heads + head) * (P.q_rows + P.k_rows)
        pointers = start + ((P.q_rows + seq.k_start if OF_KEYS else seq.q_start) + first) + positions
        if EDGE:
            seeds = tl.load(pointers, mask=positions < (seq.k_len if OF_KEYS else seq.q_len) - first, other=0)
        else:
            seeds = tl.load(pointers)
    return seeds


@triton.jit
def drop(
    P: Problem, V: tl.constexpr, weights: tl.tensor, row_seeds: tl.tensor, column_seeds: tl.tensor
) -> tl.tensor:
    """The weights with the dropped ones zeroed. The caller applies keep_scale, once, to its sum."""
    if P.dropout_keys is None:
        kept = weights
    elif V.has_ptx:  # LLVM would move a tl.where past the cast to 16 bits, where it costs three instructions
        products = row_seeds * column_seeds
        kept = tl.inline_asm_elementwise(
            _KEEP_PTX, "=f,f,r,r", [weights, products, P.keep_threshold], tl.float32, True, 1
        )
    else:
        kept = tl.where(row_seeds * column_seeds >= P.keep_threshold, weights, 0.0)
    return kept
