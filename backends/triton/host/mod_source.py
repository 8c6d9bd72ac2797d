"""Writes a graph's nodes as Triton functions. The text holds only fixed templates and numbers."""

import collections
import functools
import hashlib
import itertools
import linecache
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx._core.mods import FULL, PARTIAL
from attnx._mods.derivatives import derivatives_of
from attnx._mods.graph import BOOL, FLOAT, INPUTS, INT32, INT64, Graph, Node, read_graph
from attnx.backends.triton.kernels import scalar_functions

_TYPES = {BOOL: "tl.int1", INT32: "tl.int32", INT64: "tl.int64", FLOAT: "tl.float32"}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_TRITONS_OWN = ("abs", "floor", "exp", "exp2", "log", "log2", "sin", "cos", "erf")
_OUR_OWN = ("log1p", "expm1", "fmod", "floor_divide", "shift_left", "shift_right")
_TEMPLATES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_SIGNS | _COMPARISONS).items()},
    **{name: f"tl.{name}({{all}})" for name in (*_TRITONS_OWN, "where", "minimum", "maximum")},
    **{name: f"{name}({{all}})" for name in _OUR_OWN},
    "detach": "{0}",
    "neg": "-{0}",
    "not": "~{0}",
    "pow": "power({all})",
    "sqrt": "tl.sqrt({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "tanh": "tanh({0}, V)",
    "block_state": "state",
    "in_blocks": f"({{0}} == {FULL}) | (({{0}} == {PARTIAL}) & {{1}})",
}
_KEEPING_NAN = {
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {all})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {all})",
}
# A last bit matters before a step: 6 / 3 must not be rounded down to 1.
_BEFORE_A_STEP = {
    "div": "tl.div_rn({all})",
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "precise_tanh({0})",
    "pow": "precise_power({all})",
}
_STEPS = ("floor", "fmod", "cast", *_COMPARISONS)
_DEEPEST_SPLIT = 6  # of an index into terms, whose number may double at each level
_ONE = Node("constant", FLOAT, (1.0,), ())
_POSITIONS = "batch, head, query, row, key"
_file_numbers = itertools.count()


@dataclass(frozen=True)
class Generated:
    """A Triton function as a kernel's constant. Its digest tells kernels apart in Triton's caches."""

    digest: str
    function: Any = field(compare=False, repr=False)


class Addressing(NamedTuple):
    """How a graph's loads find their elements."""

    is_wide: bool  # with 64-bit offsets
    in_range: frozenset[int]  # the loads whose indices need no wrapping or clamping within the call's lengths


def size_field(tensor: Any, axis: int, is_wide: bool) -> str:
    """The name of a size among what the functions read. Names that end in "wide" are passed in 64 bits."""
    return f"size{tensor}_{axis}{'_wide' * is_wide}"


def stride_field(tensor: Any, axis: int, is_wide: bool) -> str:
    return f"step{tensor}_{axis}{'_wide' * is_wide}"


def integer_field(node: Node) -> str:
    return f"integer{node.literals[0]}{'_wide' * (node.type == INT64)}"


def before_a_step(graph: Graph) -> set[int]:
    """The nodes on which a comparison, a rounding or a cast depends."""
    return set(graph.needed_for(place for place, node in enumerate(graph.nodes) if node.operation in _STEPS))


