"""A launch plan: the buffers, numbers and kernel launches of one pass, with slots for what each run brings.

Whoever writes a plan never sees a tensor or a length, only its slot. A choice that depends on one goes
through `decide`, which becomes a condition of the plan. So a plan is right for every run that meets its
conditions, and it can be written, printed and compiled without a GPU.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from attnx._core.spec import dtype_name
from attnx.backends.operands import VECTOR_BYTES

Outcome = TypeVar("Outcome")


class Slot:
    """The place of a number or a tensor that each run fills in."""

    def __init__(self, name: str, index: int, example: Any = None) -> None:
        self.name, self.index = name, index
        self.example = example  # a number's value in the run that the plan was written for

    def __repr__(self) -> str:
        return self.name

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(f"{self.name} may differ from run to run. Test it with LaunchPlan.decide.")

    __bool__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


Number = Any  # a Slot, or a number that is the same in every run


class Buffer(NamedTuple):
    """A tensor as a plan sees it. A kernel gets its address, as a pointer to `dtype`."""

    tensor: Slot
    dtype: torch.dtype
    shape: tuple[Number, ...]
    strides: tuple[Number, ...] | None = None  # None if it is contiguous
    misalignment: Number = 0  # how many bytes its address lies past a multiple of VECTOR_BYTES

    def __repr__(self) -> str:
        return self.tensor.name


NOWHERE = Slot("nowhere", -1)


def absent(dtype: torch.dtype) -> Buffer:
    """A pointer that a kernel will not follow. Unlike None, it needs no other variant of that kernel."""
    return Buffer(NOWHERE, dtype, ())


class Descriptor(NamedTuple):
    """A tensor as TMA reads and writes it, a block at a time. `buffer` has its strides spelled out."""

    buffer: Buffer
    block: tuple[int, ...]
    swizzle: int  # bytes


class Tiles(NamedTuple):
    """How a kernel is laid over the scores and the chip."""

    queries: int
    keys: int
    warps: int
    stages: int
    registers: int = 0  # a cap for each thread; 0 leaves it to the compiler
    query_major: bool = False  # the kernel over keys works on scores that are not transposed
    # For heads too large for the registers: see kernels/panels.py.
    chunk: int = 0  # columns in each step of a product; 0 holds whole rows
    strips: int = 1  # programs that share a tile's columns; more than one needs a chunk


class Step(NamedTuple):
    """A call of a plain function, on numbers alone or on tensors too."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: Slot | tuple[Slot, ...]
    is_condition: bool = False  # the plan holds only while the result equals its example

    def __str__(self) -> str:
        name = self.function.__name__.lstrip("_")
        call = f"{name}({', '.join(map(repr, self.arguments))})"
        if isinstance(self.results, tuple):
            return f"{', '.join(map(repr, self.results))} = {call}"
        return (
            f"require {call} == {self.results.example!r}" if self.is_condition else f"{self.results} = {call}"
        )


class Allocation(NamedTuple):
    """A new tensor, on the device of the plan's first input."""

    buffer: Buffer
    strides: tuple[Number, ...]

    def __str__(self) -> str:
        x = self.buffer
        return f"{x} = allocate({x.shape}, {self.strides}, {dtype_name(x.dtype)})"


class Launch(NamedTuple):
    """One launch of a kernel, whose parameters are its run-time arguments and then its constants."""

    kernel: Any
    programs: Number
    tiles: Tiles
    arguments: tuple[Any, ...]  # numbers, Buffers, Descriptors, None and named tuples of those
    constants: tuple[Any, ...]

    def __str__(self) -> str:
        lines = [f"launch {self.kernel.__name__} on {self.programs} programs, with {self.tiles}"]
        values = zip(self.kernel.arg_names, (*self.arguments, *self.constants), strict=True)
        return "\n    ".join(lines + [f"{name} = {x!r}" for name, x in values if x is not None])


class Loop(NamedTuple):
    """Launches that run `times` times in turn, at least once."""

    number: Slot  # of the turn, which a launch may take as an argument, but not within a record
    times: Number
    launches: tuple[Launch, ...]

    def __str__(self) -> str:
        body = "\n".join(map(str, self.launches)).replace("\n", "\n    ")
        return f"for {self.number} in range({self.times}):\n    {body}"


def is_record(x: object) -> bool:
    return isinstance(x, tuple) and hasattr(x, "_fields")


def slot_values(tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Any]:
    """The values of the slots after a plan's tensors: its numbers, then each tensor's layout."""
    values = [*numbers]
    for x in tensors:
        values += x.shape
        values += x.stride()
        values.append(x.data_ptr() % VECTOR_BYTES)
    return values


