"""The gradients of a bias, a float mask and a relative bias.

A program owns a tile of the result, and sums in float32 over all the score tiles that share it. That needs
neither atomics nor a [B, H, L, S] buffer, and is bitwise repeatable.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.backward import FAR_LEFT, FAR_RIGHT, SLOPE, Saved, load_queries, load_stats
from attnx.backends.triton.kernels.directions import (
    gradient_tangents,
    key_side,
    load_row_tangents,
    query_side,
)
from attnx.backends.triton.kernels.dropout import load_seeds
from attnx.backends.triton.kernels.geometry import Sequence, Spans, ceil_div, find_sequence, load_span
from attnx.backends.triton.kernels.panels import load_valid_keys, row_products
from attnx.backends.triton.kernels.scores import (
    Head,
    Tile,
    before_score_mod,
    hide_masked,
    load_head,
    load_term,
    row_index,
    term_width,
    unhidden_scores,
    within_reach,
)
from attnx.backends.triton.kernels.softmax import probabilities, score_gradients


@dataclass(frozen=True)
class LearnedTerm:
    """What a kernel for a term's gradient is compiled for."""

    name: str  # "bias" or "attn_mask"
    has_heads: bool
    has_rows: bool
    has_columns: bool
    fixed_distances: bool  # every step of a sum has the same distances


class Extents(NamedTuple):
    """Counts along the four dimensions of the scores; the last two are in tiles."""

    entries: Any
    heads: Any
    rows: Any
    columns: Any


class Division(NamedTuple):
    """How the sum of a term's gradient is divided among programs.

    Each dimension of the scores is `owned` by different programs or `summed` within one; the batch may be
    both. Where programs are few, each sum is cut into `parts`.
    """

    owned: Any  # Extents
    summed: Any
    parts: Any


class Share(NamedTuple):
    """What one program adds up."""

    own: Any  # Extents: its coordinates among the owned
    plane: Any  # int64 index into the result's parts, entries and heads
    first: Any  # step
    end: Any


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
def _taper(steps: tl.tensor, part: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """The first step of a part."""
    left = (parts - part).to(tl.float32) / parts
    return tl.where(part == 0, 0, steps - (steps * left * left).to(tl.int32))


@triton.jit
def find_share(
    P: Problem,
    division: Division,
    program: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TERM: tl.constexpr,
    TAPERS: tl.constexpr = False,
) -> Share:
    """With TAPERS the parts get shorter and shorter, so that persistent programs end together."""
    owned, summed, parts = division
    programs = owned.entries * owned.heads * owned.rows * owned.columns
    part = program // programs
    own = _unravel(program % programs, owned, TERM.has_heads, TERM.has_rows, TERM.has_columns)
    steps = summed.entries * summed.heads * summed.rows * summed.columns
    if TERM.fixed_distances:
        shift = own.columns * KEYS - (own.rows * QUERIES + find_sequence(P, part * 0, False).offset)
        steps = tl.where((shift - QUERIES < P.right) & (shift + KEYS > -P.left), steps, 0)
    if TAPERS:
        first, end = _taper(steps, part, parts), _taper(steps, part + 1, parts)
    else:
        first = part * ceil_div(steps, parts)
        end = tl.minimum(first + ceil_div(steps, parts), steps)
    plane = (part.to(tl.int64) * owned.entries + own.entries) * owned.heads + own.heads
    return Share(own, plane, first, end)


@triton.jit
def find_step(P: Problem, division: Division, own: Extents, step: tl.tensor, TERM: tl.constexpr) -> tl.tuple:
    """A step's sequence, and its coordinates in the scores."""
    at = _unravel(
        own.entries * 0 + step, division.summed, not TERM.has_heads, not TERM.has_rows, not TERM.has_columns
    )
    entry = own.entries * division.summed.entries + at.entries
    place = Extents(entry, own.heads + at.heads, own.rows + at.rows, own.columns + at.columns)
    return find_sequence(P, entry, False), place


@triton.jit
def _tile_gradient(
    P: Problem,
    V: tl.constexpr,
    saved: Saved,
    seq: Sequence,
    head: Head,
    tile: Tile,
    held: tl.tensor,
    HELD: tl.constexpr,
) -> tl.tensor:
    """The scores' gradient. It is garbage, NaN included, where they are not `within_reach`."""
    queries, d_out = load_queries(P, V, saved, seq, head.number, tile.first_row, tile.rows.shape[0], True)
    kv_head, rows = head.number.to(tl.int32) // P.group, tl.arange(0, tile.columns.shape[1])[:, None]
    valid = rows < seq.k_len - tile.first_column
    keys, values = load_valid_keys(P, V, seq, kv_head, tile.first_column, rows, valid)
    stats = load_stats(V, saved, seq, head.number, tile, True)
    scores, trail = unhidden_scores(row_products(queries, keys, V), P, V, seq, head, tile, True, held, HELD)
    column_seeds = load_seeds(P, seq, head.number, tile.first_column, tile.columns, True, True)
    weights = probabilities(P, V, scores, stats)
    d_scores = score_gradients(P, weights, row_products(d_out, values, V), stats, column_seeds)
    if V.has_direction:
        U, found = saved.along.direction, (weights, d_scores, trail, d_out, stats, column_seeds)
        by_row = query_side(U, V, seq, load_head(U, V, seq, head.number), tile.first_row, queries, True)
        by_key = key_side(U, V, seq, kv_head, tile.first_column, keys, valid)
        row_tangents = load_row_tangents(saved.along, seq, head.number, tile.first_row, tile.rows)
        d_scores = gradient_tangents(U, V, seq, tile, by_row, by_key, row_tangents, found, True)[1]
    return hide_masked(before_score_mod(V, d_scores, trail), 0.0, P, V, seq, head, tile)


@triton.jit
def load_own_tile(
    P: Problem, V: tl.constexpr, seq: Sequence, own: Extents, tile: Tile, TERM: tl.constexpr
) -> tl.tensor:
    """The tile of a term with rows and columns, which is the same at every step."""
    OF_MASK: tl.constexpr = TERM.name == "attn_mask"
    VECTOR: tl.constexpr = V.mask_vector if OF_MASK else V.bias_vector
    return load_term(P.mask if OF_MASK else P.bias, VECTOR, seq, own.heads.to(tl.int64), tile, True)


@triton.jit
def term_gradient(
    P: Problem,
    saved: Saved,
    result: tl.tensor,
    division: Division,
    V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TERM: tl.constexpr,
) -> None:
    """The gradient of the bias or the float mask, as a contiguous [parts, *its shape]."""
    share = find_share(P, division, tl.program_id(0), QUERIES, KEYS, TERM)
    rows, columns = tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS)[None, :]
    own_tile = Tile(share.own.rows * QUERIES, rows, share.own.columns * KEYS, columns)
    own_seq = find_step(P, division, share.own, 0, TERM)[0]
    HELD: tl.constexpr = TERM.name if TERM.has_rows and TERM.has_columns else None
    held = None if HELD is None else load_own_tile(P, V, own_seq, share.own, own_tile, TERM)

    total = tl.zeros([QUERIES, KEYS], tl.float32)
    for step in range(share.first, share.end):
        seq, at = find_step(P, division, share.own, step, TERM)
        tile = Tile(at.rows * QUERIES, rows, at.columns * KEYS, columns)
        d_scores = _tile_gradient(P, V, saved, seq, load_head(P, V, seq, at.heads), tile, held, HELD)
        total += d_scores if TERM.fixed_distances else tl.where(within_reach(P, seq, tile), d_scores, 0.0)
    if TERM.fixed_distances:
        total = tl.where(within_reach(P, own_seq, own_tile), total, 0.0)

    height, width = P.q_rows if TERM.has_rows else 1, P.k_rows if TERM.has_columns else 1
    if not TERM.has_rows:
        total, rows = tl.sum(total, 0)[None, :], tl.zeros([1, 1], tl.int32)
    if not TERM.has_columns:
        total, columns = tl.sum(total, 1)[:, None], tl.zeros([1, 1], tl.int32)
    else:
        VECTOR: tl.constexpr = V.mask_vector if TERM.name == "attn_mask" else V.bias_vector
        width = term_width(width, VECTOR)
    rows, columns = own_tile.first_row + rows, own_tile.first_column + columns
    pointers = result + (share.plane * height + rows) * width + columns
    tl.store(pointers, total.to(result.dtype.element_ty), mask=(rows < height) & (columns < width))


