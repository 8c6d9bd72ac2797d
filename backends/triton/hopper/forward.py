"""The Hopper forward: one warp loads through TMA, and each warpgroup takes 64 queries of a tile.

A warpgroup starts the next tile's scores and the last tile's weighted sum together, and runs the softmax
while the second is still under way.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    Queue,
    acquire,
    allocate_tiles,
    await_slot,
    barriers,
    computed_by_now,
    draw_work,
    indices,
    load_async,
    make_mailbox,
    make_ring,
    matrix,
    operand_layout,
    product_layout,
    receive_work,
    release,
    scrub,
    scrub_layout,
    slot_of,
    store_product,
    sync_warpgroup,
)
from attnx.backends.triton.kernels.forward import Results, store_softmax
from attnx.backends.triton.kernels.geometry import (
    Range,
    Schedule,
    Sequence,
    Spans,
    is_edge,
    key_range,
    locate,
    usable_span,
)
from attnx.backends.triton.kernels.panels import row_pointers
from attnx.backends.triton.kernels.scores import (
    INFINITY,
    Head,
    Tile,
    drop,
    dropout_keys,
    finite_peak,
    load_head,
    scores_of,
    usable_keys,
    weight_of,
)
from attnx.backends.triton.problem import Problem

PANEL = gl.constexpr(64)  # queries and keys are held in panels this wide, so that 192 costs three and not four


class Buffers(NamedTuple):
    query: Any  # [warpgroups * panels]
    key: Any  # [stages * panels]
    value: Any  # [stages]
    query_ring: Any
    key_ring: Any
    value_ring: Any
    turns: Any
    mailbox: Any


class Work(NamedTuple):
    P: Any
    order: Any
    spans: Any
    queue: Any


@gluon.jit
def _find_tile(work: Work, number: gl.tensor, buffers: Buffers) -> gl.tuple:
    QUERIES: gl.constexpr = buffers.turns.shape[0] * GROUP_ROWS
    seq, head, tile = locate(work.P, work.order, number, QUERIES, False)
    first = tile * QUERIES
    return seq, head, first, key_range(work.P, work.spans, seq, head, tile, (first, first + QUERIES), buffers.key.shape[3])


@gluon.jit
def _load(work: Work, buffers: Buffers, descriptors: gl.tuple) -> None:
    queries, keys, values = descriptors
    PANELS: gl.constexpr = buffers.key.shape[0] // buffers.value.shape[0]
    KEYS: gl.constexpr = buffers.key.shape[3]
    number, done, step = gl.program_id(0), 0, 0
    while number < work.queue.size:
        seq, head, first_row, tiles = _find_tile(work, number, buffers)
        entry, kv_head = seq.entry.to(gl.int32), head // work.P.group
        ready = acquire(buffers.query_ring, done, buffers.query.shape[0] * queries.block_type.nbytes)
        for i in gl.static_range(buffers.turns.shape[0] * PANELS):
            row = seq.q_start + first_row + i // PANELS * GROUP_ROWS
            load_async(queries, [entry, head, row, i % PANELS * PANEL], ready, buffers.query.index(i))
        for tile in range(tiles.first, tiles.end):
            row, slot = seq.k_start + tile * KEYS, slot_of(buffers.key_ring, step)
            ready = acquire(buffers.key_ring, step, PANELS * keys.block_type.nbytes)
            for i in gl.static_range(PANELS):
                load_async(keys, [entry, kv_head, row, i * PANEL], ready, buffers.key.index(slot * PANELS + i))
            ready = acquire(buffers.value_ring, step, values.block_type.nbytes)
            load_async(values, [entry, kv_head, row, 0], ready, buffers.value.index(slot))
            step += 1
        number = draw_work(work.queue, buffers.mailbox, done)
        done += 1


@gluon.jit
def _start_scores(buffers: Buffers, step: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    PANELS: gl.constexpr = buffers.key.shape[0] // buffers.value.shape[0]
    KEYS: gl.constexpr = buffers.key.shape[3]
    slot = await_slot(buffers.key_ring, step)
    product = gl.zeros([GROUP_ROWS, KEYS], gl.float32, product_layout(KEYS))
    for i in gl.static_range(PANELS):
        keys = matrix(buffers.key, slot * PANELS + i).permute((1, 0))
        product = warpgroup_mma(matrix(buffers.query, GROUP * PANELS + i), keys, product, use_acc=i > 0, is_async=True)
    return product


@gluon.jit
def _start_sum(buffers: Buffers, step: gl.tensor, weights: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return warpgroup_mma(weights, matrix(buffers.value, await_slot(buffers.value_ring, step)), sums, is_async=True)


@gluon.jit
def _scrub_values(
    P: Problem, V: gl.constexpr, buffers: Buffers, seq: Sequence, usable: gl.tuple, tile: gl.tensor, step: gl.tensor
) -> None:
    if V.may_hold_garbage:
        KEYS: gl.constexpr = buffers.value.shape[3]
        if (tile * KEYS < usable[0]) | (tile * KEYS + KEYS > usable[1]):
            values = matrix(buffers.value, await_slot(buffers.value_ring, step))
            rows = indices(32, 0, scrub_layout(values.shape[1]))
            for i in gl.static_range(KEYS // 32):
                scrub(values.slice(i * 32, 32), usable_keys(P, V, seq, tile * KEYS + i * 32, rows))
            sync_warpgroup()


@gluon.jit
def _softmax_step(
    product: gl.tensor,
    state: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    at_edge: gl.tensor,
    keys: gl.tuple,
) -> gl.tuple:
    """The tile's weights, what the earlier ones decay by, and the new peak and sum."""
    peak, total = state
    if at_edge:
        scores = scores_of(product, P, V, seq, head, tile, True)[0]
    else:
        scores = scores_of(product, P, V, seq, head, tile, False)[0]
    new_peak = gl.maximum(peak, gl.max(scores, 1))
    base = finite_peak(new_peak)
    weights, decay = weight_of(P, V, scores, base[:, None]), weight_of(P, V, peak, base)
    return drop(P, V, weights, keys[0], keys[1]), decay, (new_peak, total * decay + gl.sum(weights, 1))


