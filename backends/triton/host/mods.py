"""Adds a call's functions to the kernels' Problem and Variant."""

import collections
import functools
import math
from dataclasses import replace
from typing import Any

import torch

from attnx._mods.derivatives import derivatives_of
from attnx._mods.graph import FLOAT, Graph, Node, read_graph
from attnx.backends.triton.host import mod_source
from attnx.backends.triton.host.index_ranges import loads_in_range, pair_loads
from attnx.backends.triton.host.mod_source import Addressing
from attnx.backends.triton.host.problem import as_bytes_if_bool, contiguous
from attnx.backends.triton.kernels.arguments import Blocks, Problem, Variant
from attnx.backends.triton.kernels.tile_lists import BlockList, mark_blocks
from attnx.backends.triton.runtime.plan import Buffer, LaunchPlan, Tiles

# A Mods whose tensors are Buffers and whose numbers are Slots.
PlannedMods = Any

_LARGEST_TILE_SIDE = 128  # of any kernel
# Roughly, the instructions of an operation that takes more than one or two.
_COSTS = {
    **dict.fromkeys(("pow", "log", "log2", "log1p", "expm1", "sin", "cos", "erf", "floor_divide"), 25),
    "load": 6,
    "fmod": 50,
}
_COSTS_BEFORE_A_STEP = _COSTS | {"div": 10, "sqrt": 10, "tanh": 15, "pow": 150}
_COSTLY = 100
_MARK_TILES = Tiles(queries=0, keys=0, warps=2, stages=1)


