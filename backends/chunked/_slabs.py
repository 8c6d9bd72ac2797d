"""Cuts a call of any layout into slabs, a few heads of a few sequences, and those into tiles of query rows.

A tile spans every key that its rows can see, so its softmax is complete and needs no running sums.
"""

import functools
import math
import operator
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.call import Call, accumulator_dtype
from attnx.backends.operands import keeping_shared, without_broadcast, without_padding

# Scores in a tile: what a core's cache holds, or enough to hide a GPU's launches.
CPU_TILE_SIZE = 2**19
GPU_TILE_SIZE = 2**25
# Fewer rows starve the matrix products; more waste work above a causal diagonal.
CPU_TILE_ROWS = (64, 128)
GPU_TILE_ROWS = (64, 1024)
# Below this many scores, looking for a shortcut costs more than it saves.
SMALL_TILE_SIZE = 2**14


class Slab(NamedTuple):
    """A few heads of a few sequences.

    All slices have both ends, and index the call's own tensors, or a paged sequence's keys.
    """

    batch: slice
    rows: slice
    keys: slice
    # Row i stands at key i + offset. A tensor is [B, 1, 1, 1].
    offset: int | Tensor
    sequences: slice  # of 2-D alibi_slopes
    padding: Tensor | None = None  # bool [B or 1, 1, 1, S]
    heads: slice = slice(0, 0)
    kv_heads: slice = slice(0, 0)
    tile_rows: int = 0

    @property
    def row_index(self) -> tuple[slice, slice, slice]:
        """The index of its rows in a [B, H, L, ...] tensor."""
        return self.batch, self.heads, self.rows


class SlabTile(NamedTuple):
    """Some rows of a slab, with the keys that they can see."""

    slab: Slab
    rows: slice
    keys: slice  # may be empty
    mask: Tensor | None = None  # bool, True where visible; it broadcasts to the tile's scores

    @property
    def row_index(self) -> tuple[slice, slice, slice]:
        """The index of its rows in a [B, H, L, ...] tensor."""
        return self.slab.batch, self.slab.heads, self.rows

    @property
    def keys_in_slab(self) -> slice:
        return shifted(self.keys, -self.slab.keys.start)


def length(span: slice) -> int:
    return span.stop - span.start


def shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def clipped(start: int, stop: int, bounds: slice) -> slice:
    start = min(max(start, bounds.start), bounds.stop)
    return slice(start, min(max(stop, start), bounds.stop))


def _pieces(span: slice, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step))


