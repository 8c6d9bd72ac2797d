"""The float32 sum that becomes the queries' gradient, with half of it kept in that gradient's own memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnx._core.call import empty_like_heads
from attnx.backends.triton.planning import Plan, ceil_div
from attnx.backends.triton.problem import Operand, operand
from attnx.backends.triton.tiles import Tiles

_TILES = Tiles(queries=32, keys=0, warps=4, stages=1)


class SplitSum:
    """`halves` are the first `width` columns and the rest, which must be no more than `width`."""

    def __init__(self, query: Tensor, width: int) -> None:
        size = query.shape[3]
        self._gradient = empty_like_heads(query, size).zero_()
        # Stored like the gradient, so that both have their rows in the same order.
        left = empty_like_heads(query, 2 * width).zero_().view(torch.float32)
        self.halves = (left, self._gradient.view(torch.float32)[..., : size - width])

    def finish(self, plan: Plan) -> Tensor:
        left, right = self.halves
        rows, size = self._gradient.shape[:3].numel(), self._gradient.shape[3]
        arguments = (*map(operand, (left, right, self._gradient)), rows, plan.problem.scale)
        constants = (self._gradient.dtype, _TILES.queries, left.shape[3], size)
        plan.launch(join_halves, ceil_div(rows, _TILES.queries), _TILES, arguments, constants)
        return self._gradient


@triton.jit
def join_halves(
    left: Operand,
    right: Operand,
    gradient: Operand,
    rows: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,  # of the gradient, by which the launcher tells its kernels apart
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
