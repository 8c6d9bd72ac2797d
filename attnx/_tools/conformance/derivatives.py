"""Takes per-sample gradients, tangents and second derivatives of a call, in the ways that users do."""

from collections.abc import Callable

import torch
from torch import Tensor, func

from attnx._tools.conformance.case import DerivativeKind

# From the tensors that have a gradient, by name, to the output and perhaps the lse.
Attend = Callable[[dict[str, Tensor]], dict[str, Tensor]]
# Gives a random tensor like another. The backend and the formula get the same values in turn.
Draw = Callable[[Tensor], Tensor]


def take(kind: DerivativeKind, attend: Attend, inputs: dict[str, Tensor], draw: Draw) -> dict[str, Tensor]:
    """The derivatives of this kind, by names that say which each is."""
    return {"vmap": _per_sample_gradients, "tangent": _tangents, "second": _second_derivatives}[kind](
        attend, inputs, draw
    )


def _drawn(like: dict[str, Tensor], draw: Draw) -> dict[str, Tensor]:
    return {name: draw(x) for name, x in like.items()}


def _labelled(label: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{label} {name}": x for name, x in tensors.items()}


def _per_sample_gradients(attend: Attend, inputs: dict[str, Tensor], draw: Draw) -> dict[str, Tensor]:
    """Two samples differ in the first input and in their cotangents, and share the rest."""
    name, first = next(iter(inputs.items()))
    results = attend(inputs)
    cotangents = {name: torch.stack([draw(x), draw(x)]) for name, x in results.items()}

    def of_sample(own: Tensor, cotangent: dict[str, Tensor]) -> dict[str, Tensor]:
        results, pull_back = func.vjp(attend, inputs | {name: own})[:2]
        return _labelled("each sample's", results) | _labelled(
            "each sample's gradient of", pull_back(cotangent)[0]
        )

    return func.vmap(of_sample, randomness="same")(torch.stack([first, first / 2]), cotangents)


def _tangents(attend: Attend, inputs: dict[str, Tensor], draw: Draw) -> dict[str, Tensor]:
    results, tangents = func.jvp(attend, (inputs,), (_drawn(inputs, draw),))[:2]
    return results | _labelled("tangent of", tangents)


def _second_derivatives(attend: Attend, inputs: dict[str, Tensor], draw: Draw) -> dict[str, Tensor]:
    """A backward through a backward, and one through a tangent."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    results = attend(leaves)
    cotangents, direction = (
        {name: draw(x).requires_grad_() for name, x in like.items()} for like in (results, leaves)
    )

    def backward(
        outputs: dict[str, Tensor], d_outputs: dict[str, Tensor], of: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        names = [name for name, x in outputs.items() if x.requires_grad]
        sides = [outputs[name] for name in names], list(of.values()), [d_outputs[name] for name in names]
        return dict(
            zip(of, torch.autograd.grad(*sides, create_graph=True, materialize_grads=True), strict=True)
        )

    twice = backward(backward(results, cotangents, leaves), direction, leaves | cotangents)
    tangents = func.jvp(attend, (leaves,), (direction,))[1]
    through_tangent = backward(tangents, cotangents, leaves | _labelled("the direction of", direction))
    return _labelled("double backward to", twice) | _labelled("tangent's gradient of", through_tangent)
