"""What a warpgroup of either Hopper forward does with its 64 rows: scores, softmax and results."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnx.backends.triton.hopper.edges import shown_by
from attnx.backends.triton.hopper.jobs import Job
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    await_slot,
    by_lane,
    indices,
    matrix,
    product_layout,
    scrub,
    scrub_layout,
    sector_layout,
    store_in_rows,
    sync_warpgroup,
)
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.dropout import drop, dropout_keys
from attnx.backends.triton.kernels.forward import Results, store_softmax
from attnx.backends.triton.kernels.geometry import (
    Sequence,
    find_sequence,
    heads_and_tokens,
    is_edge,
    tile_at,
    tokens_in,
)
from attnx.backends.triton.kernels.panels import row_pointers
from attnx.backends.triton.kernels.scores import Tile, load_head, scores_at, usable_keys
from attnx.backends.triton.kernels.softmax import Frame, decay_between, exponents, frame_at


class Rows(NamedTuple):
    """A warpgroup's share of a job."""

    job: Any
    seq: Any
    head: Any
    start: Any  # its first row
    first: Any  # that row's token, which differs from it only where heads are mixed
    dropout_keys: Any
    panel: Any  # where its queries start in the buffer


@gluon.jit
def place_rows(
    P: Problem, V: gl.constexpr, job: Job, start: gl.tensor, panel: gl.tensor, KEYS: gl.constexpr
) -> Rows:
    seq, first = find_sequence(P, job.sequence, False), tokens_in(P, V, start, GROUP_ROWS)[0]
    heads, tokens = heads_and_tokens(P, V, job.head, start, indices(GROUP_ROWS, 0, product_layout(KEYS)))
    head = load_head(P, V, seq, heads)
    return Rows(
        job, seq, head, start, first, dropout_keys(P, seq, head.number, first, tokens, False, True), panel
    )


@gluon.jit
def rows_in(P: Problem, V: gl.constexpr, rows: Rows, LAYOUT: gl.constexpr) -> gl.tuple:
    """The rows' heads, their tokens from the first on, and whether those exist, as [64, 1] in a layout."""
    heads, tokens = heads_and_tokens(P, V, rows.job.head, rows.start, indices(GROUP_ROWS, 0, LAYOUT))
    return heads, tokens, tokens < rows.seq.q_len - rows.first


@gluon.jit
def start_scores(buffers: gl.tuple, rows: Rows, step: gl.tensor) -> gl.tensor:
    """Begin the product of the queries with a tile of keys, once that has arrived."""
    PANELS: gl.constexpr = buffers.key.shape[0] // buffers.key_ring.ready.shape[0]
    KEYS: gl.constexpr = buffers.key.shape[3]
    slot = await_slot(buffers.key_ring, step)
    product = gl.zeros([GROUP_ROWS, KEYS], gl.float32, product_layout(KEYS))
    for i in gl.static_range(PANELS):
        keys = matrix(buffers.key, slot * PANELS + i).permute((1, 0))
        product = warpgroup_mma(
            matrix(buffers.query, rows.panel + i), keys, product, use_acc=i > 0, is_async=True
        )
    return product


@gluon.jit
def holds_garbage(job: Job, first: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return (first < job.usable_start) | (first + KEYS > job.usable_end)


@gluon.jit
def scrub_values(P: Problem, V: gl.constexpr, seq: Sequence, panels: gl.tuple, first: gl.tensor) -> None:
    PART: gl.constexpr = 2048 // panels[0].shape[1]
    rows, usable = indices(PART, 0, scrub_layout(panels[0].shape[1])), ()
    for i in gl.static_range(panels[0].shape[0] // PART):  # all the loads first, so that they overlap
        usable += (usable_keys(P, V, seq, first + i * PART, rows),)
    for j in gl.static_range(len(panels)):
        for i in gl.static_range(len(usable)):
            scrub(panels[j].slice(i * PART, PART), usable[i])
    sync_warpgroup()


@gluon.jit
def find_exponents(
    product: gl.tensor,
    bits: gl.tensor,
    frame: Frame,
    P: Problem,
    V: gl.constexpr,
    rows: Rows,
    number: gl.tensor,
) -> gl.tuple:
    """The first half of a tile's softmax: its exponents, its frame, and what the earlier sums decay by."""
    KEYS: gl.constexpr = product.shape[1]
    SCORES: gl.constexpr = product.type.layout
    tokens = rows_in(P, V, rows, SCORES)[1]
    tile = Tile(rows.first, tokens, tile_at(P, number) * KEYS, indices(KEYS, 1, SCORES))
    at_edge = is_edge(P, rows.job.tiles, number)
    scores = scores_at(product, P, V, rows.seq, rows.head, tile, at_edge, shown_by(bits, product))[0]
    peak = gl.convert_layout(gl.max(gl.max(gl.max(by_lane(scores), 1), 2), 1), gl.SliceLayout(1, SCORES))
    new_frame = frame_at(P, V, gl.maximum(frame.peak, peak))
    return exponents(scores, new_frame), new_frame, decay_between(frame, new_frame)


@gluon.jit
def weigh(
    powers: gl.tensor,
    decay: gl.tensor,
    totals: gl.tensor,
    P: Problem,
    V: gl.constexpr,
    rows: Rows,
    number: gl.tensor,
) -> gl.tuple:
    """The second half of a tile's softmax: the weights after dropout, and the new totals."""
    KEYS: gl.constexpr = powers.shape[1]
    columns = indices(KEYS, 1, product_layout(KEYS))
    column_seeds = dropout_keys(P, rows.seq, rows.head.number, tile_at(P, number) * KEYS, columns, True, True)
    weights = gl.exp2(powers)
    totals *= gl.convert_layout(decay, gl.SliceLayout(1, totals.type.layout))[:, None]
    totals += gl.convert_layout(gl.sum(gl.sum(by_lane(weights), 1), 2), totals.type.layout)
    return drop(P, V, weights, rows.dropout_keys, column_seeds), totals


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
