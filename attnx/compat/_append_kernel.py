"""The Triton kernel that checks a step's indices, rotates its queries and keys, and appends to the cache.

It compiles once for each choice of options, dtypes and head sizes, whatever the lengths and head counts.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnx._core.device import Device
from attnx.backends.operands import VECTOR_BYTES
from attnx.backends.triton.kernels.arguments import Operand
from attnx.backends.triton.kernels.geometry import clamp
from attnx.backends.triton.runtime.launch import launcher_for
from attnx.backends.triton.runtime.plan import Buffer, LaunchPlan, Tiles
from attnx.backends.triton.runtime.runner import PlanCache
from attnx.compat._cache import NewTokens, Step

_TILE_ELEMENTS = 1024  # 16 bytes of half precision for each of 128 threads; not tuned
_PAGES_AT_ONCE = tl.constexpr(128)


class UnalignedOperand(NamedTuple):
    pointer: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


class Matrix(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any  # 0 for a vector. Triton 3.6 cannot test a record for None if it holds a None.


class Sizes(NamedTuple):
    queries: Any  # of each sequence; 0 if they are not rotated
    new: Any
    tokens: Any  # the larger of the two
    query_heads: Any
    kv_heads: Any
    head_blocks: Any
    pages: Any
    page_size: Any
    room: Any  # the longest that a sequence may be before the step
    positions: Any  # the rows of the rotary tables


class Form(NamedTuple):
    """What the kernel is compiled for."""

    key_size: int
    value_size: int
    key_block: int
    value_block: int
    head_block: int
    pairs: int  # of columns that are rotated
    is_interleaved: bool
    query_advances: bool


@triton.jit
def _entry(vector: Matrix, sequence: tl.tensor) -> tl.tensor:
    return tl.load(vector.pointer + sequence * vector.row_stride).to(tl.int64)


@triton.jit
def _has_pages(table: Matrix, sequence: tl.tensor, length: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Whether each new token of the sequence has a page. `length` leaves room for them."""
    first = (length // sizes.page_size).to(tl.int32)
    end = ((length + sizes.new - 1) // sizes.page_size).to(tl.int32) + 1
    row = table.pointer + sequence * table.row_stride
    is_missing = tl.zeros((_PAGES_AT_ONCE,), tl.int32)
    for start in range(first, end, _PAGES_AT_ONCE):
        columns = (start + tl.arange(0, _PAGES_AT_ONCE)).to(tl.int64)
        pages = tl.load(row + columns * table.column_stride, mask=columns < end, other=0)
        is_missing |= ((pages < 0) | (pages >= sizes.pages)).to(tl.int32)
    return tl.max(is_missing) == 0


@triton.jit
def _starts(x: Operand, entry: tl.tensor, row: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The addresses of one token's heads, as a column."""
    return x.pointer + entry * x.batch_stride + row * x.row_stride + heads[:, None] * x.head_stride


@triton.jit
def _load_rotated(
    starts: tl.tensor, is_used: tl.tensor, cos: Matrix, sin: Matrix, position: tl.tensor, form: tl.constexpr
) -> tl.tensor:
    """The heads at `starts`, rotated in float32. The tables have dense rows, and one for `position`."""
    columns = tl.arange(0, form.key_block)[None, :]
    x = tl.load(starts + columns, mask=is_used & (columns < form.key_size), other=0.0)
    if form.is_interleaved:
        is_real = columns % 2 == 0
        pair = columns // 2
        partner = columns ^ 1
    else:
        is_real = columns < form.pairs
        pair = tl.where(is_real, columns, columns - form.pairs)
        partner = tl.where(is_real, columns + form.pairs, pair)
    turns = columns < 2 * form.pairs
    other = tl.load(starts + partner, mask=is_used & turns, other=0.0).to(tl.float32)
    cosine = tl.load(cos.pointer + position * cos.row_stride + pair, mask=turns, other=0.0).to(tl.float32)
    sine = tl.load(sin.pointer + position * sin.row_stride + pair, mask=turns, other=0.0).to(tl.float32)
    straight, crossed = x.to(tl.float32) * cosine, other * sine
    return tl.where(turns, tl.where(is_real, straight - crossed, straight + crossed).to(x.dtype), x)


@triton.jit
def append_kernel(
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
    query: Operand,
    rotated_query: Operand,
    cos: Matrix,
    sin: Matrix,
    lengths: Matrix,
    rows: Matrix,
    table: Matrix,
    padding: Matrix,
    common_length: tl.tensor,
    new_lengths: tl.tensor,
    clamped_rows: tl.tensor,
    clamped_padding: tl.tensor,
    soundness: tl.tensor,
    sizes: Sizes,
    form: tl.constexpr,
) -> None:
    """One program for each block of heads of each token. What the call lacks is None.

    Each program checks all of its sequence's indices, so that an unsound sequence writes no token at all.
    """
    program = tl.program_id(0)
    heads = (program % sizes.head_blocks * form.head_block + tl.arange(0, form.head_block)).to(tl.int64)
    token = (program // sizes.head_blocks % sizes.tokens).to(tl.int64)
    sequence = (program // sizes.head_blocks // sizes.tokens).to(tl.int64)
    is_first = program % (sizes.head_blocks * sizes.tokens) == 0

    if lengths is None:  # noqa: SIM108  (Triton must compile only one side)
        given_length = common_length.to(tl.int64)
    else:
        given_length = _entry(lengths, sequence)
    length = clamp(given_length, 0, sizes.room)
    is_sound = length == given_length
    if padding is not None:
        given_padding = _entry(padding, sequence)
        is_sound &= (given_padding >= 0) & (given_padding <= length)
        tl.store(clamped_padding + sequence, clamp(given_padding, 0, length).to(tl.int32), mask=is_first)
    if cos is not None:
        is_sound &= length + (sizes.tokens if form.query_advances else sizes.new) <= sizes.positions

    position = length + tl.minimum(token, sizes.new - 1)
    if table is not None:
        is_sound &= _has_pages(table, sequence, length, sizes)
        place = sequence * table.row_stride + position // sizes.page_size * table.column_stride
        page = clamp(tl.load(table.pointer + place).to(tl.int64), 0, sizes.pages - 1)
    elif rows is not None:
        given_row = _entry(rows, sequence)
        page = clamp(given_row, 0, sizes.pages - 1)
        is_sound &= page == given_row
        tl.store(clamped_rows + sequence, page.to(tl.int32), mask=is_first)
    else:
        page = sequence
    slot = position % sizes.page_size
    tl.store(new_lengths + sequence, (length + sizes.new).to(tl.int32), mask=is_first)
    tl.store(soundness + sequence, is_sound.to(tl.uint8), mask=is_first)

    columns = tl.arange(0, form.key_block)[None, :]
    is_column = columns < form.key_size
    writes = heads[:, None] < tl.where(is_sound & (token < sizes.new), sizes.kv_heads, 0)
    if cos is None:
        keys = tl.load(_starts(key, sequence, token, heads) + columns, mask=writes & is_column)
    else:
        last = sizes.positions - 1
        keys = _load_rotated(
            _starts(key, sequence, token, heads), writes, cos, sin, tl.minimum(position, last), form
        )
        is_query = heads[:, None] < tl.where(token < sizes.queries, sizes.query_heads, 0)
        query_position = tl.minimum(length + token if form.query_advances else length, last)
        queries = _load_rotated(
            _starts(query, sequence, token, heads), is_query, cos, sin, query_position, form
        )
        tl.store(_starts(rotated_query, sequence, token, heads) + columns, queries, mask=is_query & is_column)
    tl.store(_starts(key_cache, page, slot, heads) + columns, keys, mask=writes & is_column)

    value_columns = tl.arange(0, form.value_block)[None, :]
    is_value = writes & (value_columns < form.value_size)
    values = tl.load(_starts(value, sequence, token, heads) + value_columns, mask=is_value)
    tl.store(_starts(value_cache, page, slot, heads) + value_columns, values, mask=is_value)


def _operand(plan: LaunchPlan, x: Buffer | None) -> Operand | UnalignedOperand | None:
    """A tensor [B, tokens, H, size]. An Operand tells the compiler that it may move 16 bytes at a time."""
    if x is None:
        return None
    batch, row, head, _ = plan.strides_of(x)
    is_aligned = plan.decide(_is_aligned, batch, row, head, x.dtype.itemsize, x.misalignment)
    return (Operand if is_aligned else UnalignedOperand)(x, batch, head, row)


def _is_aligned(batch: int, row: int, head: int, itemsize: int, misalignment: int) -> bool:
    return not ((batch | row | head) * itemsize | misalignment) % VECTOR_BYTES


def _matrix(plan: LaunchPlan, x: Buffer | None) -> Matrix | None:
    if x is None:
        return None
    strides = plan.strides_of(x)
    return Matrix(x, strides[0], strides[1] if len(strides) == 2 else 0)


def _grid(
    batch: int, queries: int, new: int, query_heads: int, kv_heads: int, head_block: int
) -> tuple[int, int, int]:
    tokens, head_blocks = max(queries, new), -(-max(query_heads, kv_heads) // head_block)
    return tokens, head_blocks, batch * tokens * head_blocks


def _room(page_size: int, pages_each: int, new: int) -> int:
    return page_size * pages_each - new


def _write_plan(
    plan: LaunchPlan, _device: Device, names: tuple[str, ...], is_interleaved: bool, query_advances: bool
) -> None:
    """Plan the launch for the inputs in `names`. Its results are the query, if rotated, and four vectors."""
    given = dict(zip(names, plan.inputs, strict=True))
    key, value, key_cache, value_cache = plan.inputs[:4]
    query, cos, table = given.get("query"), given.get("cos"), given.get("table")
    batch, new, kv_heads, _ = key.shape
    pages, page_size = key_cache.shape[:2]
    queries, query_heads = (0, 0) if query is None else query.shape[1:3]
    positions, pairs = (0, 0) if cos is None else cos.shape

    key_size, value_size, pairs = plan.fix(key.shape[3], value.shape[3], pairs)
    key_block, value_block = triton.next_power_of_2(key_size), triton.next_power_of_2(value_size)
    head_block = max(_TILE_ELEMENTS // max(key_block, value_block), 1)
    form = Form(
        key_size, value_size, key_block, value_block, head_block, pairs, is_interleaved, query_advances
    )
    tokens, head_blocks, programs = plan.compute(
        "tokens head_blocks programs", _grid, batch, queries, new, query_heads, kv_heads, head_block
    )
    room = plan.compute("room", _room, page_size, 1 if table is None else table.shape[1], new)
    sizes = Sizes(queries, new, tokens, query_heads, kv_heads, head_blocks, pages, page_size, room, positions)

    rotated = None if query is None else plan.allocate("rotated_query", query.shape, query.dtype)
    new_lengths = plan.allocate("new_lengths", (batch,), torch.int32)
    rows = plan.allocate("clamped_rows", (batch, 1), torch.int32) if "rows" in given else None
    padding = plan.allocate("clamped_padding", (batch,), torch.int32) if "padding" in given else None
    soundness = plan.allocate("soundness", (batch,), torch.bool)
    arguments = (
        *(_operand(plan, x) for x in (key, value, key_cache, value_cache, query, rotated)),
        *(_matrix(plan, given.get(name)) for name in ("cos", "sin", "lengths", "rows", "table", "padding")),
        given.get("common_length"),
        *(new_lengths, rows, padding, soundness._replace(dtype=torch.uint8), sizes),
    )
    plan.launch(append_kernel, programs, Tiles(queries=1, keys=1, warps=4, stages=1), arguments, (form,))
    plan.results = rotated, new_lengths, rows, padding, soundness


PLANS = PlanCache(_write_plan)


def plan_inputs(step: Step, new: NewTokens) -> tuple[tuple[str, ...], Any, list[Tensor], tuple[int, ...]]:
    """The names, settings, tensors and numbers that `PLANS` takes."""
    cache, rotary = step.cache, new.rotary
    given = {"key": new.keys, "value": new.values, "key_cache": cache.keys, "value_cache": cache.values}
    if rotary is not None:
        given |= {"query": step.query, "cos": rotary.cos, "sin": rotary.sin}
    if cache.table is not None:
        given["rows" if cache.is_by_rows else "table"] = cache.table
    if step.padding is not None:
        given["padding"] = step.padding
    numbers: dict[str, int] = {}
    if isinstance(step.lengths, Tensor):
        given["lengths"] = step.lengths
    else:
        numbers["common_length"] = int(step.lengths)
    names = (*given, *numbers)
    flags = (False, False) if rotary is None else (rotary.is_interleaved, rotary.query_advances)
    return names, (names, *flags), list(given.values()), tuple(numbers.values())


def append(step: Step, new: NewTokens) -> tuple[Step, Tensor]:
    """The step after its new tokens are in the cache, and which of its sequences are sound."""
    names, settings, tensors, numbers = plan_inputs(step, new)
    run = PLANS.bind(launcher_for(step.query.device), names, settings, tensors, numbers)
    query, lengths, rows, padding, is_sound = run(*tensors)
    cache = step.cache if rows is None else step.cache._replace(table=rows)
    torch.autograd.graph.increment_version((cache.keys, cache.values))
    return Step(step.query if query is None else query, cache, lengths, padding), is_sound
