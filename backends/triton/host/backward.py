"""Plans the portable backward kernels, and the sums of what they leave by row."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.call import OPERAND_FIELDS
from attnx._core.options import TERMS
from attnx.backends.triton.host.capture_gradients import plan_capture_gradients
from attnx.backends.triton.host.forward import Outputs, as_results
from attnx.backends.triton.host.planner import Planner, ceil_div
from attnx.backends.triton.host.stored_scores import plan_stored_scores, stores_scores
from attnx.backends.triton.host.walks import walk
from attnx.backends.triton.kernels import backward as kernels
from attnx.backends.triton.kernels.backward import Saved
from attnx.backends.triton.kernels.bias_gradients import (
    Division,
    Extents,
    LearnedTerm,
    band_gradient,
    slope_gradient,
    term_gradient,
)
from attnx.backends.triton.kernels.directions import Along
from attnx.backends.triton.kernels.parts import add_parts
from attnx.backends.triton.runtime.plan import Buffer, Number, Tiles

_PROGRAMS_PER_PROCESSOR = 4
_MIN_PART_STEPS = 8
_MOST_STEPS_ALONE = 24
_PART_TILES = Tiles(queries=16, keys=128, warps=4, stages=1)  # parts by elements
_SLOPE_TILES = Tiles(queries=0, keys=0, warps=4, stages=1)


class RowPass(NamedTuple):
    """The inputs and outputs of a kernel over query tiles."""

    saved: Saved
    forward: Any  # Outputs, unless the kernel needs none
    d_lse: Buffer | None
    row_sums: Buffer | None
    slopes: bool
    relative: bool


class TermSum(NamedTuple):
    """The work of summing a term's gradient, and where the parts of the sum go."""

    term: LearnedTerm
    division: Division
    programs: Number
    parts: Buffer  # [parts * entries, heads, rows, columns]


