"""Finds the rows of a packed call that must not reach a result, and keeps NaN within its own sequence.

Everything here stays on the device: the offsets are never read on the host.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnx._core.call import Call


def spare_rows(rows: Tensor, offsets: Tensor) -> Tensor:
    """Which of these [tokens, ...] rows lie past the last offset, as a bool [tokens]."""
    return torch.arange(rows.shape[0], device=rows.device) >= offsets[-1]


def may_differ(call: Call) -> bool:
    """Whether the call is packed, and a sequence could have more keys than queries, or fewer.

    With one tensor of offsets for both, every key is seen by the query at its own position.
    """
    q_offsets, k_offsets = call.cu_seqlens_q, call.cu_seqlens_k
    return q_offsets is not None and k_offsets is not None and q_offsets.data_ptr() != k_offsets.data_ptr()


def unseen_keys(call: Call, left: int) -> Tensor:
    """Which keys no query sees, if each sees `left` keys before its own position, as a bool [tokens]."""
    assert call.cu_seqlens_q is not None
    assert call.cu_seqlens_k is not None
    tokens, queries, ends = call.key.shape[2], call.cu_seqlens_q.diff(), call.cu_seqlens_k[1:]
    first_seen = torch.where(queries > 0, ends - queries - left, ends)
    rows = torch.arange(tokens, dtype=ends.dtype, device=ends.device)
    # The spare rows count as one more sequence, of which nothing is seen.
    return rows < pad(first_seen, (0, 1), value=tokens)[torch.searchsorted(ends, rows, right=True)]


# Some kernels fill a sequence's last tile with the rows that follow it, and give them a weight of 0. That
# cancels any finite number, so such operands are made finite. The NaN that their own sequence is owed moves
# into a tensor that is not read across the boundary: a forward's keys, or a backward's lse.


def finite(rows: Tensor) -> Tensor:
    """A copy with 0 in place of NaN and infinity."""
    return rows.nan_to_num(0.0, 0.0, 0.0)


def keys_marking_nan(key: Tensor, value: Tensor) -> Tensor:
    """A copy of the keys [tokens, H, D], NaN in each row whose value is not finite."""
    return key + _nan_or_zero(value).to(key.dtype)[..., None]


def lse_marking_nan(lse: Tensor, out: Tensor, d_out: Tensor, offsets: Tensor) -> Tensor:
    """A copy of the lse [H, tokens], NaN in each row of a sequence whose `out` or `d_out` is not finite."""
    marks = (_nan_or_zero(out) + _nan_or_zero(d_out)).T
    marks.masked_fill_(spare_rows(out, offsets), 0)
    return lse.clone(memory_format=torch.contiguous_format).add_(marks)


def _nan_or_zero(rows: Tensor) -> Tensor:
    """A float32 [tokens, H]: 0 for a row that is finite, and NaN for any other."""
    return rows.sum(2, dtype=torch.float32).mul_(0)
