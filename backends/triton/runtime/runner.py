"""Turns launch plans into Python functions, and keeps those of a pass so that each is written once."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from attnx._core.cache import BoundedCache
from attnx.backends.operands import VECTOR_BYTES
from attnx.backends.triton.runtime import private
from attnx.backends.triton.runtime.launch import Launcher
from attnx.backends.triton.runtime.plan import (
    NOWHERE,
    Allocation,
    Buffer,
    Descriptor,
    Launch,
    LaunchPlan,
    Loop,
    Slot,
    Step,
    is_record,
    slot_values,
)

# Takes a plan's input tensors, and gives its results.
Run = Callable[..., tuple[Any, ...]]
# Takes their `slot_values`, and gives the Run for tensors like them, or None if a condition fails.
Binder = Callable[..., Run | None]

_dtype_and_rank = operator.attrgetter("dtype", "ndim")


class _Writer:
    """Writes a plan as straight-line Python, which takes a third of the time of a loop over its steps.

    The text holds only numbered names and integers. Everything else is a global of the function.
    """

    def __init__(self, plan: LaunchPlan, launcher: Launcher) -> None:
        self._plan, self._launcher = plan, launcher
        self._globals: dict[str, Any] = {"allocator": launcher.allocator}
        self._steps = ["allocate = allocator(slot0)"]
        self._made: dict[Hashable, str] = {}

    def binder(self) -> Binder:
        plan = self._plan
        numbers = [self._call(step) for step in plan.numbers]
        for step in plan.steps:
            self._steps.append(self._step(step))
        self._steps.append(f"return {self._value(plan.results)}")
        tensors = sum(isinstance(x, Buffer) for x in plan.inputs)
        lines = [
            f"def bind({self._list(plan.slots[tensors : plan.input_count])}):",
            *(f"    {line}" for line in numbers),
            f"    def run({self._list(plan.slots[:tensors])}):",
            *(f"        {line}" for line in self._steps),
            "    return run",
        ]
        exec(compile("\n".join(lines), "<attnx launch plan>", "exec"), self._globals)
        return self._globals["bind"]

    def _step(self, step: Step | Allocation | Launch | Loop) -> str:
        if isinstance(step, Loop):
            body = "; ".join(map(self._step, step.launches))
            return f"for {self._value(step.number)} in range({self._value(step.times)}): {body}"
        if isinstance(step, Launch):
            arguments = self._list((step.programs, *step.arguments), for_kernel=True)
            return f"{self._global(self._launcher.load(step))}({arguments})"
        if isinstance(step, Allocation):
            x = step.buffer
            return f"{self._value(x)} = allocate({self._list((x.shape, step.strides, x.dtype))})"
        return self._call(step)

    def _call(self, step: Step) -> str:
        call = f"{self._global(step.function)}({self._list(step.arguments)})"
        if step.is_condition and isinstance(step.results, Slot):
            return f"if {call} != {self._global(step.results.example)}: return None"
        return f"{self._value(step.results)} = {call}"

    def _global(self, x: Any) -> str:
        self._globals[name := f"constant{len(self._globals)}"] = x
        return name

    def _list(self, items: Sequence[Any], for_kernel: bool = False) -> str:
        return "".join(f"{self._value(x, for_kernel)}, " for x in items)

    def _value(self, x: Any, for_kernel: bool = False) -> str:
        """The expression for `x`, after any lines that this adds to make it."""
        if isinstance(x, Slot):
            return f"slot{x.index}"
        if isinstance(x, Buffer):
            return self._pointer(x) if for_kernel else self._value(x.tensor)
        if isinstance(x, Descriptor):
            maker = self._global(private.descriptor_maker(x.block, x.swizzle, x.buffer.dtype))
            return f"{maker}({self._list((x.buffer, x.buffer.shape, x.buffer.strides))})"
        if x is None or type(x) is int:
            return str(x)
        if not isinstance(x, tuple) or not _has_slots(x):
            return self._global(x)
        # A GPU's launcher takes a record as a plain tuple.
        is_plain = not is_record(x) or (for_kernel and self._launcher.takes_addresses)
        record = "" if is_plain else self._global(type(x))
        items = f"({self._list(x, for_kernel)})"
        return self._once(items, record + items) if for_kernel else record + items

    def _pointer(self, x: Buffer) -> str:
        if x.tensor is NOWHERE:
            return self._global(self._launcher.null_pointer(x.dtype))
        pointer_to = self._global(self._launcher.pointer_to(x.dtype))
        return self._once((x.tensor.index, x.dtype), f"{pointer_to}({self._value(x)})")

    def _once(self, key: Hashable, expression: str) -> str:
        """A name for the expression's value, which is computed once however many launches take it."""
        if key not in self._made:
            self._made[key] = f"made{len(self._made)}"
            self._steps.append(f"{self._made[key]} = {expression}")
        return self._made[key]


def _has_slots(x: Any) -> bool:
    return isinstance(x, Slot) or (isinstance(x, tuple) and any(map(_has_slots, x)))


class PlanCache:
    """The plans that `write(plan, device, *settings)` has written for one pass."""

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        # A key has a plan for each outcome of its conditions, and no condition is on an exact length.
        self.binders: BoundedCache[Hashable, list[Binder]] = BoundedCache(1024)
        self.by_sizes: BoundedCache[Hashable, Run] = BoundedCache(256)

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

    def bind(
        self,
        launcher: Launcher,
        names: Sequence[str],
        settings: tuple[Hashable, ...],
        tensors: Sequence[Tensor],
        numbers: Sequence[Any] = (),
        *,
        later_launches: Callable[[], list[Launch]] = list,
    ) -> Run:
        """The pass for tensors with the dtypes, sizes, strides and alignment of these.

        The `settings` must tell apart inputs whose `numbers` differ in type. If kernels have to be compiled,
        those of the `later_launches` are compiled beside them.
        """
        key, values = (launcher, settings, *map(_dtype_and_rank, tensors)), slot_values(tensors, numbers)
        binders = self.binders.get(key) or self.binders.keep(key, [])
        for binder in binders:
            if (run := binder(*values)) is not None:
                return run
        plan = self.plan(launcher.device, names, settings, tensors, numbers)
        if launcher.start_compiling(plan.launches):
            launcher.start_compiling(later_launches())
        binders.insert(0, binder := _Writer(plan, launcher).binder())
        return binder(*values)  # type: ignore[return-value]

    def bind_remembering(
        self,
        launcher: Launcher,
        names: Sequence[str],
        settings: tuple[Hashable, ...],
        tensors: Sequence[Tensor],
        numbers: tuple[Hashable, ...] = (),
    ) -> Run:
        """Like `bind`, but keep the result for later inputs of the same sizes, which pays in a long plan."""
        layouts = [(x.dtype, x.shape, x.stride(), x.data_ptr() % VECTOR_BYTES) for x in tensors]
        key = launcher, settings, numbers, *layouts
        return self.by_sizes.get(key) or self.by_sizes.keep(
            key, self.bind(launcher, names, settings, tensors, numbers)
        )
