"""Turns the two halves of a float32 sum into the queries' gradient, in whose memory one of them lies."""

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Operand


@triton.jit
def join_halves(
    left: Operand,
    right: Operand,
    gradient: Operand,
    rows: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    in_left, in_right = row < rows, (row < rows) & (column < SIZE - WIDTH)
    first = tl.load(left.pointer + row * WIDTH + column, mask=in_left)
    second = tl.load(right.pointer + row * (SIZE // 2) + column, mask=in_right)
    tl.debug_barrier()  # the stores overwrite what other threads load
    tl.store(gradient.pointer + row * SIZE + column, first * scale, mask=in_left)
    tl.store(gradient.pointer + row * SIZE + WIDTH + column, second * scale, mask=in_right)
