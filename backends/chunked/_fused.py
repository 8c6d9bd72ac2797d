"""torch's fused CPU kernel for a slab of plain attention: much the quicker on short packed sequences."""

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx.backends.chunked._slabs import Slab, length
from attnx.backends.operands import aligned

# The backward's weights are exp(score - lse), and so carry the lse's rounding error: 2^-16 at this size.
LARGEST_LSE = 256.0
# With fewer keys than a vector holds, the kernel's row maximum skips NaN.
WIDEST_VECTOR = 16
# With fewer rows, as in decoding, tiles are as quick: they read each key once for its whole group.
_FEWEST_ROWS = 16


def takes(call: Call, slab: Slab) -> bool:
    extras = (call.attn_mask, call.bias, call.relative_bias, call.alibi_slopes, call.sinks, slab.padding)
    if not call.query.is_cpu or any(x is not None for x in (*extras, call.window, call.softcap)):
        return False
    is_top_left = isinstance(slab.offset, int) and slab.offset == slab.keys.start - slab.rows.start
    return (
        (is_top_left or not call.is_causal)
        and call.dropout_p == 0
        and call.value.shape[3] == call.query.shape[3]
        and length(slab.rows) >= _FEWEST_ROWS
        and length(slab.keys) >= WIDEST_VECTOR
    )


def takes_backward(call: Call, slab: Slab, lse: Tensor) -> bool:
    # Its backward gives each thread whole heads.
    has_work_for_all = length(slab.batch) * length(slab.kv_heads) >= torch.get_num_threads()
    return has_work_for_all and takes(call, slab) and float(lse[slab.row_index].abs().amax()) <= LARGEST_LSE


def _operands(call: Call, slab: Slab, key: Tensor, value: Tensor) -> list[Tensor]:
    # Scaling the query here spares the kernel a scale of 0 or below, which it gets wrong.
    query = call.query[slab.row_index].to(key.dtype) * call.scale
    by_entry = (x.unflatten(0, (length(slab.batch), -1)) for x in (key, value))
    return [aligned(x, 1) for x in (query, *by_entry)]


def forward(call: Call, slab: Slab, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value = _operands(call, slab, key, value)
    return torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, call.is_causal, scale=1.0
    )


def backward(
    call: Call, slab: Slab, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    out, d_out = (aligned(x[slab.row_index].to(key.dtype), 1) for x in (out, d_out))
    d_query, d_key, d_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        d_out, *_operands(call, slab, key, value), out, lse[slab.row_index], 0.0, call.is_causal, scale=1.0
    )
    return d_query.mul_(call.scale), d_key, d_value
