"""The public call: its checks, its treatment of labels and its reductions."""

import math
from typing import cast

import torch
from torch import Tensor
from torch.fx import Proxy

from attnx._core import scalars
from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._cross_entropy.ops import row_statistics
from attnx._runtime import checks, indices
from attnx._torch.tracing import is_recorded
from attnx.backends.math import FLOAT_DTYPES

_IGNORED = -1  # every other label that reaches the passes is a class


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    backend: str | None = None,
) -> Tensor:
    """torch's `cross_entropy(input.float(), target)`, without the float32 copies.

    Args:
        input: logits [N, C] or [C], with any strides. -inf rules a class out.
        target: integer [N] or []. A label outside [0, C) is an error on a CPU and under ATTNX_CHECK=1. Where
            looking would wait for the GPU, in a graph and under torch.func, its row's loss is NaN.
        ignore_index: rows with this label have no loss and no gradient, and do not count in the mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: the share of the target that is spread over all classes.
        z_loss: adds this times logsumexp(row)^2 to each row's loss.
        inplace_backward: lets the backward overwrite `input` with its gradient.
        backend: "triton" or "torch". None takes Triton on a GPU that has it.

    Returns:
        The loss in float32, or in float64 for float64 logits.
    """
    options = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "inplace_backward": inplace_backward,
        "backend": backend,
    }
    for argument in (input, target, *options.values()):
        if isinstance(argument, Proxy):  # torch.fx records the call as one node
            node = argument.tracer.create_proxy("call_function", cross_entropy, (input, target), options)
            return cast(Tensor, node)
    _check_tensors(input, target)
    _check_choice("reduction", reduction, ("mean", "sum", "none"))
    _check_choice("backend", backend, (None, "triton", "torch"))
    label_smoothing = scalars.check_number("label_smoothing", label_smoothing)
    z_loss = scalars.check_number("z_loss", z_loss)
    if not 0 <= label_smoothing <= 1:
        raise InvalidInputError(
            f"label_smoothing is {label_smoothing}, but must lie in [0, 1]. Pass 0 for none."
        )
    if not 0 <= z_loss < math.inf:
        raise InvalidInputError(f"z_loss is {z_loss}, but must be finite and at least 0. Pass 0 for none.")
    if not scalars.is_integer(ignore_index):
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}.")
    may_overwrite = scalars.check_flag("inplace_backward", inplace_backward)

    is_one_row = input.dim() == 1
    logits, target = (input[None], target[None].long()) if is_one_row else (input, target.long())
    counts = target != ignore_index
    labels = torch.where(counts, target.clamp(0, logits.shape[1] - 1), _IGNORED)
    is_wrong = counts & (labels != target)
    if not is_recorded() and indices.may_read(target) and is_wrong.any():
        raise InvalidInputError(
            f"target holds {int(target[is_wrong][0])}, but must lie in [0, {logits.shape[1] - 1}] or be "
            f"ignore_index, {ignore_index}. Check the size of the vocabulary and the label of padding."
        )
    statistics = row_statistics(logits, labels, backend, may_overwrite)
    losses = _row_losses(torch.where(counts[:, None], statistics, 0), label_smoothing, z_loss)
    # A product, so that the gradient is spoiled too.
    losses = losses * torch.where(is_wrong, math.nan, 1.0).to(losses.dtype)
    if reduction == "none":
        return losses[0] if is_one_row else losses
    return losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def _row_losses(statistics: Tensor, smoothing: float, z_loss: float) -> Tensor:
    peak, log_sum, picked, mean = statistics.unbind(1)
    # A term of weight 0 is left out, since a logit of -inf makes it infinite.
    losses = log_sum + (1 - smoothing) * (peak - picked) if smoothing < 1 else log_sum
    if smoothing > 0:
        losses = losses + smoothing * (peak - mean)
    if z_loss > 0:
        losses = losses + z_loss * (peak + log_sum).square()
    return losses


def _check_choice(name: str, choice: object, choices: tuple[object, ...]) -> None:
    if choice not in choices:
        raise InvalidInputError(f"{name} is {choice!r}, but must be one of {choices}.")


def _check_tensors(logits: Tensor, target: Tensor) -> None:
    for name, tensor in (("input", logits), ("target", target)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
        if checks.is_sharded(tensor):
            raise UnsupportedError(
                f"{name} is a DTensor. Pass {name}.full_tensor(). A shard from .to_local() will do only if "
                "it holds whole rows, and gives the loss of this rank's rows alone."
            )
        if tensor.layout != torch.strided or tensor.is_nested:
            raise InvalidInputError(f"{name} is sparse or nested, but must be a dense tensor.")
    if logits.dtype not in FLOAT_DTYPES or target.dtype not in checks.INTEGER_DTYPES:
        raise InvalidInputError(
            f"input has dtype {logits.dtype} and target {target.dtype}, but they must be float logits and "
            "int32 or int64 labels. For class probabilities, use torch's cross_entropy."
        )
    if logits.dim() not in (1, 2) or logits.shape[-1] == 0 or target.shape != logits.shape[:-1]:
        raise InvalidInputError(
            f"input has shape {list(logits.shape)} and target {list(target.shape)}, but they must be [N, C] "
            "with C > 0, and [N]. For [B, L, C] logits, pass input.flatten(0, 1) and target.flatten(). For "
            "torch's [B, C, L], first move the classes last with input.movedim(1, -1)."
        )
    if logits.device != target.device:
        raise InvalidInputError(
            f"target is on {target.device}, but input is on {logits.device}. Move it with .to(input.device)."
        )
