"""Ties derivatives of any order to autograd and to torch.func, and routes each one like a call."""

import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnx._core.backend import Backend
from attnx._core.call import Call, Gradients, differentiable_tensors, gradients_from
from attnx._core.derivative import RESULTS, SAVED, Derivative, Named, by_autograd, by_name
from attnx._core.device import probe
from attnx._core.dropout import with_dropout_seeds
from attnx._core.options import Feature
from attnx._core.spec import describe, has_nothing_to_compute, transform_features
from attnx._core.structure import structure_of
from attnx._routing import announcing, router
from attnx._torch import private
from attnx._torch.tensors import in_memory, is_opaque
from attnx._torch.tracing import is_tracing, is_under_transform
from attnx.backends.math import MathBackend
from attnx.backends.samples import run_samples

_MATH = MathBackend()


def needs_transforms(d_out: Tensor, d_lse: Tensor | None) -> bool:
    """Whether the running backward is itself differentiated or batched."""
    if torch.is_grad_enabled() or is_under_transform((d_out, d_lse)):
        return True
    return private.is_batched_gradient(d_out) or (d_lse is not None and private.is_batched_gradient(d_lse))


def attend_transformed(call: Call) -> tuple[Tensor, Tensor | None]:
    """The output and the lse of a call under vmap, grad, jvp or forward-mode AD."""
    needed = [name for name, x in differentiable_tensors(call).items() if private.requires_grad_within(x)]
    features = transform_features(call) if call.cache_seqlens is None else frozenset({Feature.VMAP})
    foreseen = _Foreseen(frozenset(needed if torch.is_grad_enabled() else ()), features)
    forward = Derivative(with_dropout_seeds(call), frozenset(RESULTS if call.return_lse else ("out",)))
    found = _apply(forward, foreseen)[0]
    results = {name: _editable(found[name]) for name in forward.wanted}
    return results["out"], results.get("lse")


def _editable(x: Tensor) -> Tensor:
    """A result that is contiguous and may be edited in place, as torch's are under these transforms."""
    if private.active_transforms() in ([], ["Jvp"]):
        parts = [part for part in forward_ad.unpack_dual(x) if part is not None]
        if not any(map(private.requires_grad_within, parts)):  # so no backward has kept it
            return x.contiguous()
    return x.clone(memory_format=torch.contiguous_format)


def tracked_gradients(
    call: Call,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: frozenset[str],
    saved: Sequence[Tensor | None] = (),
    saved_by: Backend | None = None,
) -> Gradients:
    """A backward that can be differentiated or batched. `saved` are the forward's out, lse and stats."""
    cotangents, results = by_name(RESULTS, (d_out, d_lse)), by_name(SAVED, saved)
    return gradients_from(_differentiate(Derivative(call, wanted, (), cotangents, results, saved_by)))


class _Foreseen:
    """What routing should know of a call, but no longer sees once torch has taken the transforms off."""

    def __init__(self, gradients: frozenset[str], features: frozenset[Feature]) -> None:
        self.gradients, self.features = gradients, features


def _route(derivative: Derivative, foreseen: _Foreseen) -> Backend:
    """Like a call, it obeys a forced choice, and warns of a slow path or refuses it under ATTNX_STRICT."""
    call = derivative.call
    if has_nothing_to_compute(call):
        return _MATH
    spec = describe(call, probe(call.query.device), foreseen.gradients)
    route = router.choose(
        spec._replace(features=spec.features | foreseen.features | derivative.features), call.forced
    )
    announcing.announce(route, call, foreseen.gradients)
    return route.backend


def _differentiate(derivative: Derivative) -> Named:
    """What is wanted of any derivative but the forward, tracked by autograd and the transforms."""
    features = transform_features(derivative.call)
    tensors = _Layout(derivative).tensors_of(derivative)
    # No kernel can read a subclass or a batched gradient, and a tracer must see each operator.
    if (
        is_tracing()
        or Feature.TRANSFORMS in features
        or any(is_opaque(x) or private.is_batched_gradient(x) for x in tensors)
    ):
        backend = _route(derivative, _Foreseen(derivative.wanted_inputs, frozenset({Feature.TRANSFORMS})))
        return by_autograd(backend.attend, derivative, create_graph=torch.is_grad_enabled())
    return _apply(derivative, _Foreseen(derivative.wanted_inputs, features & {Feature.VMAP}))[0]


