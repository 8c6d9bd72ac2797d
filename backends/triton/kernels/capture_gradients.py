"""The gradients of the tensors that a score function reads.

A program walks over tiles of scores. Each place in its tile keeps a running sum for as long as it reads the
same element of the tensor, and adds that to memory atomically once it reads another. So what is indexed by
head, query, distance or pair takes few atomic additions, and any other index is right too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Blocks, Problem
from attnx.backends.triton.kernels.backward import Saved, load_queries, load_stats
from attnx.backends.triton.kernels.dropout import load_seeds
from attnx.backends.triton.kernels.geometry import (
    Schedule,
    Sequence,
    Spans,
    ceil_div,
    count_tiles,
    find_sequence,
    key_range,
    locate,
    nth_tile,
)
from attnx.backends.triton.kernels.panels import load_keys, row_products
from attnx.backends.triton.kernels.scores import INFINITY, Head, Tile, load_head, mod_arguments, scores_of
from attnx.backends.triton.kernels.softmax import probabilities, score_gradients
from attnx.backends.triton.kernels.tile_lists import HIDDEN, tile_states

_MOST_RUNNING_SUMS = tl.constexpr(4)  # more would not fit the registers


class Sums(NamedTuple):
    """Where one tensor's gradient is added up, from zeros.

    Floats come out differently in another order, and integers do not. So for a repeatable result the kernel
    runs twice: first to find the largest addend, then to add in fixed point, relative to that.
    """

    floats: Any
    largest: Any  # the bits of a float32; None, like the next, if the result need not be repeatable
    integers: Any
    unit: Any  # the integer for the largest addend; 0.0 in the first run


class Diagonals(NamedTuple):
    """How the tiles are divided among programs. A diagonal wraps around at the last tile of keys."""

    count: Any
    stretches: Any  # into which each is cut
    entries: Any  # that a program takes at each tile


@triton.jit
def _add_to_memory(sums: Sums, places: tl.tensor, totals: tl.tensor, is_due: tl.tensor) -> None:
    is_due &= totals != 0
    if sums.largest is None:
        tl.atomic_add(sums.floats + places, totals, mask=is_due, sem="relaxed")
    else:
        finite = tl.where(is_due & (tl.abs(totals) < INFINITY), totals, 0.0)
        if sums.unit == 0:
            tl.atomic_add(sums.floats + places, totals, mask=is_due, sem="relaxed")
            tl.atomic_max(sums.largest, tl.max(tl.abs(finite)).to(tl.int32, bitcast=True), sem="relaxed")
        else:
            share = finite / tl.load(sums.largest).to(tl.float32, bitcast=True) * sums.unit
            tl.atomic_add(
                sums.integers + places, tl.floor(share + 0.5).to(tl.int64), mask=finite != 0, sem="relaxed"
            )


@triton.jit
def find_reads(
    scores: tl.tensor, P: Problem, V: tl.constexpr, seq: Sequence, head: Head, tile: Tile
) -> tl.tuple:
    """For each load, the places that it reads and, unless that is 1, the derivative by it."""
    return V.learned_loads.function(scores, *mod_arguments(seq, head, tile), P.mods, V)


@triton.jit
def _spread(places: tl.tensor, tile: Tile) -> tl.tensor:
    """The places as a column, a row or a tile. A single one is repeated for each query."""
    return places + tile.rows * 0 if len(places.shape) == 0 else places


@triton.jit
def shares_of(d_scores: tl.tensor, read: tl.tuple) -> tl.tensor:
    """What each pair adds to the element that a load reads. At a hidden pair the derivative may be NaN."""
    return d_scores if len(read) == 1 else tl.where(d_scores == 0, 0.0, d_scores * read[1])


@triton.jit
def _laid_out_like(places: tl.tensor, shares: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The places, which Triton would otherwise hold in a layout of their own, and convert at every tile."""
    if V.has_ptx and places.dtype.primitive_bitwidth == 32:
        places = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,f", [places, shares], places.dtype, True, 1
        )
    return places


@triton.jit
def _no_runs(P: Problem, V: tl.constexpr, seq: Sequence, head: Head, tile: Tile) -> tl.tuple:
    reads, runs = find_reads((tile.rows + tile.columns).to(tl.float32), P, V, seq, head, tile), ()
    for i in tl.static_range(min(len(reads), _MOST_RUNNING_SUMS)):
        places = _spread(reads[i][0], tile)
        runs += ((tl.zeros_like(places), tl.zeros(places.shape, tl.float32)),)
    return runs


