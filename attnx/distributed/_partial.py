"""Attention over a part of the keys: its backend, its forward, and its share of the whole's gradients.

With P a part's own softmax and w = exp(its lse - the whole's), its scores' gradient is w P (dP - delta),
where delta = sum(d_out * out) belongs to the whole output. A backward that takes delta from the `out` it is
handed can be given the whole's. Any other repeats its forward, and is corrected through its lse's gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import Call, Gradients, gradients_from
from attnx._core.device import probe
from attnx._core.options import Feature
from attnx._core.spec import describe
from attnx._routing import announcing, registry, router
from attnx.backends.chunked import CHUNKED
from attnx.backends.chunked._fused import LARGEST_LSE
from attnx.backends.flash.sinks import share
from attnx.backends.kernel import Forward, KernelBackend

_FAMILIES_READING_OUT = ("flash", "triton", "sdpa")


class Whole(NamedTuple):
    """The result over all keys, and its gradient, for a part's rows."""

    out: Tensor
    lse: Tensor
    d_out: Tensor


def _reads_out(backend: Backend) -> bool:
    if not (isinstance(backend, KernelBackend) and backend.reads_results) or backend in registry.plug_ins():
        return False
    return registry.family(backend.name) in _FAMILIES_READING_OUT


def choose_backend(call: Call, wanted: frozenset[str]) -> Backend:
    """Route a part, asking for a differentiable lse only where its backward will need one."""
    spec = describe(call, probe(call.query.device), wanted)
    route = router.choose(spec._replace(features=spec.features - {Feature.LSE_GRAD}), call.forced)
    if not _reads_out(route.backend):
        route = router.choose(spec, call.forced)
    announcing.announce(route, call, wanted)
    return route.backend


def run_forward(backend: Backend, call: Call, trains: bool) -> Forward:
    if isinstance(backend, KernelBackend) and _reads_out(backend):
        return backend.forward(call, trains)
    return Forward(*backend.attend(call))


def run_backward(
    backend: Backend,
    call: Call,
    lse: Tensor | None,
    stats: Tensor | None,
    whole: Whole,
    wanted: frozenset[str],
) -> Gradients:
    """A part's share of the whole's gradients.

    `lse` and `stats` are the part's own, and are needed only if its forward gave stats.
    """
    if backend.name == "sdpa.cpu" and not float(whole.lse.abs().amax()) <= LARGEST_LSE:
        backend = CHUNKED  # as it would choose itself, but chunked ignores `out`
    if not (isinstance(backend, KernelBackend) and _reads_out(backend)):
        return _by_recomputing(backend, call, whole, wanted)
    if lse is None or stats is None:  # its weights are exp(score - lse), so the whole's lse gives w P
        return backend.backward(call, Forward(whole.out, whole.lse.contiguous()), whole.d_out, None, wanted)
    return backend.backward(call, Forward(whole.out, lse, stats), _weighted(whole, lse), None, wanted)


def _weighted(whole: Whole, lse: Tensor) -> Tensor:
    """The whole's d_out times the part's weight, exp(its lse - the whole's), rounded once."""
    return torch.mul(whole.d_out, share(lse, whole.lse)[..., None], out=torch.empty_like(whole.d_out))


def _by_recomputing(backend: Backend, call: Call, whole: Whole, wanted: frozenset[str]) -> Gradients:
    inputs = {name: getattr(call, name).detach().requires_grad_() for name in wanted}
    with torch.enable_grad():
        out, lse = backend.attend(call._replace(**inputs))
    assert lse is not None
    d_out = _weighted(whole, lse)
    d_lse = ((out.to(lse.dtype) - whole.out) * d_out).sum(3)
    count = 2 if lse.requires_grad else 1  # the lse does not depend on value
    gradients = torch.autograd.grad((out, lse)[:count], list(inputs.values()), (d_out, d_lse)[:count])
    return gradients_from(dict(zip(inputs, gradients, strict=True)))
