"""Tells a call that is being recorded from one that runs, and reads conditions without fixing them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from attnx._torch import private


def is_tracing() -> bool:
    """Whether torch.compile, torch.export, make_fx or a FakeTensorMode is at work in this thread.

    torch.compiler.is_compiling misses the last two, and is true in every thread while one compiles.
    """
    return is_dynamo_compiling() or private.has_tracing_mode()


def is_recorded() -> bool:
    """Whether any graph is being recorded: as in `is_tracing`, or by torch.jit.trace."""
    return is_tracing() or torch.jit.is_tracing()


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes holds for every size that a traced graph may meet."""
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports SymPy

        return statically_known_true(condition)
    # Under torch.jit.trace sizes are tensors, and the graph would keep the example's answer.
    return not isinstance(condition, Tensor) and bool(condition)


def is_symbolic(number: Any) -> bool:
    """Whether a number may have other values when a traced graph runs."""
    if not is_dynamo_compiling():
        return isinstance(number, torch.SymInt | torch.SymFloat)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(number)


def has_tangent(arguments: Iterable[object]) -> bool:
    """Whether one of the arguments is a dual tensor of forward-mode AD."""
    if not private.may_have_tangents():
        return False
    if is_dynamo_compiling():  # the tensors that it traces with have lost their tangents
        return True
    return any(map(_is_or_holds_dual, arguments))


def _is_or_holds_dual(x: object) -> bool:
    if isinstance(x, tuple):
        return any(map(_is_or_holds_dual, x))
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None


def is_under_transform(arguments: Iterable[object]) -> bool:
    """Whether vmap, grad, jvp or forward-mode AD acts on a call with these arguments."""
    return private.is_transforming() or has_tangent(arguments)


@private.constant_while_tracing
def is_exporting() -> bool:
    """Whether torch.export is at work. Traced as it stands, torch 2.11's function says yes when compiling."""
    return torch.compiler.is_exporting()


@private.constant_while_tracing
def may_recompute_anything() -> bool:
    """Whether the graph that torch.compile is tracing has a memory budget, or the like."""
    from torch.fx import traceback

    notes = traceback.get_current_meta().get("custom", {})  # where a region's budget is kept
    return private.has_recomputation_budget() or any("memory_budget" in str(note) for note in notes)
