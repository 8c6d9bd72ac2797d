"""Rotates and appends a step's new tokens: in one launch where the kernel can, or else in plain torch."""

import torch
from torch import Tensor

from attnx._core.device import probe
from attnx._core.scalars import MAX_LENGTH
from attnx._routing import registry
from attnx._routing.forcing import forced_by, forced_names
from attnx._runtime import indices as index_checks
from attnx._torch import private
from attnx._torch.tracing import is_recorded, is_under_transform
from attnx.compat._cache import NewTokens, Step
from attnx.compat._validity import Validity

_MOST_PROGRAMS = 2**24 - 1  # ROCm counts a launch's threads in 32 bits, and a program has 256 there


def append(step: Step, new: NewTokens, validity: Validity) -> Step:
    """The checked step with its query rotated, and its new tokens in the cache and in the lengths."""
    if _suits_kernel(step, new):
        from attnx.compat import _append_kernel

        step, validity.mask = _append_kernel.append(step, new)
        return step
    step = step.checked(new.keys.shape[1], validity)
    query, keys, lengths = step.query, new.keys, step.length_tensor()
    if (rotary := new.rotary) is not None:
        query = rotary.rotate(query, lengths, rotary.query_advances, validity)
        keys = rotary.rotate(keys, lengths, True, validity)
    step.cache.append(keys, new.values, lengths, validity)
    return Step(query, step.cache, lengths + keys.shape[1], step.padding)


def _wants_kernel(query: Tensor) -> bool:
    """On a GPU, unless the indices are to be read on the host or the user has forced other backends."""
    if not query.is_cuda or index_checks.may_read(query):
        return False
    forced = forced_names(forced_by(None))
    return not forced or any(name.startswith("triton") for name in forced)


def _suits_kernel(step: Step, new: NewTokens) -> bool:
    if is_recorded() or not _wants_kernel(step.query):
        return False
    query, cache = step.query, step.cache
    sources = [query, new.keys, new.values, *(new.rotary[:2] if new.rotary else ())]
    floats = [*sources, cache.keys, cache.values]
    indices = [x for x in (step.lengths, cache.table, step.padding) if isinstance(x, Tensor)]
    if private.count_dispatch_modes() or is_under_transform(floats):
        return False
    return (
        all(map(_is_in_memory, floats + indices))
        and all(x.stride(-1) == 1 for x in floats)
        and _has_sizes_in_reach(step, new)
        and _may_write(cache.keys, cache.values, sources)
        and _has_triton(query.device, {x.dtype for x in floats})
    )


def _is_in_memory(x: Tensor) -> bool:
    """Whether `x` has values, and they are those at its address."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and not private.is_transformed(x)
    return is_plain and x.numel() > 0 and not x.is_neg() and x.data_ptr() != 0


def _has_sizes_in_reach(step: Step, new: NewTokens) -> bool:
    batch, queries, query_heads, query_size = step.query.shape
    _, count, kv_heads, key_size = new.keys.shape
    positions = new.rotary.cos.shape[0] if new.rotary else 0
    return (
        query_size == key_size
        and max(key_size, new.values.shape[3]) <= 1024
        and max(step.cache.capacity, step.cache.keys.shape[0], positions) <= MAX_LENGTH
        and batch * max(queries, count) * max(query_heads, kv_heads) <= _MOST_PROGRAMS
    )


def _may_write(keys: Tensor, values: Tensor, sources: list[Tensor]) -> bool:
    """Whether the caches may be written in any order, which a value cache within the keys' forbids."""
    if not (all(keys.stride()) and all(values.stride())):
        return False
    if (
        -values.shape[3] * values.itemsize
        < values.data_ptr() - keys.data_ptr()
        < keys.shape[3] * keys.itemsize
    ):
        return False
    if (keys.is_inference() or values.is_inference()) and not torch.is_inference_mode_enabled():
        return False  # torch will say why
    written = keys.untyped_storage().data_ptr(), values.untyped_storage().data_ptr()
    return not any(x.untyped_storage().data_ptr() in written for x in sources)


def _has_triton(place: torch.device, dtypes: set[torch.dtype]) -> bool:
    return not any(registry.triton_refusal(probe(place), dtype) for dtype in dtypes)
