"""The gradient of an aligned dense bias or float mask, at head sizes up to 64.

As in the portable kernel, a job owns a tile of the result and sums in a fixed order. Each step reads queries,
keys, values and the output's gradient anew, so the L2 cache sets the pace. A tile of 128 by 128 halves that
traffic: each warpgroup takes 64 of its rows, in two panels of 64 keys.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from attnx.backends.triton.hopper.jobs import Queue, draw_tile, make_mailbox, post, post_end, receive
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    acquire,
    allocate_tiles,
    await_slot,
    indices,
    load_async,
    make_ring,
    matrix,
    product_layout,
    read_stats,
    release,
    slot_of,
    store_product,
    sync_warpgroup,
)
from attnx.backends.triton.hopper.ptx import any_in_warp
from attnx.backends.triton.kernels.arguments import TERM_VECTOR, Operand, Problem
from attnx.backends.triton.kernels.bias_gradients import Share, find_share, find_step, load_own_tile
from attnx.backends.triton.kernels.dropout import load_seeds
from attnx.backends.triton.kernels.geometry import Sequence, Spans, load_span
from attnx.backends.triton.kernels.scores import (
    Head,
    Tile,
    hide_masked,
    load_head,
    term_width,
    unhidden_scores,
    within_reach,
)
from attnx.backends.triton.kernels.softmax import RowStats, score_gradients, weights_from

TILE = GROUP_ROWS * 2
_VECTOR = gl.constexpr(TERM_VECTOR)


class Buffers(NamedTuple):
    """A program's shared memory. The first five fields each hold [stages * 2] blocks of 64 rows."""

    query: Any
    d_out: Any
    key: Any
    value: Any
    records: Any
    ring: Any
    mailbox: Any


@gluon.jit
def _key_span(P: Problem, spans: Spans, seq: Sequence, head: gl.tensor) -> gl.tuple:
    """The mask's span of keys, which is the same for every query. Without spans, all the keys."""
    return (0, seq.k_len, 0, seq.k_len) if spans is None else load_span(P, spans, seq, head, 0)


@gluon.jit
def _span_at(P: Problem, queue: Queue, share: Share, step: gl.tensor, TERM: gl.constexpr) -> gl.tuple:
    """A step's span, to be loaded a step ahead. Past the end it is the last one's."""
    seq, at = find_step(P, queue.order, share.own, gl.maximum(gl.minimum(step, share.end - 1), 0), TERM)
    span = _key_span(P, queue.spans, seq, at.heads)
    return gl.to_tensor(span[0]), span[1], gl.to_tensor(span[2]), span[3]


