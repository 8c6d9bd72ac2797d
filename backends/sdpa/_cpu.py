"""torch's fused CPU kernel. Values cost nothing to read here, so most of its faults are cured on sight."""

import math

import torch
from torch import Tensor

from attnx._core.call import Call, Gradients, accumulator_dtype
from attnx._core.capabilities import Capabilities, Limit
from attnx._core.options import Feature
from attnx.backends.chunked import CHUNKED
from attnx.backends.chunked._fused import LARGEST_LSE, WIDEST_VECTOR
from attnx.backends.kernel import Forward
from attnx.backends.math import FLOAT_DTYPES
from attnx.backends.operands import aligned, with_positive_scale, without_broadcast, without_padding
from attnx.backends.sdpa._base import TorchKernel
from attnx.backends.sdpa.faults import CPU_FAULTS

# The backward rounds its running sums to the inputs' dtype after every few hundred rows or keys.
_LONGEST_HALF_SUM = 4096


class CpuBackend(TorchKernel):
    name = "sdpa.cpu"
    operators = (
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    )
    capabilities = Capabilities(
        devices=("cpu",),
        dtypes=FLOAT_DTYPES,
        features={
            Feature.BACKWARD,
            Feature.CAUSAL,
            Feature.TOP_LEFT,
            Feature.GQA,
            Feature.KEY_PADDING,
            Feature.BOOL_MASK,
            Feature.BIAS,
            Feature.LSE,
            Feature.DETERMINISTIC,
        },
        limits=(
            Limit(
                "takes attn_mask or bias, not both",
                features={Feature.BIAS},
                when=lambda spec: spec.attn_mask is not None and spec.bias is not None,
            ),
        ),
        faults=CPU_FAULTS,
    )

    def forward(self, call: Call, trains: bool) -> Forward:
        mask = _additive_mask(call)
        out, lse = _run_forward(call, mask)
        if call.has_key_padding and math.isnan(out.sum()):
            call = _with_zero_padding(call)
            out, lse = _run_forward(call, mask)
        if call.key.shape[2] < WIDEST_VECTOR and not lse.all() and _may_score_nan(call, mask):
            return CHUNKED.forward(call, trains)
        if call.return_lse and mask is not None and not lse.all():
            lse.masked_fill_(_sees_nothing(call, mask), -torch.inf)
        return Forward(out, lse)

    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        lse = forward.lse
        assert lse is not None
        if not float(lse.abs().amax()) <= LARGEST_LSE:
            # Rows of padding are often all finfo.min, but then have no gradient to get wrong.
            is_padding = (lse < -LARGEST_LSE) & ~d_out.any(3)
            if not ((lse.abs() <= LARGEST_LSE) | is_padding).all():
                return CHUNKED.backward(call, forward, d_out, d_lse, wanted)
            lse = lse.masked_fill(is_padding, torch.inf)
        if call.has_key_padding:
            call = _with_zero_padding(call)
        return _run_backward(call, forward.out, lse, d_out)


def _run_forward(call: Call, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    query, scale = with_positive_scale(call.query, call.scale)
    return torch._scaled_dot_product_flash_attention_for_cpu(
        aligned(query, 1), aligned(call.key, 1), aligned(call.value, 1), 0.0, call.is_causal,
        attn_mask=mask, scale=scale,
    )  # fmt: skip


def _run_backward(call: Call, out: Tensor, lse: Tensor, d_out: Tensor) -> Gradients:
    (_, heads, rows, _), (_, kv_heads, keys, _), dtype = call.query.shape, call.key.shape, out.dtype
    if dtype.itemsize == 2 and max(rows * heads // kv_heads, keys) > _LONGEST_HALF_SUM:
        wide = call._replace(query=call.query.float(), key=call.key.float(), value=call.value.float())
        gradients = _run_backward(wide, out.float(), lse, d_out.float())
        return Gradients(*(d_x.to(dtype) for d_x in gradients if d_x is not None))
    query, scale = with_positive_scale(call.query, call.scale)
    operands = (aligned(x, 1) for x in (d_out, query, call.key, call.value, out))
    d_query, d_key, d_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        *operands, lse, 0.0, call.is_causal, attn_mask=_additive_mask(call), scale=scale
    )
    return Gradients(with_positive_scale(d_query, call.scale)[0], d_key, d_value)


def _additive_mask(call: Call) -> Tensor | None:
    term = call.bias if call.attn_mask is None else call.attn_mask
    if term is None:
        return None
    term, dtype = without_broadcast(term), call.query.dtype
    if term.dtype == torch.bool:
        return torch.where(term, 0.0, torch.scalar_tensor(-torch.inf, dtype=dtype, device="cpu"))
    # The operator refuses a mask that requires grad, even where none is asked for.
    return term.detach().to(dtype if term.dtype == dtype else accumulator_dtype(dtype))


def _with_zero_padding(call: Call) -> Call:
    assert call.attn_mask is not None
    key, value = (without_padding(x, call.attn_mask) for x in (call.key, call.value))
    return call._replace(key=key, value=value)


def _may_score_nan(call: Call, mask: Tensor | None) -> bool:
    has_nan_mask = mask is not None and bool(mask.isnan().any())
    return has_nan_mask or not (call.query.isfinite().all() and call.key.isfinite().all())


def _sees_nothing(call: Call, mask: Tensor) -> Tensor:
    sees_any, first_seen = (mask != -torch.inf).max(3)
    if call.is_causal:
        return ~sees_any | (first_seen > torch.arange(call.query.shape[2], device=mask.device))
    return ~sees_any
