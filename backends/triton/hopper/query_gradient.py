"""The queries' gradient in the Hopper backward, from the score gradients that both warpgroups have stored.

TMA adds each step's share, unscaled, into a SplitSum, in no fixed order.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from attnx.backends.triton.hopper.backward_loads import (
    QUERIES,
    Buffers,
    first_place,
    next_place,
    tile_position,
)
from attnx.backends.triton.hopper.jobs import receive_job
from attnx.backends.triton.hopper.panels import columns_of, panels_in, whole_panels
from attnx.backends.triton.hopper.pipeline import (
    add_async,
    await_slot,
    indices,
    product_layout,
    publish,
    release,
    sync_warpgroup,
)
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.geometry import Sequence, find_sequence
from attnx.backends.triton.kernels.split_sum import BLOCK, in_sum_order, left_columns

PIECE = gl.constexpr(64)  # the most columns that one product gives


@gluon.jit
def start_piece(
    V: gl.constexpr, buffers: Buffers, key_slot: gl.tensor, step: gl.tensor, NUMBER: gl.constexpr
) -> gl.tensor:
    """Begin the product for one piece of the columns of a step's query gradient."""
    PANEL: gl.constexpr = buffers.key.shape[4]
    WIDTH: gl.constexpr = max(columns_of(NUMBER, V.head_size, PIECE), BLOCK)
    panel = whole_panels(buffers.key, key_slot, V.head_size)[NUMBER * PIECE // PANEL]
    keys = panel.slice(NUMBER * PIECE % PANEL, WIDTH, dim=1)
    d_scores = buffers.d_scores.index(await_slot(buffers.score_ring, step)).permute((1, 0))
    zeros = gl.zeros([QUERIES, WIDTH], gl.float32, product_layout(WIDTH))
    return warpgroup_mma(d_scores, keys, zeros, use_acc=False, is_async=True)


@gluon.jit
def _stage_piece(
    P: Problem, seq: Sequence, staged: gl.shared_memory_descriptor, piece: gl.tensor, position: gl.tuple
) -> None:
    """Put a piece where TMA will read it. TMA must have finished with the last one."""
    if P.cu_seqlens_q is not None:
        # The rows past a packed sequence's end are another's. Their weights are 0, which cancels no NaN.
        # Every step masks them, since a branch around this crashes the ptxas of Triton 3.6.
        rows = indices(QUERIES, 0, product_layout(piece.shape[1]))
        piece = gl.where(rows < seq.q_start + seq.q_len - position[2], piece, 0.0)
    staged.reshape([QUERIES, staged.shape[3]]).slice(0, piece.shape[1], dim=1).store(in_sum_order(piece))


@gluon.jit
def _add_staged(
    V: gl.constexpr,
    halves: gl.tuple,
    staged: gl.shared_memory_descriptor,
    position: gl.tuple,
    NUMBER: gl.constexpr,
) -> None:
    LEFT: gl.constexpr = left_columns(V.head_size)
    for column in gl.static_range(NUMBER * PIECE, min(NUMBER * PIECE + PIECE, V.head_size), BLOCK):
        corner = [position[0], position[1], position[2], column % LEFT]
        add_async(halves[column // LEFT], corner, staged.slice(column % PIECE, BLOCK, dim=3))


@gluon.constexpr_function
def count_pieces(size: int, groups: int, group: int) -> int:
    """How many pieces fall to one of the two warpgroups that hold keys. They take them in turn."""
    return len(range(group, panels_in(size, PIECE.value), 2)) if groups == 2 else 0


@gluon.jit
def await_staging() -> None:
    """Wait until TMA has read all that this warpgroup has staged."""
    tma.store_wait(0)
    sync_warpgroup()


@gluon.jit
def stage_pieces(
    pending: gl.tensor,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    halves: gl.tuple,
    seq: Sequence,
    key_slot: gl.tensor,
    position: gl.tuple,
    step: gl.tensor,
    GROUP: gl.constexpr,
    UNDER_WAY: gl.constexpr,
) -> None:
    """Finish a warpgroup's one or two pieces, whose first is `pending`. The last is left staged."""
    staged = buffers.d_query.index(GROUP)
    _stage_piece(P, seq, staged, warpgroup_mma_wait(UNDER_WAY, deps=[pending]), position)
    if count_pieces(V.head_size, 2, GROUP) == 2:
        second = start_piece(V, buffers, key_slot, step, GROUP + 2)
        publish()
        _add_staged(V, halves, staged, position, GROUP)
        piece = warpgroup_mma_wait(0, deps=[second])
        await_staging()
        _stage_piece(P, seq, staged, piece, position)


@gluon.jit
def add_last_piece(
    V: gl.constexpr, buffers: Buffers, halves: gl.tuple, position: gl.tuple, GROUP: gl.constexpr
) -> None:
    LAST: gl.constexpr = GROUP + 2 * (count_pieces(V.head_size, 2, GROUP) - 1)
    _add_staged(V, halves, buffers.d_query.index(GROUP), position, LAST)


@gluon.jit
def find_query_gradients(P: Problem, buffers: Buffers, halves: gl.tuple, V: gl.constexpr) -> None:
    """The work of a third warpgroup, for which heads of one piece leave registers."""
    job, done, held, step = receive_job(buffers.mailbox, gl.to_tensor(0)), 0, 0, 0
    while job.sequence >= 0:
        seq, end = find_sequence(P, job.sequence, True), step + (job.tiles.end - job.tiles.first) * P.group
        if step < end:
            place, key_slot = first_place(P, seq, job.tiles), await_slot(buffers.key_ring, held)
            for count in range(step, end):
                position, staged = tile_position(P, seq, job.head, place), buffers.d_query.index(count & 1)
                pending = start_piece(V, buffers, key_slot, count, 0)
                tma.store_wait(panels_in(V.head_size, BLOCK))  # all but the last step's blocks
                piece = warpgroup_mma_wait(0, deps=[pending])
                sync_warpgroup()
                release(buffers.score_ring, count)
                _stage_piece(P, seq, staged, piece, position)
                publish()
                _add_staged(V, halves, staged, position, 0)
                place = next_place(P, job.tiles, place)
            release(buffers.key_ring, held)
            held += 1
        done, step = done + 1, end
        job = receive_job(buffers.mailbox, done)
    tma.store_wait(0)
