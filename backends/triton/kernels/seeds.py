"""Draws the seeds of `attnx._core.dropout.draw_seeds` in one launch or none, where torch takes two.

torch gives each of its threads a subsequence of Philox. The threads take the elements in turns, and one step
of the counter serves two turns. An element is 64 bits modulo the range, 2^32 - 1.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.geometry import Sequence


class Draw(NamedTuple):
    """The state of torch's generator, as `reserve_draw` gives it."""

    generator_seed: Any
    generator_counter: Any
    threads: Any  # 0 if the seeds are in memory already


@triton.jit
def _store_seeds(seeds: tl.tensor, draw: Draw, index: tl.tensor, valid: tl.tensor) -> None:
    thread, turn = (index % draw.threads).to(tl.uint32), index // draw.threads
    counter = (turn // 2).to(tl.int64) + draw.generator_counter
    words = tl.philox(
        draw.generator_seed, counter.to(tl.uint32), (counter >> 32).to(tl.uint32), thread, thread * 0
    )
    high, low = tl.where(turn % 2 == 0, words[0], words[2]), tl.where(turn % 2 == 0, words[1], words[3])
    total = high.to(tl.int64) + low.to(tl.int64)  # modulo that range, 2^32 counts as 1
    total = tl.where(total >= 2**32 - 1, total - (2**32 - 1), total)
    tl.store(seeds + index, (total - 2**31).to(tl.int32) | 1, mask=valid)


@triton.jit
def draw_all_seeds(seeds: tl.tensor, draw: Draw, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The kernel that fills a whole tensor."""
    if draw.threads > 0:
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        _store_seeds(seeds, draw, index, index < count)


@triton.jit
def draw_tile_seeds(
    P: Problem,
    draw: Draw,
    seq: Sequence,
    head: tl.tensor,
    first_row: tl.tensor,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the seeds of a tile of queries and of all keys, for this program and the backward to load."""
    if draw.threads > 0:
        start = (seq.number * P.heads + head) * (P.q_rows + P.k_rows)
        # One thread draws each, from the rows' and the keys' seeds taken as one list.
        for first in range(0, QUERIES + P.k_rows, BLOCK):
            place = first + tl.arange(0, BLOCK)
            index = tl.where(place < QUERIES, first_row + place, P.q_rows + place - QUERIES)
            valid = index < tl.where(place < QUERIES, P.q_rows, P.q_rows + P.k_rows)
            _store_seeds(P.dropout_keys, draw, start + index, valid)
        tl.debug_barrier()
