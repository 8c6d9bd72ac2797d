"""The two passes as operators of torch, and their tie to autograd.

Eager calls use the operators too, since torch's dispatcher hands them plain memory whatever the tensor was: a
subclass, a batch of gradients, a lazily negated view or a ZeroTensor. Saved programs name these operators, so
their arguments may only be added to.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import accumulator_dtype
from attnx._core.errors import UnsupportedError
from attnx._cross_entropy import passes
from attnx._torch import private
from attnx._torch.tensors import is_opaque
from attnx._torch.tracing import is_recorded, is_tracing, is_under_transform
from attnx.backends.derivatives import needs_transforms

# torch.library.custom_op would add more to the import, and imports the compiler at its first call.
_library = torch.library.Library("attnx", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define("cross_entropy_statistics(Tensor logits, Tensor labels, str? backend) -> Tensor", tags=_TAGS)
_library.define(
    "cross_entropy_gradient(Tensor logits, Tensor labels, Tensor terms, str? backend) -> Tensor", tags=_TAGS
)
_library.impl("cross_entropy_statistics", passes.compute_statistics, "CompositeExplicitAutograd")
_library.impl("cross_entropy_statistics", passes.empty_statistics, "Meta")
_library.impl("cross_entropy_gradient", passes.compute_gradient, "CompositeExplicitAutograd")
_library.impl("cross_entropy_gradient", passes.empty_gradient, "Meta")
_statistics_op = torch.ops.attnx.cross_entropy_statistics.default
_gradient_op = torch.ops.attnx.cross_entropy_gradient.default


def row_statistics(logits: Tensor, labels: Tensor, backend: str | None, may_overwrite: bool) -> Tensor:
    """`passes.compute_statistics`, with a backward that may write the gradient over the logits."""
    if is_under_transform((logits,)):
        return _statistics_by_formula(logits, labels, backend)
    if may_overwrite and _is_safe_to_overwrite(logits):
        return _Statistics.apply(_statistics_op, logits, labels, backend, True)
    return _statistics_op(logits, labels, backend)


def _statistics_by_formula(logits: Tensor, labels: Tensor, backend: str | None) -> Tensor:
    """The statistics from a float32 copy, in operators that every transform takes."""
    if backend == "triton":
        raise UnsupportedError(
            "backend is 'triton', but only torch runs cross_entropy under a torch.func transform or "
            "forward-mode AD. Pass backend=None."
        )
    labels = labels[:, None]
    x = torch.where(labels < 0, 0, logits).to(accumulator_dtype(logits.dtype))
    peak, place = x.max(1, keepdim=True)
    log_sum = -x.log_softmax(1).gather(1, place)
    return torch.cat([peak, log_sum, x.gather(1, labels.clamp(min=0)), x.mean(1, keepdim=True)], 1)


def _is_safe_to_overwrite(logits: Tensor) -> bool:
    if is_recorded() or is_opaque(logits):
        return False
    # Under saved-tensor hooks, as in checkpointing, autograd would not notice that another node needs them.
    if private.has_saved_tensor_hooks():
        return False
    holds_its_values = logits.data_ptr() != 0 and not logits.is_neg()
    return holds_its_values and logits.stride(1) == 1 and logits.stride(0) >= logits.shape[1]


def _with_autograd(keys: torch.DispatchKeySet, logits: Tensor, labels: Tensor, backend: str | None) -> Tensor:
    """The operator's autograd kernel. register_autograd would silently drop a tangent."""
    if is_under_transform((logits,)):  # of a graph that holds the operator
        return _statistics_by_formula(logits, labels, backend)
    compute = functools.partial(_statistics_op.redispatch, keys.remove(keys.highestPriorityTypeId()))
    if torch.is_grad_enabled() and logits.requires_grad:
        return _Statistics.apply(compute, logits, labels, backend, False)
    return compute(logits, labels, backend)


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        compute: Callable[..., Tensor],
        logits: Tensor,
        labels: Tensor,
        backend: str | None,
        overwrites: bool,
    ) -> Tensor:
        statistics = compute(logits, labels, backend)
        ctx.save_for_backward(logits, labels, statistics)
        ctx.backend, ctx.overwrites = backend, overwrites
        return statistics

    @staticmethod
    def backward(ctx: Any, d_statistics: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "attnx.cross_entropy has no second derivative. Use torch's with create_graph."
            )
        logits, labels, statistics = ctx.saved_tensors
        peak, log_sum, _, _ = statistics.unbind(1)
        # The peak counts as a constant. That is exact for a loss, which any other shift would leave the same.
        _, d_log_sum, d_picked, d_mean = d_statistics.unbind(1)
        terms = torch.stack([peak, d_log_sum / log_sum.exp(), -d_picked, d_mean / -logits.shape[1]], 1)
        # A subclass or a batch of gradients has no memory that a kernel could read.
        if ctx.overwrites and not (is_tracing() or is_opaque(terms) or needs_transforms(terms, None)):
            gradient = logits.detach()
            passes.compute_gradient(gradient, labels, terms, ctx.backend, out=gradient)
            torch.autograd.graph.increment_version(logits)  # whatever else saved them now raises
        else:
            gradient = _gradient_op(logits, labels, terms, ctx.backend)
        return None, gradient, None, None, None


_library.impl("cross_entropy_statistics", _with_autograd, "Autograd", with_keyset=True)
