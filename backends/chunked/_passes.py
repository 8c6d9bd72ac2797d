"""Both passes, tile by tile.

A tile's matrices are [entries * key heads, group * rows, n], so that a group of query heads shares its keys
in one product. `_by_head` views them as [entries, heads, rows, n].
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.call import (
    OPERAND_FIELDS,
    Call,
    Gradients,
    accumulator_dtype,
    differentiable_tensors,
    empty_like_heads,
    gradients_from,
)
from attnx._core.dropout import keep_scale, kept
from attnx._mods import evaluation
from attnx.backends.chunked import _fused, _positions, _slabs
from attnx.backends.chunked._loads import load_keys, seen_keys
from attnx.backends.chunked._score_gradients import pass_back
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
from attnx.backends.kernel import Forward

_LOG2_E = math.log2(math.e)
# The log2 of weights too small to matter. Smaller ones lead to denormals, on which a CPU crawls.
_NEGLIGIBLE = {torch.float32: -80.0, torch.float64: -900.0}
# With fewer multiplications for each matrix, torch's bmm on a CPU is a plain loop.
_SMALLEST_QUICK_PRODUCT = 400


class _Softmax(NamedTuple):
    """A tile's softmax before its division. All but `weights` are viewed by head."""

    weights: Tensor  # exp(score - peak)
    peak: Tensor  # -inf for a row that sees nothing
    total: Tensor  # at least 1
    sink_weight: Tensor | None
    tanh: Tensor | None  # of the softcap
    unmodified: Tensor | None  # the scores that the score function was given
    row_max: Tensor  # the peak without the sink


def _by_head(tile: SlabTile, matrices: Tensor) -> Tensor:
    return matrices.view(*map(length, tile.row_index), matrices.shape[2])


def _as_matrices(tile: SlabTile, by_head: Tensor) -> Tensor:
    return by_head.reshape(length(tile.slab.batch) * length(tile.slab.kv_heads), -1, by_head.shape[3])


def _load_query(call: Call, tile: SlabTile, dtype: torch.dtype) -> Tensor:
    return _as_matrices(tile, call.query[tile.row_index].to(dtype) * call.scale)


def _add_terms(call: Call, tile: SlabTile, scores: Tensor) -> None:
    if call.bias is not None:
        scores.add_(term_part(call, call.bias, tile).to(scores.dtype))
    if call.relative_bias is not None:
        _positions.add_relative_bias(call, tile, scores, call.relative_bias)
    if call.alibi_slopes is not None:
        _positions.add_alibi(call, tile, scores, call.alibi_slopes)
    if call.attn_mask is not None and call.attn_mask.is_floating_point():
        scores.add_(term_part(call, call.attn_mask, tile).to(scores.dtype))


def _hide(call: Call, tile: SlabTile, scores: Tensor) -> None:
    _positions.hide_out_of_reach(call, tile, scores)
    if tile.mask is not None:
        _positions.hide(scores, tile.mask)


def _softmax(call: Call, tile: SlabTile, query: Tensor, key: Tensor, for_backward: bool = False) -> _Softmax:
    matrices = torch.bmm(query, key.transpose(1, 2))
    scores, tanh, unmodified = _by_head(tile, matrices), None, None
    if call.softcap is not None:
        scores.div_(call.softcap).tanh_()
        tanh = scores.clone() if for_backward else None
        scores.mul_(call.softcap)
    if length(tile.keys):
        _add_terms(call, tile, scores)
        if call.mods is not None and call.mods.has_score:
            unmodified = scores.clone() if for_backward else None
            scores.copy_(evaluation.modified_scores(call.mods, pairs_of(call, tile), scores))
        _hide(call, tile, scores)
        peak = scores.amax(3, keepdim=True)
    else:
        peak = scores.new_full((*scores.shape[:3], 1), -torch.inf)
    row_max = peak
    sinks = None if call.sinks is None else call.sinks[tile.slab.heads, None, None].to(scores.dtype)
    if sinks is not None:
        peak = torch.maximum(peak, sinks)
    shift = peak.clamp(min=torch.finfo(peak.dtype).min)
    # Subtracting before the change of base keeps huge scores exact. On a CPU exp2 is far quicker than exp.
    scores.sub_(shift).mul_(_LOG2_E)
    if scores.is_cpu:
        torch.threshold_(scores, _NEGLIGIBLE[scores.dtype], -torch.inf)
    total = scores.exp2_().sum(3, keepdim=True)
    sink_weight = None if sinks is None else (sinks - shift).exp_()
    if sink_weight is not None:
        total.add_(sink_weight)
    return _Softmax(matrices, peak, total.clamp_(min=1), sink_weight, tanh, unmodified, row_max)


