"""Lines up the narrow windows of a cache's entries, which could not share a slab where they lie."""

import torch

from attnx._core.call import Call
from attnx.backends.chunked._sequences import FEWEST_PER_TILE
from attnx.backends.chunked._slabs import sequences_per_tile

# A contiguous cache's windows must be copied, which only the narrowest repay.
_FEWEST_PER_TILE_IF_COPIED = 64


def with_aligned_windows(call: Call) -> Call:
    """The call without what lies behind each cached sequence's window, if that lets entries run together.

    Without a function only distances enter the scores, and they stay as they are.
    """
    if call.cache_seqlens is None or call.cu_seqlens_q is not None:
        return call
    if call.mods is not None or (left := call.reach[0]) is None:
        return call
    (batch, _, rows, _), capacity = call.query.shape, call.key_capacity
    keys = left + rows
    fewest = _FEWEST_PER_TILE_IF_COPIED if call.block_table is None else FEWEST_PER_TILE
    if 2 * keys > capacity or batch < FEWEST_PER_TILE or sequences_per_tile(call, rows, keys) < fewest:
        return call
    lengths = call.cache_seqlens.clamp(0, capacity)
    starts = (lengths - keys).clamp(min=0)
    if call.block_table is None:
        entries = torch.arange(batch, device=starts.device)[:, None]
        tokens = starts[:, None] + torch.arange(keys, device=starts.device)
        key, value = (x[entries, :, tokens].transpose(1, 2) for x in (call.key, call.value))
        return call._replace(key=key, value=value, cache_seqlens=lengths - starts)
    page_size = call.key.shape[2]
    first = starts // page_size
    # A window may begin at the last key of its first page.
    places = first[:, None] + torch.arange(1 + -(-(keys - 1) // page_size), device=starts.device)
    table = call.block_table.gather(1, places.clamp(max=call.block_table.shape[1] - 1))
    return call._replace(block_table=table, cache_seqlens=lengths - first * page_size)
