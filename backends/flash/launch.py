"""A call in the terms that all flash-attn builds share, and the way back to ours.

They take [B, L, H, D] or packed [tokens, H, D], put the last query at the last key, and need a positive
scale and 16-byte rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnx._core.call import Call
from attnx.backends.operands import aligned, resized_copy, unpadded, with_positive_scale

_HEAD_MULTIPLE = 8


class FlashCall(NamedTuple):
    """The operands and the band of visible keys, as a library takes them."""

    call: Call
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    left: int | None  # None is an open side
    right: int | None
    q_len: int  # of the longest sequence, less any rows cut from a dense call
    kv_len: int
    sinks: Tensor | None = None  # set if the library applies them itself

    @property
    def is_packed(self) -> bool:
        return self.call.cu_seqlens_q is not None

    @property
    def is_dense(self) -> bool:
        return self.call.cu_seqlens_q is None and self.call.cache_seqlens is None

    @property
    def may_have_empty_rows(self) -> bool:
        return not self.is_dense or (self.right is not None and self.q_len - self.kv_len > self.right)

    def like_query(self, rows: Tensor, size: int) -> Tensor:
        """Our [B, H, L, *] tensor in the library's layout, with head size `size`."""
        return _to_library(self.call, rows, self.q_len, size)

    def library_lse(self, lse: Tensor) -> Tensor:
        """Our lse, or its gradient, in the library's layout."""
        if self.is_packed:
            return lse[0].contiguous()
        return (lse if lse.shape[2] == self.q_len else lse[:, :, : self.q_len]).contiguous()

    def our_lse(self, lse: Tensor) -> Tensor:
        if self.is_packed:
            return lse[None]
        missing = self.call.query.shape[2] - self.q_len
        return pad(lse, (0, missing), value=-torch.inf) if missing else lse

    def our_rows(self, rows: Tensor, length: int, size: int) -> Tensor:
        """The library's output or gradient as [B, H, length, size], with zeros for the rows that were cut."""
        if self.is_packed:
            rows = rows[None]
        elif rows.shape[1] != length:
            rows = pad(rows, (0, 0, 0, 0, 0, length - rows.shape[1]))
        # Detached, since autograd forbids writing to a view that was made inside a Function.
        return unpadded(rows.transpose(1, 2).detach(), size)


def prepare(call: Call, head_size: int, value_size: int, fuses_sinks: bool) -> FlashCall:
    """The call with its heads padded to these sizes."""
    left, right, q_len, kv_len = _band(call)
    query, scale = with_positive_scale(call.query, call.scale)
    return FlashCall(
        call,
        _to_library(call, query, q_len, head_size),
        _to_library(call, call.key, kv_len, head_size),
        _to_library(call, call.value, kv_len, value_size),
        scale,
        left,
        right,
        q_len,
        kv_len,
        # Rows that are cut need their sink too, and the library would not see them.
        call.sinks if fuses_sinks and (call.cu_seqlens_q is not None or q_len == query.shape[2]) else None,
    )


def _band(call: Call) -> tuple[int | None, int | None, int, int]:
    """The window counted from the bottom right, and the lengths for which it holds."""
    left, right = call.reach
    q_len, kv_len = call.query.shape[2], call.key_capacity
    if call.cu_seqlens_q is not None:
        q_len, kv_len = min(q_len, call.max_seqlen_q), min(kv_len, call.max_seqlen_k)
    elif (left is not None or right is not None) and call.q_offset == 0:
        # Without the keys that no query sees and the queries that see no key, neither side turns negative.
        kv_len = kv_len if right is None else min(kv_len, q_len + right)
        q_len = q_len if left is None else min(q_len, kv_len + left)
        left = None if left is None else left + kv_len - q_len
        right = None if right is None else right - kv_len + q_len
    if left is not None and left >= kv_len - 1:
        left = None
    if right is not None and right >= q_len - 1:
        right = None if left is None else max(q_len - 1, 0)
    return left, right, q_len, kv_len


def _to_library(call: Call, rows: Tensor, length: int, size: int) -> Tensor:
    is_packed = call.cu_seqlens_q is not None
    if not is_packed and rows.shape[2] > length:
        rows = rows[:, :, :length]
    rows = (aligned(rows) if rows.shape[3] == size else resized_copy(rows, size)).transpose(1, 2)
    return rows[0] if is_packed else rows


def padded_size(size: int) -> int:
    return -(-size // _HEAD_MULTIPLE) * _HEAD_MULTIPLE


def spare_rows(rows: Tensor, offsets: Tensor) -> Tensor:
    """Which of these [tokens, ...] rows lie past the last offset, as a bool [tokens]."""
    return torch.arange(rows.shape[0], device=rows.device) >= offsets[-1]
