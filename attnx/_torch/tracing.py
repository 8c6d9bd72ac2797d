"""Tells a call that is being recorded from one that runs, and reads conditions without adding guards."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

_KEYS = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL)


def is_tracing() -> bool:
    """Whether torch.compile, torch.export, make_fx or a FakeTensorMode is at work in this thread.

    torch.compiler.is_compiling misses the last two, and is true in every thread while one compiles.
    """
    if is_dynamo_compiling():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def is_known(condition: Any) -> bool:
    """Whether the condition holds for every size that a traced graph may meet."""
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports SymPy

        return statically_known_true(condition)
    return bool(condition)


def _answered_while_tracing(question: Callable[[], bool]) -> Callable[[], bool]:
    """torch.compiler.assume_constant_result, without its import of the compiler."""
    question._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return question


@_answered_while_tracing
def is_exporting() -> bool:
    """Traced as it stands, torch 2.11's own function says yes under torch.compile too."""
    return torch.compiler.is_exporting()


@_answered_while_tracing
def may_recompute_anything() -> bool:
    """Whether the graph that torch.compile is tracing has a memory budget, or the like."""
    from torch._functorch import config
    from torch.fx import traceback

    notes = traceback.get_current_meta().get("custom", {})  # where a region's budget is kept
    has_budget = config.activation_memory_budget < 1 or any("memory_budget" in str(note) for note in notes)
    return has_budget or config.aggressive_recomputation
