"""The Hopper forward for heads above 256, whose sums over 64 queries take the registers of two warpgroups.

The leading warpgroup finds the scores and the softmax, and hands the weights to the following one. Then each
adds up its own panels of the values. Values that are the keys' first columns are read from the keys' buffer.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from attnx.backends.triton.hopper.forward_loads import fetch_queries, find_blocks, load_panels
from attnx.backends.triton.hopper.jobs import Job
from attnx.backends.triton.hopper.panels import panels_in, zero_sums
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    PANEL,
    acquire,
    allocate_like,
    await_slot,
    lane_layout,
    make_ring,
    matrix,
    operand_layout,
    product_layout,
    release,
    sector_layout,
    store_in_rows,
    sync_warpgroup,
)
from attnx.backends.triton.hopper.rows import (
    Rows,
    column_seeds_of,
    find_scores,
    finish_rows,
    in_lanes,
    peaks_of,
    place_rows,
    rows_in,
    start_scores,
    store_output,
    weigh_in,
)
from attnx.backends.triton.hopper.scrubbing import scrub_keys
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.forward import Partials, Results, partial_sums
from attnx.backends.triton.kernels.geometry import (
    Schedule,
    Spans,
    find_sequence,
    key_head,
    key_range,
    locate,
    rows_of_token,
    share_of,
    tile_at,
    tokens_in,
    usable_span,
)
from attnx.backends.triton.kernels.scores import INFINITY, row_index
from attnx.backends.triton.kernels.softmax import Frame, decay_between, frame_at

GROUPS = gl.constexpr(2)
KEYS = gl.constexpr(64)  # two tiles of 576 columns and the queries fill the shared memory


class Buffers(NamedTuple):
    query: Any  # [panels]
    key: Any  # [stages * panels]
    value: Any  # likewise; the keys' own if they hold the values
    key_ring: Any
    value_ring: Any
    weights: Any  # these two go from the leader to the follower
    factors: Any
    handover: Any


@gluon.constexpr_function
def _by_row() -> gl.constexpr:
    return gl.SliceLayout(1, product_layout(KEYS.value))


@gluon.jit
def _load(
    P: Problem,
    job: Job,
    buffers: Buffers,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    V: gl.constexpr,
) -> None:
    seq, head = find_sequence(P, job.sequence, False), key_head(P, V, job.head)
    for step in range(job.tiles.end - job.tiles.first):
        first = tile_at(P, job.tiles.first + step) * KEYS
        blocks = find_blocks(P, V, seq, head, first, KEYS, keys.block_shape[2])
        load_panels(keys, blocks, buffers.key, buffers.key_ring, step)
        if not V.values_in_keys:
            load_panels(values, blocks, buffers.value, buffers.value_ring, step)


@gluon.jit
def _add_values(
    sums: gl.tuple,
    weights: gl.tensor,
    decay: gl.tensor,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    rows: Rows,
    step: gl.tensor,
    FIRST_PANEL: gl.constexpr,
) -> gl.tuple:
    """sums * decay + weights @ values, in the warpgroup's panels"""
    PANELS: gl.constexpr = buffers.value.shape[0] // buffers.value_ring.ready.shape[0]
    decayed, values, products = (), (), ()
    for i in gl.static_range(len(sums)):
        decayed += (sums[i] * decay[:, None],)
    start = await_slot(buffers.value_ring, step) * PANELS + FIRST_PANEL
    for i in gl.static_range(len(sums)):
        values += (matrix(buffers.value, start + i),)
    if V.may_hold_garbage:
        scrub_keys(P, V, rows.job, rows.seq, values, tile_at(P, rows.job.tiles.first + step) * KEYS)
    for i in gl.static_range(len(sums)):
        products += (warpgroup_mma(weights, values[i], decayed[i], is_async=True),)
    products += (weights,)  # whose registers are in use until the end
    finished = warpgroup_mma_wait(0, deps=products)
    release(buffers.value_ring, step)
    return finished[:-1]


@gluon.jit
def _hand_over(buffers: Buffers, step: gl.tensor, factors: gl.tensor, weights: gl.tensor) -> None:
    ready = acquire(buffers.handover, step, 0)
    buffers.factors.store(factors)
    if weights is not None:
        matrix(buffers.weights, 0).store(weights)
    sync_warpgroup()
    mbarrier.arrive(ready)


