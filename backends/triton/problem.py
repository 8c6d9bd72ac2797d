"""A call as the kernels take it: run-time values in a Problem, compile-time ones in a Variant.

Lengths, head counts, causality and windows are run-time values, so changing them compiles nothing.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.device import Device
from attnx._core.dropout import keep_scale, keep_threshold

OPEN_SIDE = 2**30  # a window side that hides nothing
# The relative bias is extended by its end values, so that a kernel clamps once a tile, not once an entry.
LARGEST_TILE = 256
TABLE_MARGIN = 2 * LARGEST_TILE
MAX_ROW_STRIDE = 2**31 // LARGEST_TILE - 1
TERM_VECTOR = 8  # entries of an aligned mask or bias that one load takes

# Fields are tensors and numbers on the host, and pointers and scalars inside a kernel. None is compiled in.


class Operand(NamedTuple):
    """[B, H, rows, size], with contiguous rows that start on 16 bytes, at most MAX_ROW_STRIDE apart."""

    pointer: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


class Term(NamedTuple):
    """A mask or a bias. A stride is 0 where it broadcasts."""

    pointer: Any
    batch_stride: Any
    head_stride: Any  # None for key padding
    row_stride: Any  # None if all rows are the same
    column_stride: Any  # None if 1
    batch_group: Any  # how many batch entries share one of its own; None if one or all


class AlignedTerm(Term):
    """A Term whose rows start on 16 bytes and hold whole vectors."""


class Problem(NamedTuple):
    query: Any
    key: Any
    value: Any
    mask: Any
    bias: Any
    batch: Any  # sequences
    heads: Any
    group: Any  # query heads for each key head
    q_rows: Any
    k_rows: Any
    q_offset: Any  # None: bottom-right, or given by q_offsets
    q_offsets: Any
    left: Any
    right: Any
    scale: Any
    softcap: Any
    relative_bias: Any  # float32 [H, 2 * (radius + TABLE_MARGIN) + 1]
    radius: Any
    slopes: Any
    slopes_stride: Any
    sinks: Any
    dropout_keys: Any
    keep_threshold: Any
    keep_scale: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    cache_seqlens: Any
    block_table: Any
    pages: Any


@dataclass(frozen=True, eq=False)
class Variant:
    """What a kernel is compiled for, besides which fields of the Problem are None. Instances are interned."""

    dtype: torch.dtype
    head_size: int
    value_size: int
    # The terms are added in the formula's own units. Without any, scores stay unscaled until the exponent.
    natural_units: bool
    precision: str  # of a float32 product
    has_ptx: bool
    mask_dtype: torch.dtype | None
    mask_layout: str  # "", "padding", "keys", "aligned", "rows" or "strided"
    bias_dtype: torch.dtype | None
    bias_layout: str
    grouped_terms: tuple[bool, ...]
    page_size: int
    may_hold_garbage: bool  # in rows of keys and values that are hidden from every query

    def __post_init__(self) -> None:
        # Plain attributes, since a kernel can read those but call no method.
        derived = {
            "head_panel": _panels(self.head_size)[0],
            "head_rest": _panels(self.head_size)[1],
            "value_panel": _panels(self.value_size)[0],
            "value_rest": _panels(self.value_size)[1],
            "mask_vector": TERM_VECTOR if self.mask_layout == "aligned" else 1,
            "bias_vector": TERM_VECTOR if self.bias_layout == "aligned" else 1,
            "aligned_term": {self.mask_layout: "attn_mask", self.bias_layout: "bias"}.get("aligned"),
            "is_half": self.dtype != torch.float32,
            "has_bias": self.bias_dtype is not None,
            "has_bool_mask": self.mask_dtype == torch.bool,
            "has_float_mask": self.mask_dtype not in (None, torch.bool),
        }
        self.__dict__.update(derived)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # tells type checkers of the derived attributes


_intern_variant = functools.cache(Variant)


def _panels(size: int) -> tuple[int, int]:
    """One or two powers of two that cover a head, so that 96 costs 64 + 32 and not 128."""
    whole = max(16, 1 << (size - 1).bit_length())
    rest = max(16, 1 << (size - whole // 2 - 1).bit_length())
    return (whole // 2, rest) if whole > 64 and rest < whole // 2 else (whole, 0)


def operand(tensor: Tensor) -> Operand:
    return Operand(tensor, *tensor.stride()[:3])


def _term(tensor: Tensor | None, batch: int, keys: int) -> tuple[Term | None, str]:
    if tensor is None:
        return None, ""
    sizes = tensor.shape
    entry, head, row, column = (s if size > 1 else 0 for size, s in zip(sizes, tensor.stride(), strict=True))
    group = batch // sizes[0] if 1 < sizes[0] < batch else None
    data = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
    if row == 0 and head == 0 and tensor.dtype == torch.bool:
        return Term(data, entry, None, None, column, group), "padding"
    if row == 0:
        return Term(data, entry, head, None, column, group), "keys"
    if column != 1:
        return Term(data, entry, head, row, column, group), "strided"
    if (entry | head | row | keys) % TERM_VECTOR == 0 and tensor.data_ptr() % 16 == 0:
        return AlignedTerm(data, entry, head, row, None, group), "aligned"
    return Term(data, entry, head, row, None, group), "rows"


def _as_float32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def _extended_table(table: Tensor | None) -> Tensor | None:
    if table is None:
        return None
    return torch.nn.functional.pad(table.float(), (TABLE_MARGIN, TABLE_MARGIN), mode="replicate").contiguous()


def _precision(dtype: torch.dtype, device: Device) -> str:
    """Six bfloat16 products carry float32's precision, at several times the speed of plain arithmetic."""
    if dtype != torch.float32 or device.sm < 80:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"


