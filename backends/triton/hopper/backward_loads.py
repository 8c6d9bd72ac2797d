"""The loading warp of the Hopper backward: the order of its tiles, and the buffers that it fills."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
)

from attnx.backends.triton.hopper.jobs import (
    Job,
    Queue,
    draw_tile,
    post_end,
    post_job,
)
from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    acquire,
    load_async,
    slot_of,
)
from attnx.backends.triton.kernels.arguments import Problem, Term
from attnx.backends.triton.kernels.geometry import (
    Range,
    Sequence,
    find_sequence,
    locate,
    query_range,
    term_entry,
    tile_at,
    usable_span,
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


class Place(NamedTuple):
    """The queries of one step."""

    tile: Any
    member: Any  # of the key head's group


@gluon.jit
def first_place(P: Problem, seq: Sequence, tiles: Range) -> Place:
    """The query tile and the head at which a job starts.

    Query tiles are visited downwards, and a group's heads at each. The start is chosen so that programs with
    neighbouring keys read the same queries at about the same time, and so from the L2 cache.
    """
    last = tiles.end - 1
    in_step = last - tiles.end % gl.maximum(tiles.end - tiles.first, 1)
    return Place(
        gl.where(tiles.end * QUERIES < seq.q_len, in_step, last) if P.lists is None else last, last * 0
    )


@gluon.jit
def next_place(P: Problem, tiles: Range, place: Place) -> Place:
    is_last = place.member + 1 == P.group
    below = gl.where(place.tile == tiles.first, tiles.end, place.tile) - 1
    return Place(gl.where(is_last, below, place.tile), gl.where(is_last, 0, place.member + 1))


@gluon.jit
def tile_position(P: Problem, seq: Sequence, kv_head: gl.tensor, place: Place) -> gl.tuple:
    row = seq.q_start + tile_at(P, place.tile) * QUERIES
    return seq.entry.to(gl.int32), kv_head * P.group + place.member, row, 0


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
def load_tiles(P: Problem, queue: Queue, buffers: Buffers, descriptors: gl.tuple, V: gl.constexpr) -> None:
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
        place = first_place(P, seq, tiles)
        for i in range((tiles.end - tiles.first) * P.group):
            position = tile_position(P, seq, kv_head, place)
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
            place, step = next_place(P, tiles, place), step + 1
        work, done = draw_tile(queue), done + 1
    post_end(buffers.mailbox, done)
