"""Reads a KV cache in plain PyTorch: its pages in order, and fp8 with its scales."""

import torch
from torch import Tensor

from attnx._core.call import FP8_DTYPES, Call, accumulator_dtype


def first_keys(call: Call, cache: Tensor, sequences: Tensor, count: int) -> Tensor:
    """[sequences, Hkv, count, size] of the call's keys or values. Pages that do not exist read others."""
    tokens = torch.arange(count, device=cache.device)
    entries = sequences[:, None]
    if call.block_table is not None:
        page_size = cache.shape[2]
        entries = call.block_table[entries, tokens // page_size].long().clamp(0, cache.shape[0] - 1)
        tokens = tokens % page_size
    return cache[entries, :, tokens].transpose(1, 2)


def true_values(stored: Tensor, scale: float | Tensor | None, heads: slice = slice(None)) -> Tensor:
    """What some `heads` of keys or values [B, heads, S, size] stand for. Fp8 comes out as float32."""
    if scale is None and stored.dtype not in FP8_DTYPES:
        return stored
    if isinstance(scale, Tensor) and scale.dim() == 1:
        scale = scale[heads, None, None]
    wide = stored.to(accumulator_dtype(stored.dtype))
    return wide if scale is None else wide * scale
