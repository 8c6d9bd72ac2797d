"""The backward for heads too large for the registers, which keeps a round's weights and gradients in memory.

Each strip of the usual backward would compute all the scores again. Here `store_scores` does so once, and
`sum_stored` finds the three gradients as plain matrix products. A round takes a band of query tiles of a few
groups of heads, so the memory stays bounded. Both kernels skip only what causality and the window hide, which
makes them agree on the tiles that are stored.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Operand, Problem
from attnx.backends.triton.kernels.backward import (
    Saved,
    add_row_sums,
    load_queries,
    load_stats,
    store_row_sums,
)
from attnx.backends.triton.kernels.dropout import drop, load_seeds
from attnx.backends.triton.kernels.geometry import (
    Sequence,
    Spans,
    ceil_div,
    count_tiles,
    find_packed_tile,
    find_sequence,
    first_packed_tile,
    key_range,
    nth_tile,
    query_range,
)
from attnx.backends.triton.kernels.panels import (
    accumulate,
    load_keys,
    load_rows,
    load_strip,
    row_pointers,
    row_products,
    scale_rows,
    store_rows,
    tile_program,
    zero_rows,
)
from attnx.backends.triton.kernels.scores import (
    Tile,
    before_score_mod,
    load_head,
    product_gradients,
    row_index,
    scores_of,
    usable_keys,
)
from attnx.backends.triton.kernels.softmax import probabilities, score_gradients

_GRADIENTS, _WEIGHTS = tl.constexpr(0), tl.constexpr(1)  # the two planes that are stored


class Rounds(NamedTuple):
    """How the work is cut. A group is one key head of one batch entry, with its query heads."""

    stored: Any  # an Operand [2, query heads of a round, rows of a band, keys of the longest sequence]
    groups: Any  # in a round
    tiles: Any  # of queries, in a band
    bands: Any
    key_tiles: Any  # of a group


class Targets(NamedTuple):
    """The gradients, as Operands."""

    query: Any
    key: Any
    value: Any
    key_sums: Any  # float32 [1, groups of a round, S, D], which carry a gradient from band to band
    value_sums: Any


class Place(NamedTuple):
    """A program's tile."""

    seq: Any
    head: Any  # a query head, or for a tile of keys the first of its group
    first: Any  # row, within the sequence
    stored_head: Any
    all_keys: Any  # of the sequence, which are more than it shows if it has been cut


