"""Finds which batch entries of a dense or cached call run together, and on which keys."""

from collections.abc import Iterator

from torch import Tensor

from attnx._core.call import Call
from attnx.backends.chunked import _slabs
from attnx.backends.chunked._slabs import Slab, clipped, length

# Where a tile holds fewer sequences, filling them up to one length costs more than the steps that it saves.
FEWEST_PER_TILE = 4


def whole_slabs(call: Call) -> Iterator[Slab]:
    """Slabs of all heads that cover every batch entry once."""
    batch, _, rows, _ = call.query.shape
    keys, offset = call.key_capacity, call.q_offset
    if call.cache_seqlens is not None:
        offset = call.cache_seqlens.clamp(0, keys) - rows
    whole = Slab(slice(0, batch), slice(0, rows), slice(0, keys), 0, slice(0, batch))
    if not isinstance(offset, Tensor):
        yield whole._replace(offset=keys - rows if offset is None else offset)
        return
    whole = whole._replace(offset=offset.long()[:, None, None, None])
    if _slabs.reads_freely(offset):
        yield from _neighbours(call, whole, offset.expand(batch).tolist())
    else:
        yield whole


def _neighbours(call: Call, slab: Slab, offsets: list[int]) -> Iterator[Slab]:
    """The slab, halved until its entries have one offset, or fit a tile with all the keys that they see.

    So short entries share their steps without being moved, and a long one costs its neighbours nothing.
    """
    batch, rows, (left, right) = slab.batch, length(slab.rows), call.reach
    lowest, highest = min(offsets[batch]), max(offsets[batch])
    keys = slab.keys if call.cache_seqlens is None else slice(0, highest + rows)
    if lowest == highest:
        yield slab._replace(keys=keys, offset=lowest)
        return
    start = keys.start if left is None else lowest - left
    keys = clipped(start, keys.stop if right is None else highest + rows + right, keys)
    if _slabs.sequences_per_tile(call, rows, length(keys)) >= max(length(batch), FEWEST_PER_TILE):
        yield slab._replace(keys=keys)
        return
    middle = (batch.start + batch.stop) // 2
    for half in (slice(batch.start, middle), slice(middle, batch.stop)):
        yield from _neighbours(call, slab._replace(batch=half), offsets)
