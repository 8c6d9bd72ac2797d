"""The Hopper backward, in one pass: five products for each pair of tiles, where two passes need seven.

A program holds 128 keys, 64 in each of two warpgroups, and streams the queries past them. Both leave their
score gradients in shared memory, from which the queries' gradient is found: by a third warpgroup, or by the
same two, one step late, so that neither waits for the other.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnx.backends.triton.hopper.backward_loads import (
    KEYS,
    QUERIES,
    Buffers,
    Tail,
    first_place,
    load_tiles,
    next_place,
    tile_position,
)
from attnx.backends.triton.hopper.backward_step import (
    Columns,
    Targets,
    flush_row_sums,
    hand_on,
    hold,
    take_step,
)
from attnx.backends.triton.hopper.jobs import Queue, make_mailbox, receive_job
from attnx.backends.triton.hopper.panels import allocate_panels, rows_of_group, whole_panels, zero_sums
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    BufferRing,
    allocate_like,
    allocate_tiles,
    await_slot,
    barriers,
    make_ring,
    product_layout,
    publish,
    release,
    store_product,
)
from attnx.backends.triton.hopper.query_gradient import (
    PIECE,
    add_last_piece,
    await_staging,
    count_pieces,
    find_query_gradients,
    stage_pieces,
    start_piece,
)
from attnx.backends.triton.hopper.scrubbing import scrub_keys
from attnx.backends.triton.kernels.arguments import Operand, Problem
from attnx.backends.triton.kernels.geometry import find_sequence
from attnx.backends.triton.kernels.panels import row_pointers


@gluon.jit
def _visit_queries(
    sums: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    K: gl.constexpr,
    buffers: Buffers,
    targets: Targets,
    halves: gl.tuple,
    own: Columns,
    jobs: gl.tensor,
    end: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    slot, start = await_slot(buffers.key_ring, jobs), own.first_step
    by_key = whole_panels(buffers.key, slot, V.head_size) + whole_panels(buffers.value, slot, V.value_size)
    scrub_keys(P, V, own.job, own.seq, rows_of_group(by_key, GROUP), own.first)
    held = hold(V, K, buffers, slot, GROUP)
    zeros = gl.zeros([GROUP_ROWS], gl.float32, gl.SliceLayout(1, product_layout(QUERIES)))
    place, state = first_place(P, own.seq, own.job.tiles), (sums[0], sums[1], (zeros, zeros, zeros))
    places = place, place, place
    if K.groups == 2:  # the first step has no earlier one whose query gradient it could find
        state = take_step(state, held, P, V, K, buffers, targets, halves, own, places, start, GROUP, True)
        places, start = (place, place, next_place(P, own.job.tiles, place)), start + 1
    for step in range(start, end):
        state = take_step(state, held, P, V, K, buffers, targets, halves, own, places, step, GROUP, False)
        places = places[1], places[2], next_place(P, own.job.tiles, places[2])

    if K.groups == 2:
        hand_on(P, V, K, buffers, halves, own, places[0], end - 1, GROUP)
    if count_pieces(V.head_size, K.groups, GROUP):
        piece = start_piece(V, buffers, slot, end - 1, GROUP)
        position = tile_position(P, own.seq, own.job.head, places[1])
        await_staging()
        stage_pieces(piece, P, V, buffers, halves, own.seq, slot, position, end - 1, GROUP, 0)
        publish()
        add_last_piece(V, buffers, halves, position, GROUP)
    elif K.groups == 2:
        await_slot(buffers.score_ring, end - 1)
    release(buffers.key_ring, jobs)
    head = own.job.head * P.group + places[1].member
    flush_row_sums(P, targets, own.seq, head.to(gl.int64), state[2])
    return state[0], state[1]


@gluon.jit
def _store_sums(
    P: Problem,
    parts: gl.tensor,
    target: Operand,
    own: Columns,
    sums: gl.tuple,
    factor: gl.tensor,
    SIZE: gl.constexpr,
) -> None:
    entry, head = own.seq.entry, own.job.head
    if parts is not None:
        entry, head = entry + head % parts * (P.batch if P.cu_seqlens_q is None else 1), head // parts
    start = row_pointers(target, entry, head, own.seq.k_start + own.first, 0)
    for i in gl.static_range(len(sums)):
        column = i * sums[0].shape[1]
        store_product(
            start + column, target.row_stride, own.seq.k_len - own.first, sums[i] * factor, SIZE - column
        )


@gluon.jit
def _compute(
    P: Problem,
    buffers: Buffers,
    parts: gl.tensor,
    targets: Targets,
    halves: gl.tuple,
    V: gl.constexpr,
    K: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    job, done, held, step = receive_job(buffers.mailbox, gl.to_tensor(0)), 0, 0, 0
    has_peaks = gl.load(targets.has_peaks) != 0
    while job.sequence >= 0:
        own = Columns(
            job, find_sequence(P, job.sequence, True), job.first + GROUP * GROUP_ROWS, step, has_peaks
        )
        end = step + (job.tiles.end - job.tiles.first) * P.group
        sums = zero_sums(V.head_size, buffers.key.shape[4]), zero_sums(V.value_size, buffers.value.shape[4])
        if step < end:
            sums = _visit_queries(sums, P, V, K, buffers, targets, halves, own, held, end, GROUP)
            held += 1
        _store_sums(P, parts, targets.d_key, own, sums[0], P.scale, V.head_size)
        _store_sums(
            P,
            parts,
            targets.d_value,
            own,
            sums[1],
            1.0 if P.dropout_keys is None else P.keep_scale,
            V.value_size,
        )
        done, step = done + 1, end
        job = receive_job(buffers.mailbox, done)
    tma.store_wait(0)


@gluon.jit
def hopper_gradients(
    P: Problem,
    queue: Queue,
    tail: Tail,
    parts: gl.tensor,
    targets: Targets,
    queries: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    records: tma.tensor_descriptor,
    term: tma.tensor_descriptor,
    addends: tma.tensor_descriptor,
    d_query_left: tma.tensor_descriptor,
    d_query_right: tma.tensor_descriptor,
    V: gl.constexpr,
    K: gl.constexpr,
) -> None:
    """Given `parts`, so many of the Problem's key heads stand for one. The results are [parts * B, ...]."""
    buffers = Buffers(
        allocate_panels(keys, K.key_stages, V.head_size),
        allocate_panels(values, K.key_stages, V.value_size),
        allocate_panels(queries, K.stages, V.head_size),
        allocate_panels(d_out, K.stages, V.value_size),
        allocate_tiles(records, K.stages),
        None if addends is None else allocate_tiles(addends, K.stages),
        None if term is None else allocate_tiles(term, K.stages * 2),
        gl.allocate_shared_memory(queries.dtype, [2, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16)),
        allocate_like(d_query_left, 2, QUERIES, min(keys.block_shape[3], PIECE)),
        make_ring(K.key_stages, K.groups),
        make_ring(K.stages, 2),
        BufferRing(barriers(2, 2), barriers(2, 1)),
        make_mailbox(K.groups),
    )
    descriptors = queries, keys, values, d_out, records, term, addends
    halves = d_query_left, d_query_right
    # The loading warp gives up its registers to the warpgroups.
    if K.groups == 3:
        gl.warp_specialize(
            [
                (_compute, (P, buffers, parts, targets, halves, V, K, 0)),
                (_compute, (P, buffers, parts, targets, halves, V, K, 1)),
                (find_query_gradients, (P, buffers, halves, V)),
                (load_tiles, (P, queue, tail, parts, buffers, descriptors, V)),
            ],
            [4, 4, 1],
            [208, 72, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (P, buffers, parts, targets, halves, V, K, 0)),
                (_compute, (P, buffers, parts, targets, halves, V, K, 1)),
                (load_tiles, (P, queue, tail, parts, buffers, descriptors, V)),
            ],
            [4, 1],
            [240, 24],
        )
