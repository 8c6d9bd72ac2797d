"""Draws dropout's seeds within a kernel, which saves the two launches that torch takes for them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.geometry import Sequence


class Draw(NamedTuple):
    """The state of torch's Philox generator."""

    generator_seed: Any
    generator_counter: Any  # -1 if the seeds are in memory already


@triton.jit
def _store_seeds(P: Problem, draw: Draw, index: tl.tensor, valid: tl.tensor) -> None:
    """Store what `attnx._core.dropout.draw_seeds` would at these places.

    torch gives each element its own subsequence, and takes 64 bits from it modulo the range, 2^32 - 1.
    """
    counter, subsequence = tl.cast(draw.generator_counter, tl.int64), index.to(tl.uint32)
    zero = subsequence * 0
    low, high = zero + counter.to(tl.uint32), zero + (counter >> 32).to(tl.uint32)
    first, second, _, _ = tl.philox(draw.generator_seed, low, high, subsequence, zero)
    # Modulo that range, a carry into bit 32 counts as 1.
    total = first.to(tl.int64) + second.to(tl.int64)
    total = tl.where(total >= 2**32 - 1, total - (2**32 - 1), total)
    tl.store(P.dropout_keys + index, (total - 2**31).to(tl.int32) | 1, mask=valid)


@triton.jit
def draw_seeds(
    P: Problem,
    draw: Draw,
    seq: Sequence,
    head: tl.tensor,
    first_row: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Write the seeds of a tile of queries and of all keys, for this program and the backward to load."""
    if draw.generator_counter >= 0:
        start = (seq.entry * P.heads + head) * (P.q_rows + P.k_rows)
        rows, columns = first_row + tl.arange(0, QUERIES), tl.arange(0, KEYS)
        _store_seeds(P, draw, start + rows, rows < P.q_rows)
        _store_seeds(P, draw, start + P.q_rows + columns, columns < P.k_rows)
        tl.debug_barrier()
