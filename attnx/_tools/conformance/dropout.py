"""Finds out which entries a backend drops, by attending over an identity matrix."""

import math

import torch
from torch import Tensor

from attnx._core.dropout import with_dropout_seeds
from attnx._core.options import Feature
from attnx._routing import registry
from attnx._routing.decision import decide
from attnx._tools.conformance.problem import CaseProblem
from attnx._tools.conformance.tolerance import MismatchError
from attnx.backends.math import dropout_mask, formula

_RATE_DEVIATIONS = 5
_RATE_STEP = 1 / 256  # flash-attn draws 8 bits for each entry


def checked_mask(problem: CaseProblem, backend: str | None, seed: int) -> Tensor:
    """The bool [B, H, L, S] that the backend keeps after torch.manual_seed(seed), if it is a fair one."""
    problem = _with_even_weights(problem)
    keep, call = _revealed(problem, backend, seed), problem.as_call()
    identity = torch.eye(keep.shape[3], device=keep.device).expand(*call.key.shape[:2], -1, -1)
    visible = formula(call._replace(value=identity), torch.float32)[0] != 0

    count = max(int(visible.sum()), 1)
    rate = int((visible & ~keep).sum()) / count
    deviation = math.sqrt(call.dropout_p * (1 - call.dropout_p) / count)
    allowance = _RATE_DEVIATIONS * (deviation + 1 / count) + _RATE_STEP
    if visible.any() and abs(rate - call.dropout_p) > allowance:
        raise MismatchError(f"dropout: a rate of {rate:.4f}, allowed {call.dropout_p} ± {allowance:.4f}")

    chosen = registry.backends()[str(decide(problem.spec(backend), backend).backend)]
    if Feature.DROPOUT_KEYS in chosen.capabilities.features:
        torch.manual_seed(seed)
        if wrong := int((visible & (keep != dropout_mask(with_dropout_seeds(call)))).sum()):
            raise MismatchError(f"dropout: {wrong} of {count} entries differ from math's mask for this seed")
    return keep


def _with_even_weights(problem: CaseProblem) -> CaseProblem:
    """The call with every finite score 0, so that no weight underflows and passes for a dropped one.

    Options [H] such as sinks stay. They are drawn near 2, and a 0 might make one that multiplies hide all.
    """
    terms = ("query", "attn_mask", "bias", "relative_bias", "alibi_slopes")
    return problem.changed(**{
        name: torch.where(x.isneginf(), x, 0)
        for name, x in problem.arguments.items()
        if name in terms and x is not None and x.is_floating_point()
    })  # fmt: skip


def _revealed(problem: CaseProblem, backend: str | None, seed: int) -> Tensor:
    value = problem.arguments["value"]
    keys, size = problem.folded(value).shape[2:]
    positions = torch.arange(keys, device=value.device).view((-1, 1, 1) if problem.is_packed else (-1, 1))
    columns = []
    for first in range(0, keys, size):
        identity = positions - first == torch.arange(size, device=value.device)
        torch.manual_seed(seed)
        out, _ = problem.changed(value=torch.empty_like(value).copy_(identity)).with_leaves().run(backend)
        columns.append(problem.folded(out) != 0)
    return torch.cat(columns, dim=3)[..., :keys]
