"""Plans the kernels for the gradients of the tensors that a score function reads."""

from typing import Any

import torch
from torch import Tensor

from attnx._core.mods import CAPTURE_NAMES, CAPTURE_PLACES
from attnx._mods.derivatives import derivatives_of
from attnx.backends.triton.host import mod_source, walks
from attnx.backends.triton.host.mods import record
from attnx.backends.triton.host.planner import Planner, ceil_div
from attnx.backends.triton.kernels.backward import Saved
from attnx.backends.triton.kernels.capture_gradients import (
    Diagonals,
    Sums,
    capture_gradients_by_diagonal,
    capture_gradients_by_row,
)
from attnx.backends.triton.runtime.plan import Buffer

_PROGRAMS_PER_PROCESSOR = 4


class LearnedLoads:
    """The loads through which the `wanted` ones of the captured tensors get their gradients."""

    def __init__(self, planner: Planner, wanted: frozenset[str]) -> None:
        self._planner, self._names = planner, sorted(wanted.intersection(CAPTURE_NAMES))
        self.places: tuple[int, ...] = ()
        if self._names:
            derivatives = derivatives_of(planner.call.mods.graph)
            self._graph = derivatives.graph
            self.places = tuple(derivatives.loads_of(frozenset(CAPTURE_PLACES[x] for x in self._names)))

    @property
    def vary_by_pair(self) -> bool:
        return any(map(self._graph.varies_by_pair, self.places))

    def function(self) -> mod_source.Generated:
        return mod_source.loads_function(self._planner.call.mods.graph, self._planner.addressing, self.places)

    def allocate_gradients(self) -> dict[str, Buffer]:
        planner = self._planner
        return {x: planner.floats(f"d_{x}", *planner.call.named(x).shape, zeroed=True) for x in self._names}

    def by_load(self, sums: dict[str, Sums]) -> Any:
        """The kernels' argument that has, for each load, the sums of the tensor that it reads."""
        tensors = {x: CAPTURE_NAMES[int(self._graph.nodes[x].literals[0])] for x in self.places}
        return record({f"load{x}": sums[name] for x, name in tensors.items()})

    def float_sums(self, gradients: dict[str, Buffer]) -> Any:
        return self.by_load({name: Sums(gradients[name], None, None, None) for name in self._names})


def plan_capture_gradients(planner: Planner, saved: Saved, wanted: frozenset[str]) -> dict[str, Buffer]:
    """The float32 gradients of the captured tensors that are among the `wanted`."""
    plan, loads = planner.plan, LearnedLoads(planner, wanted)
    floats = loads.allocate_gradients()
    if not loads.places:
        return floats
    if not plan.fix(planner.call.deterministic)[0]:
        _launch(planner, saved, loads, loads.float_sums(floats))
        return floats

    sums = {
        name: Sums(
            x,
            plan.allocate(f"d_{name}_largest", (), torch.int32, zeroed=True),
            plan.allocate(f"d_{name}_integers", x.shape, torch.int64, zeroed=True),
            0.0,
        )
        for name, x in floats.items()
    }
    unit = plan.compute(
        "unit", _fixed_point_unit, planner.all_rows, planner.problem.k_rows, len(loads.places)
    )
    _launch(planner, saved, loads, loads.by_load(sums))
    _launch(planner, saved, loads, loads.by_load({name: x._replace(unit=unit) for name, x in sums.items()}))
    return {
        name: plan.apply(f"d_{name}", _from_fixed_point, *x[:3], unit, dtype=torch.float32)
        for name, x in sums.items()
    }


def _fixed_point_unit(rows: int, keys: int, loads: int) -> float:
    """A power of two so low that 64 bits hold one addend of that size for every pair and load."""
    return 2.0 ** (62 - (rows * keys * loads).bit_length())


def _from_fixed_point(floats: Tensor, largest: Tensor, integers: Tensor, unit: float) -> Tensor:
    """The integers leave out what is not finite, which the floats then show in any order."""
    return torch.where(floats.isfinite(), integers.float() / unit * largest.view(torch.float32), floats)


def _launch(planner: Planner, saved: Saved, loads: LearnedLoads, sums: Any) -> None:
    problem, tiles = planner.problem, planner.tiles.bias_gradients
    if tiles.registers:  # a cap that suits a dense bias leaves no room for the running sums
        tiles = tiles._replace(registers=255)
    function = loads.function()
    if not loads.vary_by_pair:
        order, programs = planner.schedule(problem.q_rows, tiles.queries, problem.heads)
        walk = walks.walk(planner, tiles.queries, tiles.keys)
        arguments = (walk.problem, order, walk.spans, saved, sums)
        planner.launch(
            capture_gradients_by_row, programs, tiles, arguments, *tiles[:2], learned_loads=function
        )
        return
    size, is_packed = min(tiles[:2]), problem.cu_seqlens_q is not None
    blocks = walks.blocks_of(planner) if walks.has_blocks(planner) else None
    longest = planner.call.max_seqlen_q, planner.call.max_seqlen_k
    lengths = longest if is_packed else (problem.q_rows, problem.k_rows)
    differences = is_packed or problem.q_offsets is not None, 0 if blocks is None else blocks.batch_stride
    *division, programs = planner.plan.compute(
        "diagonals stretches entries_together diagonal_programs",
        _divide_diagonals,
        *(problem.batch, problem.heads, size, planner.processors, *lengths, problem.k_rows, *differences),
    )
    square = tiles._replace(queries=size, keys=size, warps=min(tiles.warps, 4))
    by_diagonal = (problem, Diagonals(*division), blocks, saved, sums)
    planner.launch(capture_gradients_by_diagonal, programs, square, by_diagonal, size, learned_loads=function)


def _divide_diagonals(
    batch: int, heads: int, tile: int, processors: int, rows: int, keys: int, all_keys: int, *differences: int
) -> tuple[int, ...]:
    """The fields of Diagonals, and the programs. With any of the `differences`, entries run alone."""
    count, wanted = max(ceil_div(min(keys, all_keys), tile), 1), _PROGRAMS_PER_PROCESSOR * processors
    # Cutting a diagonal is better than dividing the batch, whose entries always read the same elements.
    stretches = max(
        min(ceil_div(wanted, count * heads * (batch if any(differences) else 1)), rows // tile), 1
    )
    entries = 1 if any(differences) else ceil_div(batch, ceil_div(wanted, count * heads * stretches))
    return count, stretches, entries, count * stretches * heads * ceil_div(batch, entries)
