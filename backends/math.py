"""The formula as written, in differentiable PyTorch. Every other backend is tested against it."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import Call, accumulator_dtype
from attnx._core.capabilities import Capabilities
from attnx._core.dropout import keep_scale, kept, with_dropout_seeds
from attnx._core.options import Feature
from attnx._mods import evaluation
from attnx._torch.tracing import is_tracing, is_under_transform
from attnx.backends import caches, packing

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Packed sequences run together up to this many scores, so that long ones need the memory of one alone.
_BATCH_SCORES = 2**22


class MathBackend(Backend):
    name = "math"
    capabilities = Capabilities(
        devices=("*",), dtypes=FLOAT_DTYPES, features=frozenset(Feature), fused=False, linear_memory=False
    )

    def attend(self, call: Call) -> tuple[Tensor, Tensor | None]:
        with without_autocast(call.query.device):
            return formula(with_dropout_seeds(call), accumulator_dtype(call.query.dtype))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A block with autocast off, which would lower the precision of products that were upcast on purpose."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def formula(
    call: Call, product_dtype: torch.dtype, keep: Tensor | None = None, pairs: evaluation.Pairs | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the lse, with both matrix products in `product_dtype` and the rest in at least fp32.

    `keep` is a bool [B, H, L, S] dropout mask to use in place of the one that `call.dropout_keys` fix.
    `pairs` are what its functions get, if the call is a part of a larger one.
    No branch here or below depends on a size, since torch.jit.trace would keep the example's for good.
    """
    if call.cu_seqlens_q is not None:
        return _packed_formula(call, product_dtype, keep)
    if call.cache_seqlens is not None:
        call = _cache_as_dense(call, call.cache_seqlens)
    dtype, distance = accumulator_dtype(product_dtype), _distance(call)
    key, value = (
        _repeated(caches.true_values(x, scale), 1, call.query.shape[1]).to(product_dtype)
        for x, scale in ((call.key, call.k_scale), (call.value, call.v_scale))
    )
    if call.mods is not None and pairs is None:
        pairs = _pairs(call, dtype)
    visible = _visible(call, distance, pairs)
    if visible is not None:
        # What no query sees may hold anything, and a zero weight would not cancel a NaN.
        is_seen = visible.any(-2).unsqueeze(-1)
        key, value = torch.where(is_seen, key, 0), torch.where(is_seen, value, 0)

    scores = (call.query.to(product_dtype) @ key.transpose(2, 3)).to(dtype) * call.scale
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    scores = _add_biases(call, scores, distance)
    if call.mods is not None and call.mods.has_score and pairs is not None:
        # A -inf, from a bias or the function itself, times a learned factor would make its gradient 0 * inf.
        counts = evaluation.modified_scores(call.mods, pairs, scores.detach()) != -torch.inf
        visible = counts if visible is None else counts & visible
        scores = evaluation.modified_scores(call.mods, pairs, scores, visible)
    if visible is not None:
        scores = torch.where(visible, scores, -torch.inf)
    weights, lse = _softmax(scores, call.sinks)
    lse = _with_row_max(call, lse, scores)
    if keep is None:
        keep = dropout_mask(call)
    if keep is not None:
        weights = weights * keep * keep_scale(call.dropout_p)
    return (weights.to(product_dtype) @ value).to(call.query.dtype), lse


def dropout_mask(call: Call) -> Tensor | None:
    """The bool [B, H, L, S] of the entries that survive, if the call has its dropout seeds."""
    if call.dropout_keys is None:
        return None
    row_seeds, column_seeds = call.dropout_keys.split([call.query.shape[2], call.key.shape[2]], dim=2)
    return kept(row_seeds, column_seeds, call.dropout_p)


def _cache_as_dense(call: Call, lengths: Tensor) -> Call:
    """A cached call as a dense one: pages in order, and padding past each sequence's length."""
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


