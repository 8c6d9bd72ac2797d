"""Jagged nested tensors, run as packed sequences."""

from typing import Any

import torch
from torch import Tensor

from attnx._api.dense import attend_dense, check_dense
from attnx._core.call import Call
from attnx._core.errors import InvalidInputError
from attnx._core.scalars import check_flag, is_integer
from attnx._runtime import checks
from attnx._runtime.dispatch import dispatch
from attnx._runtime.shapes import check_sequence_terms
from attnx._torch.private import jagged_facts
from attnx._torch.tracing import is_tracing


def attend_jagged(raw: Call, enable_gqa: bool) -> tuple[Tensor, Tensor | None]:
    """Attention over [B, H, ragged length, D] or [B, ragged length, D]. Positions count from the top left."""
    if has_ragged_heads(raw):
        values, like = without_nesting(raw)
        out, lse = attend_dense(*check_dense(values, enable_gqa))
        return _with_offsets_of(like, out), None if lse is None else _with_offsets_of(like, lse)
    call, like = as_packed(raw, enable_gqa)
    out, lse = dispatch(call)
    return _nest(out, like), _nest(lse, like) if call.return_lse and lse is not None else None


def is_jagged(raw: Call) -> bool:
    return any(isinstance(x, Tensor) and x.is_nested for x in raw[:3])


def takes_jagged(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None) -> bool:
    """Whether these nested tensors are in one of the forms that `attend_jagged` runs."""
    raw = Call(query, key, value, 1.0, attn_mask)
    return has_ragged_heads(raw) or (attn_mask is None and all(_has_ragged_length(x, query) for x in raw[:3]))


def _is_jagged_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.jagged


def _has_ragged_length(x: Any, query: Tensor) -> bool:
    is_alike = _is_jagged_tensor(x) and x.dim() == query.dim() and x.dim() in (3, 4)
    return is_alike and jagged_facts(x).ragged_axis == x.dim() - 2


def has_ragged_heads(raw: Call) -> bool:
    """Whether query, key and value are [B, ragged, ..., L, D], ragged alike, and no option is a tensor."""
    operands: Any = raw[:3]
    if not all(_is_jagged_tensor(x) and x.dim() > 3 for x in operands):
        return False
    if raw.mods is not None or any(isinstance(option, Tensor) for option in raw[3:]):
        return False
    return all(jagged_facts(x).ragged_axis == 1 and x.shape[:2] == raw.query.shape[:2] for x in operands)


def without_nesting(raw: Call) -> tuple[Call, Tensor]:
    """Turn a call that `has_ragged_heads` into a dense one. Also returns its jagged query, without holes."""
    query, key, value = map(_without_holes, raw[:3])
    return raw._replace(query=query.values(), key=key.values(), value=value.values()), query


def _without_holes(nested: Any) -> Tensor:
    """A jagged [B, ragged, ...] with its sequences end to end. `contiguous` would loop over them."""
    if (lengths := nested.lengths()) is None:
        return nested
    if is_tracing():  # the number of rows depends on values, which torch's own operator declares
        return nested.contiguous()
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    shifts = (nested.offsets()[:-1] - offsets[:-1]).repeat_interleave(lengths)
    rows = nested.values().index_select(0, shifts + torch.arange(len(shifts), device=shifts.device))
    shortest, longest = map(int, lengths.aminmax())
    return torch.nested.nested_tensor_from_jagged(rows, offsets, min_seqlen=shortest, max_seqlen=longest)


def as_packed(raw: Call, enable_gqa: bool) -> tuple[Call, Tensor]:
    """The checked, packed call, and the query as a jagged [B, ragged length, ...] without holes."""
    _check_jagged(raw)
    check_flag("enable_gqa", enable_gqa)
    has_heads = raw.query.dim() == 4
    nested: list[Any] = [x.transpose(1, 2) if has_heads else x for x in raw[:3]]  # type: ignore[union-attr]
    nested = [_without_holes(x) for x in nested]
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
    call = checks.check_scalars(
        raw._replace(
            query=query,
            key=key,
            value=value,
            cu_seqlens_q=nested[0].offsets().int(),
            cu_seqlens_k=nested[1].offsets().int(),
            # Reading the true maximum would wait for the GPU, and any upper bound will do.
            max_seqlen_q=jagged_facts(nested[0]).longest or query.shape[2],
            max_seqlen_k=jagged_facts(nested[1]).longest or key.shape[2],
        )
    )
    return check_sequence_terms(call), nested[0]


def _check_jagged(raw: Call) -> None:
    for name, tensor in (("query", raw.query), ("key", raw.key), ("value", raw.value)):
        if not _has_ragged_length(tensor, raw.query):
            found = (
                f"has shape {tuple(tensor.shape)}" if _is_jagged_tensor(tensor) else "is not a jagged tensor"
            )
            raise InvalidInputError(
                f"{name} {found}, but all three must have 3 or 4 dimensions, of which the second to last "
                "must be ragged. Build them with torch.nested.nested_tensor(..., layout=torch.jagged), and "
                "use .transpose(1, 2) on [B, ragged length, H, D]; or pass none of them nested."
            )
    if raw.attn_mask is not None or raw.bias is not None or not is_integer(raw.q_offset):
        raise InvalidInputError(
            "Jagged tensors take no attn_mask, bias or tensor q_offset. Use is_causal, window, alibi_slopes "
            "or relative_bias, or pad the batch and hide the padding with attn_mask."
        )


def _nest(packed: Tensor, like: Any) -> Tensor:
    """A packed result [1, H, tokens, ...] as a jagged tensor with the offsets and layout of `like`."""
    has_heads = like.dim() == 4
    rows = packed[0].transpose(0, 1) if has_heads else packed[0, 0]
    nested = _with_offsets_of(like, rows)
    return nested.transpose(1, 2) if has_heads else nested


def _with_offsets_of(like: Any, rows: Tensor) -> Tensor:
    _, shortest, longest = jagged_facts(like)
    return torch.nested.nested_tensor_from_jagged(
        rows, like.offsets(), min_seqlen=shortest, max_seqlen=longest
    )
