"""A call whose sizes, strides and numbers are fixed, tied to autograd with as little Python as will do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.dropout import with_seeds
from attnx._core.structure import picker, structure_of
from attnx._torch import private
from attnx._torch.tensors import layout_test
from attnx.backends.kernel import Forward, KernelBackend, find_gradients, wanted_places
from attnx.backends.triton.host.passes import Passes, needs_widening
from attnx.backends.triton.runtime.launch import launcher_for

_is_grad_enabled = torch.is_grad_enabled


def bind(
    backend: KernelBackend, passes: Passes, call: Call, general: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """`KernelBackend.bind` for a Triton backend. `general` serves the runs that need more care."""
    if needs_widening(call, launcher_for(call.query.device)):
        return general
    tensors = structure_of(call).tensors(call)
    trains = _is_grad_enabled() and any(x.requires_grad for x in tensors)
    run, is_float32 = passes.bind_forward(call, trains), call.query.dtype is torch.float32
    precision, step = private.float32_precision(), _Step(backend, passes, call, run) if trains else None

    def attend(*tensors: Tensor) -> Tensor:
        if is_float32 and private.float32_precision() != precision:
            return general(*tensors)
        if step is None:
            return run(*tensors)[0]
        # A checkpoint's two runs must save the same tensors, and only the second might come here.
        return general(*tensors) if private.has_saved_tensor_hooks() else _apply(step, *tensors)

    return attend


class _Step:
    """The two passes. The backward is bound when it first runs, since the output's gradient is new then."""

    def __init__(
        self, backend: KernelBackend, passes: Passes, call: Call, forward: Callable[..., Any]
    ) -> None:
        self._backend, self._passes, self.forward = backend, passes, forward
        self._structure = structure_of(call)
        self._others = self._structure.others(call)
        needs = tuple(x.requires_grad for x in self._structure.tensors(call))
        self._wanted, places = wanted_places(self._structure.tensor_names, needs)
        # The plan's results in the order of the Function's inputs, with None appended for those without one.
        self.in_order = picker([-1, *(-1 if place is None else place for place in places)])
        # Where the seeds, the output, the lse and the stats lie among the forward's results, if the backward
        # takes them.
        reads = passes.reads_forward
        takes = {3: bool(call.dropout_p), 0: reads, 1: reads and call.sinks is not None, 2: reads}
        self._saved_results = [place for place, is_taken in takes.items() if is_taken]
        self.to_save = picker(self._saved_results)
        self.precision = private.float32_precision() if call.query.dtype is torch.float32 else None
        self.backward: tuple[Callable[..., bool], Callable[..., Any]] | None = None

    def general_backward(self, saved: tuple[Tensor, ...], d_out: Tensor) -> tuple[Tensor | None, ...]:
        count = len(self._structure.tensor_names)
        call = self._structure.join(saved[:count], self._others)
        results: Any = dict(zip(self._saved_results, saved[count:], strict=True))
        out, lse, stats, seeds = map(results.get, range(4))
        call, forward = call if seeds is None else with_seeds(call, seeds), Forward(out, lse, stats)
        gradients = find_gradients(self._backend, call, forward, d_out, None, self._wanted)
        if self.is_ordinary() and (fits := layout_test((*saved, d_out))) is not None:
            self.backward = fits, self._passes.bind_backward(call, forward, d_out, None, self._wanted)[0]
        return gradients

    def is_ordinary(self) -> bool:
        """Whether nothing about the running backward, but for its tensors, calls for the general path."""
        if _is_grad_enabled() or private.may_have_tangents():
            return False
        return self.precision is None or self.precision == private.float32_precision()


class _BoundAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, *tensors: Tensor) -> Tensor:
        results = step.forward(*tensors)
        ctx.save_for_backward(*tensors, *step.to_save(results))
        ctx.step = step
        return results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        step, saved = ctx.step, ctx.saved_tensors
        inputs, known = (*saved, d_out), step.backward
        if known is not None and step.is_ordinary() and known[0](inputs):
            return step.in_order((*known[1](*inputs), None))
        return step.in_order((*step.general_backward(saved, d_out), None))


_apply = private.plain_apply(_BoundAttention)