def _apply(derivative: Derivative, foreseen: _Foreseen) -> tuple[dict[str, Tensor], Backend | None]:
    layout = _Layout(derivative)
    saved_by, *outputs = _Differentiate.apply(layout, foreseen, *layout.tensors_of(derivative))
    return by_name(layout.outputs, outputs), saved_by


class _Layout:
    """All of a derivative but its tensors, which an autograd.Function must get one by one.

    They come in groups: the call's own, each direction, the cotangents, and the saved results.
    """

    def __init__(self, derivative: Derivative) -> None:
        self._structure = structure_of(derivative.call)
        self._others = self._structure.others(derivative.call)
        self.wanted = derivative.wanted
        self._saved_by = derivative.saved_by
        self.is_forward = derivative.is_forward
        groups = *derivative.directions, derivative.cotangents, derivative.saved
        self._groups = [self._structure.tensor_names, *map(tuple, groups)]
        self.names = list(itertools.chain(*self._groups))
        self.outputs = SAVED if self.is_forward else sorted(self.wanted)

    def tensors_of(self, derivative: Derivative) -> list[Tensor]:
        changing = [x for group in (*derivative.directions, derivative.cotangents) for x in group.values()]
        # What was saved only spares work. The results depend on the call's own tensors.
        saved = [x.detach() for x in derivative.saved.values()]
        return [*self._structure.tensors(derivative.call), *map(in_memory, changing), *saved]

    def grouped(self, values: Iterable[Any]) -> list[dict[str, Any]]:
        """Something for each tensor in turn, by group and name, without those that are None or False."""
        rest = iter(values)
        pairs = [[(name, next(rest)) for name in names] for names in self._groups]
        return [{name: x for name, x in group if x is not None and x is not False} for group in pairs]

    def joined(self, tensors: Sequence[Tensor]) -> Derivative:
        own, *directions, cotangents, saved = self.grouped(tensors)
        call = self._structure.join(list(own.values()), self._others)
        return Derivative(call, self.wanted, tuple(directions), cotangents, saved, self._saved_by)

    def in_turn(self, groups: Sequence[Named]) -> list[Tensor | None]:
        """The reverse of `grouped`."""
        return [group.get(name) for names, group in zip(self._groups, groups, strict=True) for name in names]


