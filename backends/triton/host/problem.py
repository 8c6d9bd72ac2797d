"""Turns a call into the kernels' Problem and Variant.

Lengths, head counts, causality and windows are run-time values, so changing them compiles nothing, but for
one more variant where they hide a key from every query.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import FP8_DTYPES, OPERAND_FIELDS
from attnx._core.device import Device
from attnx._core.dropout import keep_scale, keep_threshold
from attnx._core.scalars import Window
from attnx.backends.operands import HEAD_MULTIPLE, VECTOR_BYTES
from attnx.backends.triton.kernels.arguments import (
    MAX_ROW_STRIDE,
    OPEN_SIDE,
    TABLE_MARGIN,
    TERM_VECTOR,
    AlignedTerm,
    CacheScale,
    Operand,
    Problem,
    Term,
    Variant,
)
from attnx.backends.triton.runtime.plan import Buffer, LaunchPlan, Number, Tiles

# A Call whose tensors are Buffers and whose numbers are Slots.
PlannedCall = Any

_FP8_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_SMALLEST_UNIT = 2**-40  # a smaller scale is applied at once, since the scores' unit must be above 0


def as_operand(plan: LaunchPlan, x: Buffer, size: int, beside_fp8: bool = False) -> Buffer:
    """`x`, whose rows are `size` long, or a copy if the kernels could not load those in whole vectors."""
    width = size + -size % (VECTOR_BYTES if beside_fp8 else HEAD_MULTIPLE)
    shape = (*x.shape[:3], width)
    if width == size and plan.decide(
        _has_whole_vectors, *plan.strides_of(x), x.misalignment, x.dtype.itemsize
    ):
        return x._replace(shape=shape)
    return plan.apply(f"padded_{x}", _padded_copy, x, width, dtype=x.dtype, shape=shape)


def _has_whole_vectors(
    batch: int, head: int, row: int, column: int, misalignment: int, itemsize: int
) -> bool:
    return (
        column == 1
        and not ((batch | head | row) * itemsize | misalignment) % VECTOR_BYTES
        and row <= MAX_ROW_STRIDE
    )


def _padded_copy(x: Tensor, width: int) -> Tensor:
    copy = x.new_zeros((*x.shape[:3], width))
    copy[..., : x.shape[3]] = x
    return copy


def operand(plan: LaunchPlan, x: Buffer) -> Operand:
    return Operand(x._replace(dtype=torch.uint8) if x.dtype in FP8_DTYPES else x, *plan.strides_of(x)[:3])


def contiguous(plan: LaunchPlan, x: Buffer | None, dtype: torch.dtype | None = None) -> Buffer | None:
    """`x` without gaps, and in `dtype` if one is given."""
    if x is None or (x.strides is None and dtype in (None, x.dtype)):
        return x
    if dtype in (None, x.dtype):
        if plan.decide(_is_contiguous, *x.shape, *plan.strides_of(x)):
            return x._replace(strides=None)
        return plan.apply(f"dense_{x}", Tensor.contiguous, x, dtype=x.dtype, shape=x.shape)
    return plan.apply(f"dense_{x}", _contiguous_as, x, dtype, dtype=dtype or x.dtype, shape=x.shape)


def _is_contiguous(*sizes_and_strides: int) -> bool:
    rank, step = len(sizes_and_strides) // 2, 1
    for axis in reversed(range(rank)):
        if sizes_and_strides[axis] > 1 and sizes_and_strides[rank + axis] != step:
            return False
        step *= sizes_and_strides[axis]
    return True


def _contiguous_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous()


def as_bytes_if_bool(x: Buffer) -> Buffer:
    return x._replace(dtype=torch.uint8) if x.dtype == torch.bool else x


def term_strides(plan: LaunchPlan, x: Buffer) -> tuple[Number, ...]:
    names = " ".join(f"{x}.{axis}_stride" for axis in ("batch", "head", "row", "column"))
    return plan.compute(names, _broadcast_strides, *x.shape, *plan.strides_of(x))


def _term(plan: LaunchPlan, x: Buffer | None, batch: Number) -> tuple[Term | None, str]:
    """A mask or a bias as the kernels take it, and the name of its layout."""
    if x is None:
        return None, ""
    entry, head, row, column = term_strides(plan, x)
    is_bool = x.dtype == torch.bool
    layout = plan.decide(layout_name, entry, head, row, column, x.misalignment, is_bool, x.shape[3])
    is_grouped = plan.decide(_is_grouped, x.shape[0], batch)
    group = plan.compute(f"{x}.batch_group", operator.floordiv, batch, x.shape[0]) if is_grouped else None
    fields = (
        as_bytes_if_bool(x),
        entry,
        None if layout == "padding" else head,
        None if layout in ("padding", "keys") else row,
        None if layout in ("aligned", "rows") else column,
        group,
    )
    return (AlignedTerm if layout == "aligned" else Term)(*fields), layout


def _broadcast_strides(*sizes_and_strides: int) -> list[int]:
    return [sizes_and_strides[4 + i] if sizes_and_strides[i] > 1 else 0 for i in range(4)]


def layout_name(
    entry: int, head: int, row: int, column: int, misalignment: int, is_bool: bool, keys: int
) -> str:
    """The name of a term's layout, from its strides."""
    if row == 0:
        return "padding" if head == 0 and is_bool else "keys"
    if column != 1:
        return "strided"
    return "rows" if misalignment or (entry | head | row | keys) % TERM_VECTOR else "aligned"


