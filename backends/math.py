"""The formula as written, in differentiable PyTorch. Every other backend is tested against it."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import Call, accumulator_dtype
from attnx._core.capabilities import Capabilities
from attnx._core.dropout import keep_scale, kept, with_dropout_seeds
from attnx._core.options import Feature

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class MathBackend(Backend):
    name = "math"
    capabilities = Capabilities(
        devices=("*",), dtypes=FLOAT_DTYPES, features=frozenset(Feature), fused=False, linear_memory=False
    )

    def attend(self, call: Call) -> tuple[Tensor, Tensor | None]:
        with without_autocast(call.query.device):
            return formula(with_dropout_seeds(call), accumulator_dtype(call.query.dtype))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Keeps autocast from lowering the precision of matrix products that were upcast on purpose."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


class _Geometry(NamedTuple):
    """Where each query stands among the keys. All broadcast to [B, H, L, S]."""

    distance: Tensor  # key position minus query position
    sequence: Tensor | None = None  # [L], in a packed call
    same_sequence: Tensor | None = None


def formula(call: Call, product_dtype: torch.dtype, keep: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The output and the lse, with both matrix products in `product_dtype` and the rest in at least fp32.

    `keep` is a bool [B, H, L, S] dropout mask to use in place of the one that `call.dropout_keys` fix.
    """
    if call.cache_seqlens is not None:
        call = _cache_as_dense(call, call.cache_seqlens)
    if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
        call = _without_spare_rows(call, call.cu_seqlens_q[-1], call.cu_seqlens_k[-1])
    dtype = accumulator_dtype(product_dtype)
    key, value = (_per_query_head(call, x).to(product_dtype) for x in (call.key, call.value))
    geometry = _geometry(call)

    scores = (call.query.to(product_dtype) @ key.transpose(2, 3)).to(dtype) * call.scale
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    scores = _hide(call, _add_biases(call, scores, geometry), geometry)
    weights, lse = _softmax(scores, call.sinks)
    if keep is None:
        keep = dropout_mask(call)
    if keep is not None:
        weights = weights * keep * keep_scale(call.dropout_p)
    return (weights.to(product_dtype) @ value).to(call.query.dtype), lse


def dropout_mask(call: Call) -> Tensor | None:
    """The bool [B, H, L, S] of the entries that survive, if the call has its dropout keys."""
    if call.dropout_keys is None:
        return None
    row_seeds, column_seeds = call.dropout_keys.split([call.query.shape[2], call.key.shape[2]], dim=2)
    return kept(row_seeds, column_seeds, call.dropout_p)


def _cache_as_dense(call: Call, lengths: Tensor) -> Call:
    key, value = call.key, call.value
    if call.block_table is not None:
        pages = call.block_table.long().clamp(0, key.shape[0] - 1)
        key, value = (cache[pages].transpose(1, 2).flatten(2, 3) for cache in (key, value))
    lengths = lengths.clamp(0, key.shape[2])
    in_use = torch.arange(key.shape[2], device=key.device) < lengths[:, None, None, None]
    offsets = lengths - call.query.shape[2]
    return call._replace(
        key=key, value=value, attn_mask=in_use, q_offset=offsets, cache_seqlens=None, block_table=None
    )


def _without_spare_rows(call: Call, queries: Tensor, keys: Tensor) -> Call:
    """Rows past a packed call's last offset may hold anything, and a zero weight would not cancel a NaN."""
    query, key, value = (
        torch.where(torch.arange(x.shape[2], device=x.device)[:, None] < count, x, 0)
        for x, count in ((call.query, queries), (call.key, keys), (call.value, keys))
    )
    return call._replace(query=query, key=key, value=value)


