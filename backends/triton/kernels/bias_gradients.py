"""The gradients of a bias, a float mask and a relative bias.

A program owns a tile of the result, and sums in float32 over all the score tiles that share it. That needs
neither atomics nor a [B, H, L, S] buffer, and is bitwise repeatable.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.backward import Saved, load_queries, load_stats
from attnx.backends.triton.kernels.geometry import Sequence, Spans, ceil_div, find_sequence, load_span
from attnx.backends.triton.kernels.panels import load_valid_keys, row_products
from attnx.backends.triton.kernels.scores import (
    Head,
    Tile,
    dropout_keys,
    hide_masked,
    load_head,
    load_term,
    probabilities,
    score_gradients,
    tile_shift,
    unhidden_scores,
    within_reach,
)
from attnx.backends.triton.problem import Problem


class Extents(NamedTuple):
    """Counts along the four dimensions of the scores; the last two are in tiles."""

    entries: Any
    heads: Any
    rows: Any
    columns: Any


@triton.jit
def _unravel(
    index: tl.tensor, extents: Extents, HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Extents:
    """The coordinates of an index. The flags say which extents may exceed 1, since a division is slow."""
    head, row, column = index * 0, index * 0, index * 0
    if COLUMNS:
        index, column = index // extents.columns, index % extents.columns
    if ROWS:
        index, row = index // extents.rows, index % extents.rows
    if HEADS:
        index, head = index // extents.heads, index % extents.heads
    return Extents(index, head, row, column)


@triton.jit
def _tile_gradient(
    P: Problem,
    V: tl.constexpr,
    saved: Saved,
    seq: Sequence,
    head: Head,
    tile: Tile,
    bias: tl.tensor,
    float_mask: tl.tensor,
) -> tl.tensor:
    """The scores' gradient. It is garbage, NaN included, where they are not `within_reach`."""
    queries, d_out = load_queries(P, V, saved, seq, head.number, tile.first_row, tile.rows.shape[0], True)
    kv_head, rows = head.number.to(tl.int32) // P.group, tl.arange(0, tile.columns.shape[1])[:, None]
    valid = rows < seq.k_len - tile.first_column
    keys, values = load_valid_keys(P, V, seq, kv_head, tile.first_column, rows, valid)
    stats = load_stats(V, saved, seq, head.number, tile, True)
    scores = unhidden_scores(row_products(queries, keys, V), P, V, seq, head, tile, True, bias, float_mask)[0]
    column_keys = dropout_keys(P, seq, head.number, tile.first_column, tile.columns, True, True)
    weights = probabilities(P, V, scores, stats)
    d_scores = score_gradients(P, weights, row_products(d_out, values, V), stats, column_keys)
    return hide_masked(d_scores, 0.0, P, V, seq, head, tile)