def _is_grouped(entries: int, batch: int) -> bool:
    return 1 < entries < batch


def _extended_table(table: Tensor) -> Tensor:
    return torch.nn.functional.pad(table.float(), (TABLE_MARGIN, TABLE_MARGIN), mode="replicate").contiguous()


def _group_and_reach(
    heads: int, kv_heads: int, is_causal: bool, window: Window | None
) -> tuple[int, int, int]:
    left, right = window or (None, None)
    return (
        heads // kv_heads,
        OPEN_SIDE if left is None else left,
        0 if is_causal else OPEN_SIDE if right is None else right,
    )


def _dropout_numbers(dropout_p: float) -> tuple[int, float]:
    return keep_threshold(dropout_p), keep_scale(dropout_p)


def _as_float(plan: LaunchPlan, number: Number) -> Number:
    return (
        number
        if number is None or isinstance(number.example, float)
        else plan.compute(number.name, float, number)
    )


def _cache_scale(plan: LaunchPlan, call: PlannedCall, name: str) -> CacheScale | None:
    if call.key.dtype not in FP8_DTYPES:
        return None
    if isinstance(scale := call.scale_of(name), Buffer):
        return CacheScale(1.0, scale, plan.strides_of(scale)[0] if scale.shape else 0)
    return CacheScale(1.0 if scale is None else scale, None, 0)


def state_problem(
    plan: LaunchPlan, call: PlannedCall, device: Device, precision: str
) -> tuple[Problem, Variant]:
    """Describe a call whose query, key and value have been through `as_operand`."""
    (batch, heads, q_rows, _), (_, kv_heads, k_rows, _) = call.query.shape, call.key.shape
    if call.block_table is not None:
        k_rows = plan.compute("capacity", operator.mul, k_rows, call.block_table.shape[1])
    mask, mask_layout = _term(plan, call.attn_mask, batch)
    bias, bias_layout = _term(plan, call.bias, batch)
    if call.cu_seqlens_q is not None:
        batch = plan.compute("sequences", operator.sub, call.cu_seqlens_q.shape[0], 1)
    group, left, right = plan.compute(
        "group left right", _group_and_reach, heads, kv_heads, call.is_causal, call.window
    )
    offset, slopes, table = call.q_offset, call.alibi_slopes, call.relative_bias
    threshold = factor = radius = None
    if call.dropout_keys is not None:
        threshold, factor = plan.compute("keep_threshold keep_scale", _dropout_numbers, call.dropout_p)
    if table is not None:
        radius = plan.compute("radius", operator.floordiv, table.shape[1], 2)
        table = plan.apply("extended_table", _extended_table, table, dtype=torch.float32)
    problem = Problem(
        query=operand(plan, call.query),
        key=operand(plan, call.key),
        value=operand(plan, call.value),
        mask=mask,
        bias=bias,
        batch=batch,
        heads=heads,
        group=group,
        q_rows=q_rows,
        k_rows=k_rows,
        q_offset=None if isinstance(offset, Buffer) else offset,
        q_offsets=contiguous(plan, offset, torch.int64) if isinstance(offset, Buffer) else None,
        left=left,
        right=right,
        scale=_as_float(plan, call.scale),
        softcap=_as_float(plan, call.softcap),
        relative_bias=table,
        radius=radius,
        slopes=contiguous(plan, slopes, torch.float32),
        slopes_stride=None if slopes is None else heads if len(slopes.shape) == 2 else 0,
        sinks=contiguous(plan, call.sinks, torch.float32),
        dropout_keys=contiguous(plan, call.dropout_keys),
        keep_threshold=threshold,
        keep_scale=factor,
        cu_seqlens_q=call.cu_seqlens_q,
        cu_seqlens_k=call.cu_seqlens_k,
        cache_seqlens=call.cache_seqlens,
        block_table=call.block_table,
        pages=None if call.block_table is None else call.key.shape[0],
        k_scale=_cache_scale(plan, call, "key"),
        v_scale=_cache_scale(plan, call, "value"),
    )
    return problem, _variant(plan, call, problem, (mask_layout, bias_layout), device, precision)


