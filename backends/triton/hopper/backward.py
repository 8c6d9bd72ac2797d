"""The Hopper backward, in one pass: five products for each pair of tiles, where two passes need seven.

A program holds 128 keys, 64 in each warpgroup, and streams the queries past them. Both warpgroups leave their
score gradients in shared memory, and each turns all of them into half of the queries' gradient, one step
late, so that neither waits for the other. TMA adds the halves, unscaled, into a SplitSum, in no fixed order.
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

from attnx.backends.triton.hopper.backward_loads import (
    KEYS,
    QUERIES,
    Buffers,
    Place,
    first_place,
    load_tiles,
    next_place,
    tile_position,
)
from attnx.backends.triton.hopper.capture_gradients import add_capture_gradients
from attnx.backends.triton.hopper.edges import load_edge_bits, shown_by
from attnx.backends.triton.hopper.jobs import (
    Queue,
    make_mailbox,
    receive_job,
)
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    add_async,
    allocate_tiles,
    await_slot,
    barriers,
    indices,
    make_ring,
    matrix,
    operand_layout,
    product_layout,
    read_stats,
    release,
    scrub,
    scrub_layout,
    slot_of,
    store_product,
    sync_warpgroup,
)
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.backward import FAR_LEFT, FAR_RIGHT, SLOPE, add_row_sums
from attnx.backends.triton.kernels.dropout import drop, dropout_keys
from attnx.backends.triton.kernels.geometry import (
    Sequence,
    find_sequence,
    is_edge,
    tile_at,
)
from attnx.backends.triton.kernels.panels import row_pointers
from attnx.backends.triton.kernels.scores import (
    Tile,
    before_score_mod,
    load_head,
    product_gradients,
    row_index,
    scores_at,
    usable_keys,
)
from attnx.backends.triton.kernels.softmax import probabilities, score_gradients


class Targets(NamedTuple):
    d_key: Any
    d_value: Any
    slope_sums: Any  # the zeroed row sums of the portable backward, or None if that gradient is not wanted
    relative_sums: Any
    plane_stride: Any
    captures: Any  # the Sums for each of the Variant's learned_loads, or None


@gluon.jit
def _scrub_queries(buffers: Buffers, rows_left: gl.tensor, slot: gl.tensor) -> None:
    """Zero the buffered rows past a packed sequence's end, which are another sequence's, or garbage."""
    for which in gl.static_range(2):
        rows = matrix(buffers.query if which == 0 else buffers.d_out, slot)
        for i in gl.static_range(QUERIES // 16):
            scrub(rows.slice(i * 16, 16), i * 16 + indices(16, 0, scrub_layout(rows.shape[1])) < rows_left)
    scrub(matrix(buffers.records, slot), indices(QUERIES, 0, scrub_layout(4)) < rows_left)
    sync_warpgroup()


@gluon.jit
def _scrub_keys(
    P: Problem, V: gl.constexpr, buffers: Buffers, seq: Sequence, first: gl.tensor, GROUP: gl.constexpr
) -> None:
    keys, values = matrix(buffers.key, 0).slice(GROUP * GROUP_ROWS, GROUP_ROWS), matrix(buffers.value, GROUP)
    keys_usable = usable_keys(P, V, seq, first, indices(GROUP_ROWS, 0, scrub_layout(keys.shape[1])))
    values_usable = usable_keys(P, V, seq, first, indices(GROUP_ROWS, 0, scrub_layout(values.shape[1])))
    scrub(keys, keys_usable)
    scrub(values, values_usable)
    sync_warpgroup()


@gluon.jit
def _held(
    tiles: gl.shared_memory_descriptor, INDEX: gl.constexpr, step: gl.tensor
) -> gl.shared_memory_descriptor:
    """The buffer at INDEX, through an address that only seems to depend on `step`.

    With a constant address, the compiler would hoist its descriptors out of the loop and spill registers.
    """
    return matrix(tiles, INDEX + (step >> 31))


@gluon.jit
def _start_sums(sums: gl.tuple, factors: gl.tuple, buffers: Buffers, step: gl.tensor) -> gl.tuple:
    slot = slot_of(buffers.query_ring, step)
    d_values = warpgroup_mma(factors[1], matrix(buffers.d_out, slot), sums[1], is_async=True)
    return warpgroup_mma(factors[0], matrix(buffers.query, slot), sums[0], is_async=True), d_values


@gluon.jit
def _finish_sums(pending: gl.tuple, factors: gl.tuple, buffers: Buffers, step: gl.tensor) -> gl.tuple:
    finished = warpgroup_mma_wait(0, deps=[pending[0], pending[1], factors[0], factors[1]])
    release(buffers.query_ring, step)
    return finished[0], finished[1]


@gluon.jit
def _start_d_queries(buffers: Buffers, step: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """This warpgroup's half of the columns of a step's query gradient, from all the keys."""
    WIDTH: gl.constexpr = buffers.d_query.shape[4]
    mbarrier.wait(buffers.d_scores_ready.index(step & 1), step >> 1 & 1)
    keys = _held(buffers.key, 0, step).slice(GROUP * WIDTH, WIDTH, dim=1)
    zeros = gl.zeros([QUERIES, WIDTH], gl.float32, product_layout(WIDTH))
    return warpgroup_mma(
        buffers.d_scores.index(step & 1).permute((1, 0)), keys, zeros, use_acc=False, is_async=True
    )


@gluon.jit
def _add_d_queries(
    P: Problem,
    seq: Sequence,
    buffers: Buffers,
    target: tma.tensor_descriptor,
    d_queries: gl.tensor,
    position: gl.tuple,
    GROUP: gl.constexpr,
) -> None:
    """Add half of a step's query gradient to its sum. The caller has waited until TMA's buffer is free."""
    if P.cu_seqlens_q is not None:
        # The rows past a packed sequence's end are another's. Their weights are 0, which cancels no NaN.
        # Every step masks them, since a branch around this crashes the ptxas of Triton 3.6.
        rows = indices(QUERIES, 0, product_layout(buffers.d_query.shape[4]))
        d_queries = gl.where(rows < seq.q_start + seq.q_len - position[2], d_queries, 0.0)
    matrix(buffers.d_query, GROUP).store(d_queries)
    fence_async_shared()
    sync_warpgroup()
    add_async(target, position, buffers.d_query.index(GROUP))


@gluon.jit
def _flush_row_sums(
    P: Problem, targets: Targets, seq: Sequence, head: gl.tensor, row_sums: gl.tuple
) -> gl.tuple:
    """Add the row sums to their totals in global memory, and return zeros to start again from.

    The host sums over a sequence's rows, so it does not matter which row a sum is added to.
    """
    rows = gl.minimum(gl.arange(0, GROUP_ROWS, row_sums[0].type.layout), seq.q_len - 1)
    index = row_index(P, seq, head, rows)
    if targets.slope_sums is not None:
        gl.atomic_add(targets.slope_sums + SLOPE * targets.plane_stride + index, row_sums[0], sem="relaxed")
    if targets.relative_sums is not None:
        gl.atomic_add(
            targets.relative_sums + FAR_LEFT * targets.plane_stride + index, row_sums[1], sem="relaxed"
        )
        gl.atomic_add(
            targets.relative_sums + FAR_RIGHT * targets.plane_stride + index, row_sums[2], sem="relaxed"
        )
    zeros = gl.zeros_like(row_sums[0])
    return zeros, zeros, zeros


class Columns(NamedTuple):
    """A warpgroup's share of a job."""

    job: Any
    seq: Any
    first: Any


