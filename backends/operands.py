"""Puts tensors into the form that outside kernels require, copying only those that lack it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnx._core.call import empty_like_heads

VECTOR_BYTES = 16  # what a GPU kernel loads at once

# Below this a scale may round to 0 in a kernel's float32, and 0 times a hidden key's -inf is NaN.
_SMALLEST_SCALE = 1e-30


def aligned(x: Tensor, boundary: int = VECTOR_BYTES) -> Tensor:
    """`x` or a copy: last stride 1, nothing broadcast, and each row on a multiple of `boundary` bytes."""
    *outer, last = x.stride()
    bits = 0
    for stride in outer:
        bits |= stride
    if last == 1 and min(outer) >= x.shape[-1] and not (bits * x.itemsize | x.data_ptr()) % boundary:
        return x
    return resized_copy(x, x.shape[-1])


def padded(x: Tensor, multiple: int = 8) -> Tensor:
    """An aligned `x` whose head size is brought to a multiple by zeros, which change no product."""
    size = x.shape[-1]
    return resized_copy(x, size + -size % multiple) if size % multiple else aligned(x)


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
    return torch.where(key_padding.transpose(2, 3), keys, 0)
