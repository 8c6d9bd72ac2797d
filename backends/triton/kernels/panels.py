"""Rows of queries, keys or values, held as a tuple of one or two panels whose widths are powers of two.

Heads too large for the registers are not held. Given a Variant with a `chunk`, rows stay in memory, and a
product of rows loads them a chunk of columns at a time. Sums over rows are then cut into `strips` of columns,
each with a program of its own, which computes the same scores as the others, and stores the same values for
each row, such as its lse.
"""

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Operand, Problem
from attnx.backends.triton.kernels.fp8 import from_fp8
from attnx.backends.triton.kernels.geometry import Sequence, key_entry, page_at
from attnx.backends.triton.kernels.scores import usable_keys


@triton.jit
def row_pointers(
    x: Operand, entry: tl.tensor, head: tl.tensor, first: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """`rows` count from `first` within one tile, so that 32 bits hold their offsets."""
    start = x.pointer + entry * x.batch_stride + head.to(tl.int64) * x.head_stride
    return start + first.to(tl.int64) * x.row_stride + rows * x.row_stride.to(tl.int32)


@triton.jit
def tile_program(V: tl.constexpr) -> tl.tensor:
    """The program's number, which all strips of a tile share."""
    return tl.program_id(0) if V.strips == 1 else tl.program_id(0) // V.strips


@triton.jit
def _strip_start(V: tl.constexpr, OF_VALUES: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = V.value_panel + V.value_rest if OF_VALUES else V.head_panel + V.head_rest
    return tl.program_id(0) % V.strips * WIDTH


@triton.jit
def _decoded(loaded: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return from_fp8(loaded, V) if loaded.dtype == tl.uint8 else loaded


@triton.jit
def _load_panel(
    pointers: tl.tensor, valid: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    columns = START + tl.arange(0, WIDTH)[None, :]
    if START + WIDTH > SIZE:
        panel = tl.load(
            pointers + columns, mask=columns < SIZE if valid is None else valid & (columns < SIZE), other=0
        )
    elif valid is not None:
        panel = tl.load(pointers + columns, mask=valid, other=0)
    else:
        panel = tl.load(pointers + columns)
    return panel


@triton.jit
def _load_columns(stored: tl.tuple, start: tl.tensor, WIDTH: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    pointers, valid, size = stored
    columns = start + tl.arange(0, WIDTH)[None, :]
    return _decoded(tl.load(pointers + columns, mask=valid & (columns < size), other=0), V)


@triton.jit
def load_rows(pointers: tl.tensor, valid: tl.tensor, V: tl.constexpr, OF_VALUES: tl.constexpr) -> tl.tuple:
    """Load from [rows, 1] pointers. Rows that are not `valid` read as zeros; None means that all are.

    Rows that stay in memory come as their pointers, their validity and their size.
    """
    SIZE: tl.constexpr = V.value_size if OF_VALUES else V.head_size
    WIDTH: tl.constexpr = V.value_panel if OF_VALUES else V.head_panel
    REST: tl.constexpr = V.value_rest if OF_VALUES else V.head_rest
    if V.chunk > 0:
        rows = (
            pointers,
            tl.full([1, 1], True, tl.int1) if valid is None else valid,
            tl.full([], SIZE, tl.int32),
        )
    else:
        rows = (_decoded(_load_panel(pointers, valid, 0, WIDTH, SIZE), V),)
        if REST > 0:
            rows = (rows[0], _decoded(_load_panel(pointers, valid, WIDTH, REST, SIZE), V))
    return rows


@triton.jit
def store_rows(
    pointers: tl.tensor, valid: tl.tensor, panels: tl.tuple, V: tl.constexpr, OF_VALUES: tl.constexpr
) -> None:
    SIZE: tl.constexpr = V.value_size if OF_VALUES else V.head_size
    for i in tl.static_range(len(panels)):
        columns = i * panels[0].shape[1] + tl.arange(0, panels[i].shape[1])[None, :]
        if V.strips > 1:
            columns += _strip_start(V, OF_VALUES)
        tl.store(pointers + columns, panels[i].to(pointers.dtype.element_ty), mask=valid & (columns < SIZE))


@triton.jit
def zero_rows(ROWS: tl.constexpr, V: tl.constexpr, OF_VALUES: tl.constexpr) -> tl.tuple:
    WIDTH: tl.constexpr = V.value_panel if OF_VALUES else V.head_panel
    REST: tl.constexpr = V.value_rest if OF_VALUES else V.head_rest
    panels = (tl.zeros([ROWS, WIDTH], tl.float32),)
    if REST > 0:
        panels = (panels[0], tl.zeros([ROWS, REST], tl.float32))
    return panels


@triton.jit
def scale_rows(panels: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return (panels[0] * factor,) if len(panels) == 1 else (panels[0] * factor, panels[1] * factor)


@triton.jit
def row_products(left: tl.tuple, right: tl.tuple, V: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """left @ right.T, plus `total` if there is one"""
    if V.chunk > 0:
        product = tl.zeros([left[0].shape[0], right[0].shape[0]], tl.float32) if total is None else total
        for step in range(tl.cdiv(left[2], V.chunk)):
            start = step * V.chunk
            chunks = _load_columns(left, start, V.chunk, V), _load_columns(right, start, V.chunk, V)
            product = tl.dot(
                chunks[0], tl.trans(chunks[1].to(chunks[0].dtype)), product, input_precision=V.precision
            )
    else:
        product = tl.dot(left[0], tl.trans(right[0]), total, input_precision=V.precision)
        if len(left) == 2:
            product = tl.dot(left[1], tl.trans(right[1]), product, input_precision=V.precision)
    return product


@triton.jit
def paired_products(left: tl.tuple, right: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """The product [rows, 1] of each row of `left` with the same row of `right`."""
    total = tl.zeros([left[0].shape[0], 1], tl.float32)
    if V.chunk > 0:
        for step in range(tl.cdiv(left[2], V.chunk)):
            start = step * V.chunk
            chunks = _load_columns(left, start, V.chunk, V), _load_columns(right, start, V.chunk, V)
            total += tl.sum(chunks[0].to(tl.float32) * chunks[1].to(tl.float32), 1)[:, None]
    else:
        for i in tl.static_range(len(left)):
            total += tl.sum(left[i].to(tl.float32) * right[i].to(tl.float32), 1)[:, None]
    return total


@triton.jit
def load_strip(rows: tl.tuple, V: tl.constexpr, OF_VALUES: tl.constexpr) -> tl.tuple:
    """This program's columns of rows that stay in memory."""
    WIDTH: tl.constexpr = V.value_panel if OF_VALUES else V.head_panel
    REST: tl.constexpr = V.value_rest if OF_VALUES else V.head_rest
    start = _strip_start(V, OF_VALUES)
    panels = (_load_columns(rows, start, WIDTH, V),)
    if REST > 0:
        panels = (panels[0], _load_columns(rows, start + WIDTH, REST, V))
    return panels


@triton.jit
def accumulate(
    sums: tl.tuple, weights: tl.tensor, rows: tl.tuple, V: tl.constexpr, OF_VALUES: tl.constexpr
) -> tl.tuple:
    """sums + weights @ rows, in this program's strip"""
    panels = load_strip(rows, V, OF_VALUES) if V.chunk > 0 else rows
    weights = weights.to(panels[0].dtype)
    result = (tl.dot(weights, panels[0], sums[0], input_precision=V.precision),)
    if len(panels) == 2:
        result = (result[0], tl.dot(weights, panels[1], sums[1], input_precision=V.precision))
    return result


@triton.jit
def load_keys(
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """A tile of keys and one of values, of a key head."""
    rows = tl.arange(0, KEYS)[:, None]
    return load_valid_keys(
        P, V, seq, head, first, rows, usable_keys(P, V, seq, first, rows) if EDGE else None
    )


@triton.jit
def load_valid_keys(
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
) -> tl.tuple:
    if P.block_table is None:
        entry, start = key_entry(P, seq), seq.k_start + first
    elif tl.constexpr(V.page_size) % rows.shape[0] == 0:  # one page holds the whole tile
        entry, start = page_at(P, V, seq, first, None).to(tl.int64), first % V.page_size
    else:
        entry = page_at(P, V, seq, first + rows, valid).to(tl.int64)
        start, rows = (first + rows) % V.page_size, 0
    keys = load_rows(row_pointers(P.key, entry, head, start, rows), valid, V, False)
    if V.values_in_keys:
        values = keys if V.value_rest > 0 else (keys[0],)
    else:
        values = load_rows(row_pointers(P.value, entry, head, start, rows), valid, V, True)
    return keys, values
