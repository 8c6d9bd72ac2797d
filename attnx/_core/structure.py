"""Takes a call apart into its tensors and the rest, and puts it together again."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from attnx._core.call import Call
from attnx._core.mods import CAPTURE_NAMES, Mods

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


def picker(places: Sequence[int]) -> Picker:
    """A quick function that gives the items at these places of a tuple, or of a list."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Structure:
    """Which fields of a call hold tensors. There is one instance for each combination of types and graph."""

    def __init__(self, types: tuple[type, ...]) -> None:
        self.types = types
        tensors = [place for place, kind in enumerate(types) if issubclass(kind, Tensor)]
        others = [place for place in range(len(types)) if place not in tensors]
        self.tensor_names = tuple(Call._fields[place] for place in tensors)
        self.other_names = tuple(Call._fields[place] for place in others)
        self.tensors: Picker = picker(tensors)
        self.others: Picker = picker(others)
        self._in_order = picker([[*tensors, *others].index(place) for place in range(len(types))])

    def join(self, tensors: Sequence[Any], others: Sequence[Any]) -> Call:
        return tuple.__new__(Call, self._in_order((*tensors, *others)))


class _StructureWithMods(Structure):
    """The same for a call with functions. What they read follows the call's own tensors and numbers."""

    def __init__(self, types: tuple[type, ...], form: tuple[Any, ...], counts: tuple[int, ...]) -> None:
        super().__init__(types)
        self._form, (captures, integers, floats) = form, counts
        self._own_tensors, self._own_others = len(self.tensor_names), len(self.other_names)
        self._integers_end = self._own_others + integers
        self.tensor_names += CAPTURE_NAMES[:captures]
        self.other_names += (*(f"integer{i}" for i in range(integers)), *(f"float{i}" for i in range(floats)))
        own_tensors, own_others = self.tensors, self.others
        self.tensors = lambda call: own_tensors(call) + call[_MODS].tensors
        self.others = lambda call: (
            own_others((*call[:_MODS], None, *call[_MODS + 1 :])) + call[_MODS].integers + call[_MODS].floats
        )

    def join(self, tensors: Sequence[Any], others: Sequence[Any]) -> Call:
        call = super().join(tensors[: self._own_tensors], others[: self._own_others])
        numbers = others[self._own_others : self._integers_end], others[self._integers_end :]
        return call._replace(
            mods=Mods._make((*self._form, *map(tuple, (tensors[self._own_tensors :], *numbers)), None))
        )


_MODS = Call._fields.index("mods")
_structures: dict[tuple[type, ...], Structure] = {}
_structure_with_mods = functools.lru_cache(1024)(_StructureWithMods)


def structure_of(call: Call) -> Structure:
    types = tuple(map(type, call))
    if (mods := call.mods) is not None:
        return _structure_with_mods(
            types, mods[:4], (len(mods.tensors), len(mods.integers), len(mods.floats))
        )
    return _structures.get(types) or _structures.setdefault(types, Structure(types))