@triton.jit
def term_gradient(
    P: Problem,
    saved: Saved,
    result: tl.tensor,
    owned: Extents,
    summed: Extents,
    parts: tl.tensor,
    V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OF_MASK: tl.constexpr,
    HAS_HEADS: tl.constexpr,
    HAS_ROWS: tl.constexpr,
    HAS_COLUMNS: tl.constexpr,
    RESULT_DTYPE: tl.constexpr,
) -> None:
    """The gradient of the bias or the float mask, as a contiguous [parts, *its shape].

    Each dimension of the scores is `owned` by different programs or `summed` within one; the batch may be
    both. Where programs are few, each sum is cut into `parts`.
    """
    programs = owned.entries * owned.heads * owned.rows * owned.columns
    part = tl.program_id(0) // programs
    own = _unravel(tl.program_id(0) % programs, owned, HAS_HEADS, HAS_ROWS, HAS_COLUMNS)
    rows, columns = tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS)[None, :]
    own_tile = Tile(own.rows * QUERIES, rows, own.columns * KEYS, columns)
    own_seq = find_sequence(P, own.entries * summed.entries, False)
    steps = summed.entries * summed.heads * summed.rows * summed.columns

    STAYS_PUT: tl.constexpr = (
        HAS_ROWS and HAS_COLUMNS and P.q_offsets is None
    )  # every step has the same distances
    bias, float_mask = None, None
    if HAS_ROWS and HAS_COLUMNS:
        if OF_MASK:
            float_mask = load_term(P.mask, V.mask_vector, own_seq, own.heads.to(tl.int64), own_tile, True)
        else:
            bias = load_term(P.bias, V.bias_vector, own_seq, own.heads.to(tl.int64), own_tile, True)
    if STAYS_PUT:
        shift = tile_shift(own_seq, own_tile)
        steps = tl.where((shift - QUERIES < P.right) & (shift + KEYS > -P.left), steps, 0)

    total = tl.zeros([QUERIES, KEYS], tl.float32)
    share = ceil_div(steps, parts)
    for step in range(part * share, tl.minimum(part * share + share, steps)):
        at = _unravel(part * 0 + step, summed, not HAS_HEADS, not HAS_ROWS, not HAS_COLUMNS)
        seq = find_sequence(P, own.entries * summed.entries + at.entries, False)
        tile = Tile((own.rows + at.rows) * QUERIES, rows, (own.columns + at.columns) * KEYS, columns)
        d_scores = _tile_gradient(
            P, V, saved, seq, load_head(P, V, seq, own.heads + at.heads), tile, bias, float_mask
        )
        total += d_scores if STAYS_PUT else tl.where(within_reach(P, seq, tile), d_scores, 0.0)
    if STAYS_PUT:
        total = tl.where(within_reach(P, own_seq, own_tile), total, 0.0)

    height, width = P.q_rows if HAS_ROWS else 1, P.k_rows if HAS_COLUMNS else 1
    if not HAS_ROWS:
        total, rows = tl.sum(total, 0)[None, :], tl.zeros([1, 1], tl.int32)
    if not HAS_COLUMNS:
        total, columns = tl.sum(total, 1)[:, None], tl.zeros([1, 1], tl.int32)
    else:
        VECTOR: tl.constexpr = V.mask_vector if OF_MASK else V.bias_vector
        width = width // VECTOR * VECTOR  # unchanged, but now known to hold whole vectors
    plane = (part.to(tl.int64) * owned.entries + own.entries) * owned.heads + own.heads
    rows, columns = own_tile.first_row + rows, own_tile.first_column + columns
    pointers = result + (plane * height + rows) * width + columns
    tl.store(pointers, total.to(result.dtype.element_ty), mask=(rows < height) & (columns < width))


@triton.jit
def band_gradient(
    P: Problem,
    spans: Spans,
    saved: Saved,
    result: tl.tensor,
    diagonals: tl.tensor,
    parts: tl.tensor,
    V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The relative bias's gradient at distances short of its radius, into zeros [parts * B, 2, H, 2R + 1].

    Square tiles on one diagonal hold the same distances, so a program adds them up as they stand and sums
    along the diagonals only once. Neighbouring programs overlap, and so fill different planes.
    """
    program = tl.program_id(0)
    diagonal, head_number = program % diagonals, program // diagonals % P.heads
    number, part = program // (diagonals * P.heads) % P.batch, program // (diagonals * P.heads * P.batch)
    seq = find_sequence(P, number, False)
    head = load_head(P, V, seq, head_number)
    nearest = seq.offset - P.radius + 1
    lead = diagonal + tl.where(
        nearest >= 0, nearest // TILE, -ceil_div(-nearest, TILE)
    )  # key tile - query tile
    shift = lead * TILE - seq.offset

    first_key, end_key = 0, seq.k_len
    if spans is not None:
        first_key, end_key = load_span(P, spans, seq, head_number, 0)[:2]
    first = tl.maximum(first_key // TILE - lead, 0)
    end = tl.minimum(ceil_div(end_key, TILE) - lead, ceil_div(seq.q_len, TILE))
    is_needed = (shift - TILE < tl.minimum(P.right, P.radius - 1)) & (shift + TILE > -P.left)
    share = ceil_div(tl.where(is_needed, tl.maximum(end - first, 0), 0), parts)

    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for step in range(tl.minimum(share, end - first - part * share)):
        first_row = (first + part * share + step) * TILE
        tile = Tile(first_row, rows, first_row + lead * TILE, columns)
        total += tl.where(
            within_reach(P, seq, tile), _tile_gradient(P, V, saved, seq, head, tile, None, None), 0.0
        )

    rotated = tl.gather(total, (rows + columns) % TILE, 1)
    for plane in tl.static_range(2):  # the diagonals from the main one upwards, then those below it
        sums = tl.sum(tl.where((rows + columns) // TILE == plane, rotated, 0.0), 0)
        distance = shift - plane * TILE + tl.arange(0, TILE)
        row = ((part * P.batch + number).to(tl.int64) * 2 + plane) * P.heads + head_number
        tl.store(
            result + row * (2 * P.radius + 1) + P.radius + distance, sums, mask=tl.abs(distance) < P.radius
        )
