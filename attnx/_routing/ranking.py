"""The default order of preference among backends, fastest first."""

from bisect import bisect
from collections.abc import Callable
from typing import NamedTuple

import torch

from attnx._core.options import Feature
from attnx._core.spec import MOST_DECODE_QUERIES, CallSpec, reads_sizes
from attnx._routing import registry


class Order(NamedTuple):
    """Backends that lead on some devices, for some calls."""

    devices: tuple[str, ...]
    when: Callable[[CallSpec], bool]
    why: str
    leaders: tuple[str, ...]


# A call's work stands for its time on an H100: see `_work_at`. Below the first two amounts the GPU finishes
# before the host has launched the next call, so the backend with the least host time wins.
_TINY_CALL = 5e9
_TINY_STEP = 1.5e10  # with a backward
_TINY_FLOAT32_CALL = 1e9
_SHORT_CALL = 3e10  # up to which the host's time for our Hopper kernels outweighs their gain
_FLASH_STEP = 1e11  # from which flash-attn's gain outweighs its host time in a backward
_WORK_LIMITS = sorted((_TINY_CALL, _TINY_STEP, _TINY_FLOAT32_CALL, _SHORT_CALL, _FLASH_STEP))
_TILE = 128  # queries, and keys
_KEYS_FOR_TRAFFIC = 256  # reading a query and writing its output take as long as this many keys
_FEW_KEYS = 1000  # for each query, or half as many with a backward: see `_has_short_jobs`
_FEW_ROWS = 256  # over the batch and the heads
_LARGE_GROUP = 4  # the short kernel reads the keys once for each head, and others once for the group
_OWN_KERNELS_LEAD = {
    *(Feature.DROPOUT, Feature.WINDOW, Feature.ALIBI, Feature.SOFTCAP),
    *(Feature.RELATIVE_BIAS, Feature.KEY_PADDING, Feature.PACKED),
}


