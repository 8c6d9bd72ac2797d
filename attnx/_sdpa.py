"""The drop-in call, and the cache that lets a repeated call skip its checks and its routing."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from attnx import _registry
from attnx._call import Call, Window
from attnx._checks import cast_for_autocast
from attnx._dense import attend_dense, check_dense, needs_splitting
from attnx._dispatch import ROUTE_CACHE_SIZE, find_route, has_nothing_to_compute
from attnx._forcing import BackendChoice, Forced, forced_by
from attnx._jagged import attend_jagged
from attnx._router import Route, announce, observers
from attnx._shapes import Shapes, fold, unfold
from attnx._spec import under_transform


class _Plan(NamedTuple):
    """What checking and routing found for one signature."""

    route: Route
    scale: float
    is_causal: bool
    shapes: Shapes | None  # None if the tensors need no folding


_plans: dict[tuple[object, ...], _Plan] = {}
_registry.change_listeners.append(_plans.clear)

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN_NUMBERS = (float, int, type(None))
_SIDES = (int, type(None))
_is_compiling = torch.compiler.is_compiling
_is_autocasting = torch._C._is_any_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled
_is_deterministic = torch._C._get_deterministic_algorithms
_PLAIN_LAYOUT = (None,) * 3 + (0, 0, None, None)  # the fields of Call that only other layouts set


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
    forced = forced_by(backend)

    plan = signature = None
    # Exact types keep out what hashes by identity (a tensor scale) or like a valid value (1 for True).
    if (
        not _is_compiling()
        and type(query) is type(key) is type(value) is Tensor
        and type(is_causal) is type(enable_gqa) is type(return_lse) is type(deterministic) is bool
        and type(dropout_p) in _PLAIN_NUMBERS
        and type(scale) in _PLAIN_NUMBERS
        and type(softcap) in _PLAIN_NUMBERS
        and (window is None or _is_plain_window(window))
        and not under_transform()
    ):
        try:
            signature = (
                query.shape, key.shape, value.shape, query.dtype, key.dtype, value.dtype,
                query.device, key.device, value.device,
                _is_grad_enabled(), query.requires_grad, key.requires_grad, value.requires_grad,
                dropout_p, is_causal, scale, enable_gqa, window, softcap, return_lse, deterministic, forced,
                q_offset if type(q_offset) is int else _signature(q_offset),
                None if attn_mask is None else _signature(attn_mask),
                None if bias is None else _signature(bias),
                None if relative_bias is None else _signature(relative_bias),
                None if alibi_slopes is None else _signature(alibi_slopes),
                None if sinks is None else _signature(sinks),
            )  # fmt: skip
            plan = _plans.get(signature)
        except (TypeError, RuntimeError):  # no plain tensor, or a nested one, which has no shape
            signature = None

    if plan is not None:
        route, scale, is_causal, shapes = plan
    call = tuple.__new__(Call, (
        query, key, value, scale, attn_mask, bias, relative_bias, alibi_slopes, sinks,
        is_causal, window, q_offset, softcap, dropout_p, return_lse, deterministic, *_PLAIN_LAYOUT,
    ))  # fmt: skip
    if plan is None:
        out, lse = _attend_unplanned(call, enable_gqa, forced, signature)
    else:
        if observers or route.slowness:
            announce(route)
        if shapes is None:
            out, lse = route.backend.attend(call)
        else:
            out, lse = route.backend.attend(fold(call, shapes))
            out, lse = unfold(out, shapes), unfold(lse, shapes) if return_lse and lse is not None else None
    return (out, lse) if return_lse else out  # type: ignore[return-value]


def _is_plain_window(window: Any) -> bool:
    return (
        type(window) is tuple and len(window) == 2 and type(window[0]) in _SIDES and type(window[1]) in _SIDES
    )


def _signature(tensor: Any) -> tuple[object, ...]:
    if type(tensor) not in _PLAIN_TENSORS:
        raise TypeError("only plain tensors are planned for")
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


def _attend_unplanned(
    raw: Call, enable_gqa: bool, forced: Forced, signature: tuple[object, ...] | None
) -> tuple[Tensor, Tensor | None]:
    if any(isinstance(x, Tensor) and x.is_nested for x in raw[:3]):
        return attend_jagged(raw, enable_gqa, forced)
    call, shapes = check_dense(raw, enable_gqa)
    if signature is not None and call.window == raw.window and not needs_splitting(call, shapes):
        _remember(signature, call, shapes, forced)
    return attend_dense(call, shapes, forced)


def _remember(signature: tuple[object, ...], call: Call, shapes: Shapes, forced: Forced) -> None:
    if has_nothing_to_compute(call):
        return
    folded = fold(call, shapes)
    is_unchanged = all(before is after for before, after in zip(call, folded, strict=True))
    if len(_plans) >= ROUTE_CACHE_SIZE:
        _plans.clear()
    _plans[signature] = _Plan(
        find_route(folded, forced), call.scale, call.is_causal, None if is_unchanged else shapes
    )
