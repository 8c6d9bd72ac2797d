"""Tile sizes by architecture. Nothing is tuned at run time."""

import functools
from typing import NamedTuple

from attnx._device import Device
from attnx.backends.triton.problem import Variant


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int = 0  # a cap for each thread; 0 leaves it to the compiler
    upright: bool = False  # the kernel over keys works on scores that are not transposed


class TileSet(NamedTuple):
    """The tiles of each kernel."""

    forward: Tiles
    query_gradients: Tiles
    key_gradients: Tiles
    bias_gradients: Tiles
    decode: Tiles


def _row(*tiles: tuple[int, ...]) -> TileSet:
    return TileSet(*(Tiles(*entry) for entry in tiles))


Table = dict[tuple[str, int], TileSet]

# fmt: off
_HOPPER: Table = {
    ("half", 32):   _row((64, 64, 4, 2, 128), (64, 32, 4, 3, 128), (32, 64, 4, 3), (64, 64, 4, 2, 168), (16, 128, 4, 3)),
    ("half", 64):   _row((64, 64, 4, 3, 168), (64, 32, 4, 3, 128), (64, 64, 4, 3, 0, True), (64, 64, 4, 2), (16, 128, 4, 3)),
    ("half", 128):  _row((128, 64, 8, 3), (128, 64, 8, 3), (32, 64, 4, 3), (64, 64, 4, 2), (16, 128, 4, 3)),
    ("half", 192):  _row((128, 64, 8, 2), (128, 32, 8, 3), (32, 128, 8, 2), (64, 32, 4, 2), (16, 32, 4, 3)),
    ("half", 256):  _row((128, 64, 8, 2), (128, 32, 8, 3), (128, 64, 8, 1, 0, True), (64, 32, 4, 2), (16, 32, 4, 3)),
    ("float", 64):  _row((128, 64, 8, 2), (64, 32, 4, 2), (32, 64, 4, 2), (32, 32, 4, 2), (16, 32, 4, 2)),
    ("float", 128): _row((32, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 1), (16, 32, 4, 2)),
    ("float", 256): _row((32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}
# Small, so that short test sequences have hidden, interior and edge tiles.
_INTERPRETER: Table = {
    ("float", 256): _row((32, 16, 1, 1), (32, 16, 1, 1), (16, 32, 1, 1), (16, 16, 1, 1), (16, 16, 1, 1)),
}
# fmt: on

_TABLES = ((("cpu",), _INTERPRETER), (("*",), _HOPPER))


@functools.cache
def choose_tiles(device: Device, variant: Variant) -> TileSet:
    table = next(table for patterns, table in _TABLES if device.matches(patterns))
    size = max(variant.head_size, variant.value_size)
    for kind in ("half", "float") if variant.is_half else ("float",):
        for (row_kind, largest), tiles in table.items():
            if row_kind == kind and size <= largest:
                return tiles
    raise AssertionError(f"no tiles for head size {size}")
