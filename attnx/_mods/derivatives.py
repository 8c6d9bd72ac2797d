"""The derivatives of a score function, as further nodes of its graph."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnx._mods.functions import FUNCTIONS
from attnx._mods.graph import FLOAT, Graph, read_graph
from attnx._mods.recorder import Recorder, Value


class Derivatives(NamedTuple):
    """A graph with the nodes for its result's derivatives. Its earlier nodes keep their places."""

    graph: Graph
    of_score: int | None  # None if it is 1, as when the function only adds to the score
    of_loads: dict[int, int]  # for each load that the result depends on smoothly

    def loads_of(self, captures: frozenset[int]) -> list[int]:
        return [place for place in self.of_loads if self.graph.nodes[place].literals[0] in captures]


class _Extender(Recorder):
    """Records after a graph's own nodes. The numbers in the rules are constants."""

    def __init__(self, text: str) -> None:
        super().__init__(torch.device("meta"), FUNCTIONS)
        self.words = text.split(";")
        self.most_nodes *= 16

    def number(self, number: Any, kind: str) -> Value:
        return self.cast(self.constant(number), kind)


def _share_of_larger(d: Value, x: Value, other: Value) -> Value:
    return d.where(x != other, d * 0.5).masked_fill(x < other, 0.0)


def _power_by_base(d: Value, y: Value, x: Value, exponent: Value) -> Value:
    return (d * exponent * x ** (exponent - 1.0)).masked_fill(exponent == 0.0, 0.0)


def _power_by_exponent(d: Value, y: Value, x: Value, exponent: Value) -> Value:
    return d * (y * x.log()).masked_fill((x == 0.0) & (exponent >= 0.0), 0.0)


# For each operand, its gradient from the result's, the result and the operands. They are torch's own rules.
_RULES: dict[str, tuple[Callable[..., Value] | None, ...]] = {
    "add": (lambda d, *_: d, lambda d, *_: d),
    "sub": (lambda d, *_: d, lambda d, *_: -d),
    "mul": (lambda d, y, a, b: d * b, lambda d, y, a, b: d * a),
    "div": (lambda d, y, a, b: d / b, lambda d, y, a, b: -d * (y / b)),
    "fmod": (lambda d, *_: d, lambda d, y, a, b: -d * ((a - y) / b).round()),
    "neg": (lambda d, *_: -d,),
    "abs": (lambda d, y, x: d * x.sign(),),
    "maximum": (lambda d, y, a, b: _share_of_larger(d, a, b), lambda d, y, a, b: _share_of_larger(d, b, a)),
    "minimum": (lambda d, y, a, b: _share_of_larger(d, b, a), lambda d, y, a, b: _share_of_larger(d, a, b)),
    "where": (None, lambda d, y, c, *_: d.where(c, 0.0), lambda d, y, c, *_: d.masked_fill(c, 0.0)),
    "pow": (_power_by_base, _power_by_exponent),
    "sqrt": (lambda d, y, x: d / (2.0 * y),),
    "exp": (lambda d, y, x: d * y,),
    "exp2": (lambda d, y, x: d * y * math.log(2),),
    "expm1": (lambda d, y, x: d * (y + 1.0),),
    "log": (lambda d, y, x: d / x,),
    "log2": (lambda d, y, x: d / (x * math.log(2)),),
    "log1p": (lambda d, y, x: d / (x + 1.0),),
    "sin": (lambda d, y, x: d * x.cos(),),
    "cos": (lambda d, y, x: -d * x.sin(),),
    "tanh": (lambda d, y, x: d * (1.0 - y * y),),
    "sigmoid": (lambda d, y, x: d * y * (1.0 - y),),
    "erf": (lambda d, y, x: d * (-x * x).exp() * (2 / math.sqrt(math.pi)),),
}


@functools.lru_cache(256)
def derivatives_of(text: str) -> Derivatives:
    """Differentiate a graph's score function, from its result backwards."""
    graph, r = read_graph(text), _Extender(text)
    assert graph.score is not None
    values, one = [Value(r, place, node.type) for place, node in enumerate(graph.nodes)], r.constant(1.0)
    found = {graph.score: one}
    for place in reversed(range(graph.score + 1)):
        node = graph.nodes[place]
        if place in found and node.type == FLOAT:
            operands = [values[x] for x in node.operands]
            for x, rule in zip(node.operands, _RULES.get(node.operation, ()), strict=False):
                if rule is not None:
                    share = rule(found[place], values[place], *operands)
                    found[x] = found[x] + share if x in found else share
    score = next(place for place, node in enumerate(graph.nodes) if node.operation == "score")
    of_score = found[score] if score in found else r.constant(0.0)
    of_loads = {x: d.place for x, d in sorted(found.items()) if graph.nodes[x].operation == "load"}
    return Derivatives(Graph(";".join(r.words)), None if of_score is one else of_score.place, of_loads)
