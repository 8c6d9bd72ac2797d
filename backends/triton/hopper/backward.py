"""The Hopper backward, in one pass: five products for each pair of tiles, where two passes need seven.

A program holds 128 keys, 64 in each warpgroup, and streams the queries past them. Both warpgroups leave their
score gradients in shared memory, and each turns all of them into half of the queries' gradient, one step
late, so that neither waits for the other. TMA adds those halves into a float32 buffer, in no fixed order.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnx.backends.triton.hopper.forward import Work
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    Queue,
    acquire,
    add_async,
    allocate_tiles,
    await_slot,
    barriers,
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
from attnx.backends.triton.kernels.geometry import (
    Range,
    Schedule,
    Sequence,
    Spans,
    is_edge,
    locate,
    query_range,
    usable_span,
)
from attnx.backends.triton.kernels.panels import row_pointers
from attnx.backends.triton.kernels.scores import (
    RowStats,
    Tile,
    drop,
    dropout_keys,
    load_head,
    probabilities,
    product_gradients,
    score_gradients,
    scores_of,
    usable_keys,
)
from attnx.backends.triton.problem import Operand, Problem

KEYS = gl.constexpr(128)


class Buffers(NamedTuple):
    key: Any  # [1]
    value: Any  # [2], one for each warpgroup
    query: Any  # [stages], like the next two
    d_out: Any
    records: Any
    d_scores: Any  # [2, keys, queries]: this step's and the last one's
    d_queries: Any  # [2], one for each warpgroup
    key_ring: Any
    query_ring: Any
    d_scores_ready: Any
    mailbox: Any


class Descriptors(NamedTuple):
    query: Any
    key: Any
    value: Any
    d_out: Any
    records: Any


@gluon.jit
def _find_tile(work: Work, number: gl.tensor, buffers: Buffers) -> gl.tuple:
    seq, kv_head, tile = locate(work.P, work.order, number, KEYS, True)
    return seq, kv_head, tile * KEYS, query_range(work.P, work.spans, seq, kv_head, tile, KEYS, buffers.query.shape[3])


@gluon.jit
def _advance(P: Problem, tile: gl.tensor, member: gl.tensor) -> gl.tuple:
    """From the last query tile down, and through a group's heads at each. Neighbouring programs then read the
    same queries at about the same time, from the L2 cache."""
    is_last = member + 1 == P.group
    return gl.where(is_last, tile - 1, tile), gl.where(is_last, 0, member + 1)


@gluon.jit
def _load(work: Work, buffers: Buffers, sources: Descriptors) -> None:
    P = work.P
    QUERIES: gl.constexpr = buffers.query.shape[3]
    KEY_BYTES: gl.constexpr = sources.key.block_type.nbytes + 2 * sources.value.block_type.nbytes
    QUERY_BYTES: gl.constexpr = sources.query.block_type.nbytes + sources.d_out.block_type.nbytes + QUERIES * 16
    number, done, held, step = gl.program_id(0), 0, 0, 0
    while number < work.queue.size:
        seq, kv_head, first_column, tiles = _find_tile(work, number, buffers)
        entry, tile, member = seq.entry.to(gl.int32), tiles.end - 1, 0
        for i in range((tiles.end - tiles.first) * P.group):
            head, row = kv_head * P.group + member, seq.q_start + tile * QUERIES
            ready, slot = acquire(buffers.query_ring, step, QUERY_BYTES), slot_of(buffers.query_ring, step)
            load_async(sources.query, [entry, head, row, 0], ready, buffers.query.index(slot))
            load_async(sources.d_out, [entry, head, row, 0], ready, buffers.d_out.index(slot))
            load_async(sources.records, [entry, head, row, 0], ready, buffers.records.index(slot))
            if i == 0:  # after the first queries, which have a free buffer sooner
                column, keys_ready = seq.k_start + first_column, acquire(buffers.key_ring, held, KEY_BYTES)
                load_async(sources.key, [entry, kv_head, column, 0], keys_ready, buffers.key.index(0))
                for group in gl.static_range(2):
                    position = [entry, kv_head, column + group * GROUP_ROWS, 0]
                    load_async(sources.value, position, keys_ready, buffers.value.index(group))
                held += 1
            tile, member = _advance(P, tile, member)
            step += 1
        number = draw_work(work.queue, buffers.mailbox, done)
        done += 1


@gluon.constexpr_function
def _record_layout(queries: int) -> Any:
    """Gives each thread the whole records of the queries that are its columns of a transposed product."""
    registers = [[0, 1], [0, 2], [1, 0], *([1 << bit, 0] for bit in range(3, int(queries).bit_length() - 1))]
    lanes = [[2, 0], [4, 0], [0, 0], [0, 0], [0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 0], [0, 0]], [], [int(queries), 4])


@gluon.jit
def _read_stats(buffers: Buffers, slot: gl.tensor) -> RowStats:
    QUERIES: gl.constexpr = buffers.query.shape[3]
    COLUMNS: gl.constexpr = gl.SliceLayout(0, product_layout(QUERIES))
    even, odd = gl.split(matrix(buffers.records, slot).load(_record_layout(QUERIES)).reshape([QUERIES, 2, 2]))
    peak, delta = gl.split(even)
    log_total, key = gl.split(odd)
    return RowStats(
        gl.convert_layout(peak, COLUMNS, assert_trivial=True)[None, :],
        gl.convert_layout(log_total, COLUMNS, assert_trivial=True)[None, :],
        gl.convert_layout(delta, COLUMNS, assert_trivial=True)[None, :],
        gl.convert_layout(key, COLUMNS, assert_trivial=True)[None, :].to(gl.int32, bitcast=True),
    )


@gluon.jit
def _scrub_queries(P: Problem, buffers: Buffers, seq: Sequence, first_row: gl.tensor, slot: gl.tensor) -> None:
    """In a packed call, the rows past a sequence's end are another's, or garbage."""
    QUERIES: gl.constexpr = buffers.query.shape[3]
    if P.cu_seqlens_q is not None:  # noqa: SIM102  (one test is made at compile time, the other at run time)
        if first_row + QUERIES > seq.q_len:
            for tiles in gl.static_range(2):
                rows = matrix(buffers.query if tiles == 0 else buffers.d_out, slot)
                for i in gl.static_range(QUERIES // 16):
                    usable = first_row + i * 16 + indices(16, 0, scrub_layout(rows.shape[1])) < seq.q_len
                    scrub(rows.slice(i * 16, 16), usable)
            scrub(matrix(buffers.records, slot), first_row + indices(QUERIES, 0, scrub_layout(4)) < seq.q_len)
            sync_warpgroup()


@gluon.jit
def _held(tiles: gl.shared_memory_descriptor, INDEX: gl.constexpr, step: gl.tensor) -> gl.shared_memory_descriptor:
    """A buffer that stays put. Its address seems to vary, or its two dozen descriptors would be hoisted and spill."""
    return matrix(tiles, INDEX + (step >> 31))


@gluon.jit
def _start_d_queries(buffers: Buffers, step: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """This warpgroup's half of the gradient of a step's queries: 64 of their rows, or half their columns."""
    WIDTH: gl.constexpr = buffers.d_queries.shape[4]
    mbarrier.wait(buffers.d_scores_ready.index(step & 1), step >> 1 & 1)
    d_scores, keys = buffers.d_scores.index(step & 1), _held(buffers.key, 0, step)
    if d_scores.shape[1] > GROUP_ROWS:
        d_scores = d_scores.slice(GROUP * GROUP_ROWS, GROUP_ROWS, dim=1)
    else:
        keys = keys.slice(GROUP * WIDTH, WIDTH, dim=1)
    zeros = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, product_layout(WIDTH))
    return warpgroup_mma(d_scores.permute((1, 0)), keys, zeros, use_acc=False, is_async=True)


@gluon.jit
def _add_d_queries(
    buffers: Buffers, target: tma.tensor_descriptor, d_queries: gl.tensor, at: gl.tuple, GROUP: gl.constexpr
) -> None:
    tma.store_wait(0)
    sync_warpgroup()
    matrix(buffers.d_queries, GROUP).store(d_queries)
    fence_async_shared()
    sync_warpgroup()
    if buffers.query.shape[3] > GROUP_ROWS:
        add_async(target, [at[0], at[1], at[2] + GROUP * GROUP_ROWS, 0], buffers.d_queries.index(GROUP))
    else:
        add_async(target, [at[0], at[1], at[2], GROUP * d_queries.shape[1]], buffers.d_queries.index(GROUP))


@gluon.jit
def _step(
    sums: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    target: tma.tensor_descriptor,
    seq: Sequence,
    first_column: gl.tensor,
    at_edge: gl.tensor,
    head_number: gl.tensor,
    first_row: gl.tensor,
    step: gl.tensor,
    last_place: gl.tuple,
    GROUP: gl.constexpr,
    IS_FIRST: gl.constexpr,
) -> gl.tuple:
    QUERIES: gl.constexpr = buffers.query.shape[3]
    SCORES: gl.constexpr = product_layout(QUERIES)
    d_keys, d_values = sums
    slot = await_slot(buffers.query_ring, step)
    _scrub_queries(P, buffers, seq, first_row, slot)
    queries, d_out = matrix(buffers.query, slot), matrix(buffers.d_out, slot)
    keys = _held(buffers.key, 0, step).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    zeros = gl.zeros([GROUP_ROWS, QUERIES], gl.float32, SCORES)
    product = warpgroup_mma(keys, queries.permute((1, 0)), zeros, use_acc=False, is_async=True)
    d_dropped = warpgroup_mma(_held(buffers.value, GROUP, step), d_out.permute((1, 0)), zeros, use_acc=False, is_async=True)

    head = load_head(P, V, seq, head_number)
    tile = Tile(first_row, indices(QUERIES, 1, SCORES), first_column, indices(GROUP_ROWS, 0, SCORES))
    column_keys = dropout_keys(P, seq, head.number, first_column, tile.columns, True, True)
    product = warpgroup_mma_wait(1, deps=[product])
    if at_edge:
        scores, capped = scores_of(product, P, V, seq, head, tile, True)
    else:
        scores, capped = scores_of(product, P, V, seq, head, tile, False)
    weights = probabilities(P, V, scores, _read_stats(buffers, slot))
    d_dropped = warpgroup_mma_wait(0, deps=[d_dropped])
    stats = _read_stats(buffers, slot)  # again, since holding them would spill
    d_products = product_gradients(P, score_gradients(P, weights, d_dropped, stats, column_keys), capped)
    d_products = d_products.to(queries.dtype)
    dropped = drop(P, V, weights, stats.dropout_key, column_keys).to(queries.dtype)
    left_of_values = gl.convert_layout(dropped, operand_layout(d_values.shape[1]))
    left_of_keys = gl.convert_layout(d_products, operand_layout(d_keys.shape[1]))

    if not IS_FIRST:
        d_queries = _start_d_queries(buffers, step - 1, GROUP)
    d_values = warpgroup_mma(left_of_values, d_out, d_values, is_async=True)
    d_keys = warpgroup_mma(left_of_keys, queries, d_keys, is_async=True)
    buffers.d_scores.index(step & 1).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(d_products)
    fence_async_shared()
    if not IS_FIRST:
        d_queries = warpgroup_mma_wait(2, deps=[d_queries])
    # Only now, as this also tells the other warpgroup that the other slot has been read.
    sync_warpgroup()
    mbarrier.arrive(buffers.d_scores_ready.index(step & 1))
    if not IS_FIRST:
        _add_d_queries(buffers, target, d_queries * P.scale, last_place, GROUP)
    finished = warpgroup_mma_wait(0, deps=[d_keys, d_values, left_of_keys, left_of_values])
    release(buffers.query_ring, step)
    return finished[0], finished[1]


@gluon.jit
def _scrub_keys(
    P: Problem, V: gl.constexpr, buffers: Buffers, seq: Sequence, usable: gl.tuple, first: gl.tensor, GROUP: gl.constexpr
) -> None:
    if V.may_hold_garbage:  # noqa: SIM102
        if (first < usable[0]) | (first + GROUP_ROWS > usable[1]):
            for tiles in gl.static_range(2):
                held = matrix(buffers.key, 0) if tiles == 0 else matrix(buffers.value, GROUP)
                rows = indices(GROUP_ROWS, 0, scrub_layout(held.shape[1]))
                own = held.slice(GROUP * GROUP_ROWS, GROUP_ROWS) if tiles == 0 else held
                scrub(own, usable_keys(P, V, seq, first, rows))
            sync_warpgroup()


@gluon.jit
def _visit_queries(
    sums: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    target: tma.tensor_descriptor,
    seq: Sequence,
    kv_head: gl.tensor,
    column: gl.tensor,
    tiles: Range,
    steps: gl.tuple,
    GROUP: gl.constexpr,
) -> gl.tuple:
    QUERIES: gl.constexpr = buffers.query.shape[3]
    entry, tile, member = seq.entry.to(gl.int32), tiles.end - 1, 0
    head, row = kv_head * P.group, tile * QUERIES
    place = entry, head, seq.q_start + row
    at_edge = is_edge(P, tiles, tile)
    sums = _step(sums, P, V, buffers, target, seq, column, at_edge, head, row, steps[0], place, GROUP, True)
    for step in range(steps[0] + 1, steps[1]):
        tile, member = _advance(P, tile, member)
        head, row, at_edge = kv_head * P.group + member, tile * QUERIES, is_edge(P, tiles, tile)
        sums = _step(sums, P, V, buffers, target, seq, column, at_edge, head, row, step, place, GROUP, False)
        place = entry, head, seq.q_start + row
    return sums, warpgroup_mma_wait(0, deps=[_start_d_queries(buffers, steps[1] - 1, GROUP)]), place


@gluon.jit
def _compute(
    work: Work, buffers: Buffers, target: tma.tensor_descriptor, results: gl.tuple, V: gl.constexpr, GROUP: gl.constexpr
) -> None:
    P = work.P
    HEAD: gl.constexpr = buffers.key.shape[4]
    VALUE: gl.constexpr = buffers.value.shape[4]
    number, done, held, step = gl.program_id(0), 0, 0, 0
    while number < work.queue.size:
        seq, kv_head, column, tiles = _find_tile(work, number, buffers)
        column += GROUP * GROUP_ROWS
        end = step + (tiles.end - tiles.first) * P.group
        d_keys = gl.zeros([GROUP_ROWS, HEAD], gl.float32, product_layout(HEAD))
        d_values = gl.zeros([GROUP_ROWS, VALUE], gl.float32, product_layout(VALUE))
        if step < end:
            usable = usable_span(P, work.spans, seq)
            await_slot(buffers.key_ring, held)
            _scrub_keys(P, V, buffers, seq, usable, column, GROUP)
            sums, d_queries, place = _visit_queries(
                (d_keys, d_values), P, V, buffers, target, seq, kv_head, column, tiles, (step, end), GROUP
            )
            release(buffers.key_ring, held)
            _add_d_queries(buffers, target, d_queries * P.scale, place, GROUP)
            d_keys, d_values = sums[0] * P.scale, sums[1] if P.dropout_keys is None else sums[1] * P.keep_scale
            held += 1
        for i in gl.static_range(2):
            start = row_pointers(results[i], seq.entry, kv_head, seq.k_start + column, 0)
            product = d_keys if i == 0 else d_values
            store_product(start, results[i].row_stride, seq.k_len - column, product, V.head_size if i == 0 else V.value_size)
        number = receive_work(buffers.mailbox, done)
        done, step = done + 1, end
    tma.store_wait(0)


@gluon.jit
def hopper_gradients(
    P: Problem,
    order: Schedule,
    spans: Spans,
    queue: Queue,
    d_key: Operand,
    d_value: Operand,
    queries: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    records: tma.tensor_descriptor,
    d_query: tma.tensor_descriptor,
    V: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    buffers = Buffers(
        allocate_tiles(keys, 1),
        allocate_tiles(values, 2),
        allocate_tiles(queries, STAGES),
        allocate_tiles(d_out, STAGES),
        allocate_tiles(records, STAGES),
        gl.allocate_shared_memory(queries.dtype, [2, KEYS, queries.block_shape[2]], gl.NVMMASharedLayout(128, 16)),
        allocate_tiles(d_query, 2),
        make_ring(1, 2),
        make_ring(STAGES, 2),
        barriers(2, 2),
        make_mailbox(2),
    )
    work = Work(P, order, spans, queue)
    gl.warp_specialize(
        [
            (_compute, (work, buffers, d_query, (d_key, d_value), V, 0)),
            (_compute, (work, buffers, d_query, (d_key, d_value), V, 1)),
            (_load, (work, buffers, Descriptors(queries, keys, values, d_out, records))),
        ],
        [4, 1],
        [240, 24],
    )
