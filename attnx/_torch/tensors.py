"""Tells plain tensors from those whose values a kernel cannot simply read from their memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnx._torch import private

_ALIGNMENT = 16  # bytes; the most that any kernel asks for
_NO_DISPATCH = Tensor.__torch_dispatch__


def is_opaque(x: object) -> bool:
    """Whether `x` is a tensor subclass that handles operators itself, and may have no memory to point to."""
    kind = type(x)
    return kind is not Tensor and issubclass(kind, Tensor) and kind.__torch_dispatch__ is not _NO_DISPATCH


def in_memory(x: Any) -> Any:
    """`x` with its values written out, if torch holds them lazily. Anything but a tensor passes through.

    The result of an asynchronous collective has yet to arrive. The gradient of torch.sgn is a ZeroTensor,
    which has no memory. A view such as `z.conj().imag` keeps its sign in a flag.
    """
    if type(x) is not Tensor:
        if hasattr(x, "trigger_wait"):
            return x.trigger_wait()
        if not isinstance(x, Tensor) or is_opaque(x):
            return x
    return x.clone() if x.is_neg() or private.is_zero_tensor(x) else x


def layout_test(examples: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool] | None:
    """A quick test of whether as many tensors differ from these only in their values and addresses.

    It also fails under any tracer, transform or dispatch mode. There is no test while one of those is at
    work, or for examples that are not plain and aligned.
    """
    if private.TensorGuards is None or private.count_dispatch_modes() or private.is_transforming():
        return None
    if not all(map(_is_plain, examples)):
        return None
    check, address = private.TensorGuards.check, Tensor.data_ptr
    make = functools.partial(private.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    together, apart = make(*examples), list(map(make, examples))

    def test(tensors: Sequence[Tensor]) -> bool:
        # A guard of several is quicker, but refuses a tensor that is passed twice.
        if not (check(together, *tensors) or all(map(check, apart, tensors))):
            return False
        for x in tensors:  # noqa: SIM110  (all() is slower)
            if (place := address(x)) % _ALIGNMENT or not place:
                return False
        return True

    return test


def _is_plain(x: Tensor) -> bool:
    if (
        type(x) not in (Tensor, torch.nn.Parameter)
        or private.is_transformed(x)
        or private.is_batched_gradient(x)
    ):
        return False
    return not (x.is_neg() or private.is_zero_tensor(x) or x.data_ptr() % _ALIGNMENT)
