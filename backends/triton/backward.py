"""Launches the portable backward kernels, and sums what they leave by row."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.call import Gradients, empty_like_heads
from attnx.backends.kernel import Forward
from attnx.backends.triton.forward import as_results
from attnx.backends.triton.kernels import backward as kernels
from attnx.backends.triton.kernels.backward import Saved
from attnx.backends.triton.kernels.bias_gradients import (
    Division,
    Extents,
    LearnedTerm,
    band_gradient,
    term_gradient,
)
from attnx.backends.triton.planning import Plan, ceil_div
from attnx.backends.triton.problem import operand
from attnx.backends.triton.tiles import Tiles

_PROGRAMS_PER_PROCESSOR = 4
_MIN_PART_STEPS = 8


class RowPass(NamedTuple):
    """The inputs and outputs of a kernel over query tiles."""

    saved: Saved
    forward: Forward
    d_lse: Tensor | None
    row_sums: Tensor | None
    slopes: bool
    relative: bool


class TermSum(NamedTuple):
    """The work of summing a term's gradient, and where the parts of the sum go."""

    term: LearnedTerm
    division: Division
    programs: int
    parts: Tensor


class Backward:
    """One backward pass. A subclass may find the gradients of the operands, or of a term, in another way."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def run(self, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]) -> Gradients:
        plan, call = self.plan, self.plan.call
        rows = call.query.shape[:3]
        saved = Saved(operand(d_out), operand(plan.floats(*rows, 4)))
        slopes, relative = "alibi_slopes" in wanted, "relative_bias" in wanted
        sums = plan.floats(4, *rows) if slopes or relative or call.sinks is not None else None
        found = self.operand_gradients(RowPass(saved, forward, d_lse, sums, slopes, relative), wanted)
        for name in ("attn_mask", "bias"):
            if name in wanted:
                parts = self.term_gradient_parts(saved, name)
                found[name] = parts[0] if len(parts) == 1 else parts.sum(0)
        if sums is not None:
            if "sinks" in wanted:
                found["sinks"] = sums[kernels.SINK.value].sum((0, 2))
            if slopes:
                found["alibi_slopes"] = _slope_gradient(plan, sums[kernels.SLOPE.value])
            if relative:
                found["relative_bias"] = _relative_gradient(plan, saved, sums)
        return Gradients(**{name: _converted(found[name], getattr(call, name).dtype) for name in wanted})

    def operand_gradients(self, work: RowPass, wanted: frozenset[str]) -> dict[str, Tensor]:
        call, variant, found = self.plan.call, self.plan.variant, {}
        if "query" in wanted or work.slopes or work.relative:
            found["query"] = empty_like_heads(call.query, variant.head_size)
        self.over_queries(work, found.get("query"))
        if "key" in wanted or "value" in wanted:
            found["key"] = empty_like_heads(call.key, variant.head_size)
            found["value"] = empty_like_heads(call.value, variant.value_size)
            self.over_keys(work.saved, found["key"], found["value"])
        return found

    def over_queries(self, work: RowPass, gradient: Tensor | None) -> None:
        """Writes the rows' records, which every other kernel reads, and the queries' gradient if given."""
        plan, problem, tiles = self.plan, self.plan.problem, self.plan.tiles.query_gradients
        order, programs = plan.schedule(problem.q_rows, tiles.queries, problem.heads)
        d_query = None if gradient is None else operand(gradient)
        spans = None if d_query is None else plan.spans(tiles.queries)
        results = (as_results(work.forward), work.d_lse, d_query, work.row_sums)
        constants = (plan.variant, tiles.queries, tiles.keys, work.slopes, work.relative)
        plan.launch(
            kernels.query_gradients, programs, tiles, (problem, order, spans, work.saved, *results), constants
        )

    def over_keys(self, saved: Saved, d_key: Tensor, d_value: Tensor) -> None:
        plan, problem, tiles = self.plan, self.plan.problem, self.plan.tiles.key_gradients
        order, programs = plan.schedule(problem.k_rows, tiles.keys, d_key.shape[1])
        arguments = (
            problem,
            order,
            plan.spans(tiles.keys, by_keys=True),
            saved,
            operand(d_key),
            operand(d_value),
        )
        plan.launch(
            kernels.key_gradients,
            programs,
            tiles,
            arguments,
            (plan.variant, tiles.queries, tiles.keys, tiles.query_major),
        )

    def term_gradient_parts(self, saved: Saved, name: str) -> Tensor:
        plan, tiles = self.plan, self.plan.tiles.bias_gradients
        work = plan_term_sum(plan, name, tiles)
        arguments = (plan.problem, saved, work.parts, work.division)
        plan.launch(
            term_gradient,
            work.programs,
            tiles,
            arguments,
            (plan.variant, tiles.queries, tiles.keys, work.term),
        )
        return work.parts


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # even an idle `to` would be a step of the tape


def _count_parts(plan: Plan, programs: int, steps: int) -> int:
    """Into how many parts to cut each program's sum, so that the GPU is full."""
    return max(
        min(ceil_div(_PROGRAMS_PER_PROCESSOR * plan.processors, programs), steps // _MIN_PART_STEPS), 1
    )


def plan_term_sum(plan: Plan, name: str, tiles: Tiles) -> TermSum:
    problem, term = plan.problem, getattr(plan.call, name)
    entries, heads, height, width = term.shape
    whole = (
        problem.batch,
        problem.heads,
        ceil_div(problem.q_rows, tiles.queries),
        ceil_div(problem.k_rows, tiles.keys),
    )
    owned = Extents(entries, heads, ceil_div(height, tiles.queries), ceil_div(width, tiles.keys))
    summed = Extents(*(count // own for count, own in zip(whole, owned, strict=True)))
    programs = owned.entries * owned.heads * owned.rows * owned.columns
    parts = _count_parts(plan, programs, summed.entries * summed.heads * summed.rows * summed.columns)
    result = term.new_empty((parts, *term.shape), dtype=term.dtype if parts == 1 else torch.float32)
    fixed_distances = height > 1 and width > 1 and problem.q_offsets is None
    learned = LearnedTerm(name, heads > 1, height > 1, width > 1, fixed_distances, result.dtype)
    return TermSum(learned, Division(owned, summed, parts), programs * parts, result)


def _slope_gradient(plan: Plan, by_row: Tensor) -> Tensor:
    call = plan.call
    if plan.problem.slopes_stride == 0:
        return by_row.sum((0, 2))
    if call.cu_seqlens_q is None:
        return by_row.sum(2)
    # Differences of a running sum, in float64 so that they do not cancel. index_add would not be repeatable.
    running = torch.nn.functional.pad(by_row[0].double(), (1, 0)).cumsum(1)
    return running[:, call.cu_seqlens_q.clamp(0, by_row.shape[2])].diff(dim=1).T


def _relative_gradient(plan: Plan, saved: Saved, sums: Tensor) -> Tensor:
    problem = plan.problem
    size = min(plan.tiles.bias_gradients[:2])
    tiles = plan.tiles.bias_gradients._replace(queries=size, keys=size, warps=4)
    diagonals = 2 * problem.radius // size + 3
    programs = problem.batch * problem.heads * diagonals
    parts = _count_parts(plan, ceil_div(programs, 2), ceil_div(problem.q_rows, size))
    shares = sums.new_zeros((parts * problem.batch * 2, problem.heads, 2 * problem.radius + 1))
    has_one_span = problem.mask is not None and problem.mask.row_stride is None
    spans = plan.spans(size) if has_one_span else None
    arguments = (problem, spans, saved, sums, sums.shape[1:].numel(), shares, diagonals, parts)
    plan.launch(band_gradient, programs * parts, tiles, arguments, (plan.variant, size))
    return shares.sum(0)