class Backward:
    """One backward pass. A subclass may find the gradients of the operands, or of a term, in another way."""

    def __init__(self, planner: Planner, along: Along | None = None) -> None:
        """With `along`, the pass gives the gradients' tangents."""
        self.planner, self.plan, self._along = planner, planner.plan, along

    def gradients(
        self, forward: Outputs | None, d_out: Buffer, d_lse: Buffer | None, wanted: frozenset[str]
    ) -> dict[str, Buffer]:
        """Plan the pass. The gradients may be wider than their tensors, in dtype and in head size."""
        planner, call = self.planner, self.planner.call
        rows = call.query.shape[:3]
        records = planner.operand(planner.floats("records", *rows, 4)) if self.needs_records(wanted) else None
        saved = Saved(planner.operand(d_out), records, self._along)
        slopes, relative = "alibi_slopes" in wanted, "relative_bias" in wanted
        sums = planner.floats("row_sums", 4, *rows) if slopes or relative or call.sinks is not None else None
        found = self.operand_gradients(RowPass(saved, forward, d_lse, sums, slopes, relative), wanted)
        for name in TERMS:
            if name in wanted and name not in found:
                work = self.sum_term(saved, name)
                found[name] = self.finish_term(name, work.parts, work.division.parts)
        found |= plan_capture_gradients(planner, saved, wanted.difference(found))
        if sums is not None:
            if "sinks" in wanted:
                found["sinks"] = self._sum("sinks", _sum_plane, sums, kernels.SINK.value, (0, 2))
            if slopes:
                found["alibi_slopes"] = self._slope_gradient(sums)
            if relative:
                found["relative_bias"] = self._relative_gradient(saved, sums)
        return found

    def needs_records(self, wanted: frozenset[str]) -> bool:
        return True

    def operand_gradients(self, work: RowPass, wanted: frozenset[str]) -> dict[str, Buffer]:
        if stores_scores(self.planner):
            found = {name: self.allocate_gradient(name) for name in OPERAND_FIELDS}
            self.over_queries(work._replace(slopes=False, relative=False), None)
            sums_wanted = work.slopes, work.relative
            plan_stored_scores(self.planner, work.saved, list(found.values()), work.row_sums, sums_wanted)
            return found
        found = {}
        if "query" in wanted or work.slopes or work.relative:
            found["query"] = self.allocate_gradient("query")
        self.over_queries(work, found.get("query"))
        if "key" in wanted or "value" in wanted:
            found["key"], found["value"] = self.allocate_gradient("key"), self.allocate_gradient("value")
            self.over_keys(work.saved, found["key"], found["value"])
        return found

    def allocate_gradient(self, name: str) -> Buffer:
        x = getattr(self.planner.call, name)
        return self.planner.like_heads(f"d_{name}", x, x.shape[3])

    def over_queries(self, work: RowPass, gradient: Buffer | None) -> None:
        """Write the rows' records, which every other kernel reads, and the queries' gradient if given."""
        planner, problem, tiles = self.planner, self.planner.problem, self.planner.tiles.query_gradients
        order, programs = planner.schedule(problem.q_rows, tiles.queries, problem.heads)
        d_query = None if gradient is None else planner.operand(gradient)
        problem, spans = (problem, None) if d_query is None else walk(planner, tiles.queries, tiles.keys)
        results = (as_results(planner, work.forward), work.d_lse, d_query, work.row_sums)
        constants = (tiles.queries, tiles.keys, work.slopes, work.relative)
        planner.launch(
            kernels.query_gradients,
            programs,
            tiles,
            (problem, order, spans, work.saved, *results),
            *constants,
        )

    def over_keys(self, saved: Saved, d_key: Buffer, d_value: Buffer) -> None:
        planner, problem, tiles = self.planner, self.planner.problem, self.planner.tiles.key_gradients
        order, programs = planner.schedule(problem.k_rows, tiles.keys, d_key.shape[1])
        parts, results = self._divide_groups(programs, tiles), (d_key, d_value)
        sums = results if parts is None else [self.allocate_parts(x, parts) for x in results]
        if parts is not None:
            programs = planner.product("part_programs", programs, parts)
        problem, spans = walk(planner, tiles.keys, tiles.queries, by_keys=True)
        arguments = (problem, order, spans, saved, *map(planner.operand, sums), parts)
        constants = (tiles.queries, tiles.keys, tiles.query_major)
        planner.launch(kernels.key_gradients, programs, tiles, arguments, *constants)
        if parts is not None:
            for x, result in zip(sums, results, strict=True):
                self.add_parts(x, parts, result)

    def _divide_groups(self, programs: Number, tiles: Tiles) -> Number:
        """Among how many programs to divide each group of heads. None if one takes them all."""
        problem = self.planner.problem
        sizes = programs, problem.group, problem.q_rows, tiles.queries, self.planner.processors
        parts = self.plan.compute("group_parts", _count_group_parts, *sizes)
        return parts if self.plan.decide(operator.gt, parts, 1) else None

    def allocate_parts(self, gradient: Buffer, parts: Number) -> Buffer:
        """Float32 sums [parts * B, heads, rows, size], whose parts lie in memory as the gradient does."""
        shape = self.planner.product("part_entries", parts, gradient.shape[0]), *gradient.shape[1:]
        return self.plan.allocate(f"{gradient}_parts", shape, torch.float32, gradient.strides)

    def sum_term(self, saved: Saved, name: str) -> TermSum:
        planner, tiles = self.planner, self.planner.tiles.bias_gradients
        work = self.divide_term_sum(name, tiles)
        arguments = (planner.problem, saved, work.parts, work.division)
        planner.launch(term_gradient, work.programs, tiles, arguments, tiles.queries, tiles.keys, work.term)
        return work

    def divide_term_sum(self, name: str, tiles: Tiles) -> TermSum:
        plan, problem, term = self.plan, self.planner.problem, getattr(self.planner.call, name)
        extents = [f"{side}.{axis}" for side in ("owned", "summed") for axis in Extents._fields]
        *counts, parts, programs = plan.compute(
            " ".join([*extents, "parts", "term_programs"]),
            _divide_term_sum,
            *(*term.shape, problem.batch, problem.heads, problem.q_rows, problem.k_rows),
            *(tiles.queries, tiles.keys, self.planner.processors),
        )
        has_heads, has_rows, has_columns = plan.decide(_exceed_one, *term.shape[1:])
        result = self.allocate_term_parts(name, parts)
        fixed_distances = has_rows and has_columns and problem.q_offsets is None
        learned = LearnedTerm(name, has_heads, has_rows, has_columns, fixed_distances)
        division = Division(Extents(*counts[:4]), Extents(*counts[4:]), parts)
        return TermSum(learned, division, programs, result)

    def allocate_term_parts(self, name: str, parts: Number) -> Buffer:
        """[parts * entries, heads, rows, columns]. A single part is the gradient, in the term's dtype."""
        term = getattr(self.planner.call, name)
        if not self.plan.decide(operator.gt, parts, 1):
            return self.plan.allocate(f"d_{name}", term.shape, term.dtype)
        planes = self.planner.product(f"{name}_planes", parts, term.shape[0])
        return self.planner.floats(f"d_{name}_parts", planes, *term.shape[1:])

    def finish_term(self, name: str, sums: Buffer, parts: Number) -> Buffer:
        if not self.plan.decide(operator.gt, parts, 1):
            return sums
        return self.add_parts(sums, parts, self.allocate_term_parts(name, 1))

    def add_parts(self, sums: Buffer, parts: Number, result: Buffer) -> Buffer:
        """Add up the parts in `sums`, each of which lies in memory as `result` does."""
        size, programs = self.plan.compute(
            f"{result}.size {result}.programs", _divide_elements, *result.shape
        )
        constants = (_PART_TILES.queries, _PART_TILES.keys)
        self.plan.launch(add_parts, programs, _PART_TILES, (sums, result, parts, size), constants)
        return result

    def _sum(self, name: str, function: Callable[..., Tensor], *arguments: object) -> Buffer:
        return self.plan.apply(f"d_{name}", function, *arguments, dtype=torch.float32)

    def _slope_gradient(self, sums: Buffer) -> Buffer:
        planner, problem = self.planner, self.planner.problem
        is_shared = len(planner.call.alibi_slopes.shape) == 1
        if is_shared or problem.cu_seqlens_q is None:
            return self._sum(
                "alibi_slopes", _sum_plane, sums, kernels.SLOPE.value, (0, 2) if is_shared else 2
            )
        result = planner.floats("d_alibi_slopes", problem.batch, problem.heads)
        programs = planner.product("slope_programs", problem.batch, problem.heads)
        self.plan.launch(
            slope_gradient, programs, _SLOPE_TILES, (problem, sums, planner.all_rows, result), ()
        )
        return result

    def _relative_gradient(self, saved: Saved, sums: Buffer) -> Buffer:
        planner, problem = self.planner, self.planner.problem
        size = min(planner.tiles.bias_gradients[:2])
        tiles = planner.tiles.bias_gradients._replace(queries=size, keys=size, warps=4)
        diagonals, parts, planes, programs = self.plan.compute(
            "diagonals band_parts band_planes band_programs",
            _divide_band,
            *(problem.radius, size, problem.batch, problem.heads, problem.q_rows, planner.processors),
        )
        shares = planner.floats("shares", planes, *planner.call.relative_bias.shape, zeroed=True)
        has_one_span = problem.mask is not None and problem.mask.row_stride is None
        spans = planner.spans(size) if has_one_span else None
        arguments = (problem, spans, saved, sums, planner.all_rows, shares, diagonals, parts)
        planner.launch(band_gradient, programs, tiles, arguments, size)
        return self._sum("relative_bias", Tensor.sum, shares, 0)


