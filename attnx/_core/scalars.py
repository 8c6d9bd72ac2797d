"""The limits and checks of the arguments that are no tensors. Each check returns the value to use."""

import math
import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from attnx._core.errors import InvalidInputError
from attnx._torch.tracing import is_known

Window = tuple[int | None, int | None]

# Kernels hold positions in 32 bits: a length, an offset and a window side must fit in one sum.
MAX_LENGTH = 2**28
MAX_OFFSET = 2**29
# No distance between a query and a key reaches this, so a wider window hides nothing more.
_WIDEST_WINDOW = 2**30
# Backends multiply and divide by the cap in float32, where one far outside this range gives NaN.
_SMALLEST_SOFTCAP, _LARGEST_SOFTCAP = 1e-30, 1e30


def check_flag(name: str, flag: Any) -> bool:
    """Check that `flag` is a bool. A symbolic one, such as `L > 1` in a trace, is returned unevaluated."""
    if not isinstance(flag, bool | torch.SymBool):
        raise TypeError(f"{name} must be a bool, not {flag!r}.")
    return flag  # type: ignore[return-value]


def check_number(name: str, number: Any) -> float:
    if isinstance(number, Tensor) and number.dim() == 0 and not number.requires_grad:
        return number if torch.jit.is_tracing() else float(number)  # type: ignore[return-value]
    if not isinstance(number, float | int | torch.SymFloat | numbers.Real):
        raise TypeError(f"{name} must be a number, not {number!r}.")
    return float(number)


def default_scale(head_size: Any) -> float:
    if isinstance(head_size, Tensor):  # as sizes are under torch.jit.trace
        return head_size.clamp(min=1).double().rsqrt()  # type: ignore[return-value]
    return 1 / math.sqrt(max(operator.index(head_size), 1))


def check_scale(name: str, scale: Any) -> float | None:
    if scale is None:
        return None
    checked = check_number(name, scale)
    if not -math.inf < checked < math.inf:
        raise InvalidInputError(f"{name} is {scale}, but must be finite. Pass None for 1/sqrt(head size).")
    return checked


def check_cache_scale(name: str, scale: Any) -> float | Tensor | None:
    if scale is None or isinstance(scale, Tensor):
        return scale
    checked = check_number(name, scale)
    if not -math.inf < checked < math.inf:
        raise InvalidInputError(f"{name} is {scale}, but must be finite. Pass None for 1.")
    return checked


def check_dropout(name: str, dropout_p: Any) -> float:
    checked = float(check_number(name, dropout_p))
    if not 0 <= checked <= 1:
        raise InvalidInputError(f"{name} is {dropout_p}, but must lie in [0, 1]. Pass 0 for no dropout.")
    return checked


def check_softcap(name: str, softcap: Any) -> float | None:
    if softcap is None:
        return None
    checked = check_number(name, softcap)
    if not _SMALLEST_SOFTCAP <= checked <= _LARGEST_SOFTCAP:
        raise InvalidInputError(
            f"{name} is {softcap}, but must be above 0, from {_SMALLEST_SOFTCAP} to {_LARGEST_SOFTCAP}. "
            "Pass None for no cap."
        )
    return checked


def is_integer(number: Any) -> bool:
    return isinstance(number, int | torch.SymInt | numbers.Integral) and not isinstance(number, bool)


def as_integer(number: Any) -> int:
    """The number as a Python int, if it is NumPy's for example. A symbolic integer is returned as it is."""
    return number if isinstance(number, int | torch.SymInt) else int(number)  # type: ignore[return-value]


def check_window(name: str, window: Any) -> Window | None:
    if window is None:
        return None
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not is_pair or not all(
        side is None or (is_integer(side) and not is_known(side < 0)) for side in window
    ):
        raise InvalidInputError(
            f"{name} is {window!r}, but must be (left, right), each an integer of at least 0. Pass None, not "
            "-1, for an open side. The last W tokens, the query's own included, are (W - 1, 0)."
        )
    left, right = (None if side is None else _window_side(side) for side in window)
    return None if left is None and right is None else (left, right)


def _window_side(side: Any) -> int:
    return _WIDEST_WINDOW if is_known(side > _WIDEST_WINDOW) else as_integer(side)


def check_offset(name: str, q_offset: Any) -> int | Tensor | None:
    if q_offset is None or isinstance(q_offset, Tensor):
        return q_offset
    if not is_integer(q_offset) or is_known(q_offset < -MAX_OFFSET) or is_known(q_offset > MAX_OFFSET):
        raise InvalidInputError(
            f"{name} is {q_offset!r}, but must be an integer within ±{MAX_OFFSET}, or a tensor [B]."
        )
    return as_integer(q_offset)


def check_longest(name: str, longest: Any) -> int:
    if not is_integer(longest) or is_known(longest < 0) or is_known(longest > MAX_LENGTH):
        raise InvalidInputError(
            f"{name} is {longest!r}, but must be a Python integer from 0 to {MAX_LENGTH}. It need "
            "not be exact: the number of tokens will do."
        )
    return as_integer(longest)
