"""Attention over sequences packed end to end."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from attnx._api.mods import with_mods
from attnx._core.call import Call, Forced
from attnx._core.errors import InvalidInputError
from attnx._core.scalars import Window
from attnx._mods.tracing import MaskMod, ScoreMod
from attnx._routing.forcing import BackendChoice, forced_by
from attnx._runtime import checks
from attnx._runtime.dispatch import dispatch
from attnx._runtime.prepared import attend_prepared, eager_context, prepare
from attnx._runtime.shapes import check_sequence_terms
from attnx._torch.private import may_autocast
from attnx._torch.proxies import fx_leaf, has_proxy, record_call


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
@fx_leaf  # type: ignore[misc]
def varlen_attention(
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
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    deterministic: bool | None = None,
    backend: BackendChoice = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each of several sequences. Each one's last query sits at its last key.

    The options mean what they do in `scaled_dot_product_attention`; GQA needs no flag. In `score_mod` and
    `mask_mod`, b numbers the sequence, and both positions count from its first key.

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
    if not type(query) is type(key) is Tensor and has_proxy(query, key, value):
        return record_call(varlen_attention, locals())
    if may_autocast(query):
        query, key, value = checks.cast_for_autocast(query, key, value)
    raw = packed_call(
        query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal, dropout_p,
        scale, relative_bias, alibi_slopes, window, softcap, sinks, return_lse, score_mod, mask_mod,
        deterministic, forced_by(backend, dropout_p),
    )  # fmt: skip
    context = eager_context(raw)
    if (results := attend_prepared(raw, context)) is None:
        call = check_packed(raw, query, key, value)
        prepare(raw, context, call)
        results = dispatch(call)
    return as_rows(*results, return_lse)


def packed_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool,
    dropout_p: float,
    scale: float | None,
    relative_bias: Tensor | None,
    alibi_slopes: Tensor | None,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
    deterministic: bool | None,
    forced: Forced,
) -> Call:
    """The unchecked call for `varlen_attention`, which passes its arguments by position for speed."""
    try:
        operands = as_batch(query), as_batch(key), as_batch(value)
    except (AttributeError, IndexError, RuntimeError, TypeError):
        _check_shapes(query, key, value, cu_seqlens_q, cu_seqlens_k)  # says what is wrong with them
        raise
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    raw = Call(
        *operands,
        scale,  # type: ignore[arg-type]
        relative_bias=relative_bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        is_causal=is_causal,
        window=window,
        q_offset=None,
        softcap=softcap,
        dropout_p=dropout_p,
        return_lse=return_lse,
        deterministic=deterministic,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        forced=forced,
    )
    return raw if score_mod is None and mask_mod is None else with_mods(raw, score_mod, mask_mod)


def check_packed(raw: Call, query: Tensor, key: Tensor, value: Tensor) -> Call:
    """The checked form of a packed call. Errors speak of the operands as they were given, [tokens, H, D]."""
    _check_shapes(query, key, value, raw.cu_seqlens_q, raw.cu_seqlens_k)
    return check_sequence_terms(checks.check_scalars(raw))


def as_rows(out: Tensor, lse: Tensor | None, return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    """The results of a packed call in the public layout."""
    # Not out[0], whose backward would copy the gradient.
    rows = out.squeeze(0).transpose(0, 1)
    return (rows, lse.squeeze(0)) if return_lse and lse is not None else rows


def as_batch(rows: Tensor) -> Tensor:
    """[tokens, H, D] as [1, H, tokens, D]."""
    return rows.transpose(0, 1).unsqueeze(0)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Any, cu_seqlens_k: Any) -> None:
    checks.check_operands(query, key, value)
    if not query.dim() == key.dim() == value.dim() == 3 or key.shape[:2] != value.shape[:2]:
        raise InvalidInputError(
            f"query, key and value have shapes {[list(x.shape) for x in (query, key, value)]}, but must be "
            "[query tokens, H, D], [key tokens, Hkv, D] and [key tokens, Hkv, Dv]."
        )
    checks.check_head_groups(query.shape[1], key.shape[1])
    checks.check_offset_pair(cu_seqlens_q, cu_seqlens_k, query)
