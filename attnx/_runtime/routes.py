"""Finds the route of a checked, four-dimensional call."""

from collections.abc import Iterator

import torch

from attnx._core.backend import Backend
from attnx._core.call import OPERAND_FIELDS, Call, differentiable_tensors
from attnx._core.device import Device, probe
from attnx._core.spec import CallSpec, describe, needed_gradients
from attnx._routing import registry, router
from attnx._routing.forcing import forced_names
from attnx._torch import checkpoint


def candidate_specs(
    call: Call, wanted: frozenset[str] | None, device: Device | None = None
) -> list[CallSpec]:
    """The descriptions by which a call may be routed. The first that an allowed backend takes will do.

    `wanted` names the gradients that an operator was traced with, and is None for an eager call.
    """
    device = device or probe(call.query.device)
    if wanted is not None:
        return [describe(call, device, wanted)]
    has_choice = len(allowed_backends(call)) != 1
    gradients = [*(_foreseen_gradients(call) if has_choice else ()), needed_gradients(call)]
    return [describe(call, device, names) for names in dict.fromkeys(gradients)]


def routing_spec(call: Call, device: Device | None = None) -> CallSpec:
    """The description by which an eager call is routed."""
    allowed = allowed_backends(call)
    *foreseen, actual = candidate_specs(call, None, device)
    fitting = (spec for spec in foreseen if not allowed or any(registry.fits(x, spec) for x in allowed))
    return next(fitting, actual)


def find_route(call: Call, wanted: frozenset[str] | None = None) -> router.Route:
    spec = routing_spec(call) if wanted is None else candidate_specs(call, wanted)[0]
    return router.choose(spec, call.forced)


def allowed_backends(call: Call) -> list[Backend]:
    """The backends that the call is forced to; none if it is not forced."""
    return [registry.backends()[x] for name in forced_names(call.forced) for x in registry.members(name)]


def _foreseen_gradients(call: Call) -> Iterator[frozenset[str]]:
    """The gradients that a second run of this call may need, most first.

    A reentrant checkpoint runs a call without gradients, then with them. Both must take one route.
    """
    given = differentiable_tensors(call)
    learned = frozenset(name for name, x in given.items() if x.requires_grad or name in OPERAND_FIELDS)
    if call.dropout_p:
        # The first run cannot see that a computed bias will need a gradient, and another library's dropout
        # mask in the second would be silently wrong. So neither run's route depends on what is needed.
        may_learn = call.mods is None or call.mods.has_score
        yield frozenset(given).difference(() if may_learn else call.captures)
        yield learned
    elif call.cache_seqlens is None and not torch.is_grad_enabled() and checkpoint.is_first_of_two_runs():
        yield learned
