"""The Hopper forward: one warp loads through TMA, and each warpgroup takes 64 queries of a tile.

The softmax is cut in two, so that a warpgroup always has a product under way: it finds a tile's peak during
the last tile's weighted sum, and takes the exponentials during the next tile's scores.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from attnx.backends.triton.hopper.edges import load_edge_bits, shown_by
from attnx.backends.triton.hopper.jobs import (
    Job,
    Queue,
    draw_tile,
    make_mailbox,
    post_end,
    post_job,
    receive_job,
)
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    GROUPS,
    TILE_ROWS,
    acquire,
    allocate_tiles,
    await_slot,
    by_lane,
    indices,
    lane_layout,
    load_async,
    make_ring,
    matrix,
    operand_layout,
    product_layout,
    release,
    scheduling_barrier,
    scrub,
    scrub_layout,
    slot_of,
    store_product,
    sync_warpgroup,
)
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.dropout import drop, dropout_keys
from attnx.backends.triton.kernels.forward import Results, store_softmax
from attnx.backends.triton.kernels.geometry import (
    Sequence,
    find_sequence,
    is_edge,
    key_range,
    locate,
    tile_at,
    usable_span,
)
from attnx.backends.triton.kernels.panels import row_pointers
from attnx.backends.triton.kernels.scores import INFINITY, Tile, load_head, scores_at, usable_keys
from attnx.backends.triton.kernels.softmax import Frame, decay_between, exponents, frame_at

# Queries and keys are held in panels this wide, so that a head of 192 costs three and not four.
PANEL = gl.constexpr(64)


class Buffers(NamedTuple):
    query: Any  # [slots * warpgroups * panels]
    key: Any  # [stages * panels]
    value: Any  # [stages]
    query_ring: Any
    key_ring: Any
    value_ring: Any
    mailbox: Any


class Rows(NamedTuple):
    """A warpgroup's share of a job."""

    job: Any
    seq: Any
    head: Any
    first: Any
    dropout_keys: Any
    panel: Any  # where its queries start in the buffer


