"""The drop-in call."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from attnx._api.dense import attend_dense, check_dense, needs_splitting
from attnx._api.jagged import attend_jagged, is_jagged
from attnx._api.sharded import attend_sharded
from attnx._core.call import Call, Window
from attnx._routing.forcing import BackendChoice, Forced, forced_by
from attnx._routing.router import announce, observers
from attnx._runtime.checks import cast_for_autocast, is_sharded
from attnx._runtime.shapes import fold, unfold
from attnx._runtime.signature import Signature, plans, remember, signature_of

_is_autocasting = torch._C._is_any_autocast_enabled
_new_tuple = tuple.__new__  # skips the constructor of Call, which is written in Python
_is_deterministic = torch.are_deterministic_algorithms_enabled


@overload
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, *arguments: Any, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *arguments: Any,
    return_lse: Literal[False] = ...,
    **options: Any,
) -> Tensor: ...
@overload
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, *arguments: Any, return_lse: bool, **options: Any
) -> Tensor | tuple[Tensor, Tensor]: ...
def scaled_dot_product_attention(  # type: ignore[misc]
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_offset: int | Tensor = 0,
    return_lse: bool = False,
    deterministic: bool | None = None,
    backend: BackendChoice = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """torch's scaled_dot_product_attention with more options, on the fastest backend that gets it right.

    For query i, key j and the distance d = j - (i + q_offset), the score is

        cap(scale * q.k) + bias + relative_bias[h, clamp(d, -R, R) + R] - slope * |d| + a float attn_mask

    where cap(s) = softcap * tanh(s / softcap). The softmax runs over the visible keys and the sink; then come
    dropout and the product with `value`. A row with nothing visible gives zeros. All options combine, and
    memory is linear in length on every backend but `math`.

    Args:
        query: [..., H, L, D]. Leading dimensions broadcast with those of `key` and `value`.
        key: [..., Hkv, S, D].
        value: [..., Hkv, S, Dv].
        attn_mask: broadcasts to [..., H, L, S]. Bool (True is visible) or float (added; may require grad).
        dropout_p: always applied, as in torch; pass 0 when evaluating.
        is_causal: hides keys with d > 0.
        scale: a multiplier; 1 / sqrt(D) by default.
        enable_gqa: lets H be a multiple of Hkv.
        bias: float, broadcasts to [..., H, L, S]; may require grad.
        relative_bias: float [H, 2R + 1], one value per clamped distance; may require grad.
        alibi_slopes: [H] or [B, H]; may require grad.
        window: (left, right) hides keys with d outside [-left, right]. None leaves a side open.
        softcap: a bound above 0 on the scaled product.
        sinks: [H], one more logit per head, which has no value; may require grad.
        q_offset: the key position of query 0, an int or an integer tensor [B]. S - L aligns bottom-right.
        return_lse: also return the differentiable natural log of the softmax's sum, [..., H, L].
        deterministic: ask for a bitwise repeatable backward. None follows torch.use_deterministic_algorithms.
        backend: a family, a backend, or several in order of preference.

    Raises:
        InvalidInputError: the arguments do not fit together.
        UnsupportedError: no forced backend can run the call.
    """
    if deterministic is None:
        deterministic = _is_deterministic()
    if _is_autocasting():
        query, key, value, attn_mask = cast_for_autocast(query, key, value, attn_mask)
    forced = forced_by(backend, dropout_p)
    signature = signature_of(
        query, key, value, scale, relative_bias, alibi_slopes, sinks, is_causal, window, softcap, dropout_p,
        return_lse, deterministic, forced, "dense", enable_gqa, attn_mask, bias, q_offset,
    )  # fmt: skip
    plan = None if signature is None else plans.get(signature)
    if plan is not None:
        route, scale, is_causal, window, softcap, dropout_p, shapes = plan
    fields: Any = (
        query, key, value, scale, attn_mask, bias, relative_bias, alibi_slopes, sinks, is_causal, window,
        q_offset, softcap, dropout_p, return_lse, deterministic, None, None, None, 0, 0, None, None,
    )  # fmt: skip
    if plan is None:
        out, lse = _attend_unplanned(Call(*fields), enable_gqa, forced, signature)
    else:
        if observers or route.slowness:
            announce(route)
        call = _new_tuple(Call, fields)
        if shapes is None:
            out, lse = route.backend.attend(call)
        else:
            out, lse = route.backend.attend(fold(call, shapes))
            out, lse = unfold(out, shapes), unfold(lse, shapes) if return_lse and lse is not None else None
    return (out, lse) if return_lse else out  # type: ignore[return-value]


def _attend_unplanned(
    raw: Call, enable_gqa: bool, forced: Forced, signature: Signature | None
) -> tuple[Tensor, Tensor | None]:
    if is_jagged(raw):
        return attend_jagged(raw, enable_gqa, forced)
    if is_sharded(raw.query):
        return attend_sharded(raw, enable_gqa, forced)
    call, shapes = check_dense(raw, enable_gqa)
    can_plan = signature is not None and 0 not in (*shapes.batch, call.key.shape[-2])
    if can_plan and not needs_splitting(call, shapes):
        folded = fold(call, shapes)
        is_unchanged = all(before is after for before, after in zip(call, folded, strict=True))
        remember(signature, folded, forced, None if is_unchanged else shapes)
    return attend_dense(call, shapes, forced)