@triton.jit
def _place(
    P: Problem,
    rounds: Rounds,
    number: tl.tensor,
    stored_head: tl.tensor,
    tile: tl.tensor,
    SIDE: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> Place:
    """Where a tile of round `number` lies. Past the last head, it lies past every sequence's end too."""
    index = number // rounds.bands * rounds.groups * P.group + stored_head
    entries = P.batch if P.cu_seqlens_q is None else 1
    sequence = tl.minimum(index // P.heads, entries - 1)
    if P.cu_seqlens_q is not None:
        sequence, tile = find_packed_tile(P, tile, 1, SIDE, BY_KEYS)
    seq = find_sequence(P, sequence, BY_KEYS)
    first = tl.where(index < entries * P.heads, tile * SIDE, tl.maximum(P.q_rows, P.k_rows))
    # Only a packed sequence that is longer than its stated bound is cut.
    keys = tl.where(seq.q_len > 0, tl.minimum(seq.k_len, rounds.stored.row_stride.to(tl.int32)), seq.k_len)
    cut = Sequence(seq.number, seq.entry, seq.q_start, seq.q_len, seq.k_start, keys, seq.offset)
    return Place(cut, index % P.heads, first, stored_head, seq.k_len)


@triton.jit
def _spoiled_if_cut(P: Problem, sums: tl.tuple, place: Place) -> tl.tuple:
    """The sums to start from. The gradients of a sequence that was cut would be wrong, so they are NaN."""
    if P.cu_seqlens_k is not None:
        sums = scale_rows(sums, tl.where(place.seq.k_len < place.all_keys, float("nan"), 1.0))
    return sums


@triton.jit
def _place_queries(
    P: Problem, rounds: Rounds, number: tl.tensor, program: tl.tensor, SIDE: tl.constexpr
) -> tl.tuple:
    """A program's Place, and its first row within the band. Late tiles go first, as they may work longest."""
    heads = rounds.groups * P.group
    tile = rounds.tiles - 1 - program // heads
    own = number % rounds.bands * rounds.tiles + tile
    return _place(P, rounds, number, program % heads, own, SIDE, False), tile * SIDE


@triton.jit
def _stored(rounds: Rounds, PLANE: tl.constexpr, head: tl.tensor, tile: Tile) -> tl.tensor:
    start = row_pointers(rounds.stored, PLANE, head, tile.first_row, tile.rows)
    # The rounding changes nothing, but shows the compiler that it may load whole vectors.
    return start + tile.first_column // 16 * 16 + tile.columns


@triton.jit
def store_scores(
    P: Problem,
    spans: Spans,
    saved: Saved,
    rounds: Rounds,
    number: tl.tensor,
    row_sums: tl.tensor,
    plane_stride: tl.tensor,
    V: tl.constexpr,
    SIDE: tl.constexpr,
    SLOPES: tl.constexpr,
    RELATIVE: tl.constexpr,
) -> None:
    """The first kernel of a round. One program takes a tile of queries."""
    place, band_row = _place_queries(P, rounds, number, tl.program_id(0), SIDE)
    seq, rows, columns = place.seq, tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    head = load_head(P, V, seq, place.head)
    queries, d_out = load_queries(P, V, saved, seq, head.number, place.first, SIDE, True)
    stats = load_stats(V, saved, seq, head.number, Tile(place.first, rows, 0, columns), True)
    tiles = key_range(P, spans, seq, place.head, 0, (place.first, place.first + SIDE), SIDE)
    zeros = tl.zeros([SIDE], tl.float32)
    sums = zeros, zeros, zeros
    for edge in tl.static_range(2):
        for step in range(count_tiles(tiles, edge == 1)):
            first = nth_tile(P, tiles, step, edge == 1) * SIDE
            keys, values = load_keys(P, V, seq, place.head // P.group, first, SIDE, edge == 1)
            tile, in_band = Tile(place.first, rows, first, columns), Tile(band_row, rows, first, columns)
            scores, trail = scores_of(row_products(queries, keys, V), P, V, seq, head, tile, edge == 1)
            column_seeds = load_seeds(P, seq, head.number, first, columns, True, edge == 1)
            weights = probabilities(P, V, scores, stats)
            dropped = drop(P, V, weights, stats.dropout_seed, column_seeds)
            tl.store(_stored(rounds, _WEIGHTS, place.stored_head, in_band), dropped)
            d_scores = score_gradients(P, weights, row_products(d_out, values, V), stats, column_seeds)
            d_scores = before_score_mod(V, d_scores, trail)
            sums = add_row_sums(sums, d_scores, P, seq, tile, edge == 1, SLOPES, RELATIVE)
            d_products = product_gradients(P, d_scores, trail)
            tl.store(_stored(rounds, _GRADIENTS, place.stored_head, in_band), d_products)
    if SLOPES or RELATIVE:
        index, valid = row_index(P, seq, head.number, place.first + rows), place.first + rows < seq.q_len
        store_row_sums(sums, row_sums + index, plane_stride, valid, SLOPES, RELATIVE)


@triton.jit
def _sum_over_keys(
    P: Problem,
    V: tl.constexpr,
    rounds: Rounds,
    number: tl.tensor,
    program: tl.tensor,
    d_query: Operand,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    place, band_row = _place_queries(P, rounds, number, program, SIDE)
    seq, rows, keys = place.seq, tl.arange(0, SIDE)[:, None], tl.arange(0, STEP)[:, None]
    tiles = key_range(P, None, seq, place.head, 0, (place.first, place.first + SIDE), SIDE)
    sums = _spoiled_if_cut(P, zero_rows(SIDE, V, False), place)
    for step in range((tiles.end - tiles.first) * (SIDE // STEP)):
        first = tiles.first * SIDE + step * STEP
        tile = Tile(band_row, rows, first, tl.arange(0, STEP)[None, :])
        pointers = row_pointers(P.key, seq.entry, place.head // P.group, seq.k_start + first, keys)
        found = load_rows(pointers, usable_keys(P, V, seq, first, keys), V, False)
        sums = accumulate(
            sums, tl.load(_stored(rounds, _GRADIENTS, place.stored_head, tile)), found, V, False
        )
    pointers = row_pointers(d_query, seq.entry, place.head, seq.q_start + place.first, rows)
    store_rows(pointers, place.first + rows < seq.q_len, scale_rows(sums, P.scale), V, False)


@triton.jit
def _sum_over_queries(
    P: Problem,
    V: tl.constexpr,
    rounds: Rounds,
    number: tl.tensor,
    program: tl.tensor,
    operands: tl.tuple,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    OF_VALUES: tl.constexpr,
) -> None:
    """Add a band's share to the gradient of a tile of keys or of values."""
    by_query, gradient, carried = operands
    group, band = program % rounds.groups, number % rounds.bands
    place = _place(P, rounds, number, group * P.group, program // rounds.groups, SIDE, True)
    seq, rows, keys = place.seq, tl.arange(0, STEP)[:, None], tl.arange(0, SIDE)[:, None]
    band_start = band * rounds.tiles  # as a tile of this sequence
    if P.cu_seqlens_q is not None:
        band_start -= first_packed_tile(P.cu_seqlens_q, seq.number, P.q_rows, 1, SIDE)
    tiles = query_range(P, None, seq, place.head, place.first // SIDE, SIDE, SIDE)
    start = tl.maximum(tiles.first, band_start) * SIDE
    end = tl.minimum(tl.minimum(tiles.end, band_start + rounds.tiles) * SIDE, seq.q_len)
    steps = tl.where(place.first < seq.k_len, ceil_div(tl.maximum(end - start, 0), STEP), 0)

    valid = place.first + keys < place.all_keys
    sums_so_far = row_pointers(carried, 0, group, seq.k_start + place.first, keys)
    sums = load_strip(load_rows(sums_so_far, valid & (band > 0), V, OF_VALUES), V, OF_VALUES)
    sums = _spoiled_if_cut(P, sums, place)
    for step in range(steps * P.group):  # one loop over the group's heads too, so that it is pipelined
        member, first = step // tl.maximum(steps, 1), start + step % tl.maximum(steps, 1) * STEP
        tile = Tile(first - band_start * SIDE, rows, place.first, tl.arange(0, SIDE)[None, :])
        is_row = first + rows < seq.q_len
        pointers = _stored(rounds, _WEIGHTS if OF_VALUES else _GRADIENTS, place.stored_head + member, tile)
        found = row_pointers(by_query, seq.entry, place.head + member, seq.q_start + first, rows)
        stored = tl.trans(tl.load(pointers, mask=is_row, other=0))
        sums = accumulate(sums, stored, load_rows(found, is_row, V, OF_VALUES), V, OF_VALUES)
    if band < rounds.bands - 1:
        store_rows(sums_so_far, valid, sums, V, OF_VALUES)
    else:
        factor = (1.0 if P.dropout_keys is None else P.keep_scale) if OF_VALUES else P.scale
        result = row_pointers(gradient, seq.entry, place.head // P.group, seq.k_start + place.first, keys)
        store_rows(result, valid, scale_rows(sums, factor), V, OF_VALUES)


@triton.jit
def sum_stored(
    P: Problem,
    d_out: Operand,
    rounds: Rounds,
    number: tl.tensor,
    targets: Targets,
    V: tl.constexpr,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The second kernel of a round. One program takes a strip of a tile of one gradient.

    The three gradients share a launch, because one alone would often leave part of the GPU idle.
    """
    program = tile_program(V)
    by_keys = 2 * rounds.groups * rounds.key_tiles
    if program >= by_keys:
        _sum_over_keys(P, V, rounds, number, program - by_keys, targets.query, SIDE, STEP)
    elif program % 2 == 0:
        of_keys = P.query, targets.key, targets.key_sums
        _sum_over_queries(P, V, rounds, number, program // 2, of_keys, SIDE, STEP, False)
    else:
        of_values = d_out, targets.value, targets.value_sums
        _sum_over_queries(P, V, rounds, number, program // 2, of_values, SIDE, STEP, True)
