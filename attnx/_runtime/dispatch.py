"""The general path of a checked, four-dimensional call: to its backend, or into the operators of a graph."""

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.dropout import with_dropout_seeds
from attnx._core.errors import UnsupportedError
from attnx._core.options import Feature
from attnx._core.spec import has_nothing_to_compute, transform_features
from attnx._routing import announcing
from attnx._routing.forcing import AUTOMATIC, forced_names, split_names
from attnx._runtime import checks, ops
from attnx._runtime.indices import with_checked_indices
from attnx._runtime.routes import allowed_backends, find_route
from attnx._torch import checkpoint
from attnx._torch.tensors import in_memory, is_opaque
from attnx._torch.tracing import is_tracing, is_under_transform, may_recompute_anything
from attnx.backends.derivatives import attend_transformed
from attnx.backends.math import MathBackend

_MATH = MathBackend()


def dispatch(call: Call) -> tuple[Tensor, Tensor | None]:
    """Route the call and run it: the output and, if it asks for one, the lse. Indices may be int64."""
    if (
        is_tracing()
        or any(map(is_opaque, (*call, *call.captures.values())))
        or torch.jit.is_tracing()
        or checkpoint.is_selective()
    ):
        return _record(call)
    call = with_checked_indices(Call._make(map(in_memory, call)))
    if has_nothing_to_compute(call):
        forced_names(call.forced)
        return _MATH.attend(call)
    if _is_unwrapped(call):
        return attend_transformed(call)
    route = find_route(call)
    announcing.announce(route, call)
    return route.backend.attend(call)


def _is_unwrapped(call: Call) -> bool:
    """Whether a transform is at work that is taken off first, so that the backend gets plain tensors."""
    features = transform_features(call)
    if not features or Feature.TRANSFORMS in features:
        return False
    allowed = allowed_backends(call)
    return not (allowed and all(Feature.TRANSFORMS in x.capabilities.features for x in allowed))


def _record(call: Call) -> tuple[Tensor, Tensor | None]:
    """Express the call in operators, for a tracer, a tensor subclass or a dispatch mode to see."""
    checks.check_unsharded(call)
    call, names = _with_recorded_dropout_seeds(call), split_names(call.forced)
    if is_under_transform(call) or torch.jit.is_tracing():
        if names and names != [AUTOMATIC] and _MATH.name not in names:
            raise UnsupportedError(
                f"The call is forced to {call.forced}, but only math runs a traced torch.func transform, "
                "forward-mode AD or torch.jit.trace. Add 'math' to the list, or let attnx choose the backend."
            )
        return _MATH.attend(call)
    if names == [_MATH.name] or has_nothing_to_compute(call):
        return _MATH.attend(call)
    return ops.attend(call)


def _with_recorded_dropout_seeds(call: Call) -> Call:
    if not (call.dropout_p and torch.compiler.is_dynamo_compiling() and may_recompute_anything()):
        return with_dropout_seeds(call)
    # To save memory the backward may repeat any operator, and it restores the generator only for those
    # within a checkpoint (pytorch/pytorch#190758).
    seeds = torch.utils.checkpoint.checkpoint(
        lambda: ops.redraw_keys(with_dropout_seeds(call).dropout_keys), use_reentrant=False
    )
    return call._replace(dropout_keys=seeds)
