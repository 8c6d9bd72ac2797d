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
    acquire,
    add_async,
    allocate_tiles,
    await_slot,
    barriers,
    indices,
    load_async,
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
from attnx.backends.triton.kernels.arguments import Problem, Term
from attnx.backends.triton.kernels.backward import FAR_LEFT, FAR_RIGHT, SLOPE, add_row_sums
from attnx.backends.triton.kernels.geometry import (
    Range,
    Sequence,
    find_sequence,
    is_edge,
    locate,
    query_range,
    term_entry,
    usable_span,
)
from attnx.backends.triton.kernels.panels import row_pointers
from attnx.backends.triton.kernels.scores import (
    Tile,
    drop,
    dropout_keys,
    load_head,
    probabilities,
    product_gradients,
    row_index,
    score_gradients,
    scores_at,
    usable_keys,
)

QUERIES = gl.constexpr(64)
KEYS = gl.constexpr(128)


class Buffers(NamedTuple):
    key: Any  # [1]
    value: Any  # [2], one for each warpgroup
    query: Any  # [stages], like the next two
    d_out: Any
    records: Any
    term: Any  # [stages * 2] of a dense bias or float mask, or None
    d_scores: Any  # [2, keys, queries]: this step's and the last one's
    d_query: Any  # [2], one for each warpgroup
    key_ring: Any
    query_ring: Any
    d_scores_ready: Any
    mailbox: Any


class Targets(NamedTuple):
    d_key: Any
    d_value: Any
    slope_sums: Any  # the zeroed row sums of the portable backward, or None if that gradient is not wanted
    relative_sums: Any
    plane_stride: Any


class Place(NamedTuple):
    """The queries of one step."""

    tile: Any
    member: Any  # of the key head's group


@gluon.jit
def _first_place(P: Problem, seq: Sequence, tiles: Range) -> Place:
    """The query tile and the head at which a job starts.

    Query tiles are visited downwards, and a group's heads at each. The start is chosen so that programs with
    neighbouring keys read the same queries at about the same time, and so from the L2 cache.
    """
    last = tiles.end - 1
    in_step = last - tiles.end % gl.maximum(tiles.end - tiles.first, 1)
    return Place(gl.where(tiles.end * QUERIES < seq.q_len, in_step, last), last * 0)


@gluon.jit
def _next_place(P: Problem, tiles: Range, place: Place) -> Place:
    is_last = place.member + 1 == P.group
    below = gl.where(place.tile == tiles.first, tiles.end, place.tile) - 1
    return Place(gl.where(is_last, below, place.tile), gl.where(is_last, 0, place.member + 1))


@gluon.jit
def _position(P: Problem, seq: Sequence, kv_head: gl.tensor, place: Place) -> gl.tuple:
    return seq.entry.to(gl.int32), kv_head * P.group + place.member, seq.q_start + place.tile * QUERIES, 0


@gluon.jit
def _load_term_async(
    term: Term,
    descriptor: tma.tensor_descriptor,
    seq: Sequence,
    corner: gl.tuple,
    ready: gl.shared_memory_descriptor,
    tiles: gl.shared_memory_descriptor,
    slot: gl.tensor,
) -> None:
    """Start to load a term's tile at `corner`, which is a head, a row and a column.

    Where the term broadcasts, the descriptor has size 1.
    """
    entry = gl.where(term.batch_stride != 0, term_entry(term, seq).to(gl.int32), 0)
    head = gl.where(term.head_stride != 0, corner[0], 0)
    for group in gl.static_range(2):
        position = [entry, head, corner[1], corner[2] + group * GROUP_ROWS]
        load_async(descriptor, position, ready, tiles.index(slot * 2 + group))


