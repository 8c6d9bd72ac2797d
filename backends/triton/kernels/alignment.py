"""Copies a mask or a bias into rows that hold whole vectors, which the attention kernels load much faster."""

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import TERM_VECTOR, Term
from attnx.backends.triton.kernels.scores import term_width

_VECTOR = tl.constexpr(TERM_VECTOR)


@triton.jit
def align_rows(
    term: Term,
    copy: Term,
    heads: tl.tensor,
    height: tl.tensor,
    keys: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The kernel. One program copies a tile, and fills up its rows with zeros."""
    program, across, down = tl.program_id(0), tl.cdiv(keys, COLUMNS), tl.cdiv(height, ROWS)
    plane = program // (across * down)
    entry, head = (plane // heads).to(tl.int64), (plane % heads).to(tl.int64)
    rows = (program // across % down * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source = term.pointer + entry * term.batch_stride + head * term.head_stride + rows * term.row_stride
    target = copy.pointer + entry * copy.batch_stride + head * copy.head_stride + rows * copy.row_stride
    values = tl.load(source + columns, mask=(rows < height) & (columns < keys), other=0)
    tl.store(target + columns, values, mask=(rows < height) & (columns < term_width(keys, _VECTOR)))