def _divide_elements(*shape: int) -> tuple[int, int]:
    size = math.prod(shape)
    return size, ceil_div(size, _PART_TILES.keys)


def _sum_plane(row_sums: Tensor, plane: int, axes: int | tuple[int, ...]) -> Tensor:
    return row_sums[plane].sum(axes)


def _exceed_one(heads: int, rows: int, columns: int) -> tuple[bool, ...]:
    return heads > 1, rows > 1, columns > 1


def count_parts(programs: int, steps: int, processors: int, fewest_steps: int = _MIN_PART_STEPS) -> int:
    """Into how many parts to cut each program's sum, so that the GPU is full."""
    return max(min(ceil_div(_PROGRAMS_PER_PROCESSOR * processors, programs), steps // fewest_steps), 1)


def _count_group_parts(programs: int, group: int, rows: int, tile: int, processors: int) -> int:
    steps = group * ceil_div(rows, tile)
    # A shorter loop takes less time than the two launches that add up the parts.
    if programs >= 2 * processors or steps < _MOST_STEPS_ALONE:
        return 1
    return min(group, count_parts(programs, steps, processors))


def _divide_term_sum(
    entries: int, heads: int, height: int, width: int, batch: int, all_heads: int, rows: int, keys: int,
    tile_rows: int, tile_keys: int, processors: int,
) -> tuple[int, ...]:  # fmt: skip
    """Divide the sum of a term's gradient among programs.

    Returns a Division's owned and summed Extents and its parts, and the program count.
    """
    owned = entries, heads, ceil_div(height, tile_rows), ceil_div(width, tile_keys)
    whole = batch, all_heads, ceil_div(rows, tile_rows), ceil_div(keys, tile_keys)
    summed = tuple(map(operator.floordiv, whole, owned))
    programs = math.prod(owned)
    parts = count_parts(programs, math.prod(summed), processors)
    return *owned, *summed, parts, parts * programs


def _divide_band(
    radius: int, tile: int, batch: int, heads: int, rows: int, processors: int
) -> tuple[int, ...]:
    """Divide the sum of the relative bias's gradient among programs.

    Returns four counts: the diagonals of tiles that cross the band, their parts, the result's planes, and the
    programs.
    """
    diagonals = 2 * radius // tile + 3
    programs = batch * heads * diagonals
    parts = count_parts(ceil_div(programs, 2), ceil_div(rows, tile), processors)
    return diagonals, parts, parts * batch * 2, parts * programs
