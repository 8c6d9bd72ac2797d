"""Repeats a pass without the Python that planned its launches, which costs more than a short call's kernels.

A pass is recorded as a tape of its torch operations and its launches. The tape holds no tensor, and is played
on any arguments with the same shapes, strides, dtypes, alignment and numbers. So a pass may depend on nothing
else: not on a tensor's values or address, and not on a setting that is missing from its arguments.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnx.backends.operands import VECTOR_BYTES
from attnx.backends.triton.launch import Launch, Launcher

MOST_TAPES = 256

Result = TypeVar("Result")
Values = list[Any]  # a pass's arguments, and then the result of each step so far
Filler = Callable[[Values], Any]


class _Tape(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.steps: list[tuple[Callable[..., Any], Filler, dict[str, Any]]] = []
        self.is_whole = True
        self._values: Values = []  # kept alive while recording, so that no id is used twice
        self._places: dict[int, int] = {}
        for argument in arguments:
            self._keep(argument)

    def _keep(self, value: Any) -> None:
        self._places[id(value)] = len(self._values)
        self._values.append(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) or func.__name__ == "__setitem__":
            self.add(func, args, kwargs or {}, result)
        return result

    def add(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any], result: Any) -> None:
        self.is_whole &= self.filler(tuple(options.values())) is None
        self.steps.append((function, self.filler(arguments) or (lambda _: arguments), options))
        self._keep(result)

    def filler(self, x: Any) -> Filler | None:
        """What rebuilds `x` around the tensors of another run, or None if it holds no tensor."""
        if isinstance(x, Tensor):
            self.is_whole &= id(x) in self._places
            return operator.itemgetter(self._places.get(id(x), 0))
        if isinstance(x, tuple | list):
            holes = [(i, filler) for i, filler in enumerate(map(self.filler, x)) if filler is not None]
            return _sequence_filler(x, holes) if holes else None
        base = self.filler(x.base) if hasattr(x, "base") else None
        return None if base is None else _descriptor_filler(x, base)


def _sequence_filler(sequence: Sequence[Any], holes: list[tuple[int, Filler]]) -> Filler:
    kind, blank = type(sequence), list(sequence)
    for i, _ in holes:
        blank[i] = None

    def fill(values: Values) -> Any:
        items = blank.copy()
        for i, filler in holes:
            items[i] = filler(values)
        return items if kind is list else tuple.__new__(kind, items)  # type: ignore[type-var]

    return fill


def _descriptor_filler(descriptor: Any, base: Filler) -> Filler:
    """Skips the slow checks of Triton's constructor, which the recorded descriptor has passed."""
    kind, blank = type(descriptor), vars(descriptor) | {"base": None}

    def fill(values: Values) -> Any:
        copy = object.__new__(kind)
        copy.__dict__ = blank | {"base": base(values)}
        return copy

    return fill


class _TapingLauncher(Launcher):
    def __init__(self, launcher: Launcher, tape: _Tape) -> None:
        super().__init__(launcher.device, launcher.index)
        self._launcher, self._tape = launcher, tape

    def prepare(self, *launch: Any) -> Launch:  # type: ignore[override]
        run = self._launcher.prepare(*launch)

        def run_and_record(*arguments: Any) -> None:
            with torch._C.DisableTorchFunction():  # the interpreter has torch operations of its own
                run(*arguments)
            self._tape.add(run, arguments, {}, None)

        return run_and_record


class Replayer(Generic[Result]):
    """Runs `function(launcher, *arguments)`, and from the third time on plays its tape instead."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self.tapes: dict[tuple[Any, ...], Callable[[Values], Result] | None] = {}

    def __call__(self, launcher: Launcher, *arguments: Any) -> Result:
        key = (
            launcher,
            *[
                (x.shape, x.stride(), x.dtype, x.data_ptr() % VECTOR_BYTES) if isinstance(x, Tensor) else x
                for x in arguments
            ],
        )
        play = self.tapes.get(key)
        if play is not None:
            return play(list(arguments))
        if key not in self.tapes:  # recording is slow, and wasted on a shape that never returns
            if len(self.tapes) >= MOST_TAPES:
                self.tapes.clear()
            self.tapes[key] = None
            return self._function(launcher, *arguments)
        result, self.tapes[key] = self._record(launcher, arguments)
        return result

    def _record(
        self, launcher: Launcher, arguments: tuple[Any, ...]
    ) -> tuple[Result, Callable[[Values], Result] | None]:
        # Aliases tell apart the places of a tensor that is passed twice, as in self-attention.
        aliases = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        with _Tape(aliases) as tape:
            result = self._function(_TapingLauncher(launcher, tape), *aliases)
        steps, fill_result = tape.steps, tape.filler(result)
        if not tape.is_whole or fill_result is None:  # a caller has switched off torch's function modes
            return result, None

        def play(values: Values) -> Result:
            for function, fill, options in steps:
                values.append(function(*fill(values), **options))
            return fill_result(values)

        return result, play
