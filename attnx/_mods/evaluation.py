"""Computes a graph's nodes with torch, for many pairs at once."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.mods import FULL, PARTIAL, Mods
from attnx._mods.blocks import block_states
from attnx._mods.graph import FLOAT, OPERATIONS, Graph, Node, read_graph
from attnx._mods.recorder import DTYPE_OF


class Pairs(NamedTuple):
    """The functions' arguments, as int32 tensors that broadcast to [entries, heads, rows, keys]."""

    batch: Tensor
    head: Tensor
    query: Tensor
    row: Tensor
    key: Tensor
    key_count: Any  # of the whole call
    dtype: torch.dtype  # of every float


def along(axis: int, span: slice, device: torch.device) -> Tensor:
    """The numbers in a span, along one of four dimensions."""
    numbers = torch.arange(span.start, span.stop, dtype=torch.int32, device=device)
    return numbers[(None,) * axis + (slice(None),) + (None,) * (3 - axis)]


_SAME_NAME = {name: getattr(torch, name) for name in OPERATIONS if hasattr(torch, name)}
_TORCH: dict[str, Callable[..., Tensor]] = _SAME_NAME | {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "floor": lambda x: x.detach().floor(),
    # A hidden pair may divide by 0, at which a CPU would raise.
    "floor_divide": lambda x, divisor: x // torch.where(divisor == 0, 1, divisor),
    "floor_divide_positive": operator.floordiv,
    "in_blocks": lambda state, is_visible: (state == FULL) | ((state == PARTIAL) & is_visible),
}


def within(index: Tensor, size: int) -> Tensor:
    """The place that an index reads: counted from the end if negative, and the last if out of range."""
    index = torch.where(index < 0, index + size, index).long()
    return torch.where(index < 0, size, index).clamp(max=size - 1)


def evaluate(
    graph: Graph,
    results: Sequence[int],
    mods: Mods,
    pairs: Pairs,
    scores: Tensor | None = None,
    visible: Tensor | None = None,
) -> list[Tensor]:
    """The nodes at `results`. From pairs that are not `visible`, autograd passes back not even NaN."""
    needed = graph.needed_for(results)
    last_reader = {x: place for place in needed for x in graph.nodes[place].operands}
    values: dict[int, Tensor] = {}
    for place in needed:
        node = graph.nodes[place]
        value = _compute(node, [values[x] for x in node.operands], mods, pairs, scores)
        if visible is not None and node.operation in ("score", "load") and node.type == FLOAT:
            value = torch.where(visible, value, value.detach())
        values[place] = value
        for x in node.operands:
            if last_reader[x] == place and x not in results:
                values.pop(x, None)
    return [values[place] for place in results]


def _compute(node: Node, operands: list[Tensor], mods: Mods, pairs: Pairs, scores: Tensor | None) -> Tensor:
    operation, dtype = node.operation, pairs.dtype if node.type == FLOAT else DTYPE_OF[node.type]
    places: Any = node.literals
    if operation in _TORCH:
        return _TORCH[operation](*operands)
    if operation == "cast":
        return operands[0].to(dtype)
    if operation == "load":
        return _load(mods.tensors[places[0]], operands, dtype)
    if operation == "block_state":
        (height, width), lists = [mods.integers[x] for x in places[:2]], [mods.tensors[x] for x in places[2:]]
        blocks = pairs.batch, pairs.head, pairs.row // height, pairs.key // width
        return block_states(lists, blocks, (pairs.key_count + width - 1) // width)
    if operation == "score":
        assert scores is not None
        return scores
    if operation == "batch" and mods.unpacking is not None:
        return mods.unpacking.sequences[pairs.batch].int()
    if operation in Pairs._fields:
        return getattr(pairs, operation)
    numbers = {"integer": mods.integers, "real": mods.floats}
    number = places[0] if operation == "constant" else numbers[operation][places[0]]
    if operation == "real" and abs(number) > torch.finfo(dtype).max:
        number = math.copysign(math.inf, number)
    return torch.full((1, 1, 1, 1), number, dtype=dtype, device=pairs.key.device)


def _load(tensor: Tensor, indices: list[Tensor], dtype: torch.dtype) -> Tensor:
    # So that autograd sums in the wider dtype. torch.jit.trace wants the same graph without gradients.
    if (tensor.requires_grad and torch.is_grad_enabled()) or torch.jit.is_tracing():
        tensor = tensor.to(dtype)
    if not indices:
        return tensor.to(dtype).reshape(1, 1, 1, 1)
    return tensor[tuple([within(x, size) for x, size in zip(indices, tensor.shape, strict=True)])].to(dtype)


def _graph_of(mods: Mods) -> Graph:
    return Graph(mods.graph) if torch.compiler.is_dynamo_compiling() else read_graph(mods.graph)


def visibility(mods: Mods, pairs: Pairs) -> Tensor | None:
    """Which pairs the mask function and the block mask leave visible, or None if there is neither."""
    graph = _graph_of(mods)
    visible = None if graph.mask is None else evaluate(graph, [graph.mask], mods, pairs)[0]
    if mods.unpacking is None:
        return visible
    is_query = pairs.row < mods.unpacking.q_lengths[pairs.batch]
    return is_query if visible is None else visible & is_query


def modified_scores(mods: Mods, pairs: Pairs, scores: Tensor, visible: Tensor | None = None) -> Tensor:
    """The score function's result, in the shape of `scores`."""
    graph = _graph_of(mods)
    if graph.score is None:
        return scores
    # A function may ignore the score, whose gradient is then 0 and not missing.
    result = evaluate(graph, [graph.score], mods, pairs, scores, visible)[0]
    return torch.where(scores.new_ones((), dtype=torch.bool), result, scores)
