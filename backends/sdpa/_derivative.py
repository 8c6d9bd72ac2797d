"""Lets torch differentiate its own operator, without giving up what our backward guarantees."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call, Forced
from attnx._torch import private
from attnx._torch.tensors import in_memory, is_opaque, layout_test
from attnx.backends.derivatives import needs_transforms, tracked_gradients
from attnx.backends.operands import VECTOR_BYTES

# What a derivative needs of a call, besides what torch's node has saved: `q_offset` and `forced`.
Unsaved = tuple[int | Tensor | None, Forced]

_is_grad_enabled = torch.is_grad_enabled


def saves_as_is() -> bool:
    """Whether the backward will get the very tensors that its kernel was planned for, and can be hooked."""
    return private.CAN_HOOK_DERIVATIVES and not private.has_saved_tensor_hooks()


def with_guarded_backward(out: Any, call: Call) -> Tensor:
    """Have `_before_backward` look at the gradient of this output of one of torch's operators."""
    out.grad_fn.register_prehook(
        functools.partial(_before_backward, out.stride(), (call.q_offset, call.forced))
    )
    return out


def backward_guard(strides_like: Tensor, unsaved: Unsaved) -> Callable[..., Any]:
    """`_before_backward` for outputs like this one, with a quick way out for a gradient that is so too."""
    fits, strides = layout_test((strides_like.detach(),)), strides_like.stride()

    def before_backward(d_results: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if fits and not (_is_grad_enabled() or private.may_have_tangents()) and fits(d_results[:1]):
            return None
        return _before_backward(strides, unsaved, d_results)

    return before_backward


def _before_backward(
    strides: tuple[int, ...], unsaved: Unsaved, d_results: tuple[Any, ...]
) -> tuple[Any, ...] | None:
    """Give d_out the output's strides, the only ones that the operator is sure to read correctly."""
    d_out = in_memory(d_results[0])
    if d_out is None:
        return None
    if needs_transforms(d_out, None) or is_opaque(d_out):
        return (_bypass_operator(d_out, unsaved), *d_results[1:])
    if d_out.stride() != strides or d_out.data_ptr() % VECTOR_BYTES:
        d_out = d_out.new_empty_strided(d_out.shape, strides).copy_(d_out)
    return None if d_out is d_results[0] else (d_out, *d_results[1:])


def _bypass_operator(d_out: Tensor, unsaved: Unsaved) -> Tensor:
    """Arrange for tracked gradients to replace the operator's, and return zeros for it to work on."""
    node, task = private.running_node(), private.backward_pass_number()
    saved = {name: private.saved_by(node, name) for name in (*OPERAND_FIELDS, "scale", "is_causal")}
    call = Call(**saved, q_offset=unsaved[0], forced=unsaved[1])

    def replace(found: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...] | None:
        hook.remove()
        if private.backward_pass_number() != task:  # left over from a backward that raised
            return None
        wanted = frozenset(name for name, x in zip(OPERAND_FIELDS, found, strict=False) if x is not None)
        return (*tracked_gradients(call, d_out, None, wanted)[:3], *found[3:])

    hook = node.register_hook(replace)
    return torch.zeros_like(private.saved_by(node, "output"))
