"""Runs a derivative for all of vmap's samples as one call, with the samples among its batch or its heads."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from attnx._core.derivative import RESULTS, Derivative
from attnx._core.mods import CAPTURE_NAMES, CAPTURE_PLACES
from attnx._core.options import OPTIONS, TERMS
from attnx._core.structure import structure_of
from attnx._mods.samples import block_list_places, for_samples

# Gives what is wanted of a derivative, and the backend whose saved results are among it, if any.
Run = Callable[[Derivative], tuple[dict[str, Tensor], Any]]

_RESULT_AXES = {"out": "BH", "lse": "BH", "stats": ".BH"}
_PAGED_AXES = {"key": ".H", "value": ".H"}


def run_samples(
    run: Run, derivative: Derivative, mapped: frozenset[str], count: int
) -> tuple[dict[str, Tensor], Any]:
    """`run` for `count` samples, which are the first dimension of its results.

    The same holds for every tensor with a name in `mapped`: the call's own, its directions and so on.
    """
    for letter in "BH":
        if count and (folding := _Folding(derivative, mapped, count, letter)).is_possible():
            found, saved_by = run(folding.folded())
            return {name: folding.unfold(name, x) for name, x in found.items()}, saved_by
    # One run on zeros tells the shapes where there is no sample.
    each = [run(_sample(derivative, mapped, place))[0] for place in range(count) or [None]]  # type: ignore[list-item]
    return {
        name: torch.stack([x[name] for x in each])[:count] for name in derivative.wanted & each[0].keys()
    }, None


def _call_tensors(derivative: Derivative) -> Iterator[tuple[str, Tensor]]:
    structure = structure_of(derivative.call)
    return zip(structure.tensor_names, structure.tensors(derivative.call), strict=True)


def _changed(derivative: Derivative, change: Callable[[str, Tensor], Tensor]) -> Derivative:
    """The derivative with all its tensors changed."""

    def for_kernels(name: str, x: Tensor) -> Tensor:
        x = change(name, x)
        return x.contiguous() if name in OPTIONS and x.dtype == torch.int32 else x

    call = derivative.call.with_named({name: for_kernels(name, x) for name, x in _call_tensors(derivative)})
    saved = {name: change(name, x) for name, x in derivative.saved.items()}
    return derivative.with_each(change)._replace(call=call, saved=saved)


def _sample(derivative: Derivative, mapped: frozenset[str], place: int | None) -> Derivative:
    def pick(name: str, x: Tensor) -> Tensor:
        return x if name not in mapped else x.new_zeros(x.shape[1:]) if place is None else x[place]

    return _changed(derivative, pick)


class _Folding:
    """Lays the samples end to end along one axis, "B" or "H"."""

    def __init__(self, derivative: Derivative, mapped: frozenset[str], count: int, letter: str) -> None:
        self._derivative, self._mapped, self._count, self._letter = derivative, mapped, count, letter
        call = derivative.call
        self._shapes = {name: x.shape[name in mapped :] for name, x in _call_tensors(derivative)}
        self._size = self._shapes["query"]["BH".index(letter)]
        lists = () if call.mods is None else block_list_places(call.mods)
        self._axes: Mapping[str, str] = {
            **{name: OPTIONS[name].axes for name in self._shapes if name in OPTIONS},
            **{CAPTURE_NAMES[place]: "BH" for place in lists},
            **(_PAGED_AXES if call.block_table is not None else {}),
            **_RESULT_AXES,
        }

    def is_possible(self) -> bool:
        """Whether each tensor that differs among the samples has this axis, or is read by a function."""
        if self._letter == "B" and self._derivative.call.cu_seqlens_q is not None:
            return False
        if self._letter == "H" and any(self._axes.get(name) == "K" and x for name, x in self._shapes.items()):
            return False  # a cache's scale for each key head
        return all(self._letter in self._axes.get(name, self._letter) for name in self._mapped)

    def folded(self) -> Derivative:
        derivative = _changed(self._derivative, self._fold)
        if (mods := derivative.call.mods) is None:
            return derivative
        per_sample = {CAPTURE_PLACES[name] for name in self._mapped if name not in self._axes}
        mods = for_samples(mods, "batch" if self._letter == "B" else "head", self._size, per_sample)
        return derivative._replace(call=derivative.call._replace(mods=mods))

    def _place(self, name: str) -> int | None:
        """Where the axis lies in one sample of a tensor. -1 for slopes that leave out the batch."""
        if self._letter not in (axes := self._axes.get(name, "")):
            return None
        return axes.index(self._letter) - (name == "alibi_slopes" and len(self._shapes[name]) == 1)

    def _fold(self, name: str, x: Tensor) -> Tensor:
        if (place := self._place(name)) is None:
            return x
        may_broadcast = name in (*TERMS, *CAPTURE_NAMES)
        if name not in self._mapped:
            if place < 0 or (may_broadcast and x.shape[place] == 1):
                return x
            x = x.expand(self._count, *x.shape)
        if place < 0:
            x, place = x.unsqueeze(1), 0
        x = x.movedim(0, place)
        # A backend repeats a term's batch entries by itself, and a key's heads.
        is_repeated_later = name in (TERMS if self._letter == "B" else ("key", "value"))
        if x.shape[place + 1] == 1 and not is_repeated_later:
            x = x.expand(*x.shape[: place + 1], self._size, *x.shape[place + 2 :])
        return x.flatten(place, place + 1)

    def unfold(self, name: str, x: Tensor) -> Tensor:
        """A result or a gradient of the folded call, with the samples first."""
        if (place := self._place(name)) is None:
            return x
        place = max(place, 0)
        x = x.unflatten(place, (self._count, x.shape[place] // self._count)).movedim(place, 0)
        if name in (*RESULTS, "stats") or x.shape[1:] == self._shapes[name]:
            return x
        return x.sum(place + 1).reshape(self._count, *self._shapes[name])
