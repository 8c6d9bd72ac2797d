"""What the operators of a graph do when they run, and the layouts that they promise while it is traced."""

import functools
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import (
    GRADIENT_NAMES,
    OPERAND_FIELDS,
    Call,
    accumulator_dtype,
    empty_like_heads,
    gradients_from,
    heads_strides,
)
from attnx._core.derivative import RESULTS, Derivative, by_name
from attnx._core.spec import has_nothing_to_compute
from attnx._routing import announcing, forcing, router
from attnx._runtime import checks, prepared
from attnx._runtime.indices import with_checked_indices
from attnx._runtime.routes import find_route
from attnx._torch import private
from attnx.backends.kernel import Forward, KernelBackend, without_row_max
from attnx.backends.math import MathBackend

_MATH = MathBackend()

# Tuning may change a route between the passes, and a backend can read no stats but its own.
_authors: weakref.WeakKeyDictionary[torch.UntypedStorage, Backend] = weakref.WeakKeyDictionary()


# The layout of a result: its shape, its dtype, and a tensor whose order of heads and rows it follows, if any.
_Promise = tuple[tuple[int, ...], torch.dtype, Tensor | None]


def _allocate(promise: _Promise, query: Tensor) -> Tensor:
    shape, dtype, like = promise
    return query.new_empty(shape, dtype=dtype) if like is None else empty_like_heads(like, shape[3])


def _is_kept(promise: _Promise, x: Tensor) -> bool:
    shape, dtype, like = promise
    if x.dtype is not dtype or x.shape != shape or x.storage_offset():
        return False
    if like is None:
        return x.is_contiguous()
    actual, promised = x.stride(), heads_strides(shape, like.stride())
    return actual == promised or all(
        size == 1 or a == b for size, a, b in zip(shape, actual, promised, strict=True)
    )


def in_order(names: frozenset[str]) -> list[str]:
    return [name for name in GRADIENT_NAMES if name in names]


def _output_promise(call: Call) -> _Promise:
    query = call.query
    batch, heads, rows, _ = query.shape
    return (batch, heads, rows, call.value.shape[3]), query.dtype, query


def _forward_promises(call: Call, wanted: frozenset[str]) -> tuple[_Promise, ...]:
    """The shapes, dtypes and layouts that the forward promises for the output, the lse and the stats.

    The last two have no elements where nothing will read them.
    """
    out = _output_promise(call)
    rows, dtype = out[0][:3], accumulator_dtype(out[1])
    return (
        out,
        ((*rows, 2) if call.return_max else rows if wanted or call.return_lse else (0,), dtype, None),
        ((2, *rows) if wanted else (0,), dtype, None),
    )


def _gradient_promises(call: Call, wanted: frozenset[str]) -> Iterator[_Promise]:
    for name in in_order(wanted):
        x = call.named(name)
        yield x.shape, x.dtype, x if name in OPERAND_FIELDS else None


def fake_forward(call: Call, wanted: frozenset[str]) -> tuple[Tensor, ...]:
    return tuple(_allocate(promise, call.query) for promise in _forward_promises(call, wanted))


def fake_backward(call: Call, wanted: frozenset[str]) -> list[Tensor]:
    return [_allocate(promise, call.query) for promise in _gradient_promises(call, wanted)]


def _as_promised(
    found: Iterable[Tensor | None], promises: Iterable[_Promise], query: Tensor, shared: Iterable[object]
) -> list[Tensor]:
    """The results as the graph was traced: in the promised layouts, and each with storage of its own.

    `shared` are the inputs that a result may be a view of. A KernelBackend returns new tensors alone.
    """
    taken = {x.untyped_storage().data_ptr() for x in shared if isinstance(x, Tensor)} if shared else set()
    results = []
    for x, promise in zip(found, promises, strict=True):
        if 0 in promise[0]:
            x = _allocate(promise, query)
        elif x is None:
            shape, dtype, like = promise
            x = query.new_zeros(shape, dtype=dtype) if like is None else _allocate(promise, query).zero_()
        elif (address := x.data_ptr()) in taken or not _is_kept(promise, x):
            x = _allocate(promise, query).copy_(x)
        else:
            taken.add(address)
        results.append(x)
    return results


def checked(raw: Call) -> Call:
    """The call after the checks that tracing left open."""
    return with_checked_indices(checks.without_idle_causality(checks.check_scalars(raw)))


def _route(raw: Call, wanted: frozenset[str]) -> tuple[Call, router.Route | None]:
    """Check the call, and route it by the real lengths. An empty call has no route."""
    if (found := prepared.look_up(raw, wanted)) is not None:
        return found[:2]
    call = checked(raw)
    if has_nothing_to_compute(call):
        return call, None
    prepared.prepare(raw, wanted, call, wanted=wanted)
    return call, find_route(call, wanted)


@functools.cache
def _placeholders(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An lse and stats of no elements. All calls share them, since even those take microseconds to make."""
    with torch.inference_mode(False):
        lse = torch.empty(0, dtype=accumulator_dtype(dtype), device=device)
        return lse, torch.empty_like(lse)


def run_forward(raw: Call, wanted: frozenset[str]) -> tuple[Tensor, ...]:
    forcing.carry_into_checkpoints()
    call, route = _route(raw, wanted)
    backend, query = _MATH if route is None else route.backend, call.query
    if route is not None and (announcing.observers or route.slowness):
        announcing.announce(route, call, wanted)
    shared: tuple[object, ...]
    if isinstance(backend, KernelBackend):
        found, shared = backend.forward(call, bool(wanted))[:3], ()
        if not (wanted or call.return_lse) and _is_kept(_output_promise(call), found[0]):
            return found[0], *_placeholders(query.device, query.dtype)
    else:
        found, shared = (*backend.attend(call), None), raw
    out, lse, stats = _as_promised(found, _forward_promises(call, wanted), query, shared)
    if wanted:
        _authors[stats.untyped_storage()] = backend
    return out, lse, stats


def run_backward(
    raw: Call, wanted: frozenset[str], d_out: Tensor, d_lse: Tensor | None, *saved: Tensor
) -> list[Tensor]:
    """Run the backward operator, and return the wanted gradients. `saved` are the forward's results."""
    call, route = _route(raw, wanted)
    backend = _authors.get(saved[2].untyped_storage()) or (_MATH if route is None else route.backend)
    shared: tuple[object, ...] = ()
    if isinstance(backend, KernelBackend):
        gradients = backend.backward(*without_row_max(call, Forward(*saved[:3]), d_out, d_lse), wanted)  # type: ignore[arg-type]
    else:  # any other backend is run again under autograd
        leaves = {name: call.named(name).detach().requires_grad_() for name in wanted}
        cotangents = by_name(RESULTS, (d_out, d_lse))
        with private.autograd_in_operator():
            gradients = gradients_from(
                backend.differentiate(Derivative(call.with_named(leaves), wanted, (), cotangents))
            )
        shared = (*raw, *raw.captures.values(), *saved, d_out, d_lse)
    found = [gradients.named(name) for name in in_order(wanted)]
    return _as_promised(found, _gradient_promises(call, wanted), call.query, shared)
