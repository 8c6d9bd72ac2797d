"""The loading warp of the Hopper backward: the order of its tiles, and the buffers that it fills."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from attnx.backends.triton.hopper.jobs import Job, Queue, draw_tile, post_end, post_job
from attnx.backends.triton.hopper.panels import load_tile, panels_in
from attnx.backends.triton.hopper.pipeline import GROUP_ROWS, acquire, load_async, slot_of
from attnx.backends.triton.hopper.terms import term_plane
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.geometry import (
    Range,
    Sequence,
    find_sequence,
    locate,
    query_range,
    tile_at,
    usable_span,
)

QUERIES = gl.constexpr(64)
KEYS = gl.constexpr(128)


@dataclass(frozen=True)
class BackwardShape:
    """How the backward spends its shared memory and its registers.

    Shared memory's bandwidth sets the pace, so whatever fits is held in registers.
    """

    stages: int  # tiles of queries that are buffered
    key_stages: int
    groups: int  # a third warpgroup finds the queries' gradient, or else the two share that
    holds_keys: bool
    holds_values: bool
    # The weights are rounded to 16 bits before their gradient's product starts, which frees 16 registers.
    rounds_early: bool
    folds_stats: bool  # the products subtract each query's statistics: see kernels/split_sum.py


class Buffers(NamedTuple):
    key: Any  # [key stages * panels], like the next
    value: Any
    query: Any  # [stages * panels], like the next
    d_out: Any
    records: Any  # [stages]
    addends: Any  # likewise, or None
    term: Any  # [stages * 2] of a dense bias or float mask, or None
    d_scores: Any  # [2, keys, queries]: this step's and the last one's
    d_query: Any  # [2], on their way to the sum
    key_ring: Any
    query_ring: Any
    score_ring: Any  # only a third warpgroup frees its slots; else the next slot's filling implies that
    mailbox: Any


class Tail(NamedTuple):
    """The last jobs of a packed call, which are drawn twice: the long ones run first, and then the others.

    Otherwise a long sequence near the end would leave most processors idle.
    """

    jobs: Any
    long_rows: Any  # of queries


class Place(NamedTuple):
    """The queries of one step."""

    tile: Any
    member: Any  # of the key head's group
    rises: Any  # the job visits its tiles upwards


@gluon.jit
def first_place(P: Problem, seq: Sequence, tiles: Range) -> Place:
    """The query tile and the head at which a job starts.

    A job visits a group's heads at each tile. The order is such that programs with neighbouring keys read the
    same queries at about the same time, and so from the L2 cache. The long jobs of a causal triangle start
    together, and go downwards. The short ones start one by one as those end, and go upwards to meet.
    """
    tile, count = tiles.end - 1, tiles.end - tiles.first
    rises = gl.to_tensor(False)
    if P.lists is None:
        is_window = tiles.end * QUERIES < seq.q_len
        if P.cu_seqlens_q is None:
            rises = ~is_window & (count <= tiles.first) & (P.group > 1)
        tile = gl.where(
            rises, tiles.first, gl.where(is_window, tile - tiles.end % gl.maximum(count, 1), tile)
        )
    return Place(tile, tile * 0, rises)


@gluon.jit
def next_place(P: Problem, tiles: Range, place: Place) -> Place:
    is_last = place.member + 1 == P.group
    below = gl.where(place.tile == tiles.first, tiles.end, place.tile) - 1
    tile = gl.where(is_last, gl.where(place.rises, place.tile + 1, below), place.tile)
    return Place(tile, gl.where(is_last, 0, place.member + 1), place.rises)


@gluon.jit
def tile_position(P: Problem, seq: Sequence, kv_head: gl.tensor, place: Place) -> gl.tuple:
    row = seq.q_start + tile_at(P, place.tile) * QUERIES
    return seq.entry.to(gl.int32), kv_head * P.group + place.member, row, 0


@gluon.jit
def _is_due(queue: Queue, tail: Tail, work: gl.tensor, tiles: Range) -> gl.tensor:
    is_due = True
    if tail is not None:
        is_long = (tiles.end - tiles.first) * QUERIES >= tail.long_rows
        is_due = (work < queue.size - tail.jobs) | (is_long == (work < queue.size))
    return is_due


@gluon.jit
def load_tiles(
    P: Problem,
    queue: Queue,
    tail: Tail,
    parts: gl.tensor,
    buffers: Buffers,
    descriptors: gl.tuple,
    V: gl.constexpr,
) -> None:
    queries, keys, values, d_out, records, term, addends = descriptors
    TERM_BYTES: gl.constexpr = 0 if term is None else 2 * term.block_type.nbytes
    ADDEND_BYTES: gl.constexpr = 0 if addends is None else addends.block_type.nbytes
    ROW_BYTES: gl.constexpr = 2 * (
        panels_in(V.head_size, keys.block_shape[3]) * keys.block_shape[3]
        + panels_in(V.value_size, values.block_shape[3]) * values.block_shape[3]
    )
    KEY_BYTES: gl.constexpr = KEYS * ROW_BYTES
    QUERY_BYTES: gl.constexpr = QUERIES * ROW_BYTES + records.block_type.nbytes + TERM_BYTES + ADDEND_BYTES
    work, done, held, step = gl.program_id(0), 0, 0, 0
    while work < (queue.size if tail is None else queue.size + tail.jobs):
        index = work if tail is None else gl.where(work < queue.size, work, work - tail.jobs)
        number, kv_head, own_tile = locate(P, queue.order, index, KEYS, True)
        seq = find_sequence(P, number, True)
        tiles = query_range(P, queue.spans, seq, kv_head, own_tile, KEYS, QUERIES)
        if _is_due(queue, tail, work, tiles):
            post_job(
                buffers.mailbox,
                done,
                Job(number, kv_head, own_tile * KEYS, usable_span(P, V, queue.spans, seq), tiles),
            )
            place = first_place(P, seq, tiles)
            for i in range((tiles.end - tiles.first) * P.group):
                position = tile_position(P, seq, kv_head, place)
                ready = acquire(buffers.query_ring, step, QUERY_BYTES)
                slot = slot_of(buffers.query_ring, step)
                load_tile(queries, position, ready, buffers.query, slot, V.head_size)
                load_tile(d_out, position, ready, buffers.d_out, slot, V.value_size)
                load_async(records, position, ready, buffers.records.index(slot))
                if addends is not None:
                    load_async(addends, position, ready, buffers.addends.index(slot))
                if term is not None:
                    entry, head = term_plane(P, V, seq, position[1])
                    for group in gl.static_range(2):
                        corner = [entry, head, position[2], own_tile * KEYS + group * GROUP_ROWS]
                        load_async(term, corner, ready, buffers.term.index(slot * 2 + group))
                if i == 0:  # after the first queries, which have a free buffer sooner
                    own = (
                        position[0],
                        kv_head if parts is None else kv_head // parts,
                        seq.k_start + own_tile * KEYS,
                    )
                    keys_ready = acquire(buffers.key_ring, held, KEY_BYTES)
                    key_slot = slot_of(buffers.key_ring, held)
                    load_tile(keys, own, keys_ready, buffers.key, key_slot, V.head_size)
                    load_tile(values, own, keys_ready, buffers.value, key_slot, V.value_size)
                    held += 1
                place, step = next_place(P, tiles, place), step + 1
            done += 1
        work = draw_tile(queue)
    post_end(buffers.mailbox, done)