@triton.jit
def _sum_rows(P: Problem, seq: Sequence, head: tl.tensor, by_row: tl.tensor) -> tl.tensor:
    STEP: tl.constexpr = 1024
    start, total = by_row + row_index(P, seq, head, 0), tl.zeros([STEP], tl.float32)
    for block in range(ceil_div(seq.q_len, STEP)):
        rows = block * STEP + tl.arange(0, STEP)
        total += tl.load(start + rows, mask=rows < seq.q_len, other=0)
    return tl.sum(total)


@triton.jit
def slope_gradient(P: Problem, row_sums: tl.tensor, plane_stride: tl.tensor, result: tl.tensor) -> None:
    """The kernel for the slopes' gradient [sequences, H]. A program sums one packed sequence and head."""
    program = tl.program_id(0)
    seq, head = find_sequence(P, program // P.heads, False), (program % P.heads).to(tl.int64)
    tl.store(result + program, _sum_rows(P, seq, head, row_sums + SLOPE * plane_stride))


@triton.jit
def band_gradient(
    P: Problem,
    spans: Spans,
    saved: Saved,
    row_sums: tl.tensor,
    plane_stride: tl.tensor,
    result: tl.tensor,
    diagonals: tl.tensor,
    parts: tl.tensor,
    V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The relative bias's gradient, into zeros [parts * B, 2, H, 2R + 1].

    Square tiles on one diagonal hold the same distances, so a program adds them up as they stand and sums
    along the diagonals only once. Neighbouring programs overlap, and so fill different planes. The two
    end values, which stand for all farther distances, come from the row sums.
    """
    program = tl.program_id(0)
    diagonal, head_number = program % diagonals, program // diagonals % P.heads
    number, part = program // (diagonals * P.heads) % P.batch, program // (diagonals * P.heads * P.batch)
    seq = find_sequence(P, number, False)
    head = load_head(P, V, seq, head_number)
    nearest = seq.offset - P.radius + 1
    # The key tile's number minus the query tile's.
    lead = diagonal + tl.where(nearest >= 0, nearest // TILE, -ceil_div(-nearest, TILE))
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
        centre = result + row * (2 * P.radius + 1) + P.radius
        tl.store(centre + distance, sums, mask=tl.abs(distance) < P.radius)
        if (part == 0) & (diagonal == plane):
            far = _sum_rows(P, seq, head.number, row_sums + (FAR_RIGHT if plane else FAR_LEFT) * plane_stride)
            tl.store(centre + (2 * plane - 1) * P.radius, far)
