"""The kernels before and after a backward that adds the queries' gradient into a float32 sum.

The sum has two halves, of which the right one lies in the gradient's own memory.
"""

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Operand, Problem
from attnx.backends.triton.kernels.backward import (
    Saved,
    find_stats,
    load_queries,
    store_record,
    store_sink_shares,
)
from attnx.backends.triton.kernels.forward import Results
from attnx.backends.triton.kernels.geometry import Schedule, find_sequence, locate
from attnx.backends.triton.kernels.scalar_functions import LOG2_E
from attnx.backends.triton.kernels.scores import row_index, score_unit
from attnx.backends.triton.kernels.softmax import RowStats

BLOCK = tl.constexpr(32)  # the sum has whole blocks of this many columns
ADDENDS = tl.constexpr(16)  # bfloat16s for each query
# Up to this exponent, adding a row's peak to the log of its total changes a weight by at most 2^-16.
_SMALL_PEAK = tl.constexpr(256.0)
_NO_WEIGHT = tl.constexpr(4096.0)  # a finite log of a total that leaves every weight 0, as under a huge sink


@triton.constexpr_function
def right_columns(size: int) -> int:
    """As many whole blocks of float32 as fit a row of the gradient."""
    return size // 2 // BLOCK.value * BLOCK.value


@triton.constexpr_function
def left_columns(size: int) -> int:
    return size + -size % BLOCK.value - right_columns(size)


@triton.jit
def in_sum_order(x: tl.tensor) -> tl.tensor:
    """The columns as the sum keeps them: in an order that a product is stored in without bank conflicts."""
    return x.reshape([x.shape[0], x.shape[1] // BLOCK, 4, 2, 4]).permute((0, 1, 3, 2, 4)).reshape(x.shape)


@triton.jit
def _in_head_order(block: tl.tensor) -> tl.tensor:
    return block.reshape([block.shape[0], 2, 4, 4]).permute((0, 2, 1, 3)).reshape(block.shape)


@triton.jit
def _zero_rows(half: Operand, rows: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr) -> None:
    """Zero this program's share of the memory, whichever queries it belongs to."""
    start = tl.program_id(0).to(tl.int64) * (ROWS * STRIDE)
    for i in tl.static_range(STRIDE // 4):
        places = start + i * ROWS * 4 + tl.arange(0, ROWS * 4)
        tl.store(half.pointer + places, 0.0, mask=places < rows.to(tl.int64) * STRIDE)


@triton.jit
def _store_addends(starts: tl.tensor, valid: tl.tensor, origin: tl.tensor, delta: tl.tensor) -> None:
    """Store minus `origin` in the first half of each row and minus `delta` in the second, in three terms.

    One more step of a product, with ones on the other side, adds a half to all the query's entries. That is
    quicker than it is for each thread to read the two numbers of its 16 queries from shared memory.
    """
    columns = tl.arange(0, ADDENDS)[None, :]
    term, rest = columns % (ADDENDS // 2), -tl.where(columns < ADDENDS // 2, origin, delta)
    for i in tl.static_range(2):
        rest = tl.where(term > i, rest - rest.to(tl.bfloat16).to(tl.float32), rest)
    tl.store(starts + columns, tl.where(term < 3, rest, 0.0), mask=valid)


@triton.jit
def prepare_sum(
    P: Problem,
    order: Schedule,
    saved: Saved,
    forward: Results,
    d_lse: tl.tensor,
    row_sums: tl.tensor,
    has_peaks: tl.tensor,
    addends: tl.tensor,
    left: Operand,
    right: Operand,
    all_rows: tl.tensor,
    V: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write the rows' records and any addends, and zero the sum.

    A small peak becomes part of `log_total`. If all are small, the backward need not read them.
    """
    number, head, tile = locate(P, order, tl.program_id(0), ROWS, False)
    seq, head, first = find_sequence(P, number, False), head.to(tl.int64), tile * ROWS
    rows = tl.arange(0, ROWS)[:, None]
    d_out = load_queries(P, V, saved, seq, head, first, ROWS, True)[1]
    stats, lse = find_stats(P, V, forward, d_out, d_lse, seq, head, first)
    _zero_rows(left, all_rows, ROWS, left_columns(V.head_size))
    if right_columns(V.head_size):
        _zero_rows(right, all_rows, ROWS, V.head_size // 2)

    exponent = stats.peak * (score_unit(P, V) * LOG2_E)
    is_small = tl.abs(exponent) < _SMALL_PEAK
    peak, log_total = tl.where(is_small, 0.0, stats.peak), stats.log_total + tl.where(is_small, exponent, 0.0)
    store_record(saved, seq, head, first, rows, RowStats(peak, log_total, stats.delta, stats.dropout_seed))
    tl.store(has_peaks + rows * 0, 1, mask=~is_small)
    index, valid = row_index(P, seq, head, first + rows), first + rows < seq.q_len
    if addends is not None:
        origin = tl.where(log_total > _NO_WEIGHT, _NO_WEIGHT, log_total) / (P.scale * LOG2_E)
        _store_addends(addends + index * ADDENDS, valid, tl.where(is_small, origin, 0.0), stats.delta)
    if P.sinks is not None:
        store_sink_shares(P, head, lse, stats.delta, row_sums + index, forward.stats_stride, valid)


@triton.jit
def join_halves(
    left: Operand,
    right: Operand,
    gradient: Operand,
    rows: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Turn the sum into the gradient. All three are taken as rows in the order of their memory."""
    LEFT: tl.constexpr = left_columns(SIZE)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, blocks = tl.arange(0, BLOCK)[None, :], ()
    for first in tl.static_range(0, SIZE, BLOCK):
        start = left.pointer + row * LEFT if first < LEFT else right.pointer + row * (SIZE // 2)
        blocks += (tl.load(start + first % LEFT + column, mask=row < rows),)
    tl.debug_barrier()  # the stores overwrite what other threads load
    for i in tl.static_range(len(blocks)):
        block = _in_head_order((blocks[i] * scale).to(gradient.pointer.dtype.element_ty))
        valid = (row < rows) & (column < SIZE - i * BLOCK)
        tl.store(gradient.pointer + row * SIZE + i * BLOCK + column, block, mask=valid)
