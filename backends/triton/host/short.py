"""Plans the kernels for calls whose keys fit in one tile."""

import operator
from collections.abc import Callable
from typing import Any

from attnx._core.mods import CAPTURE_NAMES
from attnx._core.options import TERMS
from attnx.backends.triton.host import short_tiles
from attnx.backends.triton.host.backward import Backward, RowPass, count_parts
from attnx.backends.triton.host.forward import Outputs, allocate_outputs, as_results
from attnx.backends.triton.host.planner import Planner, ceil_div
from attnx.backends.triton.kernels.short import Duties, Loop, Targets, short_attend, short_gradients
from attnx.backends.triton.runtime.plan import Buffer, Number


class ShortPlanner(Planner):
    """A planner that never copies a term, since a program reads its tile only once."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The short kernels multiply whole rows, and a term's gradient must round the scores as they do.
        if (tiles := self.tiles.bias_gradients).chunk:
            self.tiles = self.tiles._replace(
                bias_gradients=tiles._replace(keys=short_tiles.SMALLEST, stages=1, chunk=0)
            )

    def as_term(self, term: Buffer | None) -> Buffer | None:
        return term


def _choose(planner: Planner, chooser: Callable[..., Any], *lengths: Number) -> Any:
    variant = planner.variant
    room = short_tiles.room_on(planner.device, variant.is_half)
    if variant.has_bias and variant.has_float_mask and variant.mask_layout != "keys":
        room = room._replace(stages=1)  # more seldom fit beside two terms, and each try costs a compilation
    return planner.plan.decide(chooser, room, *lengths, max(variant.head_size, variant.value_size))


def plan_forward(planner: Planner, trains: bool) -> Outputs:
    problem, outputs = planner.problem, allocate_outputs(planner, False)
    tiles = _choose(planner, short_tiles.forward_tiles, problem.q_rows, problem.k_rows)
    count = planner.plan.compute("tiles", ceil_div, problem.q_rows, tiles.queries)
    programs = planner.product("programs", count, problem.batch, problem.heads)
    arguments = (problem, as_results(planner, outputs), planner.draw_seeds(leaves_to_kernel=True))
    planner.plan.launch(
        short_attend, programs, tiles, arguments, (planner.variant, tiles.queries, tiles.keys)
    )
    return outputs


class ShortBackward(Backward):
    """One kernel for query, key, value and the usual learned term. Other terms keep their own kernels."""

    def __init__(self, planner: Planner) -> None:
        super().__init__(planner)
        problem, self._whole = planner.problem, None
        if self.plan.decide(operator.eq, problem.group, 1):
            self._whole = _choose(planner, short_tiles.whole_tiles, problem.q_rows, problem.k_rows)

    def needs_records(self, wanted: frozenset[str]) -> bool:
        return bool((wanted & {*TERMS, "relative_bias", *CAPTURE_NAMES}) - {self._own_term(wanted)})

    def _own_term(self, wanted: frozenset[str]) -> str | None:
        """A learned term that only batch entries share, so that a loop over those sums its gradient."""
        call, problem = self.planner.call, self.planner.problem
        for name in TERMS:
            if name in wanted and self._whole is not None:
                scores = problem.heads, problem.q_rows, problem.k_rows
                if self.plan.decide(_are_alike, *getattr(call, name).shape[1:], *scores):
                    return name
        return None

    def operand_gradients(self, work: RowPass, wanted: frozenset[str]) -> dict[str, Buffer]:
        planner, problem, term = self.planner, self.planner.problem, self._own_term(wanted)
        tiles = self._whole or _choose(planner, short_tiles.looping_tiles, problem.k_rows)
        owners, steps, kind = problem.batch, 1, ""
        if term is not None:
            owners, kind = getattr(planner.call, term).shape[0], "entries"
            steps = self.plan.compute("sharers", operator.floordiv, problem.batch, owners)
        elif self._whole is None:
            count = self.plan.compute("tiles", ceil_div, problem.q_rows, tiles.queries)
            steps, kind = planner.product("steps", count, problem.group), "rows"
        parts, programs = self.plan.compute(
            "parts programs",
            _divide_loop,
            owners,
            planner.call.key.shape[1],
            steps,
            planner.processors,
            planner.variant.is_half,
        )

        found = {name: self.allocate_gradient(name) for name in ("query", "key", "value")}
        is_split = kind == "rows" and self.plan.decide(operator.gt, parts, 1)
        sums = {name: self.allocate_parts(found[name], parts) for name in ("key", "value") if is_split}
        d_term = None if term is None else self.allocate_term_parts(term, parts)
        d_query, d_key, d_value = map(planner.operand, (found | sums).values())
        targets = Targets(d_query, d_key, d_value, d_term, work.row_sums, work.row_sums and planner.all_rows)
        arguments = (problem, work.saved, work.d_lse, targets, Loop(steps, parts))
        constants = (
            planner.variant,
            tiles.queries,
            tiles.keys,
            Duties(kind, term, work.slopes, work.relative),
        )
        self.plan.launch(short_gradients, programs, tiles, arguments, constants)

        for name, x in sums.items():
            self.add_parts(x, parts, found[name])
        if term is not None and d_term is not None:
            found[term] = self.finish_term(term, d_term, parts)
        return found


def _are_alike(*sizes: int) -> bool:
    return sizes[:3] == sizes[3:]


def _divide_loop(owners: int, heads: int, steps: int, processors: int, is_half: bool) -> tuple[int, int]:
    """Into how many parts to cut each loop, and the programs that this takes."""
    parts = count_parts(owners * heads, steps, processors, 6 if is_half else 2)
    return parts, parts * owners * heads
