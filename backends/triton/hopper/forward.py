"""The Hopper forward: one warp loads through TMA, and each warpgroup takes 64 queries of a tile.

The softmax is cut in two, so that a warpgroup always has a product under way: it finds a tile's peak during
the last tile's weighted sum, and takes the exponentials during the next tile's scores.

Packed queries over a cache mix heads. Then `queries` is None, and each warpgroup fetches its own.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from attnx.backends.triton.hopper.edges import load_edge_bits
from attnx.backends.triton.hopper.forward_loads import fetch_queries, find_blocks, load_panels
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
    PANEL,
    TILE_ROWS,
    acquire,
    allocate_like,
    await_slot,
    count_panels,
    lane_layout,
    load_async,
    make_ring,
    matrix,
    operand_layout,
    product_layout,
    release,
    scheduling_barrier,
    slot_of,
    sync_warpgroup,
)
from attnx.backends.triton.hopper.rows import (
    Rows,
    find_exponents,
    finish_rows,
    holds_garbage,
    place_rows,
    scrub_values,
    start_scores,
    store_output,
    weigh,
)
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.forward import Results
from attnx.backends.triton.kernels.geometry import (
    Range,
    find_sequence,
    key_head,
    key_range,
    locate,
    rows_of_token,
    tile_at,
    tokens_in,
    usable_span,
)
from attnx.backends.triton.kernels.scores import INFINITY
from attnx.backends.triton.kernels.softmax import frame_at


class Buffers(NamedTuple):
    query: Any  # [slots * warpgroups * panels]
    key: Any  # [stages * panels]
    value: Any  # [stages]
    query_ring: Any
    key_ring: Any
    value_ring: Any
    mailbox: Any


@gluon.jit
def _load(
    P: Problem,
    queue: Queue,
    buffers: Buffers,
    queries: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    V: gl.constexpr,
) -> None:
    PANELS: gl.constexpr = buffers.key.shape[0] // buffers.value.shape[0]
    KEYS: gl.constexpr = buffers.key.shape[3]
    work, done, step = gl.program_id(0), 0, 0
    while work < queue.size:
        number, head, own_tile = locate(P, queue.order, work, TILE_ROWS, False, rows_of_token(P, V))
        seq, first = find_sequence(P, number, False), own_tile * TILE_ROWS
        kv_head = key_head(P, V, head)
        if not V.mixes_heads:
            ready = acquire(buffers.query_ring, done, GROUPS * PANELS * queries.block_type.nbytes)
            for i in gl.static_range(GROUPS * PANELS):
                row = seq.q_start + first + i // PANELS * GROUP_ROWS
                panel = buffers.query.index(slot_of(buffers.query_ring, done) * GROUPS * PANELS + i)
                load_async(queries, [seq.entry.to(gl.int32), head, row, i % PANELS * PANEL], ready, panel)
        tiles = key_range(P, queue.spans, seq, head, own_tile, tokens_in(P, V, first, TILE_ROWS), KEYS)
        post_job(buffers.mailbox, done, Job(number, head, first, *usable_span(P, V, queue.spans, seq), tiles))
        for tile in range(tiles.first, tiles.end):
            blocks = find_blocks(P, V, seq, kv_head, tile_at(P, tile) * KEYS, KEYS, keys.block_shape[2])
            load_panels(keys, blocks, buffers.key, buffers.key_ring, step)
            load_panels(values, blocks, buffers.value, buffers.value_ring, step)
            step += 1
        work, done = draw_tile(queue), done + 1
    post_end(buffers.mailbox, done)


@gluon.jit
def _pass_over(buffers: Buffers, tiles: Range, step: gl.tensor) -> None:
    """Hand back a job's tiles unread."""
    for count in range(step, step + (tiles.end - tiles.first)):
        await_slot(buffers.key_ring, count)
        await_slot(buffers.value_ring, count)
        sync_warpgroup()  # a warp that fell two laps behind would wait for ever
        release(buffers.key_ring, count)
        release(buffers.value_ring, count)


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
        if holds_garbage(rows.job, first, weights.shape[1]):
            scrub_values(P, V, rows.seq, (values,), first)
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
    has_work = tiles.first < tiles.end
    if V.mixes_heads:
        has_work &= rows.first < rows.seq.q_len  # a decoding sequence may fill only the first warpgroup
    else:
        await_slot(buffers.query_ring, done)
    if has_work:
        if V.mixes_heads:
            fetch_queries(P, V, rows, buffers.query)
        first_bits = load_edge_bits(P, tiles, tiles.first, rows.first)
        product = warpgroup_mma_wait(0, deps=[start_scores(buffers, rows, step)])
        release(buffers.key_ring, step)
        powers, frame, decay = find_exponents(product, first_bits, frame, P, V, rows, tiles.first)
        for number in range(tiles.first, tiles.end - 1):
            next_product = start_scores(buffers, rows, step + 1)
            bits = load_edge_bits(P, tiles, number + 1, rows.first)
            powers, decay = scheduling_barrier((powers, decay), buffers.value_ring, step, PANELS)
            weights, totals = weigh(powers, decay, totals, P, V, rows, number)
            operands = _sum_operands(sums, weights, decay, P, V, buffers, rows, number, step)
            next_sums = warpgroup_mma(*operands, is_async=True)
            product = warpgroup_mma_wait(1, deps=[next_product])
            release(buffers.key_ring, step + 1)
            powers, frame, decay = find_exponents(product, bits, frame, P, V, rows, number + 1)
            powers, totals = scheduling_barrier((powers, totals), buffers.value_ring, step, 1)
            sums = warpgroup_mma_wait(0, deps=[next_sums, operands[0]])[0]
            release(buffers.value_ring, step)
            step += 1
        if not V.mixes_heads:
            release(buffers.query_ring, done)
        weights, totals = weigh(powers, decay, totals, P, V, rows, tiles.end - 1)
        last = _sum_operands(sums, weights, decay, P, V, buffers, rows, tiles.end - 1, step)
        sums = warpgroup_mma_wait(0, deps=[warpgroup_mma(*last, is_async=True), last[0]])[0]
        release(buffers.value_ring, step)
    elif V.mixes_heads:
        _pass_over(buffers, tiles, step)
    else:
        release(buffers.query_ring, done)
    return sums, frame, gl.convert_layout(gl.sum(totals, 1), BY_ROW)


