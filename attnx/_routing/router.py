"""Chooses the backend for a described call."""

import collections
import logging
from collections.abc import Callable, Hashable
from typing import NamedTuple

from attnx._core.backend import Backend
from attnx._core.cache import BoundedCache
from attnx._core.call import Call, Forced
from attnx._core.errors import UnsupportedError
from attnx._core.spec import CallSpec, describe_with, lengths_of, reads_sizes, without_sizes
from attnx._routing import ranking, registry, tuned
from attnx._routing.forcing import forced_names
from attnx._routing.registry import Assumptions
from attnx._routing.tuning_file import Entry

Condition = Callable[[CallSpec], bool]

logger = logging.getLogger("attnx")

# cuDNN builds for about 0.1 s at each new shape. It gets this many shapes in a process, and keeps them,
# so a model with fixed shapes runs on it and one with changing lengths pays a bounded price. Calls of one
# query are counted apart, or a growing cache would take all the builds.
MAX_SHAPE_BUILDS = 8
_built_shapes: dict[bool, set[tuple[str, CallSpec]]] = collections.defaultdict(set)  # by q_len == 1
_built_lengths: set[tuple[int, int]] = set()  # their q_len and kv_len, which rule out most calls quickly


class Route(NamedTuple):
    """The backend chosen for a call, and why. It holds no tensors, so it can be cached."""

    backend: Backend
    spec: CallSpec  # of the call, or of another of its kind
    why: str
    slowness: str | None = None  # what an unforced fallback on an accelerator costs


def candidates_for(
    spec: CallSpec, forced: Forced, assume: Assumptions | None = None
) -> tuple[list[Backend], str]:
    """The backends that may run the call, in the order in which they are tried, and the grounds for it."""
    backends = registry.backends()
    order, why = ranking.default_order(spec)
    names = forced_names(forced)
    if names:
        order = [member for name in names for member in order if member in registry.members(name)]
        why = f"forced to {', '.join(names)}"
    candidates = [backends[name] for name in dict.fromkeys(order)]
    if not names and not _has_builds_left(spec) and any(_may_build(x, spec) for x in candidates):
        # A stable sort: a backend that is out of builds still beats the unfused ones.
        candidates.sort(key=lambda b: 2 if not b.capabilities.fused else _needs_build(b, spec))
    if not names and (measured := tuned.find(spec, assume)) is not None:
        return _in_tuned_order(candidates, spec, measured.entry), measured.why
    return candidates, why


def _in_tuned_order(candidates: list[Backend], spec: CallSpec, entry: Entry) -> list[Backend]:
    """The candidates in the tuned order: those that were timed first, and those that failed last."""
    # The very shape that was timed is worth its build. The nearby ones that share its entry are countless.
    may_build = entry["shape"] == tuned.shape_of(spec) or _has_builds_left(spec)

    def rank(backend: Backend) -> int:
        if backend.name in entry["order"] and (may_build or not _needs_build(backend, spec)):
            return entry["order"].index(backend.name)
        return len(entry["order"]) + (backend.name in entry["failed"])

    return sorted(candidates, key=rank)


def _may_build(backend: Backend, spec: CallSpec) -> bool:
    """Whether the backend builds for each shape, and its declaration admits calls of this kind."""
    declared = backend.capabilities
    if not declared.builds_per_shape:
        return False
    return not (declared.device_refusal(spec.device) or any(declared.call_refusals(spec)))


def forget_builds() -> None:
    """Route the calls from here on as a new process would, with all its builds left."""
    _built_shapes.clear()
    _built_lengths.clear()
    registry.forget_choices()


def _has_builds_left(spec: CallSpec) -> bool:
    return len(_built_shapes[spec.q_len == 1]) < MAX_SHAPE_BUILDS


def _needs_build(backend: Backend, spec: CallSpec) -> bool:
    return (
        backend.capabilities.builds_per_shape and (backend.name, spec) not in _built_shapes[spec.q_len == 1]
    )


