"""Finds the activation checkpoints around a call, and makes their recomputation enter a context.

torch carries the generator and autocast over to the recomputation, and has no hook for anything else. So this
reads its private state, and changes only what has the expected form.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

_TORCH_MODULE = "torch.utils.checkpoint"
# The attributes that hold the function to run again. DeepSpeed and Megatron use the first name too.
_REENTRANT, _NON_REENTRANT = "run_function", "recompute_fn"

Context = Callable[[], AbstractContextManager[object]]


class _InContext:
    def __init__(self, function: Callable[..., Any], context: Context) -> None:
        self.function, self.context = function, context

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with self.context():
            return self.function(*arguments, **options)


def recompute_within(context: Context) -> bool:
    """Give `context` to each enclosing checkpoint that has none yet. False if one could not take it."""
    reached_all = True
    for owners, attribute in ((_reentrant_owners(), _REENTRANT), (_non_reentrant_owners(), _NON_REENTRANT)):
        for owner in owners:
            function = getattr(owner, attribute, None)
            if not callable(function):
                reached_all = False
            elif not isinstance(function, _InContext):
                setattr(owner, attribute, _InContext(function, context))
    return reached_all


def is_first_of_two_runs() -> bool:
    """Whether a reentrant checkpoint is running its function, as it will again with gradients."""
    return bool(_reentrant_owners())


def is_selective() -> bool:
    """Whether a policy is choosing operators to save, whose results a backend must then not overwrite."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(type(mode).__module__ == _TORCH_MODULE for mode in modes)


def is_recomputing() -> bool:
    return any(
        _is_reentrant(frame, "backward") or (frame.f_code.co_name == _NON_REENTRANT and _is_torchs(frame))
        for frame in _frames()
    )


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_torchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == _TORCH_MODULE


def _is_reentrant(frame: FrameType, method: str) -> bool:
    code = frame.f_code
    if code.co_name != method:
        return False
    return _is_torchs(frame) or (_REENTRANT in code.co_names and hasattr(_context_of(frame), _REENTRANT))


def _context_of(frame: FrameType) -> FunctionCtx | None:
    context = frame.f_locals.get("ctx")
    return context if isinstance(context, FunctionCtx) else None


def _reentrant_owners() -> list[object]:
    # Forward-mode AD is off within an autograd.Function's forward, which spares other calls the search.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return []
    return [_context_of(frame) for frame in _frames() if _is_reentrant(frame, "forward")]


def _non_reentrant_owners() -> list[object]:
    """These work by saved-tensor hooks, whose closures hold the checkpoint's state."""
    owners = []
    for pack, _ in _saved_tensor_hooks():
        if getattr(pack, "__module__", None) == _TORCH_MODULE and "_recomputation" not in pack.__qualname__:
            held = [cell.cell_contents for cell in pack.__closure__ or ()]
            owners.append(next((x for x in held if hasattr(x, _NON_REENTRANT)), None))
    return owners


def _saved_tensor_hooks() -> list[tuple[Any, Any]]:
    """torch shows the innermost pair alone, so the stack is taken down and put back."""
    autograd: Any = torch._C._autograd
    hooks = []
    try:
        while (innermost := autograd._top_saved_tensors_default_hooks(True)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            hooks.append(innermost)
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)
    return hooks
