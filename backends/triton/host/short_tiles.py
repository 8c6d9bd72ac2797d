"""The tiles of the kernels for short calls, and so the most keys that they take. Imports no Triton.

Lengths are rounded up to a power of two, so a new length compiles only when it enters a new class.
"""

from typing import NamedTuple

from attnx._core.device import Device
from attnx.backends.triton.runtime.plan import Tiles

SMALLEST = 16  # side of a product


class Room(NamedTuple):
    """How many elements a program can hold."""

    keys: int  # keys times their head size
    scores: int  # in a backward that takes all its queries at once
    looping_scores: int  # in one that also holds sums across a loop
    fewest_warps: int = 1


# By card, for 16-bit and for float32 inputs. Hopper's come from timings on an H100, and the others from
# shared memory and spills (benchmarks/resources.py). The interpreter's tiles are small, so that tests loop.
_ROOMS = (
    (("cpu",), Room(2**15, 2**10, 2**10), Room(2**15, 2**10, 2**10)),
    (("sm_75",), Room(2**11, 2**10, 2**9, 4), Room(2**11, 2**9, 2**9, 4)),
    (("sm_9?",), Room(2**14, 2**14, 2**13), Room(2**13, 2**12, 2**12)),
    (("cuda",), Room(2**13, 2**12, 2**12), Room(2**12, 2**10, 2**10)),
    (("RDNA*",), Room(2**12, 2**11, 2**10), Room(2**12, 2**9, 2**9, 4)),
    (("rocm",), Room(2**13, 2**12, 2**12), Room(2**12, 2**10, 2**10)),
)
_MOST_KEYS = 128


def size_class(length: int) -> int:
    return max(SMALLEST, 1 << (length - 1).bit_length())


def room_on(device: Device, is_half: bool) -> Room:
    return next(half if is_half else full for patterns, half, full in _ROOMS if device.matches(patterns))


def most_keys(device: Device, is_half: bool, head_size: int) -> int:
    return min(room_on(device, is_half).keys // size_class(head_size), _MOST_KEYS)


def _tiles(room: Room, queries: int, keys: int, width: int, stages: int, for_each_warp: int) -> Tiles:
    # From 64 rows on, each warp takes 16 of them, so that no row's softmax spans warps.
    warps = (
        queries // SMALLEST
        if queries >= 64
        else max(queries * keys, keys * width, queries * width) // for_each_warp
    )
    return Tiles(queries, keys, max(min(warps, 8), room.fewest_warps), stages)


def _most_queries(room: Room, scores: int, keys: int, width: int) -> int:
    return max(min(scores // keys, room.keys // width, _MOST_KEYS), SMALLEST)


def forward_tiles(room: Room, rows: int, keys: int, head_size: int) -> Tiles:
    keys, width = size_class(keys), size_class(head_size)
    queries = (
        SMALLEST
        if rows <= SMALLEST
        else min(max(keys, 32), 64, _most_queries(room, room.scores, keys, width))
    )
    return _tiles(room, queries, keys, width, 1, 2**11)


def whole_tiles(room: Room, rows: int, keys: int, head_size: int) -> Tiles | None:
    """The tiles of a backward that takes all its queries at once, if there is room for that."""
    keys, width = size_class(keys), size_class(head_size)
    queries = SMALLEST if rows <= SMALLEST else keys
    if not rows <= queries <= _most_queries(room, room.scores, keys, width):
        return None
    return _tiles(room, queries, keys, width, 2, 2**10)


def looping_tiles(room: Room, keys: int, head_size: int) -> Tiles:
    keys, width = size_class(keys), size_class(head_size)
    return _tiles(room, min(_most_queries(room, room.looping_scores, keys, width), 64), keys, width, 2, 2**10)
