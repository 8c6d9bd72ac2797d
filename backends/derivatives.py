"""Backward passes that no kernel serves: with create_graph, batched gradients or a tensor subclass."""

from typing import Any

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import Call, Gradients, gradients_from
from attnx._core.device import probe
from attnx._core.options import Feature
from attnx._core.spec import describe, has_nothing_to_compute
from attnx._routing import router
from attnx._torch import private
from attnx._torch.tracing import is_under_transform
from attnx.backends.math import MathBackend


def needs_transforms(d_out: Tensor, d_lse: Tensor | None) -> bool:
    """Whether the running backward is itself differentiated or batched."""
    if torch.is_grad_enabled() or is_under_transform((d_out, d_lse)):
        return True
    return private.is_batched_gradient(d_out) or (d_lse is not None and private.is_batched_gradient(d_lse))


def rerouted_gradients(call: Call, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]) -> Gradients:
    """Route the call anew to a backend that takes transforms, and differentiate it there.

    Like any call, this obeys a forced choice, and warns of a slow path or refuses it under ATTNX_STRICT.
    """
    if has_nothing_to_compute(call):
        return gradients_by_autograd(MathBackend(), call, d_out, d_lse, wanted)
    spec = describe(call, probe(call.query.device), wanted)
    route = router.choose(spec._replace(features=spec.features | {Feature.TRANSFORMS}), call.forced)
    router.announce(route, call, wanted)
    return gradients_by_autograd(route.backend, call, d_out, d_lse, wanted)


def gradients_by_autograd(
    backend: Backend, call: Call, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
) -> Gradients:
    """Run the call again on `backend`, and differentiate that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart the gradients of a tensor that was passed twice, as in self-attention.
        inputs: dict[str, Any] = {name: call.named(name).view_as(call.named(name)) for name in wanted}
        out, lse = backend.attend(call.with_named(inputs))
    pairs = [(x, d_x) for x, d_x in ((out, d_out), (lse, d_lse)) if d_x is not None and x is not None]
    outputs, d_outputs = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
    gradients = torch.autograd.grad(
        outputs, list(inputs.values()), d_outputs, create_graph=create_graph, materialize_grads=True
    )
    return gradients_from(dict(zip(inputs, gradients, strict=True)))