@gluon.jit
def _load(P: Problem, queue: Queue, buffers: Buffers, descriptors: gl.tuple, V: gl.constexpr) -> None:
    queries, keys, values = descriptors
    PANELS: gl.constexpr = buffers.key.shape[0] // buffers.value.shape[0]
    KEYS: gl.constexpr = buffers.key.shape[3]
    work, done, step = gl.program_id(0), 0, 0
    while work < queue.size:
        number, head, own_tile = locate(P, queue.order, work, TILE_ROWS, False)
        seq, first = find_sequence(P, number, False), own_tile * TILE_ROWS
        entry, kv_head = seq.entry.to(gl.int32), head // P.group
        ready = acquire(buffers.query_ring, done, GROUPS * PANELS * queries.block_type.nbytes)
        for i in gl.static_range(GROUPS * PANELS):
            position = [entry, head, seq.q_start + first + i // PANELS * GROUP_ROWS, i % PANELS * PANEL]
            load_async(
                queries,
                position,
                ready,
                buffers.query.index(slot_of(buffers.query_ring, done) * GROUPS * PANELS + i),
            )
        tiles = key_range(P, queue.spans, seq, head, own_tile, (first, first + TILE_ROWS), KEYS)
        post_job(buffers.mailbox, done, Job(number, head, first, *usable_span(P, V, queue.spans, seq), tiles))
        for tile in range(tiles.first, tiles.end):
            row, slot = seq.k_start + tile_at(P, tile) * KEYS, slot_of(buffers.key_ring, step)
            keys_ready = acquire(buffers.key_ring, step, PANELS * keys.block_type.nbytes)
            for i in gl.static_range(PANELS):
                load_async(
                    keys, [entry, kv_head, row, i * PANEL], keys_ready, buffers.key.index(slot * PANELS + i)
                )
            values_ready = acquire(buffers.value_ring, step, values.block_type.nbytes)
            load_async(values, [entry, kv_head, row, 0], values_ready, buffers.value.index(slot))
            step += 1
        work, done = draw_tile(queue), done + 1
    post_end(buffers.mailbox, done)


@gluon.jit
def _start_scores(buffers: Buffers, rows: Rows, step: gl.tensor) -> gl.tensor:
    PANELS: gl.constexpr = buffers.key.shape[0] // buffers.value.shape[0]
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
def _scrub_values(
    P: Problem, V: gl.constexpr, seq: Sequence, values: gl.shared_memory_descriptor, first: gl.tensor
) -> None:
    PART: gl.constexpr = 2048 // values.shape[1]
    rows, usable = indices(PART, 0, scrub_layout(values.shape[1])), ()
    for i in gl.static_range(values.shape[0] // PART):  # all the loads first, so that they overlap
        usable += (usable_keys(P, V, seq, first + i * PART, rows),)
    for i in gl.static_range(len(usable)):
        scrub(values.slice(i * PART, PART), usable[i])
    sync_warpgroup()


@gluon.jit
def _find_exponents(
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
    tile = Tile(
        rows.first, indices(GROUP_ROWS, 0, SCORES), tile_at(P, number) * KEYS, indices(KEYS, 1, SCORES)
    )
    at_edge = is_edge(P, rows.job.tiles, number)
    scores = scores_at(product, P, V, rows.seq, rows.head, tile, at_edge, shown_by(bits, product))[0]
    peak = gl.convert_layout(gl.max(gl.max(gl.max(by_lane(scores), 1), 2), 1), gl.SliceLayout(1, SCORES))
    new_frame = frame_at(P, V, gl.maximum(frame.peak, peak))
    return exponents(scores, new_frame), new_frame, decay_between(frame, new_frame)


@gluon.jit
def _weigh(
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
def _sum_operands(
    sums: gl.tensor,
    weights: gl.tensor,
    decay: gl.tensor,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    rows: Rows,
    number: gl.tensor,
    step: gl.tensor,
) -> gl.tuple:
    first = tile_at(P, number) * weights.shape[1]
    sums *= gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout))[:, None]
    weights = gl.convert_layout(weights.to(buffers.value.dtype), operand_layout(sums.shape[1]))
    values = matrix(buffers.value, await_slot(buffers.value_ring, step))
    if V.may_hold_garbage:  # noqa: SIM102  (one test is made at compile time, the other at run time)
        if (first < rows.job.usable_start) | (first + weights.shape[1] > rows.job.usable_end):
            _scrub_values(P, V, rows.seq, values, first)
    return weights, values, sums


@gluon.jit
def _attend_rows(
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    rows: Rows,
    done: gl.tensor,
    step: gl.tensor,
) -> gl.tuple:
    WIDTH: gl.constexpr = buffers.value.shape[4]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(buffers.key.shape[3]))
    PANELS: gl.constexpr = buffers.key.shape[0] // buffers.value.shape[0]
    tiles = rows.job.tiles
    sums = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, product_layout(WIDTH))
    frame = frame_at(P, V, gl.full([GROUP_ROWS], -INFINITY, gl.float32, BY_ROW))
    totals = gl.zeros([GROUP_ROWS, 4], gl.float32, lane_layout())  # a partial sum in each lane
    await_slot(buffers.query_ring, done)
    if tiles.first < tiles.end:
        first_bits = load_edge_bits(P, tiles, tiles.first, rows.first)
        product = warpgroup_mma_wait(0, deps=[_start_scores(buffers, rows, step)])
        release(buffers.key_ring, step)
        powers, frame, decay = _find_exponents(product, first_bits, frame, P, V, rows, tiles.first)
        for number in range(tiles.first, tiles.end - 1):
            next_product = _start_scores(buffers, rows, step + 1)
            bits = load_edge_bits(P, tiles, number + 1, rows.first)
            powers, decay = scheduling_barrier((powers, decay), buffers.value_ring, step, PANELS)
            weights, totals = _weigh(powers, decay, totals, P, V, rows, number)
            operands = _sum_operands(sums, weights, decay, P, V, buffers, rows, number, step)
            next_sums = warpgroup_mma(*operands, is_async=True)
            product = warpgroup_mma_wait(1, deps=[next_product])
            release(buffers.key_ring, step + 1)
            powers, frame, decay = _find_exponents(product, bits, frame, P, V, rows, number + 1)
            powers, totals = scheduling_barrier((powers, totals), buffers.value_ring, step, 1)
            sums = warpgroup_mma_wait(0, deps=[next_sums, operands[0]])[0]
            release(buffers.value_ring, step)
            step += 1
        release(buffers.query_ring, done)
        weights, totals = _weigh(powers, decay, totals, P, V, rows, tiles.end - 1)
        last = _sum_operands(sums, weights, decay, P, V, buffers, rows, tiles.end - 1, step)
        sums = warpgroup_mma_wait(0, deps=[warpgroup_mma(*last, is_async=True), last[0]])[0]
        release(buffers.value_ring, step)
    else:
        release(buffers.query_ring, done)
    return sums, frame, gl.convert_layout(gl.sum(totals, 1), BY_ROW)


