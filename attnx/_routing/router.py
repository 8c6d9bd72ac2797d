"""Chooses the backend for a described call."""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from attnx._core.backend import Backend
from attnx._core.capabilities import Reason
from attnx._core.errors import SlowPathWarning, UnsupportedError
from attnx._core.spec import CallSpec
from attnx._core.text import format_table
from attnx._routing import registry, tuned
from attnx._routing.forcing import Forced, forced_names, is_switched_on
from attnx._routing.ranking import default_order
from attnx._routing.registry import Assumptions
from attnx._routing.tuning_file import Entry

logger = logging.getLogger("attnx")

# cuDNN builds for about 0.1 s at each new shape. It gets this many shapes in a process, and keeps them,
# so a model with fixed shapes runs on it and one with changing lengths pays a bounded price. Calls of one
# query are counted apart, or a growing cache would take all the builds.
MAX_SHAPE_BUILDS = 8
_built_shapes: set[tuple[str, CallSpec]] = set()
_warned: set[tuple[object, ...]] = set()


class Route(NamedTuple):
    """A choice, fit for caching."""

    backend: Backend
    spec: CallSpec
    why: str
    slowness: str | None = None  # set for an unforced fallback on a GPU


# Each is told of every call that runs.
observers: list[Callable[[Route], None]] = []


@dataclass(frozen=True)
class Decision:
    """Where a call would go, and why. Prints as a table."""

    call: str
    backend: str | None  # None if a forced choice admits no backend that fits
    why: str
    fitting: list[str]  # every backend that could run it, best first
    rejected: dict[str, list[Reason]]

    def to_dict(self) -> dict[str, object]:
        rejected = {name: [vars(reason) for reason in reasons] for name, reasons in self.rejected.items()}
        return {**vars(self), "rejected": rejected}

    def __str__(self) -> str:
        rows = [[name, "chosen" if name == self.backend else "fits", ""] for name in self.fitting]
        for name, reasons in self.rejected.items():
            rows.append([name, "rejected", "\n".join(reason.problem for reason in reasons)])
        table = format_table(["backend", "verdict", "reasons"], rows)
        return f"{self.call}\n-> {self.backend or 'no backend'}: {self.why}\n\n{table}"


def _candidates(
    spec: CallSpec, forced: Forced, assume: Assumptions | None = None
) -> tuple[list[Backend], str]:
    """The backends that may run the call, in the order in which they are tried, and the grounds for it."""
    backends = registry.backends()
    order, why = default_order(spec)
    names = forced_names(forced)
    if names:
        order = [member for name in names for member in order if member in registry.members(name)]
        why = f"forced to {', '.join(names)}"
    candidates = [backends[name] for name in dict.fromkeys(order)]
    if not names and not _has_builds_left(spec):
        # A stable sort: a backend that is out of builds still beats the unfused ones.
        candidates.sort(key=lambda b: 2 if not b.capabilities.fused else _needs_build(b, spec))
    if not names and (measured := tuned.find(spec, assume)) is not None:
        return _in_tuned_order(candidates, spec, measured.entry), measured.why
    return candidates, why


def _in_tuned_order(candidates: list[Backend], spec: CallSpec, entry: Entry) -> list[Backend]:
    """Those that were timed lead, and those that failed come last."""
    # The very shape that was timed is worth its build. The nearby ones that share its entry are countless.
    may_build = entry["shape"] == tuned.shape_of(spec) or _has_builds_left(spec)

    def rank(backend: Backend) -> int:
        if backend.name in entry["order"] and (may_build or not _needs_build(backend, spec)):
            return entry["order"].index(backend.name)
        return len(entry["order"]) + (backend.name in entry["failed"])

    return sorted(candidates, key=rank)


def _has_builds_left(spec: CallSpec) -> bool:
    alike = [built for _, built in tuple(_built_shapes) if (built.q_len == 1) == (spec.q_len == 1)]
    return len(alike) < MAX_SHAPE_BUILDS


def _needs_build(backend: Backend, spec: CallSpec) -> bool:
    return backend.capabilities.builds_per_shape and (backend.name, spec) not in _built_shapes


def choose(spec: CallSpec, forced: Forced, admits: Callable[[Backend], bool] | None = None) -> Route:
    """The best backend that takes the call, among those that `admits` accepts."""
    candidates, why = _candidates(spec, forced)
    if admits is not None:
        candidates = list(filter(admits, candidates))
    backend = next((candidate for candidate in candidates if registry.fits(candidate, spec)), None)
    if backend is None:
        raise UnsupportedError(
            f"No backend can run this call ({spec}), {why}:{_objections(candidates, spec)}"
        )
    is_forced = bool(forced_names(forced))
    if not is_forced and _needs_build(backend, spec) and _has_builds_left(spec):
        _built_shapes.add((backend.name, spec))
    logger.info("%s -> %s (%s)", spec, backend.name, why)
    return Route(backend, spec, why, None if is_forced else _slowness(backend, spec, candidates))


def _objections(backends: list[Backend], spec: CallSpec) -> str:
    return "".join(f"\n  {b.name}: {reason}" for b in backends for reason in registry.refusals(b, spec))


def _slowness(backend: Backend, spec: CallSpec, candidates: list[Backend]) -> str | None:
    if not backend.capabilities.linear_memory and (spec.device.is_gpu or spec.device.kind == "mps"):
        cost = "whose memory is quadratic in length"
    elif not backend.capabilities.fused and spec.device.is_gpu:
        cost = "which is much slower than a fused kernel"
    else:
        return None
    better = [
        b for b in candidates[: candidates.index(backend)] if not b.capabilities.device_refusal(spec.device)
    ]
    problems = (
        f"\n  {b.name}: {reason.problem}" for b in better for reason in registry.refusals(b, spec)[:1]
    )
    return (
        f"This call ({spec}) falls back to {backend.name}, {cost}. "
        f"Change what stands in the way, or pass backend={backend.name!r} to accept it.{''.join(problems)}"
    )


def announce(route: Route) -> None:
    """Report a call that is about to run: warn of a slow path, or refuse it, and tell the observers."""
    if route.slowness is not None:
        if is_switched_on("ATTNX_STRICT"):
            raise UnsupportedError(f"ATTNX_STRICT is set. {route.slowness}")
        kind = (route.backend.name, route.spec.dtype, route.spec.features, route.spec.head_size)
        if kind not in _warned:
            _warned.add(kind)
            warnings.warn(route.slowness, SlowPathWarning, stacklevel=_frames_to_caller())
    for observer in observers:
        observer(route)


def _frames_to_caller() -> int:
    package, frame, depth = os.path.dirname(os.path.dirname(__file__)) + os.sep, sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, depth = frame.f_back, depth + 1
    return depth


def decide(spec: CallSpec, forced: Forced, assume: Assumptions | None = None) -> Decision:
    """What `choose` would do, with every backend's verdict. Changes nothing."""
    candidates, why = _candidates(spec, forced, assume)
    everyone = dict.fromkeys(candidates + _candidates(spec, None, assume)[0])
    reasons = {backend.name: registry.refusals(backend, spec, assume) for backend in everyone}
    return Decision(
        call=str(spec),
        backend=next((backend.name for backend in candidates if not reasons[backend.name]), None),
        why=why,
        fitting=[name for name, against in reasons.items() if not against],
        rejected={name: against for name, against in reasons.items() if against},
    )