@gluon.jit
def _compute(P: Problem, buffers: Buffers, results: Results, V: gl.constexpr, GROUP: gl.constexpr) -> None:
    job, done, step = receive_job(buffers.mailbox, gl.to_tensor(0)), 0, 0
    while job.sequence >= 0:
        panel = (slot_of(buffers.query_ring, done) * GROUPS + GROUP) * count_panels(V.head_size)
        rows = place_rows(P, V, job, job.first + GROUP * GROUP_ROWS, panel, buffers.key.shape[3])
        sums, frame, total = _attend_rows(P, V, buffers, rows, done, step)
        factor = finish_rows(P, V, results, rows, frame, total)
        sums *= gl.convert_layout(factor, gl.SliceLayout(1, sums.type.layout))[:, None]
        store_output(P, V, results, rows, sums, 0)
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
    KEYS: gl.constexpr,
    VALUE_WIDTH: gl.constexpr,
    STAGES: gl.constexpr,
    QUERY_SLOTS: gl.constexpr,
) -> None:
    PANELS: gl.constexpr = count_panels(V.head_size)
    buffers = Buffers(
        allocate_like(keys, QUERY_SLOTS * GROUPS * PANELS, GROUP_ROWS, PANEL),
        allocate_like(keys, STAGES * PANELS, KEYS, PANEL),
        allocate_like(values, STAGES, KEYS, VALUE_WIDTH),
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
            (_load, (P, queue, buffers, queries, keys, values, V)),
        ],
        [4, 1],
        [240, 24],
    )
