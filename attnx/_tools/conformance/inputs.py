"""Makes a case's tensors, the same on every machine."""

import itertools
from typing import Any

import torch
from torch import Tensor

from attnx._api.positions import alibi_slopes
from attnx._core.call import DIFFERENTIABLE_FIELDS
from attnx._tools.conformance.captures import Captures
from attnx._tools.conformance.case import Case, Layout
from attnx._tools.conformance.problem import CaseProblem

_GARBAGE_PAGES = (-1, 2**31 - 1, -(2**31), 123456)


def lay_out(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor with other strides. "shared" and "constant" repeat some of its values to get them."""
    if layout == "constant":
        return tensor.flatten()[0].expand(tensor.shape)
    if layout == "shared" and tensor.dim() > 2:
        return tensor[..., :1, :, :].contiguous().expand(tensor.shape)
    if layout == "swapped" and tensor.dim() > 2:
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
    if layout == "columns" and tensor.dim() > 1:
        return tensor.mT.contiguous().mT
    gap = torch.nan if tensor.is_floating_point() else True
    if layout == "misaligned":
        return tensor.new_full((tensor.numel() + 1,), gap)[1:].view(tensor.shape).copy_(tensor)
    if layout in ("odd", "sliced"):
        size = tensor.shape[-1]
        width = (size + 1) | 1 if layout == "odd" else 3 * size
        return tensor.new_full((*tensor.shape[:-1], width), gap)[..., :size].copy_(tensor)
    return tensor.contiguous()


def build(case: Case, device: torch.device) -> CaseProblem:
    """The case's call, sized for the device."""
    case = case.sized_for(device)
    maker = _Maker(case, device)
    arguments = {"dense": maker.dense, "packed": maker.packed, "cached": maker.cached}[case.call]()
    arguments.update(maker.shared_options(), **maker.functions())
    kv_layout = case.kv_layout or case.layout
    layouts = {"query": case.layout, "key": kv_layout, "value": kv_layout}
    for name in DIFFERENTIABLE_FIELDS:
        if name in arguments:
            arguments[name] = maker.place(arguments[name], layouts.get(name, case.term_layout))
    if case.values_in_keys:
        arguments["value"] = arguments["key"][..., : case.value_size]
    gradients = () if case.call == "cached" else case.gradients
    return CaseProblem(arguments, gradients, maker.own_layout(case.d_out_layout), case.derivative)


class _Maker:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.generator = torch.Generator().manual_seed(case.seed)
        self.kv_heads = case.kv_heads or case.heads
        self.term_dtype = case.term_dtype or case.dtype
        self.batch = (len(case.q_lengths or case.kv_lengths) or case.batch, *filter(None, [case.rows]))

    def own_layout(self, layout: Layout) -> Layout:
        """The layout for this call. Packed tensors are [tokens, H, D] already, so two names trade places."""
        traded: dict[Layout, Layout] = {"swapped": "contiguous", "contiguous": "swapped"}
        return traded.get(layout, layout) if self.case.call == "packed" else layout

    def place(self, tensor: Tensor, layout: Layout) -> Tensor:
        return lay_out(tensor.to(self.device), self.own_layout(layout) if tensor.dim() == 3 else layout)

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype, spread: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * spread).to(dtype)

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def integers(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def operands(self, q_rows: tuple[int, ...], kv_rows: tuple[int, ...]) -> dict[str, Any]:
        case = self.case
        return {
            "query": self.normal((*q_rows, case.head_size), case.dtype, case.spread),
            "key": self.normal((*kv_rows, case.head_size), case.dtype, case.spread),
            "value": self.normal((*kv_rows, case.value_size or case.head_size), case.dtype),
        }

    def reach(self, queries: int, offset: int, keys: int) -> tuple[Tensor, Tensor]:
        """Which of a sequence's keys lie behind the window of every query, and which ahead of all."""
        left, right = self.case.window or (None, None)
        right = 0 if self.case.is_causal else right
        positions = torch.arange(keys)
        is_behind = positions < (0 if left is None else offset - left)
        is_ahead = positions >= (keys if right is None else offset + queries + right)
        return is_behind, is_ahead | (queries == 0)

    def spoil_out_of_reach(self, keys: tuple[Tensor, Tensor], queries: int, offset: int) -> None:
        """Write the case's NaN or inf into one sequence's keys and values, each [..., length, size]."""
        if self.case.out_of_reach is not None:
            is_behind, is_ahead = self.reach(queries, offset, keys[0].shape[-2])
            for x in keys:
                x[..., is_behind | is_ahead, :] = float(self.case.out_of_reach)

    def shared_options(self) -> dict[str, Any]:
        case = self.case
        plain = ("scale", "is_causal", "window", "softcap", "return_lse", "deterministic")
        options = {name: getattr(case, name) for name in plain}
        if case.dropout_p:
            options["dropout_p"] = case.dropout_p
        if case.return_max:
            options["return_max"] = True
        if case.alibi:
            # Steeper than the standard slopes, which hardly show with two heads and short sequences.
            shape = (*self.batch, case.heads) if case.alibi == "BH" else (case.heads,)
            options["alibi_slopes"] = alibi_slopes(case.heads).sqrt() * (0.5 + self.uniform(shape))
        for name in case.per_head_names:
            options[name] = self.normal((case.heads,), self.term_dtype) + 2
        if case.relative_reach is not None:
            options["relative_bias"] = self.normal((case.heads, 2 * case.relative_reach + 1), self.term_dtype)
        return options

    def functions(self) -> dict[str, Any]:
        """The score function, the mask function, all that they capture, and the block mask."""
        case = self.case
        if not (case.score_mod or case.mask_mod or case.blocks):
            return {}
        captures = Captures(case, self.generator, self.device)
        return {
            "score_mod": case.score_mod,
            "mask_mod": case.mask_mod,
            "block_mask": case.blocks and captures.block_mask(case.blocks),
            **captures.of(case.score_mod),
            **captures.of(case.mask_mod),
        }

    def dense(self) -> dict[str, Any]:
        case = self.case
        keys = case.q_len if case.kv_len is None else case.kv_len
        sizes = {"B": case.batch, "N": case.rows or 1, "H": case.heads, "L": case.q_len, "S": keys, "1": 1}
        arguments = self.operands((*self.batch, case.heads, case.q_len), (*self.batch, self.kv_heads, keys))
        if isinstance(case.q_offset, tuple):
            arguments["q_offset"] = self.integers(case.q_offset)
        else:
            arguments["q_offset"] = keys - case.q_len if case.q_offset == "bottom_right" else case.q_offset
        for entry, offset in enumerate(torch.as_tensor(arguments["q_offset"]).expand(case.batch).tolist()):
            self.spoil_out_of_reach((arguments["key"][entry], arguments["value"][entry]), case.q_len, offset)
        if case.bias:
            arguments["bias"] = self.normal(tuple(sizes[letter] for letter in case.bias), self.term_dtype)
        if case.mask:
            arguments["attn_mask"] = mask = self.mask(tuple(sizes[letter] for letter in case.mask))
            for name in ("key", "value") if case.nan_padding else ():
                arguments[name] = arguments[name].masked_fill(~mask.mT, torch.nan)
        return arguments

    def mask(self, shape: tuple[int, ...]) -> Tensor:
        kind, keys = self.case.mask_kind, shape[-1]
        if kind == "float":
            hidden = self.uniform(shape) < 0.2
            return self.normal(shape, self.term_dtype).masked_fill(hidden, -torch.inf)
        if kind == "random":
            return self.uniform(shape) < 0.7
        if kind == "blocks":  # whole tiles are hidden or visible, and some rows see nothing
            rows, columns = (torch.arange(size) * 2 // size for size in shape[-2:])
            corners = torch.arange(torch.Size(shape[:-2]).numel()).view(*shape[:-2], 1, 1)
            return (rows[:, None] * 2 + columns + corners) % 4 < 2
        entries = torch.Size(shape[:-1]).numel()
        share = torch.tensor([0.3, 1.0, 0.0, 0.8]).repeat(entries)[:entries].view(*shape[:-1], 1)
        place = (torch.arange(keys) + 0.5) / keys
        if kind == "holes":
            return ((place - 0.5).abs() > (1 - share) / 2) & (self.uniform(shape) < 0.9)
        return place < share if kind == "right" else place > 1 - share

    def packed(self) -> dict[str, Any]:
        case = self.case
        q_lengths, kv_lengths = case.q_lengths, case.kv_lengths or case.q_lengths
        q_rows, kv_rows = (sum(lengths) + case.spare for lengths in (q_lengths, kv_lengths))
        operands = self.operands((q_rows, case.heads), (kv_rows, self.kv_heads))
        for rows in operands.values() if case.nan_padding else ():
            rows[len(rows) - case.spare :] = torch.nan
        keys, values = (
            operands[x].transpose(0, 1).split([*kv_lengths, case.spare], 1) for x in ("key", "value")
        )
        for queries, key, value in zip(q_lengths, keys, values, strict=False):
            self.spoil_out_of_reach((key, value), queries, key.shape[1] - queries)
        return {
            **operands,
            "cu_seqlens_q": self.integers([0, *itertools.accumulate(q_lengths)]),
            "cu_seqlens_k": self.integers([0, *itertools.accumulate(kv_lengths)]),
            "max_seqlen_q": max(q_lengths),
            "max_seqlen_k": max(kv_lengths),
        }

    def cached(self) -> dict[str, Any]:
        case, (batch,) = self.case, self.batch
        page_size = case.page_size or 1
        capacity = -(-(max(case.kv_lengths) + case.spare) // page_size) * page_size
        rows = (
            (sum(case.q_lengths) + case.spare, case.heads)
            if case.q_lengths
            else (batch, case.heads, case.q_len)
        )
        arguments = self.operands(rows, (batch, self.kv_heads, capacity))
        is_unused = torch.arange(capacity) >= torch.tensor(case.kv_lengths)[:, None]
        for name in ("key", "value"):
            arguments[name].masked_fill_(is_unused[:, None, :, None], torch.nan)
        q_lengths = case.q_lengths or (case.q_len,) * batch
        places = [(queries, keys - queries) for queries, keys in zip(q_lengths, case.kv_lengths, strict=True)]
        for entry, place in enumerate(places):
            self.spoil_out_of_reach((arguments["key"][entry], arguments["value"][entry]), *place)
        if case.page_size:
            is_free = is_unused[:, ::page_size]
            if case.wild_pages:
                is_behind = torch.stack([self.reach(*place, capacity)[0] for place in places])
                is_free = is_free | is_behind[:, page_size - 1 :: page_size]
            table = torch.randperm(batch * capacity // page_size, generator=self.generator)
            for name in ("key", "value"):
                pages = arguments[name].unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1)
                arguments[name] = pages[table.argsort()]
            garbage = torch.tensor(_GARBAGE_PAGES)[table % len(_GARBAGE_PAGES)]
            table = torch.where(is_free.flatten(), garbage, table)
            arguments["block_table"] = self.integers(table.view(batch, -1))
        if case.q_lengths:
            arguments["cu_seqlens_q"] = self.integers([0, *itertools.accumulate(case.q_lengths)])
            arguments["max_seqlen_q"] = max(case.q_lengths)
        if case.cache_dtype is not None:
            arguments |= self.quantised(arguments["key"], "key") | self.quantised(arguments["value"], "value")
        return {**arguments, "cache_seqlens": self.integers(case.kv_lengths)}

    def quantised(self, cache: Tensor, name: str) -> dict[str, Any]:
        """The cache of this name in fp8, and its scale."""
        kind, dtype = self.case.cache_scales, self.case.cache_dtype
        if kind is None:
            return {name: cache.to(dtype)}
        scale = 0.02 + self.uniform((self.kv_heads,) if kind == "K" else ())
        stored = (cache / scale[..., None, None]).to(dtype)
        return {name: stored, f"{name[0]}_scale": float(scale) if kind == "number" else scale.to(self.device)}
