"""Hands out the work of a persistent grid.

The loading warp draws tiles from a counter, which keeps the programs evenly loaded. It works out what each
tile needs, and posts that to the warpgroups.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnx.backends.triton.hopper.pipeline import (
    acquire,
    await_slot,
    make_ring,
    release,
    slot_of,
    sync_warpgroup,
)
from attnx.backends.triton.kernels.geometry import Range, UsableKeys

_FIELDS = gl.constexpr(12)


class Queue(NamedTuple):
    order: Any
    spans: Any
    counter: Any  # int32, zero at the launch
    size: Any


class Job(NamedTuple):
    sequence: Any  # negative when the work is done
    head: Any
    first: Any  # row of the tile that the program holds
    usable: Any  # UsableKeys
    tiles: Any  # a Range of the other axis


class Mailbox(NamedTuple):
    ring: Any
    fields: Any


@gluon.constexpr_function
def _everywhere(warps: int) -> gl.constexpr:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def make_mailbox(READERS: gl.constexpr) -> Mailbox:
    fields = gl.allocate_shared_memory(gl.int32, [2 * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Mailbox(make_ring(2, READERS), fields)


@gluon.jit
def draw_tile(queue: Queue) -> gl.tensor:
    """Take the next tile's number from the shared counter.

    Each program starts on the tile of its own number, so the drawn ones follow those.
    """
    return gl.atomic_add(queue.counter, 1, sem="relaxed") + gl.num_programs(0)


@gluon.jit
def post(mailbox: Mailbox, count: gl.tensor, fields: gl.tuple) -> None:
    ready, start = acquire(mailbox.ring, count, 0), slot_of(mailbox.ring, count) * _FIELDS
    for i in gl.static_range(len(fields)):
        mailbox.fields.index(start + i).store(gl.full([1], fields[i], gl.int32, _everywhere(1)))
    mbarrier.arrive(ready)


@gluon.jit
def post_job(mailbox: Mailbox, count: gl.tensor, job: Job) -> None:
    post(mailbox, count, job[:3] + job.usable + job.tiles)


@gluon.jit
def post_end(mailbox: Mailbox, count: gl.tensor) -> None:
    post(mailbox, count, (-1,))


@gluon.jit
def receive(mailbox: Mailbox, count: gl.tensor, FIELDS: gl.constexpr) -> gl.tuple:
    start, fields = await_slot(mailbox.ring, count) * _FIELDS, ()
    for i in gl.static_range(FIELDS):
        fields += (gl.max(mailbox.fields.index(start + i).load(_everywhere(4)), 0),)
    sync_warpgroup()
    release(mailbox.ring, count)
    return fields


@gluon.jit
def receive_job(mailbox: Mailbox, count: gl.tensor) -> Job:
    fields = receive(mailbox, count, _FIELDS)
    return Job(*fields[:3], UsableKeys(*fields[3:6]), Range(*fields[6:]))