@gluon.jit
def _is_seen(span: gl.tuple, first: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return (first < span[1]) & (first + KEYS > span[0])


@gluon.jit
def _load(P: Problem, queue: Queue, buffers: Buffers, descriptors: gl.tuple, TERM: gl.constexpr) -> None:
    BYTES: gl.constexpr = 8 * descriptors[0].block_type.nbytes + 2 * descriptors[4].block_type.nbytes
    work, done, filled = gl.program_id(0), 0, 0
    while work < queue.size:
        post(buffers.mailbox, done, (work,))
        share = find_share(P, queue.order, work, TILE, TILE, TERM, True)
        for step in range(share.first, share.end):
            seq, at = find_step(P, queue.order, share.own, step, TERM)
            if _is_seen(_key_span(P, queue.spans, seq, at.heads), at.columns * TILE, TILE):
                ready, slot = acquire(buffers.ring, filled, BYTES), slot_of(buffers.ring, filled)
                of_queries, of_keys = (at.heads, at.rows), (at.heads // P.group, at.columns)
                tiles = of_queries, of_queries, of_keys, of_keys, of_queries  # in the order of Buffers
                for half in gl.static_range(2):
                    for i in gl.static_range(5):
                        position = [at.entries, tiles[i][0], tiles[i][1] * TILE + half * GROUP_ROWS, 0]
                        load_async(descriptors[i], position, ready, buffers[i].index(slot * 2 + half))
                filled += 1
        work, done = draw_tile(queue), done + 1
    post_end(buffers.mailbox, done)


@gluon.jit
def _panel(share: Share, GROUP: gl.constexpr, PANEL: gl.constexpr) -> Tile:
    SCORES: gl.constexpr = product_layout(GROUP_ROWS)
    first_row = share.own.rows * TILE + GROUP * GROUP_ROWS
    first_column = share.own.columns * TILE + PANEL * GROUP_ROWS
    return Tile(first_row, indices(GROUP_ROWS, 0, SCORES), first_column, indices(GROUP_ROWS, 1, SCORES))


@gluon.jit
def _start_products(buffers: Buffers, query_block: gl.tensor, key_block: gl.tensor) -> gl.tuple:
    zeros, products = gl.zeros([GROUP_ROWS, GROUP_ROWS], gl.float32, product_layout(GROUP_ROWS)), ()
    for i in gl.static_range(2):  # queries by keys, and the output's gradient by values
        left, right = matrix(buffers[i], query_block), matrix(buffers[i + 2], key_block).permute((1, 0))
        products += (warpgroup_mma(left, right, zeros, use_acc=False, is_async=True),)
    return products


@gluon.jit
def _add_panel(
    total: gl.tensor,
    products: gl.tuple,
    term: gl.tensor,
    stats: RowStats,
    has_peaks: gl.tensor,
    span: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    TERM: gl.constexpr,
) -> gl.tensor:
    """`total` plus the scores' gradient for one panel of keys.

    The sum is garbage, NaN included, where it is not `within_reach`.
    """
    NAME: gl.constexpr = TERM.name
    column_seeds = load_seeds(P, seq, head.number, tile.first_column, tile.columns, True, True)
    product = warpgroup_mma_wait(1, deps=[products[0]])
    scores = unhidden_scores(product, P, V, seq, head, tile, True, term, NAME)[0]
    if has_peaks:
        scores -= stats.peak
    weights = weights_from(P, V, scores, stats.log_total)
    d_dropped = warpgroup_mma_wait(0, deps=[products[1]])
    d_scores = score_gradients(P, weights, d_dropped, stats, column_seeds)
    if not V.has_bool_mask or (tile.first_column >= span[2]) & (tile.first_column + GROUP_ROWS <= span[3]):
        total += d_scores
    elif (span[0] == span[2]) & (span[1] == span[3]):  # padding without holes, which need not be loaded
        is_shown = (tile.columns >= span[0] - tile.first_column) & (
            tile.columns < span[1] - tile.first_column
        )
        total = gl.where(is_shown, total + d_scores, total)
    else:
        total += hide_masked(d_scores, 0.0, P, V, seq, head, tile)
    return total


@gluon.jit
def _add_step(
    totals: gl.tuple,
    terms: gl.tuple,
    span: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    share: Share,
    seq: Sequence,
    head: Head,
    filled: gl.tensor,
    TERM: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tuple:
    block, found = await_slot(buffers.ring, filled) * 2, ()
    stats = read_stats(matrix(buffers.records, block + GROUP), False)
    has_peaks = any_in_warp(stats.peak != 0)
    for i in gl.static_range(2):
        total, tile = totals[i], _panel(share, GROUP, i)
        if _is_seen(span, tile.first_column, GROUP_ROWS):
            products = _start_products(buffers, block + GROUP, block + i)
            total = _add_panel(total, products, terms[i], stats, has_peaks, span, P, V, seq, head, tile, TERM)
        found += (total,)
    sync_warpgroup()
    release(buffers.ring, filled)
    return found


@gluon.jit
def _store_panel(
    P: Problem, result: Operand, seq: Sequence, share: Share, tile: Tile, total: gl.tensor
) -> None:
    start = (
        result.pointer + share.plane * result.head_stride + tile.first_row.to(gl.int64) * result.row_stride
    )
    total = gl.where(within_reach(P, seq, tile), total, 0.0)
    width = term_width(seq.k_len, _VECTOR) - tile.first_column
    store_product(start + tile.first_column, result.row_stride, seq.q_len - tile.first_row, total, width)


@gluon.jit
def _compute(
    P: Problem,
    queue: Queue,
    buffers: Buffers,
    result: Operand,
    V: gl.constexpr,
    TERM: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    work, done, filled = receive(buffers.mailbox, gl.to_tensor(0), 1)[0], 0, 0
    while work >= 0:
        share = find_share(P, queue.order, work, TILE, TILE, TERM, True)
        own_seq, terms = find_step(P, queue.order, share.own, 0, TERM)[0], ()
        for i in gl.static_range(2):
            terms += (load_own_tile(P, V, own_seq, share.own, _panel(share, GROUP, i), TERM),)
        zeros = gl.zeros([GROUP_ROWS, GROUP_ROWS], gl.float32, product_layout(GROUP_ROWS))
        totals = zeros, zeros
        next_span = _span_at(P, queue, share, share.first, TERM)
        for step in range(share.first, share.end):
            seq, at = find_step(P, queue.order, share.own, step, TERM)
            span, next_span = next_span, _span_at(P, queue, share, step + 1, TERM)
            if _is_seen(span, at.columns * TILE, TILE):
                head = load_head(P, V, seq, at.heads)
                totals = _add_step(totals, terms, span, P, V, buffers, share, seq, head, filled, TERM, GROUP)
                filled += 1
        for i in gl.static_range(2):
            _store_panel(P, result, own_seq, share, _panel(share, GROUP, i), totals[i])
        done += 1
        work = receive(buffers.mailbox, done, 1)[0]


@gluon.jit
def hopper_term_gradient(
    P: Problem,
    queue: Queue,
    result: Operand,
    queries: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    records: tma.tensor_descriptor,
    V: gl.constexpr,
    TERM: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """The kernel for the gradient of a bias or a float mask.

    The queue's order is a Division, and the result a contiguous [parts * entries, heads, L, S].
    """
    descriptors, blocks = (queries, d_out, keys, values, records), ()
    for i in gl.static_range(5):
        blocks += (allocate_tiles(descriptors[i], STAGES * 2),)
    buffers = Buffers(*blocks, make_ring(STAGES, 2), make_mailbox(2))
    gl.warp_specialize(
        [
            (_compute, (P, queue, buffers, result, V, TERM, 0)),
            (_compute, (P, queue, buffers, result, V, TERM, 1)),
            (_load, (P, queue, buffers, descriptors, TERM)),
        ],
        [4, 1],
        [232, 40],
    )