def kept_in(call: Call, tile: SlabTile, seeds: Tensor) -> Tensor:
    column_seeds = seeds[tile.slab.batch, tile.slab.heads, call.query.shape[2] :]
    return kept(seeds[tile.row_index], column_seeds[:, :, tile.keys], call.dropout_p)


def empty_lse(call: Call) -> Tensor:
    shape = (*call.query.shape[:3], 2) if call.return_max else call.query.shape[:3]
    return call.query.new_empty(shape, dtype=accumulator_dtype(call.query.dtype))


def forward(call: Call, needs_lse: bool) -> Forward:
    out = empty_like_heads(call.query, call.value.shape[3])
    lse = empty_lse(call) if needs_lse else None
    write_results(call, whole_slabs(call), out, lse)
    return Forward(out, lse)


def write_results(call: Call, wholes: Iterable[Slab], out: Tensor, lse: Tensor | None) -> None:
    """Write the rows of some slabs of all heads to the call's `out` and `lse`."""
    for slab in slabs(call, wholes):
        key = load_keys(call, slab, "key")  # an unseen key's scores are overwritten, whatever they are
        if _slabs.reads_freely(key):
            # Clearing unseen values takes as long as decoding does, and matters only if one is not finite.
            _write_slab(call, slab, key, load_keys(call, slab, "value"), out, lse)
            may_have_unseen = call.has_key_padding or isinstance(slab.offset, Tensor)
            if not (may_have_unseen and math.isnan(out[slab.row_index].sum())):
                continue
        _write_slab(call, slab, key, load_keys(call, slab, "value", seen_keys(call, slab)), out, lse)


def _write_slab(call: Call, slab: Slab, key: Tensor, value: Tensor, out: Tensor, lse: Tensor | None) -> None:
    if _fused.takes(call, slab) and (fused := _fused.forward(call, slab, key, value)) is not None:
        out[slab.row_index], slab_lse = fused
        if lse is not None:
            lse[slab.row_index] = slab_lse
    else:
        for tile in tiles(call, slab):
            _write_rows(call, tile, key, value, out, lse)


