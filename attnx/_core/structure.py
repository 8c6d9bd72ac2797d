"""Takes a call apart into its tensors and the rest, and puts it together again."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from attnx._core.call import Call

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


def picker(places: Sequence[int]) -> Picker:
    """A quick function that gives the items at these places of a tuple, or of a list."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Structure:
    """Which fields of a call hold tensors. There is one instance for each combination of types."""

    def __init__(self, types: tuple[type, ...]) -> None:
        self.types = types
        tensors = [place for place, kind in enumerate(types) if issubclass(kind, Tensor)]
        others = [place for place in range(len(types)) if place not in tensors]
        self.tensor_names = tuple(Call._fields[place] for place in tensors)
        self.tensors, self.others = picker(tensors), picker(others)
        self._in_order = picker([[*tensors, *others].index(place) for place in range(len(types))])

    def join(self, tensors: Sequence[Any], others: Sequence[Any]) -> Call:
        return tuple.__new__(Call, self._in_order((*tensors, *others)))


_structures: dict[tuple[type, ...], Structure] = {}


def structure_of(call: Call) -> Structure:
    types = tuple(map(type, call))
    return _structures.get(types) or _structures.setdefault(types, Structure(types))