class LaunchPlan:
    """The allocations and kernel launches of one pass, written once and run for many inputs.

    `numbers` are worked out first, from the inputs' sizes. If the conditions hold, `steps` run in turn.
    """

    def __init__(self, names: Sequence[str], tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        """Begin a plan for inputs like these. `names` are those of the tensors, then of the numbers."""
        self.slots: list[Slot] = []
        self.numbers: list[Step] = []
        self.steps: list[Step | Allocation | Launch | Loop] = []
        self.results: tuple[Buffer | None, ...] = ()
        self._known: dict[tuple[Any, ...], Any] = {}

        examples = iter(slot_values(tensors, numbers))
        places = [self._slot(name) for name in names[: len(tensors)]]
        given = [self._slot(name, next(examples)) for name in names[len(tensors) :]]
        self.inputs: list[Any] = []
        for place, x in zip(places, tensors, strict=True):
            shape, strides = (
                tuple(self._slot(f"{place}.{part}[{i}]", next(examples)) for i in range(x.dim()))
                for part in ("shape", "stride")
            )
            misalignment = self._slot(f"{place}.misalignment", next(examples))
            self.inputs.append(Buffer(place, x.dtype, shape, strides, misalignment))
        self.inputs += [None if slot.example is None else slot for slot in given]
        self.input_count = len(self.slots)

    @property
    def launches(self) -> list[Launch]:
        steps = (x for step in self.steps for x in (step.launches if isinstance(step, Loop) else (step,)))
        return [step for step in steps if isinstance(step, Launch)]

    def compute(self, names: str, function: Callable[..., Any], *numbers: Number) -> Any:
        """The slot for a pure function of numbers. Given several names, it is a tuple of as many."""
        return self._add_numbers(names, function, numbers, False)

    def decide(self, function: Callable[..., Outcome], *numbers: Number) -> Outcome:
        """The value of a pure function of numbers, which becomes a condition of the plan."""
        found = self._add_numbers("condition", function, numbers, True)
        return found.example if isinstance(found, Slot) else found

    def fix(self, *numbers: Number) -> tuple[Any, ...]:
        """The numbers' values, which become a condition of the plan."""
        return self.decide(as_tuple, *numbers)

    def strides_of(self, x: Buffer) -> tuple[Number, ...]:
        """The strides of a buffer, spelled out even if it is contiguous."""
        if x.strides is not None:
            return x.strides
        strides: list[Number] = [1] if x.shape else []
        for axis in range(len(x.shape) - 1, 0, -1):
            size, name = x.shape[axis], f"{x}.stride[{axis - 1}]"
            strides.insert(0, self.compute(name, operator.mul, size, strides[0]) if strides[1:] else size)
        return tuple(strides)

    def allocate(
        self,
        name: str,
        shape: Sequence[Number],
        dtype: torch.dtype,
        strides: tuple[Number, ...] | None = None,
        zeroed: bool = False,
    ) -> Buffer:
        """A new tensor on the device of the first input."""
        buffer = Buffer(self._slot(name), dtype, tuple(shape), strides)
        self.steps.append(Allocation(buffer, self.strides_of(buffer)))
        if zeroed:
            self.steps.append(Step(Tensor.zero_, (buffer,), buffer.tensor))
        return buffer

    def apply(
        self, name: str, function: Callable[..., Tensor], *arguments: Any, dtype: torch.dtype, shape: Any = ()
    ) -> Buffer:
        """The result of a torch function. For a kernel to read it, it must be contiguous and of `shape`."""
        slot = self._slot(name)
        self.steps.append(Step(function, arguments, slot))
        return Buffer(slot, dtype, tuple(shape))

    def ask(self, names: str, function: Callable[..., tuple[int, ...]], *arguments: Any) -> tuple[Slot, ...]:
        """The slots for the integers that a function gives anew in each run."""
        slots = tuple(self._slot(name) for name in names.split())
        self.steps.append(Step(function, arguments, slots))
        return slots

    def launch(
        self,
        kernel: Any,
        programs: Number,
        tiles: Tiles,
        arguments: tuple[Any, ...],
        constants: tuple[Any, ...],
    ) -> None:
        self.steps.append(Launch(kernel, programs, tiles, arguments, constants))

    @contextlib.contextmanager
    def repeated(self, name: str, times: Number) -> Iterator[Slot]:
        """A block of launches, and no other steps, that make a Loop. It gives the turn's number."""
        number, start = self._slot(name, 0), len(self.steps)
        yield number
        launches = tuple(step for step in self.steps[start:] if isinstance(step, Launch))
        assert len(launches) == len(self.steps) - start
        self.steps[start:] = [Loop(number, times, launches)]

    def __str__(self) -> str:
        inputs = [f"{x}: {dtype_name(x.dtype)}" if isinstance(x, Buffer) else x for x in self.inputs]
        given = ", ".join(str(x) for x in inputs if x is not None)
        lines = [f"given {given}", *self.numbers, *self.steps, f"return {', '.join(map(repr, self.results))}"]
        return "\n".join(map(str, lines))

    def _slot(self, name: str, example: Any = None) -> Slot:
        self.slots.append(Slot(name, len(self.slots), example))
        return self.slots[-1]

    def _add_numbers(
        self, names: str, function: Callable[..., Any], numbers: tuple[Number, ...], is_condition: bool
    ) -> Any:
        key = function, is_condition, *[x.index if isinstance(x, Slot) else (x,) for x in numbers]
        if key not in self._known:
            found = function(*[x.example if isinstance(x, Slot) else x for x in numbers])
            if any(isinstance(x, Slot) for x in numbers):
                if " " in names:
                    found = tuple(self._slot(*pair) for pair in zip(names.split(), found, strict=True))
                else:
                    found = self._slot(names, found)
                self.numbers.append(Step(function, numbers, found, is_condition))
            self._known[key] = found
        return self._known[key]


def as_tuple(*numbers: Any) -> tuple[Any, ...]:
    return numbers
