"""The loss of each row and its gradient, on Triton or torch, tied to autograd and torch.compile."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import accumulator_dtype
from attnx._core.capabilities import Reason
from attnx._core.device import probe
from attnx._core.errors import UnsupportedError
from attnx._core.spec import dtype_name
from attnx._cross_entropy import blocks
from attnx._routing import registry
from attnx._torch.private import has_saved_tensor_hooks
from attnx._torch.tensors import is_opaque
from attnx._torch.tracing import is_tracing

IGNORED = -1  # every other label that gets here is a class


def _triton_refusal(logits: Tensor) -> Reason | None:
    """The kernels need of a machine what the portable attention kernels do."""
    backend, device = registry.backends()["triton.portable"], probe(logits.device)
    if logits.dtype not in backend.capabilities.dtypes:
        return Reason(f"does not take {dtype_name(logits.dtype)}", "cast the logits")
    if problem := registry.installation(backend, device).problem:
        return problem
    for limit in registry.restrictions(backend, device):
        if limit.when is None and not limit.features and logits.dtype in (limit.dtypes or (logits.dtype,)):
            return Reason(limit.problem, limit.remedy)
    return None


def _implementation(logits: Tensor, backend: str | None) -> ModuleType:
    if backend == "torch" or (backend is None and not logits.is_cuda) or logits.shape[0] == 0:
        return blocks
    if refusal := _triton_refusal(logits):
        if backend is None:
            return blocks
        raise UnsupportedError(f"Triton cannot run this cross_entropy: {refusal}.")
    from attnx._cross_entropy import kernels

    return kernels


def _empty_statistics(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty((logits.shape[0], 4), dtype=accumulator_dtype(logits.dtype))


def _statistics(logits: Tensor, labels: Tensor, backend: str | None) -> Tensor:
    """[N, 4]: each row's peak, the log of its sum of exp(logit - peak), its label's logit and its mean."""
    statistics = _empty_statistics(logits)
    _implementation(logits, backend).write_statistics(logits, labels, statistics)
    return statistics


def _empty_gradient(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _gradient(logits: Tensor, labels: Tensor, terms: Tensor, backend: str | None) -> Tensor:
    """With a row of `terms` as (peak, a, b, c): a * exp(logit - peak) - b * [is the label] - c."""
    gradient = _empty_gradient(logits)
    _implementation(logits, backend).write_gradient(logits, labels, terms, gradient)
    return gradient


_statistics_op = torch.library.custom_op("attnx::cross_entropy_statistics", _statistics, mutates_args=())
_statistics_op.register_fake(_empty_statistics)
_gradient_op = torch.library.custom_op("attnx::cross_entropy_gradient", _gradient, mutates_args=())
_gradient_op.register_fake(_empty_gradient)


def _needs_operators(logits: Tensor) -> bool:
    return is_tracing() or is_opaque(logits)


def _is_safe_to_overwrite(logits: Tensor) -> bool:
    # Under saved-tensor hooks, as in checkpointing, autograd would not notice that another node needs them.
    if _needs_operators(logits) or has_saved_tensor_hooks():
        return False
    return logits.stride(1) == 1 and logits.stride(0) >= logits.shape[1]


class RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float,
        z_loss: float,
        may_overwrite: bool,
        backend: str | None,
    ) -> Tensor:
        statistics = (_statistics_op if _needs_operators(logits) else _statistics)(logits, labels, backend)
        ctx.save_for_backward(logits, labels, statistics)
        ctx.options = smoothing, z_loss, may_overwrite and _is_safe_to_overwrite(logits), backend
        peak, log_sum, picked, mean = statistics.unbind(1)
        # A term of weight 0 is left out, since a logit of -inf makes it infinite.
        losses = log_sum + (1 - smoothing) * (peak - picked) if smoothing < 1 else log_sum
        if smoothing > 0:
            losses = losses + smoothing * (peak - mean)
        if z_loss > 0:
            losses = losses + z_loss * (peak + log_sum).square()
        return torch.where(labels == IGNORED, 0, losses)

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "attnx.cross_entropy has no second derivative. Use torch's with create_graph."
            )
        logits, labels, statistics = ctx.saved_tensors
        smoothing, z_loss, overwrites, backend = ctx.options
        peak, log_sum = statistics[:, 0], statistics[:, 1]
        of_softmax = d_losses * (1 + 2 * z_loss * (peak + log_sum)) / log_sum.exp()
        of_label, of_all = d_losses * (1 - smoothing), d_losses * (smoothing / logits.shape[1])
        terms = torch.stack([peak, of_softmax, of_label, of_all], 1)
        if overwrites:
            gradient = logits.detach()
            _implementation(logits, backend).write_gradient(gradient, labels, terms, gradient)
            torch.autograd.graph.increment_version(logits)  # whatever else saved them now raises
        else:
            gradient = (_gradient_op if _needs_operators(logits) else _gradient)(
                logits, labels, terms, backend
            )
        return gradient, None, None, None, None, None
