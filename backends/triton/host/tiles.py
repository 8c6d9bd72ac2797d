"""Tile sizes by architecture. Nothing is tuned at run time.

Hopper's table comes from timings on an H100 (benchmarks/tune_tiles.py). The others hold the largest tiles that
compile with few spills or none (benchmarks/resources.py), and have not been timed.
"""
# ruff: noqa: E501

from typing import Any, NamedTuple

from attnx._core.device import Device
from attnx.backends.triton.kernels.arguments import Variant
from attnx.backends.triton.runtime.plan import Tiles


class TileSet(NamedTuple):
    """The tiles of each kernel."""

    forward: Tiles
    query_gradients: Tiles
    key_gradients: Tiles
    bias_gradients: Tiles
    decode: Tiles
    crowded_decode: Tiles | None = None  # for so many programs that each processor should run several
    ragged_forward: Tiles | None = None  # for a term whose unaligned rows are slow to load
    # For kernels/stored_scores.py: square tiles for the scores, and for the sums that side by one step.
    stored: tuple[Tiles, Tiles] | None = None
    tall_forward: Tiles | None = None  # for so many queries that little of a taller tile stays empty


def _row(*tiles: tuple[Any, ...]) -> TileSet:
    fields: list[Any] = [Tiles(*entry) for entry in tiles]
    return TileSet(*fields)


def _derivative_row(tangent: tuple[Any, ...], *backward: tuple[Any, ...]) -> TileSet:
    """The tangent's kernel stands in the forward's place, and takes no chunk. Nothing decodes."""
    return _row(tangent, *backward, tangent)


def _storing(row: TileSet, side: int, step: int, strips: int) -> TileSet:
    """The row with a backward that stores its scores, with the warps, stages and chunk of its forward."""
    scoring = row.forward._replace(queries=side, keys=side, strips=1)
    return row._replace(stored=(scoring, scoring._replace(keys=step, strips=strips)))


def _wide(queries: int, keys: int, warps: int, stages: int, chunk: int, strips: int = 1) -> Tiles:
    """Tiles for heads that are too large to hold. A step's kernels need one chunk, to round a score alike."""
    return Tiles(queries, keys, warps, stages, 255, False, chunk, strips)


# A row serves its kind and those before it. A plain call is in 16 bits, and has no mask and no bias.
_KINDS = ("plain", "half", "float")
Table = dict[tuple[str, int], TileSet]