def state_direction(plan: LaunchPlan, problem: Problem, direction: dict[str, Buffer]) -> Problem:
    """The problem with the tangents of its inputs in their place, and None for those that have none."""
    operands = {
        name: operand(plan, direction[name]) if name in direction else None for name in OPERAND_FIELDS
    }
    table = direction.get("relative_bias")
    return problem._replace(
        **operands,  # type: ignore[arg-type]
        mask=_term(plan, direction.get("attn_mask"), problem.batch)[0],
        bias=_term(plan, direction.get("bias"), problem.batch)[0],
        relative_bias=table and plan.apply("extended_tangent", _extended_table, table, dtype=torch.float32),
        slopes=contiguous(plan, direction.get("alibi_slopes"), torch.float32),
        sinks=contiguous(plan, direction.get("sinks"), torch.float32),
        mods=None,
        blocks=None,
    )


def _variant(
    plan: LaunchPlan,
    call: PlannedCall,
    problem: Problem,
    layouts: tuple[str, str],
    device: Device,
    precision: str,
) -> Variant:
    (mask_layout, bias_layout), head_size, value_size = layouts, call.query.shape[3], call.value.shape[3]
    has_bool_mask = call.attn_mask is not None and call.attn_mask.dtype == torch.bool
    has_float_mask = call.attn_mask is not None and not has_bool_mask
    adds_terms = call.bias is not None or call.relative_bias is not None or has_float_mask
    has_unseen_keys = _has_unseen_keys(plan, problem)
    is_half = call.query.dtype != torch.float32
    return Variant(
        head_size,
        *_panels(head_size),
        value_size,
        *_panels(value_size),
        is_half=is_half,
        # Six bfloat16 products carry float32's precision, at several times the speed of plain arithmetic.
        precision="ieee" if is_half or device.sm < 80 else "tf32" if precision == "tf32" else "bf16x6",
        has_ptx=device.kind == "cuda",
        natural_units=adds_terms or plan.decide(operator.lt, call.scale, _SMALLEST_UNIT),
        has_bias=call.bias is not None,
        has_bool_mask=has_bool_mask,
        has_float_mask=has_float_mask,
        mask_layout=mask_layout,
        mask_vector=TERM_VECTOR if mask_layout == "aligned" else 1,
        bias_vector=TERM_VECTOR if bias_layout == "aligned" else 1,
        aligned_term={mask_layout if has_float_mask else "": "attn_mask", bias_layout: "bias"}.get("aligned"),
        page_size=0 if call.block_table is None else plan.fix(call.key.shape[2])[0],
        has_unseen_keys=has_unseen_keys,
        may_hold_garbage=has_unseen_keys or has_ragged_keys(problem),
        returns_max=plan.decide(operator.truth, call.return_max),
        fp8_format=_FP8_FORMATS.get(call.key.dtype, ""),
        converts_e4m3=call.key.dtype is torch.float8_e4m3fn and device.sm >= 89,
    )


def with_values_in_keys(variant: Variant) -> Variant:
    """The variant that takes a tile's values from its keys. Their surplus columns are summed, and dropped."""
    rest = variant.head_rest if variant.value_size > variant.head_panel else 0
    return replace(variant, values_in_keys=True, value_panel=variant.head_panel, value_rest=rest)


def has_ragged_keys(problem: Problem) -> bool:
    """Whether the sequences may differ in their number of keys: under padding, packed or in a cache."""
    is_padded = problem.mask is not None and problem.mask.head_stride is None
    return is_padded or problem.cu_seqlens_k is not None or problem.cache_seqlens is not None


def _has_unseen_keys(plan: LaunchPlan, problem: Problem) -> bool:
    if problem.q_offsets is not None:
        return plan.decide(_has_closed_side, problem.left, problem.right)
    if problem.q_offset is None:  # the last query stands at the last key
        return plan.decide(_has_closed_side, problem.left, OPEN_SIDE)
    rows = problem.q_rows if problem.cu_seqlens_q is None else 0  # of the shortest sequence
    return plan.decide(_misses_an_end, problem.left, problem.right, problem.q_offset, rows, problem.k_rows)


def _has_closed_side(left: int, right: int) -> bool:
    return left < OPEN_SIDE or right < OPEN_SIDE


def _misses_an_end(left: int, right: int, offset: int, rows: int, keys: int) -> bool:
    # The first test ignores the window's width, so that a growing cache needs no second kernel midway.
    return (left < OPEN_SIDE and offset > 0) or rows + offset + right < keys


def for_tiles(variant: Variant, tiles: Tiles) -> Variant:
    """The variant for a kernel whose tiles may leave rows in memory, and cut them into strips."""
    if not tiles.chunk:
        return variant
    head, value = (_panels(-(-size // tiles.strips)) for size in (variant.head_size, variant.value_size))
    narrowed = replace(
        variant, head_panel=head[0], head_rest=head[1], value_panel=value[0], value_rest=value[1]
    )
    return replace(narrowed, chunk=tiles.chunk, strips=tiles.strips, values_in_keys=False)


def _panels(size: int) -> tuple[int, int]:
    """One or two powers of two that cover a head, so that 96 costs 64 + 32 and not 128."""
    whole = max(16, 1 << (size - 1).bit_length())
    rest = max(16, 1 << (size - whole // 2 - 1).bit_length())
    return (whole // 2, rest) if whole > 64 and rest < whole // 2 else (whole, 0)
