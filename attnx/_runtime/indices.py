"""Checks the values of offsets, lengths and page numbers, where that is free or asked for."""

import operator

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.environment import is_switched_on
from attnx._core.errors import InvalidInputError
from attnx._torch import private

_INDICES = ("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "block_table")


def with_checked_indices(call: Call) -> Call:
    """The call with contiguous int32 offsets, lengths and page numbers, checked if the host may look."""
    if call.cu_seqlens_q is not None and may_read(call.cu_seqlens_q):
        _check_offsets("q", call.cu_seqlens_q, call.max_seqlen_q, call.query.shape[2])
        if call.cu_seqlens_k is not None:
            _check_offsets("k", call.cu_seqlens_k, call.max_seqlen_k, call.key.shape[2])
    if call.cache_seqlens is not None and may_read(call.cache_seqlens):
        _check_cache(call, call.cache_seqlens)
    for name in _INDICES:
        indices = getattr(call, name)
        if indices is not None and (indices.dtype != torch.int32 or not indices.is_contiguous()):
            # Self-attention's two offsets stay one tensor, which tells a backend that the lengths are equal.
            converted = indices.int().contiguous()
            call = call._replace(
                **{field: converted for field in _INDICES if getattr(call, field) is indices}
            )
    return call


def may_read(indices: Tensor) -> bool:
    """Whether the host may look: on a CPU or under ATTNX_CHECK=1, but not under vmap or in a capture."""
    if not indices.is_cpu and (indices.is_meta or not is_switched_on("ATTNX_CHECK")):
        return False
    if indices.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return not private.is_transformed(indices)


def _check_offsets(side: str, offsets: Tensor, bound: int, tokens: int) -> None:
    values = offsets.tolist()
    lengths = list(map(operator.sub, values[1:], values))
    if values[0] != 0 or min(lengths, default=0) < 0 or values[-1] > tokens:
        raise InvalidInputError(
            f"cu_seqlens_{side} is {offsets}, but must start at 0, never fall, and end within the {tokens} "
            "tokens. It is the running sum of the lengths."
        )
    if (longest := max(lengths, default=0)) > bound:
        raise InvalidInputError(
            f"max_seqlen_{side} is {bound}, but a sequence has {longest} tokens. Pass at least that."
        )


def _extremes(indices: Tensor) -> list[int]:
    """The lowest and the highest, if there are any."""
    return list(map(int, indices.aminmax())) if indices.numel() else []


def _check_cache(call: Call, lengths: Tensor) -> None:
    capacity, table = call.key_capacity, call.block_table
    for length in _extremes(lengths):
        if not 0 <= length <= capacity:
            raise InvalidInputError(
                f"cache_seqlens holds {length}, but must lie in [0, {capacity}], the capacity of a "
                "sequence. Grow the cache before it is full."
            )
    if table is not None and capacity and may_read(table):
        pages, _, page_size, _ = call.key.shape
        if all(0 <= page < pages for page in _extremes(table)):
            return
        starts = torch.arange(0, capacity, page_size, device=table.device)
        in_use = starts < lengths[:, None]
        rows: int | Tensor = call.query.shape[2]
        if call.cu_seqlens_q is not None:
            rows = call.cu_seqlens_q.diff()[:, None]
            in_use &= rows > 0
        if (left := call.reach[0]) is not None:  # servers free the pages behind the window
            in_use &= starts + page_size > lengths[:, None] - rows - left
        wrong = table[in_use & ((table < 0) | (table >= pages))]
        if len(wrong):
            raise InvalidInputError(
                f"block_table names page {int(wrong[0])} within a sequence's length, but the cache has "
                f"pages 0 to {pages - 1}. Assign the page before its tokens are counted."
            )
