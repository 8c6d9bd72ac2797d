"""The public call: its checks, its treatment of labels and its reductions."""

import math

import torch
from torch import Tensor

from attnx._core import scalars
from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._cross_entropy.passes import IGNORED, RowLosses
from attnx._runtime import checks, indices
from attnx._torch.tracing import is_tracing
from attnx.backends.math import FLOAT_DTYPES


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
        input: logits [N, C], with any strides. -inf rules a class out.
        target: integer [N]. A label outside [0, C) is an error on a CPU and under ATTNX_CHECK=1. Where
            looking would wait for the GPU, and under torch.compile, its row's loss and gradient are NaN.
        ignore_index: rows with this label have no loss and no gradient, and do not count in the mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: the share of the target that is spread over all classes.
        z_loss: adds this times logsumexp(row)^2 to each row's loss.
        inplace_backward: lets the backward overwrite `input` with its gradient.
        backend: "triton" or "torch". None takes Triton on a GPU that has it.

    Returns:
        The loss in float32, or in float64 for float64 logits.
    """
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

    classes, target = input.shape[1], target.long()
    counts = target != ignore_index
    labels = torch.where(counts, target.clamp(0, classes - 1), IGNORED).contiguous()
    is_wrong = counts & (labels != target)
    if not is_tracing() and indices.may_read(target) and is_wrong.any():
        raise InvalidInputError(
            f"target holds {int(target[is_wrong][0])}, but must lie in [0, {classes - 1}] or be "
            f"ignore_index, {ignore_index}. Check the size of the vocabulary and the label of padding."
        )
    losses = RowLosses.apply(input, labels, label_smoothing, z_loss, may_overwrite, backend)
    losses = losses * torch.where(is_wrong, math.nan, 1.0).to(
        losses.dtype
    )  # a product spoils the gradient too
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def _check_choice(name: str, choice: object, choices: tuple[object, ...]) -> None:
    if choice not in choices:
        raise InvalidInputError(f"{name} is {choice!r}, but must be one of {choices}.")


def _check_tensors(logits: Tensor, target: Tensor) -> None:
    for name, tensor in (("input", logits), ("target", target)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
        if checks.is_sharded(tensor):
            raise UnsupportedError(
                f"{name} is a DTensor. Pass whole rows, from .to_local() or .full_tensor()."
            )
    if logits.dtype not in FLOAT_DTYPES or target.dtype not in checks.INTEGER_DTYPES:
        raise InvalidInputError(
            f"input has dtype {logits.dtype} and target {target.dtype}, but they must be float logits and "
            "int32 or int64 labels. For class probabilities, use torch's cross_entropy."
        )
    if logits.dim() != 2 or logits.shape[1] == 0 or target.shape != logits.shape[:1]:
        raise InvalidInputError(
            f"input has shape {list(logits.shape)} and target {list(target.shape)}, but they must be [N, C] "
            "with C > 0, and [N]. For [B, L, C] logits, pass input.flatten(0, 1) and target.flatten()."
        )
    if logits.device != target.device:
        raise InvalidInputError(
            f"target is on {target.device}, but input is on {logits.device}. Move it with .to(input.device)."
        )
