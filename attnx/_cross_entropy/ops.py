"""The two passes as operators of torch, and their tie to autograd.

Eager calls use the operators too, since torch's dispatcher hands them plain memory whatever the tensor was: a
subclass, a batch of gradients, a lazily negated view or a ZeroTensor. Saved programs name these operators, so
their arguments may only be added to.
"""

from typing import Any

import torch
from torch import Tensor

from attnx._core.errors import UnsupportedError
from attnx._cross_entropy import passes
from attnx._torch.tracing import is_tracing
from attnx.backends.kernel import is_opaque, needs_formula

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
    if may_overwrite and _is_safe_to_overwrite(logits):
        return _OverwritingStatistics.apply(logits, labels, backend)
    return _statistics_op(logits, labels, backend)


def _is_safe_to_overwrite(logits: Tensor) -> bool:
    if is_tracing() or torch.jit.is_tracing() or is_opaque(logits):
        return False
    # Under saved-tensor hooks, as in checkpointing, autograd would not notice that another node needs them.
    if torch._C._autograd._top_saved_tensors_default_hooks(True):  # type: ignore[attr-defined]
        return False
    holds_its_values = logits.data_ptr() != 0 and not logits.is_neg()
    return holds_its_values and logits.stride(1) == 1 and logits.stride(0) >= logits.shape[1]


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, str | None], output: Tensor) -> None:
    logits, labels, ctx.backend = inputs
    ctx.save_for_backward(logits, labels, output)


def _gradient_arguments(ctx: Any, d_statistics: Tensor) -> tuple[Tensor, Tensor, Tensor, str | None]:
    """What `passes.compute_gradient` takes.

    The peak counts as a constant. That is exact for a loss, which any other shift would leave the same.
    """
    if torch.is_grad_enabled():
        raise UnsupportedError("attnx.cross_entropy has no second derivative. Use torch's with create_graph.")
    logits, labels, statistics = ctx.saved_tensors
    peak, log_sum, _, _ = statistics.unbind(1)
    _, d_log_sum, d_picked, d_mean = d_statistics.unbind(1)
    terms = torch.stack([peak, d_log_sum / log_sum.exp(), -d_picked, d_mean / -logits.shape[1]], 1)
    return logits, labels, terms, ctx.backend


def _backward(ctx: Any, d_statistics: Tensor) -> tuple[Tensor, None, None]:
    return _gradient_op(*_gradient_arguments(ctx, d_statistics)), None, None


torch.library.register_autograd(_statistics_op, _backward, setup_context=_save, lib=_library)


class _OverwritingStatistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, backend: str | None) -> Tensor:
        statistics = _statistics_op(logits, labels, backend)
        _save(ctx, (logits, labels, backend), statistics)
        return statistics

    @staticmethod
    def backward(ctx: Any, d_statistics: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, terms, backend = _gradient_arguments(ctx, d_statistics)
        if is_tracing() or is_opaque(terms) or needs_formula(terms, None):  # as for a batch of gradients
            return _gradient_op(logits, labels, terms, backend), None, None
        gradient = logits.detach()
        passes.compute_gradient(gradient, labels, terms, backend, out=gradient)
        torch.autograd.graph.increment_version(logits)  # whatever else saved them now raises
        return gradient, None, None