@gluon.jit
def _compute(
    P: Problem,
    buffers: Buffers,
    results: Results,
    V: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    PANELS: gl.constexpr = buffers.key.shape[0] // buffers.value.shape[0]
    SCORES: gl.constexpr = product_layout(buffers.key.shape[3])
    job, done, step = receive_job(buffers.mailbox, gl.to_tensor(0)), 0, 0
    while job.sequence >= 0:
        seq, first = find_sequence(P, job.sequence, False), job.first + GROUP * GROUP_ROWS
        head = load_head(P, V, seq, job.head)
        row_seeds = dropout_keys(P, seq, head.number, first, indices(GROUP_ROWS, 0, SCORES), False, True)
        panel = (slot_of(buffers.query_ring, done) * GROUPS + GROUP) * PANELS
        sums, frame, total = _attend_rows(
            P, V, buffers, Rows(job, seq, head, first, row_seeds, panel), done, step
        )
        surplus, rows = gl.exp2(-frame.excess), first + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SCORES))
        factor = surplus * store_softmax(P, V, results, seq, head.number, rows, (frame.peak, total * surplus))
        sums *= gl.convert_layout(factor, gl.SliceLayout(1, sums.type.layout))[:, None]
        start = row_pointers(results.out, seq.entry, head.number, seq.q_start + first, 0)
        store_product(start, results.out.row_stride, seq.q_len - first, sums, V.value_size)
        done, step = done + 1, step + (job.tiles.end - job.tiles.first)
        job = receive_job(buffers.mailbox, done)


@gluon.jit
def hopper_attend(
    P: Problem,
    queue: Queue,
    results: Results,
    queries: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    V: gl.constexpr,
    STAGES: gl.constexpr,
    QUERY_SLOTS: gl.constexpr,
) -> None:
    PANELS: gl.constexpr = (V.head_size + PANEL - 1) // PANEL
    buffers = Buffers(
        allocate_tiles(queries, QUERY_SLOTS * GROUPS * PANELS),
        allocate_tiles(keys, STAGES * PANELS),
        allocate_tiles(values, STAGES),
        make_ring(QUERY_SLOTS, GROUPS),
        make_ring(STAGES, GROUPS),
        make_ring(STAGES, GROUPS),
        make_mailbox(GROUPS),
    )
    # The loading warp gives up its registers to the warpgroups.
    gl.warp_specialize(
        [
            (_compute, (P, buffers, results, V, 0)),
            (_compute, (P, buffers, results, V, 1)),
            (_load, (P, queue, buffers, (queries, keys, values), V)),
        ],
        [4, 1],
        [240, 24],
    )
