"""The Hopper forward: one warp loads through TMA, and each warpgroup takes 64 queries of a tile.

A row keeps the frame of its first tile until its weights grow too large. That saves finding each tile's peak
and rescaling the sums, which is a third of the softmax's work.

Packed queries over a cache mix heads. Then `queries` is None, and each warpgroup fetches its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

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
from attnx.backends.triton.hopper.panels import (
    finish_sums,
    load_tile,
    panels_in,
    panels_of,
    start_sums,
    whole_panels,
    zero_sums,
)
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    PANEL,
    acquire,
    allocate_like,
    allocate_tiles,
    await_slot,
    lane_layout,
    load_async,
    make_ring,
    matrix,
    product_layout,
    release,
    slot_of,
    sync_warpgroup,
)
from attnx.backends.triton.hopper.ptx import any_in_warp, pass_turn_to, pinned, take_turn
from attnx.backends.triton.hopper.rows import (
    Rows,
    column_seeds_of,
    find_scores,
    finish_rows,
    in_lanes,
    peaks_of,
    place_rows,
    start_scores,
    store_output,
    weigh_in,
)
from attnx.backends.triton.hopper.scrubbing import scrub_keys
from attnx.backends.triton.hopper.terms import term_plane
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
from attnx.backends.triton.kernels.softmax import Frame, decay_between, frame_at

# A lane's sum of a tile's weights may reach this before the row moves to a new frame. It suits float16.
_MOST_TOTAL = gl.constexpr(256.0)


@dataclass(frozen=True)
class ForwardShape:
    """How the forward spends its shared memory and its registers."""

    groups: int
    keys: int  # in a tile
    stages: int
    query_slots: int
    overlaps: bool  # a softmax runs beside the last tile's weighted sum, which takes registers for two
    takes_turns: bool  # the warpgroups start their products in turn


class Buffers(NamedTuple):
    query: Any  # [slots * warpgroups * panels]
    key: Any  # [stages * panels]
    value: Any  # likewise
    term: Any  # [stages * warpgroups] of a dense bias or float mask, which comes with the keys; or None
    query_ring: Any
    key_ring: Any
    value_ring: Any
    mailbox: Any


@gluon.jit
def _nth_place(P: Problem, tiles: Range, count: gl.tensor) -> gl.tensor:
    """Keys are visited from the last one down, since the nearest tend to hold a causal row's peak."""
    return tiles.end - 1 - count if P.lists is None else tiles.first + count


@gluon.jit
def _load(
    P: Problem, queue: Queue, buffers: Buffers, descriptors: gl.tuple, V: gl.constexpr, K: gl.constexpr
) -> None:
    queries, keys, values, term = descriptors
    PANELS: gl.constexpr = panels_in(V.head_size, PANEL)
    GROUPS: gl.constexpr = K.groups
    ROWS: gl.constexpr = GROUPS * GROUP_ROWS
    TERM_BYTES: gl.constexpr = 0 if term is None else K.groups * term.block_type.nbytes
    work, done, step = gl.program_id(0), 0, 0
    while work < queue.size:
        number, head, own_tile = locate(P, queue.order, work, ROWS, False, rows_of_token(P, V))
        seq, first = find_sequence(P, number, False), own_tile * ROWS
        kv_head = key_head(P, V, head)
        if not V.mixes_heads:
            ready = acquire(buffers.query_ring, done, K.groups * PANELS * queries.block_type.nbytes)
            for i in gl.static_range(GROUPS):
                position = seq.entry.to(gl.int32), head, seq.q_start + first + i * GROUP_ROWS
                slot = slot_of(buffers.query_ring, done) * K.groups + i
                load_tile(queries, position, ready, buffers.query, slot, V.head_size)
        tiles = key_range(P, queue.spans, seq, head, own_tile, tokens_in(P, V, first, ROWS), K.keys)
        post_job(buffers.mailbox, done, Job(number, head, first, usable_span(P, V, queue.spans, seq), tiles))
        for count in range(tiles.end - tiles.first):
            column = tile_at(P, _nth_place(P, tiles, count)) * K.keys
            blocks = find_blocks(P, V, seq, kv_head, column, K.keys, keys.block_shape[2])
            keys_ready = load_panels(keys, blocks, buffers.key, buffers.key_ring, step, TERM_BYTES)
            if term is not None:
                plane = term_plane(P, V, seq, head)
                for i in gl.static_range(GROUPS):
                    block = buffers.term.index(slot_of(buffers.key_ring, step) * K.groups + i)
                    load_async(term, [plane[0], plane[1], first + i * GROUP_ROWS, column], keys_ready, block)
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
def _scaled(sums: gl.tuple, by_row: gl.tensor) -> gl.tuple:
    found = ()
    for i in gl.static_range(len(sums)):
        found += (sums[i] * gl.convert_layout(by_row, gl.SliceLayout(1, sums[i].type.layout), True)[:, None],)
    return found


