"""What a warpgroup of the Hopper backward does with its 64 keys and one tile of queries."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from attnx.backends.triton.hopper.backward_loads import QUERIES, Buffers, Place, tile_position
from attnx.backends.triton.hopper.capture_gradients import add_capture_gradients
from attnx.backends.triton.hopper.edges import load_edge_bits, shown_by
from attnx.backends.triton.hopper.panels import (
    finish_sums,
    in_registers,
    panels_of,
    rows_of_group,
    start_row_products,
    start_sums,
    whole_panels,
)
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    acquire,
    await_slot,
    indices,
    matrix,
    operand_layout,
    product_layout,
    publish,
    read_stats,
    release,
    slot_of,
)
from attnx.backends.triton.hopper.ptx import pinned, widened
from attnx.backends.triton.hopper.query_gradient import (
    add_last_piece,
    await_staging,
    count_pieces,
    stage_pieces,
    start_piece,
)
from attnx.backends.triton.hopper.scrubbing import scrub_last_rows
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.backward import FAR_LEFT, FAR_RIGHT, SLOPE, add_row_sums
from attnx.backends.triton.kernels.dropout import drop, load_seeds
from attnx.backends.triton.kernels.geometry import Sequence, is_edge, tile_at
from attnx.backends.triton.kernels.scalar_functions import LOG2_E
from attnx.backends.triton.kernels.scores import (
    Head,
    Tile,
    before_score_mod,
    load_head,
    product_gradients,
    row_index,
    score_unit,
    scores_at,
)
from attnx.backends.triton.kernels.softmax import score_gradients, weights_from
from attnx.backends.triton.kernels.split_sum import ADDENDS


class Targets(NamedTuple):
    d_key: Any
    d_value: Any
    slope_sums: Any  # the zeroed row sums of the portable backward, or None if that gradient is not wanted
    relative_sums: Any
    plane_stride: Any
    captures: Any  # the Sums for each of the Variant's learned_loads, or None
    has_peaks: Any  # points at 0 if every record's peak is 0


class Columns(NamedTuple):
    """A warpgroup's share of a job."""

    job: Any
    seq: Any
    first: Any  # key
    first_step: Any
    has_peaks: Any


class Held(NamedTuple):
    """What a warpgroup keeps throughout a job. A field that the BackwardShape leaves out is empty."""

    slot: Any  # of the keys and values in their buffers
    key_panels: Any  # in registers, like the next
    value_panels: Any
    ones: Any  # two left operands, which pick the halves of the addends


@gluon.jit
def _own_rows(
    tiles: gl.shared_memory_descriptor, slot: gl.tensor, SIZE: gl.constexpr, GROUP: gl.constexpr
) -> gl.tuple:
    return rows_of_group(panels_of(tiles, slot, SIZE), GROUP)