def slabs(call: Call) -> Iterator[Slab]:
    """Slabs that cover every query row once, and no key twice."""
    kv_heads = call.key.shape[1]
    group = call.query.shape[1] // kv_heads
    for whole in _sequences(call):
        if length(whole.rows) == 0:
            continue
        whole = whole._replace(keys=_keys_in_reach(call, whole, whole.rows))
        tile_rows, tile_heads = _tile_shape(call, whole, group)
        for batch in _pieces(whole.batch, _batch_step(call, max(tile_heads // kv_heads, 1))):
            sequences = whole.sequences if call.cu_seqlens_q is not None else batch
            for part in _pieces(slice(0, kv_heads), tile_heads):
                heads = slice(part.start * group, part.stop * group)
                yield whole._replace(
                    batch=batch, sequences=sequences, heads=heads, kv_heads=part, tile_rows=tile_rows
                )


def _tile_shape(call: Call, slab: Slab, group: int) -> tuple[int, int]:
    """How many query rows and key heads a tile takes."""
    size, (fewest, most) = (
        (CPU_TILE_SIZE, CPU_TILE_ROWS) if call.query.is_cpu else (GPU_TILE_SIZE, GPU_TILE_ROWS)
    )
    keys, (left, right) = max(length(slab.keys), 1), call.reach
    if left is not None and right is not None and isinstance(slab.offset, int):
        keys = min(keys, left + right + most)
    rows = min(max(size // (keys * group), -(-fewest // group)), length(slab.rows))
    if call.uses_positions:
        rows = min(rows, most)
    # With few rows, a head's copy of the keys outweighs its scores.
    return rows, max(size // (keys * max(rows * group, call.key.shape[3])), 1)


def _batch_step(call: Call, wanted: int) -> int:
    """How many batch entries a slab takes: at most `wanted`, which share one entry of a grouped term."""
    batch = call.query.shape[0]
    for term in (call.attn_mask, call.bias):
        if term is not None and 1 < term.shape[0] < batch:
            wanted = math.gcd(wanted, batch // term.shape[0])
    return wanted


def _sequences(call: Call) -> Iterator[Slab]:
    """Cut the call into slabs of all heads, wherever the sequences' lengths or offsets differ."""
    batch, _, rows, _ = call.query.shape
    keys, offset, lengths = call.key_capacity, call.q_offset, call.cache_seqlens
    padding = call.attn_mask if call.has_key_padding else None
    whole = Slab(slice(0, batch), slice(0, rows), slice(0, keys), 0, slice(0, batch), padding)
    if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
        # Waiting for the offsets costs a GPU less than the scores between sequences would.
        yield from _packed_on_host(whole, call.cu_seqlens_q, call.cu_seqlens_k, offset)
    elif lengths is not None:
        split_cache = _cached_on_host if reads_freely(lengths) else _cached_on_device
        yield from split_cache(whole, lengths.clamp(0, keys))
    elif not isinstance(offset, Tensor):
        yield whole._replace(offset=keys - rows if offset is None else offset)
    elif reads_freely(offset):
        for entry, own in enumerate(offset.expand(batch).tolist()):
            yield whole._replace(batch=slice(entry, entry + 1), offset=own)
    else:
        yield whole._replace(offset=offset.long()[:, None, None, None])


def reads_freely(x: Tensor) -> bool:
    """Whether the host can read the tensor's values without waiting for a device."""
    return x.is_cpu


def _cached_on_host(whole: Slab, lengths: Tensor) -> Iterator[Slab]:
    for entry, used in enumerate(lengths.tolist()):
        yield whole._replace(
            batch=slice(entry, entry + 1), keys=slice(0, used), offset=used - whole.rows.stop
        )


def _cached_on_device(whole: Slab, lengths: Tensor) -> Iterator[Slab]:
    used = lengths.long()[:, None, None, None]
    in_use = torch.arange(whole.keys.stop, device=used.device) < used
    yield whole._replace(offset=used - whole.rows.stop, padding=in_use)


def _packed_on_host(whole: Slab, cu_q: Tensor, cu_k: Tensor, offset: int | Tensor | None) -> Iterator[Slab]:
    assert not isinstance(offset, Tensor)
    # Rising and within the tensors, whatever the offsets hold.
    row_ends, key_ends = (
        list(accumulate((min(end, span.stop) for end in cu[1:].tolist()), max, initial=0))
        for cu, span in ((cu_q, whole.rows), (cu_k, whole.keys))
    )
    for index, (rows, keys) in enumerate(zip(pairwise(row_ends), pairwise(key_ends), strict=True)):
        own = keys[1] - rows[1] if offset is None else keys[0] - rows[0] + offset
        yield Slab(whole.batch, slice(*rows), slice(*keys), own, slice(index, index + 1))
    yield Slab(whole.batch, slice(row_ends[-1], whole.rows.stop), slice(0, 0), 0, slice(0, 1))


def _keys_in_reach(call: Call, slab: Slab, rows: slice) -> slice:
    if not isinstance(slab.offset, int):
        return slab.keys
    left, right = call.reach
    start = slab.keys.start if left is None else rows.start + slab.offset - left
    stop = slab.keys.stop if right is None else rows.stop + slab.offset + right
    return clipped(start, stop, slab.keys)


def tiles(call: Call, slab: Slab) -> Iterator[SlabTile]:
    mask = slab.padding if call.attn_mask is None else call.attn_mask
    mask = without_broadcast(mask) if mask is not None and mask.dtype == torch.bool else None
    for rows in _pieces(slab.rows, slab.tile_rows):
        tile = SlabTile(slab, rows, _keys_in_reach(call, slab, rows))
        yield tile if mask is None else _masked(tile, term_part(call, mask, tile))


def _masked(tile: SlabTile, mask: Tensor) -> SlabTile:
    """The tile under `mask`, less the keys at either end that it hides from every row."""
    scores = math.prod(map(length, (*tile.row_index, tile.keys)))
    if scores < SMALL_TILE_SIZE or mask.shape[3] == 1 or not reads_freely(mask):
        return tile._replace(mask=mask)
    seen = mask.view(torch.uint8).amax((0, 1, 2)).nonzero()
    if seen.numel() == 0:
        return tile._replace(keys=slice(tile.keys.start, tile.keys.start))
    span = slice(int(seen[0]), int(seen[-1]) + 1)
    mask = mask[..., span]
    hides_nothing = bool(mask.view(torch.uint8).amin())
    return tile._replace(keys=shifted(span, tile.keys.start), mask=None if hides_nothing else mask)


def term_part(call: Call, term: Tensor, tile: SlabTile) -> Tensor:
    """The view of a mask, a bias or its gradient that broadcasts to the tile's scores."""
    batch, heads, rows = tile.row_index
    shared_by = call.query.shape[0] // term.shape[0]
    entries = slice(batch.start // shared_by, (batch.stop - 1) // shared_by + 1)
    spans = zip(term.shape[1:], (heads, rows, tile.keys), strict=True)
    return term[(entries, *(slice(min(length(span), 1)) if size == 1 else span for size, span in spans))]


def load_keys(call: Call, slab: Slab, keys: Tensor) -> Tensor:
    """The slab's keys or values as [entries * key heads, keys, size], in the accumulator dtype."""
    if call.block_table is None:
        part = keys[slab.batch, slab.kv_heads, slab.keys]
    else:
        page_size = keys.shape[2]
        first, stop = slab.keys.start // page_size, -(-slab.keys.stop // page_size)
        pages = call.block_table[slab.batch, first:stop].long().clamp(0, keys.shape[0] - 1)
        part = keys[:, slab.kv_heads][pages].transpose(1, 2).flatten(2, 3)
        part = part[:, :, shifted(slab.keys, -first * page_size)]
    if (is_seen := _seen_keys(call, slab)) is not None:
        part = without_padding(part, is_seen)
    return keeping_shared(part, lambda x: x.to(accumulator_dtype(x.dtype))).flatten(0, 1)


def _seen_keys(call: Call, slab: Slab) -> Tensor | None:
    """Which of the slab's keys some row of their sequence sees: bool [entries or 1, 1, 1, keys], or None."""
    whole = SlabTile(slab, slab.rows, slab.keys)
    is_seen = None if slab.padding is None else term_part(call, slab.padding, whole)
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
