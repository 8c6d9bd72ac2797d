"""The two keys under which a prepared call is kept. Both are derived from every field of the call.

The *signature* holds all that is known of a call but its tensors' values and strides. The *kind* also leaves
out the lengths, and keeps only those relations among them that a check or a feature depends on.
"""

import functools
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.options import OPTIONS
from attnx._core.scalars import MAX_LENGTH, MAX_OFFSET
from attnx._core.structure import Picker, Structure, picker, structure_of

Key = tuple[Any, ...]

# The numbers that change with the lengths. A prepared call takes them as they come.
LENGTH_FIELDS = ("q_offset", "max_seqlen_q", "max_seqlen_k")

_facts = operator.attrgetter("shape", "dtype", "device", "requires_grad")
_address, _is_negated = Tensor.data_ptr, Tensor.is_neg


class _KindReader(NamedTuple):
    """What the kind of a call with one Structure is made of."""

    constants: Picker
    length_axes: tuple[tuple[tuple[int, str], ...], ...]  # for each tensor: their places and their letters


def signature_of(raw: Call, context: Hashable) -> Key | None:
    """None if a tensor's values do not lie in plain memory. The result may hold what cannot be hashed."""
    structure, window = structure_of(raw), raw.window
    if _kind_reader(structure) is None:
        return None
    tensors = structure.tensors(raw)
    # The structure holds the other types, without which True would equal 1.
    sides = tuple(map(type, window)) if type(window) is tuple else None
    try:
        if not all(map(_address, tensors)) or any(map(_is_negated, tensors)):
            return None
        return structure, context, sides, structure.others(raw), *map(_facts, tensors)
    except RuntimeError:  # a sparse tensor has no address, and a nested one no shape
        return None


def kind_of(raw: Call, signature: Key) -> Key | None:
    """None if a length is past its limit, or a tensor has too few dimensions to show one."""
    structure, context, sides, _, *tensors = signature
    reader = _kind_reader(structure)
    assert reader is not None
    try:
        rows, keys = tensors[0][0][-2], tensors[1][0][-2]
        sizes = {"L": rows, "S": keys, "T": rows + keys}
        if raw.cu_seqlens_q is not None:
            sizes["N"] = raw.cu_seqlens_q.shape[0]
            sizes["B"] = sizes["N"] - 1
        elif raw.cache_seqlens is not None:
            sizes["B"] = tensors[0][0][0]
        if raw.block_table is not None:
            sizes["P"] = raw.block_table.shape[1]
    except (IndexError, AttributeError):
        return None
    offset, longest_q, longest_k = raw.q_offset, raw.max_seqlen_q, raw.max_seqlen_k
    if (
        min(longest_q, longest_k) < 0
        or max(rows, keys * sizes.get("P", 1), longest_q, longest_k) > MAX_LENGTH
    ):
        return None
    kind = [structure, context, sides, reader.constants(raw), rows == keys]
    if type(offset) is int:
        kind += offset == 0, offset == keys - rows, offset >= keys - 1, abs(offset) <= MAX_OFFSET
    for (shape, dtype, device, requires_grad), axes in zip(tensors, reader.length_axes, strict=True):
        dimensions = list(shape)
        for axis, letter in axes:
            # A size of 1 broadcasts, so it stays as it is.
            if -axis <= len(shape) and shape[axis] == sizes.get(letter) != 1:
                dimensions[axis] = letter
        kind += dimensions
        kind += dtype, device, requires_grad
    return tuple(kind)


@functools.cache
def _kind_reader(structure: Structure) -> _KindReader | None:
    """None for a call that is never prepared, as it has a tensor subclass or a tensor for a number."""
    types = dict(zip(Call._fields, structure.types, strict=True))
    names = structure.tensor_names
    if not all(OPTIONS[name].axes and types[name] in (Tensor, torch.nn.Parameter) for name in names):
        return None
    if names[:3] != Call._fields[:3] or types["q_offset"] not in (int, Tensor, type(None)):
        return None
    if not types["max_seqlen_q"] is types["max_seqlen_k"] is int:
        return None
    letters = "LSTBNP" if {"cu_seqlens_q", "cache_seqlens"} & {*names} else "LST"
    constants = [place for place, name in enumerate(Call._fields) if name not in (*names, *LENGTH_FIELDS)]
    axes = (
        tuple((axis, x) for x in letters if (axis := OPTIONS[name].axis(x)) is not None) for name in names
    )
    return _KindReader(picker(constants), tuple(axes))