@gluon.jit
def _start_sums(
    sums: gl.tuple,
    weights: gl.tensor,
    P: Problem,
    V: gl.constexpr,
    buffers: Buffers,
    rows: Rows,
    number: gl.tensor,
    step: gl.tensor,
) -> gl.tuple:
    first, slot = tile_at(P, number) * weights.shape[1], await_slot(buffers.value_ring, step)
    scrub_keys(P, V, rows.job, rows.seq, whole_panels(buffers.value, slot, V.value_size), first)
    return start_sums(sums, weights, panels_of(buffers.value, slot, V.value_size))


@gluon.jit
def _most_total(frame: Frame) -> gl.tensor:
    """A row that has seen nothing, or only huge scores, must follow its peak: it gets a limit of -1."""
    return in_lanes(gl.where(gl.abs(frame.peak * frame.rate) < 2.0**23, _MOST_TOTAL, -1.0))


@gluon.jit
def _load_term(buffers: Buffers, step: gl.tensor, K: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    term = None
    if buffers.term is not None:
        term = matrix(buffers.term, slot_of(buffers.key_ring, step) * K.groups + GROUP).load(
            product_layout(K.keys)
        )
    return term


@gluon.jit
def _start_frame(
    P: Problem,
    V: gl.constexpr,
    K: gl.constexpr,
    buffers: Buffers,
    rows: Rows,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """The frame at the first tile's peak, and that tile's weights and totals."""
    number = _nth_place(P, rows.job.tiles, 0)
    bits = load_edge_bits(P, rows.job.tiles, number, rows.first)
    seeds, pending = column_seeds_of(P, rows, number, K.keys), start_scores(V, buffers, rows, step)
    term = _load_term(buffers, step, K, GROUP)
    product = warpgroup_mma_wait(0, deps=[pending])
    release(buffers.key_ring, step)
    scores = find_scores(product, bits, term, P, V, rows, number)
    frame = frame_at(P, V, peaks_of(scores))
    weights, totals = weigh_in(scores, frame, seeds, P, V, rows)
    return frame, weights, totals


@gluon.jit
def _next_tile(
    state: gl.tuple,
    P: Problem,
    V: gl.constexpr,
    K: gl.constexpr,
    buffers: Buffers,
    rows: Rows,
    count: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Add the last tile's weighted values to the sums, and find the next tile's weights."""
    sums, frame, most_total, last_weights, totals = state
    tiles, number = rows.job.tiles, _nth_place(P, rows.job.tiles, count)
    if K.takes_turns:
        take_turn(GROUP)
    product = start_scores(V, buffers, rows, step)
    pending = _start_sums(sums, last_weights, P, V, buffers, rows, _nth_place(P, tiles, count - 1), step - 1)
    if K.takes_turns:
        pass_turn_to((GROUP + 1) % K.groups)
    bits = load_edge_bits(P, tiles, number, rows.first)
    seeds = column_seeds_of(P, rows, number, K.keys)
    term = _load_term(buffers, step, K, GROUP)
    product = warpgroup_mma_wait(len(sums), deps=[product])
    release(buffers.key_ring, step)
    if not K.overlaps:
        sums = finish_sums(pending, last_weights, 0)
        release(buffers.value_ring, step - 1)

    scores = find_scores(product, bits, term, P, V, rows, number)
    weights, added = weigh_in(scores, frame, seeds, P, V, rows)
    weights, is_over = pinned(weights), ~(added <= most_total)
    must_move, decay = V.returns_max or any_in_warp(is_over), gl.full_like(frame.peak, 1.0)
    if must_move:
        peak = gl.maximum(frame.peak, peaks_of(scores))
        if not V.returns_max:  # the other rows stay, so that no row's bits depend on its neighbours
            moves = gl.convert_layout(gl.max(is_over.to(gl.int32), 1), peak.type.layout, True) != 0
            peak = gl.where(moves, peak, frame.peak)
        moved = frame_at(P, V, peak)
        decay, frame, most_total = decay_between(frame, moved), moved, _most_total(moved)
        weights, added = weigh_in(scores, frame, seeds, P, V, rows)
        totals *= in_lanes(decay)
        if not K.overlaps:
            sums = _scaled(sums, decay)
    if K.overlaps:
        sums = finish_sums(pending, last_weights, 0)
        release(buffers.value_ring, step - 1)
        if must_move:
            sums = _scaled(sums, decay)
    return sums, frame, most_total, weights, totals + added


@gluon.jit
def _attend_rows(
    P: Problem,
    V: gl.constexpr,
    K: gl.constexpr,
    buffers: Buffers,
    rows: Rows,
    done: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(K.keys))
    tiles, count = rows.job.tiles, rows.job.tiles.end - rows.job.tiles.first
    sums = zero_sums(V.value_size, buffers.value.shape[4])
    frame = frame_at(P, V, gl.full([GROUP_ROWS], -INFINITY, gl.float32, BY_ROW))
    totals = gl.zeros([GROUP_ROWS, 4], gl.float32, lane_layout())  # a partial sum in each lane
    has_work = count > 0
    if V.mixes_heads:
        has_work &= rows.first < rows.seq.q_len  # a decoding sequence may fill only the first warpgroup
    else:
        await_slot(buffers.query_ring, done)
    if has_work:
        if V.mixes_heads:
            fetch_queries(P, V, rows, buffers.query)
        frame, weights, totals = _start_frame(P, V, K, buffers, rows, step, GROUP)
        state = sums, frame, _most_total(frame), weights, totals
        for i in range(1, count):
            state = _next_tile(state, P, V, K, buffers, rows, i, step + i, GROUP)
        if not V.mixes_heads:
            release(buffers.query_ring, done)
        sums, frame, weights, totals, last = state[0], state[1], state[3], state[4], step + count - 1
        pending = _start_sums(sums, weights, P, V, buffers, rows, _nth_place(P, tiles, count - 1), last)
        sums = finish_sums(pending, weights, 0)
        release(buffers.value_ring, last)
    elif V.mixes_heads:
        _pass_over(buffers, tiles, step)
    else:
        release(buffers.query_ring, done)
    return sums, frame, gl.convert_layout(gl.sum(totals, 1), BY_ROW)


@gluon.jit
def _compute(
    P: Problem, buffers: Buffers, results: Results, V: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr
) -> None:
    if K.takes_turns and K.groups - 1 == GROUP:
        pass_turn_to(0)
    job, done, step = receive_job(buffers.mailbox, gl.to_tensor(0)), 0, 0
    while job.sequence >= 0:
        slot = slot_of(buffers.query_ring, done) * K.groups + GROUP
        rows = place_rows(P, V, job, job.first + GROUP * GROUP_ROWS, slot, K.keys)
        sums, frame, total = _attend_rows(P, V, K, buffers, rows, done, step, GROUP)
        sums = _scaled(sums, finish_rows(P, V, results, rows, frame, total))
        for i in gl.static_range(len(sums)):
            store_output(P, V, results, rows, sums[i], i * buffers.value.shape[4])
        done, step = done + 1, step + (job.tiles.end - job.tiles.first)
        job = receive_job(buffers.mailbox, done)
    if K.takes_turns and GROUP == 0:
        take_turn(0)  # so that no barrier is left half full


@gluon.jit
def hopper_attend(
    P: Problem,
    queue: Queue,
    results: Results,
    queries: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    term: tma.tensor_descriptor,
    V: gl.constexpr,
    K: gl.constexpr,
    VALUE_WIDTH: gl.constexpr,
) -> None:
    PANELS: gl.constexpr = panels_in(V.head_size, PANEL)
    buffers = Buffers(
        allocate_like(keys, K.query_slots * K.groups * PANELS, GROUP_ROWS, PANEL),
        allocate_like(keys, K.stages * PANELS, K.keys, PANEL),
        allocate_like(values, K.stages * panels_in(V.value_size, VALUE_WIDTH), K.keys, VALUE_WIDTH),
        None if term is None else allocate_tiles(term, K.stages * K.groups),
        make_ring(K.query_slots, K.groups),
        make_ring(K.stages, K.groups),
        make_ring(K.stages, K.groups),
        make_mailbox(K.groups),
    )
    # The loading warp gives up its registers to the warpgroups.
    if K.groups == 3:
        gl.warp_specialize(
            [
                (_compute, (P, buffers, results, V, K, 0)),
                (_compute, (P, buffers, results, V, K, 1)),
                (_compute, (P, buffers, results, V, K, 2)),
                (_load, (P, queue, buffers, (queries, keys, values, term), V, K)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (P, buffers, results, V, K, 0)),
                (_compute, (P, buffers, results, V, K, 1)),
                (_load, (P, queue, buffers, (queries, keys, values, term), V, K)),
            ],
            [4, 1],
            [240, 24],
        )
