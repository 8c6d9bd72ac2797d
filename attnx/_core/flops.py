"""Counts a call's floating-point operations for torch's FlopCounterMode, by torch's conventions.

Those count every pair of a query and a key of one sequence, hidden or not, and the matrix products alone.
"""

from attnx._core.call import Call
from attnx._torch.tracing import is_tracing


def _pairs(call: Call) -> int:
    """The number of query-key pairs, over all heads.

    Where a packed call's offsets cannot be read, each sequence counts as the longest.
    """
    batch, heads, rows, _ = call.query.shape
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:  # a cache counts as full
        return batch * heads * rows * call.key_capacity
    if is_tracing() or call.cu_seqlens_q.is_meta:
        return call.sequences * heads * call.max_seqlen_q * call.max_seqlen_k
    return heads * int((call.cu_seqlens_q.diff().long() * call.cu_seqlens_k.diff()).sum())


def forward_flops(call: Call) -> int:
    return 2 * _pairs(call) * (call.query.shape[3] + call.value.shape[3])


def backward_flops(call: Call) -> int:
    """The backward's operations: it computes the scores again, and then four more matrix products."""
    return 2 * _pairs(call) * (3 * call.query.shape[3] + 2 * call.value.shape[3])