# fmt: off
_HOPPER: Table = {
    ("plain", 32):  _row((64, 64, 4, 2, 128), (64, 32, 4, 3, 128), (64, 64, 4, 3, 0, True), (64, 64, 4, 2, 168), (16, 128, 4, 3), (16, 32, 1, 3)),
    ("plain", 64):  _row((64, 64, 4, 2, 128), (64, 32, 4, 3, 128), (32, 64, 4, 3, 168), (64, 64, 4, 2), (16, 128, 4, 3), (16, 32, 1, 3)),
    ("half", 32):   _row((64, 64, 4, 2, 128), (64, 32, 4, 3, 128), (64, 64, 4, 3, 0, True), (64, 64, 4, 2, 168), (16, 128, 4, 3), (16, 32, 1, 3), (64, 64, 4, 2, 168))._replace(tall_forward=Tiles(128, 32, 4, 3, 168)),
    ("half", 64):   _row((64, 64, 4, 3, 168), (64, 32, 4, 3, 128), (64, 64, 4, 3, 0, True), (64, 64, 4, 2), (16, 128, 4, 3), (16, 32, 1, 3)),
    ("half", 96):   _row((128, 64, 8, 3), (128, 64, 8, 3), (32, 64, 4, 3), (64, 64, 4, 2), (16, 128, 4, 3), (16, 64, 2, 3), (64, 32, 4, 2, 128)),
    ("half", 128):  _row((128, 64, 8, 3), (128, 64, 8, 3), (32, 64, 4, 3), (64, 64, 4, 2), (16, 128, 4, 3), (16, 64, 2, 3), (64, 32, 4, 2, 168)),
    ("half", 160):  _row((128, 64, 8, 2), (128, 32, 8, 3), (32, 128, 8, 2), (64, 32, 4, 2), (16, 32, 4, 3)),
    ("half", 192):  _row((128, 64, 8, 2), (128, 32, 8, 3), (64, 32, 4, 2, 0, True), (64, 32, 4, 2), (16, 32, 4, 3)),
    ("half", 256):  _row((128, 64, 8, 2), (128, 32, 8, 3), (128, 64, 8, 1, 0, True), (64, 32, 4, 2), (16, 32, 4, 3)),
    ("float", 64):  _row((128, 64, 8, 2), (64, 32, 4, 2), (32, 64, 4, 2), (64, 32, 4, 1, 255), (16, 32, 4, 2)),
    # Without a stated cap, ptxas gives some of these 32 registers, and they spill thousands.
    ("float", 96):  _row((128, 64, 8, 1, 255), (128, 32, 8, 1, 255), (16, 64, 4, 2, 255), (64, 32, 4, 1, 255), (16, 32, 4, 2)),
    ("float", 128): _row((128, 64, 8, 1, 255), (128, 32, 8, 1, 255), (32, 32, 4, 2, 255), (64, 32, 4, 1, 255), (16, 32, 4, 2)),
    ("float", 192): _row(_wide(128, 64, 8, 3, 32, 2), _wide(128, 64, 8, 3, 32, 2), _wide(64, 64, 4, 3, 32, 3), _wide(64, 64, 4, 3, 32), (16, 16, 4, 1, 255)),
    ("float", 256): _row(_wide(128, 64, 8, 3, 32, 2), _wide(128, 64, 8, 3, 32, 2), _wide(64, 64, 4, 3, 32, 4), _wide(64, 64, 4, 3, 32), (16, 16, 4, 1, 255)),
    ("half", 576):  _storing(_row(_wide(128, 128, 8, 3, 64, 2), _wide(128, 64, 8, 3, 64, 2), _wide(64, 128, 8, 3, 64, 4), _wide(64, 64, 4, 3, 64), (16, 32, 4, 3)), 128, 64, 2),
    ("float", 576): _storing(_row(_wide(128, 64, 8, 3, 32, 4), _wide(128, 64, 8, 3, 32, 4), _wide(64, 64, 4, 3, 32, 8), _wide(64, 64, 4, 3, 32), _wide(16, 32, 4, 2, 32, 2)), 128, 32, 4),
}
_BLACKWELL: Table = {
    ("half", 64):   _row((128, 64, 4, 2), (128, 32, 8, 2), (32, 128, 8, 2), (64, 64, 4, 2), (16, 64, 4, 3)),
    ("half", 128):  _row((128, 64, 8, 2), (128, 32, 8, 2), (32, 32, 4, 2), (64, 64, 4, 2), (16, 64, 4, 3)),
    ("half", 256):  _row((128, 32, 8, 2), (128, 32, 8, 2), (16, 32, 4, 2), (32, 32, 4, 2), (16, 32, 4, 2)),
    ("float", 64):  _row((32, 32, 4, 2), (32, 16, 4, 2), (16, 32, 4, 2), (16, 16, 4, 2), (16, 32, 4, 2)),
    ("float", 256): _row((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("half", 576):  _storing(_row(_wide(64, 32, 4, 2, 64, 2), _wide(64, 32, 4, 2, 64, 4), _wide(32, 64, 4, 2, 64, 8), _wide(32, 32, 4, 2, 64), (16, 16, 4, 1)), 64, 32, 4),
    ("float", 576): _storing(_row(_wide(32, 32, 4, 2, 32, 4), _wide(32, 32, 4, 2, 32, 4), _wide(32, 32, 4, 2, 32, 8), _wide(32, 32, 4, 2, 32), _wide(16, 32, 4, 2, 32, 4)), 32, 32, 4),
}
# Within 99 KiB, for Ampere, Ada and the Blackwell of sm_120, which all multiply in registers.
_AMPERE: Table = {
    ("half", 64):   _row((128, 64, 4, 2), (128, 32, 8, 2), (32, 128, 8, 2), (64, 64, 4, 2), (16, 64, 4, 3)),
    ("half", 128):  _row((128, 64, 8, 2), (128, 32, 8, 2), (32, 128, 8, 2), (32, 32, 4, 2), (16, 64, 4, 2)),
    ("half", 256):  _row((64, 16, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2), (16, 16, 4, 2), (16, 32, 4, 2)),
    ("float", 64):  _row((128, 32, 8, 2), (64, 32, 4, 2), (16, 64, 4, 2), (16, 16, 4, 2), (16, 32, 4, 2)),
    ("float", 256): _row((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("half", 576):  _storing(_row(_wide(64, 32, 4, 2, 64, 2), _wide(64, 32, 4, 2, 64, 4), _wide(32, 64, 4, 2, 64, 8), _wide(32, 32, 4, 2, 64), (16, 16, 4, 1)), 64, 32, 4),
    ("float", 576): _storing(_row(_wide(32, 32, 4, 2, 32, 4), _wide(32, 32, 4, 2, 32, 4), _wide(32, 32, 4, 2, 32, 8), _wide(32, 32, 4, 2, 32), _wide(16, 32, 4, 2, 32, 4)), 32, 32, 4),
}
# Triton does not use Turing's tensor cores, and its plain products unroll into registers.
_TURING: Table = {
    ("half", 64):   _row((32, 32, 8, 1), (32, 16, 8, 1), (16, 32, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("float", 128): _row((32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
_CDNA: Table = {
    ("half", 64):   _row((128, 64, 4, 1), (128, 32, 8, 1), (32, 128, 8, 1), (64, 64, 4, 1), (16, 64, 4, 1)),
    ("half", 128):  _row((128, 64, 4, 1), (128, 32, 8, 1), (32, 64, 4, 1), (64, 64, 4, 1), (16, 64, 4, 1)),
    ("half", 256):  _row((64, 32, 4, 1), (64, 32, 4, 1), (16, 64, 4, 1), (32, 32, 4, 1), (16, 32, 4, 1)),
    ("float", 64):  _row((128, 64, 8, 1), (64, 32, 4, 1), (32, 64, 4, 1), (32, 32, 4, 1), (16, 32, 4, 1)),
    ("float", 256): _row((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    ("half", 576):  _storing(_row(_wide(64, 32, 4, 1, 64, 2), _wide(64, 32, 4, 1, 64, 4), _wide(32, 64, 4, 1, 64, 8), _wide(32, 32, 4, 1, 64), (16, 16, 4, 1)), 64, 32, 4),
    ("float", 576): _storing(_row(_wide(32, 32, 4, 1, 32, 4), _wide(32, 32, 4, 1, 32, 4), _wide(32, 32, 4, 1, 32, 8), _wide(32, 32, 4, 1, 32), _wide(16, 32, 4, 1, 32, 4)), 32, 32, 4),
}
_RDNA: Table = {
    ("half", 64):   _row((64, 32, 4, 1), (64, 16, 4, 1), (16, 32, 4, 1), (32, 32, 4, 1), (16, 32, 4, 1)),
    ("half", 128):  _row((64, 16, 4, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("float", 256): _row((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("float", 576): _storing(_row(_wide(32, 32, 4, 1, 32, 4), _wide(32, 32, 4, 1, 32, 4), _wide(32, 32, 4, 1, 32, 8), _wide(32, 32, 4, 1, 32), _wide(16, 32, 4, 1, 32, 4)), 32, 32, 4),
}
# Small, so that short test sequences have hidden, interior and edge tiles.
_INTERPRETER: Table = {
    ("half", 256):  _row((32, 16, 1, 1), (32, 16, 1, 1), (16, 32, 1, 1), (16, 16, 1, 1), (16, 16, 1, 1)),
    ("float", 64):  _row((32, 16, 1, 1), (32, 16, 1, 1), (16, 32, 1, 1), (16, 16, 1, 1), (16, 16, 1, 1)),
    ("float", 256): _row(_wide(32, 16, 1, 1, 64, 2), _wide(32, 16, 1, 1, 64, 2), _wide(16, 32, 1, 1, 64, 3), _wide(16, 16, 1, 1, 64), (16, 16, 1, 1)),
    ("float", 576): _storing(_row(_wide(32, 16, 1, 1, 256, 2), _wide(32, 16, 1, 1, 256, 2), _wide(16, 32, 1, 1, 256, 2), _wide(16, 16, 1, 1, 256), (16, 16, 1, 1)), 16, 16, 2),
}

# For tangents and second derivatives, which hold twice the rows. Hopper's come from timings on an H200.
_HOPPER_DERIVATIVES: Table = {
    ("half", 64):   _derivative_row((64, 64, 4, 3), (128, 64, 8, 3), (64, 64, 4, 2, 0, True), (64, 32, 4, 2)),
    ("half", 128):  _derivative_row((128, 32, 8, 3), (128, 32, 8, 3), (32, 128, 8, 3), (64, 32, 4, 1)),
    ("float", 64):  _derivative_row((128, 32, 8, 1, 255), (64, 32, 4, 1, 255), (32, 64, 4, 1, 255), (32, 32, 4, 1, 255)),
    ("float", 128): _derivative_row((64, 16, 4, 1, 255), _wide(128, 64, 8, 3, 32), _wide(32, 64, 4, 3, 32), _wide(64, 32, 4, 2, 32)),
}
_DERIVATIVES: Table = {
    ("half", 64):   _derivative_row((64, 32, 4, 1), (64, 16, 4, 1), (16, 32, 4, 1), (32, 32, 4, 1)),
    ("half", 128):  _derivative_row((32, 16, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    ("float", 128): _derivative_row((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
_INTERPRETER_DERIVATIVES: Table = {
    ("float", 64):  _INTERPRETER["float", 64],
    ("float", 128): _derivative_row((32, 16, 1, 1), _wide(32, 16, 1, 1, 64), _wide(16, 32, 1, 1, 64), _wide(16, 16, 1, 1, 64)),
}
# fmt: on

_TABLES = (
    (("cpu",), _INTERPRETER),
    (("sm_75",), _TURING),
    (("sm_9?",), _HOPPER),
    (("sm_1[01]?",), _BLACKWELL),
    (("cuda",), _AMPERE),
    (("RDNA*",), _RDNA),
    (("rocm",), _CDNA),
)


def table_for(device: Device) -> Table:
    return next(table for patterns, table in _TABLES if device.matches(patterns))


def for_queries(tiles: TileSet, rows: int) -> TileSet:
    """The tiles, cut down along the queries if the call's rows would leave them mostly empty, or taller."""
    if tiles.tall_forward is not None and rows > 2 * tiles.tall_forward.queries:
        return tiles._replace(forward=tiles.tall_forward)
    if rows <= tiles.decode.queries and not tiles.forward.chunk:
        narrow = tiles.crowded_decode or tiles.decode
        over_keys = tiles.key_gradients._replace(queries=narrow.queries, stages=1)
        return tiles._replace(forward=narrow, query_gradients=narrow, key_gradients=over_keys)

    def cut(own: Tiles) -> Tiles:
        return own._replace(queries=64, warps=4) if rows <= 64 < own.queries else own

    return tiles._replace(forward=cut(tiles.forward), query_gradients=cut(tiles.query_gradients))


def for_costly_mod(tiles: TileSet) -> TileSet:
    """The tiles, cut down so that each thread has few scores and may use all its registers."""

    def cut(own: Tiles, side: str) -> Tiles:
        sizes: dict[str, Any] = {side: min(getattr(own, side), 32)}
        return own._replace(registers=255 if own.registers else 0, **sizes)

    found = TileSet(
        cut(tiles.forward, "keys"),
        cut(tiles.query_gradients, "keys"),
        cut(tiles.key_gradients, "queries"),
        cut(tiles.bias_gradients, "keys"),
        cut(tiles.decode, "keys"),
    )
    if tiles.stored is None:
        return found
    scoring, summing = tiles.stored
    return _storing(found, min(scoring.queries, 64), summing.keys, summing.strips)


def derivative_tiles(device: Device, variant: Variant) -> TileSet:
    """The tiles of the tangent's kernel, as `forward`, and of the backward's when they have a direction."""
    on_gpu = _HOPPER_DERIVATIVES if table_for(device) is _HOPPER else _DERIVATIVES
    return _row_for(on_gpu if device.is_gpu else _INTERPRETER_DERIVATIVES, variant)


def choose_tiles(device: Device, variant: Variant) -> TileSet:
    tiles = _row_for(table_for(device), variant)
    if not variant.page_size or tiles.forward.chunk:
        return tiles
    # Triton spends half of the stages ahead on the pages' numbers.
    return tiles._replace(forward=tiles.forward._replace(stages=2 * tiles.forward.stages - 1))


def _row_for(table: Table, variant: Variant) -> TileSet:
    size = max(variant.head_size, variant.value_size)
    if variant.is_half and 128 < size <= 256:  # there the registers go to the sums of both gradients
        size = max((variant.head_size + variant.value_size) // 2, 129)
    is_plain = not (variant.natural_units or variant.mask_layout or variant.mask_mod)
    is_ragged = variant.mask_layout == "rows" or (variant.has_bias and variant.bias_vector == 1)
    for kind in _KINDS[0 if is_plain else 1 :] if variant.is_half else _KINDS[2:]:
        for (row_kind, largest), tiles in table.items():
            if row_kind == kind and size <= largest:
                return (
                    tiles._replace(forward=tiles.ragged_forward, tall_forward=None)
                    if is_ragged and tiles.ragged_forward
                    else tiles
                )
    raise AssertionError(f"no tiles for head size {size}")