@gluon.jit
def _attend_tile(
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    seq: Sequence,
    head: Head,
    first_row: gl.tensor,
    tiles: Range,
    usable: gl.tuple,
    counts: gl.tuple,
    GROUP: gl.constexpr,
    TAKES_TURNS: gl.constexpr,
) -> gl.tuple:
    KEYS: gl.constexpr = buffers.key.shape[3]
    WIDTH: gl.constexpr = buffers.value.shape[4]
    SCORES: gl.constexpr = product_layout(KEYS)
    SUMS: gl.constexpr = product_layout(WIDTH)
    done, step = counts
    rows, columns = indices(GROUP_ROWS, 0, SCORES), indices(KEYS, 1, SCORES)
    zeros = gl.zeros([GROUP_ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    state, sums = (zeros - INFINITY, zeros), gl.zeros([GROUP_ROWS, WIDTH], gl.float32, SUMS)
    row_keys = dropout_keys(P, seq, head.number, first_row, rows, False, True)

    await_slot(buffers.query_ring, done)
    if tiles.first < tiles.end:
        _await_turn(buffers, step, GROUP, TAKES_TURNS)
        pending = _start_scores(buffers, step, GROUP)
        _pass_turn(buffers, GROUP, TAKES_TURNS)
        first = tiles.first * KEYS
        keys = row_keys, dropout_keys(P, seq, head.number, first, columns, True, True)
        product = warpgroup_mma_wait(0, deps=[pending])
        release(buffers.key_ring, step)
        tile = Tile(first_row, rows, first, columns)
        exact, decay, state = _softmax_step(product, state, P, V, seq, head, tile, is_edge(P, tiles, tiles.first), keys)
        weights = gl.convert_layout(exact.to(buffers.value.dtype), operand_layout(WIDTH))
        for number in range(tiles.first + 1, tiles.end):
            _scrub_values(P, V, buffers, seq, usable, number - 1, step)
            _await_turn(buffers, step + 1, GROUP, TAKES_TURNS)
            next_scores = _start_scores(buffers, step + 1, GROUP)
            next_sums = _start_sum(buffers, step, weights, sums)
            _pass_turn(buffers, GROUP, TAKES_TURNS)
            next_keys = row_keys, dropout_keys(P, seq, head.number, number * KEYS, columns, True, True)
            next_product = warpgroup_mma_wait(1, deps=[next_scores])
            release(buffers.key_ring, step + 1)
            next_tile = Tile(first_row, rows, number * KEYS, columns)
            at_edge = is_edge(P, tiles, number)
            exact, decay, state = _softmax_step(next_product, state, P, V, seq, head, next_tile, at_edge, next_keys)
            exact = computed_by_now(exact, buffers.value_ring, step)
            sums = warpgroup_mma_wait(0, deps=[next_sums, weights])[0]
            release(buffers.value_ring, step)
            weights = gl.convert_layout(exact.to(buffers.value.dtype), operand_layout(WIDTH))
            sums *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS))[:, None]
            step += 1
        release(buffers.query_ring, done)
        _scrub_values(P, V, buffers, seq, usable, tiles.end - 1, step)
        sums = warpgroup_mma_wait(0, deps=[_start_sum(buffers, step, weights, sums), weights])[0]
        release(buffers.value_ring, step)
    else:
        release(buffers.query_ring, done)
    return sums, state


