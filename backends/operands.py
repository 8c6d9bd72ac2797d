"""Puts tensors into the form that outside kernels require, copying only those that lack it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnx._core.call import empty_like_heads

VECTOR_BYTES = 16  # what a GPU kernel loads at once
HEAD_MULTIPLE = 8  # head sizes are padded to this, which makes whole vectors of 16-bit rows

# Below this a scale may round to 0 in a kernel's float32, and 0 times a hidden key's -inf is NaN.
_SMALLEST_SCALE = 1e-30


def aligned(x: Tensor) -> Tensor:
    """`x` or a copy: last stride 1, nothing broadcast, and each row on a multiple of VECTOR_BYTES."""
    *outer, last = x.stride()
    bits = 0
    for stride in outer:
        bits |= stride
    if last == 1 and min(outer) >= x.shape[-1] and not (bits * x.itemsize | x.data_ptr()) % VECTOR_BYTES:
        return x
    return resized_copy(x, x.shape[-1])


def padded(x: Tensor) -> Tensor:
    """An aligned `x` whose head size is padded to HEAD_MULTIPLE by zeros, which change no product."""
    size = x.shape[-1]
    return resized_copy(x, size + -size % HEAD_MULTIPLE) if size % HEAD_MULTIPLE else aligned(x)


def with_dense_rows(x: Tensor) -> Tensor:
    """An operand [B, H, length, size] or a copy, its rows dense and apart. Entries and heads may share."""
    (batch, head, row, last), size = x.stride(), x.shape[3]
    if last == 1 and row >= size and (head >= size or not head) and (batch >= size or not batch):
        return x
    return keeping_shared(x, lambda part: resized_copy(part, size))


def with_vector_rows(x: Tensor) -> Tensor:
    """Like `padded`, for kernels that take a batch or head stride of 0: what is shared stays so."""
    (batch, head, row, last), size = x.stride(), x.shape[3]
    is_dense = last == 1 and row >= size and (head >= size or not head) and (batch >= size or not batch)
    if (
        is_dense
        and not size % HEAD_MULTIPLE
        and not ((batch | head | row) * x.itemsize | x.data_ptr()) % VECTOR_BYTES
    ):
        return x
    return keeping_shared(x, lambda part: resized_copy(part, size + -size % HEAD_MULTIPLE))


def keeping_shared(x: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """`convert(x)` for a [B, H, length, size], done only once for what batch entries or heads share."""
    batch, head = x.stride()[:2]
    if batch and head:
        return convert(x)
    return convert(x[: None if batch else 1, : None if head else 1]).expand(*x.shape[:2], -1, -1)


def unpadded(x: Tensor, size: int) -> Tensor:
    """A result without the columns that `padded` added. No view: autograd forbids writing to those."""
    return x if x.shape[-1] == size else resized_copy(x, size)


def resized_copy(x: Tensor, size: int) -> Tensor:
    """A dense copy, its last dimension cut or filled up with zeros to `size`."""
    copy = empty_like_heads(x, size) if x.dim() == 4 else x.new_empty((*x.shape[:-1], size))
    if size <= x.shape[-1]:
        return copy.copy_(x[..., :size])
    copy.zero_()[..., : x.shape[-1]] = x
    return copy


def stored_in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` or a copy, aligned and without gaps, its dimensions stored in `order` from the outermost in."""
    strides, step = [0] * x.dim(), 1
    for dim in reversed(order):
        strides[dim], step = step, step * x.shape[dim]
    if x.data_ptr() % VECTOR_BYTES or not x.permute(*order).is_contiguous():
        return x.new_empty_strided(x.shape, strides).copy_(x)
    return x.as_strided(x.shape, strides)  # a dimension of size 1 may have had any stride


def with_positive_scale(query: Tensor, scale: float) -> tuple[Tensor, float]:
    """A query and a positive scale that give the same scores. Pass that query's gradient through here too.

    Kernels take a row's maximum, or hide keys with -inf, before they scale.
    """
    if scale >= _SMALLEST_SCALE:
        return query, scale
    return (-query, -scale) if scale <= -_SMALLEST_SCALE else (query * scale, 1.0)


def without_broadcast(term: Tensor) -> Tensor:
    """A mask or bias with its expanded dimensions back at size 1, so that converting it costs no more."""
    if all(term.stride()):
        return term
    return term[tuple(slice(None if stride else 1) for stride in term.stride())]


def without_padding(keys: Tensor, key_padding: Tensor) -> Tensor:
    """Keys or values [B, H, S, D], zero where a mask [B, 1, 1, S] hides them: no weight cancels a NaN."""
    is_key = without_broadcast(key_padding).transpose(2, 3)
    return keeping_shared(keys, lambda part: torch.where(is_key, part, 0))
