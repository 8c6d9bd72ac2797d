"""The base of backends that bring their own backward, and its tie to autograd."""

import abc
import functools
import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import DIFFERENTIABLE_FIELDS, INDEX_FIELDS, Call, Gradients
from attnx._core.dropout import with_dropout_seeds
from attnx._core.errors import UnsupportedError
from attnx._core.spec import Feature, under_transform
from attnx.backends.math import MathBackend


class Forward(NamedTuple):
    """What a forward pass leaves behind.

    Under torch.compile the backward gets back `out`, `lse` and `stats` alone, so `extras` may hold only
    what the backward can do without, or the state of a library's own dropout, which never runs compiled.
    """

    out: Tensor  # [B, H, L, Dv]
    lse: Tensor | None  # [B, H, L] in the accumulator dtype; needed for return_lse or a backward
    # [2, B, H, L]: the lse in two parts, the row's peak and the log of its sum, in the backend's own units.
    # One float cannot hold both when the peak is huge, as in a row that is all finfo.min.
    stats: Tensor | None = None
    extras: tuple[Tensor | None, ...] = ()


class KernelBackend(Backend):
    """A backend whose two passes are plain functions of tensors, unseen by autograd."""

    @abc.abstractmethod
    def forward(self, call: Call, trains: bool) -> Forward:
        """Run the call. `trains` says that a backward may follow."""

    @abc.abstractmethod
    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        """The gradients of at least the `wanted` fields. `d_out` and `d_lse` may have any strides."""

    def attend(self, call: Call) -> tuple[Tensor, Tensor | None]:
        if call.dropout_p and Feature.DROPOUT_KEYS in self.capabilities.features:
            call = with_dropout_seeds(call)
        if torch.is_grad_enabled():
            inputs = _differentiable(call)
            for tensor in inputs:
                if tensor is not None and tensor.requires_grad:
                    return _Attention.apply(self, call, *inputs)
        return self.forward(call, False)[:2]


_TENSOR_FIELDS = (*DIFFERENTIABLE_FIELDS, *INDEX_FIELDS)
_TENSOR_SLOTS = tuple(Call._fields.index(name) for name in _TENSOR_FIELDS)
_differentiable = operator.itemgetter(*map(Call._fields.index, DIFFERENTIABLE_FIELDS))
_OFFSET_SLOT = Call._fields.index("q_offset")
_NO_DISPATCH = Tensor.__torch_dispatch__


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: KernelBackend, call: Call, *_: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        result = backend.forward(call, True)
        # Every tensor goes through save_for_backward, so that saved-tensor hooks can free or move it.
        ctx.slots = slots = [slot for slot in _TENSOR_SLOTS if call[slot] is not None]
        if isinstance(call.q_offset, Tensor):
            slots.append(_OFFSET_SLOT)
        ctx.fields = fields = list(call)
        for slot in slots:
            fields[slot] = None
        ctx.save_for_backward(*[call[slot] for slot in slots], *result[:3], *result.extras)
        ctx.backend = backend
        ctx.set_materialize_grads(False)
        return result.out, result.lse if call.return_lse else None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, fields = ctx.saved_tensors, ctx.fields.copy()
        for slot, tensor in zip(ctx.slots, saved, strict=False):
            fields[slot] = tensor
        call = Call._make(fields)
        out, lse, stats, *extras = saved[len(ctx.slots) :]
        needs = ctx.needs_input_grad[2:]
        wanted = _wanted(needs)
        d_out, d_lse = (
            torch.zeros_like(out) if d_out is None else wait_for_collective(d_out),
            wait_for_collective(d_lse),
        )
        if needs_formula(d_out, d_lse) or is_opaque(d_out) or is_opaque(d_lse):
            if call.dropout_p and call.dropout_keys is None:
                raise UnsupportedError(
                    f"{ctx.backend.name} ran this call with its own dropout mask, so its backward can be "
                    "neither differentiated nor batched, and takes no tensor subclass. Pass backend='math'."
                )
            gradients = gradients_by_autograd(MathBackend(), call, d_out, d_lse, wanted)
        else:
            gradients = ctx.backend.backward(
                call, Forward(out, lse, stats, tuple(extras)), d_out, d_lse, wanted
            )
        return None, None, *[grad if needed else None for grad, needed in zip(gradients, needs, strict=True)]


@functools.cache
def _wanted(needs: tuple[bool, ...]) -> frozenset[str]:
    return frozenset(itertools.compress(DIFFERENTIABLE_FIELDS, needs))


def is_opaque(x: object) -> bool:
    """Whether `x` is a tensor subclass that handles operators itself, and may have no memory to point to."""
    kind = type(x)
    return kind is not Tensor and issubclass(kind, Tensor) and kind.__torch_dispatch__ is not _NO_DISPATCH


def wait_for_collective(gradient: Any) -> Any:
    """The plain tensor behind the result of an asynchronous collective."""
    return gradient.trigger_wait() if hasattr(gradient, "trigger_wait") else gradient


def needs_formula(d_out: Tensor, d_lse: Tensor | None) -> bool:
    """No kernel serves create_graph or batched gradients. The formula does, in quadratic memory."""
    return torch.is_grad_enabled() or under_transform() or _is_batched(d_out) or _is_batched(d_lse)


def _is_batched(gradient: Tensor | None) -> bool:
    return gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient)


def gradients_by_autograd(
    backend: Backend, call: Call, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
) -> Gradients:
    """Run the call again on `backend`, and differentiate that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart the gradients of a tensor that was passed twice, as in self-attention.
        inputs: dict[str, Any] = {name: getattr(call, name).view_as(getattr(call, name)) for name in wanted}
        out, lse = backend.attend(call._replace(**inputs))
    pairs = [(x, d_x) for x, d_x in ((out, d_out), (lse, d_lse)) if d_x is not None and x is not None]
    outputs, d_outputs = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
    gradients = torch.autograd.grad(outputs, list(inputs.values()), d_outputs, create_graph=create_graph)
    return Gradients(**dict(zip(inputs, gradients, strict=True)))
