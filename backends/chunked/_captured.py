"""Both passes of a packed call within a CUDA graph's capture, where the host may not read the offsets.

Each sequence is filled up to `max_seqlen` and runs as a dense batch entry, so a loose bound costs time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call, Gradients, accumulator_dtype
from attnx.backends.chunked import _passes
from attnx.backends.kernel import Forward
from attnx.backends.packing import Unpacked, gather, longest_lengths, scatter, unpack


def _batches(call: Call) -> Iterator[tuple[Tensor, Unpacked]]:
    """The sequences' numbers and their dense call, in batches of no more tokens than the packed call has."""
    q_len, kv_len = (max(longest, 1) for longest in longest_lengths(call))
    size = (call.query.shape[2] + call.key.shape[2]) // (q_len + kv_len)
    for sequences in torch.arange(call.sequences, device=call.query.device).split(size):
        yield sequences, unpack(call, sequences, q_len, kv_len)


def forward(call: Call, needs_lse: bool) -> Forward:
    rows_shape = call.query.shape[:3]
    out = call.query.new_zeros((*rows_shape, call.value.shape[3]))
    lse = out.new_full(rows_shape, -torch.inf, dtype=accumulator_dtype(out.dtype))
    if call.sinks is not None:  # all that the rows past the last offset see
        lse.copy_(call.sinks[:, None])
    for _, (dense, rows, _keys) in _batches(call):
        own = _passes.forward(dense, needs_lse)
        out = scatter(out, rows, own.out)
        if own.lse is not None:
            lse = scatter(lse, rows, own.lse)
    return Forward(out.contiguous(), lse.contiguous() if needs_lse else None)


def backward(
    call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
) -> Gradients:
    # The terms' gradients are summed over the batches, and must not be rounded after each.
    dtype, terms = accumulator_dtype(call.query.dtype), wanted.difference(OPERAND_FIELDS)
    wide = call._replace(**{name: getattr(call, name).to(dtype) for name in terms})
    sums = {name: torch.zeros_like(getattr(wide, name)) for name in wanted}
    for sequences, (dense, rows, keys) in _batches(wide):
        own_d_lse = None if d_lse is None else gather(d_lse, rows)
        # Without an lse the passes repeat the softmax, and never read the output.
        own = _passes.backward(dense, Forward(forward.out, None), gather(d_out, rows), own_d_lse, wanted)
        for name, total in sums.items():
            if name in OPERAND_FIELDS:
                sums[name] = scatter(total, rows if name == "query" else keys, getattr(own, name))
            elif name == "alibi_slopes" and total.dim() == 2:
                total.index_copy_(0, sequences, getattr(own, name))
            else:
                total.add_(getattr(own, name))
    if "sinks" in sums and d_lse is not None and call.cu_seqlens_q is not None:
        is_spare = torch.arange(d_lse.shape[2], device=d_lse.device) >= call.cu_seqlens_q[-1]
        sums["sinks"].add_(torch.where(is_spare, d_lse, 0).sum((0, 2)))
    return Gradients(**{name: total.to(getattr(call, name).dtype) for name, total in sums.items()})