@gluon.jit
def _load(P: Problem, queue: Queue, buffers: Buffers, descriptors: gl.tuple, V: gl.constexpr) -> None:
    queries, keys, values, d_out, records, term = descriptors
    TERM_BYTES: gl.constexpr = 0 if term is None else 2 * term.block_type.nbytes
    KEY_BYTES: gl.constexpr = keys.block_type.nbytes + 2 * values.block_type.nbytes
    QUERY_BYTES: gl.constexpr = (
        queries.block_type.nbytes + d_out.block_type.nbytes + records.block_type.nbytes + TERM_BYTES
    )
    work, done, held, step = gl.program_id(0), 0, 0, 0
    while work < queue.size:
        number, kv_head, own_tile = locate(P, queue.order, work, KEYS, True)
        seq = find_sequence(P, number, True)
        tiles = query_range(P, queue.spans, seq, kv_head, own_tile, KEYS, QUERIES)
        post_job(
            buffers.mailbox,
            done,
            Job(number, kv_head, own_tile * KEYS, *usable_span(P, V, queue.spans, seq), tiles),
        )
        place = _first_place(P, seq, tiles)
        for i in range((tiles.end - tiles.first) * P.group):
            position = _position(P, seq, kv_head, place)
            ready, slot = acquire(buffers.query_ring, step, QUERY_BYTES), slot_of(buffers.query_ring, step)
            load_async(queries, position, ready, buffers.query.index(slot))
            load_async(d_out, position, ready, buffers.d_out.index(slot))
            load_async(records, position, ready, buffers.records.index(slot))
            if term is not None:
                corner = position[1], position[2], own_tile * KEYS
                described = P.bias if V.aligned_term == "bias" else P.mask
                _load_term_async(described, term, seq, corner, ready, buffers.term, slot)
            if i == 0:  # after the first queries, which have a free buffer sooner
                column, keys_ready = seq.k_start + own_tile * KEYS, acquire(buffers.key_ring, held, KEY_BYTES)
                load_async(keys, [position[0], kv_head, column, 0], keys_ready, buffers.key.index(0))
                for group in gl.static_range(2):
                    half = [position[0], kv_head, column + group * GROUP_ROWS, 0]
                    load_async(values, half, keys_ready, buffers.value.index(group))
                held += 1
            place, step = _next_place(P, tiles, place), step + 1
        work, done = draw_tile(queue), done + 1
    post_end(buffers.mailbox, done)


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
        rows_left = seq.q_start + seq.q_len - position[2]
        if rows_left < QUERIES:
            d_queries = gl.where(indices(QUERIES, 0, d_queries.type.layout) < rows_left, d_queries, 0.0)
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
    tile = Tile(place.tile * QUERIES, indices(QUERIES, 1, SCORES), own.first, indices(GROUP_ROWS, 0, SCORES))
    column_seeds = dropout_keys(P, seq, head.number, own.first, tile.columns, True, True)
    term = (
        None if buffers.term is None else matrix(buffers.term, slot * 2 + GROUP).permute((1, 0)).load(SCORES)
    )
    product = warpgroup_mma_wait(1, deps=[products[0]])
    scores, capped = scores_at(product, P, V, seq, head, tile, at_edge, term, TERM)
    weights = probabilities(P, V, scores, read_stats(matrix(buffers.records, slot), True))
    d_dropped = warpgroup_mma_wait(0, deps=[products[1]])
    stats = read_stats(matrix(buffers.records, slot), True)  # again, since holding them would spill
    d_scores = score_gradients(P, weights, d_dropped, stats, column_seeds)
    d_products = product_gradients(P, d_scores, capped).to(buffers.query.dtype)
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
        position = _position(P, own.seq, own.job.head, places[0])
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
    place, state = _first_place(P, own.seq, own.job.tiles), (sums, (zeros, zeros, zeros))
    state = _step(state, P, V, buffers, targets, d_query, own, (place, place), first_step, GROUP, True)
    for step in range(first_step + 1, end):
        places = place, _next_place(P, own.job.tiles, place)
        state = _step(state, P, V, buffers, targets, d_query, own, places, step, GROUP, False)
        place = places[1]

    sums, row_sums = state
    d_queries = warpgroup_mma_wait(0, deps=[_start_d_queries(buffers, end - 1, GROUP)])
    tma.store_wait(0)
    sync_warpgroup()
    release(buffers.key_ring, held)
    position = _position(P, own.seq, own.job.head, place)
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
            (_load, (P, queue, buffers, (queries, keys, values, d_out, records, term), V)),
        ],
        [4, 1],
        [240, 24],
    )
