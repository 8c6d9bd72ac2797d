"""torch's own attention functions as contestants, each in its best ordinary use."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnx._tools.bench.contestant import PACKED, CannotRun, Contestant, Side, TimedPasses, as_leaf, refuse
from attnx._tools.bench.inputs import Inputs, additive
from attnx._tools.bench.workloads import Workload
from attnx._torch.private import torch_attention

_FUSED_KERNELS = {
    "sdpa-cudnn": (SDPBackend.CUDNN_ATTENTION, torch.backends.cuda.can_use_cudnn_attention),
    "sdpa-flash": (SDPBackend.FLASH_ATTENTION, torch.backends.cuda.can_use_flash_attention),
    "sdpa-efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.backends.cuda.can_use_efficient_attention),
}
SDPA = "sdpa"
NAMES = (SDPA, *_FUSED_KERNELS, "flex", "varlen")

_BLOCK_MASK_ROWS = 2048


def torch_contestants(inputs: Inputs) -> Iterator[Contestant]:
    needed = _sdpa_bytes(inputs.workload)
    yield Contestant(SDPA, Side.TORCH, sdpa_passes, quadratic_bytes=needed)
    if inputs.device.type != "cuda":
        return
    for name, (kernel, can_use) in _FUSED_KERNELS.items():
        prepare = functools.partial(sdpa_passes, can_use=can_use)
        context = functools.partial(sdpa_kernel, kernel)
        yield Contestant(name, Side.TORCH, prepare, context=context, quadratic_bytes=needed)
    yield Contestant("flex", Side.TORCH, flex_passes)
    if inputs.workload.documents is not None:
        yield Contestant("varlen", Side.TORCH, varlen_passes)


def _has_head_bias(w: Workload) -> bool:
    return w.alibi or w.bias or w.radius is not None


def _needs_dense_mask(w: Workload) -> bool:
    """Whether the flag is_causal, which is top-left and goes with no mask, falls short."""
    return _has_head_bias(w) or w.window is not None or (w.is_causal and (w.padding or w.q_offset != 0))


def _sdpa_bytes(w: Workload) -> int:
    if w.is_torch_call or not _needs_dense_mask(w):
        return 0
    batch = w.batch if w.padding or w.bias or w.radius is not None else 1
    return 3 * w.dtype.itemsize * batch * (w.heads if _has_head_bias(w) else 2) * w.q_len * w.kv_len


@torch.no_grad()
def _position_mask(inputs: Inputs) -> Tensor:
    """Everything that depends on distance alone, as a bool [1, 1, L, S] or a float [1, H, L, S]."""
    w = inputs.workload
    distance = torch.arange(1 - w.q_len, w.kv_len, device=inputs.device) - w.q_offset
    left, right = w.reach
    visible = torch.ones_like(distance, dtype=torch.bool)
    if left is not None:
        visible &= distance >= -left
    if right is not None:
        visible &= distance <= right
    by_distance = visible[None]
    if _has_head_bias(w):
        by_distance = additive(visible, torch.float32).repeat(w.heads, 1)
        if inputs.alibi_slopes is not None:
            by_distance -= inputs.alibi_slopes[:, None] * distance.abs()
        if inputs.relative_bias is not None and w.radius is not None:
            by_distance += inputs.relative_bias[:, distance.clamp(-w.radius, w.radius) + w.radius]
        by_distance = by_distance.to(w.dtype)
    # Each row is a slice of the distances, the last query's coming first. The flip makes the only copy.
    return by_distance.unfold(1, w.kv_len, 1).flip(1).contiguous()[None]


def _sdpa_mask(inputs: Inputs) -> tuple[Tensor | None, Tensor | None]:
    """The mask, and what must be added to it at every step because the mask is learned."""
    w = inputs.workload
    if w.is_torch_call or not _needs_dense_mask(w):
        return inputs.attn_mask, None
    mask = _position_mask(inputs)
    if mask.dtype == torch.bool:
        return mask if inputs.padding is None else mask & inputs.padding, None
    if inputs.bias is not None:
        mask += inputs.bias.detach()
    padding = None if inputs.padding is None else additive(inputs.padding, w.dtype)
    if w.trains and (w.bias or w.radius is not None):
        return as_leaf(mask, inputs), padding
    return mask if padding is None else mask + padding, None


def sdpa_passes(inputs: Inputs, can_use: Callable[[Any], bool] | None = None) -> TimedPasses:
    w = inputs.workload
    refuse({"softcap": w.softcap, "sinks": w.sinks, "packed sequences": w.documents, "pages": w.page_size})
    mask, padding = _sdpa_mask(inputs)
    is_causal, has_groups = w.is_causal and mask is None, w.heads != w.kv_heads
    if can_use is not None:
        operands = (inputs.query, inputs.key, inputs.value)
        if not can_use(torch.backends.cuda.SDPAParams(*operands, mask, w.dropout_p, is_causal, has_groups)):
            raise CannotRun("torch says that this kernel does not take the call")
    if w.is_torch_call:
        return TimedPasses(
            functools.partial(torch_attention, **inputs.torch_options()), inputs, learned=[mask]
        )

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        whole_mask = mask if mask is None or padding is None else mask + padding
        return torch_attention(
            query, key, value, whole_mask, w.dropout_p, is_causal, scale=w.scale, enable_gqa=has_groups
        )

    return TimedPasses(attend, inputs, learned=[mask])


def varlen_passes(inputs: Inputs) -> TimedPasses:
    from torch.nn.attention.varlen import varlen_attn

    w = inputs.workload
    refuse({"softcap": w.softcap, "sinks": w.sinks, "a bias": _has_head_bias(w), "dropout": w.dropout_p})
    offsets, longest = inputs.offsets, max(w.key_counts())
    options: dict[str, Any] = {
        "scale": w.scale,
        "window_size": tuple(-1 if x is None else x for x in w.reach),
    }
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 needs no flag
        options["enable_gqa"] = w.heads != w.kv_heads
    options |= {"cu_seq_q": offsets, "cu_seq_k": offsets, "max_q": longest, "max_k": longest}
    return TimedPasses(functools.partial(varlen_attn, **options), inputs, PACKED)


def _block_mask(inputs: Inputs) -> Any:
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    w = inputs.workload
    (left, right), offset = w.reach, w.q_offset
    if left is None and right is None and not w.padding and w.documents is None:
        return None
    key_counts = inputs.key_counts if w.padding else None
    document = None if w.documents is None else torch.repeat_interleave(inputs.key_counts)

    def is_visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        position = row + offset if offset else row
        conditions = []
        if left is not None:
            conditions.append(position - column <= left)
        if right is not None:
            conditions.append(column <= (position + right if right else position))
        if key_counts is not None:
            conditions.append(column < key_counts[batch])
        if document is not None:
            conditions.append(document[row] == document[column])
        visible = conditions[0]
        for condition in conditions[1:]:
            visible = visible & condition
        return visible

    def rows_from(first: int) -> BlockMask:
        return create_block_mask(
            lambda batch, head, row, column: is_visible(batch, head, row + first, column),
            w.batch if w.padding else None,
            None,
            min(_BLOCK_MASK_ROWS, w.q_len - first),
            w.kv_len,
            inputs.device,
        )

    # In strips, since create_block_mask holds an int64 for every score: 8 GiB at 32k tokens.
    strips = [rows_from(first) for first in range(0, w.q_len, _BLOCK_MASK_ROWS)]
    fields = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    joined: dict[str, Any] = {name: torch.cat([getattr(x, name) for x in strips], dim=2) for name in fields}
    return BlockMask.from_kv_blocks(**joined, mask_mod=is_visible, seq_lengths=(w.q_len, w.kv_len))


def _score_mod(inputs: Inputs, bias: Tensor | None) -> Callable[..., Tensor] | None:
    w = inputs.workload
    if w.softcap is None and not _has_head_bias(w):
        return None
    softcap, offset, radius, is_causal = w.softcap, w.q_offset, w.radius or 0, w.is_causal
    slopes, relative_bias = inputs.alibi_slopes, inputs.relative_bias

    def modified(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        distance = column - (row + offset if offset else row)
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if bias is not None:
            score = score + bias[head, row, column]
        if relative_bias is not None:
            score = score + relative_bias[head, distance.clamp(-radius, radius) + radius]
        if slopes is not None:
            score = score + slopes[head] * (distance if is_causal else -distance.abs())
        return score

    return modified


def flex_passes(inputs: Inputs, compiler: str = "inductor") -> TimedPasses:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    w, sinks = inputs.workload, inputs.sinks
    refuse({"dropout": w.dropout_p, "pages": w.page_size})
    bias = None if inputs.bias is None else as_leaf(inputs.bias[0], inputs)
    options: dict[str, Any] = {
        "score_mod": _score_mod(inputs, bias),
        "block_mask": _block_mask(inputs),
        "scale": w.scale,
        "enable_gqa": w.heads != w.kv_heads,
    }
    if w.radius is not None:
        # With its default tiles the gather from the table overflows an H100's shared memory.
        tiles = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")
        options["kernel_options"] = dict.fromkeys(tiles, 64) | {"num_warps": 4}

    if sinks is not None:
        options["return_aux"] = AuxRequest(lse=True)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        result: Any = flex_attention(query, key, value, **options)
        if sinks is None:
            return result
        out, extras = result
        share_of_keys = torch.sigmoid(extras.lse - sinks[:, None])
        return (out * share_of_keys[..., None]).to(out.dtype)

    compiled = torch.compile(attend, backend=compiler, dynamic=False, fullgraph=True)
    return TimedPasses(compiled, inputs, learned=[bias, inputs.relative_bias, sinks])
