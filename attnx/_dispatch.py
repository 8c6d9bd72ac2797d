"""Takes a checked, four-dimensional call to its backend."""

import functools

from torch import Tensor

from attnx import _registry, _router
from attnx._call import Call
from attnx._device import Device, probe
from attnx._forcing import Forced, forced_names
from attnx._router import Route
from attnx._spec import CallSpec, describe, needed_gradients
from attnx.backends.math import MathBackend

ROUTE_CACHE_SIZE = 1024


def has_nothing_to_compute(call: Call) -> bool:
    """Whether a dimension is empty or the tensors have no data. The formula alone gives such a result."""
    operands = (call.query, call.key, call.value)
    return call.query.is_meta or call.key_capacity == 0 or any(x.numel() == 0 for x in operands)


def routing_spec(call: Call, device: Device, forced: Forced) -> CallSpec:
    """The description by which the call is routed."""
    gradients = needed_gradients(call)
    if call.dropout_p and not forced_names(forced):
        # Reentrant checkpointing runs the call once without gradients and once with them. Both runs must
        # take the same route, or the backward would see another library's dropout mask.
        learnable = {
            name: getattr(call, name) for name in ("query", "attn_mask", "bias", "relative_bias", "sinks")
        }
        gradients |= {name for name, x in learnable.items() if x is not None and x.is_floating_point()}
        if call.alibi_slopes is not None and call.alibi_slopes.requires_grad:
            gradients |= {"alibi_slopes"}
    return describe(call, device, gradients)


_choose = functools.lru_cache(ROUTE_CACHE_SIZE)(_router.choose)
_registry.change_listeners.append(_choose.cache_clear)


def find_route(call: Call, forced: Forced) -> Route:
    return _choose(routing_spec(call, probe(call.query.device), forced), forced)


def dispatch(call: Call, forced: Forced) -> tuple[Tensor, Tensor | None]:
    """Route the call and run it: the output and, if it asks for one, the lse."""
    if has_nothing_to_compute(call):
        forced_names(forced)
        return MathBackend().attend(call)
    route = find_route(call, forced)
    _router.announce(route)
    return route.backend.attend(call)
