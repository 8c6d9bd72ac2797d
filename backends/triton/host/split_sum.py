"""The float32 sum that becomes the queries' gradient, with half of it kept in that gradient's own memory."""

import torch

from attnx.backends.triton.host.planner import Planner, ceil_div
from attnx.backends.triton.kernels.split_sum import join_halves
from attnx.backends.triton.runtime.plan import Buffer, Tiles

_TILES = Tiles(queries=32, keys=0, warps=4, stages=1)


class SplitSum:
    """The float32 sum of the queries' gradient, in two buffers, one of which is the gradient's own memory.

    `halves` are the first `width` columns and the rest, which must be no more than `width`.
    """

    def __init__(self, planner: Planner, width: int) -> None:
        query, size = planner.call.query, planner.variant.head_size
        self._planner = planner
        self._gradient = planner.like_heads("d_query", query, size, zeroed=True)
        # Stored like the gradient, so that both have their rows in the same order.
        left = planner.like_heads("d_query_left", query, width, torch.float32, zeroed=True)
        strides = planner.strides_like("d_query_right", query, size // 2)
        right = Buffer(self._gradient.tensor, torch.float32, (*query.shape[:3], size - width), strides)
        self.halves = (left, right)

    def finish(self) -> Buffer:
        planner, rows = self._planner, self._planner.all_rows
        arguments = (*map(planner.operand, (*self.halves, self._gradient)), rows, planner.problem.scale)
        constants = (_TILES.queries, self.halves[0].shape[3], self._gradient.shape[3])
        programs = planner.plan.compute("join_programs", ceil_div, rows, _TILES.queries)
        planner.plan.launch(join_halves, programs, _TILES, arguments, constants)
        return self._gradient
