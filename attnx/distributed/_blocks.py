"""Cuts a step of the ring into the fewest and plainest attention calls."""

from typing import NamedTuple

from attnx._core.call import Call
from attnx._core.scalars import Window
from attnx.distributed._layout import Layout


class Block(NamedTuple):
    """Some of a rank's queries against some of the visiting keys."""

    rows: slice
    keys: slice
    q_offset: int = 0
    is_causal: bool = False
    window: Window | None = None


def blocks(call: Call, layout: Layout, rank: int, source: int) -> list[Block]:
    """What the queries of `rank` see of the keys of `source`. `call` holds one rank's slices."""
    rows, keys = call.query.shape[2], call.key.shape[2]
    has_distance_term = call.alibi_slopes is not None or call.relative_bias is not None
    if source == rank and rows == keys and call.window is None and not has_distance_term:
        # A slice ascends, so its own order decides causality even across the gap between its chunks.
        return [Block(slice(0, rows), slice(0, keys), is_causal=call.is_causal)]
    pairs = (
        _visible(call.reach, row_span, key_span, first_row - first_key)
        for row_span, first_row in _chunks(layout, rank, rows)
        for key_span, first_key in _chunks(layout, source, keys)
    )
    found = [block for block in pairs if block is not None]
    if not found or has_distance_term or any(block.is_causal or block.window for block in found):
        return found
    return _joined(found)


def _chunks(layout: Layout, rank: int, length: int) -> list[tuple[slice, int]]:
    """Where each chunk lies in the rank's slice, and its first position in the whole sequence."""
    size = length // layout.chunks_per_rank
    return [(slice(i * size, (i + 1) * size), chunk * size) for i, chunk in enumerate(layout.chunks(rank))]


def _length(span: slice) -> int:
    return span.stop - span.start


def _visible(reach: Window, rows: slice, keys: slice, offset: int) -> Block | None:
    """The block of these rows and keys, or None if `reach` hides all of it.

    It keeps only the bounds that cut through it.
    """
    left, right = reach
    lowest, highest = 1 - _length(rows) - offset, _length(keys) - 1 - offset
    if (left is not None and highest < -left) or (right is not None and lowest > right):
        return None
    left = left if left is not None and lowest < -left else None
    right = right if right is not None and highest > right else None
    window = (left, right or None)
    return Block(rows, keys, offset, right == 0, None if window == (None, None) else window)


def _joined(whole: list[Block]) -> list[Block]:
    """Wholly visible blocks, in ascending order, as one if they fill a rectangle."""
    rows = slice(whole[0].rows.start, whole[-1].rows.stop)
    keys = slice(min(block.keys.start for block in whole), max(block.keys.stop for block in whole))
    area = sum(_length(block.rows) * _length(block.keys) for block in whole)
    return [Block(rows, keys)] if area == _length(rows) * _length(keys) else whole
