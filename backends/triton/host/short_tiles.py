"""The tiles of the kernels for short calls, and so the most keys that they take. Imports no Triton.

Lengths are rounded up to a power of two, so a new length compiles only when it enters a new class.
"""

from typing import NamedTuple

from attnx._core.device import Device
from attnx.backends.triton.runtime.plan import Tiles

SMALLEST = 16  # side of a product


class Room(NamedTuple):
    """How many elements a program can hold."""

    keys: int  # times their head size
    scores: int
    fewest_warps: int = 1
    stages: int = 2


# By card, for 16-bit and for float32 inputs. Hopper's come from timings on an H100, and the others from
# shared memory and spills (benchmarks/resources.py). The interpreter's tiles are small, so that tests loop.
_ROOMS = (
    (("cpu",), Room(2**15, 2**11), Room(2**15, 2**11)),
    (("sm_75",), Room(2**11, 2**9, 4, 1), Room(2**11, 2**9, 4, 1)),
    (("sm_9?",), Room(2**14, 2**14, stages=3), Room(2**12, 2**14)),
    (("cuda",), Room(2**13, 2**12), Room(2**12, 2**10, 4, 1)),
    (("RDNA*",), Room(2**11, 2**9, 4, 1), Room(2**11, 2**9, 4, 1)),
    (("rocm",), Room(2**13, 2**12, stages=1), Room(2**12, 2**10, 4, 1)),
)
_LARGEST = 128  # side of a tile
_GROUP_ROWS = 64  # that four warps multiply together


def rounded_up(length: int) -> int:
    return max(SMALLEST, 1 << (length - 1).bit_length())


def room_on(device: Device, is_half: bool) -> Room:
    return next(half if is_half else full for patterns, half, full in _ROOMS if device.matches(patterns))


def most_keys(device: Device, is_half: bool, head_size: int) -> int:
    return max(min(room_on(device, is_half).keys // rounded_up(head_size), _LARGEST), SMALLEST)


def _tiles(room: Room, queries: int, keys: int, width: int, stages: int, for_each_warp: int) -> Tiles:
    warps = max(queries * keys, keys * width, queries * width) // for_each_warp
    if queries >= _GROUP_ROWS:  # each warp takes 16 rows, so that no row's softmax spans warps
        warps = queries // SMALLEST
    return Tiles(queries, keys, max(min(warps, 8), room.fewest_warps), stages)


def _most_queries(room: Room, keys: int, width: int) -> int:
    return max(min(room.scores // keys, room.keys // width, _LARGEST), SMALLEST)


def forward_tiles(room: Room, rows: int, keys: int, head_size: int) -> Tiles:
    keys, width = rounded_up(keys), rounded_up(head_size)
    queries = (
        SMALLEST if rows <= SMALLEST else min(max(keys, 32), _GROUP_ROWS, _most_queries(room, keys, width))
    )
    return _tiles(room, queries, keys, width, 1, 2**11)


def whole_tiles(room: Room, rows: int, keys: int, head_size: int) -> Tiles | None:
    """The tiles of a backward that takes all its queries at once, if there is room for that."""
    keys, width = rounded_up(keys), rounded_up(head_size)
    queries = SMALLEST if rows <= SMALLEST else keys
    if not rows <= queries <= _most_queries(room, keys, width):
        return None
    return _tiles(room, queries, keys, width, _stages(room, width), 2**10)


def looping_tiles(room: Room, keys: int, head_size: int) -> Tiles:
    """The tiles of a backward that loops over its queries, and so holds sums for all keys and values."""
    keys, width = rounded_up(keys), rounded_up(head_size)
    fills_registers = keys * width > room.keys // 4
    queries = min(
        max(keys, _GROUP_ROWS) if fills_registers else _GROUP_ROWS, _most_queries(room, keys, width)
    )
    tiles = _tiles(room, queries, keys, width, _stages(room, width), 2**10)
    return tiles._replace(warps=8) if keys * width >= 2**14 else tiles


def _stages(room: Room, width: int) -> int:
    return room.stages if width <= 64 else min(room.stages, 2)
