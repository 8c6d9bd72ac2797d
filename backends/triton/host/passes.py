"""The forward and the backward of one family of kernels, from a call's tensors to its results."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from attnx._core.call import (
    DIFFERENTIABLE_FIELDS,
    OPERAND_FIELDS,
    Call,
    Gradients,
    differentiable_tensors,
    gradients_from,
)
from attnx._core.device import Device
from attnx._core.dropout import with_seeds
from attnx._core.structure import Structure, structure_of
from attnx._torch.private import float32_precision
from attnx.backends.kernel import Forward
from attnx.backends.operands import resized_copy
from attnx.backends.triton.host.backward import Backward
from attnx.backends.triton.host.forward import Outputs
from attnx.backends.triton.host.planner import Planner
from attnx.backends.triton.host.problem import PlannedCall, as_operand, contiguous, with_values_in_keys
from attnx.backends.triton.runtime.launch import Launcher, launcher_for
from attnx.backends.triton.runtime.plan import Buffer, Launch, LaunchPlan
from attnx.backends.triton.runtime.runner import PlanCache, Run

_SAVED = ("out", "lse", "stats", "d_out", "d_lse")


class Passes:
    """Keeps and runs the plans that two functions write.

    `reads_results` says whether the backward takes the forward's output, lse and stats.
    """

    def __init__(
        self,
        plan_forward: Callable[[Planner, bool], Outputs],
        backward: Callable[[Planner], Backward],
        planner: type[Planner] = Planner,
        reads_results: bool = True,
    ) -> None:
        self._plan_forward, self._backward, self._planner = plan_forward, backward, planner
        self.reads_results = reads_results
        self.forward_plans = PlanCache(self._write_forward)
        self.backward_plans = PlanCache(self._write_backward)

    def forward(self, call: Call, trains: bool, launcher: Launcher | None = None) -> Forward:
        """Run the forward. If it draws dropout's seeds, they are its one extra."""
        if needs_widening(call, launcher := launcher or launcher_for(call.query.device)):
            result = self.forward(Call._make(map(widened, call)), trains, launcher)
            return result._replace(out=result.out.to(call.query.dtype))
        inputs = _forward_inputs(call, trains)
        out, lse, stats, seeds = self._bind_forward(call, trains, launcher, inputs)(*inputs[2])
        return Forward(out, lse, stats, () if seeds is None else (seeds,))

    def bind_forward(self, call: Call, trains: bool) -> Run:
        """The function from the tensors of a call like this one to its output, lse, stats and drawn seeds.

        It leaves out the lse unless the backward will read it.
        """
        inputs = _forward_inputs(call, trains, needs_lse=call.sinks is not None)
        return self._bind_forward(call, trains, launcher_for(call.query.device), inputs)

    def _bind_forward(self, call: Call, trains: bool, launcher: Launcher, inputs: tuple[Any, ...]) -> Run:
        def backward_launches() -> list[Launch]:
            if not trains:
                return []
            # In a compiled graph no tensor shows that it needs a gradient.
            learned = frozenset(name for name, x in differentiable_tensors(call).items() if x.requires_grad)
            later = call._replace(return_max=False)
            return self.backward_plan(later, learned or frozenset(OPERAND_FIELDS), launcher.device).launches

        return self.forward_plans.bind(launcher, *inputs, later_launches=backward_launches)

    def backward(
        self,
        call: Call,
        forward: Forward,
        d_out: Tensor,
        d_lse: Tensor | None,
        wanted: frozenset[str],
        launcher: Launcher | None = None,
    ) -> Gradients:
        if needs_widening(call, launcher := launcher or launcher_for(call.query.device)):
            wide = (
                Call._make(map(widened, call)),
                forward._replace(out=widened(forward.out)),
                widened(d_out),
            )
            found = self.backward(*wide, d_lse, wanted, launcher)
            return gradients_from({name: found.named(name).to(call.named(name).dtype) for name in wanted})
        run, tensors = self.bind_backward(call, forward, d_out, d_lse, wanted, launcher)
        results, fields = run(*tensors), len(DIFFERENTIABLE_FIELDS)
        captures = None if call.mods is None else dict(zip(call.captures, results[fields:], strict=True))
        return Gradients._make((*results[:fields], captures))

    def bind_backward(
        self,
        call: Call,
        forward: Forward,
        d_out: Tensor,
        d_lse: Tensor | None,
        wanted: frozenset[str],
        launcher: Launcher | None = None,
    ) -> tuple[Run, tuple[Tensor, ...]]:
        """The function that gives the gradients in the order of GRADIENT_NAMES, and its arguments."""
        inputs = self._backward_inputs(call, forward, d_out, d_lse, wanted)
        run = self.backward_plans.bind_remembering(launcher or launcher_for(call.query.device), *inputs)
        return run, inputs[2]

    def _backward_inputs(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> tuple[Any, ...]:
        if forward.extras:
            call = with_seeds(call, cast(Tensor, forward.extras[0]))
        if call.dropout_p and call.dropout_keys is None:
            raise AssertionError("a backward with dropout needs the forward's seeds")
        given = (*(forward[:3] if self.reads_results else (None,) * 3), d_out, d_lse)
        saved = {name: x for name, x in zip(_SAVED, given, strict=True) if x is not None}
        return pass_inputs(call, (wanted, *saved), tuple(saved.values()), tuple(saved))

    def forward_plan(self, call: Call, trains: bool, device: Device) -> LaunchPlan:
        """The plan that `forward` would run on a card, which need not be present. Meta tensors will do."""
        return self.forward_plans.plan(device, *_forward_inputs(call, trains))

    def backward_plan(self, call: Call, wanted: frozenset[str], device: Device) -> LaunchPlan:
        """The plan that `backward` would run, given a contiguous d_out and no gradient of the lse."""
        rows = call.query.shape[:3]
        out = torch.empty(*rows, call.value.shape[3], dtype=call.query.dtype, device="meta")
        lse, stats = (
            torch.empty(*planes, *rows, dtype=torch.float32, device="meta") for planes in ((), (2,))
        )
        if call.dropout_p and call.dropout_keys is None:
            call = with_seeds(call, out.new_empty(*rows[:2], rows[2] + call.key.shape[2], dtype=torch.int32))
        return self.backward_plans.plan(
            device, *self._backward_inputs(call, Forward(out, lse, stats), out, None, wanted)
        )

    def _write_forward(
        self,
        plan: LaunchPlan,
        device: Device,
        structure: Structure,
        precision: str,
        trains: bool,
        needs_lse: bool,
        values_in_keys: bool,
    ) -> None:
        planner, _ = self._begin(plan, device, structure, precision)
        planner.needs_lse = needs_lse
        if values_in_keys:
            planner.variant = with_values_in_keys(planner.variant)
        out, lse, stats = self._plan_forward(planner, trains)
        if planner.variant.value_size != planner.value_size:
            out = unpadded(plan, out, planner.value_size)
        plan.results = out, lse, stats, planner.drawn_seeds

    def _write_backward(
        self,
        plan: LaunchPlan,
        device: Device,
        structure: Structure,
        precision: str,
        wanted: frozenset[str],
        *names: str,
    ) -> None:
        planner, others = self._begin(plan, device, structure, precision)
        found = self._backward(planner).gradients(
            *read_saved(planner, dict(zip(names, others, strict=True))), wanted
        )
        found = like_inputs(planner, found, wanted)
        every_name = *DIFFERENTIABLE_FIELDS, *planner.call.captures
        plan.results = tuple(found[name] if name in wanted else None for name in every_name)

    def _begin(
        self, plan: LaunchPlan, device: Device, structure: Structure, precision: str
    ) -> tuple[Planner, list[Any]]:
        call, others = planned_call(plan, structure)
        return self._planner(plan, call, device, precision), others


def _forward_inputs(call: Call, trains: bool, needs_lse: bool = True) -> tuple[Any, ...]:
    return pass_inputs(call, (trains, needs_lse, _has_values_in_keys(call)))


def _has_values_in_keys(call: Call) -> bool:
    """Whether a value cache is a view of the key cache's first columns, as in MLA."""
    key, value = call.key, call.value
    if call.cache_seqlens is None or value.data_ptr() != key.data_ptr():
        return False
    return value.stride() == key.stride() and value.shape[3] <= key.shape[3]


def planned_call(plan: LaunchPlan, structure: Structure) -> tuple[PlannedCall, list[Any]]:
    """The call among a plan's inputs, and the other tensors."""
    buffers, count = [x for x in plan.inputs if isinstance(x, Buffer)], len(structure.tensor_names)
    return structure.join(buffers[:count], plan.inputs[len(buffers) :]), buffers[count:]


def read_saved(planner: Planner, saved: dict[str, Any]) -> tuple[Outputs | None, Any, Buffer | None]:
    """The forward's results, d_out and d_lse as the kernels can read them, or None for what is not given."""
    plan, (out, lse, stats, d_out, d_lse) = planner.plan, map(saved.get, _SAVED)
    lse, stats = contiguous(plan, lse), contiguous(plan, stats)  # a saved-tensor hook may change strides
    out, d_out = (None if x is None else as_operand(plan, x, planner.value_size) for x in (out, d_out))
    return None if out is None else Outputs(out, lse, stats), d_out, contiguous(plan, d_lse)


def like_inputs(planner: Planner, gradients: dict[str, Buffer], wanted: frozenset[str]) -> dict[str, Buffer]:
    """The wanted gradients, in the shapes and dtypes of the tensors that the caller gave."""
    plan, found = planner.plan, {name: gradients[name] for name in wanted}
    sizes = dict(zip(OPERAND_FIELDS, planner.operand_sizes, strict=True))
    for name in sorted(wanted):
        given, read = planner.given.named(name), planner.call.named(name)
        if name in sizes:
            found[name] = unpadded(plan, found[name], sizes[name])
        elif read is not given:  # a term's rows were filled up to whole vectors
            narrowing = found[name], 3, 0, given.shape[3]
            found[name] = plan.apply(f"d_{name}", Tensor.narrow, *narrowing, dtype=given.dtype)
        elif found[name].dtype != given.dtype:
            found[name] = plan.apply(f"d_{name}", Tensor.to, found[name], given.dtype, dtype=given.dtype)
    return found


def pass_inputs(
    call: Call, settings: tuple[Any, ...], saved: tuple[Any, ...] = (), saved_names: tuple[str, ...] = ()
) -> tuple[Any, ...]:
    """The names, settings, tensors and numbers of a pass, as a PlanCache takes them."""
    structure = structure_of(call)
    precision = float32_precision() if call.query.dtype is torch.float32 else ""
    names = _names(structure, saved_names)
    return names, (structure, precision, *settings), structure.tensors(call) + saved, structure.others(call)


@functools.lru_cache(1024)
def _names(structure: Structure, saved: tuple[str, ...]) -> tuple[str, ...]:
    return *structure.tensor_names, *saved, *structure.other_names


def unpadded(plan: LaunchPlan, x: Buffer, size: int) -> Buffer:
    return x if x.shape[3] == size else plan.apply(f"unpadded_{x}", resized_copy, x, size, dtype=x.dtype)


def needs_widening(call: Call, launcher: Launcher) -> bool:
    """Whether the call has bfloat16 and runs in Triton's interpreter, where that dtype is silently wrong."""
    return launcher.device.kind == "cpu" and any(getattr(x, "dtype", None) is torch.bfloat16 for x in call)


def widened(x: Any) -> Any:
    return x.float() if getattr(x, "dtype", None) is torch.bfloat16 else x
