"""Seeded random calls that torch's SDPA accepts, each of at most about 3 ms on an H100."""

import math
import random
from dataclasses import replace
from typing import Any

import torch

from attnx._tools.bench.workloads import MaskForm, Workload, layer, masked

LONGEST = 4096
LARGEST_BATCH = 16384

_HEADS = (1, 2, 3, 4, 6, 8, 8, 12, 12, 16, 16, 20, 24, 32, 32, 40, 64)
_HEAD_SIZES = (8, 16, 24, 32, 32, 40, 48, 64, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256)
_DTYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float16, torch.float32)
_MASKS = ("none", "none", "causal", "causal", *MaskForm)

_MOST_SECONDS = 3e-3
_MOST_BYTES = 2**29  # of a layer's query, key, value and output
_MOST_STORED_SCORES = 2**26


def draw_call(seed: int, index: int) -> Workload:
    """One call. It depends on nothing but the seed and its index."""
    draw = random.Random(f"{seed}/{index}")
    kind = draw.choices(("self", "cross", "decoding"), (11, 6, 3))[0]
    kv_len = _log_uniform(draw, 1, LONGEST)
    q_len = {"self": kv_len, "cross": _log_uniform(draw, 1, LONGEST), "decoding": 1}[kind]
    trains = kind != "decoding" and draw.random() < 0.7
    options = _mask_options(draw, q_len, kv_len) | {
        "dtype": draw.choice(_DTYPES),
        "trains": trains,
        "dropout_p": 0.1 if trains and draw.random() < 0.3 else 0.0,
    }
    heads, size = draw.choice(_HEADS), draw.choice(_HEAD_SIZES)
    groups = [group for group in (2, 3, 4, 8, heads) if group > 1 and heads % group == 0]
    kv_heads = heads // draw.choice(groups) if groups and draw.random() < 0.2 else heads
    call = layer(f"{seed}/{index}", 1, (heads, kv_heads), (q_len, kv_len), size, **options)
    while call.heads > 1 and share_of_limits(call) > 1:
        call = _with_fewer_heads(call)
    return replace(call, batch=_batch(draw, min(LARGEST_BATCH, max(1, int(1 / share_of_limits(call))))))


def _log_uniform(draw: random.Random, least: int, most: int) -> int:
    return min(most, int(least * ((most + 1) / least) ** draw.random()))


def _mask_options(draw: random.Random, q_len: int, kv_len: int) -> dict[str, Any]:
    mask = draw.choice(_MASKS)
    if not isinstance(mask, MaskForm):
        return {"is_causal": mask == "causal" and q_len > 1}  # a lone causal query would see one key
    if mask.is_dense and 1 < q_len <= kv_len and draw.random() < 0.5:
        return masked(mask) | {"is_causal": True, "q_offset": kv_len - q_len}
    return masked(mask)


def _with_fewer_heads(w: Workload) -> Workload:
    if w.kv_heads == 1:
        return replace(w, heads=w.heads // 2)
    return replace(w, heads=w.kv_heads // 2 * (w.heads // w.kv_heads), kv_heads=w.kv_heads // 2)


def _batch(draw: random.Random, largest: int) -> int:
    """A small batch, any that fits, or one near the largest, each as often."""
    bounds = ((1, min(8, largest)), (1, largest), (max(1, largest // 8), largest))
    return _log_uniform(draw, *draw.choice(bounds))


def share_of_limits(w: Workload) -> float:
    """How near the call comes to the limits on time and memory, where 1 is at one of them."""
    tokens = w.batch * (w.heads * w.q_len + w.kv_heads * w.kv_len)
    operand_bytes = 2 * tokens * w.head_size * w.dtype.itemsize
    stored_scores = w.batch * _stored_heads(w) * w.q_len * w.kv_len
    return max(
        _sdpa_seconds(w) / _MOST_SECONDS, operand_bytes / _MOST_BYTES, stored_scores / _MOST_STORED_SCORES
    )


def _stored_heads(w: Workload) -> int:
    """For how many heads SDPA may hold an L x S tensor."""
    may_be_unfused = w.heads != w.kv_heads and (w.padding or w.dtype == torch.float32)
    return w.heads if w.bias or may_be_unfused else int(w.mask_form.is_dense)


def _sdpa_seconds(w: Workload) -> float:
    """A rough guess, from whole tiles at the rates that SDPA reaches on an H100."""
    if w.dtype == torch.float32:
        tile, least_size, flops_per_second = 64, 32, 22e12
    else:
        is_fast = not (w.padding or w.bias or w.dropout_p)
        tile, least_size, flops_per_second = 128, 64, 350e12 if is_fast else 120e12
    scores = w.batch * w.heads * math.ceil(w.q_len / tile) * math.ceil(w.kv_len / tile) * tile**2
    return scores * max(least_size, w.head_size) * (14 if w.trains else 4) / flops_per_second