def size_class(kind: CallSpec, q_rows: int, q_len: int, kv_len: int) -> tuple[int, ...]:
    """All that the order reads of a call's sizes. Calls of one kind and one class have one order."""
    work = bisect(_WORK_LIMITS, _work_at(kind, q_rows, q_len, kv_len))
    tiles = bisect((_TILE // 2, _TILE), kv_len - 1)
    rows = bisect((MOST_DECODE_QUERIES, _TILE), q_len - 1)
    is_small = q_rows * kind.heads <= _FEW_ROWS
    return work, tiles, rows, is_small, kv_len > q_len, _has_short_jobs(kind, q_len, kv_len)


def _keys_seen(kind: CallSpec, q_len: int, kv_len: int) -> float:
    """By an average query."""
    keys: float = kv_len
    if Feature.CAUSAL in kind.features:
        triangle = min(q_len, kv_len) / 2
        keys = triangle if Feature.TOP_LEFT in kind.features else keys - triangle
    if kind.window is not None and kind.window[0] is not None:
        keys = min(keys, kind.window[0] + (kind.window[1] or 0) + 1)
    return keys


def _has_short_jobs(kind: CallSpec, q_len: int, kv_len: int) -> bool:
    """Whether our Hopper kernels would spend much of each job on starting and ending it."""
    return q_len <= _TILE or _keys_seen(kind, q_len, kv_len) * (1 + kind.trains) < _FEW_KEYS


def _work_at(kind: CallSpec, q_rows: int, q_len: int, kv_len: int) -> float:
    """The multiplications of a forward in whole tiles, and their equivalent for the memory that it moves."""
    keys = _keys_seen(kind, q_len, kv_len)
    rows = q_rows / max(q_len, 1) * (q_len + -q_len % _TILE)
    size = max(kind.head_size + kind.value_size, _TILE)  # with smaller heads, the softmax sets the pace
    if q_len <= MOST_DECODE_QUERIES and not kind.trains:  # a group of heads reads its keys once
        return rows * kind.kv_heads * keys * size
    if kind.trains and size > 2 * _TILE:  # our backward's tiles are small there
        size *= 2
    return rows * kind.heads * (keys + _KEYS_FOR_TRAFFIC) * size


def _work(spec: CallSpec) -> float:
    return _work_at(spec, spec.q_rows, spec.q_len, spec.kv_len)


def _always(spec: CallSpec) -> bool:
    return True


def _trains(spec: CallSpec) -> bool:
    return spec.trains


def _decodes(spec: CallSpec) -> bool:
    return not spec.trains and spec.q_len <= MOST_DECODE_QUERIES


def _overfills_the_short_backward(spec: CallSpec) -> bool:
    """Whether the short backward would loop with keys and head size rounded up to 128, and with dropout."""
    loops = spec.trains and (spec.q_len > _TILE or Feature.GQA in spec.features)
    is_padded = _TILE // 2 < max(spec.head_size, spec.value_size) < _TILE and spec.kv_len > _TILE // 2
    return loops and is_padded and Feature.DROPOUT in spec.features


def _has_few_keys(spec: CallSpec) -> bool:
    # A small decoding step gains nothing, and its growing cache would compile for each class of lengths.
    if _decodes(spec) and spec.q_rows * spec.heads <= _FEW_ROWS:
        return False
    if _decodes(spec) and spec.heads >= _LARGE_GROUP * spec.kv_heads:
        return False
    if _overfills_the_short_backward(spec):
        return False
    return spec.features.isdisjoint((Feature.PACKED, Feature.KV_CACHE)) and spec.kv_len <= _TILE


def _infers_on_a_full_tile(spec: CallSpec) -> bool:
    is_full = _TILE // 2 < spec.kv_len <= _TILE and spec.q_len > MOST_DECODE_QUERIES
    return is_full and not spec.trains and not _is_tiny(spec)


def _is_tiny(spec: CallSpec) -> bool:
    return _work(spec) < (_TINY_STEP if spec.trains else _TINY_CALL)


def _is_short(spec: CallSpec) -> bool:
    # Dropout makes each tile slower, so the Hopper backward pays for its host time sooner.
    drops = spec.trains and Feature.DROPOUT in spec.features
    return _work(spec) < _SHORT_CALL and (not drops or _has_short_jobs(spec, spec.q_len, spec.kv_len))


def _learns_a_large_bias(spec: CallSpec) -> bool:
    return Feature.BIAS_GRAD in spec.features and not _is_tiny(spec)


def _is_short_with_unseen_keys(spec: CallSpec) -> bool:
    """torch's kernels get only the keys that are seen. Cutting them and padding their gradients is slow."""
    has_unseen_keys = {Feature.CAUSAL, Feature.TOP_LEFT} <= spec.features and spec.kv_len > spec.q_len
    return has_unseen_keys and _work(spec) < (_SHORT_CALL if spec.trains else _TINY_STEP)


def _suits_cudnn(spec: CallSpec) -> bool:
    takes_two_passes = spec.trains and (spec.head_size > 192 or spec.value_size > 128)
    is_plain = _OWN_KERNELS_LEAD.isdisjoint(spec.features)
    return is_plain and (takes_two_passes or _has_short_jobs(spec, spec.q_len, spec.kv_len))


def _suits_flash(spec: CallSpec) -> bool:
    """Our repeatable backward takes two passes, and flash-attn's takes one."""
    is_repeatable = spec.trains and Feature.DETERMINISTIC in spec.features
    return is_repeatable and _OWN_KERNELS_LEAD.isdisjoint(spec.features) and _work(spec) >= _FLASH_STEP


def _has_large_float32_heads(spec: CallSpec) -> bool:
    size = max(spec.head_size, spec.value_size)
    if spec.dtype != torch.float32 or size <= 96 or _decodes(spec) or _work(spec) < _TINY_FLOAT32_CALL:
        return False
    if Feature.KEY_PADDING in spec.features:  # for which torch's kernel needs a copy of keys and values
        return size > 128 and spec.trains
    return size > 128 or (spec.trains and _is_tiny(spec))  # our backward needs many programs to lead


def _has_huge_heads(spec: CallSpec) -> bool:
    return max(spec.head_size, spec.value_size) > 2 * _TILE and not _decodes(spec)


def _gains_on_huge_heads(spec: CallSpec) -> bool:
    if max(spec.head_size, spec.value_size) <= 2 * _TILE or spec.dtype.itemsize != 2:
        return False
    return not spec.trains or _work(spec) >= _TINY_CALL  # our backward's launches take the host longer


_H100 = "measured on an H100"
_UNTIMED = "from published figures, not measured on this card"
_FLASH_ON_HOPPER = ("flash.fa4", "flash.fa3")
_LONG_ON_HOPPER = ("triton.hopper", *_FLASH_ON_HOPPER, "sdpa.cudnn", "triton")
_AMD_BUILDS = ("flash.ck", "flash.amd_triton")

# Every row that matches adds its leaders, in turn; the first gives the explanation.
# fmt: off
_ORDERS = (
    Order(("sm_90",), _gains_on_huge_heads, f"the order for large heads, {_H100}", ("triton",)),
    Order(("sm_90",), _has_huge_heads, f"the order for large heads, {_H100}", ("sdpa.efficient",)),
    Order(("cuda", "rocm"), _has_huge_heads, "ours are untimed at this head size", ("sdpa.efficient",)),
    Order(("sm_90",), _infers_on_a_full_tile, f"the order for short sequences, {_H100}", ("sdpa.cudnn",)),
    Order(("sm_90",), _has_few_keys, f"the order for short sequences, {_H100}", ("triton.short",)),
    Order(("sm_90",), _learns_a_large_bias, f"the order for a learned bias, {_H100}", ("triton",)),
    Order(("sm_90",), _has_large_float32_heads, f"the order for float32, {_H100}", ("sdpa.efficient",)),
    Order(("sm_90",), _is_tiny, f"the least host time, {_H100}", ("triton.portable",)),
    Order(("sm_90",), _decodes, f"the order for decoding, {_H100}", ("sdpa.cudnn", "triton")),
    Order(("sm_90",), _is_short_with_unseen_keys, f"the least host time, {_H100}", ("triton.portable",)),
    Order(("sm_90",), _is_short, f"the least host time, {_H100}", ("sdpa.cudnn", "triton.portable")),
    Order(("sm_90",), _suits_cudnn, f"the order for few keys or large heads, {_H100}", ("sdpa.cudnn",)),
    Order(("sm_90",), _suits_flash, f"the order for a repeatable backward, {_H100}", _FLASH_ON_HOPPER),
    Order(("sm_90",), _always, f"for long calls, {_H100}", _LONG_ON_HOPPER),
    Order(("sm_75",), _always, "Triton uses no tensor cores on this card", ("sdpa.efficient", "triton")),
    Order(("sm_8?",), _always, _UNTIMED, ("flash.fa2", "sdpa.flash", "triton", "sdpa", "flash")),
    Order(("sm_1[01]?",), _always, _UNTIMED, ("flash.fa4", "sdpa.cudnn", "flash.fa2", "sdpa.flash")),
    Order(("sm_12?",), _always, _UNTIMED, ("flash.fa2", "sdpa.flash", "sdpa.cudnn", "triton")),
    Order(("CDNA*",), _trains, f"the order for training, {_UNTIMED}", ("sdpa.flash", "triton", *_AMD_BUILDS)),
    Order(("CDNA*",), _always, _UNTIMED, ("flash.ck", "sdpa.flash", "triton")),
    Order(("RDNA*",), _always, _UNTIMED, ("sdpa.flash", "triton")),
    Order(("cuda", "rocm"), _always, "fused kernels first", ("flash", "sdpa.flash", "triton", "sdpa")),
    Order(("*",), _always, "fused kernels first", ("sdpa", "chunked", "math")),
)
# fmt: on


def depends_on_sizes(spec: CallSpec) -> bool:
    """Whether calls of this kind may differ in their order."""
    return any(reads_sizes(row.when, spec) for row in _ORDERS if spec.device.matches(row.devices))


def default_order(spec: CallSpec) -> tuple[list[str], str]:
    """Every backend's name, best first, and the grounds for that order."""
    rows = [row for row in _ORDERS if spec.device.matches(row.devices) and row.when(spec)]
    plug_ins = registry.plug_ins()
    built_in = [name for name, backend in registry.backends().items() if backend not in plug_ins]
    leaders = [
        name
        for row in rows
        for leader in row.leaders
        for name in built_in
        if leader in (name, registry.family(name))
    ]
    order = list(dict.fromkeys(leaders + built_in))
    for plug_in in plug_ins:
        followers = registry.members(plug_in.ranks_before) if plug_in.ranks_before else order
        order.insert(min(order.index(name) for name in followers if name in order), plug_in.name)
    return order, rows[0].why
