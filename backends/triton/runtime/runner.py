"""Runs launch plans, and keeps the plans of a pass so that each is written once."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from attnx._core.cache import BoundedCache
from attnx._core.structure import Picker, picker
from attnx.backends.operands import VECTOR_BYTES
from attnx.backends.triton.runtime import private
from attnx.backends.triton.runtime.launch import Launcher, is_record
from attnx.backends.triton.runtime.plan import (
    Allocation,
    Buffer,
    Descriptor,
    Launch,
    LaunchPlan,
    Slot,
    as_tuple,
    slot_values,
)

# `values[target] = function(*pick(values))`. Without a function, the picked tuple itself is the value.
_Instruction = tuple[Callable[..., Any] | None, Picker, int | slice]
_ANY = object()
_dtype_and_rank = operator.attrgetter("dtype", "ndim")


class Runner:
    """A plan with its kernels loaded. A run works on one list of values, in which each slot has a place."""

    def __init__(self, plan: LaunchPlan, launcher: Launcher) -> None:
        self._launcher = launcher
        self._blank: list[Any] = [None] * len(plan.slots)
        self._steps: list[_Instruction] = []
        self._places: dict[Hashable, int] = {}
        self._numbers: list[tuple[Callable[..., Any] | None, Picker, int | slice, object]] = []
        for x in plan.numbers:
            expected = _expected(x.results, x.is_condition)
            self._numbers.append((x.function, self._picker(x.arguments), _target(x.results), expected))
        direct_allocations: dict[int, _Instruction] = {}
        for step in plan.steps:
            if isinstance(step, Launch):
                pick = self._picker((step.programs, *step.arguments), for_kernel=True)
                self._steps.append((launcher.load(step), pick, self._new_place()))
            elif isinstance(step, Allocation):
                (slot, dtype, shape, *_), strides = step.buffer, step.strides
                pick = self._picker((shape, strides, dtype))
                direct_allocations[len(self._steps)] = launcher.allocate_directly, pick, slot.index
                allocate = functools.partial(Tensor.new_empty_strided, dtype=dtype)
                self._steps.append((allocate, self._picker((plan.inputs[0], shape, strides)), slot.index))
            else:
                self._steps.append((step.function, self._picker(step.arguments), _target(step.results)))
        self._results = self._picker(plan.results)
        self._direct_steps = [direct_allocations.get(i, step) for i, step in enumerate(self._steps)]
        del self._blank[: plan.input_count], self._places

    def work_out(self, inputs: list[Any]) -> list[Any] | None:
        """The values of a run, with all that follows from `slot_values`. None if a condition fails."""
        values = inputs + self._blank
        for compute, pick, target, expected in self._numbers:
            if compute is None:
                values[target] = pick(values)
            elif expected is _ANY:
                values[target] = compute(*pick(values))
            elif compute(*pick(values)) != expected:
                return None
        return values

    def run(self, values: list[Any]) -> tuple[Any, ...]:
        """Allocate and launch, and give the plan's results."""
        is_direct = self._launcher.may_allocate_directly(values[0])
        for function, pick, target in self._direct_steps if is_direct else self._steps:
            values[target] = pick(values) if function is None else function(*pick(values))
        return self._results(values)

    def _new_place(self, constant: Any = None) -> int:
        self._blank.append(constant)
        return len(self._blank) - 1

    def _picker(self, items: Sequence[Any], for_kernel: bool = False) -> Picker:
        return picker([self._place(x, for_kernel) for x in items])

    def _place(self, x: Any, for_kernel: bool) -> int:
        """Where the value of `x` will lie, after any instructions that this adds to make it."""
        if isinstance(x, Slot):
            return x.index
        if isinstance(x, Buffer):
            return self._pointer(x) if for_kernel else x.tensor.index
        if isinstance(x, Descriptor):
            maker = private.descriptor_maker(x.block, x.swizzle, x.buffer.dtype)
            return self._made(maker, (x.buffer, x.buffer.shape, x.buffer.strides))
        if not isinstance(x, tuple) or not any(isinstance(item, Slot | tuple) for item in x):
            return self._new_place(x)
        if is_record(x) and not self._launcher.takes_addresses:
            return self._made(type(x), x, for_kernel)
        return self._made(None if len(x) > 1 else as_tuple, x, for_kernel)  # one item is picked as a list

    def _pointer(self, x: Buffer) -> int:
        key = x.tensor.index, x.dtype
        if key not in self._places:
            self._places[key] = self._new_place()
            self._steps.append((self._launcher.pointer_to(x.dtype), picker(key[:1]), self._places[key]))
        return self._places[key]

    def _made(
        self, function: Callable[..., Any] | None, items: Sequence[Any], for_kernel: bool = False
    ) -> int:
        """The place of `function(*items)`, which is computed once however many launches take it."""
        key = function, for_kernel, *map(id, items)
        if key not in self._places:
            pick = self._picker(items, for_kernel)
            self._places[key] = self._new_place()
            if _are_numbers(items):
                self._numbers.append((function, pick, self._places[key], _ANY))
            else:
                self._steps.append((function, pick, self._places[key]))
        return self._places[key]


