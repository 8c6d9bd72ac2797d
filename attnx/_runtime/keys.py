"""The keys under which a prepared call is kept. They are derived from every field of the call.

A call's *form* is all that is known of it but its sizes, strides and values. Its *kind* adds the sizes that
are no lengths, and those relations among the lengths that a check or a feature depends on.
"""

import operator
from collections.abc import Hashable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.options import OPTIONS
from attnx._core.scalars import MAX_LENGTH, MAX_OFFSET
from attnx._core.structure import Picker, picker, structure_of
from attnx._torch.private import is_zero_tensor

Key = tuple[Any, ...]

# The numbers that change with the lengths. A prepared call takes them as they come.
LENGTH_FIELDS = ("q_offset", "max_seqlen_q", "max_seqlen_k")
_LETTERS = "LSTBNP"  # of the axes that are lengths

_facts, _shape = operator.attrgetter("dtype", "device", "requires_grad", "ndim"), operator.attrgetter("shape")


class _Pickers(NamedTuple):
    """Where the parts of a call lie, given its fields' types."""

    tensors: Picker
    constants: Picker
    lengths: Picker


_pickers: dict[tuple[type, ...], _Pickers | None] = {}


def form_and_sizes(raw: Call, context: Hashable) -> tuple[Key, Key] | None:
    """The call's form and its sizes, as two cache keys. None for a call that is never prepared.

    The form may hold something that cannot be hashed.
    """
    types, window = tuple(map(type, raw)), raw.window
    pick = _pickers.get(types) or _pickers.setdefault(types, _pickers_for(raw))
    if pick is None:
        return None
    tensors = pick.tensors(raw)
    if raw.mods is not None:
        # No check and no route depends on what the functions read, unless it needs a gradient.
        if not all(type(x) in (Tensor, torch.nn.Parameter) for x in raw.mods.tensors):
            return None
        context = context, raw.mods[1:4], tuple(map(_facts, raw.mods.tensors))
    # `pick` stands for the other types, without which True would equal 1.
    sides = tuple(map(type, window)) if type(window) is tuple else None
    try:
        for x in tensors:
            if not x.data_ptr() or x.is_neg() or is_zero_tensor(x):
                return None  # it is empty, or its values do not lie in plain memory
        form = id(pick), context, sides, pick.constants(raw), *map(_facts, tensors)
        return form, (*map(_shape, tensors), pick.lengths(raw))
    except RuntimeError:  # a sparse tensor has no address, and a nested one no shape
        return None


def _pickers_for(raw: Call) -> _Pickers | None:
    """The functions that pick out the call's tensors, constants and lengths.

    None if the call has a tensor subclass, or a tensor where a number belongs.
    """
    structure = structure_of(raw._replace(mods=None))
    names = structure.tensor_names
    if not all(
        OPTIONS[name].axes and type(getattr(raw, name)) in (Tensor, torch.nn.Parameter) for name in names
    ):
        return None
    if names[:3] != OPERAND_FIELDS or type(raw.q_offset) not in (int, Tensor, type(None)):
        return None
    if not type(raw.max_seqlen_q) is type(raw.max_seqlen_k) is int:
        return None
    others = [name for name in Call._fields if name not in (*names, "mods")]
    constants = picker([Call._fields.index(name) for name in others if name not in LENGTH_FIELDS])
    lengths = picker([Call._fields.index(name) for name in others if name in LENGTH_FIELDS])
    return _Pickers(structure.tensors, constants, lengths)


class KindFinder:
    """Finds the kinds of the calls of one form, which has been through the checks."""

    def __init__(self, example: Call) -> None:
        structure = structure_of(example._replace(mods=None))
        ranks = [x.dim() for x in structure.tensors(example)]
        is_ragged = example.cu_seqlens_q is not None or example.cache_seqlens is not None
        # Where each length stands among the sizes of all tensors in turn.
        places = {
            (name, letter): end + axis
            for name, rank, end in zip(structure.tensor_names, ranks, accumulate(ranks), strict=True)
            for letter in (_LETTERS if is_ragged else "LST")
            if (axis := OPTIONS[name].axis(letter)) is not None and -axis <= rank
        }
        self._places = [(place, letter, _LETTERS.index(letter)) for (_, letter), place in places.items()]
        self._rows, self._keys = places["query", "L"], places["key", "S"]
        self._batch = places.get(("query", "B"))
        self._offsets, self._pages = places.get(("cu_seqlens_q", "N")), places.get(("block_table", "P"))

    def kind_of(self, raw: Call, sizes: Key) -> Key | None:
        """The key of the call's kind, or None if a length is past its limit."""
        kind: list[Any] = []
        for shape in sizes[:-1]:
            kind += shape
        rows = kind[self._rows]
        keys = capacity = kind[self._keys]
        batch = offsets = pages = None
        if self._offsets is not None:
            if not (0 <= raw.max_seqlen_q <= MAX_LENGTH and 0 <= raw.max_seqlen_k <= MAX_LENGTH):
                return None
            offsets = kind[self._offsets]
            batch = offsets - 1
        elif self._batch is not None:
            batch = kind[self._batch]
        if self._pages is not None:
            pages = kind[self._pages]
            capacity = keys * pages
        if rows > MAX_LENGTH or capacity > MAX_LENGTH:
            return None
        lengths = rows, keys, rows + keys, batch, offsets, pages
        for place, letter, which in self._places:
            if kind[place] == lengths[which] != 1:  # a size of 1 broadcasts, so it stays as it is
                kind[place] = letter
        if type(offset := raw.q_offset) is int:
            kind += (
                offset == 0,
                offset == keys - rows,
                offset >= keys - 1,
                -MAX_OFFSET <= offset <= MAX_OFFSET,
            )
        kind += self, rows == keys, offsets == 2 and raw.cache_seqlens is not None  # no length broadcasts
        return tuple(kind)
