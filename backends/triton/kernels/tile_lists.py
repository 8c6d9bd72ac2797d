"""Finds what each block of the scores shows, and from that the list of tiles that a program must visit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx._core import mods
from attnx.backends.triton.kernels.arguments import Blocks, Problem
from attnx.backends.triton.kernels.geometry import (
    Sequence,
    Spans,
    ceil_div,
    find_sequence,
    is_edge,
    key_range,
    query_range,
)
from attnx.backends.triton.kernels.scores import Tile, hide_masked, load_head

HIDDEN, PARTIAL, FULL = (tl.constexpr(state) for state in (mods.HIDDEN, mods.PARTIAL, mods.FULL))


class BlockList(NamedTuple):
    """One of a BlockMask's two lists, contiguous."""

    counts: Any
    indices: Any
    capacity: Any  # of a row


@triton.jit
def _mark(
    states: tl.tensor, listed: BlockList, row: tl.tensor, columns: tl.tensor, STATE: tl.constexpr
) -> None:
    tl.debug_barrier()  # so that this state replaces the one before
    count = tl.minimum(tl.load(listed.counts + row), listed.capacity).to(tl.int32)
    for block in range(ceil_div(count, 256)):
        places = block * 256 + tl.arange(0, 256)
        found = tl.load(listed.indices + row * listed.capacity + places, mask=places < count, other=-1)
        tl.store(states + found, STATE, mask=(found >= 0) & (found < columns))


@triton.jit
def mark_blocks(states: tl.tensor, columns: tl.tensor, partial: BlockList, full: BlockList) -> None:
    """The kernel that turns a BlockMask's lists into states. One program takes a row of blocks."""
    row = tl.program_id(0).to(tl.int64)
    states += row * columns
    for block in range(ceil_div(columns, 256)):
        places = block * 256 + tl.arange(0, 256)
        tl.store(states + places, HIDDEN, mask=places < columns)
    _mark(states, partial, row, columns, PARTIAL)
    if full is not None:
        _mark(states, full, row, columns, FULL)


@triton.jit
def scan_blocks(
    P: Problem,
    states: tl.tensor,
    heads: tl.tensor,
    stretch: tl.tensor,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The kernel that finds blocks' states by testing every pair. One program takes a stretch of a row.

    A block that reaches past the end is never full.
    """
    down, across = ceil_div(P.q_rows, ROWS), ceil_div(P.k_rows, KEYS)
    line = tl.program_id(0) // ceil_div(across, stretch)
    first = tl.program_id(0) % ceil_div(across, stretch) * stretch
    seq, first_row = find_sequence(P, line // down // heads, False), line % down * ROWS
    head = load_head(P, V, seq, line // down % heads)
    # Past the end the last row and key are repeated, which is cheaper than a test for each pair.
    rows = tl.minimum(tl.arange(0, ROWS), P.q_rows - 1 - first_row)[:, None]
    for step in range(tl.minimum(stretch, across - first)):
        block, columns = first + step, tl.arange(0, KEYS)[None, :]
        if not V.has_bool_mask:  # which reads as hidden there, and loads in vectors
            columns = tl.minimum(columns, P.k_rows - 1 - block * KEYS)
        tile = Tile(first_row, rows, block * KEYS, columns)
        shown = tl.sum(
            hide_masked(tl.full([ROWS, KEYS], True, tl.int1), False, P, V, seq, head, tile).to(tl.int32)
        )
        is_whole = (first_row + ROWS <= P.q_rows) & (block * KEYS + KEYS <= P.k_rows)
        state = tl.where(is_whole & (shown == ROWS * KEYS), FULL, tl.where(shown > 0, PARTIAL, HIDDEN))
        tl.store(states + line.to(tl.int64) * across + block, state)


@triton.jit
def _blocks_under(first: tl.tensor, size: tl.tensor, length: tl.tensor, block: tl.tensor) -> tl.tuple:
    """Along one axis, the first and the last block that a tile touches."""
    return tl.minimum(first, length - 1) // block, (tl.minimum(first + size, length) - 1) // block


@triton.jit
def tile_states(
    P: Problem, blocks: Blocks, seq: Sequence, head: tl.tensor, corners: tl.tuple, sizes: tl.tuple
) -> tl.tuple:
    """The lowest and the highest state under each tile. `corners` are the tiles' first rows and keys."""
    top, bottom = _blocks_under(corners[0], sizes[0], P.q_rows, blocks.height)
    left, right = _blocks_under(corners[1], sizes[1], P.k_rows, blocks.width)
    start = blocks.pointer + seq.entry * blocks.batch_stride + head * blocks.head_stride
    lowest, highest = (top + left) * 0 + FULL, (top + left) * 0 + HIDDEN
    for down in range(tl.max(bottom - top) + 1):
        for across in range(tl.max(right - left) + 1):
            place = tl.minimum(top + down, bottom) * blocks.row_stride + tl.minimum(left + across, right)
            state = tl.load(start + place).to(tl.int32)
            lowest, highest = tl.minimum(lowest, state), tl.maximum(highest, state)
    return lowest, highest


@triton.jit
def find_list(
    P: Problem, number: tl.tensor, heads: tl.tensor, sizes: tl.tuple, BY_KEYS: tl.constexpr
) -> tl.tuple:
    """A list's sequence, head and own tile, and where it starts. `sizes` are the own and the other tiles'."""
    own_tiles = ceil_div(P.k_rows if BY_KEYS else P.q_rows, sizes[0])
    start = number.to(tl.int64) * (2 + ceil_div(P.q_rows if BY_KEYS else P.k_rows, sizes[1]))
    seq = find_sequence(P, number // own_tiles // heads, BY_KEYS)
    return seq, number // own_tiles % heads, number % own_tiles, start


@triton.jit
def list_tiles(
    P: Problem,
    spans: Spans,
    blocks: Blocks,
    lists: tl.tensor,
    heads: tl.tensor,
    own_size: tl.tensor,
    other_size: tl.tensor,
    BY_KEYS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The kernel that writes the TileLists. One program takes a tile of queries or, BY_KEYS, of keys."""
    seq, head, own, start = find_list(P, tl.program_id(0), heads, (own_size, other_size), BY_KEYS)
    if BY_KEYS:
        reach = query_range(P, spans, seq, head, own, own_size, other_size)
    else:
        reach = key_range(P, spans, seq, head, own, (own * own_size, own * own_size + own_size), other_size)
    row, count = lists + start, own * 0
    for wants_interior in range(2):
        for step in range(ceil_div(reach.end - reach.first, STEP)):
            tiles = reach.first + step * STEP + tl.arange(0, STEP)
            ours, theirs = own * own_size + tiles * 0, tl.minimum(tiles, reach.end - 1) * other_size
            if BY_KEYS:
                lowest, highest = tile_states(P, blocks, seq, head, (theirs, ours), (other_size, own_size))
            else:
                lowest, highest = tile_states(P, blocks, seq, head, (ours, theirs), (own_size, other_size))
            is_interior = ((lowest == FULL) & ~is_edge(P, reach, tiles)).to(tl.int32)
            is_wanted = (tiles < reach.end) & (highest != HIDDEN) & (is_interior == wants_interior)
            tl.store(row + 1 + count + tl.cumsum(is_wanted.to(tl.int32), 0), tiles, mask=is_wanted)
            count += tl.sum(is_wanted.to(tl.int32))
        tl.store(row + wants_interior, count)
