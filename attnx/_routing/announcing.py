"""Reports each call that is about to run: to the observers, and to the user if it takes a slow path."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

from attnx._core.backend import Backend
from attnx._core.call import Call
from attnx._core.environment import is_switched_on
from attnx._core.errors import SlowPathWarning, UnsupportedError
from attnx._core.spec import CallSpec, describe_with, needed_gradients
from attnx._routing import registry
from attnx._routing.router import Route, candidates_for


class RoutedCall(NamedTuple):
    """A call that is about to run. Whoever keeps one keeps its tensors alive."""

    backend: Backend
    spec: CallSpec
    why: str
    call: Call
    wanted: frozenset[str]  # the gradients that its backward will be asked for


# Each is told of every call that runs.
observers: list[Callable[[RoutedCall], None]] = []
_warned: set[tuple[object, ...]] = set()


def _slow_path_message(route: Route, call: Call) -> str:
    backend, spec = route.backend, _spec_of(call, route)
    candidates = candidates_for(spec, None)[0]
    better = [
        b for b in candidates[: candidates.index(backend)] if not b.capabilities.device_refusal(spec.device)
    ]
    problems = [
        f"\n  {b.name}: {reason.problem}" for b in better for reason in registry.refusals(b, spec)[:1]
    ]
    remedy = "Change what stands in the way" if problems else "Call torch's own function on this device"
    return (
        f"This call ({spec}) falls back to {backend.name}, {route.slowness}. "
        f"{remedy}, or pass backend={backend.name!r} to accept it.{''.join(problems)}"
    )


def announce(route: Route, call: Call, wanted: frozenset[str] | None = None) -> None:
    """Report a call that is about to run: warn of a slow path, or refuse it, and tell the observers.

    `wanted` defaults to the gradients that autograd will ask for.
    """
    if route.slowness is not None:
        if is_switched_on("ATTNX_STRICT"):
            raise UnsupportedError(f"ATTNX_STRICT is set. {_slow_path_message(route, call)}")
        kind = (route.backend.name, route.spec.dtype, route.spec.features, route.spec.head_size)
        if kind not in _warned:
            _warned.add(kind)
            warnings.warn(_slow_path_message(route, call), SlowPathWarning, stacklevel=_frames_to_caller())
    for observer in observers:
        gradients = needed_gradients(call) if wanted is None else wanted
        observer(RoutedCall(route.backend, _spec_of(call, route), route.why, call, gradients))


def _spec_of(call: Call, route: Route) -> CallSpec:
    return describe_with(call, route.spec.device, route.spec.features)


def _frames_to_caller() -> int:
    package, frame, depth = os.path.dirname(os.path.dirname(__file__)) + os.sep, sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, depth = frame.f_back, depth + 1
    return depth
