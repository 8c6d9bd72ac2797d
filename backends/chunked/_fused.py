"""torch's fused CPU kernel for a slab of plain attention: much the quicker on a packed sequence."""

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx.backends.chunked._slabs import Slab, length
from attnx.backends.fast_paths import sets_only
from attnx.backends.operands import with_dense_rows

# The backward's weights are exp(score - lse), and so carry the lse's rounding error: 2^-16 at this size.
LARGEST_LSE = 256.0
# With fewer rows, as in decoding, tiles are as quick: they read each key once for its whole group.
_FEWEST_ROWS = 16

# Slabs have dealt with the layout by the time that the kernel runs.
_is_plain = sets_only(
    *("is_causal", "q_offset", "return_lse", "deterministic", "cache_seqlens", "block_table"),
    *("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "k_scale", "v_scale"),
)


def takes(call: Call, slab: Slab) -> bool:
    """Whether the kernel can compute the slab, and would be the quicker."""
    if not call.query.is_cpu or isinstance(slab.offset, Tensor) or not _is_plain(call):
        return False
    is_top_left = slab.offset == slab.keys.start - slab.rows.start
    return (
        (is_top_left or not call.is_causal)
        and call.value.shape[3] == call.query.shape[3]
        and length(slab.rows) >= _FEWEST_ROWS
        and length(slab.keys) > 0
    )


def is_ordinary(lse: Tensor) -> bool:
    """Whether the kernel's lse is all finite and nonzero. Only then is it sure to have hidden no overflow.

    A score of +inf can give a row of zeros and an lse of +inf, and a row of NaN scores zeros and an lse of 0.
    """
    ratio = lse.div(lse)  # NaN for 0, for infinities and for NaN; no other test of the three is as quick
    return ratio.equal(ratio)


def takes_backward(call: Call, slab: Slab, lse: Tensor) -> bool:
    """Whether the kernel's backward is right for the slab, and has whole heads for all its threads."""
    has_work_for_all = length(slab.batch) * length(slab.kv_heads) >= torch.get_num_threads()
    return has_work_for_all and takes(call, slab) and float(lse[slab.row_index].abs().amax()) <= LARGEST_LSE


def _operands(call: Call, slab: Slab, key: Tensor, value: Tensor) -> list[Tensor]:
    # Scaling the query here spares the kernel a scale of 0 or below, which it gets wrong.
    query = call.query[slab.row_index].to(key.dtype) * call.scale
    by_entry = (x.unflatten(0, (length(slab.batch), -1)) for x in (key, value))
    return [with_dense_rows(x) for x in (query, *by_entry)]


def forward(call: Call, slab: Slab, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor] | None:
    """The slab's output and lse, or None if they cannot be trusted."""
    query, key, value = _operands(call, slab, key, value)
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, call.is_causal, scale=1.0
    )
    return (out, lse) if is_ordinary(lse) else None


def backward(
    call: Call, slab: Slab, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    out, d_out = (with_dense_rows(x[slab.row_index].to(key.dtype)) for x in (out, d_out))
    d_query, d_key, d_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        d_out, *_operands(call, slab, key, value), out, lse[slab.row_index], 0.0, call.is_causal, scale=1.0
    )
    return d_query.mul_(call.scale), d_key, d_value
