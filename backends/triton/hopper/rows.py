"""What a warpgroup of either Hopper forward does with its 64 rows: scores, softmax and results."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from attnx.backends.triton.hopper.edges import shown_by
from attnx.backends.triton.hopper.jobs import Job
from attnx.backends.triton.hopper.panels import panels_of, start_row_products
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    await_slot,
    by_lane,
    indices,
    lane_layout,
    product_layout,
    sector_layout,
    store_in_rows,
)
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.dropout import drop, load_seeds
from attnx.backends.triton.kernels.forward import Results, store_softmax
from attnx.backends.triton.kernels.geometry import (
    find_sequence,
    heads_and_tokens,
    is_edge,
    tile_at,
    tokens_in,
)
from attnx.backends.triton.kernels.panels import row_pointers
from attnx.backends.triton.kernels.scores import Tile, load_head, scores_at
from attnx.backends.triton.kernels.softmax import Frame, exponents


class Rows(NamedTuple):
    """A warpgroup's share of a job."""

    job: Any
    seq: Any
    head: Any
    start: Any  # its first row
    first: Any  # that row's token, which differs from it only where heads are mixed
    seeds: Any  # for dropout
    slot: Any  # of its queries in the buffer


@gluon.jit
def place_rows(
    P: Problem, V: gl.constexpr, job: Job, start: gl.tensor, slot: gl.tensor, KEYS: gl.constexpr
) -> Rows:
    seq, first = find_sequence(P, job.sequence, False), tokens_in(P, V, start, GROUP_ROWS)[0]
    heads, tokens = heads_and_tokens(P, V, job.head, start, indices(GROUP_ROWS, 0, product_layout(KEYS)))
    head = load_head(P, V, seq, heads)
    return Rows(
        job, seq, head, start, first, load_seeds(P, seq, head.number, first, tokens, False, True), slot
    )


@gluon.jit
def rows_in(P: Problem, V: gl.constexpr, rows: Rows, LAYOUT: gl.constexpr) -> gl.tuple:
    """The rows' heads, their tokens from the first on, and whether those exist, as [64, 1] in a layout."""
    heads, tokens = heads_and_tokens(P, V, rows.job.head, rows.start, indices(GROUP_ROWS, 0, LAYOUT))
    return heads, tokens, tokens < rows.seq.q_len - rows.first


@gluon.jit
def start_scores(V: gl.constexpr, buffers: gl.tuple, rows: Rows, step: gl.tensor) -> gl.tensor:
    """Begin the product of the queries with a tile of keys, once that has arrived."""
    keys = panels_of(buffers.key, await_slot(buffers.key_ring, step), V.head_size)
    return start_row_products(panels_of(buffers.query, rows.slot, V.head_size), keys)


@gluon.jit
def find_scores(
    product: gl.tensor,
    bits: gl.tensor,
    term: gl.tensor,
    P: Problem,
    V: gl.constexpr,
    rows: Rows,
    number: gl.tensor,
) -> gl.tensor:
    TERM: gl.constexpr = None if term is None else V.aligned_term
    KEYS: gl.constexpr = product.shape[1]
    SCORES: gl.constexpr = product.type.layout
    tokens = rows_in(P, V, rows, SCORES)[1]
    tile = Tile(rows.first, tokens, tile_at(P, number) * KEYS, indices(KEYS, 1, SCORES))
    at_edge = is_edge(P, rows.job.tiles, number)
    return scores_at(
        product,
        P,
        V,
        rows.seq,
        rows.head,
        tile,
        at_edge,
        shown_by(bits, product),
        rows.job.usable,
        term,
        TERM,
    )[0]


@gluon.jit
def in_lanes(by_row: gl.tensor) -> gl.tensor:
    """A value for each row, as a column beside the lanes' totals."""
    return gl.convert_layout(by_row, gl.SliceLayout(1, lane_layout()), True)[:, None]


@gluon.jit
def peaks_of(scores: gl.tensor) -> gl.tensor:
    peak = gl.max(gl.max(gl.max(by_lane(scores), 1), 2), 1)
    return gl.convert_layout(peak, gl.SliceLayout(1, scores.type.layout), True)


@gluon.jit
def column_seeds_of(P: Problem, rows: Rows, number: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    columns = indices(KEYS, 1, product_layout(KEYS))
    return load_seeds(P, rows.seq, rows.head.number, tile_at(P, number) * KEYS, columns, True, True)


@gluon.jit
def weigh_in(
    scores: gl.tensor, frame: Frame, column_seeds: gl.tensor, P: Problem, V: gl.constexpr, rows: Rows
) -> gl.tuple:
    """A tile's weights after dropout, and each lane's sum of those before it."""
    weights = gl.exp2(exponents(scores, frame))
    totals = gl.convert_layout(gl.sum(gl.sum(by_lane(weights), 1), 2), lane_layout(), True)
    return drop(P, V, weights, rows.seeds, column_seeds).to(P.value.pointer.dtype.element_ty), totals


@gluon.jit
def finish_rows(
    P: Problem, V: gl.constexpr, results: Results, rows: Rows, frame: Frame, total: gl.tensor
) -> gl.tensor:
    """Store the rows' lse and statistics, and return the factor that normalises their sums."""
    surplus, numbers = gl.exp2(-frame.excess), gl.arange(0, GROUP_ROWS, total.type.layout)
    heads, tokens = heads_and_tokens(P, V, rows.job.head, rows.start, numbers)
    softmax = frame.peak, total * surplus
    return surplus * store_softmax(P, V, results, rows.seq, heads.to(gl.int64), rows.first + tokens, softmax)


@gluon.jit
def store_output(
    P: Problem, V: gl.constexpr, results: Results, rows: Rows, out: gl.tensor, COLUMN: gl.constexpr
) -> None:
    """Store the columns of the output that start at COLUMN."""
    heads, tokens, valid = rows_in(P, V, rows, sector_layout(out.shape[1]))
    pointers = row_pointers(results.out, rows.seq.entry, heads, rows.seq.q_start + rows.first, tokens)
    store_in_rows(pointers + COLUMN, valid, out, V.value_size - COLUMN)
