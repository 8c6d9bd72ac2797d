"""Jagged nested tensors, run as packed sequences."""

from typing import Any

import torch
from torch import Tensor

from attnx._api.dense import check_scalars
from attnx._core.call import Call
from attnx._core.errors import InvalidInputError
from attnx._routing.forcing import Forced
from attnx._runtime import checks
from attnx._runtime.dispatch import dispatch


def attend_jagged(raw: Call, enable_gqa: bool, forced: Forced) -> tuple[Tensor, Tensor | None]:
    """Attention over [B, H, ragged length, D] or [B, ragged length, D]. Positions count from the top left."""
    call, like = as_packed(raw, enable_gqa)
    out, lse = dispatch(call, forced)
    return _nest(out, like), _nest(lse, like) if call.return_lse and lse is not None else None


def is_jagged(raw: Call) -> bool:
    return any(isinstance(x, Tensor) and x.is_nested for x in raw[:3])


def as_packed(raw: Call, enable_gqa: bool) -> tuple[Call, Tensor]:
    """The checked, packed call, and the query as a jagged [B, ragged length, ...] without holes."""
    _check_jagged(raw)
    checks.check_flag("enable_gqa", enable_gqa)
    has_heads = raw.query.dim() == 4
    nested: list[Any] = [x.transpose(1, 2) if has_heads else x for x in raw[:3]]  # type: ignore[union-attr]
    nested = [x if x.lengths() is None else x.contiguous() for x in nested]
    query, key, value = (
        (x.values().transpose(0, 1) if has_heads else x.values()[None])[None] for x in nested
    )
    checks.check_operands(query, key, value)
    if key.shape[:3] != value.shape[:3] or len({x.size(0) for x in nested}) != 1:
        raise InvalidInputError(
            f"The jagged query, key and value have shapes {[tuple(x.shape) for x in raw[:3]]}. "  # type: ignore[union-attr]
            "They must have one batch size, and key and value the same heads and lengths."
        )
    checks.check_head_groups(query.shape[1], key.shape[1])
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise InvalidInputError(
            f"query has {query.shape[1]} heads and key {key.shape[1]}. Pass enable_gqa=True."
        )
    call = check_scalars(
        raw._replace(
            query=query,
            key=key,
            value=value,
            cu_seqlens_q=nested[0].offsets().int(),
            cu_seqlens_k=nested[1].offsets().int(),
            # Reading the true maximum would wait for the GPU, and any upper bound will do.
            max_seqlen_q=nested[0]._maybe_max_seqlen or query.shape[2],
            max_seqlen_k=nested[1]._maybe_max_seqlen or key.shape[2],
        )
    )
    return checks.with_sequence_terms(call), nested[0]


def _check_jagged(raw: Call) -> None:
    for name, tensor in (("query", raw.query), ("key", raw.key), ("value", raw.value)):
        has_layout = isinstance(tensor, Tensor) and tensor.layout == torch.jagged
        if not has_layout or tensor.dim() not in (3, 4) or tensor.dim() != raw.query.dim():
            raise InvalidInputError(
                f"{name} is not a jagged tensor of 3 or 4 dimensions like the others. Build all three "
                "with torch.nested.nested_tensor(..., layout=torch.jagged), or pass none of them nested."
            )
        if tensor._ragged_idx != tensor.dim() - 2:  # type: ignore[attr-defined]
            raise InvalidInputError(
                f"{name} has shape {tuple(tensor.shape)}, but the second to last dimension must be ragged. "
                "Use .transpose(1, 2) on [B, ragged length, H, D]."
            )
    if raw.attn_mask is not None or raw.bias is not None or not checks.is_integer(raw.q_offset):
        raise InvalidInputError(
            "Jagged tensors take no attn_mask, bias or tensor q_offset. Use is_causal, window, alibi_slopes "
            "or relative_bias, or pad the batch."
        )


def _nest(packed: Tensor, like: Any) -> Tensor:
    """[1, H, tokens, ...] with the offsets of `like`, in the layout of the query."""
    has_heads = like.dim() == 4
    rows = packed[0].transpose(0, 1) if has_heads else packed[0, 0]
    nested = torch.nested.nested_tensor_from_jagged(
        rows, like.offsets(), min_seqlen=like._maybe_min_seqlen, max_seqlen=like._maybe_max_seqlen
    )
    return nested.transpose(1, 2) if has_heads else nested
