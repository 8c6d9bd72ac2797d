"""Rewrites a call's functions for vmap's samples, which are laid end to end along the batch or the heads."""

from collections.abc import Set

from attnx._core.mods import Mods
from attnx._mods.graph import INT32, read_graph


def for_samples(mods: Mods, axis: str, size: int, per_sample: Set[int]) -> Mods:
    """The functions for a call whose `axis`, "batch" or "head", counts through `size` for each sample.

    The captured tensors at the places `per_sample` have a new first dimension, for the sample.
    """
    words: list[str] = []

    def add(operation: str, kind: str, *arguments: object) -> int:
        words.append(f"{operation}:{kind}:{','.join(map(str, arguments))}")
        return len(words) - 1

    joint, count = add(axis, INT32), add("integer", INT32, len(mods.integers))
    sample = add("floor_divide_positive", INT32, joint, count)
    within_sample = add("sub", INT32, joint, add("mul", INT32, sample, count))
    places: list[int] = []  # where each node went
    for node in read_graph(mods.graph).nodes:
        operands = [places[x] for x in node.operands]
        if node.operation == "load" and node.literals[0] in per_sample:
            operands.insert(0, sample)
        is_axis = node.operation == axis
        places.append(within_sample if is_axis else add(node.operation, node.type, *node.literals, *operands))
    return mods._replace(graph=";".join(words), integers=(*mods.integers, max(size, 1)))


def block_list_places(mods: Mods) -> tuple[int, ...]:
    """The places of a block mask's lists among the captured tensors."""
    node = read_graph(mods.graph).blocks
    return () if node is None else tuple(map(int, node.literals[2:]))