def _packed_formula(call: Call, product_dtype: torch.dtype, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    """The formula on each sequence by itself. Rows that belong to none keep the result of seeing no key."""
    out = call.query.new_zeros((*call.query.shape[:3], call.value.shape[3]))
    no_scores = out[..., :0].to(accumulator_dtype(product_dtype))
    lse = _with_row_max(call, _softmax(no_scores, call.sinks)[1], no_scores)
    bounds = packing.sequence_bounds(call)
    for sequences, q_len, kv_len in _batches(call, packing.sequence_lengths(bounds)):
        dense, rows, keys, _ = packing.unpack(call, bounds, sequences, q_len, kv_len, packing.gather)
        own_keep = None if keep is None else keep[0, :, rows[:, :, None], keys[:, None, :]].transpose(0, 1)
        own_out, own_lse = formula(dense, product_dtype, own_keep)
        out, lse = packing.scatter(out, rows, own_out), packing.scatter(lse, rows, own_lse)
    return out.contiguous(), lse.contiguous()


def _batches(call: Call, lengths: Tensor) -> list[tuple[Tensor, Any, Any]]:
    """Which packed sequences run together, and to how many queries and keys they are filled up.

    Where the host can read the lengths, similar ones run together. Elsewhere all do, at the longest length.
    """
    device = call.query.device
    if torch.jit.is_tracing():  # a size may be a tensor there, whereas max_seqlen would stay the example's
        return [(torch.arange(call.sequences, device=device), lengths[0].max(), lengths[1].max())]
    if is_tracing() or is_under_transform(call) or lengths.is_meta or packing.is_capturing(lengths):
        return [(torch.arange(call.sequences, device=device), *packing.longest_lengths(call))]
    on_host, batches = lengths.cpu(), []
    for sequences, q_len, kv_len in packing.length_classes(on_host):
        for part in sequences.split(max(_BATCH_SCORES // max(call.query.shape[1] * q_len * kv_len, 1), 1)):
            batches.append((part.to(device), *on_host[:, part].amax(1).tolist()))
    return batches


def _repeated(x: Tensor, dim: int, size: int) -> Tensor:
    """`x` with each entry along `dim` repeated in place until there are `size`. A view, where one will do."""
    sizes = [-1] * (x.dim() + 1)
    sizes[dim + 1] = size // max(x.shape[dim], 1)
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)


def _distance(call: Call) -> Tensor:
    """Each key's position minus each query's: [L, S], or [B, 1, L, S] with an offset per batch entry."""
    rows = torch.arange(call.query.shape[2], device=call.query.device)
    columns = torch.arange(call.key.shape[2], device=call.query.device)
    return columns - rows[:, None] - _offset(call)


def _offset(call: Call) -> int | Tensor:
    if isinstance(call.q_offset, Tensor):
        return call.q_offset[:, None, None, None]
    return call.key.shape[2] - call.query.shape[2] if call.q_offset is None else call.q_offset


def _pairs(call: Call, dtype: torch.dtype) -> evaluation.Pairs:
    sizes = *call.query.shape[:3], call.key.shape[2]
    batch, head, row, key = (
        evaluation.along(axis, slice(0, n), call.query.device) for axis, n in enumerate(sizes)
    )
    return evaluation.Pairs(batch, head, (row + _offset(call)).int(), row, key, sizes[3], dtype)


def _with_row_max(call: Call, lse: Tensor, scores: Tensor) -> Tensor:
    if not call.return_max:
        return lse
    row_max = torch.nn.functional.pad(scores.detach(), (0, 1), value=-torch.inf).amax(3)
    return torch.stack([lse, row_max], dim=3)


def _visible(call: Call, distance: Tensor, pairs: evaluation.Pairs | None) -> Tensor | None:
    """Which keys each query sees, as a bool that broadcasts to [B, H, L, S]. None if it sees all."""
    left, right = call.reach
    conditions = []
    if left is not None:
        conditions.append(distance >= -left)
    if right is not None:
        conditions.append(distance <= right)
    if call.attn_mask is not None and call.attn_mask.dtype == torch.bool:
        conditions.append(_repeated(call.attn_mask, 0, call.query.shape[0]))
    if (
        call.mods is not None
        and pairs is not None
        and (shown := evaluation.visibility(call.mods, pairs)) is not None
    ):
        conditions.append(shown)
    visible = None
    for condition in conditions:
        visible = condition if visible is None else visible & condition
    return visible


def _add_biases(call: Call, scores: Tensor, distance: Tensor) -> Tensor:
    batch = call.query.shape[0]
    if call.bias is not None:
        scores = scores + _repeated(call.bias.to(scores.dtype), 0, batch)
    if call.relative_bias is not None:
        heads, width = call.relative_bias.shape
        head = torch.arange(heads, device=scores.device)[:, None, None]
        entry = (distance + width // 2).clamp(0, width - 1)
        scores = scores + call.relative_bias.to(scores.dtype)[head, entry]
    if call.alibi_slopes is not None:
        scores = scores - call.alibi_slopes.to(scores.dtype)[..., None, None] * distance.abs()
    if call.attn_mask is not None and call.attn_mask.is_floating_point():
        scores = scores + _repeated(call.attn_mask.to(scores.dtype), 0, batch)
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
