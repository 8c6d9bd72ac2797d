"""Tensors whose values a kernel cannot simply read from their memory."""

from typing import Any

from torch import Tensor

from attnx._torch import private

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
