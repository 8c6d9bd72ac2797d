"""What the operators of a graph do when they run, and the layouts that they promise while it is traced."""

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import (
    DIFFERENTIABLE_FIELDS,
    OPERAND_FIELDS,
    Call,
    accumulator_dtype,
    empty_like_heads,
    heads_strides,
)
from attnx._core.spec import has_nothing_to_compute
from attnx._core.structure import structure_of
from attnx._routing import forcing, router
from attnx._runtime import checks, prepared
from attnx._runtime.indices import with_checked_indices
from attnx._runtime.routes import find_route
from attnx._torch import private
from attnx.backends.derivatives import gradients_by_autograd
from attnx.backends.kernel import Forward, KernelBackend
from attnx.backends.math import MathBackend

_MATH = MathBackend()

# Tuning may change a route between the passes, and a backend can read no stats but its own.
_authors: weakref.WeakKeyDictionary[torch.UntypedStorage, Backend] = weakref.WeakKeyDictionary()


class _Promise(NamedTuple):
    """The layout of a result. A plain tensor of its shape is contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    like: Tensor | None = None  # it is stored as [B, L, H, D] if this is

    def allocate(self, query: Tensor) -> Tensor:
        if self.like is None:
            return query.new_empty(self.shape, dtype=self.dtype)
        return empty_like_heads(self.like, self.shape[3])

    def is_kept_by(self, x: Tensor) -> bool:
        if x.dtype != self.dtype or x.shape != self.shape or x.storage_offset():
            return False
        if self.like is None:
            return x.is_contiguous()
        actual, promised = x.stride(), heads_strides(self.shape, self.like.stride())
        return actual == promised or all(
            size == 1 or a == b for size, a, b in zip(self.shape, actual, promised, strict=True)
        )


def in_order(names: frozenset[str]) -> list[str]:
    return [name for name in DIFFERENTIABLE_FIELDS if name in names]


def _forward_promises(call: Call, wanted: frozenset[str]) -> tuple[_Promise, ...]:
    """The output, the lse and the stats. The last two have no elements where nothing will read them."""
    query = call.query
    (*rows, _), dtype = query.shape, accumulator_dtype(query.dtype)
    return (
        _Promise((*rows, call.value.shape[3]), query.dtype, query),
        _Promise(tuple(rows) if wanted or call.return_lse else (0,), dtype),
        _Promise((2, *rows) if wanted else (0,), dtype),
    )


def _gradient_promises(call: Call, wanted: frozenset[str]) -> Iterator[_Promise]:
    for name in in_order(wanted):
        x = getattr(call, name)
        yield _Promise(x.shape, x.dtype, x if name in OPERAND_FIELDS else None)


def fake_forward(call: Call, wanted: frozenset[str]) -> tuple[Tensor, ...]:
    return tuple(promise.allocate(call.query) for promise in _forward_promises(call, wanted))


def fake_backward(call: Call, wanted: frozenset[str]) -> list[Tensor]:
    return [promise.allocate(call.query) for promise in _gradient_promises(call, wanted)]


def _as_promised(
    found: Sequence[Tensor | None], promises: Sequence[_Promise], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """The results as the graph was traced: in the promised layouts, and each with storage of its own."""
    taken = {x.untyped_storage().data_ptr() for x in inputs}
    results = []
    for x, promise in zip(found, promises, strict=True):
        if 0 in promise.shape:
            x = promise.allocate(inputs[0])
        elif x is None:
            x = promise.allocate(inputs[0]).zero_()
        elif (address := x.data_ptr()) in taken or not promise.is_kept_by(x):
            x = promise.allocate(inputs[0]).copy_(x)
        else:
            taken.add(address)
        results.append(x)
    return results


def _route(raw: Call, wanted: frozenset[str]) -> tuple[Call, router.Route | None]:
    """Finish the checks that tracing left open, and route by the real lengths. An empty call has no route."""
    if (found := prepared.look_up(raw, wanted)) is not None:
        return found[:2]
    call = with_checked_indices(checks.without_idle_causality(checks.check_scalars(raw)))
    if has_nothing_to_compute(call):
        return call, None
    prepared.prepare(raw, wanted, call, wanted=wanted)
    return call, find_route(call, wanted)


def run_forward(raw: Call, wanted: frozenset[str]) -> tuple[Tensor, ...]:
    forcing.carry_into_checkpoints()
    call, route = _route(raw, wanted)
    backend = _MATH if route is None else route.backend
    if route is not None and (router.observers or route.slowness):
        router.announce(route, call, wanted)
    if isinstance(backend, KernelBackend):
        found = backend.forward(call, bool(wanted))[:3]
    else:
        found = (*backend.attend(call), None)
    out, lse, stats = _as_promised(found, _forward_promises(call, wanted), structure_of(raw).tensors(raw))
    if wanted:
        _authors[stats.untyped_storage()] = backend
    return out, lse, stats


def run_backward(
    raw: Call, wanted: frozenset[str], d_out: Tensor, d_lse: Tensor | None, *saved: Tensor
) -> list[Tensor]:
    """`saved` are the forward's three results."""
    call, route = _route(raw, wanted)
    backend = _authors.get(saved[2].untyped_storage()) or (_MATH if route is None else route.backend)
    if isinstance(backend, KernelBackend):
        gradients = backend.backward(call, Forward(*saved[:3]), d_out, d_lse, wanted)  # type: ignore[arg-type]
    else:  # any other backend is run again under autograd
        leaves = {name: getattr(call, name).detach().requires_grad_() for name in wanted}
        with private.autograd_in_operator(), torch.no_grad():
            gradients = gradients_by_autograd(backend, call._replace(**leaves), d_out, d_lse, wanted)
    inputs = (*structure_of(raw).tensors(raw), *saved, d_out, *(() if d_lse is None else (d_lse,)))
    found = [getattr(gradients, name) for name in in_order(wanted)]
    return _as_promised(found, list(_gradient_promises(call, wanted)), inputs)