@gluon.jit
def _partial_rows(
    P: Problem, V: gl.constexpr, partials: Partials, rows: Rows, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Pointers to the rows' sums over this program's share of the keys, and which rows exist."""
    heads, tokens, valid = rows_in(P, V, rows, LAYOUT)
    index = row_index(P, rows.seq, heads, rows.first + tokens)
    return partial_sums(partials.sums, index, gl.program_id(0) % partials.parts), valid


@gluon.jit
def _finish_softmax(
    P: Problem,
    V: gl.constexpr,
    results: Results,
    partials: Partials,
    rows: Rows,
    frame: Frame,
    total: gl.tensor,
) -> gl.tensor:
    """Store what the softmax leaves, and return the factor for the rows' sums."""
    if partials.parts == 1:
        factor = finish_rows(P, V, results, rows, frame, total)
    else:
        factor = gl.exp2(-frame.excess)
        pointers, valid = _partial_rows(P, V, partials, rows, product_layout(KEYS))
        gl.store(pointers + V.value_size, frame.peak[:, None], mask=valid)
        gl.store(pointers + V.value_size + 1, (total * factor)[:, None], mask=valid)
    return factor


@gluon.jit
def _store_sums(
    sums: gl.tuple,
    factor: gl.tensor,
    P: Problem,
    V: gl.constexpr,
    results: Results,
    partials: Partials,
    rows: Rows,
    FIRST_PANEL: gl.constexpr,
) -> None:
    if partials.parts == 1:
        for i in gl.static_range(len(sums)):
            store_output(P, V, results, rows, sums[i] * factor[:, None], (FIRST_PANEL + i) * PANEL)
    else:
        pointers, valid = _partial_rows(P, V, partials, rows, sector_layout(PANEL))
        for i in gl.static_range(len(sums)):
            column = (FIRST_PANEL + i) * PANEL
            store_in_rows(pointers + column, valid, sums[i] * factor[:, None], V.value_size - column)


@gluon.jit
def _lead(
    P: Problem,
    job: Job,
    buffers: Buffers,
    results: Results,
    partials: Partials,
    V: gl.constexpr,
    OWN_PANELS: gl.constexpr,
) -> None:
    rows, steps = place_rows(P, V, job, job.first, 0, KEYS), job.tiles.end - job.tiles.first
    fetch_queries(P, V, rows, buffers.query)
    sums = zero_sums(OWN_PANELS * PANEL, PANEL)
    frame = frame_at(P, V, gl.full([GROUP_ROWS], -INFINITY, gl.float32, _by_row()))
    totals = gl.zeros([GROUP_ROWS, 4], gl.float32, lane_layout())
    for step in range(steps):
        product = warpgroup_mma_wait(0, deps=[start_scores(V, buffers, rows, step)])
        if not V.values_in_keys:
            release(buffers.key_ring, step)
        number = job.tiles.first + step
        scores = find_scores(product, None, None, P, V, rows, number)
        moved = frame_at(P, V, gl.maximum(frame.peak, peaks_of(scores)))
        decay, frame = decay_between(frame, moved), moved
        weights, added = weigh_in(scores, frame, column_seeds_of(P, rows, number, KEYS), P, V, rows)
        totals = totals * in_lanes(decay) + added
        _hand_over(buffers, step, decay, weights)
        operand = gl.convert_layout(weights, operand_layout(PANEL))
        sums = _add_values(sums, operand, decay, P, V, buffers, rows, step, 0)
    total = gl.convert_layout(gl.sum(totals, 1), _by_row())
    factor = _finish_softmax(P, V, results, partials, rows, frame, total)
    _hand_over(buffers, steps, factor, None)
    _store_sums(sums, factor, P, V, results, partials, rows, 0)


@gluon.jit
def _follow(
    P: Problem,
    job: Job,
    buffers: Buffers,
    results: Results,
    partials: Partials,
    V: gl.constexpr,
    FIRST_PANEL: gl.constexpr,
    OWN_PANELS: gl.constexpr,
) -> None:
    rows, steps = place_rows(P, V, job, job.first, 0, KEYS), job.tiles.end - job.tiles.first
    sums = zero_sums(OWN_PANELS * PANEL, PANEL)
    for step in range(steps):
        await_slot(buffers.handover, step)
        decay = buffers.factors.load(_by_row())
        weights = matrix(buffers.weights, 0).load(operand_layout(PANEL))
        sync_warpgroup()
        release(buffers.handover, step)
        sums = _add_values(sums, weights, decay, P, V, buffers, rows, step, FIRST_PANEL)
    await_slot(buffers.handover, steps)
    _store_sums(sums, buffers.factors.load(_by_row()), P, V, results, partials, rows, FIRST_PANEL)


@gluon.jit
def hopper_attend_wide(
    P: Problem,
    order: Schedule,
    spans: Spans,
    results: Results,
    partials: Partials,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    V: gl.constexpr,
) -> None:
    """The kernel. One program takes 64 rows and a share of their keys. Values take two panels or more."""
    program, part = gl.program_id(0) // partials.parts, gl.program_id(0) % partials.parts
    number, head, tile = locate(P, order, program, GROUP_ROWS, False, rows_of_token(P, V))
    seq, first = find_sequence(P, number, False), tile * GROUP_ROWS
    tiles = key_range(P, spans, seq, head, tile, tokens_in(P, V, first, GROUP_ROWS), KEYS)
    job = Job(number, head, first, usable_span(P, V, spans, seq), share_of(tiles, part, partials.parts))

    KEY_PANELS: gl.constexpr = panels_in(V.head_size, PANEL)
    VALUE_PANELS: gl.constexpr = panels_in(V.value_size, PANEL)
    # Where they are apart, the keys load while the values are in use, and the other way round.
    STAGES: gl.constexpr = 2 if V.values_in_keys else 1
    key, value_ring = allocate_like(keys, STAGES * KEY_PANELS, KEYS, PANEL), make_ring(STAGES, GROUPS)
    buffers = Buffers(
        allocate_like(keys, KEY_PANELS, GROUP_ROWS, PANEL),
        key,
        key if V.values_in_keys else allocate_like(values, STAGES * VALUE_PANELS, KEYS, PANEL),
        value_ring if V.values_in_keys else make_ring(STAGES, 1),
        value_ring,
        allocate_like(keys, 1, GROUP_ROWS, KEYS),
        gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_ring(1, 1),
    )
    LEADING: gl.constexpr = VALUE_PANELS // 2
    gl.warp_specialize(
        [
            (_lead, (P, job, buffers, results, partials, V, LEADING)),
            (_follow, (P, job, buffers, results, partials, V, LEADING, VALUE_PANELS - LEADING)),
            (_load, (P, job, buffers, keys, values, V)),
        ],
        [4, 1],
        [224, 40],  # registers; with fewer for the follower, Triton 3.9's products run one at a time
    )
