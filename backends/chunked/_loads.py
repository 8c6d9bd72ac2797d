"""Loads a slab's keys and values, and clears those that no row sees: no weight cancels a NaN."""

import functools
import operator

import torch
from torch import Tensor

from attnx._core.call import Call, accumulator_dtype
from attnx.backends.caches import true_values
from attnx.backends.chunked._slabs import Slab, SlabTile, keys_in_use, shifted, term_part
from attnx.backends.operands import keeping_shared, without_broadcast

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def load_keys(call: Call, slab: Slab, name: str, is_seen: Tensor | None = None) -> Tensor:
    """The slab's "key" or "value" as [entries * key heads, keys, size], in the accumulator dtype.

    With `is_seen`, from `seen_keys`, the others are zeros.
    """
    keys, entries = getattr(call, name), slab.batch if call.cache_seqlens is None else slab.sequences
    if call.block_table is None:
        part = keys[entries, slab.kv_heads, slab.keys]
    else:
        part = _from_pages(slab, keys, call.block_table[entries])
    part = true_values(part, call.scale_of(name), slab.kv_heads)
    if is_seen is not None:
        is_key = without_broadcast(is_seen).transpose(2, 3)
        part = keeping_shared(part, lambda x: zero_unless(is_key, x))
    return keeping_shared(part, lambda x: x.to(accumulator_dtype(x.dtype))).flatten(0, 1)


def _from_pages(slab: Slab, cache: Tensor, table: Tensor) -> Tensor:
    count, heads, page_size, _ = cache.shape
    first, stop = slab.keys.start // page_size, -(-slab.keys.stop // page_size)
    pages = table[:, first:stop].long().clamp(0, count - 1)
    if stop - first > 1 and cache.stride(0) == heads * cache.stride(1):
        # Taking each head's pages in turn spares a second copy.
        own_heads = torch.arange(slab.kv_heads.start, slab.kv_heads.stop, device=pages.device)
        part = _select(cache.flatten(0, 1), pages[:, None] * heads + own_heads[:, None])
    else:
        part = _select(cache[:, slab.kv_heads], pages).transpose(1, 2)
    return part.flatten(2, 3)[:, :, shifted(slab.keys, -first * page_size)]


def _select(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, which takes up to four times as long on a CPU."""
    return x.index_select(0, index.flatten()).view(*index.shape, *x.shape[1:])


def zero_unless(is_kept: Tensor, x: Tensor) -> Tensor:
    """A copy of `x` with zeros where `is_kept` is False, whatever it holds there."""
    if not x.is_cpu:
        return torch.where(is_kept, x, 0)
    # torch.where branches on each element, and takes several times as long.
    bits = _INTEGER_OF_SIZE[x.itemsize]
    return x.view(bits).mul(is_kept).view(x.dtype)


def seen_keys(call: Call, slab: Slab) -> Tensor | None:
    """Which of the slab's keys some row of their sequence sees: bool [entries or 1, 1, 1, keys], or None."""
    whole = SlabTile(slab, slab.rows, slab.keys)
    is_seen = keys_in_use(call, whole)
    left, right = call.reach
    if isinstance(slab.offset, int) or (left is None and right is None):
        return is_seen  # with an int offset the slab's keys end where its reach does
    keys = torch.arange(slab.keys.start, slab.keys.stop, device=slab.offset.device)
    keys = keys - term_part(call, slab.offset, whole)  # counted like the rows
    bounds = [] if is_seen is None else [is_seen]
    if left is not None:
        bounds.append(keys >= slab.rows.start - left)
    if right is not None:
        bounds.append(keys < slab.rows.stop + right)
    return functools.reduce(operator.and_, bounds)