@gluon.jit
def _ones_in_half(HALF: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = operand_layout(QUERIES)
    columns = gl.broadcast(indices(ADDENDS, 1, LAYOUT), indices(GROUP_ROWS, 0, LAYOUT))[0]
    return pinned(gl.where(columns // (ADDENDS // 2) == HALF, 1.0, 0.0).to(gl.bfloat16))


@gluon.jit
def hold(V: gl.constexpr, K: gl.constexpr, buffers: Buffers, slot: gl.tensor, GROUP: gl.constexpr) -> Held:
    return Held(
        slot,
        in_registers(_own_rows(buffers.key, slot, V.head_size, GROUP), QUERIES) if K.holds_keys else (),
        in_registers(_own_rows(buffers.value, slot, V.value_size, GROUP), QUERIES) if K.holds_values else (),
        (_ones_in_half(0), _ones_in_half(1)) if K.folds_stats else (),
    )


@gluon.jit
def flush_row_sums(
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


@gluon.jit
def _unhoisted(slot: gl.tensor, step: gl.tensor) -> gl.tensor:
    """The slot, as a number that only seems to depend on `step`.

    The compiler would otherwise read from it, or work out its descriptors, far ahead, and spill registers.
    """
    return slot + (step >> 31)


@gluon.jit
def hand_on(
    P: Problem,
    V: gl.constexpr,
    K: gl.constexpr,
    buffers: Buffers,
    halves: gl.tuple,
    own: Columns,
    earlier: Place,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """Hand on what `step` left in shared memory: its score gradients, and a piece of the step before it."""
    publish()
    mbarrier.arrive(buffers.score_ring.ready.index(step & 1), pred=step >= own.first_step)
    if count_pieces(V.head_size, K.groups, GROUP):  # noqa: SIM102  (one test is made at compile time)
        if step > own.first_step:
            add_last_piece(V, buffers, halves, tile_position(P, own.seq, own.job.head, earlier), GROUP)


@gluon.jit
def _await_queries(
    P: Problem, V: gl.constexpr, buffers: Buffers, seq: Sequence, place: Place, step: gl.tensor
) -> gl.tensor:
    """Wait for a step's slot. Its rows past a packed sequence's end are another sequence's, or garbage."""
    slot, rows_left = await_slot(buffers.query_ring, step), seq.q_len - place.tile * QUERIES
    if P.cu_seqlens_q is not None:  # noqa: SIM102
        if rows_left < QUERIES:
            panels = whole_panels(buffers.query, slot, V.head_size)
            panels += whole_panels(buffers.d_out, slot, V.value_size)
            panels += (matrix(buffers.records, slot),)
            if buffers.addends is not None:
                panels += (matrix(buffers.addends, slot),)
            scrub_last_rows(panels, rows_left)
    return slot


@gluon.jit
def _start_product(
    by_key: gl.tuple, by_query: gl.tuple, buffers: Buffers, slot: gl.tensor, held: Held, HALF: gl.constexpr
) -> gl.tensor:
    product = start_row_products(by_key, by_query)
    if buffers.addends is not None:
        addends = matrix(buffers.addends, slot).permute((1, 0))
        product = warpgroup_mma(held.ones[HALF], addends, product, is_async=True)
    return product


@gluon.jit
def _find_weights(
    pending: gl.tensor,
    P: Problem,
    V: gl.constexpr,
    K: gl.constexpr,
    buffers: Buffers,
    own: Columns,
    head: Head,
    tile: Tile,
    place: Place,
    step: gl.tensor,
    GROUP: gl.constexpr,
    UNDER_WAY: gl.constexpr,
) -> gl.tuple:
    """The weights before dropout, and the scores' Trail."""
    SCORES: gl.constexpr = product_layout(QUERIES)
    TERM: gl.constexpr = V.aligned_term
    slot, at_edge = slot_of(buffers.query_ring, step), is_edge(P, own.job.tiles, place.tile)
    term = (
        None if buffers.term is None else matrix(buffers.term, slot * 2 + GROUP).permute((1, 0)).load(SCORES)
    )
    bits = load_edge_bits(P, own.job.tiles, place.tile, own.first)
    product = warpgroup_mma_wait(UNDER_WAY, deps=[pending])
    scores, trail = scores_at(
        product, P, V, own.seq, head, tile, at_edge, shown_by(bits, product), own.job.usable, term, TERM
    )
    if own.has_peaks:
        large = read_stats(matrix(buffers.records, _unhoisted(slot, step)), True)
        scores -= large.peak
        if K.folds_stats:  # a row with a peak has no origin among its addends
            scores -= gl.where(large.peak != 0, large.log_total, 0.0) * (1 / (score_unit(P, V) * LOG2_E))
    log_total = 0.0 if K.folds_stats else read_stats(matrix(buffers.records, slot), True).log_total
    return weights_from(P, V, scores, log_total), trail


@gluon.jit
def _add_to_row_sums(
    row_sums: gl.tuple,
    d_scores: gl.tensor,
    P: Problem,
    targets: Targets,
    own: Columns,
    head: Head,
    tile: Tile,
    place: Place,
) -> gl.tuple:
    SLOPES: gl.constexpr = targets.slope_sums is not None
    RELATIVE: gl.constexpr = targets.relative_sums is not None
    if SLOPES or RELATIVE:
        if is_edge(P, own.job.tiles, place.tile):
            row_sums = add_row_sums(row_sums, d_scores, P, own.seq, tile, True, SLOPES, RELATIVE)
        else:
            row_sums = add_row_sums(row_sums, d_scores, P, own.seq, tile, False, SLOPES, RELATIVE)
        if P.group > 1:
            row_sums = flush_row_sums(P, targets, own.seq, head.number, row_sums)
    return row_sums


@gluon.jit
def take_step(
    state: gl.tuple,
    held: Held,
    P: Problem,
    V: gl.constexpr,
    K: gl.constexpr,
    buffers: Buffers,
    targets: Targets,
    halves: gl.tuple,
    own: Columns,
    places: gl.tuple,
    step: gl.tensor,
    GROUP: gl.constexpr,
    IS_FIRST: gl.constexpr,
) -> gl.tuple:
    """Add a tile of queries to the keys' sums, the values' and the row sums, which make up `state`.

    `places` are those of the last two steps and of this one.
    """
    SCORES: gl.constexpr = product_layout(QUERIES)
    HAS_PIECES: gl.constexpr = count_pieces(V.head_size, K.groups, GROUP) > 0 and not IS_FIRST
    d_keys, d_values, row_sums = state
    seq, place, key_slot = own.seq, places[2], _unhoisted(held.slot, step)
    slot = _await_queries(P, V, buffers, seq, place, step)
    queries, d_out = panels_of(buffers.query, slot, V.head_size), panels_of(buffers.d_out, slot, V.value_size)
    keys = held.key_panels if K.holds_keys else _own_rows(buffers.key, key_slot, V.head_size, GROUP)
    values = held.value_panels if K.holds_values else _own_rows(buffers.value, key_slot, V.value_size, GROUP)
    product = _start_product(keys, queries, buffers, slot, held, 0)
    if not K.rounds_early:
        d_dropped = _start_product(values, d_out, buffers, slot, held, 1)
    if K.groups == 2 and not IS_FIRST:  # the last step's results, while these products run
        hand_on(P, V, K, buffers, halves, own, places[0], step - 1, GROUP)

    head = load_head(P, V, seq, own.job.head * P.group + place.member)
    rows, columns = indices(QUERIES, 1, SCORES), indices(GROUP_ROWS, 0, SCORES)
    tile = Tile(tile_at(P, place.tile) * QUERIES, rows, own.first, columns)
    column_seeds = load_seeds(P, seq, head.number, own.first, columns, True, True)
    AFTER_SCORES: gl.constexpr = 0 if K.rounds_early else len(d_out) + K.folds_stats
    weights, trail = _find_weights(
        product, P, V, K, buffers, own, head, tile, place, step, GROUP, AFTER_SCORES
    )
    if K.rounds_early:
        dropped = weights.to(buffers.query.dtype)
        d_values = start_sums(d_values, dropped, d_out)
        d_values += (_start_product(values, d_out, buffers, slot, held, 1), dropped)
        found = warpgroup_mma_wait(0, deps=d_values)
        d_values, d_dropped, weights = found[:-2], found[len(found) - 2], widened(found[len(found) - 1])
    else:
        d_dropped = warpgroup_mma_wait(0, deps=[d_dropped])
    stats = read_stats(matrix(buffers.records, slot), True)  # again, since holding them would spill
    d_scores = (
        weights * d_dropped if K.folds_stats else score_gradients(P, weights, d_dropped, stats, column_seeds)
    )
    if V.learned_loads is not None:
        add_capture_gradients(targets.captures, d_scores, trail, P, V, seq, head, tile)
    d_scores = before_score_mod(V, d_scores, trail)
    d_products = product_gradients(P, d_scores, trail).to(buffers.query.dtype)
    if not K.rounds_early:
        dropped = drop(P, V, weights, stats.dropout_seed, column_seeds).to(buffers.query.dtype)
    row_sums = _add_to_row_sums(row_sums, d_scores, P, targets, own, head, tile, place)

    if HAS_PIECES:
        piece = start_piece(V, buffers, key_slot, step - 1, GROUP)
    if not K.rounds_early:
        d_values = start_sums(d_values, dropped, d_out)
    d_keys = start_sums(d_keys, d_products, queries)
    if K.groups == 3:
        acquire(buffers.score_ring, step, 0)
    elif HAS_PIECES:
        await_staging()
    elif not IS_FIRST:
        await_slot(buffers.score_ring, step - 1)
    buffers.d_scores.index(step & 1).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(d_products)
    if HAS_PIECES:
        AFTER_PIECE: gl.constexpr = len(queries) + (0 if K.rounds_early else len(d_out))
        position = tile_position(P, seq, own.job.head, places[1])
        stage_pieces(piece, P, V, buffers, halves, seq, key_slot, position, step - 1, GROUP, AFTER_PIECE)
    if K.groups == 3:
        hand_on(P, V, K, buffers, halves, own, places[1], step, GROUP)
    if not K.rounds_early:
        d_values = finish_sums(d_values, dropped, len(queries))
    d_keys = finish_sums(d_keys, d_products, 0)
    release(buffers.query_ring, step)
    return d_keys, d_values, row_sums