class _Differentiate(torch.autograd.Function):
    """One derivative. Its outputs are the backend whose forward this was, if any, and `layout.outputs`."""

    @staticmethod
    def forward(layout: _Layout, foreseen: _Foreseen, *tensors: Tensor) -> tuple[Any, ...]:
        derivative = layout.joined([_plain(x) for x in tensors])
        call, backend = derivative.call, _route(derivative, foreseen)
        if derivative.is_forward:
            trains = bool(foreseen.gradients) or Feature.TANGENT in foreseen.features
            found = backend.attend_untracked(call, trains)
            saved_by = backend if trains else None
        else:
            # torch lets a tangent have another dtype than its tensor.
            derivative = derivative.with_each(
                lambda name, x: x if name in RESULTS else x.to(call.named(name).dtype)
            )
            found, saved_by = backend.differentiate(derivative), None
        # An output that is a view would need a tangent with the same strides.
        return saved_by, *[found[name].detach() if name in found else None for name in layout.outputs]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        (layout, _, *tensors), (ctx.saved_by, *results) = inputs, outputs
        ctx.layout = layout
        kept = results if ctx.saved_by is not None else []
        ctx.save_for_backward(*tensors, *kept)
        ctx.save_for_forward(*tensors, *kept)
        ctx.mark_non_differentiable(
            *[x for name, x in by_name(layout.outputs, results).items() if name not in layout.wanted]
        )
        ctx.set_materialize_grads(False)
        ctx.like = {name: (x.shape, x.dtype) for name, x in by_name(layout.outputs, results).items()}

    @staticmethod
    def backward(ctx: Any, _: None, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        layout, derivative = ctx.layout, _restored(ctx, ctx.saved_tensors)
        needs = layout.grouped(ctx.needs_input_grad[2:])
        d_results = {
            name: x for name, x in by_name(layout.outputs, d_outputs).items() if name in layout.wanted
        }
        sums: list[dict[str, Tensor]] = [{} for _ in needs]
        for group, term in _backward_terms(derivative, d_results, needs):
            for name, x in _differentiate(term).items():
                _add(sums[-2 if name in RESULTS else group], name, x)
        return None, None, *layout.in_turn(sums)

    @staticmethod
    def jvp(ctx: Any, _layout: None, _foreseen: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # The jvp that asks has no use for its own tangent's tangent, and passing through it takes 0.5 ms.
        found = private.outside_lone_jvp(functools.partial(_tangents, ctx), ctx.saved_tensors, tangents)
        return None, *map(found.get, ctx.layout.outputs)

    @staticmethod
    def vmap(info: Any, dims: Any, layout: _Layout, foreseen: _Foreseen, *tensors: Tensor) -> tuple[Any, ...]:
        places, count = dims[2:], info.batch_size
        varying = {name for name, dim in zip(layout.names, places, strict=True) if dim is not None}
        mapped = frozenset({*varying, *layout.wanted, *SAVED})
        derivative = layout.joined([
            x.movedim(dim, 0) if dim is not None else x.expand(count, *x.shape) if name in mapped else x
            for name, x, dim in zip(layout.names, tensors, places, strict=True)
        ])  # fmt: skip
        if len(layout.grouped(places)[-1]) < len(derivative.saved):  # a kernel may not read them expanded
            derivative = derivative._replace(saved={}, saved_by=None)
        found, saved_by = run_samples(lambda x: _apply(x, foreseen), derivative, mapped, count)
        outputs = [found.get(name) for name in layout.outputs]
        return (saved_by, *outputs), (None, *[None if x is None else 0 for x in outputs])


# `apply` inspects this at every call, which is slow unless the answer is at hand.
_Differentiate.forward.__signature__ = inspect.signature(_Differentiate.forward)  # type: ignore[attr-defined]


def _plain(x: Tensor) -> Tensor:
    """A tensor that a backend can read, and put into a graph of its own."""
    x = in_memory(x).detach()
    if not x.is_inference():
        return x
    with torch.inference_mode(False):
        return x.clone()


def _restored(ctx: Any, tensors: Sequence[Tensor]) -> Derivative:
    count = len(ctx.layout.names)
    derivative = ctx.layout.joined(tensors[:count])
    if ctx.saved_by is None:
        return derivative
    return derivative._replace(saved=by_name(SAVED, tensors[count:]), saved_by=ctx.saved_by)


def _tangents(ctx: Any, saved: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> dict[str, Tensor]:
    layout, derivative, sums = ctx.layout, _restored(ctx, saved), {}  # type: ignore[var-annotated]
    for term in _tangent_terms(derivative, layout.grouped(tangents)):
        for name, x in _differentiate(term).items():
            with private.forward_ad_on():  # torch has switched it off, for an outer jvp too
                _add(sums, name, x)
    for name in layout.wanted - sums.keys():
        shape, dtype = ctx.like[name]
        sums[name] = torch.zeros(shape, dtype=dtype, device=derivative.call.query.device)
    return sums


def _add(sums: dict[str, Tensor], name: str, x: Tensor) -> None:
    sums[name] = sums[name] + x if name in sums else x


def _backward_terms(
    derivative: Derivative, d_outputs: Named, needs: list[dict[str, bool]]
) -> Iterator[tuple[int, Derivative]]:
    """The derivatives that a backward sums, each with the group of tensors whose gradients it gives.

    Wanted results are the gradients of the cotangents instead.
    """
    own, *of_directions, of_cotangents, _ = map(frozenset, needs)
    cotangents = {name: x for name, x in d_outputs.items() if name in RESULTS}
    direction = {name: x for name, x in d_outputs.items() if name not in RESULTS}
    dot_products = []
    if cotangents:
        dot_products.append(derivative._replace(cotangents=cotangents, wanted=own))
    if direction:
        directions = (*derivative.directions, direction)
        dot_products.append(derivative._replace(directions=directions, wanted=own | of_cotangents))
    for product in dot_products:
        if product.wanted:
            yield 0, product
        for place, wanted in enumerate(of_directions):
            if wanted:  # it is linear in a direction, whose gradient is therefore an input's without it
                others = product.directions[:place] + product.directions[place + 1 :]
                yield 1 + place, product._replace(directions=others, wanted=wanted)


def _tangent_terms(derivative: Derivative, tangents: list[dict[str, Tensor]]) -> Iterator[Derivative]:
    """The derivatives whose sum is this one's tangent, by the product rule."""
    own, *of_directions, of_cotangents, _ = tangents
    directions = derivative.directions
    if own:
        yield derivative._replace(directions=(*directions, own))
    for place, direction in enumerate(of_directions):
        if direction:
            yield derivative._replace(directions=(*directions[:place], direction, *directions[place + 1 :]))
    if of_cotangents and derivative.wanted_inputs:
        yield derivative._replace(cotangents=of_cotangents, wanted=derivative.wanted_inputs)
