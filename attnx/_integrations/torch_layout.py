"""Gives attnx's output the strides of torch's own, so that code which was written against torch still runs.

Such code may call .view() on the output and, where torch runs its math kernel, write to it in place.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from attnx._torch import private
from attnx._torch.tracing import is_tracing

_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value
_FLASH = SDPBackend.FLASH_ATTENTION.value


def as_torch_returns(out: Tensor, arguments: tuple[Any, ...], enable_gqa: bool) -> Tensor:
    """`out`, or a copy of it, with the strides that torch's own function would have returned.

    `arguments` are the six that torch's function takes by position.
    """
    query = arguments[0]
    if out.is_nested:
        return out
    kernel = _torch_kernel(arguments, enable_gqa)
    if kernel == _MATH:
        # A fused backward reads the output, so one that may be written to must be a copy.
        return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
    if out.dim() == 3:
        return _in_fused_layout(out[None], query[None], kernel)[0]
    return _in_fused_layout(out, query, kernel)


def _in_fused_layout(out: Tensor, query: Tensor, kernel: int) -> Tensor:
    if kernel == _EFFICIENT:
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    if out.stride() == query.stride():
        return out
    order = _storage_order(query)
    stored = out.permute(order)
    return out if stored.is_contiguous() else stored.contiguous().permute([order.index(i) for i in range(4)])


def _storage_order(x: Tensor) -> list[int]:
    """The four dimensions in memory order, outermost first. One that is broadcast keeps its place."""
    order = [0, 1, 2, 3]
    for i, j in ((0, 1), (1, 2), (0, 1), (0, 2)):
        if 0 < x.stride(order[i]) < x.stride(order[j]):
            order[i], order[j] = order[j], order[i]
    return order


def _torch_kernel(arguments: tuple[Any, ...], enable_gqa: bool) -> int:
    """The number of the SDPBackend that torch would have run."""
    query, key, value, mask, dropout_p, _ = arguments
    if not (query.dim() == key.dim() == value.dim() and query.dim() in (3, 4)):  # torch 2.16 fuses 3 too
        return _MATH
    choice = private.torch_attention_choice
    is_plain = mask is None or (type(mask) in (Tensor, torch.nn.Parameter) and mask.dim() > 1)
    if choice is not None and is_plain and not (query.is_meta or is_tracing() or private.is_transforming()):
        try:
            return choice(*arguments, enable_gqa=enable_gqa)
        except RuntimeError:  # sdpa_kernel has switched off every kernel that fits
            return _FLASH if query.dim() == 4 else _MATH
    # A graph cannot ask torch, so these are the rules that its choice follows in the usual cases.
    leading = 1 if enable_gqa else 2
    if query.dim() == 3 or any(x.shape[i] != query.shape[i] for x in (key, value) for i in range(leading)):
        return _MATH
    if not query.is_cpu:
        return _MATH if query.dtype == torch.float64 else _FLASH
    has_odd_mask = mask is not None and (mask.requires_grad or mask.dim() not in (2, 4))
    return _MATH if dropout_p or has_odd_mask or value.shape[3] != query.shape[3] else _FLASH
