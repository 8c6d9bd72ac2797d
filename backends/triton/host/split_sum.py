"""The float32 sum that becomes the queries' gradient, with half of it kept in that gradient's own memory."""

import torch

from attnx.backends.triton.host.backward import RowPass
from attnx.backends.triton.host.forward import as_results
from attnx.backends.triton.host.planner import Planner, ceil_div
from attnx.backends.triton.kernels.split_sum import (
    ADDENDS,
    join_halves,
    left_columns,
    prepare_sum,
    right_columns,
)
from attnx.backends.triton.runtime.plan import Buffer, Tiles

_PREPARING = Tiles(queries=32, keys=0, warps=4, stages=1)
_JOINING = Tiles(queries=16, keys=0, warps=2, stages=1)


class SplitSum:
    """The float32 sum of the queries' gradient, in two `halves`, one in the gradient's own memory."""

    def __init__(self, planner: Planner) -> None:
        query, size = planner.call.query, planner.variant.head_size
        self._planner = planner
        self._gradient = planner.like_heads("d_query", query, size)
        # Stored like the gradient, so that both have their rows in the same order.
        left = planner.like_heads("d_query_left", query, left_columns(size), torch.float32)
        strides = planner.strides_like("d_query_right", query, size // 2)
        right = Buffer(self._gradient.tensor, torch.float32, (*query.shape[:3], right_columns(size)), strides)
        self.halves = (left, right if right_columns(size) else left)

    def prepare(self, work: RowPass, folds_stats: bool) -> tuple[Buffer, Buffer | None]:
        """Zero the sum, in the kernel that writes the rows' records. Gives `has_peaks` and `addends`."""
        planner, problem, addends = self._planner, self._planner.problem, None
        has_peaks = planner.plan.allocate("has_peaks", (1,), torch.int32, zeroed=True)
        if folds_stats:
            shape = *planner.call.query.shape[:3], ADDENDS.value
            addends = planner.plan.allocate("addends", shape, torch.bfloat16)
        order, programs = planner.schedule(problem.q_rows, _PREPARING.queries, problem.heads)
        rows = work.saved, as_results(planner, work.forward), work.d_lse, work.row_sums, has_peaks, addends
        arguments = (problem, order, *rows, *map(planner.operand, self.halves), planner.all_rows)
        planner.launch(prepare_sum, programs, _PREPARING, arguments, _PREPARING.queries)
        return has_peaks, addends

    def finish(self) -> Buffer:
        planner, rows = self._planner, self._planner.all_rows
        arguments = (*map(planner.operand, (*self.halves, self._gradient)), rows, planner.problem.scale)
        programs = planner.plan.compute("join_programs", ceil_div, rows, _JOINING.queries)
        constants = (_JOINING.queries, self._gradient.shape[3])
        planner.plan.launch(join_halves, programs, _JOINING, arguments, constants)
        return self._gradient
