"""Attention over sequences packed end to end."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from attnx._api.dense import check_scalars
from attnx._core.call import Call, Window
from attnx._core.errors import InvalidInputError
from attnx._routing.forcing import BackendChoice, forced_by
from attnx._runtime import checks
from attnx._runtime.dispatch import dispatch
from attnx._runtime.signature import attend_sequences, plans, remember, signature_of
from attnx._torch.tracing import is_known


@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, *arguments: Any, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *arguments: Any,
    return_lse: Literal[False] = ...,
    **options: Any,
) -> Tensor: ...
@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, *arguments: Any, return_lse: bool, **options: Any
) -> Tensor | tuple[Tensor, Tensor]: ...
def varlen_attention(  # type: ignore[misc]
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    scale: float | None = None,
    relative_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    backend: BackendChoice = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each of several sequences. Each one's last query sits at its last key.

    The options mean what they do in `scaled_dot_product_attention`; GQA needs no flag.

    Args:
        query: [query tokens, H, D].
        key: [key tokens, Hkv, D].
        value: [key tokens, Hkv, Dv].
        cu_seqlens_q: integer [sequences + 1], rising from 0: sequence b has rows cu[b] to cu[b + 1].
        cu_seqlens_k: the same for keys.
        max_seqlen_q: at least the length of the longest sequence of queries.
        max_seqlen_k: the same for keys.

    Returns:
        [query tokens, H, Dv], zero past the last offset; with `return_lse`, also the lse [H, query tokens].
    """
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    if torch._C._is_any_autocast_enabled():
        query, key, value = checks.cast_for_autocast(query, key, value)
    forced = forced_by(backend, dropout_p)
    signature = signature_of(
        query, key, value, scale, relative_bias, alibi_slopes, sinks, is_causal, window, softcap, dropout_p,
        return_lse, deterministic, forced, "packed", True, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k,
    )  # fmt: skip
    plan = None if signature is None else plans.get(signature)
    if plan is None:
        _check_shapes(query, key, value, cu_seqlens_q, cu_seqlens_k)
        max_seqlen_q = checks.check_longest("q", max_seqlen_q)
        max_seqlen_k = checks.check_longest("k", max_seqlen_k)
    else:
        route, scale, is_causal, window, softcap, dropout_p, _ = plan
    fields: Any = (
        _as_batch(query), _as_batch(key), _as_batch(value), scale, None, None, relative_bias, alibi_slopes,
        sinks, is_causal, window, None, softcap, dropout_p, return_lse, deterministic, None, cu_seqlens_q,
        cu_seqlens_k, max_seqlen_q, max_seqlen_k, None, None,
    )  # fmt: skip
    if plan is None:
        call = checks.with_sequence_terms(check_scalars(Call(*fields)))
        out, lse = dispatch(call, forced)
        remember(signature, call, forced)
    else:
        out, lse = attend_sequences(route, tuple.__new__(Call, fields))
    # Not out[0], whose backward would copy the gradient.
    rows = out.squeeze(0).transpose(0, 1)
    return (rows, lse.squeeze(0)) if return_lse and lse is not None else rows


def _as_batch(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1).unsqueeze(0)


def _check_shapes(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> None:
    checks.check_operands(query, key, value)
    if not query.dim() == key.dim() == value.dim() == 3 or key.shape[:2] != value.shape[:2]:
        raise InvalidInputError(
            f"query, key and value have shapes {[list(x.shape) for x in (query, key, value)]}, but must be "
            "[query tokens, H, D], [key tokens, Hkv, D] and [key tokens, Hkv, Dv]."
        )
    checks.check_head_groups(query.shape[1], key.shape[1])
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        checks.check_tensor(name, offsets, query, checks.INTEGER_DTYPES)
        if offsets.dim() != 1 or is_known(offsets.shape[0] < 2):
            raise InvalidInputError(
                f"{name} has shape {list(offsets.shape)}, but must be [sequences + 1], as in [0, 3, 8]."
            )
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise InvalidInputError(
            f"cu_seqlens_q has {cu_seqlens_q.shape[0]} offsets and cu_seqlens_k {cu_seqlens_k.shape[0]}, but "
            "both must have one more than there are sequences."
        )