def _write_rows(
    call: Call, tile: SlabTile, key: Tensor, value: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    keys = tile.keys_in_slab
    weights, peak, total, *_, row_max = _softmax(call, tile, _load_query(call, tile, key.dtype), key[:, keys])
    if call.dropout_keys is not None:
        _by_head(tile, weights).mul_(kept_in(call, tile, call.dropout_keys))
    rows = _by_head(tile, _weighted_sum(weights, value[:, keys])).div_(total)
    out[tile.row_index] = rows.mul_(keep_scale(call.dropout_p)) if call.dropout_p else rows
    if lse is not None:
        own = total.log_().add_(peak)
        lse[tile.row_index] = torch.cat([own, row_max], dim=3) if call.return_max else own.squeeze(3)


def _weighted_sum(weights: Tensor, value: Tensor) -> Tensor:
    if weights.is_cpu and weights.shape[1] * value.shape[1] * value.shape[2] < _SMALLEST_QUICK_PRODUCT:
        return (weights.unsqueeze(3) * value.unsqueeze(1)).sum(2)
    return torch.bmm(weights, value)


def backward(
    call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
) -> Gradients:
    gradients = zero_gradients(call, wanted)
    write_gradients(call, whole_slabs(call), forward, d_out, d_lse, gradients)
    return rounded(call, gradients)


def zero_gradients(call: Call, wanted: frozenset[str]) -> Gradients:
    """Those of the terms are sums over many tiles, and so have the accumulator dtype until `rounded`."""
    dtype, inputs = accumulator_dtype(call.query.dtype), {name: call.named(name) for name in wanted}
    return gradients_from(
        {
            name: empty_like_heads(x, x.shape[3]).zero_()
            if name in OPERAND_FIELDS
            else x.new_zeros(x.shape, dtype=dtype)
            for name, x in inputs.items()
        }
    )


def rounded(call: Call, gradients: Gradients) -> Gradients:
    pairs = {name: (x, gradients.named(name)) for name, x in differentiable_tensors(call).items()}
    return gradients_from({name: d_x.to(x.dtype) for name, (x, d_x) in pairs.items() if d_x is not None})


def write_gradients(
    call: Call,
    wholes: Iterable[Slab],
    forward: Forward,
    d_out: Tensor,
    d_lse: Tensor | None,
    gradients: Gradients,
) -> None:
    """Write the share of some slabs of all heads to the call's `gradients`, which start as zeros."""
    for slab in slabs(call, wholes):
        is_seen = seen_keys(call, slab)
        key, value = load_keys(call, slab, "key", is_seen), load_keys(call, slab, "value", is_seen)
        parts: tuple[Tensor | None, ...]
        if d_lse is None and forward.lse is not None and _fused.takes_backward(call, slab, forward.lse):
            parts = _fused.backward(call, slab, key, value, forward.out, forward.lse, d_out)
        else:
            sums = gradients._replace(
                key=None if gradients.key is None else key.new_zeros(key.shape),
                value=None if gradients.value is None else value.new_zeros(value.shape),
            )
            for tile in tiles(call, slab):
                _add_gradients(call, tile, key, value, d_out, d_lse, sums)
            parts = (None, sums.key, sums.value)
        key_index = (slab.batch, slab.kv_heads, slab.keys)
        for whole, part, index in zip(
            gradients[:3], parts, (slab.row_index, key_index, key_index), strict=True
        ):
            if whole is not None and part is not None:
                whole[index] = part.view(*map(length, index), whole.shape[3])


def _add_gradients(
    call: Call,
    tile: SlabTile,
    key: Tensor,
    value: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    sums: Gradients,
) -> None:
    """Add one tile's share to `sums`, whose key and value are the slab's.

    The softmax is repeated in full, since one lse cannot give back the weights of a row with a huge peak.
    """
    keys = tile.keys_in_slab
    query, key, value = _load_query(call, tile, key.dtype), key[:, keys], value[:, keys]
    softmax = _softmax(call, tile, query, key, for_backward=True)
    weights = _by_head(tile, softmax.weights)
    # The weights stay unnormalised: dividing the output's gradient instead saves a pass over them.
    d_rows = _as_matrices(tile, d_out[tile.row_index] * (keep_scale(call.dropout_p) / softmax.total))
    applied = softmax.weights
    if call.dropout_keys is not None:
        applied = (weights * kept_in(call, tile, call.dropout_keys)).view(applied.shape)
    if sums.value is not None:
        _add_product(sums.value[:, keys], applied.transpose(1, 2), d_rows)

    d_matrices = torch.bmm(d_rows, value.transpose(1, 2)).mul_(applied)
    d_scores = _by_head(tile, d_matrices)
    delta = d_scores.sum(3, keepdim=True)
    if d_lse is not None:
        delta.sub_(d_lse[tile.row_index].unsqueeze(3).masked_fill(softmax.peak == -torch.inf, 0))
    d_scores.addcmul_(weights, delta.div_(softmax.total), value=-1)
    if sums.sinks is not None and softmax.sink_weight is not None:
        sums.sinks[tile.slab.heads].sub_((softmax.sink_weight * delta).sum((0, 2, 3)))
    if length(tile.keys) == 0:
        return
    if call.mods is not None and softmax.unmodified is not None:
        pass_back(call.mods, pairs_of(call, tile), softmax.unmodified, d_scores, sums.captures or {})
    _add_term_gradients(call, tile, d_scores, sums)
    if softmax.tanh is not None:
        d_scores.addcmul_(d_scores, softmax.tanh.square_(), value=-1)
    if sums.query is not None:
        sums.query[tile.row_index] = _by_head(tile, torch.bmm(d_matrices, key)).mul_(call.scale)
    if sums.key is not None:
        _add_product(sums.key[:, keys], d_matrices.transpose(1, 2), query)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_contiguous():
        total.baddbmm_(left, right)
    else:  # baddbmm_ would fall back to one product at a time
        total.add_(torch.bmm(left, right))


def _add_term_gradients(call: Call, tile: SlabTile, d_scores: Tensor, sums: Gradients) -> None:
    for d_term in (sums.attn_mask, sums.bias):
        if d_term is not None:
            add_to_term(call, d_term, tile, d_scores)
    if sums.relative_bias is not None:
        _positions.add_relative_bias_gradient(call, tile, d_scores, sums.relative_bias)
    if sums.alibi_slopes is not None:
        _positions.add_alibi_gradient(call, tile, d_scores, sums.alibi_slopes)