def _per_batch_entry(call: Call, term: Tensor) -> Tensor:
    batch = call.query.shape[0]
    return term.repeat_interleave(batch // term.shape[0], dim=0) if 1 < term.shape[0] < batch else term


def _per_query_head(call: Call, keys: Tensor) -> Tensor:
    if call.attn_mask is not None and call.has_key_padding:
        # Padding may hold anything, and a zero weight would not cancel a NaN.
        keys = torch.where(_per_batch_entry(call, call.attn_mask).transpose(2, 3), keys, 0)
    heads = call.query.shape[1]
    return keys if keys.shape[1] == heads else keys.repeat_interleave(heads // keys.shape[1], dim=1)


def _geometry(call: Call) -> _Geometry:
    rows = torch.arange(call.query.shape[2], device=call.query.device)
    columns = torch.arange(call.key.shape[2], device=call.query.device)
    offset = call.q_offset
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        if offset is None:
            offset = call.key.shape[2] - call.query.shape[2]
        elif isinstance(offset, Tensor):
            offset = offset[:, None, None, None]
        return _Geometry(columns - rows[:, None] - offset)

    cu_q, cu_k = call.cu_seqlens_q.long(), call.cu_seqlens_k.long()
    sequence = (rows[:, None] >= cu_q[1:]).sum(1)
    key_sequence = (columns[:, None] >= cu_k[1:]).sum(1)
    same_sequence = (sequence[:, None] == key_sequence) & (key_sequence < call.sequences)
    sequence = sequence.clamp(max=call.sequences - 1)
    shift = (cu_k - cu_q)[sequence + 1] if offset is None else (cu_k - cu_q)[sequence] + offset
    return _Geometry(columns - (rows + shift)[:, None], sequence, same_sequence)


def _add_biases(call: Call, scores: Tensor, geometry: _Geometry) -> Tensor:
    if call.bias is not None:
        scores = scores + _per_batch_entry(call, call.bias.to(scores.dtype))
    if call.relative_bias is not None:
        heads, width = call.relative_bias.shape
        head = torch.arange(heads, device=scores.device)[:, None, None]
        entry = geometry.distance.clamp(-(width // 2), width // 2) + width // 2
        scores = scores + call.relative_bias.to(scores.dtype)[head, entry]
    if call.alibi_slopes is not None:
        slopes = call.alibi_slopes.to(scores.dtype)
        by_row = geometry.sequence is not None and slopes.dim() == 2
        slopes = slopes[geometry.sequence].T[..., None] if by_row else slopes[..., None, None]
        scores = scores - slopes * geometry.distance.abs()
    if call.attn_mask is not None and call.attn_mask.is_floating_point():
        scores = scores + _per_batch_entry(call, call.attn_mask.to(scores.dtype))
    return scores


def _hide(call: Call, scores: Tensor, geometry: _Geometry) -> Tensor:
    left, right = call.reach
    conditions = [
        geometry.same_sequence,
        None if left is None else geometry.distance >= -left,
        None if right is None else geometry.distance <= right,
    ]
    if call.attn_mask is not None and call.attn_mask.dtype == torch.bool:
        conditions.append(_per_batch_entry(call, call.attn_mask))
    for visible in conditions:
        if visible is not None:
            scores = torch.where(visible, scores, -torch.inf)
    return scores


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and lse. A row with nothing visible gets zeros and -inf, and passes no gradient back."""
    extra_shape = (*scores.shape[:3], 1)
    if sinks is None:
        sink = scores.new_full(extra_shape, -torch.inf)  # gives a call without keys something to reduce
    else:
        sink = sinks.to(scores.dtype)[:, None, None].expand(extra_shape)
    logits = torch.cat([scores, sink], dim=3)
    peak = logits.detach().amax(3, keepdim=True)
    is_empty = peak == -torch.inf
    weights = torch.exp(logits - peak.masked_fill(is_empty, 0))
    total = weights.sum(3, keepdim=True).masked_fill(is_empty, 1)
    return weights[..., :-1] / total, (peak + total.log()).squeeze(3)


BACKENDS = (MathBackend(),)