@functools.lru_cache(256)
def _record_type(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Record", names)


def record(fields: dict[str, Any]) -> Any:
    """A kernel's argument with these fields."""
    return _record_type(tuple(fields))(*fields.values())


def with_mods(
    plan: LaunchPlan, mods: PlannedMods, addressing: Addressing, problem: Problem, variant: Variant
) -> tuple[Problem, Variant]:
    graph = read_graph(mods.graph)
    problem = problem._replace(mods=record({"zero": 0} | _fields(plan, mods, graph, addressing.is_wide)))
    variant = replace(
        variant,
        has_costly_mod=_cost_for_a_pair(graph) > _COSTLY,
        has_float_mod=any(node.type == FLOAT for node in graph.nodes),
    )
    if mods.has_score:
        variant = replace(
            variant,
            natural_units=True,
            score_mod=mod_source.score_function(mods.graph, addressing),
            only_adds=derivatives_of(mods.graph).of_score is None,
        )
    if mods.has_mask:
        variant = replace(variant, mask_mod=mod_source.mask_function(mods.graph, addressing))
    if graph.blocks is not None:
        blocks = _block_states(plan, mods, graph.blocks, problem)
        problem = problem._replace(blocks=blocks)
        variant = replace(variant, blocks_hold_tiles=plan.decide(_hold_tiles, blocks.height, blocks.width))
    return problem, variant


def _cost_for_a_pair(graph: Graph) -> int:
    """A thread has few rows and many keys, so what varies by query alone costs little."""
    precise = mod_source.before_a_step(graph)
    return sum(
        (_COSTS_BEFORE_A_STEP if place in precise else _COSTS).get(node.operation, 1)
        for place, node in enumerate(graph.nodes)
        if graph.varies_by_key(place)
    )


def _loaded(mods: PlannedMods) -> dict[int, Buffer]:
    places = [int(node.literals[0]) for node in read_graph(mods.graph).nodes if node.operation == "load"]
    return {place: mods.tensors[place] for place in places}


def choose_addressing(plan: LaunchPlan, mods: PlannedMods, problem: Problem, is_long: bool) -> Addressing:
    """Only a long call gains enough from indices that are in range to have other kernels for them."""
    # A list, so that each tensor's test becomes a condition of the plan.
    are_wide = [plan.decide(_outgrows_int32, *x.shape, *plan.strides_of(x)) for x in _loaded(mods).values()]
    graph = read_graph(mods.graph)
    sizes = [size for x in pair_loads(graph) for size in mods.tensors[graph.nodes[x].literals[0]].shape]
    if any(are_wide) or not (sizes and is_long):
        return Addressing(any(are_wide), frozenset())
    extents = problem.batch, problem.heads, problem.q_rows, problem.k_rows, problem.q_offset
    return Addressing(False, plan.decide(loads_in_range, mods.graph, *extents, *sizes, *mods.integers))


def _outgrows_int32(*sizes_and_strides: int) -> bool:
    """Whether a captured tensor, or its gradient, needs 64-bit offsets."""
    rank = len(sizes_and_strides) // 2
    sizes, strides = sizes_and_strides[:rank], sizes_and_strides[rank:]
    return max(math.prod(sizes), sum(map(math.prod, zip(sizes, strides, strict=True)))) >= 2**31


def _fields(plan: LaunchPlan, mods: PlannedMods, graph: Graph, is_wide: bool) -> dict[str, Any]:
    """All that the generated functions read, by the names that they use."""
    fields: dict[str, Any] = {}
    for place, x in _loaded(mods).items():
        fields[f"tensor{place}"] = as_bytes_if_bool(x)
        for axis, (size, stride) in enumerate(zip(x.shape, plan.strides_of(x), strict=True)):
            fields[mod_source.size_field(place, axis, is_wide)] = size
            fields[mod_source.stride_field(place, axis, is_wide)] = stride
    for node in graph.nodes:
        if node.operation == "integer":
            fields[mod_source.integer_field(node)] = mods.integers[node.literals[0]]
        elif node.operation == "real":
            fields[f"real{node.literals[0]}"] = mods.floats[node.literals[0]]
        elif node.operation == "floor_divide_positive":
            divisor = graph.nodes[node.operands[1]].literals[0]
            names = f"multiplier{divisor}", f"shift{divisor}"
            fields |= zip(
                names, plan.compute(" ".join(names), reciprocal, mods.integers[divisor]), strict=True
            )
    return fields


def reciprocal(divisor: int) -> tuple[int, int]:
    """The m and s for which x // divisor is x * m >> (31 + s), for any x in [0, 2^31).

    m has 32 bits without a sign, and is given as the int32 with the same bits.
    """
    shift = (divisor - 1).bit_length()
    return -(-(1 << 31 + shift) // divisor) - 2**32, shift


def _hold_tiles(height: int, width: int) -> bool:
    return height % _LARGEST_TILE_SIDE == 0 and width % _LARGEST_TILE_SIDE == 0


def _block_states(plan: LaunchPlan, mods: PlannedMods, node: Node, problem: Problem) -> Blocks:
    height, width = (mods.integers[place] for place in node.literals[:2])
    lists: list[Any] = [contiguous(plan, mods.tensors[place]) for place in node.literals[2:]]
    entries, heads, rows = lists[0].shape
    columns, programs, batch_stride, head_stride = plan.compute(
        "block_columns block_rows blocks.batch_stride blocks.head_stride",
        _block_layout,
        *(entries, heads, rows, problem.k_rows, width),
    )
    states = plan.allocate("block_states", (programs, columns), torch.uint8)
    partial, *full = (BlockList(x, y, y.shape[3]) for x, y in zip(lists[::2], lists[1::2], strict=True))
    plan.launch(mark_blocks, programs, _MARK_TILES, (states, columns, partial, full[0] if full else None), ())
    return Blocks(states, batch_stride, head_stride, columns, height, width)


def _block_layout(entries: int, heads: int, rows: int, keys: int, width: int) -> tuple[int, ...]:
    columns = -(-keys // width)
    return columns, entries * heads * rows, *shared_strides(entries, heads, rows * columns)


def shared_strides(entries: int, heads: int, plane: int) -> tuple[int, int]:
    """The batch and head strides of a contiguous [entries, heads, plane] in which a size of 1 broadcasts."""
    return heads * plane * (entries > 1), plane * (heads > 1)
