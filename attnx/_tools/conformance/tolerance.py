"""How far a result may lie from the formula in float64.

The allowance is a multiple of the largest error that plain PyTorch makes at the inputs' precision, plus a
floor for each row. The floor matters where that error is small by luck or by construction.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BASELINE_MULTIPLE = 3
FLOOR_ULPS = 2
# In float32 no coarser rounding hides the order of summation or a GPU's approximate exponential.
# In float64 the reference errs as much as the result, and the baseline is that same reference.
_STEP_ULPS = {torch.float32: 4, torch.float64: 32}


class MismatchError(AssertionError):
    """A backend's result is not the formula's."""


class Comparison(NamedTuple):
    """The element of a tensor that takes the largest share of its allowance."""

    tensor: str
    error: float
    allowance: float
    position: tuple[int, ...]
    actual: float
    expected: float
    wrong: int
    size: int

    def __str__(self) -> str:
        return (
            f"{self.tensor}: error {self.error:.3g}, allowed {self.allowance:.3g}, at {list(self.position)} "
            f"({self.actual:.6g} for {self.expected:.6g}); {self.wrong} of {self.size} elements are wrong"
        )


def rounding_step(dtype: torch.dtype) -> float:
    """The relative error of one step of a computation whose inputs have this dtype."""
    return torch.finfo(dtype).eps * _STEP_ULPS.get(dtype, 1)


def _error(found: Tensor, expected: Tensor) -> Tensor:
    """Each element's absolute error: zero for equal infinities, and infinite for NaN."""
    distance = torch.where(found == expected, 0, (found.double() - expected).abs())
    return distance.nan_to_num(nan=torch.inf, posinf=torch.inf)


def row_peak(tensor: Tensor) -> Tensor:
    return tensor.abs().amax(-1, keepdim=True)


def allowance(expected: Tensor, baseline: Tensor, noise: Tensor | float, by_row: bool = True) -> Tensor:
    """The largest error allowed for each element.

    `noise` is how far one rounding of the computation's intermediate values moves the element.
    """
    baseline_error = _error(baseline, expected).nan_to_num(posinf=0).max()
    magnitude = expected.nan_to_num(neginf=0).abs()
    limits = torch.finfo(baseline.dtype)
    ulp = rounding_step(baseline.dtype) * ((row_peak(magnitude) if by_row else magnitude) + limits.tiny)
    return (BASELINE_MULTIPLE * baseline_error + FLOOR_ULPS * ulp.clamp(min=noise)).expand(expected.shape)


def compare(name: str, actual: Tensor, expected: Tensor, allowed: Tensor) -> Comparison:
    error = _error(actual, expected)
    worst = int(torch.where(error == 0, 0, error / allowed).argmax())
    index = tuple(int(i) for i in torch.unravel_index(torch.tensor(worst), error.shape))
    error_at, allowed_at, actual_at, expected_at = (
        float(x[index]) for x in (error, allowed, actual, expected)
    )
    wrong = int((~(error <= allowed)).sum())
    return Comparison(name, error_at, allowed_at, index, actual_at, expected_at, wrong, error.numel())
