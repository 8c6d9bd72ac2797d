"""The graph of a call's functions: operations on scalars, for one pair of a query and a key.

Its text is `operation:type:arguments` for each node in turn, joined by semicolons. Saved programs hold that
text, so an operation never changes its meaning. An operation's operands all have one type, except for a
condition and for indices.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from attnx._core.errors import UnsupportedError

BOOL, INT32, INT64, FLOAT = TYPES = ("bool", "int32", "int64", "float")  # each promotes to the later ones

# `query` is the query's key position, and `row` its place among the queries.
INPUTS = ("score", "batch", "head", "query", "row", "key")
# How many of a node's first arguments are plain numbers and not nodes. None means all.
_LITERALS: dict[str, int | None] = {
    **dict.fromkeys(INPUTS, 0),
    "constant": 1,
    "integer": 1,  # a place in Mods.integers
    "real": 1,  # in Mods.floats
    "load": 1,  # in Mods.tensors; then an index for each dimension
    "block_state": None,  # two places in Mods.integers for a block's size, then the lists' in Mods.tensors
}
# fmt: off
OPERATIONS = frozenset({
    "cast", "detach", "where", "lt", "le", "eq", "ne", "and", "or", "xor", "not", "shift_left", "shift_right",
    "add", "sub", "mul", "div", "neg", "abs", "minimum", "maximum", "pow", "floor", "sqrt", "fmod",
    "exp", "exp2", "log", "log2", "log1p", "expm1", "sin", "cos", "tanh", "sigmoid", "erf",
    "floor_divide",  # of integers
    "floor_divide_positive",  # of an int32 by an `integer` node above 0, which kernels do without dividing
    "in_blocks",  # of a block's state and of what its mask function says
    "score_result", "mask_result",
})
# fmt: on
_ROW_INPUTS, _PAIR_INPUTS = frozenset({"query", "row"}), frozenset({"score", "block_state"})


class Node(NamedTuple):
    operation: str
    type: str
    literals: tuple[int | float, ...]
    operands: tuple[int, ...]  # earlier nodes


class Graph:
    """The nodes of a graph's text, and what each depends on."""

    def __init__(self, text: str) -> None:
        self.nodes = [_parse_node(word, place) for place, word in enumerate(text.split(";"))]
        self.inputs: list[frozenset[str]] = []
        for node in self.nodes:
            own = {node.operation} if node.operation in (*INPUTS, "block_state") else set()
            self.inputs.append(frozenset(own.union(*[self.inputs[x] for x in node.operands])))
        last = {node.operation: node for node in self.nodes}
        self.score = last["score_result"].operands[0] if "score_result" in last else None
        self.mask = last["mask_result"].operands[0] if "mask_result" in last else None
        self.blocks = last.get("block_state")

    @property
    def has_only_blocks(self) -> bool:
        """Whether the block mask is all that hides keys, so that its full blocks need no test."""
        return self.mask is not None and self.nodes[self.mask].operation == "in_blocks"

    def varies_by_row(self, place: int) -> bool:
        return not self.inputs[place].isdisjoint(_ROW_INPUTS | _PAIR_INPUTS)

    def varies_by_key(self, place: int) -> bool:
        return not self.inputs[place].isdisjoint({"key", *_PAIR_INPUTS})

    def varies_by_pair(self, place: int) -> bool:
        return self.varies_by_row(place) and self.varies_by_key(place)

    def needed_for(self, results: Iterable[int]) -> list[int]:
        """The nodes from which these are computed, themselves included, in order."""
        needed = set(results)
        for place in reversed(range(len(self.nodes))):
            if place in needed:
                needed.update(self.nodes[place].operands)
        return sorted(needed)


def _parse_node(word: str, place: int) -> Node:
    operation, kind, listed = word.split(":")
    if kind not in TYPES or not (operation in OPERATIONS or operation in _LITERALS):
        raise UnsupportedError(
            f"This program was saved by a later attnx: a function in it has {operation!r} of {kind!r}. "
            "Upgrade attnx."
        )
    arguments, count = listed.split(",") if listed else [], _LITERALS.get(operation, 0)
    count = len(arguments) if count is None else count
    literal = float if operation == "constant" and kind == FLOAT else int
    operands = tuple(int(x) for x in arguments[count:])
    if not all(0 <= x < place for x in operands):
        raise UnsupportedError(f"This program is damaged: node {place} of a function reads {operands}.")
    return Node(operation, kind, tuple(literal(x) for x in arguments[:count]), operands)


read_graph = functools.lru_cache(256)(Graph)
