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

from attnx._torch import private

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
    return bool(private.modes_from(_TORCH_MODULE))


def is_recomputing() -> bool:
    """Whether a checkpoint is running its function again, for the backward."""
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
    if private.is_outside_function() or torch.is_inference_mode_enabled():
        return []
    return [_context_of(frame) for frame in _frames() if _is_reentrant(frame, "forward")]


def _non_reentrant_owners() -> list[object]:
    """The states of the enclosing non-reentrant checkpoints, from the closures of their saved-tensor hooks.

    None stands for one that cannot be read.
    """
    if (hooks := private.saved_tensor_hooks()) is None:
        return [None]
    owners: list[object] = []
    for pack, _ in hooks:
        if getattr(pack, "__module__", None) == _TORCH_MODULE and "_recomputation" not in pack.__qualname__:
            held = [cell.cell_contents for cell in pack.__closure__ or ()]
            owners.append(next((x for x in held if hasattr(x, _NON_REENTRANT)), None))
    return owners
