"""The terms that depend on the distance from query to key, on scores [entries, heads, rows, keys]."""

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx.backends.chunked import _slabs
from attnx.backends.chunked._slabs import SMALL_TILE_SIZE, SlabTile, clipped, length, shifted, term_part

_BITS = {torch.float32: (torch.int32, -(2**23)), torch.float64: (torch.int64, -(2**52))}  # of -inf


def hide(scores: Tensor, visible: Tensor) -> None:
    """Set the scores to -inf where `visible` is False, whatever they hold."""
    if scores.is_cpu and scores.numel() >= SMALL_TILE_SIZE:
        # masked_fill_ branches on each element, and takes up to seven times as long.
        dtype, minus_infinity = _BITS[scores.dtype]
        scores.view(dtype).bitwise_xor_(minus_infinity).mul_(visible).bitwise_xor_(minus_infinity)
    else:
        scores.masked_fill_(~visible, -torch.inf)


def _row_positions(call: Call, tile: SlabTile) -> Tensor:
    """Where each row stands, counted from the tile's first key: [entries or 1, 1, rows, 1]."""
    rows = shifted(tile.rows, -tile.keys.start)
    offset = tile.slab.offset
    positions = torch.arange(rows.start, rows.stop, device=call.query.device).view(1, 1, -1, 1)
    return positions + (offset if isinstance(offset, int) else term_part(call, offset, tile))


def _distances(call: Call, tile: SlabTile, columns: slice, dtype: torch.dtype = torch.int64) -> Tensor:
    keys = torch.arange(columns.start, columns.stop, device=call.query.device)
    return keys.to(dtype) - _row_positions(call, tile).to(dtype)


def _crossing(tile: SlabTile, nearest: int, farthest: int) -> slice:
    """The tile's columns in which some row may have a distance from `nearest` to `farthest`.

    To their left every distance is below `nearest`, and to their right above `farthest`.
    """
    columns = slice(0, length(tile.keys))
    if not isinstance(tile.slab.offset, int):
        return columns
    rows = shifted(tile.rows, tile.slab.offset - tile.keys.start)
    return clipped(rows.start + nearest, rows.stop + farthest, columns)


def hide_out_of_reach(call: Call, tile: SlabTile, scores: Tensor) -> None:
    """Set the scores that causality or the window hides to -inf. Only a tile's edges can have any."""
    left, right = call.reach
    if left is not None and length(edge := _crossing(tile, -left, -left - 1)):
        hide(scores[..., edge], _distances(call, tile, edge) >= -left)
    if right is not None and length(edge := _crossing(tile, right + 1, right)):
        hide(scores[..., edge], _distances(call, tile, edge) <= right)


def add_relative_bias(call: Call, tile: SlabTile, scores: Tensor, table: Tensor) -> None:
    radius = table.shape[1] // 2
    table = table[tile.slab.heads].to(scores.dtype)
    band = _crossing(tile, -radius + 1, radius - 1)
    if band.start > 0:
        scores[..., : band.start].add_(table[:, :1, None])
    if band.stop < scores.shape[3]:
        scores[..., band.stop :].add_(table[:, -1:, None])
    if not isinstance(tile.slab.offset, int):
        entries = _distances(call, tile, band).clamp_(-radius, radius).add_(radius)
        scores.add_(table[:, entries[:, 0]].transpose(0, 1))
    elif length(band):
        # Each diagonal has one value, so the band is a sliding view of a line, its last row first.
        first = tile.keys.start + band.start - (tile.rows.stop - 1 + tile.slab.offset)
        line = torch.arange(first, first + length(band) + length(tile.rows) - 1, device=table.device)
        diagonals = table[:, line.clamp_(-radius, radius).add_(radius)]
        scores[..., band].add_(diagonals.unfold(1, length(band), 1).flip(1))


def add_relative_bias_gradient(call: Call, tile: SlabTile, d_scores: Tensor, d_table: Tensor) -> None:
    """Add a tile's share to `d_table`, by gathers and sums: a scatter adds in no fixed order on a GPU."""
    radius = d_table.shape[1] // 2
    d_table = d_table[tile.slab.heads]
    if radius == 0:
        d_table[:, 0].add_(d_scores.sum((0, 2, 3)))
        return
    band = _crossing(tile, -radius + 1, radius - 1)
    d_table[:, 0].add_(d_scores[..., : band.start].sum((0, 2, 3)))
    d_table[:, -1].add_(d_scores[..., band.stop :].sum((0, 2, 3)))
    if length(band) == 0:
        return
    d_band, inner = d_scores[..., band], slice(-radius + 1, radius)
    if isinstance(tile.slab.offset, int):
        d_band = d_band.sum(0, keepdim=True)
        first_key = tile.keys.start - tile.slab.offset
        nearest, farthest = first_key - tile.rows.stop + 1, first_key + length(tile.keys) - tile.rows.start
        inner = clipped(nearest, farthest, inner)
    distances = _distances(call, tile, band)
    if isinstance(tile.slab.offset, Tensor) and _slabs.reads_freely(distances):
        inner = clipped(int(distances.amin()), int(distances.amax()) + 1, inner)
    d_table[:, 0].add_((d_band * (distances <= -radius)).sum((0, 2, 3)))
    d_table[:, -1].add_((d_band * (distances >= radius)).sum((0, 2, 3)))
    columns = torch.arange(inner.start, inner.stop, device=d_band.device) - distances[..., :1]
    within = columns.clamp(0, length(band) - 1)
    diagonals = d_band.gather(3, within.expand(*d_band.shape[:3], -1)).mul_(within == columns)
    d_table[:, shifted(inner, radius)].add_(diagonals.sum((0, 2)))


def _slopes_part(tile: SlabTile, slopes: Tensor) -> Tensor:
    """The view [sequences or 1, heads] of the slopes or their gradient."""
    return (
        slopes[None, tile.slab.heads] if slopes.dim() == 1 else slopes[tile.slab.sequences, tile.slab.heads]
    )


def _spans(call: Call, tile: SlabTile, dtype: torch.dtype) -> Tensor:
    return _distances(call, tile, slice(0, length(tile.keys)), dtype).abs_()


def add_alibi(call: Call, tile: SlabTile, scores: Tensor, slopes: Tensor) -> None:
    slopes = _slopes_part(tile, slopes).to(scores.dtype)[:, :, None, None]
    scores.addcmul_(slopes, _spans(call, tile, scores.dtype), value=-1)


def add_alibi_gradient(call: Call, tile: SlabTile, d_scores: Tensor, d_slopes: Tensor) -> None:
    by_head = (d_scores * _spans(call, tile, d_scores.dtype)).sum(3).sum(2)
    part = _slopes_part(tile, d_slopes)
    part.sub_(by_head.sum_to_size(part.shape))
