"""The drop-in call."""

from collections.abc import Hashable
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnx._api.dense import attend_dense, check_dense
from attnx._api.jagged import attend_jagged, is_jagged
from attnx._api.mods import with_mods
from attnx._api.sharded import attend_sharded
from attnx._core.call import Call
from attnx._core.scalars import Window, check_flag
from attnx._mods.tracing import MaskMod, ScoreMod
from attnx._routing.forcing import BackendChoice, forced_by
from attnx._runtime import shortcuts
from attnx._runtime.checks import cast_for_autocast, is_sharded
from attnx._runtime.prepared import attend_prepared, eager_context, prepare
from attnx._runtime.shapes import fold, needs_rearranging
from attnx._torch.private import may_autocast
from attnx._torch.proxies import fx_leaf, has_proxy, record_call

_FIRST_NUMBER = Call._fields.index("is_causal")
_is_deterministic = torch.are_deterministic_algorithms_enabled


@overload
def scaled_dot_product_attention(  # type: ignore[overload-overlap]
    query: Tensor, key: Tensor, value: Tensor, *arguments: Any, return_max: Literal[True], **options: Any
) -> tuple[Tensor, ...]: ...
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
@fx_leaf  # type: ignore[misc]
def scaled_dot_product_attention(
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
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    block_mask: Any = None,
    return_max: bool = False,
    deterministic: bool | None = None,
    backend: BackendChoice = None,
) -> Tensor | tuple[Tensor, ...]:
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
        score_mod: (score, b, h, q_idx, kv_idx) -> the score to use instead, where q_idx = i + q_offset. Float
            tensors that it reads may require grad.
        mask_mod: (b, h, q_idx, kv_idx) -> whether the key is visible.
        block_mask: a BlockMask of torch's FlexAttention. It counts queries from 0, whatever `q_offset` is.
        return_max: also return, last, each row's largest visible score, [..., H, L]. It has no gradient.
        deterministic: ask for a bitwise repeatable backward. None follows torch.use_deterministic_algorithms.
        backend: a family, a backend, or several in order of preference.

    Raises:
        InvalidInputError: the arguments do not fit together.
        UnsupportedError: no forced backend can run the call.
    """
    if not type(query) is type(key) is Tensor and has_proxy(query, key, value):
        return record_call(scaled_dot_product_attention, locals())
    if may_autocast(query):
        query, key, value, attn_mask = cast_for_autocast(query, key, value, attn_mask)
    if deterministic is None:
        deterministic = _is_deterministic()
    forced = forced_by(backend, dropout_p)
    # In the order of Call's fields. Making the Call itself would take a tenth of a shortcut's time.
    fields: tuple[Any, ...] = (
        query, key, value, scale, attn_mask, bias, relative_bias, alibi_slopes, sinks,
        is_causal, window, q_offset, softcap, dropout_p, return_lse, deterministic,
    )  # fmt: skip
    if not (score_mod is None and mask_mod is None and block_mask is None and return_max is False):
        raw = with_mods(Call(*fields, forced=forced), score_mod, mask_mod, block_mask, enable_gqa)  # type: ignore[misc]
        return _attend_without_shortcut(raw, enable_gqa, check_flag("return_max", return_max))
    shortcut_key = None
    if not is_dynamo_compiling() and type(q_offset) is int:
        numbers = scale, fields[_FIRST_NUMBER:], enable_gqa, type(enable_gqa), forced
        shortcut_key, found = shortcuts.look_up(fields, numbers)
        for pick, fits, run in found:
            if fits(tensors := pick(fields)):
                return run(*tensors)
    raw = Call(*fields, forced=forced)  # type: ignore[misc]
    context = eager_context(raw, enable_gqa)
    out, lse = attend_prepared(raw, context, shortcut_key) or _attend_unprepared(raw, enable_gqa, context)
    return (out, lse) if return_lse else out  # type: ignore[return-value]


def _attend_without_shortcut(raw: Call, enable_gqa: bool, return_max: bool) -> Any:
    """The results of a call that has functions or a block mask, or asks for the rows' maxima."""
    return_lse = check_flag("return_lse", raw.return_lse)
    if return_max:
        raw = raw._replace(return_lse=True, return_max=True)
    context = eager_context(raw, enable_gqa)
    out, lse = attend_prepared(raw, context) or _attend_unprepared(raw, enable_gqa, context)
    if lse is None or not raw.return_lse:
        return out
    if not return_max:
        return out, lse
    row_max = lse.detach()[..., 1].contiguous()
    return (out, lse[..., 0].contiguous(), row_max) if return_lse else (out, row_max)


def _attend_unprepared(raw: Call, enable_gqa: bool, context: Hashable | None) -> tuple[Tensor, Tensor | None]:
    if is_jagged(raw):
        return attend_jagged(raw, enable_gqa)
    if is_sharded(raw.query):
        return attend_sharded(raw, enable_gqa)
    call, shapes = check_dense(raw, enable_gqa)
    if (
        context is not None
        and 0 not in (*shapes.batch, call.key.shape[-2])
        and not needs_rearranging(call, shapes)
    ):
        folded = fold(call, shapes)
        is_unchanged = all(before is after for before, after in zip(call, folded, strict=True))
        prepare(raw, context, folded, None if is_unchanged else shapes)
    return attend_dense(call, shapes)
