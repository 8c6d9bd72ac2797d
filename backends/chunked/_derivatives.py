"""Tangents and further derivatives, by autograd on the formula of one tile at a time.

A tile holds all that its rows see, so any derivative of the call is the sum of the tiles' own.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call, accumulator_dtype, differentiable_tensors
from attnx._core.derivative import RESULTS, Derivative, by_autograd
from attnx._core.options import TERMS
from attnx.backends.chunked import _packed, _passes
from attnx.backends.chunked._sequences import whole_slabs
from attnx.backends.chunked._slabs import (
    Slab,
    SlabTile,
    add_to_term,
    length,
    pairs_of,
    slabs,
    term_part,
    tiles,
)
from attnx.backends.math import formula

# Autograd keeps dozens of tensors of a tile's size.
_MOST_SCORES = 2**22


def differentiate(derivative: Derivative) -> dict[str, Tensor]:
    call, sums = derivative.call, _zeros(derivative)
    if call.cu_seqlens_q is None:
        _add_slabs(derivative, whole_slabs(call), sums)
    else:
        _add_packed(derivative, sums)
    return derivative.rounded(sums)


def _zeros(derivative: Derivative) -> dict[str, Tensor]:
    call = derivative.call
    rows, dtype = call.query.shape[:3], accumulator_dtype(call.query.dtype)
    shapes = {"out": (*rows, call.value.shape[3]), "lse": (*rows, 2) if call.return_max else rows}
    return {
        name: call.query.new_zeros(shapes.get(name) or call.named(name).shape, dtype=dtype)
        for name in derivative.wanted
    }


def _add_packed(derivative: Derivative, sums: dict[str, Tensor]) -> None:
    call = derivative.call
    plan = _packed.plan_sequences(call)
    _add_slabs(derivative, plan.in_place, sums)
    for batch in _packed.batches(call, plan):
        dense = batch.call._replace(query=_packed.without_filler(batch.call.query, batch.rows))
        own = derivative.with_each(lambda name, x: _packed.batch_part(batch, name, x))._replace(call=dense)  # noqa: B023
        own_sums = _zeros(own)
        _add_slabs(own, whole_slabs(dense), own_sums)
        for name, part in own_sums.items():
            _packed.add_batch(batch, name, sums[name], part)
    first, *others = derivative.directions
    if "lse" in sums and "sinks" in first and not others:  # a spare row's lse is its sink
        sums["lse"].add_(_packed.is_spare(call, plan) * first["sinks"][:, None])


def _add_slabs(derivative: Derivative, wholes: Iterable[Slab], sums: dict[str, Tensor]) -> None:
    call = derivative.call
    for slab in slabs(call, wholes, _MOST_SCORES):
        for tile in tiles(call, slab):
            for name, x in _of_tile(derivative, tile).items():
                if name in TERMS:
                    add_to_term(call, sums[name], tile, x)
                else:
                    _view(tile, name, sums[name]).add_(x)


def _of_tile(derivative: Derivative, tile: SlabTile) -> dict[str, Tensor]:
    call = derivative.call
    dtype = accumulator_dtype(call.query.dtype)

    def part(name: str, x: Tensor) -> Tensor:
        if name in TERMS:
            return term_part(call, x, tile).to(dtype).expand(length(tile.slab.batch), -1, -1, -1)
        return _view(tile, name, x).to(dtype)

    parts: dict[str, Any] = {name: part(name, x) for name, x in differentiable_tensors(call).items()}
    own = _as_dense(call, tile).with_named(parts)
    keep = None if call.dropout_keys is None else _passes.kept_in(call, tile, call.dropout_keys)
    pairs = None if call.mods is None else pairs_of(call, tile)
    return by_autograd(
        lambda x: formula(x, dtype, keep, pairs), derivative.with_each(part)._replace(call=own)
    )


def _as_dense(call: Call, tile: SlabTile) -> Call:
    """The call with the positions and the bool mask of the tile alone."""
    offset = tile.slab.offset
    if isinstance(offset, Tensor):
        offset = offset.flatten().expand(call.query.shape[0])[tile.slab.batch]
    return call._replace(
        attn_mask=tile.mask,
        q_offset=offset + (tile.rows.start - tile.keys.start),
        dropout_keys=None,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
    )


def _view(tile: SlabTile, name: str, x: Tensor) -> Tensor:
    """The tile's part of an input or a result that is no mask or bias. Captured tensors stay whole."""
    slab = tile.slab
    if name in ("query", *RESULTS):
        return x[tile.row_index]
    if name in OPERAND_FIELDS:
        return x[slab.batch, slab.kv_heads, tile.keys]
    if name == "alibi_slopes" and x.dim() == 2:
        return x[slab.sequences, slab.heads]
    return x[slab.heads] if name in ("alibi_slopes", "relative_bias", "sinks") else x
