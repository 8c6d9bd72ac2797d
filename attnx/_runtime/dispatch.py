"""Takes a checked, four-dimensional call to its backend: at once, or through the operators of a graph."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import DIFFERENTIABLE_FIELDS, OPERAND_FIELDS, Call, Gradients
from attnx._core.device import Device, probe
from attnx._core.dropout import with_dropout_seeds
from attnx._core.errors import UnsupportedError
from attnx._core.spec import CallSpec, describe, needed_gradients, under_transform
from attnx._routing import forcing, registry, router
from attnx._routing.forcing import AUTOMATIC, Forced, forced_names, split_names
from attnx._routing.router import Route
from attnx._runtime import checks, ops
from attnx._runtime.indices import check_indices, with_int32_indices
from attnx._torch import checkpoint
from attnx._torch.tracing import is_known, is_tracing, may_recompute_anything
from attnx.backends.kernel import Forward, KernelBackend, gradients_by_autograd, is_opaque
from attnx.backends.math import MathBackend

ROUTE_CACHE_SIZE = 1024
_MATH = MathBackend()

# Each is shown every call that runs, and the gradients that it needs. While there is one, no call is planned.
recorders: list[Callable[[Call, CallSpec, Forced, frozenset[str]], None]] = []


def has_nothing_to_compute(call: Call) -> bool:
    """Whether a dimension is empty or the tensors have no data. The formula alone gives such a result."""
    sizes = (call.key_capacity, call.query.numel(), call.key.numel(), call.value.numel())
    return call.query.is_meta or any(is_known(size == 0) for size in sizes)


def routing_spec(call: Call, device: Device, forced: Forced) -> CallSpec:
    """The description by which an eager call is routed."""
    allowed = [registry.backends()[m] for name in forced_names(forced) for m in registry.members(name)]
    if len(allowed) != 1:
        for gradients in _foreseen_gradients(call):
            spec = describe(call, device, gradients)
            if not allowed or any(registry.fits(backend, spec) for backend in allowed):
                return spec
    return describe(call, device, needed_gradients(call))


def _foreseen_gradients(call: Call) -> Iterator[frozenset[str]]:
    """A reentrant checkpoint runs a call without gradients, then with them. Both must take one route."""
    given = {name: x for name in DIFFERENTIABLE_FIELDS if (x := getattr(call, name)) is not None}
    learned = frozenset(name for name, x in given.items() if x.requires_grad or name in OPERAND_FIELDS)
    if call.dropout_p:
        # The first run cannot see that a computed bias will need a gradient, and another library's dropout
        # mask in the second would be silently wrong. So neither run's route depends on what is needed.
        yield frozenset(name for name, x in given.items() if x.is_floating_point())
        yield learned
    elif call.cache_seqlens is None and not torch.is_grad_enabled() and checkpoint.is_first_of_two_runs():
        yield learned


cached_route = functools.lru_cache(ROUTE_CACHE_SIZE)(router.choose)
registry.change_listeners.append(cached_route.cache_clear)


def find_route(call: Call, forced: Forced) -> Route:
    return cached_route(routing_spec(call, probe(call.query.device), forced), forced)


def announce(route: Route, call: Call, forced: Forced, wanted: frozenset[str] | None = None) -> None:
    """Report a call that is about to run without a plan. `wanted` defaults to what autograd will ask for."""
    router.announce(route)
    for recorder in recorders:
        recorder(call, route.spec, forced, needed_gradients(call) if wanted is None else wanted)


def dispatch(call: Call, forced: Forced) -> tuple[Tensor, Tensor | None]:
    """Route the call and run it: the output and, if it asks for one, the lse. Indices may be int64."""
    if is_tracing() or any(map(is_opaque, call)) or torch.jit.is_tracing() or checkpoint.is_selective():
        return _record(call, forced)
    check_indices(call)
    call = with_int32_indices(call)
    if has_nothing_to_compute(call):
        forced_names(forced)
        return _MATH.attend(call)
    route = find_route(call, forced)
    announce(route, call, forced)
    return route.backend.attend(call)


def _record(call: Call, forced: Forced) -> tuple[Tensor, Tensor | None]:
    """Express the call in operators, for a tracer, a tensor subclass or a checkpoint's policy to see."""
    checks.check_unsharded(call)
    call, names = _with_recorded_dropout_keys(call), split_names(forced)
    if under_transform() or torch.jit.is_tracing():
        if names and names != [AUTOMATIC] and _MATH.name not in names:
            raise UnsupportedError(
                f"The call is forced to {forced}, but only math runs a traced torch.func transform, "
                "forward-mode AD or torch.jit.trace. Add 'math' to the list, or let attnx choose the backend."
            )
        return _MATH.attend(call)
    if names == [_MATH.name] or has_nothing_to_compute(call):
        return _MATH.attend(call)
    out, lse, _ = ops.attention(*ops.flatten(call, forced))
    return out, lse if call.return_lse else None


def _with_recorded_dropout_keys(call: Call) -> Call:
    if not (call.dropout_p and torch.compiler.is_dynamo_compiling() and may_recompute_anything()):
        return with_dropout_seeds(call)
    # To save memory the backward may repeat any operator, and it restores the generator only for those
    # within a checkpoint (pytorch/pytorch#190758).
    keys = torch.utils.checkpoint.checkpoint(
        lambda: ops.redraw_keys(with_dropout_seeds(call).dropout_keys), use_reentrant=False
    )
    return call._replace(dropout_keys=keys)


def _route_in_graph(call: Call, forced: Forced, wanted: frozenset[str]) -> Route:
    spec = describe(call, probe(call.query.device), wanted)
    if has_nothing_to_compute(call):
        return Route(_MATH, spec, "a dimension is empty")
    return cached_route(spec, forced)


def _forward_in_graph(call: Call, forced: Forced, wanted: frozenset[str]) -> tuple[Forward, Backend]:
    call = checks.with_known_sizes(call)
    check_indices(call)
    call = with_int32_indices(call)
    forcing.carry_into_checkpoints()
    route = _route_in_graph(call, forced, wanted)
    announce(route, call, forced, wanted)
    if isinstance(route.backend, KernelBackend):
        return route.backend.forward(call, bool(wanted)), route.backend
    return Forward(*route.backend.attend(call)), route.backend


def _backward_in_graph(
    call: Call,
    forced: Forced,
    wanted: frozenset[str],
    forward: Forward,
    author: Backend | None,
    d_out: Tensor,
    d_lse: Tensor | None,
) -> Gradients:
    call = with_int32_indices(checks.with_known_sizes(call))
    backend = author or _route_in_graph(call, forced, wanted).backend
    if isinstance(backend, KernelBackend):
        return backend.backward(call, forward, d_out, d_lse, wanted)
    # Any other backend is run again under autograd, which the dispatcher has switched off down here.
    leaves = {name: getattr(call, name).detach().requires_grad_() for name in wanted}
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False),
        torch.no_grad(),
    ):
        return gradients_by_autograd(backend, call._replace(**leaves), d_out, d_lse, wanted)


ops.implement(_forward_in_graph, _backward_in_graph)