class Shortlist:
    """Routes the calls of one kind, which differ only in their sizes.

    Whatever does not depend on a size is worked out once. What is left for each call is to find its class of
    sizes, which settles the order, and to test those limits of the backends that read a size.
    """

    def __init__(self, example: CallSpec, forced: Forced) -> None:
        self._example = example
        self._forced, self._is_forced = forced, bool(forced_names(forced))
        candidates = candidates_for(example, forced)[0]
        self._ranks_by_size = len(candidates) > 1 and ranking.depends_on_sizes(example)
        self._counts_builds = not self._is_forced and any(_may_build(x, example) for x in candidates)
        self._is_tuned = not self._is_forced and bool(tuned.size_classes(example))
        self._fixed_route: Route | None = None  # once one has been found without a look at any size
        self._routes_by_class: dict[Hashable, Route] = {}  # where the class of sizes alone decides
        self._entries: BoundedCache[Hashable, tuned.Tuned | None] = BoundedCache(256)
        self._orders: BoundedCache[Hashable, _Order] = BoundedCache(256)

    def find_for(self, call: Call) -> Route | None:
        """`find` for a call, which is described only if its sizes matter or are to be logged."""
        if not logger.isEnabledFor(logging.INFO):
            if self._fixed_route is not None:
                return self._fixed_route
            if self._routes_by_class and (route := self._routes_by_class.get(self._class(*lengths_of(call)))):
                return route
        return self.find(describe_with(call, self._example.device, self._example.features))

    def find(self, spec: CallSpec) -> Route | None:
        """The best allowed backend that takes the call, if there is one."""
        key = self._order_key(spec)
        order = self._orders.get(key) or self._orders.keep(key, _Order(spec, self._forced))
        if (route := order.sure_route or order.first_fit(spec)) is None:
            return None
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s -> %s (%s)", spec, route.backend.name, route.why)
        if key is None:
            self._fixed_route = order.sure_route
        elif self._counts_builds and _has_builds_left(spec):
            if route.backend.capabilities.builds_per_shape:
                _built_shapes[spec.q_len == 1].add((route.backend.name, spec))
                _built_lengths.add((spec.q_len, spec.kv_len))
        elif order.sure_route and not self._is_tuned:
            size_class = self._class(spec.q_rows, spec.q_len, spec.kv_len)
            if size_class is not None:
                self._routes_by_class[size_class] = order.sure_route
        return route

    def _class(self, q_rows: int, q_len: int, kv_len: int) -> Hashable:
        """What settles an untuned order once the builds are spent. None for lengths that may have a build."""
        if self._counts_builds and (q_len, kv_len) in _built_lengths:
            return None
        return ranking.size_class(self._example, q_rows, q_len, kv_len), q_len == 1

    def _order_key(self, spec: CallSpec) -> Hashable:
        """All that `candidates_for` reads of the call's sizes; None if it reads nothing."""
        key: Hashable = None
        if self._ranks_by_size:
            key = ranking.size_class(spec, spec.q_rows, spec.q_len, spec.kv_len)
        if self._counts_builds:
            built = _built_shapes[spec.q_len == 1]
            candidates = tuple(built) if (spec.q_len, spec.kv_len) in _built_lengths else ()
            key = key, len(built) < MAX_SHAPE_BUILDS or tuple([name for name, x in candidates if x == spec])
        if self._is_tuned:
            if (classes := tuned.size_classes(spec)) not in self._entries:
                self._entries.keep(classes, tuned.find(spec))
            measured = self._entries.get(classes)
            key = key, classes, measured is not None and measured.entry["shape"] == tuned.shape_of(spec)
        return key


class _Order:
    """The backends that calls of one kind and one class of sizes try in turn."""

    def __init__(self, example: CallSpec, forced: Forced) -> None:
        self._candidates, self._why = candidates_for(example, forced)
        self._is_forced = bool(forced_names(forced))
        # Filled as far as calls get, since a look at a backend imports its library.
        self._steps: dict[Backend, tuple[list[Condition], Route] | None] = {}
        self.sure_route: Route | None = None  # of the first that takes the kind, if it takes every size

    def first_fit(self, spec: CallSpec) -> Route | None:
        is_sure = True
        for backend in self._candidates:
            if backend not in self._steps:
                self._steps[backend] = self._step(backend, spec)
            if (step := self._steps[backend]) is None:
                continue
            limits, route = step
            for applies in limits:
                is_sure = False
                if applies(spec):
                    break
            else:
                self.sure_route = route if is_sure else None
                return route
        return None

    def _step(self, backend: Backend, spec: CallSpec) -> tuple[list[Condition], Route] | None:
        if (limits := _limits_on_sizes(backend, spec)) is None:
            return None
        return limits, Route(
            backend, spec, self._why, None if self._is_forced else slowness_of(backend, spec)
        )


def _limits_on_sizes(backend: Backend, spec: CallSpec) -> list[Condition] | None:
    """The conditions under which a backend refuses some calls of this kind. None if it refuses them all."""
    # The declaration comes first, so that a library is not imported for a call that it could not take.
    if any(backend.capabilities.call_refusals(spec)) or registry.installation(backend, spec.device).problem:
        return None
    found = []
    for limit in registry.restrictions(backend, spec.device):
        if limit.when is not None and reads_sizes(limit.covers, spec):
            found.append(limit.when)
        elif limit.covers(spec):
            return None
    return found


_shortlists: BoundedCache[Hashable, Shortlist] = BoundedCache(256)
_routes: BoundedCache[tuple[CallSpec, Forced], Route] = BoundedCache(1024)
registry.change_listeners += [_shortlists.clear, _routes.clear]


def shortlist(spec: CallSpec, forced: Forced) -> Shortlist:
    key = without_sizes(spec), forced
    return _shortlists.get(key) or _shortlists.keep(key, Shortlist(spec, forced))


def choose(spec: CallSpec, forced: Forced) -> Route:
    """The best allowed backend that takes the call. Raises UnsupportedError if there is none."""
    if route := _routes.get((spec, forced)):
        return route
    if route := shortlist(spec, forced).find(spec):
        return _routes.keep((spec, forced), route._replace(spec=spec))
    candidates, why = candidates_for(spec, forced)
    raise UnsupportedError(f"No backend can run this call ({spec}), {why}:{_objections(candidates, spec)}")


def _objections(backends: list[Backend], spec: CallSpec) -> str:
    return "".join(f"\n  {b.name}: {reason}" for b in backends for reason in registry.refusals(b, spec))


def slowness_of(backend: Backend, spec: CallSpec) -> str | None:
    """What falling back to this backend costs. A CPU has no slow path, and on MPS `chunked` is the best."""
    kind = spec.device.kind
    if kind != "cpu" and not backend.capabilities.linear_memory:
        return "whose memory is quadratic in length"
    if kind not in ("cpu", "mps") and not backend.capabilities.fused:
        return "which is much slower than a fused kernel"
    return None
