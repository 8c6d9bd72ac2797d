"""The base of backends that bring their own backward, and its tie to autograd."""

import abc
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from attnx._core import flops
from attnx._core.backend import Backend
from attnx._core.call import Call, Gradients, empty_like_heads
from attnx._core.derivative import SAVED, Derivative, Named, by_name
from attnx._core.dropout import with_dropout_seeds, with_seeds
from attnx._core.errors import UnsupportedError
from attnx._core.options import Feature
from attnx._core.structure import structure_of
from attnx._torch import private
from attnx._torch.tensors import in_memory, is_opaque
from attnx.backends.derivatives import needs_transforms, tracked_gradients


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
    """A backend whose two passes are plain functions that autograd does not see. They return new tensors."""

    # Whether `forward` draws dropout's seeds itself if the call has none, and leaves them as its one extra.
    draws_seeds = False
    # Whether `backward` reads the forward's output, lse or stats. If not, they are not kept for it.
    reads_results = True

    @abc.abstractmethod
    def forward(self, call: Call, trains: bool) -> Forward:
        """Run the call. `trains` says that a backward may follow."""

    @abc.abstractmethod
    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        """The gradients of at least the `wanted` fields. `d_out` and `d_lse` may have any strides."""

    def attend(self, call: Call) -> tuple[Tensor, Tensor | None]:
        if call.dropout_p and Feature.DROPOUT_KEYS in self.capabilities.features and not self.draws_seeds:
            call = with_dropout_seeds(call)
        if torch.is_grad_enabled():
            structure = structure_of(call)
            tensors = structure.tensors(call)
            if any(map(_requires_grad, tensors)):
                is_wrapped = private.is_transforming() or any(map(private.is_transformed, tensors))
                return (_Attention.apply if is_wrapped else _plain_apply)((self, call, structure), *tensors)
        return _run_forward(self, call, False)[:2]

    def attend_untracked(self, call: Call, trains: bool) -> Named:
        return by_name(SAVED, _run_forward(self, call, trains)[:3])

    def differentiate(self, derivative: Derivative) -> Named:
        """The ordinary gradients. A backend that declares further derivatives extends this."""
        call, wanted, cotangents = derivative.call, derivative.wanted, derivative.cotangents
        d_out = cotangents["out"] if "out" in cotangents else _zeros_like_out(call)
        arguments = without_row_max(call, self.forward_of(derivative), d_out, cotangents.get("lse"))
        gradients = _run_backward(self, *arguments, wanted)
        return {name: gradients.named(name) for name in wanted}

    def forward_of(self, derivative: Derivative) -> Forward:
        """The results of this backend's training forward, which runs again unless they were saved."""
        if derivative.saved_by is not self:
            return _run_forward(self, derivative.call, True)
        return Forward(*map(derivative.saved.get, SAVED))  # type: ignore[arg-type]

    def bind(self, call: Call) -> Callable[..., Tensor]:
        """A function from the call's tensors to its output, which a backend may make quicker than `attend`.

        It gets only plain tensors that are aligned, and laid out and tracked like these, in this grad mode
        and under no tracer, transform or dispatch mode. It must not keep the call's own.
        """
        return as_function_of_tensors(self, call)


def as_function_of_tensors(backend: Backend, call: Call) -> Callable[..., Any]:
    """`backend.attend` on other tensors than the call's own. It gives the lse only if the call asks."""
    structure, results = structure_of(call), slice(2) if call.return_lse else 0
    others = structure.others(call)
    return lambda *tensors: backend.attend(structure.join(tensors, others))[results]


def _run_forward(backend: KernelBackend, call: Call, trains: bool) -> Forward:
    """`backend.forward`, reported to any FLOP counter, which cannot see into a kernel."""
    if not private.count_dispatch_modes():
        return backend.forward(call, trains)
    with private.counted_as(torch.ops.attnx.attention, lambda: flops.forward_flops(call)):
        return backend.forward(call, trains)


def _run_backward(backend: KernelBackend, call: Call, *arguments: Any) -> Gradients:
    """`backend.backward`, reported likewise."""
    if not private.count_dispatch_modes():
        return backend.backward(call, *arguments)
    with private.counted_as(torch.ops.attnx.attention_backward, lambda: flops.backward_flops(call)):
        return backend.backward(call, *arguments)


def _zeros_like_out(call: Call) -> Tensor:
    return empty_like_heads(call.query, call.value.shape[3]).zero_()


def without_row_max(
    call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Call, Forward, Tensor, Tensor | None]:
    """A backward's arguments without the rows' largest scores, which have no gradient."""
    if not call.return_max:
        return call, forward, d_out, d_lse
    lse, d_lse = (None if x is None else x[..., 0] for x in (forward.lse, d_lse))
    return call._replace(return_max=False), forward._replace(lse=lse), d_out, d_lse


def find_gradients(
    backend: KernelBackend,
    call: Call,
    forward: Forward,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: frozenset[str],
) -> Gradients:
    """The backend's backward, in a form that can be differentiated or batched if autograd asks for that."""
    d_out, d_lse = in_memory(d_out), None if d_lse is None else in_memory(d_lse)
    if not (needs_transforms(d_out, d_lse) or is_opaque(d_out) or is_opaque(d_lse)):
        return _run_backward(backend, *without_row_max(call, forward, d_out, d_lse), wanted)
    if backend.draws_seeds and forward.extras:
        call = with_seeds(call, cast(Tensor, forward.extras[0]))
    if call.dropout_p and call.dropout_keys is None:
        raise UnsupportedError(
            f"{backend.name} ran this call with its own dropout mask, so its backward can be "
            "neither differentiated nor batched, and takes no tensor subclass. "
            "Pass backend='triton,chunked,math'."
        )
    return tracked_gradients(call, d_out, d_lse, wanted, forward[:3], backend)


_requires_grad = operator.attrgetter("requires_grad")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, Tensor | None]:
        backend, call, structure = work
        result = _run_forward(backend, call, True)
        # Every tensor goes through save_for_backward, so that saved-tensor hooks can free or move it.
        ctx.save_for_backward(
            *tensors, *(result[:3] if backend.reads_results else (None,) * 3), *result.extras
        )
        ctx.rest = backend, structure, structure.others(call)
        ctx.set_materialize_grads(False)
        return result.out, result.lse if call.return_lse else None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        (backend, structure, others), saved = ctx.rest, ctx.saved_tensors
        names = structure.tensor_names
        call, (out, lse, stats, *extras) = structure.join(saved[: len(names)], others), saved[len(names) :]
        wanted = frozenset(itertools.compress(names, ctx.needs_input_grad[1:]))
        if d_out is None:
            d_out = _zeros_like_out(call)
        gradients = find_gradients(
            backend, call, Forward(out, lse, stats, tuple(extras)), d_out, d_lse, wanted
        )
        return None, *[gradients.named(name) if name in wanted else None for name in names]


_plain_apply = private.plain_apply(_Attention)
