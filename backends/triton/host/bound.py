"""A call whose sizes, strides and numbers are fixed, tied to autograd with as little Python as will do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import DIFFERENTIABLE_FIELDS, Call, Gradients
from attnx._core.structure import picker, structure_of
from attnx._torch import private
from attnx._torch.tensors import layout_test
from attnx.backends.kernel import Forward, KernelBackend, find_gradients
from attnx.backends.triton.host.passes import Passes, needs_widening
from attnx.backends.triton.runtime.launch import launcher_for
from attnx.backends.triton.runtime.runner import Run

_RESULTS = ("out", "lse", "stats", "seeds")  # of a forward
_is_grad_enabled = torch.is_grad_enabled


def bind(
    backend: KernelBackend, passes: Passes, call: Call, general: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """`KernelBackend.bind` for a Triton backend. `general` serves the runs that need more care."""
    if needs_widening(call, launcher_for(call.query.device)):
        return general
    tensors = structure_of(call).tensors(call)
    trains = _is_grad_enabled() and any(x.requires_grad for x in tensors)
    run, has_same_precision = passes.bind_forward(call, trains), _precision_test(call)
    step = _Step(backend, passes, call, run) if trains else None

    def attend(*tensors: Tensor) -> Tensor:
        if has_same_precision and not has_same_precision():
            return general(*tensors)
        if step is None:
            return run(*tensors)[0]
        # A checkpoint's two runs must save the same tensors, and only the second might come here.
        return general(*tensors) if private.has_saved_tensor_hooks() else _apply(step, *tensors)

    return attend


def _precision_test(call: Call) -> Callable[[], bool] | None:
    """A test that torch's setting for float32 products is what it is now, if that matters to the call."""
    precision = private.float32_precision()
    return (lambda: private.float32_precision() == precision) if call.query.dtype is torch.float32 else None


class _Step:
    """The two passes. The backward is bound when it first runs, since the output's gradient is new then."""

    def __init__(self, backend: KernelBackend, passes: Passes, call: Call, forward: Run) -> None:
        self._backend, self._passes, self.forward = backend, passes, forward
        self._structure, self._has_same_precision = structure_of(call), _precision_test(call)
        self._others = self._structure.others(call)
        tensors = zip(self._structure.tensor_names, self._structure.tensors(call), strict=True)
        self._wanted = frozenset(name for name, x in tensors if x.requires_grad)
        # Autograd wants a gradient for each input, the step included. The last item on offer is None.
        self._in_order = picker(
            [
                DIFFERENTIABLE_FIELDS.index(name) if name in self._wanted else -1
                for name in ("", *self._structure.tensor_names)
            ]
        )
        reads, has_sinks = backend.reads_results, call.sinks is not None
        is_read = {"seeds": call.dropout_p > 0, "out": reads, "lse": reads and has_sinks, "stats": reads}
        self._saved_names = [name for name in is_read if is_read[name]]
        self.to_save = picker([_RESULTS.index(name) for name in self._saved_names])
        self._bound: tuple[Callable[..., bool], Run] | None = None

    def backward(self, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients for autograd, from the saved tensors and the output's gradient."""
        is_ordinary = not (_is_grad_enabled() or private.may_have_tangents())
        if self._has_same_precision and not self._has_same_precision():
            is_ordinary = False
        if is_ordinary and self._bound is not None:
            fits, run = self._bound
            if fits(inputs):
                return self._in_order((*run(*inputs), None))
        return self._in_order((*self._general_backward(inputs, is_ordinary), None))

    def _general_backward(self, inputs: tuple[Tensor, ...], may_bind: bool) -> Gradients:
        count, d_out = len(self._structure.tensor_names), inputs[-1]
        call = self._structure.join(inputs[:count], self._others)
        saved: Any = dict(zip(self._saved_names, inputs[count:-1], strict=True))
        out, lse, stats, seeds = map(saved.get, _RESULTS)
        arguments = (
            call,
            Forward(out, lse, stats, () if seeds is None else (seeds,)),
            d_out,
            None,
            self._wanted,
        )
        gradients = find_gradients(self._backend, *arguments)
        if may_bind and (fits := layout_test(inputs)) is not None:
            run, taken = self._passes.bind_backward(*arguments)
            if list(map(id, taken)) == list(map(id, inputs)):  # the plan takes them in this order
                self._bound = fits, run
        return gradients


class _BoundAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, *tensors: Tensor) -> Tensor:
        results = step.forward(*tensors)
        ctx.save_for_backward(*tensors, *step.to_save(results))
        ctx.step = step
        return results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.step.backward(*ctx.saved_tensors, d_out)


_apply = private.plain_apply(_BoundAttention)