def state_problem(call: Call, device: Device) -> tuple[Problem, Variant]:
    """Describe a call whose query, key and value already meet Operand's terms."""
    batch, heads, q_rows, head_size = call.query.shape
    k_rows = call.key_capacity
    mask, mask_layout = _term(call.attn_mask, batch, k_rows)
    bias, bias_layout = _term(call.bias, batch, k_rows)
    left, right = call.reach
    offset, slopes, table = call.q_offset, call.alibi_slopes, call.block_table
    has_dropout = call.dropout_keys is not None
    problem = Problem(
        query=operand(call.query),
        key=operand(call.key),
        value=operand(call.value),
        mask=mask,
        bias=bias,
        batch=call.sequences,
        heads=heads,
        group=heads // call.key.shape[1],
        q_rows=q_rows,
        k_rows=k_rows,
        q_offset=None if isinstance(offset, Tensor) else offset,
        q_offsets=offset.long().contiguous() if isinstance(offset, Tensor) else None,
        left=OPEN_SIDE if left is None else left,
        right=OPEN_SIDE if right is None else right,
        scale=float(call.scale),
        softcap=None if call.softcap is None else float(call.softcap),
        relative_bias=_extended_table(call.relative_bias),
        radius=None if call.relative_bias is None else call.relative_bias.shape[1] // 2,
        slopes=_as_float32(slopes),
        slopes_stride=None if slopes is None else heads * (slopes.dim() - 1),
        sinks=_as_float32(call.sinks),
        dropout_keys=None if call.dropout_keys is None else call.dropout_keys.contiguous(),
        keep_threshold=keep_threshold(call.dropout_p) if has_dropout else None,
        keep_scale=float(keep_scale(call.dropout_p)) if has_dropout else None,
        cu_seqlens_q=call.cu_seqlens_q,
        cu_seqlens_k=call.cu_seqlens_k,
        cache_seqlens=call.cache_seqlens,
        block_table=table,
        pages=None if table is None else call.key.shape[0],
    )
    mask_dtype = None if call.attn_mask is None else call.attn_mask.dtype
    adds_terms = bias is not None or call.relative_bias is not None or mask_dtype not in (None, torch.bool)
    variant = _intern_variant(
        call.query.dtype,
        head_size,
        call.value.shape[3],
        adds_terms or call.scale < 2**-40,
        _precision(call.query.dtype, device),
        device.kind == "cuda",
        mask_dtype,
        mask_layout,
        None if call.bias is None else call.bias.dtype,
        bias_layout,
        tuple([term is not None and term.batch_group is not None for term in (mask, bias)]),
        0 if table is None else call.key.shape[2],
        mask_layout == "padding" or call.cu_seqlens_k is not None or call.cache_seqlens is not None,
    )
    return problem, variant
