"""A workload's tensors."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnx._api.positions import alibi_slopes
from attnx._tools.bench.workloads import MaskForm, Workload


@dataclass(frozen=True)
class Inputs:
    """Random tensors, the same for every contestant. What a training workload learns requires grad."""

    workload: Workload
    query: Tensor  # [B, H, L, D], stored as [B, L, H, D], like the next three
    key: Tensor  # paged: [pages, Hkv, page size, D]
    value: Tensor
    d_out: Tensor
    key_counts: Tensor  # int32 [sequences]
    offsets: Tensor  # int32 [sequences + 1]: their running sum
    padding: Tensor | None  # bool [B, 1, 1, S]
    block_table: Tensor | None
    bias: Tensor | None
    relative_bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    respelled_padding: Tensor | None  # the padding in the workload's mask form, if that is another

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def attn_mask(self) -> Tensor | None:
        if self.workload.mask_form is MaskForm.BIAS:
            return self.bias
        return self.padding if self.respelled_padding is None else self.respelled_padding

    def clone(self) -> "Inputs":
        """The same values and strides in memory of their own, as leaves."""
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        clones: dict[str, Any] = {
            name: x.detach().clone().requires_grad_(x.requires_grad) for name, x in tensors.items()
        }
        return replace(self, **clones)

    def options(self) -> dict[str, Any]:
        """The keywords that all three of attnx's calls take."""
        scalars = {name: getattr(self.workload, name) for name in ("is_causal", "window", "scale", "softcap")}
        return scalars | {name: getattr(self, name) for name in ("relative_bias", "alibi_slopes", "sinks")}

    def torch_options(self) -> dict[str, Any]:
        """The keywords that torch's scaled_dot_product_attention has too."""
        w = self.workload
        return {
            "attn_mask": self.attn_mask,
            "dropout_p": w.dropout_p,
            "is_causal": w.is_causal and not w.mask_form.is_dense,
            "scale": w.scale,
            "enable_gqa": w.heads != w.kv_heads,
        }

    def dense_options(self) -> dict[str, Any]:
        """The keywords of scaled_dot_product_attention."""
        w = self.workload
        bias = None if w.mask_form is MaskForm.BIAS else self.bias
        return self.options() | self.torch_options() | {"bias": bias, "q_offset": w.q_offset}


def make_inputs(workload: Workload, device: torch.device | str) -> Inputs:
    w, device = workload, torch.device(device)
    has_data = device.type != "meta"
    generator = torch.Generator(device).manual_seed(0) if has_data else None

    def normal(*shape: int) -> Tensor:
        if not has_data:  # randn would take seconds to import torch's compiler
            return torch.empty(shape, dtype=w.dtype, device=device)
        return torch.randn(shape, dtype=w.dtype, device=device, generator=generator)

    def by_heads(batch: int, heads: int, length: int, size: int) -> Tensor:
        return normal(batch, length, heads, size).transpose(1, 2)

    def learned(tensor: Tensor) -> Tensor:
        return tensor.requires_grad_(w.trains)

    # Without data, nothing may take a Python step for each sequence or head: there can be billions.
    if has_data or w.documents is not None:
        counts = w.key_counts()
        key_counts = torch.tensor(counts, dtype=torch.int32, device=device)
        offsets = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
    else:
        key_counts, offsets = (torch.empty(w.batch + n, dtype=torch.int32, device=device) for n in (0, 1))
    slopes = None
    if w.alibi:
        slopes = alibi_slopes(w.heads, device=device) if has_data else normal(w.heads).float()
    block_table, key_shape = None, (w.batch, w.kv_heads, w.kv_len)
    if w.page_size is not None:
        block_table = _scattered_pages(w.key_counts(), w.kv_len, w.page_size)
        key_shape = (int(block_table.max()) + 1, w.kv_heads, w.page_size)
    padding = torch.arange(w.kv_len, device=device) < key_counts.view(-1, 1, 1, 1) if w.padding else None
    return Inputs(
        workload=w,
        query=learned(by_heads(w.batch, w.heads, w.q_len, w.head_size)),
        key=learned(by_heads(*key_shape, w.head_size)),
        value=learned(by_heads(*key_shape, w.value_size)),
        d_out=by_heads(w.batch, w.heads, w.q_len, w.value_size),
        key_counts=key_counts,
        offsets=offsets,
        padding=padding,
        block_table=None if block_table is None else block_table.to(device),
        bias=learned(normal(1, w.heads, w.q_len, w.kv_len)) if w.bias else None,
        # In float32, as attnx.t5_relative_bias gives it.
        relative_bias=None if w.radius is None else learned(normal(w.heads, 2 * w.radius + 1).float()),
        alibi_slopes=slopes,
        sinks=learned(normal(w.heads)) if w.sinks else None,
        respelled_padding=None if padding is None else _respelled(padding, w),
    )


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _respelled(padding: Tensor, w: Workload) -> Tensor | None:
    if w.mask_form is MaskForm.KEY_BOOL:
        return None
    visible = padding
    if w.mask_form.is_dense:
        visible = padding.repeat(1, 1, w.q_len, 1)
        if w.is_causal:
            visible = visible.tril(w.q_offset)
    return visible if w.mask_form is MaskForm.DENSE_BOOL else additive(visible, w.dtype)


def _scattered_pages(key_counts: list[int], capacity: int, page_size: int) -> Tensor:
    """A block table whose pages lie in no order, as in a server that has run for a while."""
    in_use = torch.arange(0, capacity, page_size) < torch.tensor(key_counts)[:, None]
    pages = torch.randperm(int(in_use.sum()), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    return torch.zeros(in_use.shape, dtype=torch.int32).masked_scatter(in_use, pages)