@gluon.jit
def _find_factors(
    products: gl.tuple,
    row_sums: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    targets: Targets,
    own: Columns,
    place: Place,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """The products' gradient and the weights after dropout, for one step, and the new row sums.

    The two are the left factors of the matrix products that give the keys' and the values' gradients.
    """
    SCORES: gl.constexpr = product_layout(QUERIES)
    TERM: gl.constexpr = V.aligned_term
    SLOPES: gl.constexpr = targets.slope_sums is not None
    RELATIVE: gl.constexpr = targets.relative_sums is not None
    seq, slot, at_edge = own.seq, slot_of(buffers.query_ring, step), is_edge(P, own.job.tiles, place.tile)
    head = load_head(P, V, seq, own.job.head * P.group + place.member)
    tile = Tile(
        tile_at(P, place.tile) * QUERIES,
        indices(QUERIES, 1, SCORES),
        own.first,
        indices(GROUP_ROWS, 0, SCORES),
    )
    column_seeds = dropout_keys(P, seq, head.number, own.first, tile.columns, True, True)
    term = (
        None if buffers.term is None else matrix(buffers.term, slot * 2 + GROUP).permute((1, 0)).load(SCORES)
    )
    bits = load_edge_bits(P, own.job.tiles, place.tile, own.first)
    product = warpgroup_mma_wait(1, deps=[products[0]])
    scores, trail = scores_at(product, P, V, seq, head, tile, at_edge, shown_by(bits, product), term, TERM)
    weights = probabilities(P, V, scores, read_stats(matrix(buffers.records, slot), True))
    d_dropped = warpgroup_mma_wait(0, deps=[products[1]])
    stats = read_stats(matrix(buffers.records, slot), True)  # again, since holding them would spill
    d_scores = score_gradients(P, weights, d_dropped, stats, column_seeds)
    if V.learned_loads is not None:
        add_capture_gradients(targets.captures, d_scores, trail, P, V, seq, head, tile)
    d_scores = before_score_mod(V, d_scores, trail)
    d_products = product_gradients(P, d_scores, trail).to(buffers.query.dtype)
    dropped = drop(P, V, weights, stats.dropout_seed, column_seeds).to(buffers.query.dtype)
    if SLOPES or RELATIVE:
        if at_edge:
            row_sums = add_row_sums(row_sums, d_scores, P, seq, tile, True, SLOPES, RELATIVE)
        else:
            row_sums = add_row_sums(row_sums, d_scores, P, seq, tile, False, SLOPES, RELATIVE)
        if P.group > 1:
            row_sums = _flush_row_sums(P, targets, seq, head.number, row_sums)
    for_keys = gl.convert_layout(d_products, operand_layout(buffers.query.shape[4]))
    return (for_keys, gl.convert_layout(dropped, operand_layout(buffers.d_out.shape[4]))), row_sums


@gluon.jit
def _step(
    state: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    targets: Targets,
    d_query: tma.tensor_descriptor,
    own: Columns,
    places: gl.tuple,
    step: gl.tensor,
    GROUP: gl.constexpr,
    IS_FIRST: gl.constexpr,
) -> gl.tuple:
    sums, row_sums = state
    slot, rows_left = await_slot(buffers.query_ring, step), own.seq.q_len - places[1].tile * QUERIES
    if P.cu_seqlens_q is not None:  # noqa: SIM102  (one test is made at compile time, the other at run time)
        if rows_left < QUERIES:
            _scrub_queries(buffers, rows_left, slot)
    keys = _held(buffers.key, 0, step).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    zeros = gl.zeros([GROUP_ROWS, QUERIES], gl.float32, product_layout(QUERIES))
    queries, d_out = matrix(buffers.query, slot).permute((1, 0)), matrix(buffers.d_out, slot).permute((1, 0))
    products = (
        warpgroup_mma(keys, queries, zeros, use_acc=False, is_async=True),
        warpgroup_mma(_held(buffers.value, GROUP, step), d_out, zeros, use_acc=False, is_async=True),
    )
    factors, row_sums = _find_factors(products, row_sums, P, V, buffers, targets, own, places[1], step, GROUP)
    if not IS_FIRST:
        d_queries = _start_d_queries(buffers, step - 1, GROUP)
    pending = _start_sums(sums, factors, buffers, step)

    buffers.d_scores.index(step & 1).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(
        gl.convert_layout(factors[0], product_layout(QUERIES))
    )
    fence_async_shared()
    if not IS_FIRST:
        d_queries = warpgroup_mma_wait(2, deps=[d_queries])
        tma.store_wait(0)
    # Only now, as this also tells the other warpgroup that the other slot has been read.
    sync_warpgroup()
    mbarrier.arrive(buffers.d_scores_ready.index(step & 1))
    if not IS_FIRST:
        position = tile_position(P, own.seq, own.job.head, places[0])
        _add_d_queries(P, own.seq, buffers, d_query, d_queries, position, GROUP)
    return _finish_sums(pending, factors, buffers, step), row_sums


@gluon.jit
def _visit_queries(
    sums: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    targets: Targets,
    d_query: tma.tensor_descriptor,
    own: Columns,
    counts: gl.tuple,
    GROUP: gl.constexpr,
) -> gl.tuple:
    held, first_step, end = counts
    await_slot(buffers.key_ring, held)
    if V.may_hold_garbage:  # noqa: SIM102
        if (own.first < own.job.usable_start) | (own.first + GROUP_ROWS > own.job.usable_end):
            _scrub_keys(P, V, buffers, own.seq, own.first, GROUP)
    zeros = gl.zeros([GROUP_ROWS], gl.float32, gl.SliceLayout(1, product_layout(QUERIES)))
    place, state = first_place(P, own.seq, own.job.tiles), (sums, (zeros, zeros, zeros))
    state = _step(state, P, V, buffers, targets, d_query, own, (place, place), first_step, GROUP, True)
    for step in range(first_step + 1, end):
        places = place, next_place(P, own.job.tiles, place)
        state = _step(state, P, V, buffers, targets, d_query, own, places, step, GROUP, False)
        place = places[1]

    sums, row_sums = state
    d_queries = warpgroup_mma_wait(0, deps=[_start_d_queries(buffers, end - 1, GROUP)])
    tma.store_wait(0)
    sync_warpgroup()
    release(buffers.key_ring, held)
    position = tile_position(P, own.seq, own.job.head, place)
    _add_d_queries(P, own.seq, buffers, d_query, d_queries, position, GROUP)
    _flush_row_sums(P, targets, own.seq, position[1].to(gl.int64), row_sums)
    return sums[0] * P.scale, sums[1] if P.dropout_keys is None else sums[1] * P.keep_scale


@gluon.jit
def _compute(
    P: Problem,
    buffers: Buffers,
    targets: Targets,
    d_query: tma.tensor_descriptor,
    V: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    HEAD: gl.constexpr = buffers.key.shape[4]
    VALUE: gl.constexpr = buffers.value.shape[4]
    job, done, held, step = receive_job(buffers.mailbox, gl.to_tensor(0)), 0, 0, 0
    while job.sequence >= 0:
        seq, first = find_sequence(P, job.sequence, True), job.first + GROUP * GROUP_ROWS
        end = step + (job.tiles.end - job.tiles.first) * P.group
        sums = (
            gl.zeros([GROUP_ROWS, HEAD], gl.float32, product_layout(HEAD)),
            gl.zeros([GROUP_ROWS, VALUE], gl.float32, product_layout(VALUE)),
        )
        if step < end:
            own = Columns(job, seq, first)
            sums = _visit_queries(sums, P, V, buffers, targets, d_query, own, (held, step, end), GROUP)
            held += 1
        for i in gl.static_range(2):
            start = row_pointers(targets[i], seq.entry, job.head, seq.k_start + first, 0)
            store_product(
                start,
                targets[i].row_stride,
                seq.k_len - first,
                sums[i],
                V.head_size if i == 0 else V.value_size,
            )
        done, step = done + 1, end
        job = receive_job(buffers.mailbox, done)
    tma.store_wait(0)


@gluon.jit
def hopper_gradients(
    P: Problem,
    queue: Queue,
    targets: Targets,
    queries: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    records: tma.tensor_descriptor,
    term: tma.tensor_descriptor,
    d_query_left: tma.tensor_descriptor,
    d_query_right: tma.tensor_descriptor,
    V: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    buffers = Buffers(
        allocate_tiles(keys, 1),
        allocate_tiles(values, 2),
        allocate_tiles(queries, STAGES),
        allocate_tiles(d_out, STAGES),
        allocate_tiles(records, STAGES),
        None if term is None else allocate_tiles(term, STAGES * 2),
        gl.allocate_shared_memory(queries.dtype, [2, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16)),
        allocate_tiles(d_query_left, 2),
        make_ring(1, 2),
        make_ring(STAGES, 2),
        barriers(2, 2),
        make_mailbox(2),
    )
    gl.warp_specialize(
        [
            (_compute, (P, buffers, targets, d_query_left, V, 0)),
            (_compute, (P, buffers, targets, d_query_right, V, 1)),
            (load_tiles, (P, queue, buffers, (queries, keys, values, d_out, records, term), V)),
        ],
        [4, 1],
        [240, 24],
    )
