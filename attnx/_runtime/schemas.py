"""How a call is written as an operator's arguments. Saved programs hold both forms, so neither may change.

The named form has an argument for each option of attnx 0.1. A call that uses a later option takes the listed
form, whose description names what its lists hold, so that a new option needs no new schema.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import GRADIENT_NAMES, Call
from attnx._core.errors import UnsupportedError
from attnx._core.mods import Mods
from attnx._core.structure import picker

# In both forms the last argument has a bit for each gradient that the backward will be asked for.
NAMED = """
    Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? bias, Tensor? relative_bias,
    Tensor? alibi_slopes, Tensor? sinks, Tensor? dropout_keys, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k,
    Tensor? cache_seqlens, Tensor? block_table, Tensor? q_offsets,
    SymInt? q_offset, SymInt? window_left, SymInt? window_right, SymInt max_seqlen_q, SymInt max_seqlen_k,
    SymBool is_causal, float scale, float? softcap, float dropout_p, bool return_lse, bool deterministic,
    str? backend, int gradients
"""
LISTED = "Tensor[] tensors, SymInt[] integers, float[] floats, str description, str? backend, int gradients"
DESCRIPTION_VERSION = "1"

_NAMES = tuple(re.findall(r"(\w+)\s*(?:,|$)", NAMED))[:-1]
# These fields are spread over several arguments, or go by another name.
_RESPELLED = ("window", "q_offset", "forced")
_LATER_FIELDS = tuple(name for name in Call._fields if name not in (*_NAMES, *_RESPELLED))
_LATER_DEFAULTS = tuple(Call._field_defaults[name] for name in _LATER_FIELDS)
_RESPELLED_ARGUMENTS = picker([*map(_NAMES.index, ("window_left", "window_right", "q_offset", "q_offsets"))])
_SOURCES = [*_NAMES, "gradients", *_LATER_FIELDS, "window", "offset"]
_FIELDS_FROM_SOURCES = picker(
    [_SOURCES.index({"q_offset": "offset", "forced": "backend"}.get(name, name)) for name in Call._fields]
)


def gradient_bits(names: frozenset[str]) -> int:
    return sum(1 << GRADIENT_NAMES.index(name) for name in names)


@functools.cache
def gradient_names(bits: int) -> frozenset[str]:
    return frozenset(name for bit, name in enumerate(GRADIENT_NAMES) if bits >> bit & 1)


def fits_named(call: Call) -> bool:
    return not any(call.uses(name) for name in _LATER_FIELDS)


def _spelled_out(call: Call) -> dict[str, Any]:
    """The call's fields by name, each a tensor, a number or None."""
    fields: dict[str, Any] = dict(zip(Call._fields, call, strict=True))
    fields["window_left"], fields["window_right"] = fields.pop("window") or (None, None)
    fields["backend"] = fields.pop("forced")
    return fields


def _window(left: int | None, right: int | None) -> tuple[int | None, int | None] | None:
    return None if left is None and right is None else (left, right)


def pack_named(call: Call, gradients: int) -> tuple[Any, ...]:
    fields = _spelled_out(call)
    fields["q_offsets"] = None
    if isinstance(call.q_offset, Tensor):
        fields["q_offsets"], fields["q_offset"] = call.q_offset, None
    return *[fields[name] for name in _NAMES], gradients


def unpack_named(arguments: Sequence[Any]) -> Call:
    left, right, offset, offsets = _RESPELLED_ARGUMENTS(arguments)
    sources = (*arguments, *_LATER_DEFAULTS, _window(left, right), offset if offsets is None else offsets)
    return tuple.__new__(Call, _FIELDS_FROM_SOURCES(sources))


def pack_listed(call: Call, gradients: int) -> tuple[Any, ...]:
    """The call as the arguments of `attnx::listed_attention`.

    Its description is a version, then `name:kind` for each field that is not None, in the lists' order.
    The functions are `mods:flags:graph`, and take all that is left of the lists.
    """
    fields = _spelled_out(call)
    backend, mods = fields.pop("backend"), fields.pop("mods")
    words, tensors, integers, floats = [DESCRIPTION_VERSION], [], [], []
    for name, x in fields.items():
        if isinstance(x, Tensor):
            words.append(f"{name}:tensor")
            tensors.append(x)
        elif isinstance(x, bool | torch.SymBool):
            words.append(f"{name}:bool")
            integers.append(int(x) if isinstance(x, bool) else torch.sym_ite(x, 1, 0))
        elif isinstance(x, int | torch.SymInt):
            words.append(f"{name}:int")
            integers.append(x)
        elif x is not None:
            words.append(f"{name}:float")
            floats.append(x)
    if mods is not None:
        words.append(f"mods:{''.join([str(int(flag)) for flag in mods[1:4]])}:{mods.graph}")
        tensors = [*tensors, *mods.tensors]
        integers = [*integers, *mods.integers]
        floats = [*floats, *mods.floats]
    return tensors, integers, floats, " ".join(words), backend, gradients


def unpack_listed(arguments: Sequence[Any]) -> Call:
    tensors, integers, floats = map(iter, arguments[:3])
    lists = {"tensor": tensors, "bool": integers, "int": integers, "float": floats}
    fields: dict[str, Any] = {"q_offset": None, "window_left": None, "window_right": None}
    for name, kind in _parse(arguments[3]):
        if name == "mods":
            flags, _, graph = kind.partition(":")
            has_score, has_mask, has_blocks = (flag == "1" for flag in flags)
            fields[name] = Mods(
                graph, has_score, has_mask, has_blocks, tuple(tensors), tuple(integers), tuple(floats)
            )
        else:
            fields[name] = next(lists[kind]) != 0 if kind == "bool" else next(lists[kind])
    window = _window(fields.pop("window_left"), fields.pop("window_right"))
    return Call(**fields, window=window, forced=arguments[4])


@functools.lru_cache(256)
def _parse(description: str) -> tuple[tuple[str, str], ...]:
    version, *words = description.split()
    entries = tuple(word.partition(":")[::2] for word in words)
    unknown = [name for name, _ in entries if name not in (*Call._fields, "window_left", "window_right")]
    if version != DESCRIPTION_VERSION or unknown:
        what = f"the option {unknown[0]}" if unknown else f"format {version}, not {DESCRIPTION_VERSION}"
        raise UnsupportedError(f"This program was saved by a later attnx: it has {what}. Upgrade attnx.")
    return entries
