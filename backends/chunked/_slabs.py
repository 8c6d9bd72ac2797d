"""Cuts a call's sequences into slabs, a few heads of a few sequences, and those into tiles of query rows.

A tile spans every key that its rows can see, so its softmax is complete and needs no running sums.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.call import Call, accumulator_dtype
from attnx._mods import evaluation
from attnx.backends.operands import without_broadcast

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
    heads: slice = slice(0, 0)
    kv_heads: slice = slice(0, 0)
    tile_rows: int = 0
    first_key: int = 0  # of its sequences, from which a function's positions count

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


def reads_freely(x: Tensor) -> bool:
    """Whether the host can read the tensor's values without waiting for a device."""
    return x.is_cpu


def _tile_size(call: Call) -> int:
    return CPU_TILE_SIZE if call.query.is_cpu else GPU_TILE_SIZE


def sequences_per_tile(call: Call, rows: int, keys: int) -> int:
    """How many whole sequences of these lengths a tile has room for. It may be none."""
    (_, heads, _, size), kv_heads = call.query.shape, call.key.shape[1]
    return _tile_size(call) // max(heads * rows * max(keys, size), kv_heads * keys * size)


def slabs(call: Call, wholes: Iterable[Slab], most_scores: int = GPU_TILE_SIZE) -> Iterator[Slab]:
    """Slabs of all heads, cut into slabs whose tiles have the right size."""
    kv_heads = call.key.shape[1]
    group = call.query.shape[1] // kv_heads
    for whole in wholes:
        if length(whole.rows) == 0:
            continue
        whole = whole._replace(keys=_keys_in_reach(call, whole, whole.rows))
        tile_rows, tile_heads = _tile_shape(call, whole, group, min(_tile_size(call), most_scores))
        for batch in _pieces(whole.batch, max(tile_heads // kv_heads, 1)):
            sequences = whole.sequences if call.cu_seqlens_q is not None else batch
            for part in _pieces(slice(0, kv_heads), tile_heads):
                heads = slice(part.start * group, part.stop * group)
                yield whole._replace(
                    batch=batch, sequences=sequences, heads=heads, kv_heads=part, tile_rows=tile_rows
                )


def _tile_shape(call: Call, slab: Slab, group: int, size: int) -> tuple[int, int]:
    """How many query rows and key heads a tile takes."""
    fewest, most = CPU_TILE_ROWS if call.query.is_cpu else GPU_TILE_ROWS
    keys, (left, right) = max(length(slab.keys), 1), call.reach
    if left is not None and right is not None and isinstance(slab.offset, int):
        keys = min(keys, left + right + most)
    if call.relative_bias is not None and isinstance(slab.offset, Tensor) and not reads_freely(slab.offset):
        keys = max(keys, call.relative_bias.shape[1])  # its gradient then takes that many entries a row
    rows = min(max(size // (keys * group), -(-fewest // group)), length(slab.rows))
    if call.uses_positions:
        rows = min(rows, most)
    # With few rows, a head's copy of the keys outweighs its scores.
    return rows, max(size // (keys * max(rows * group, call.key.shape[3])), 1)


def _keys_in_reach(call: Call, slab: Slab, rows: slice) -> slice:
    if not isinstance(slab.offset, int):
        return slab.keys
    left, right = call.reach
    start = slab.keys.start if left is None else rows.start + slab.offset - left
    stop = slab.keys.stop if right is None else rows.stop + slab.offset + right
    return clipped(start, stop, slab.keys)


def tiles(call: Call, slab: Slab) -> Iterator[SlabTile]:
    mask = call.attn_mask
    mask = without_broadcast(mask) if mask is not None and mask.dtype == torch.bool else None
    for rows in _pieces(slab.rows, slab.tile_rows):
        tile = SlabTile(slab, rows, _keys_in_reach(call, slab, rows))
        shown = None if call.mods is None else evaluation.visibility(call.mods, pairs_of(call, tile))
        if mask is not None:
            own: Tensor | None = term_part(call, mask, tile)
        else:  # causality hides a cache's unused rows by itself
            own = None if call.is_causal else keys_in_use(call, tile)
        if shown is not None:
            yield _masked(tile, shown if own is None else shown & own)
        else:
            yield tile._replace(mask=own) if mask is None or own is None else _masked(tile, own)


def pairs_of(call: Call, tile: SlabTile) -> evaluation.Pairs:
    """What the call's functions are given for a tile."""
    slab = tile.slab
    spans = slab.sequences, slab.heads, tile.rows, shifted(tile.keys, -slab.first_key)
    batch, head, row, key = (
        evaluation.along(axis, span, call.query.device) for axis, span in enumerate(spans)
    )
    offset = slab.offset if isinstance(slab.offset, int) else term_part(call, slab.offset, tile)
    query = (row + (offset - slab.first_key)).int()
    return evaluation.Pairs(
        batch, head, query, row, key, call.key.shape[2], accumulator_dtype(call.query.dtype)
    )


def keys_in_use(call: Call, tile: SlabTile) -> Tensor | None:
    """Which of the tile's keys are no padding or unused rows: bool [entries or 1, 1, 1, keys], or None."""
    if call.attn_mask is not None and call.has_key_padding:
        return term_part(call, call.attn_mask, tile)
    if call.cache_seqlens is None or isinstance(tile.slab.offset, int):
        return None
    keys = torch.arange(tile.keys.start, tile.keys.stop, device=call.query.device)
    return keys < term_part(call, tile.slab.offset, tile) + call.query.shape[2]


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
    """The part of a mask or a bias that broadcasts to the tile's scores."""
    batch, shared_by = tile.slab.batch, call.query.shape[0] // term.shape[0]
    part = _term_view(term, tile, batch, shared_by)
    if part.shape[0] in (1, length(batch)):
        return part
    entries = torch.arange(batch.start, batch.stop, device=term.device)
    return part.index_select(0, entries // shared_by - batch.start // shared_by)


def add_to_term(call: Call, d_term: Tensor, tile: SlabTile, d_scores: Tensor) -> None:
    """Add a tile's share to a term's gradient, by sums: a scatter has no fixed order on a GPU."""
    batch, shared_by = tile.slab.batch, call.query.shape[0] // d_term.shape[0]
    whole_groups = clipped(batch.start + -batch.start % shared_by, batch.stop - batch.stop % shared_by, batch)
    for entries in (
        slice(batch.start, whole_groups.start),
        whole_groups,
        slice(whole_groups.stop, batch.stop),
    ):
        if length(entries):
            part = _term_view(d_term, tile, entries, shared_by).unsqueeze(1)
            by_group = d_scores[shifted(entries, -batch.start)].unflatten(0, (part.shape[0], -1))
            part.add_(by_group.sum_to_size(part.shape))


def _term_view(term: Tensor, tile: SlabTile, batch: slice, shared_by: int) -> Tensor:
    """The term for the tile's heads, rows and keys, with one entry for each group that `batch` touches."""
    groups = slice(batch.start // shared_by, (batch.stop - 1) // shared_by + 1)
    spans = zip(term.shape[1:], (tile.slab.heads, tile.rows, tile.keys), strict=True)
    return term[(groups, *(slice(min(length(span), 1)) if size == 1 else span for size, span in spans))]
