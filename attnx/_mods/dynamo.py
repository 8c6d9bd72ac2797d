"""Runs a function under torch.compile, whose tracer Dynamo must be shown tensors.

Dynamo takes any other object for unequal to a symbolic number without asking it, so `kv_idx == length` would
be a constant False. Here each stand-in therefore goes by a tensor. These are on the meta device, so whatever
Dynamo computes from one behind our back has no value that could be mistaken for a result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnx._mods.recorder import Recorder, Traced, recorder_among


class TensorStandIns(TorchFunctionMode):
    """Swaps stand-ins for tensors on their way to a function, and back on their way to torch."""

    def __init__(self, recorder: Recorder, operands: Sequence[Any]) -> None:
        super().__init__()
        self._recorder, self._operands = recorder, operands
        self._stand_ins: dict[Tensor, Any] = {}
        self._root: Tensor | None = None

    def run(self, function: Callable[..., Any], arguments: tuple[Traced, ...]) -> Any:
        tensors = self._to_tensors(arguments)
        with self:
            result = function(*tensors)
        return self._to_stand_ins(result)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        given = self._to_stand_ins(arguments)
        named = {name: self._to_stand_ins(x) for name, x in (options or {}).items()}
        if recorder_among([*given, *named.values()]) is None:
            return function(*given, **named)
        if given and isinstance(given[0], Traced):
            name = f"{function.__name__}"  # which Dynamo would not otherwise take for a string
            if name in ("getitem", "__getitem__"):
                return self._to_tensors(given[0].__getitem__(given[1]))
            if name.endswith("_") and not name.endswith("__"):
                # This is how `x += 1` arrives. Its result takes the name, and nothing may read the old x.
                del self._stand_ins[arguments[0]]
                return self._to_tensors(self._recorder.call(name[:-1], given, named))
        return self._to_tensors(Traced.__torch_function__(function, types, given, named))

    def _to_tensors(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple([self._to_tensors(y) for y in x])
        if not isinstance(x, Traced):
            return x
        tensor = torch.empty(x.shape, dtype=x.dtype, device="meta")
        if x.dtype.is_floating_point and (root := self._learned_root()) is not None:
            tensor = tensor + root
        self._stand_ins[tensor] = x
        return tensor

    def _learned_root(self) -> Tensor | None:
        """A scalar that needs a gradient if the call does, or Dynamo would hide each autograd.Function."""
        if self._root is None and self._recorder.passes_gradients:
            for x in (*self._operands, *self._recorder.tensors):
                if isinstance(x, Tensor) and x.requires_grad and not x.is_nested:
                    self._root = x.to("meta").sum()
                    break
        return self._root

    def _to_stand_ins(self, x: Any) -> Any:
        device = self._recorder.device
        if isinstance(x, Tensor) and x.is_meta:
            if x in self._stand_ins:
                return self._stand_ins[x]
            if device.type != "meta":
                self._recorder.refuse(
                    "has a step that torch.compile hides, such as an autograd.Function or a change in place",
                    "Write it with plain operations that return a new tensor.",
                )
        elif type(x) is tuple or type(x) is list:
            return type(x)([self._to_stand_ins(y) for y in x])
        elif isinstance(x, torch.device) and x.type == "meta":  # as in `device=score.device`
            return device
        return x
