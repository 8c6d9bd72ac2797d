"""Lets torch differentiate its own operator, without giving up what our backward guarantees."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call
from attnx.backends.kernel import gradients_by_autograd, is_opaque, needs_formula, wait_for_collective
from attnx.backends.math import MathBackend
from attnx.backends.operands import VECTOR_BYTES

Offset = int | Tensor | None


def saves_as_is() -> bool:
    """A saved-tensor hook may hand the backward other strides than its kernel was planned for."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def with_guarded_backward(out: Any, q_offset: Offset) -> Tensor:
    out.grad_fn.register_prehook(functools.partial(_before_backward, out.stride(), q_offset))
    return out


def _before_backward(
    strides: tuple[int, ...], q_offset: Offset, d_results: tuple[Any, ...]
) -> tuple[Any, ...] | None:
    """Store the output's gradient like the output, which is all that the operator is sure to read rightly."""
    d_out = wait_for_collective(d_results[0])
    if d_out is None:
        return None
    if needs_formula(d_out, None) or is_opaque(d_out):
        return (_bypass_operator(d_out, q_offset), *d_results[1:])
    if d_out.stride() != strides or d_out.data_ptr() % VECTOR_BYTES:
        d_out = d_out.new_empty_strided(d_out.shape, strides).copy_(d_out)
    return None if d_out is d_results[0] else (d_out, *d_results[1:])


def _bypass_operator(d_out: Tensor, q_offset: Offset) -> Tensor:
    """Arrange for the formula's gradients to replace the operator's, and return zeros for it to work on."""
    node: Any = torch._C._current_autograd_node()
    operands = (node._saved_query, node._saved_key, node._saved_value)
    call = Call(*operands, node._saved_scale, is_causal=node._saved_is_causal, q_offset=q_offset)

    task = torch._C._current_graph_task_id()

    def replace(found: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...] | None:
        hook.remove()
        if torch._C._current_graph_task_id() != task:  # left over from a backward that raised
            return None
        wanted = frozenset(name for name, x in zip(OPERAND_FIELDS, found, strict=False) if x is not None)
        return (*gradients_by_autograd(MathBackend(), call, d_out, None, wanted)[:3], *found[3:])

    hook = node.register_hook(replace)
    return torch.zeros_like(node._saved_output)
