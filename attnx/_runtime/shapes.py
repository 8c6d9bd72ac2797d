"""Checks the shapes that torch's attention accepts, and folds them into a backend's four dimensions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.errors import InvalidInputError
from attnx._core.options import OPTIONS, TERMS
from attnx._runtime.checks import INTEGER_DTYPES, check_head_groups, check_head_terms, check_tensor, has_shape
from attnx._torch.tracing import is_known
from attnx.backends.math import FLOAT_DTYPES

_PER_SEQUENCE_AND_HEAD = tuple(name for name, option in OPTIONS.items() if option.axes == "BH")


class Shapes(NamedTuple):
    """The broadcast sizes of a dense call."""

    leading: tuple[int, ...]  # the output's dimensions before [L, Dv]; the last of them is the heads
    kv_heads: int

    @property
    def batch(self) -> tuple[int, ...]:
        return self.leading[:-1]

    @property
    def heads(self) -> int:
        return self.leading[-1] if self.leading else 1


def check_shapes(call: Call, enable_gqa: bool) -> Shapes:
    """Check a call whose tensors are still as the user gave them."""
    query, key, value = call.query, call.key, call.value
    if key.shape[-2] != value.shape[-2]:
        raise InvalidInputError(
            f"key has length {key.shape[-2]} and value {value.shape[-2]}, but they must be equal. "
            "The layout is [..., heads, length, head size]."
        )
    shapes = _broadcast_operands(query, key, value, enable_gqa)
    scores = (*shapes.leading, query.shape[-2], key.shape[-2])
    if call.attn_mask is not None:
        check_tensor("attn_mask", call.attn_mask, query, (torch.bool, torch.float32, query.dtype))
        _check_broadcast("attn_mask", call.attn_mask, scores)
    if call.bias is not None:
        check_tensor("bias", call.bias, query, FLOAT_DTYPES)
        _check_broadcast("bias", call.bias, scores)
    check_head_terms(call, shapes.batch, shapes.heads)
    if isinstance(call.q_offset, Tensor):
        check_tensor("q_offset", call.q_offset, query, INTEGER_DTYPES)
        if not has_shape(call.q_offset, (), (1,), shapes.batch):
            raise InvalidInputError(
                f"q_offset has shape {list(call.q_offset.shape)}, but must be [B] = {list(shapes.batch)}, "
                "or a single integer."
            )
    return shapes


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _broadcast_operands(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Shapes:
    rank = max(query.dim(), key.dim(), value.dim()) - 2
    leading = [1] * (rank + 2 - query.dim()) + list(query.shape[:-2])
    for name, tensor in (("key", key), ("value", value)):
        if enable_gqa:
            check_head_groups(_heads(query), _heads(tensor))
        for axis in range(2 if enable_gqa else 1, tensor.dim() - 1):
            size = tensor.shape[-2 - axis]
            if leading[-axis] == 1:
                leading[-axis] = size
            elif size != 1 and size != leading[-axis]:
                remedy = (
                    "Pass enable_gqa=True for grouped heads." if axis == 1 else "Make them equal, or one 1."
                )
                raise InvalidInputError(
                    f"{name} has shape {list(tensor.shape)}, which does not broadcast with query's "
                    f"{list(query.shape)}: dimension {-2 - axis} is {size} against {leading[-axis]}. {remedy}"
                )
    key_heads, value_heads = _heads(key), _heads(value)
    kv_heads = key_heads if key_heads == value_heads else math.lcm(int(key_heads), int(value_heads))
    return Shapes(tuple(leading), kv_heads)


def _check_broadcast(name: str, term: Tensor, scores: tuple[int, ...]) -> None:
    sizes = zip(term.shape[::-1], scores[::-1], strict=False)
    if term.dim() > len(scores) or any(size != 1 and size != full for size, full in sizes):
        raise InvalidInputError(
            f"{name} has shape {list(term.shape)}, which does not broadcast to the scores' {list(scores)}. "
            "Counted from the right, each dimension must be that size or 1, as in [L, S], [1, H, L, S], "
            "[B, 1, L, S], [B, 1, 1, S] or [B, H, L, S]. Index a per-key [B, S] as [:, None, None, :]."
        )


def fold(call: Call, shapes: Shapes) -> Call:
    """The call with one batch dimension, as a backend takes it. Not for one that `needs_rearranging`."""
    folded = {"query": _fold_operand(call.query, shapes.batch, shapes.heads)}
    for name in ("key", "value"):
        folded[name] = _fold_operand(getattr(call, name), shapes.batch, shapes.kv_heads)
    for name in TERMS:
        if (term := getattr(call, name)) is not None:
            folded[name] = _fold_term(term, shapes.batch)
    count = math.prod(shapes.batch)
    if isinstance(offsets := call.q_offset, Tensor) and not _is_known_shape(offsets, (count,)):
        folded["q_offset"] = offsets.reshape(-1).expand(count)
    return fold_head_terms(call._replace(**folded), count, shapes.heads)  # type: ignore[arg-type]


def fold_head_terms(call: Call, sequences: int, heads: int) -> Call:
    """The call with each per-head option that may vary by sequence as [H], or else as [sequences, H]."""
    for name in _PER_SEQUENCE_AND_HEAD:
        if (term := getattr(call, name)) is not None and term.dim() > 1:
            if is_known(term.numel() == heads):
                call = call._replace(**{name: term.reshape(heads)})
            elif not _is_known_shape(term, (sequences, heads)):
                call = call._replace(**{name: term.flatten(0, -2).expand(sequences, heads)})
    return call


def check_sequence_terms(call: Call) -> Call:
    """Check and fold the per-head options of a packed or cached call."""
    check_head_terms(call, (call.sequences,), call.query.shape[1])
    return fold_head_terms(call, call.sequences, call.query.shape[1])


def _is_known_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    sizes = zip(tensor.shape, shape, strict=False)
    return tensor.dim() == len(shape) and all(is_known(size == wanted) for size, wanted in sizes)


def _reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if has_shape(tensor, shape) else tensor.reshape(shape)


def expand_operand(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """Query, key or value as [*batch, heads, length, size]."""
    if _heads(tensor) != 1 and _heads(tensor) != heads:
        tensor = tensor.repeat_interleave(heads // _heads(tensor), dim=-3)
    full = (*batch, heads, *tensor.shape[-2:])
    return tensor if has_shape(tensor, full) else tensor.expand(full)


def _fold_operand(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    return _reshape(expand_operand(tensor, batch, heads), (math.prod(batch), heads, *tensor.shape[-2:]))


def _fold_term(term: Tensor, batch: tuple[int, ...]) -> Tensor:
    """A mask or a bias in four dimensions, without expanding it."""
    shape = (1,) * (4 - term.dim()) + tuple(term.shape)
    if len(batch) > 1 and torch.jit.is_tracing():  # the example cannot tell which dimensions share the term
        shape = (*batch, *shape[-3:])
        term = term.expand(shape)
    return _reshape(term, (math.prod(shape[:-3]), *shape[-3:]))


def needs_rearranging(call: Call, shapes: Shapes) -> bool:
    """Whether a mask or a bias is shared in a way that one batch dimension cannot express."""
    if len(shapes.batch) < 2 or torch.jit.is_tracing():
        return False
    return not all(_can_fold(getattr(call, name), shapes.batch) for name in TERMS)


def _can_fold(term: Tensor | None, batch: tuple[int, ...]) -> bool:
    """Whether the term varies along some first batch dimensions, and is shared along all the rest."""
    if term is None:
        return True
    sizes = ((1,) * (len(batch) + 3 - term.dim()) + tuple(term.shape))[:-3]
    # Lists of dimensions, since torch.compile cannot sort comparisons of dynamic sizes.
    varying = [dim for dim, size in enumerate(sizes) if size != 1]
    shared = [dim for dim, size in enumerate(sizes) if size == 1 and batch[dim] != 1]
    return not varying or not shared or varying[-1] < shared[0]


def unfold(tensor: Tensor, shapes: Shapes) -> Tensor:
    """An output or an lse with the user's leading dimensions."""
    if len(shapes.leading) == 2:
        return tensor
    tensor = tensor.reshape(*shapes.leading, *tensor.shape[2:])
    # torch returns these contiguous, and callers rely on that with .view().
    return tensor.contiguous() if len(shapes.leading) < 2 else tensor
