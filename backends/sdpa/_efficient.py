"""torch's memory-efficient kernel: the fused path for float32, bool masks and cards before Ampere."""

from collections.abc import Callable
from operator import is_

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.capabilities import Capabilities, Limit, Reason
from attnx._core.device import Device
from attnx._core.options import Feature
from attnx.backends.kernel import Forward
from attnx.backends.operands import (
    keeping_shared,
    resized_copy,
    stored_in_order,
    with_vector_rows,
    without_broadcast,
    without_padding,
)
from attnx.backends.sdpa._base import (
    AMPERE_ONWARD,
    AOTRITON_CARDS,
    AOTRITON_LSE,
    HALF_DTYPES,
    SEQUENCE_MAJOR,
    TOTAL_DROPOUT,
    GpuKernel,
    rocm_problem,
    unused_random_state,
)
from attnx.backends.sdpa.faults import EFFICIENT_FAULTS, INT32_RANGE

_BEFORE_AMPERE = ("sm_[567]?",)
_MASK_ROW_MULTIPLE = 8
_LSE_ROW_MULTIPLE = 1 if torch.version.hip else 32


class EfficientBackend(GpuKernel):
    name = "sdpa.efficient"
    operators = ("_scaled_dot_product_efficient_attention", "_efficient_attention_backward")
    # Float masks are left out for their faults.
    capabilities = Capabilities(
        devices=(*_BEFORE_AMPERE, *AMPERE_ONWARD, *AOTRITON_CARDS),
        dtypes=(*HALF_DTYPES, torch.float32),
        features={
            Feature.BACKWARD,
            Feature.VMAP,
            Feature.CAUSAL,
            Feature.TOP_LEFT,
            Feature.GQA,
            Feature.VALUE_HEAD_SIZE,
            Feature.DROPOUT,
            Feature.KEY_PADDING,
            Feature.BOOL_MASK,
            Feature.LSE,
            Feature.DETERMINISTIC,
        },
        max_head_size=65536,
        limits=(
            TOTAL_DROPOUT,
            AOTRITON_LSE,
            Limit("takes bfloat16 from sm_80 on", dtypes=(torch.bfloat16,), devices=_BEFORE_AMPERE),
            Limit(
                "on ROCm it takes one head size, up to 256",
                devices=("rocm",),
                when=lambda spec: spec.head_size > 256 or spec.value_size != spec.head_size,
            ),
            Limit(
                "on ROCm it takes is_causal or a mask, not both",
                features={Feature.CAUSAL},
                devices=("rocm",),
                when=lambda spec: spec.attn_mask is not None,
            ),
            Limit(
                "on ROCm its backward is not known to be repeatable",
                features={Feature.DETERMINISTIC},
                devices=("rocm",),
            ),
        ),
        faults=EFFICIENT_FAULTS,
    )

    def build_problem(self, device: Device) -> Reason | None:
        return rocm_problem(device, torch.backends.cuda.can_use_efficient_attention)

    def bare_operator(self, call: Call, trains: bool) -> Callable[..., Tensor] | None:
        if not call.key.stride(1) or not all(map(is_, _operands(call), call)):
            return None
        operator, is_causal, scale = torch._scaled_dot_product_efficient_attention, call.is_causal, call.scale
        return lambda q, k, v: operator(q, k, v, None, trains, 0.0, is_causal, scale=scale)[0]

    def run_forward(self, call: Call, needs_lse: bool) -> Forward:
        query, key, value = _operands(call)
        # Asking for the lse keeps the kernel off its faulty shortcut for keys that all heads share.
        computes_lse = needs_lse or not key.stride(1)
        out, lse, seed, offset = torch._scaled_dot_product_efficient_attention(
            query, key, value, _additive_mask(call), computes_lse, call.dropout_p, call.is_causal,
            scale=call.scale,
        )  # fmt: skip
        rows_lse = lse[:, :, : out.shape[2]] if needs_lse else None
        return Forward(out, rows_lse, None, (seed, offset) if call.dropout_p else ())

    def run_backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, random_state: tuple[Tensor | None, ...]
    ) -> tuple[Tensor, ...]:
        rows, keys = call.query.shape[2], call.key.shape[2]
        out, d_out = (stored_in_order(x, SEQUENCE_MAJOR).transpose(1, 2) for x in (out, d_out))
        if rows % _LSE_ROW_MULTIPLE:
            lse = torch.nn.functional.pad(lse, (0, -rows % _LSE_ROW_MULTIPLE), value=torch.inf)
        # Only this inner operator can keep the keys in one split, which adds to dq in a fixed order.
        gradients = torch.ops.aten._efficient_attention_backward.default(
            d_out, *(x.transpose(1, 2) for x in _operands(call)), _additive_mask(call), out, None, None,
            rows, keys, stored_in_order(lse, range(3)), call.dropout_p,
            *(random_state or unused_random_state(lse)), int(call.is_causal), False,
            scale=call.scale, num_splits_key=1 if call.deterministic else None,
        )  # fmt: skip
        d_query, d_key, d_value = (d_x.transpose(1, 2) for d_x in gradients[:3])
        kv_heads = call.key.shape[1]
        if kv_heads != d_key.shape[1]:
            d_key, d_value = (d_x.unflatten(1, (kv_heads, -1)).sum(2) for d_x in (d_key, d_value))
        return d_query, d_key, d_value


def _operands(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value as the operators need them: padding zeroed, and a key head for each query head."""
    query, key, value = call[:3]
    if call.attn_mask is not None and call.has_key_padding:
        key, value = (with_vector_rows(without_padding(x, call.attn_mask)) for x in (key, value))
    if key.shape[1] != (heads := query.shape[1]):
        key, value = _with_heads(key, heads), _with_heads(value, heads)
    return _within_int32(query), _within_int32(key), _within_int32(value)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    """Keys or values with each head repeated for its group. What was shared is not copied again."""
    if x.shape[1] == 1 or not x.stride(1):
        return x[:, :1].expand(-1, heads, -1, -1)
    entries = x if x.stride(0) else x[:1]
    return entries.repeat_interleave(heads // x.shape[1], dim=1).expand(x.shape[0], -1, -1, -1)


def _within_int32(x: Tensor) -> Tensor:
    """`x`, or a copy if it spans 2^31 elements, as a slice of a large tensor can. Routing sees only sizes."""
    (batch, heads, rows, size), (batch_stride, head_stride, row_stride, _) = x.shape, x.stride()
    span = batch * batch_stride + heads * head_stride + rows * row_stride
    return x if span < INT32_RANGE else keeping_shared(x, lambda part: resized_copy(part, size))


def _additive_mask(call: Call) -> Tensor | None:
    if call.attn_mask is None:
        return None
    mask, keys = without_broadcast(call.attn_mask), call.key.shape[2]
    storage = call.query.new_full((*mask.shape[:3], keys + -keys % _MASK_ROW_MULTIPLE), -torch.inf)
    return storage[..., :keys].masked_fill_(mask, 0).expand(*call.query.shape[:3], keys)
