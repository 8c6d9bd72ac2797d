"""A call in the terms that all flash-attn builds share, and the way back to ours.

They take [B, L, H, D] or packed [tokens, H, D], put the last query at the last key, and need a positive
scale and 16-byte rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnx._core.call import Call
from attnx.backends.flash.packed import may_differ, unseen_keys
from attnx.backends.operands import HEAD_MULTIPLE, aligned, resized_copy, unpadded, with_positive_scale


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
    first_key: int  # how many keys were cut from the front of a dense call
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
        return _to_library(self.call, _readable(_cut(self.call, rows, 0, self.q_len), size))

    def library_lse(self, lse: Tensor) -> Tensor:
        """Our lse, or its gradient, in the library's layout."""
        if self.is_packed:
            return lse[0].contiguous()
        return (lse if lse.shape[2] == self.q_len else lse[:, :, : self.q_len]).contiguous()

    def our_lse(self, lse: Tensor) -> Tensor:
        """The library's lse as [B, H, L], with -inf for the rows that were cut."""
        if self.is_packed:
            return lse[None]
        missing = self.call.query.shape[2] - self.q_len
        return pad(lse, (0, missing), value=-torch.inf) if missing else lse

    def our_rows(self, rows: Tensor, length: int, size: int, first: int = 0) -> Tensor:
        """The library's output or gradient as [B, H, length, size], with zeros for the rows that were cut."""
        if self.is_packed:
            rows = rows[None]
        elif rows.shape[1] != length:
            rows = pad(rows, (0, 0, 0, 0, first, length - first - rows.shape[1]))
        # Detached, since autograd forbids writing to a view that was made inside a Function.
        return unpadded(rows.transpose(1, 2).detach(), size)


def to_flash_call(
    call: Call, sizes: tuple[int, int], *, is_backward: bool, fuses_sinks: bool, reads_broadcast: bool
) -> FlashCall:
    """The call in the library's terms, with the heads of query and of value padded to `sizes`."""
    left, right, q_len, kv_len, first_key = _band(call)
    query, scale = with_positive_scale(call.query, call.scale)
    key, value = _cut(call, call.key, first_key, kv_len), _cut(call, call.value, first_key, kv_len)
    batch, kv_heads = key.shape[:2]
    key, value = _distinct(key), _distinct(value)
    if left is not None and may_differ(call):
        # A kernel loads whole tiles, and a weight of 0 does not cancel a NaN. A forward overwrites the
        # scores of hidden keys, so there only the values matter.
        is_unseen = unseen_keys(call, left)[:, None]
        key = torch.where(is_unseen, 0, key) if is_backward else key
        value = torch.where(is_unseen, 0, value)
    if not is_backward:
        # One head that all queries share is GQA. A backward owes each repeat a gradient of its own.
        kv_heads = max(key.shape[1], value.shape[1])
    return FlashCall(
        call,
        _to_library(call, _readable(_cut(call, query, 0, q_len), sizes[0])),
        _to_library(call, _repeated(key, batch, kv_heads, sizes[0], reads_broadcast)),
        _to_library(call, _repeated(value, batch, kv_heads, sizes[1], reads_broadcast)),
        scale,
        left,
        right,
        q_len,
        kv_len,
        first_key,
        # Rows that are cut need their sink too, and the library would not see them.
        call.sinks if fuses_sinks and (call.cu_seqlens_q is not None or q_len == query.shape[2]) else None,
    )


def _band(call: Call) -> tuple[int | None, int | None, int, int, int]:
    """The window counted from the bottom right, the lengths for which it holds, and the first key in use.

    A dense call loses the keys that no query sees: a kernel would load those that share a tile with others.
    """
    left, right = call.reach
    q_len, kv_len, first_key = call.query.shape[2], call.key_capacity, 0
    if call.cu_seqlens_q is not None:
        q_len, kv_len = min(q_len, call.max_seqlen_q), min(kv_len, call.max_seqlen_k)
    elif (left is not None or right is not None) and call.q_offset == 0:
        # Without the keys that no query sees and the queries that see no key, neither side turns negative.
        kv_len = kv_len if right is None else min(kv_len, q_len + right)
        q_len = q_len if left is None else min(q_len, kv_len + left)
        left = None if left is None else left + kv_len - q_len
        right = None if right is None else right - kv_len + q_len
    elif left is not None and call.cache_seqlens is None:
        first_key = max(kv_len - q_len - left, 0)
        kv_len -= first_key
    if left is not None and left >= kv_len - 1:
        left = None
    if right is not None and right >= q_len - 1:
        right = None if left is None else max(q_len - 1, 0)
    return left, right, q_len, kv_len, first_key


def _cut(call: Call, rows: Tensor, first: int, length: int) -> Tensor:
    """`length` rows of a dense call's [B, H, L, *] tensor. Packed rows and caches stay whole."""
    return rows.narrow(2, first, length) if call.cu_seqlens_q is None and rows.shape[2] > length else rows


def _distinct(rows: Tensor) -> Tensor:
    """A view of [B, H, S, D] in which an expanded batch or expanded heads have a size of 1 again."""
    batch_stride, head_stride, row_stride, column_stride = rows.stride()
    if batch_stride and head_stride:
        return rows
    batch, heads, length, size = rows.shape
    span = length * row_stride  # any aligned stride but 0 serves a dimension of size 1
    return rows.as_strided(
        (batch if batch_stride else 1, heads if head_stride else 1, length, size),
        (batch_stride or span, head_stride or span, row_stride, column_stride),
    )


def _repeated(rows: Tensor, batch: int, heads: int, size: int, reads_broadcast: bool) -> Tensor:
    """`rows` as a readable [batch, heads, S, size], whose repeats are copies only if the library needs it."""
    if rows.shape[0] == batch and rows.shape[1] == heads:
        return _readable(rows, size)
    if reads_broadcast:
        return _readable(rows, size).expand(batch, heads, -1, -1)
    return resized_copy(rows.expand(batch, heads, -1, -1), size)


def _readable(rows: Tensor, size: int) -> Tensor:
    """`rows` or a copy, aligned and with head size `size`."""
    return aligned(rows) if rows.shape[3] == size else resized_copy(rows, size)


def _to_library(call: Call, rows: Tensor) -> Tensor:
    """A view of [B, H, L, D] as [B, L, H, D], or as [tokens, H, D] in a packed call."""
    rows = rows.transpose(1, 2)
    return rows if call.cu_seqlens_q is None else rows[0]


def padded_size(size: int) -> int:
    """The head size, rounded up to one that the kernels take."""
    return -(-size // HEAD_MULTIPLE) * HEAD_MULTIPLE
