"""A derivative of attention of any order, as a backend receives it, and the way to find one by autograd."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.options import Feature
from attnx._torch import private

# Tensors by the name of the call's input or result whose shape they have. One that is missing is zero.
Named = Mapping[str, Tensor]
Attend = Callable[[Call], tuple[Tensor, Tensor | None]]

RESULTS = ("out", "lse")
SAVED = (*RESULTS, "stats")
_NONE: Named = MappingProxyType({})


def by_name(names: Iterable[str], tensors: Iterable[Tensor | None]) -> dict[str, Tensor]:
    """The tensors under their names, without those that are None or left out at the end."""
    return {name: x for name, x in zip(names, tensors, strict=False) if x is not None}


class Derivative(NamedTuple):
    """The call's results, differentiated along each of the `directions` in turn.

    `wanted` names results, to get that derivative of them, and inputs, to get the gradient of its dot
    product with the `cotangents`. Each derivative of such a derivative is again of this form.

    | Directions | A wanted result gives | A wanted input gives           |
    |------------|-----------------------|--------------------------------|
    | none       | itself                | the ordinary gradient          |
    | one        | its tangent, the JVP  | a Hessian-vector product       |
    """

    call: Call
    wanted: frozenset[str]
    directions: tuple[Named, ...] = ()  # each by input
    cotangents: Named = _NONE  # by result
    saved: Named = _NONE  # the out, lse and stats of a training forward, if they are at hand
    saved_by: Any = None  # the backend that ran it, and alone can read them

    @property
    def wanted_inputs(self) -> frozenset[str]:
        return self.wanted.difference(RESULTS)

    @property
    def wanted_results(self) -> frozenset[str]:
        return self.wanted.intersection(RESULTS)

    @property
    def is_forward(self) -> bool:
        return not (self.directions or self.wanted_inputs)

    @property
    def features(self) -> frozenset[Feature]:
        """What it asks of a backend beyond an ordinary forward and backward."""
        if len(self.directions) > 1:
            return frozenset({Feature.HIGHER_DERIVATIVES})
        needs = {Feature.TANGENT: self.wanted_results, Feature.SECOND_DERIVATIVE: self.wanted_inputs}
        return frozenset(feature for feature, names in needs.items() if names and self.directions)

    def rounded(self, found: Named) -> dict[str, Tensor]:
        """What was found in a wider dtype, in the dtypes of the call's output and inputs."""
        like = {"out": self.call.query} | {name: self.call.named(name) for name in self.wanted_inputs}
        return {name: x.to(like.get(name, x).dtype) for name, x in found.items()}

    def with_each(self, change: Callable[[str, Tensor], Tensor]) -> "Derivative":
        """The same with each direction and cotangent changed. `change` gets its name too."""
        *directions, cotangents = (
            {name: change(name, x) for name, x in group.items()}
            for group in (*self.directions, self.cotangents)
        )
        return self._replace(directions=tuple(directions), cotangents=cotangents)


def by_autograd(attend: Attend, derivative: Derivative, create_graph: bool = False) -> dict[str, Tensor]:
    """What is wanted of a derivative, from a differentiable function that runs its call.

    It uses backward passes alone, since forward-mode AD cannot be nested in the caller's. A tangent is the
    gradient with respect to the cotangent, in which the dot product is linear.
    """
    call, wanted, directions = derivative.call, derivative.wanted, derivative.directions
    with contextlib.nullcontext() if create_graph else _unseen_by_hooks(), torch.enable_grad():
        inputs = {
            name: _variable(call.named(name)) for name in sorted(derivative.wanted_inputs.union(*directions))
        }
        results: dict[str, Any] = dict(zip(RESULTS, attend(call.with_named(inputs)), strict=True))
        cotangents = dict(derivative.cotangents)
        for name in sorted(derivative.wanted_results):
            cotangents[name] = _variable(cotangents.get(name, torch.zeros_like(results[name])))
        pairs = [(results[name], x) for name, x in cotangents.items()]
        for direction in directions:
            gradients = _gradients(pairs, {name: inputs[name] for name in direction}, create_graph=True)
            pairs = [(gradients[name], x) for name, x in direction.items()]
        return _gradients(pairs, {x: (inputs | cotangents)[x] for x in sorted(wanted)}, create_graph)


def _variable(x: Tensor) -> Tensor:
    """`x` with a gradient of its own, even if the call has it twice, as self-attention does."""
    return (
        x.view_as(x)
        if x.requires_grad
        else x + torch.zeros((), dtype=x.dtype, device=x.device, requires_grad=True)
    )


def _gradients(
    pairs: Iterable[tuple[Tensor, Tensor]], variables: Named, create_graph: bool
) -> dict[str, Tensor]:
    """The gradients of the sum of the pairs' dot products, in which each second tensor counts as constant."""
    if not (tracked := [pair for pair in pairs if pair[0].requires_grad]):
        return {name: torch.zeros_like(x) for name, x in variables.items()}
    outputs, d_outputs = zip(*tracked, strict=True)
    found = torch.autograd.grad(
        outputs, list(variables.values()), d_outputs, create_graph=create_graph, materialize_grads=True
    )
    return dict(zip(variables, found, strict=True))


@contextlib.contextmanager
def _unseen_by_hooks() -> Iterator[None]:
    """A block for a graph that does not outlive it, and that a surrounding checkpoint must not count."""
    is_hooked = private.has_saved_tensor_hooks()
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with torch.inference_mode(False), hooks if is_hooked else contextlib.nullcontext():
        yield
