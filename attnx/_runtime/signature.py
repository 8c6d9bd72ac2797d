"""The cache that lets a repeated call skip its checks and its routing."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from attnx._core.call import Call, Window
from attnx._routing import registry
from attnx._routing.forcing import Forced
from attnx._routing.router import Route, announce, observers
from attnx._runtime.checks import with_shared_slopes
from attnx._runtime.dispatch import ROUTE_CACHE_SIZE, find_route, has_nothing_to_compute, recorders
from attnx._runtime.indices import check_indices, with_int32_indices
from attnx._runtime.shapes import Shapes
from attnx._torch.checkpoint import is_first_of_two_runs

Signature = tuple[object, ...]
# What checking and routing found: the route, scale, is_causal, window, softcap, dropout_p and, if the tensors
# of a dense call need folding, their shapes. A plain tuple unpacks quicker than a named one.
Plan = tuple[Route, float, bool, Window | None, float | None, float, Shapes | None]

plans: dict[Signature, Plan] = {}
registry.change_listeners.append(plans.clear)

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN_NUMBERS = (float, int)
_STRIDED = torch.strided
_SIDES = (int, type(None))
_is_grad_enabled = torch.is_grad_enabled
_is_outside_function = torch._C._is_fwd_grad_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active


def signature_of(
    query: Any,
    key: Any,
    value: Any,
    scale: Any,
    relative_bias: Any,
    alibi_slopes: Any,
    sinks: Any,
    is_causal: Any,
    window: Any,
    softcap: Any,
    dropout_p: Any,
    return_lse: Any,
    deterministic: Any,
    forced: Forced,
    kind: str,
    enable_gqa: Any,
    first: Any,
    second: Any,
    size: Any = 0,
    other_size: Any = 0,
) -> Signature | None:
    """All that checking and routing depend on, or None for a call that must take the general path.

    `first` and `second` are tensors, and `size` and `other_size` integers, that only this `kind` of call has.
    """
    # Exact types keep out what hashes by identity (a tensor scale) or like a valid value (1 for True).
    if (
        is_dynamo_compiling()
        or not type(query) is type(key) is type(value) is Tensor
        or not type(is_causal) is type(enable_gqa) is type(return_lse) is type(deterministic) is bool
        or type(dropout_p) not in _PLAIN_NUMBERS
        or (scale is not None and type(scale) not in _PLAIN_NUMBERS)
        or (softcap is not None and type(softcap) not in _PLAIN_NUMBERS)
        or (window is not None and not _is_plain_window(window))
        or _count_dispatch_modes()
        or _is_transforming()
        or forward_ad._current_level >= 0
        or not query.layout is key.layout is value.layout is _STRIDED
        or not (dtype := query.dtype) is key.dtype is value.dtype
        or not (device := query.device) == key.device == value.device
    ):
        return None
    try:
        return (
            query.shape, key.shape, value.shape, dtype, device,
            (query.requires_grad, key.requires_grad, value.requires_grad) if _is_grad_enabled()
            else not _is_outside_function() and is_first_of_two_runs(),
            dropout_p, is_causal, scale, window, softcap, return_lse, deterministic, forced, kind, enable_gqa,
            None if relative_bias is None else _facts(relative_bias),
            None if alibi_slopes is None else _facts(alibi_slopes),
            None if sinks is None else _facts(sinks),
            None if first is None else _facts(first),
            None if second is None else _facts(second),
            size if type(size) is int else _facts(size),
            other_size if type(other_size) is int else _facts(other_size),
        )  # fmt: skip
    except (TypeError, RuntimeError):  # no plain tensor, or a nested one, which has no shape
        return None


def _is_plain_window(window: Any) -> bool:
    return (
        type(window) is tuple and len(window) == 2 and type(window[0]) in _SIDES and type(window[1]) in _SIDES
    )


def _facts(tensor: Any) -> Signature:
    if type(tensor) not in _PLAIN_TENSORS:
        raise TypeError("only plain tensors are planned for")
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad


def remember(signature: Signature | None, call: Call, forced: Forced, shapes: Shapes | None = None) -> None:
    """Keep the route of a checked, four-dimensional call for the next one with this signature."""
    if signature is None or recorders or has_nothing_to_compute(call) or torch.jit.is_tracing():
        return
    route = find_route(call, forced)
    if len(plans) >= ROUTE_CACHE_SIZE:
        plans.clear()
    plans[signature] = (route, call.scale, call.is_causal, call.window, call.softcap, call.dropout_p, shapes)


def attend_sequences(route: Route, call: Call) -> tuple[Tensor, Tensor | None]:
    """Run a packed or cached call by its plan. No signature covers the values and strides of its indices."""
    check_indices(call)
    if observers or route.slowness:
        announce(route)
    return route.backend.attend(with_int32_indices(with_shared_slopes(call)))