@gluon.jit
def _await_turn(buffers: Buffers, step: gl.tensor, GROUP: gl.constexpr, TAKES_TURNS: gl.constexpr) -> None:
    """Warpgroups that start their products in turn run their softmaxes at different times."""
    if TAKES_TURNS:
        mbarrier.wait(buffers.turns.index(GROUP), (step & 1) ^ (1 if GROUP == 0 else 0))


@gluon.jit
def _pass_turn(buffers: Buffers, GROUP: gl.constexpr, TAKES_TURNS: gl.constexpr) -> None:
    if TAKES_TURNS:
        mbarrier.arrive(buffers.turns.index((GROUP + 1) % buffers.turns.shape[0]))


@gluon.jit
def _compute(
    work: Work, buffers: Buffers, results: Results, V: gl.constexpr, GROUP: gl.constexpr, TAKES_TURNS: gl.constexpr
) -> None:
    P = work.P
    number, done, step = gl.program_id(0), 0, 0
    while number < work.queue.size:
        seq, head_number, first_row, tiles = _find_tile(work, number, buffers)
        first_row += GROUP * GROUP_ROWS
        head, usable = load_head(P, V, seq, head_number), usable_span(P, work.spans, seq)
        sums, state = _attend_tile(P, V, buffers, seq, head, first_row, tiles, usable, (done, step), GROUP, TAKES_TURNS)
        rows = first_row + gl.arange(0, GROUP_ROWS, state[0].type.layout)
        factor = store_softmax(P, V, results, seq, head.number, rows, state)
        sums *= gl.convert_layout(factor, gl.SliceLayout(1, sums.type.layout))[:, None]
        start = row_pointers(results.out, seq.entry, head.number, seq.q_start + first_row, 0)
        store_product(start, results.out.row_stride, seq.q_len - first_row, sums, V.value_size)
        number = receive_work(buffers.mailbox, done)
        done, step = done + 1, step + (tiles.end - tiles.first)


@gluon.jit
def hopper_attend(
    P: Problem,
    order: Schedule,
    spans: Spans,
    queue: Queue,
    results: Results,
    queries: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    V: gl.constexpr,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
    TAKES_TURNS: gl.constexpr,
) -> None:
    PANELS: gl.constexpr = (V.head_size + PANEL - 1) // PANEL
    buffers = Buffers(
        allocate_tiles(queries, GROUPS * PANELS),
        allocate_tiles(keys, STAGES * PANELS),
        allocate_tiles(values, STAGES),
        make_ring(1, GROUPS),
        make_ring(STAGES, GROUPS),
        make_ring(STAGES, GROUPS),
        barriers(GROUPS, 1),
        make_mailbox(GROUPS),
    )
    work = Work(P, order, spans, queue)
    # The loading warp gives up its registers to the warpgroups.
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_compute, (work, buffers, results, V, 0, TAKES_TURNS)),
                (_compute, (work, buffers, results, V, 1, TAKES_TURNS)),
                (_load, (work, buffers, (queries, keys, values))),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (work, buffers, results, V, 0, TAKES_TURNS)),
                (_compute, (work, buffers, results, V, 1, TAKES_TURNS)),
                (_compute, (work, buffers, results, V, 2, TAKES_TURNS)),
                (_load, (work, buffers, (queries, keys, values))),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