class _Writer:
    def __init__(self, graph: Graph, addressing: Addressing) -> None:
        self._graph, self._before_a_step = graph, before_a_step(graph)
        self._is_wide, self._in_range = addressing

    def function(self, arguments: str, needed: Sequence[int], result: str) -> Generated:
        lines = [f"def generated({arguments}, C, V: tl.constexpr):"]
        lines += [f"    node{place} = {self._expression(place)}" for place in self._graph.needed_for(needed)]
        return _compiled("\n".join([*lines, f"    return {result}\n"]))

    def _expression(self, place: int) -> str:
        node = self._graph.nodes[place]
        operation, kind, operands = node.operation, _TYPES[node.type], [f"node{x}" for x in node.operands]
        if operation in INPUTS:
            return operation
        if operation == "constant":
            return f"tl.cast({node.literals[0]!r}, {kind})"
        if operation == "integer":
            return f"tl.cast(C.{integer_field(node)}, {kind})"
        if operation == "real":
            return f"tl.cast(C.real{node.literals[0]}, {kind})"
        if operation in ("cast", "load"):
            value = operands[0] if operation == "cast" else self._load(place)
            return f"{value} != 0" if node.type == BOOL else f"{value}.to({kind})"
        if operation == "floor_divide_positive":
            divisor = self._graph.nodes[node.operands[1]].literals[0]
            return f"floor_divide_positive({operands[0]}, C.multiplier{divisor}, C.shift{divisor})"
        template = _TEMPLATES[operation]
        if node.type == FLOAT:
            template = _KEEPING_NAN.get(operation, template)
        if place in self._before_a_step:
            template = _BEFORE_A_STEP.get(operation, template)
        return template.format(*operands, all=", ".join(operands))

    def _sizes(self, load: Node) -> list[str]:
        return [
            f"C.{size_field(load.literals[0], axis, self._is_wide)}" for axis in range(len(load.operands))
        ]

    def _load(self, place: int) -> str:
        tensor, axes = self._graph.nodes[place].literals[0], range(len(self._graph.nodes[place].operands))
        strides = [f"C.{stride_field(tensor, axis, self._is_wide)}" for axis in axes]
        return f"gather(C.tensor{tensor} + ({self._offset(place, strides)}), V)"

    def contiguous_place(self, place: int) -> str:
        """Where the element that a load reads lies in a contiguous tensor of that shape."""
        sizes = self._sizes(self._graph.nodes[place])
        return self._offset(place, [" * ".join(["1", *sizes[axis + 1 :]]) for axis in range(len(sizes))])

    def _offset(self, place: int, strides: Sequence[str]) -> str:
        graph, load = self._graph, self._graph.nodes[place]
        axes = list(zip(load.operands, self._sizes(load), strides, strict=True))
        if place not in self._in_range:
            steps = [f"within(node{x}, {size}, {self._is_wide}) * ({stride})" for x, size, stride in axes]
            return " + ".join(steps) or "batch * 0"
        # What varies by query alone and by key alone is summed first, which leaves one addition for a pair.
        groups = collections.defaultdict(list)
        for index, _, stride in axes:
            for x, factor in self._terms(index, stride, _DEEPEST_SPLIT):
                groups[graph.varies_by_key(x), graph.varies_by_row(x)].append(f"{_narrow(x)} * ({factor})")
        total = " + ".join(f"({' + '.join(groups[kind])})" for kind in sorted(groups))
        # A tile still reaches past the call's lengths.
        return f"at_most({total}, {' + '.join(f'({size} - 1) * {stride}' for _, size, stride in axes)})"

    def _terms(self, place: int, factor: str, depth: int) -> list[tuple[int, str]]:
        """An integer node times a factor, as a sum of nodes that each have a factor."""
        graph, node = self._graph, self._graph.nodes[place]
        if depth and graph.varies_by_pair(place) and node.type != BOOL:
            if node.operation in ("add", "sub"):
                (first, second), sign = node.operands, "-1 * " * (node.operation == "sub")
                return self._terms(first, factor, depth - 1) + self._terms(second, sign + factor, depth - 1)
            if node.operation == "mul":
                for x, other in (node.operands, node.operands[::-1]):
                    if not (graph.varies_by_row(other) or graph.varies_by_key(other)):
                        return self._terms(x, f"{factor} * {_narrow(other)}", depth - 1)
        return [(place, factor)]


def _narrow(place: int) -> str:
    """A term may wrap around in 32 bits, since the sum that is in range comes out the same."""
    return f"node{place}.to(tl.int32)"


def _compiled(source: str) -> Generated:
    digest = hashlib.sha256(source.encode()).hexdigest()[:32]
    # Triton reads a function's source, and tells functions apart by their names.
    source, name = source.replace("generated", f"mod_{digest}", 1), f"<attnx function {next(_file_numbers)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {**vars(scalar_functions), "tl": tl}
    exec(compile(source, name, "exec"), scope)
    function = scope[f"mod_{digest}"]
    weakref.finalize(function, linecache.cache.pop, name, None)
    return Generated(digest, triton.jit(function))


@functools.lru_cache(256)
def score_function(text: str, addressing: Addressing) -> Generated:
    """From a score and its positions to the new score, and its derivative by the old one."""
    graph, derivative, _ = derivatives_of(text)
    assert graph.score is not None
    needed = [graph.score] if derivative is None else [graph.score, derivative]
    result = f"node{graph.score}, {1.0 if derivative is None else f'node{derivative}'}"
    return _Writer(graph, addressing).function(f"score, {_POSITIONS}", needed, result)


@functools.lru_cache(256)
def mask_function(text: str, addressing: Addressing) -> Generated:
    """From a block's state and the positions to whether the key is visible."""
    graph = read_graph(text)
    assert graph.mask is not None
    return _Writer(graph, addressing).function(f"state, {_POSITIONS}", [graph.mask], f"node{graph.mask}")


@functools.lru_cache(256)
def loads_function(text: str, addressing: Addressing, loads: tuple[int, ...]) -> Generated:
    """From a score and its positions to, for each load, the place that it reads and any derivative but 1."""
    graph, _, derivatives = derivatives_of(text)
    writer = _Writer(graph, addressing)
    needed = [x for load in loads for x in (derivatives[load], *graph.nodes[load].operands)]
    factors = {x: "" if graph.nodes[derivatives[x]] == _ONE else f"node{derivatives[x]}" for x in loads}
    pairs = "".join(f"({writer.contiguous_place(x)}, {factors[x]}), " for x in loads)
    return writer.function(f"score, {_POSITIONS}", needed, f"({pairs})")
