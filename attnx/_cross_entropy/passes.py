"""Runs the two passes over the logits, on Triton or in plain torch. The tensors must hold data."""

from types import ModuleType

from torch import Tensor

from attnx._core.call import accumulator_dtype
from attnx._core.device import probe
from attnx._core.errors import UnsupportedError
from attnx._cross_entropy import blocks
from attnx._routing import registry


def _implementation(logits: Tensor, backend: str | None) -> ModuleType:
    if backend == "torch" or (backend is None and not logits.is_cuda) or logits.shape[0] == 0:
        return blocks
    if refusal := registry.triton_refusal(probe(logits.device), logits.dtype):
        if backend is None:
            return blocks
        raise UnsupportedError(f"Triton cannot run this cross_entropy: {refusal}.")
    from attnx._cross_entropy import kernels

    return kernels


def empty_statistics(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty((logits.shape[0], 4), dtype=accumulator_dtype(logits.dtype))


def compute_statistics(logits: Tensor, labels: Tensor, backend: str | None) -> Tensor:
    """Four statistics for each row of the logits, as [N, 4].

    They are the row's peak, the log of its sum of exp(logit - peak), its label's logit and its mean. A label
    is a class, or negative for an ignored row, whose statistics may then be anything.
    """
    statistics = empty_statistics(logits)
    _implementation(logits, backend).write_statistics(logits, labels.contiguous(), statistics)
    return statistics


def empty_gradient(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def compute_gradient(
    logits: Tensor, labels: Tensor, terms: Tensor, backend: str | None, out: Tensor | None = None
) -> Tensor:
    """The logits' gradient: a * exp(logit - peak) - b * [is the label] - c.

    Each row of `terms` holds that row's (peak, a, b, c). An ignored row gets zeros. `out` may be the logits
    themselves.
    """
    gradient = empty_gradient(logits) if out is None else out
    _implementation(logits, backend).write_gradient(logits, labels.contiguous(), terms.contiguous(), gradient)
    return gradient
