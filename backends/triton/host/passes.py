"""The forward and the backward of one family of kernels, from a call's tensors to its results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import DIFFERENTIABLE_FIELDS, OPERAND_FIELDS, Call, Gradients
from attnx._core.device import Device
from attnx._core.structure import Structure, structure_of
from attnx.backends.kernel import Forward
from attnx.backends.operands import resized_copy
from attnx.backends.triton.host.backward import Backward
from attnx.backends.triton.host.forward import Outputs
from attnx.backends.triton.host.planner import Planner
from attnx.backends.triton.host.problem import as_operand, contiguous
from attnx.backends.triton.runtime.launch import Launcher, launcher_for
from attnx.backends.triton.runtime.plan import Buffer, LaunchPlan
from attnx.backends.triton.runtime.runner import PlanCache

_SAVED = ("out", "lse", "stats", "d_out", "d_lse")


class Passes:
    """Keeps and runs the plans that two functions write."""

    def __init__(
        self, plan_forward: Callable[[Planner, bool], Outputs], backward: Callable[[Planner], Backward]
    ) -> None:
        self._plan_forward, self._backward = plan_forward, backward
        self.forward_plans, self.backward_plans = (
            PlanCache(self._write_forward),
            PlanCache(self._write_backward),
        )

    def forward(self, call: Call, trains: bool, launcher: Launcher | None = None) -> Forward:
        launcher = launcher or launcher_for(call.query.device)
        if launcher.device.kind == "cpu" and _has_bfloat16(call):
            result = self.forward(Call._make(map(_widened, call)), trains, launcher)
            return result._replace(out=result.out.to(call.query.dtype))
        return Forward(*self.forward_plans.run(launcher, *_inputs(call, trains)))

    def backward(
        self,
        call: Call,
        forward: Forward,
        d_out: Tensor,
        d_lse: Tensor | None,
        wanted: frozenset[str],
        launcher: Launcher | None = None,
    ) -> Gradients:
        launcher = launcher or launcher_for(call.query.device)
        if launcher.device.kind == "cpu" and _has_bfloat16(call):
            wide = (
                Call._make(map(_widened, call)),
                forward._replace(out=_widened(forward.out)),
                _widened(d_out),
            )
            found = self.backward(*wide, d_lse, wanted, launcher)
            return Gradients(**{name: getattr(found, name).to(getattr(call, name).dtype) for name in wanted})
        saved = (*forward[:3], d_out) if d_lse is None else (*forward[:3], d_out, d_lse)
        return Gradients(*self.backward_plans.run_remembering(launcher, *_inputs(call, wanted, saved)))

    def forward_plan(self, call: Call, trains: bool, device: Device) -> LaunchPlan:
        """The plan that `forward` would run on a card, which need not be present. Meta tensors will do."""
        return self.forward_plans.plan(device, *_inputs(call, trains))

    def backward_plan(self, call: Call, wanted: frozenset[str], device: Device) -> LaunchPlan:
        """The plan that `backward` would run, given a contiguous d_out and no gradient of the lse."""
        rows = call.query.shape[:3]
        out = torch.empty(*rows, call.value.shape[3], dtype=call.query.dtype, device="meta")
        stats = torch.empty(2, *rows, device="meta")
        return self.backward_plans.plan(device, *_inputs(call, wanted, (out, stats[0], stats, out)))

    def _write_forward(
        self, plan: LaunchPlan, device: Device, structure: Structure, precision: str, trains: bool
    ) -> None:
        planner, _ = _begin(plan, device, structure, precision)
        out, lse, stats = self._plan_forward(planner, trains)
        plan.results = (_unpadded(plan, out, planner.value_size), lse, stats)

    def _write_backward(
        self, plan: LaunchPlan, device: Device, structure: Structure, precision: str, wanted: frozenset[str]
    ) -> None:
        planner, (out, lse, stats, d_out, *others) = _begin(plan, device, structure, precision)
        out, d_out = (as_operand(plan, x, planner.value_size) for x in (out, d_out))
        d_lse = contiguous(plan, others[0]) if others else None
        found = self._backward(planner).gradients(Outputs(out, lse, stats), d_out, d_lse, wanted)
        sizes = dict(
            zip(OPERAND_FIELDS, (planner.head_size, planner.head_size, planner.value_size), strict=True)
        )
        for name in sorted(wanted):
            dtype = getattr(planner.call, name).dtype
            if name in sizes:
                found[name] = _unpadded(plan, found[name], sizes[name])
            elif found[name].dtype != dtype:
                found[name] = plan.apply(f"d_{name}", Tensor.to, found[name], dtype, dtype=dtype)
        plan.results = tuple(found[name] if name in wanted else None for name in DIFFERENTIABLE_FIELDS)


def _inputs(call: Call, setting: Any, saved: tuple[Any, ...] = ()) -> tuple[Any, ...]:
    """The names, settings, tensors and numbers of a pass, as a PlanCache takes them."""
    structure = structure_of(call)
    precision = torch.backends.cuda.matmul.fp32_precision if call.query.dtype is torch.float32 else ""
    tensors = structure.tensors(call) + saved
    return _names(structure, len(saved)), (structure, precision, setting), tensors, structure.others(call)


@functools.cache
def _names(structure: Structure, saved: int) -> tuple[str, ...]:
    return *structure.tensor_names, *_SAVED[:saved], *structure.others(Call._fields)


def _begin(
    plan: LaunchPlan, device: Device, structure: Structure, precision: str
) -> tuple[Planner, list[Any]]:
    """The planner for the call among the plan's inputs, and the other tensors."""
    buffers, count = [x for x in plan.inputs if isinstance(x, Buffer)], len(structure.tensor_names)
    call = structure.join(buffers[:count], plan.inputs[len(buffers) :])
    return Planner(plan, call, device, precision), buffers[count:]


def _unpadded(plan: LaunchPlan, x: Buffer, size: int) -> Buffer:
    return x if x.shape[3] == size else plan.apply(f"unpadded_{x}", resized_copy, x, size, dtype=x.dtype)


def _has_bfloat16(call: Call) -> bool:
    """Whether the call must be widened for Triton's interpreter, whose bfloat16 is silently wrong."""
    return any(getattr(x, "dtype", None) is torch.bfloat16 for x in call)


def _widened(x: Any) -> Any:
    return x.float() if getattr(x, "dtype", None) is torch.bfloat16 else x
