"""Proves that a function's indices stay in range, so that a kernel need not wrap or clamp each of them."""

import functools
import operator
from collections.abc import Callable, Sequence

from attnx._mods.graph import BOOL, INT32, INT64, Graph, Node, read_graph

Span = tuple[int, int]  # the least and the greatest value

_ANY = {BOOL: (0, 1), INT32: (-(2**31), 2**31 - 1), INT64: (-(2**63), 2**63 - 1)}
# These move one way with each operand, so their extremes lie at their operands' extremes.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_divide_positive": operator.floordiv,
    "minimum": min,
    "maximum": max,
}


def pair_loads(graph: Graph) -> list[int]:
    """The loads whose index varies with both the query and the key. Only theirs take much time."""
    return [x for x, node in enumerate(graph.nodes) if node.operation == "load" and graph.varies_by_pair(x)]


@functools.lru_cache(256)
def loads_in_range(
    text: str, batch: int, heads: int, rows: int, keys: int, offset: int | None, *numbers: int
) -> frozenset[int]:
    """Those of the `pair_loads` that stay in range for every pair of the call.

    `numbers` are the sizes of each such load's tensor, and then the graph's integers.
    """
    graph = read_graph(text)
    indices = [(load, x) for load in pair_loads(graph) for x in graph.nodes[load].operands]
    sizes, integers = numbers[: len(indices)], numbers[len(indices) :]
    inputs = {"batch": (0, batch - 1), "head": (0, heads - 1), "row": (0, rows - 1), "key": (0, keys - 1)}
    if offset is not None:
        inputs["query"] = offset, offset + rows - 1
    spans: dict[int, Span] = {}
    for place, node in enumerate(graph.nodes):
        if (whole := _ANY.get(node.type)) is not None:
            span = inputs.get(node.operation) or _span(graph, node, spans, integers) or whole
            spans[place] = span if whole[0] <= span[0] and span[1] <= whole[1] else whole  # or it may wrap
    doubtful = [
        load for (load, x), size in zip(indices, sizes, strict=True) if spans[x][0] < 0 or spans[x][1] >= size
    ]
    return frozenset(pair_loads(graph)).difference(doubtful)


def _span(graph: Graph, node: Node, spans: dict[int, Span], integers: Sequence[int]) -> Span | None:
    if node.type == BOOL or not all(x in spans for x in node.operands):
        return None
    operands = [spans[x] for x in node.operands]
    match node.operation:
        case "constant":
            return int(node.literals[0]), int(node.literals[0])
        case "integer":
            return integers[int(node.literals[0])], integers[int(node.literals[0])]
        case "cast":
            return operands[0]
        case "neg":
            return -operands[0][1], -operands[0][0]
        case "abs":
            low, high = operands[0]
            return max(low, -high, 0), max(high, -low)
        case "where":
            return min(operands[1][0], operands[2][0]), max(operands[1][1], operands[2][1])
        case "sub" if span := _remainder_span(graph, node, spans):
            return span
        case name if name in _MONOTONIC:
            corners = [_MONOTONIC[name](x, y) for x in operands[0] for y in operands[1]]
            return min(corners), max(corners)
    return None


def _remainder_span(graph: Graph, difference: Node, spans: dict[int, Span]) -> Span | None:
    """The span of x - x // n * n, which is how a graph holds x % n. None for any other difference."""
    x, product = difference.operands[0], graph.nodes[difference.operands[1]]
    if product.operation != "mul":
        return None
    quotient, factor = graph.nodes[product.operands[0]], spans[product.operands[1]]
    if quotient.operation != "floor_divide_positive" or quotient.operands[0] != x:
        return None
    return (0, factor[0] - 1) if spans[quotient.operands[1]] == factor else None
