"""Repeats a pass without the Python that planned its launches, which costs more than a short call's kernels.

A pass is recorded as a tape: one straight function of its torch operations and its launches. It holds no
tensor, and is played on any arguments with the same shapes, strides, dtypes, alignment and numbers. So a pass
may depend on nothing else: not on a tensor's values or address, and not on a setting that is missing from its
arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnx.backends.operands import VECTOR_BYTES
from attnx.backends.triton.launch import Launch, Launcher

MOST_TAPES = 256

Result = TypeVar("Result")


class _Tape(TorchFunctionMode):
    """Writes the function's source. That holds only names and offsets: every other object is a global."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self._is_whole = True
        self._values: list[Any] = []  # kept alive while recording, so that no id is used twice
        self._names: dict[int, str] = {}
        self._globals: dict[str, Any] = {"new_tuple": tuple.__new__, "with_base": _with_base}
        # Each view's base, and its source in case the view itself is needed.
        self._views: dict[int, tuple[Tensor, Callable[[], str]]] = {}
        self._addressed: set[str] = set()
        self._lines = [f"def play({', '.join(map(self._new_name, arguments))}):"]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))

        def source() -> str:
            options = [f"{name}={self._source(x)}" for name, x in (kwargs or {}).items()]
            return f"{self._global(func)}({', '.join([*map(self._source, args), *options])})"

        if _is_view(result, args) and not _writes(func, kwargs or {}):
            self._values.append(result)
            self._views[id(result)] = args[0], source
        elif isinstance(result, Tensor) or func.__name__ == "__setitem__":
            self._assign(result, source())
        return result

    def add_launch(self, launch: Launch, arguments: tuple[Any, ...], by_address: bool) -> None:
        sources = [self._source(x, by_address) for x in arguments]
        self._lines.append(f"{self._global(launch)}({', '.join(sources)})")

    def finish(self, result: Any) -> Callable[..., Any] | None:
        """None if a tensor came from nowhere, as when a caller has switched off torch's function modes."""
        ending = f"return {self._source(result)}"
        exec("\n    ".join([*self._lines, ending]), self._globals)
        return self._globals["play"] if self._is_whole else None

    def drop_views(self) -> None:
        """Their closures make a cycle, which would hold the pass's tensors until the collector runs."""
        self._views.clear()

    def _new_name(self, value: Any) -> str:
        self._names[id(value)] = name = f"value_{len(self._values)}"
        self._values.append(value)
        return name

    def _assign(self, value: Any, source: str) -> None:
        self._lines.append(f"{self._new_name(value)} = {source}")

    def _global(self, value: Any) -> str:
        name = f"global_{len(self._globals)}"
        self._globals[name] = value
        return name

    def _source(self, x: Any, by_address: bool = False) -> str:
        """What rebuilds `x` around the tensors of another run."""
        if not _holds_tensor(x):
            return self._global(x)
        if isinstance(x, Tensor):
            return self._address(x) if by_address else self._name(x)
        if not isinstance(x, tuple | list):
            blank = self._global(vars(x) | {"base": None})
            return f"with_base({self._global(type(x))}, {blank}, {self._name(x.base)})"
        items = "".join([f"{self._source(item, by_address)}, " for item in x])
        if isinstance(x, list):
            return f"[{items}]"
        return f"({items})" if by_address else f"new_tuple({self._global(type(x))}, ({items}))"

    def _name(self, x: Tensor) -> str:
        if id(x) in self._views and id(x) not in self._names:
            self._assign(x, self._views[id(x)][1]())
        self._is_whole &= id(x) in self._names
        return self._names.get(id(x), "None")

    def _address(self, x: Tensor) -> str:
        """A view that only kernels read is never made."""
        owner = x
        while id(owner) in self._views:
            owner = self._views[id(owner)][0]
        name = self._name(owner)
        if name not in self._addressed:
            self._addressed.add(name)
            self._lines.append(f"address_{name} = {name}.data_ptr()")
        offset = x.data_ptr() - owner.data_ptr()
        return f"address_{name} + {offset}" if offset else f"address_{name}"


def _is_view(result: Any, arguments: Sequence[Any]) -> bool:
    """An empty view has no address, so it does not count."""
    if not (isinstance(result, Tensor) and arguments and isinstance(arguments[0], Tensor)):
        return False
    shares_memory = result.untyped_storage().data_ptr() == arguments[0].untyped_storage().data_ptr()
    return shares_memory and result is not arguments[0] and result.numel() > 0


def _writes(function: Any, options: dict[str, Any]) -> bool:
    """The result cannot tell: a subclass of Tensor may return a new alias from an operation in place."""
    name = function.__name__
    return "out" in options or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _holds_tensor(x: Any) -> bool:
    if isinstance(x, tuple | list):
        return any(map(_holds_tensor, x))
    return isinstance(x, Tensor) or isinstance(getattr(x, "base", None), Tensor)


def _with_base(kind: type[Any], blank: dict[str, Any], base: Tensor) -> Any:
    """A tensor descriptor, without the slow checks of its constructor, which the recorded one has passed."""
    descriptor = object.__new__(kind)
    descriptor.__dict__ = blank | {"base": base}
    return descriptor


class _TapingLauncher(Launcher):
    def __init__(self, launcher: Launcher, tape: _Tape) -> None:
        super().__init__(launcher.device, launcher.index)
        self._launcher, self._tape = launcher, tape

    def prepare(self, *launch: Any) -> Launch:  # type: ignore[override]
        run = self._launcher.prepare(*launch)

        def run_and_record(*arguments: Any) -> None:
            with torch._C.DisableTorchFunction():  # the interpreter has torch operations of its own
                run(*arguments)
                self._tape.add_launch(run, arguments, self._launcher.takes_addresses)

        return run_and_record


class Replayer(Generic[Result]):
    """Runs `function(launcher, *arguments)`, and from the third time on plays its tape instead."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self.tapes: dict[tuple[Any, ...], Callable[..., Result] | None] = {}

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
            return play(*arguments)
        if key not in self.tapes:  # recording is slow, and wasted on a shape that never returns
            if len(self.tapes) >= MOST_TAPES:
                self.tapes.clear()
            self.tapes[key] = None
            return self._function(launcher, *arguments)
        result, self.tapes[key] = self._record(launcher, arguments)
        return result

    def _record(
        self, launcher: Launcher, arguments: tuple[Any, ...]
    ) -> tuple[Result, Callable[..., Result] | None]:
        # Aliases tell apart the places of a tensor that is passed twice, as in self-attention.
        aliases = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        tape = _Tape(aliases)
        try:
            with tape:
                result = self._function(_TapingLauncher(launcher, tape), *aliases)
            return result, tape.finish(result)
        finally:
            tape.drop_views()