@triton.jit
def _end_runs(runs: tl.tuple, sums: tl.tuple) -> None:
    for i in tl.static_range(len(runs)):
        _add_to_memory(sums[i], runs[i][0], runs[i][1], runs[i][1] != 0)


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _visit_tile(
    runs: tl.tuple,
    held: tl.tuple,
    sums: tl.tuple,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """The running sums after one more tile. `held` is what `_load_rows` gave for it."""
    kv_head = head.number.to(tl.int32) // P.group
    keys, values = load_keys(P, V, seq, kv_head, tile.first_column, tile.columns.shape[1], EDGE)
    scores, trail = scores_of(row_products(held[0], keys, V), P, V, seq, head, tile, EDGE)
    column_seeds = load_seeds(P, seq, head.number, tile.first_column, tile.columns, True, EDGE)
    weights = probabilities(P, V, scores, held[2])
    d_scores = score_gradients(P, weights, row_products(held[1], values, V), held[2], column_seeds)
    d_scores = tl.where((scores != -INFINITY) & (tile.rows < seq.q_len - tile.first_row), d_scores, 0.0)

    reads, later_runs = find_reads(trail.unmodified, P, V, seq, head, tile), ()
    for i in tl.static_range(len(reads)):
        places = _spread(reads[i][0], tile)
        shares = shares_of(d_scores, reads[i])
        if places.shape[1] == 1:
            shares = tl.sum(shares, 1)[:, None]
        if places.shape[0] == 1:
            shares = tl.sum(shares, 0)[None, :]
        places = _laid_out_like(places, shares, V)
        if i < len(runs):
            totals, changes = runs[i][1], runs[i][0] ^ places
            if tl.reduce(changes, None, _either) != 0:
                _add_to_memory(sums[i], runs[i][0], totals, changes != 0)
                totals = tl.where(changes != 0, 0.0, totals)
            later_runs += ((places, totals + shares),)
        else:
            _add_to_memory(sums[i], places, shares, shares != 0)
    return later_runs


@triton.jit
def _load_rows(P: Problem, V: tl.constexpr, saved: Saved, seq: Sequence, head: Head, tile: Tile) -> tl.tuple:
    queries, d_out = load_queries(P, V, saved, seq, head.number, tile.first_row, tile.rows.shape[0], True)
    return queries, d_out, load_stats(V, saved, seq, head.number, tile, True)


@triton.jit
def capture_gradients_by_row(
    P: Problem,
    order: Schedule,
    spans: Spans,
    saved: Saved,
    sums: tl.tuple,
    V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The kernel for indices that vary with the query or the key alone. A program takes a tile of queries."""
    number, head_number, own = locate(P, order, tl.program_id(0), QUERIES, False)
    seq, first_row = find_sequence(P, number, False), own * QUERIES
    head = load_head(P, V, seq, head_number)
    rows = tl.arange(0, QUERIES)[:, None]
    columns = tl.arange(0, KEYS)[None, :]
    held = _load_rows(P, V, saved, seq, head, Tile(first_row, rows, own * 0, columns))
    runs = _no_runs(P, V, seq, head, Tile(first_row, rows, own * 0, columns))
    tiles = key_range(P, spans, seq, head_number, own, (first_row, first_row + QUERIES), KEYS)
    for edge in tl.static_range(2):
        for step in range(count_tiles(tiles, edge == 1)):
            tile = Tile(first_row, rows, nth_tile(P, tiles, step, edge == 1) * KEYS, columns)
            runs = _visit_tile(runs, held, sums, P, V, seq, head, tile, edge == 1)
    _end_runs(runs, sums)


@triton.jit
def _shows_anything(
    P: Problem,
    blocks: Blocks,
    seq: Sequence,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    reach = key_range(P, None, seq, head, row, (row * TILE, row * TILE + TILE), TILE)
    is_shown = (column >= reach.first) & (column < reach.end)
    if blocks is not None:
        corners = row * TILE + tl.zeros([1], tl.int32), column * TILE + tl.zeros([1], tl.int32)
        is_shown &= tl.max(tile_states(P, blocks, seq, head, corners, (TILE, TILE))[1]) != HIDDEN
    return is_shown


@triton.jit
def capture_gradients_by_diagonal(
    P: Problem,
    diagonals: Diagonals,
    blocks: Blocks,
    saved: Saved,
    sums: tl.tuple,
    V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The kernel for indices that vary with both. A program takes a stretch of a diagonal of tiles.

    Its batch entries must have the same lengths, offset and `blocks`.
    """
    program = tl.program_id(0)
    own, program = program % diagonals.count, program // diagonals.count
    stretch, program = program % diagonals.stretches, program // diagonals.stretches
    head_number, first_entry = program % P.heads, program // P.heads * diagonals.entries
    leader = find_sequence(P, first_entry, False)
    down, across = ceil_div(leader.q_len, TILE), ceil_div(leader.k_len, TILE)
    length = ceil_div(down, diagonals.stretches)
    end = tl.minimum(stretch * length + length, down)
    entries = tl.minimum(diagonals.entries, P.batch - first_entry)
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    runs = _no_runs(P, V, leader, load_head(P, V, leader, head_number), Tile(own, rows, own, columns))
    for diagonal in range(own, across, diagonals.count):  # more than one only if max_seqlen_k is too low
        row = stretch * length
        while row < end:
            # Only a loop without gaps is pipelined, so each takes the tiles up to the next hidden one.
            gap = row
            while (gap < end) & _shows_anything(
                P, blocks, leader, head_number, gap, (gap + diagonal) % across, TILE
            ):
                gap += 1
            for step in range((gap - row) * entries):
                seq, at = find_sequence(P, first_entry + step % entries, False), row + step // entries
                head = load_head(P, V, seq, head_number)
                tile = Tile(at * TILE, rows, (at + diagonal) % across * TILE, columns)
                held = _load_rows(P, V, saved, seq, head, tile)
                runs = _visit_tile(runs, held, sums, P, V, seq, head, tile, True)
            row = gap + 1
    _end_runs(runs, sums)