def _are_numbers(items: Sequence[Any]) -> bool:
    return not any(isinstance(x, Buffer) or (isinstance(x, tuple) and not _are_numbers(x)) for x in items)


def _target(results: Slot | tuple[Slot, ...]) -> int | slice:
    return results.index if isinstance(results, Slot) else slice(results[0].index, results[-1].index + 1)


def _expected(results: Any, is_condition: bool) -> object:
    return results.example if is_condition else _ANY


class PlanCache:
    """The plans that `write(plan, device, *settings)` has written for one pass."""

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        # A key has a plan for each outcome of its conditions, and no condition is on an exact length.
        self.runners: BoundedCache[Hashable, list[Runner]] = BoundedCache(1024)
        self.by_sizes: BoundedCache[Hashable, tuple[Runner, list[Any]]] = BoundedCache(256)

    def plan(
        self,
        device: Any,
        names: Sequence[str],
        settings: tuple[Hashable, ...],
        tensors: Sequence[Tensor],
        numbers: Sequence[Any] = (),
    ) -> LaunchPlan:
        """Write the plan for these inputs, which may be meta tensors."""
        plan = LaunchPlan(names, tensors, numbers)
        self._write(plan, device, *settings)
        return plan

    def run(
        self,
        launcher: Launcher,
        names: Sequence[str],
        settings: tuple[Hashable, ...],
        tensors: Sequence[Tensor],
        numbers: Sequence[Any] = (),
    ) -> tuple[Any, ...]:
        """Run the pass. The `settings` must tell apart inputs whose `numbers` differ in type."""
        runner, values = self._find(launcher, names, settings, tensors, numbers)
        return runner.run(values)

    def run_remembering(
        self,
        launcher: Launcher,
        names: Sequence[str],
        settings: tuple[Hashable, ...],
        tensors: Sequence[Tensor],
        numbers: tuple[Hashable, ...] = (),
    ) -> tuple[Any, ...]:
        """Like `run`, but keep the numbers for later inputs of the same sizes, which pays in a long plan."""
        layouts = [(x.dtype, x.shape, x.stride(), x.data_ptr() % VECTOR_BYTES) for x in tensors]
        key = launcher, settings, numbers, *layouts
        if (known := self.by_sizes.get(key)) is None:
            runner, values = self._find(launcher, names, settings, tensors, numbers)
            known = self.by_sizes.keep(key, (runner, values[len(tensors) :]))
        return known[0].run([*tensors, *known[1]])

    def _find(
        self,
        launcher: Launcher,
        names: Sequence[str],
        settings: tuple[Hashable, ...],
        tensors: Sequence[Tensor],
        numbers: Sequence[Any],
    ) -> tuple[Runner, list[Any]]:
        """A runner whose conditions these inputs meet, and the values of its run."""
        key, inputs = (launcher, settings, *map(_dtype_and_rank, tensors)), slot_values(tensors, numbers)
        runners = self.runners.get(key) or self.runners.keep(key, [])
        for runner in runners:
            if (values := runner.work_out(inputs)) is not None:
                return runner, values
        runner = Runner(self.plan(launcher.device, names, settings, tensors, numbers), launcher)
        runners.insert(0, runner)
        return runner, runner.work_out(inputs)  # type: ignore[return-value]
