"""Prepared calls: what checking and routing found, kept so that later calls can skip both.

A call whose form and sizes are known has its route at once. One with new lengths, of a known kind, tests only
those conditions of routing that read a length. Eager calls and a graph's operators share the caches.
"""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnx._core.cache import BoundedCache
from attnx._core.call import Call
from attnx._core.mods import Mods
from attnx._core.options import PER_HEAD_OPTIONS
from attnx._core.spec import has_nothing_to_compute
from attnx._core.structure import picker
from attnx._routing import announcing, registry, router
from attnx._routing.router import Route
from attnx._runtime import shortcuts
from attnx._runtime.indices import with_checked_indices
from attnx._runtime.keys import LENGTH_FIELDS, Key, KindFinder, form_and_sizes
from attnx._runtime.routes import candidate_specs, find_route
from attnx._runtime.shapes import Shapes, fold, fold_head_terms, unfold
from attnx._torch import private
from attnx._torch.checkpoint import is_first_of_two_runs
from attnx._torch.tracing import has_tangent

_is_grad_enabled = torch.is_grad_enabled


class PreparedCall:
    """The checked arguments, the folding and the shortlists of backends that all calls of one kind share."""

    def __init__(
        self, raw: Call, checked: Call, shapes: Shapes | None, wanted: frozenset[str] | None
    ) -> None:
        self.shapes = shapes
        varies = [isinstance(x, Tensor | Mods) or name in LENGTH_FIELDS for name, x in raw._asdict().items()]
        self._constants = tuple(None if is_own else x for is_own, x in zip(varies, checked, strict=True))
        self._merge = picker([place if is_own else len(raw) + place for place, is_own in enumerate(varies)])
        self._has_indices = raw.cu_seqlens_q is not None or raw.cache_seqlens is not None
        self._folds_head_terms = any(
            getattr(raw, option.name) is not getattr(checked, option.name) for option in PER_HEAD_OPTIONS
        )
        self._shortlists = [router.shortlist(spec, raw.forced) for spec in candidate_specs(checked, wanted)]

    def checked_call(self, raw: Call) -> Call:
        """A call of this kind, as a backend takes it."""
        call = tuple.__new__(Call, self._merge(raw + self._constants))
        if self.shapes is not None:
            return fold(call, self.shapes)
        if self._folds_head_terms:
            call = fold_head_terms(call, call.sequences, call.query.shape[1])
        # No key covers the values and strides of offsets, lengths and page numbers.
        return with_checked_indices(call) if self._has_indices else call

    def find_route(self, call: Call) -> Route | None:
        """The route for a call of this kind, or None if no allowed backend takes its lengths."""
        for shortlist in self._shortlists:
            if (route := shortlist.find_for(call)) is not None:
                return route
        return None


by_form: BoundedCache[Key, KindFinder] = BoundedCache(256)
by_kind: BoundedCache[Key | None, PreparedCall] = BoundedCache(256)
# Emptied when it is full: a plain dictionary is the quickest to fill, and `by_kind` soon refills it.
by_sizes: dict[tuple[KindFinder, Key], tuple[PreparedCall, Route]] = {}
MOST_SIZES = 1024
registry.change_listeners += [by_sizes.clear, by_kind.clear, by_form.clear]


def eager_context(raw: Call, enable_gqa: object = None) -> Hashable | None:
    """What an eager call's checks and route depend on besides its fields. Only a dense one has `enable_gqa`.

    None if the call is being traced or transformed, and so must take the general path.
    """
    if (
        is_dynamo_compiling()
        or private.count_dispatch_modes()
        or private.is_transforming()
        or private.is_jit_tracing()
        or has_tangent(raw)
    ):
        return None
    if _is_grad_enabled():
        return enable_gqa, type(enable_gqa)
    return enable_gqa, type(enable_gqa), not private.is_outside_function() and is_first_of_two_runs()


def look_up(raw: Call, context: Hashable) -> tuple[Call, Route, Shapes | None, bool] | None:
    """The checked call and its route, if its kind has been prepared.

    With them come the shapes that unfold its results, and whether its sizes have been seen before.
    """
    if (keys := form_and_sizes(raw, context)) is None:
        return None
    form, sizes = keys
    try:
        finder = by_form.get(form)
    except TypeError:  # such as a list for a window
        return None
    if finder is None:
        return None
    if (found := by_sizes.get(exact := (finder, sizes))) is not None:
        return found[0].checked_call(raw), found[1], found[0].shapes, True
    if (prepared := by_kind.get(finder.kind_of(raw, sizes))) is None:
        return None
    call = prepared.checked_call(raw)
    if (route := prepared.find_route(call)) is None:
        return None
    _keep_sizes(exact, prepared, route)
    return call, route, prepared.shapes, False


def attend_prepared(
    raw: Call, context: Hashable | None, shortcut_key: Hashable | None = None
) -> tuple[Tensor, Tensor | None] | None:
    """Run an eager call if its kind has been prepared, and give its output and its lse.

    One that repeats an earlier call's sizes gets a shortcut, if it has a key for that.
    """
    if context is None or (found := look_up(raw, context)) is None:
        return None
    call, route, shapes, is_repeat = found
    if announcing.observers or route.slowness:
        announcing.announce(route, call)
    elif is_repeat and shortcut_key is not None:
        shortcuts.keep(shortcut_key, raw, call, route.backend, shapes)
    if shapes is None:
        return route.backend.attend(call)
    out, lse = route.backend.attend(call)
    return unfold(out, shapes), unfold(lse, shapes) if call.return_lse and lse is not None else None


def prepare(
    raw: Call,
    context: Hashable | None,
    checked: Call,
    shapes: Shapes | None = None,
    wanted: frozenset[str] | None = None,
) -> None:
    """Keep what was found for `raw`, if calls of its kind can be prepared.

    `checked` is its four-dimensional form, `shapes` what a dense call was folded by if it had to be, and
    `wanted` the gradients of a graph's operator.
    """
    if context is None or has_nothing_to_compute(checked):
        return
    if (keys := form_and_sizes(raw, context)) is None or not _is_hashable(keys):
        return
    form, sizes = keys
    finder = by_form.get(form) or by_form.keep(form, KindFinder(raw))
    if (kind := finder.kind_of(raw, sizes)) is not None:
        route = find_route(checked, wanted)
        _keep_sizes((finder, sizes), by_kind.keep(kind, PreparedCall(raw, checked, shapes, wanted)), route)


def _keep_sizes(exact: tuple[KindFinder, Key], prepared: PreparedCall, route: Route) -> None:
    if len(by_sizes) >= MOST_SIZES:
        by_sizes.clear()
    by_sizes[exact] = prepared, route


def _is_hashable(key: Key) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
