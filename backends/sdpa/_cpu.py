"""torch's fused CPU kernel. Values cost nothing to read here, so most of its faults are cured on sight."""

import math

import torch
from torch import Tensor

from attnx._core.call import Call, Gradients, accumulator_dtype
from attnx._core.capabilities import Capabilities, Limit
from attnx._core.options import Feature
from attnx.backends.chunked import CHUNKED
from attnx.backends.chunked._fused import LARGEST_LSE, is_ordinary
from attnx.backends.kernel import Forward
from attnx.backends.math import FLOAT_DTYPES
from attnx.backends.operands import (
    keeping_shared,
    with_dense_rows,
    with_positive_scale,
    without_broadcast,
    without_padding,
)
from attnx.backends.sdpa._base import TorchKernel, for_all_keys, without_unseen_keys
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
            Feature.VMAP,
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
        call = without_unseen_keys(call)
        mask = _additive_mask(call)
        out, lse = _run_forward(call, mask)
        if mask is not None and call.has_key_padding and math.isnan(out.sum()):
            call = _with_zero_padding(call)
            out, lse = _run_forward(call, mask)
        if not is_ordinary(lse):
            _correct_rows(call, mask, out, lse)
        return Forward(out, lse)

    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        lse = forward.lse
        assert lse is not None
        if float(lse.abs().amax()) <= LARGEST_LSE:
            return _run_backward(call, forward.out, lse, d_out)
        # Rows of padding are often all finfo.min, but then have no gradient to get wrong.
        is_padding = (lse < -LARGEST_LSE) & ~d_out.any(3)
        is_right = ((lse.abs() <= LARGEST_LSE) | is_padding).flatten(1).all(1)  # for each batch entry
        if not is_right.any():
            return CHUNKED.backward(call, forward, d_out, d_lse, wanted)
        gradients = _run_backward(call, forward.out, lse.masked_fill(is_padding, torch.inf), d_out)
        if not is_right.all():
            # The other entries keep the kernel's gradients, so that not even their rounding depends on these.
            exact = CHUNKED.backward(call, forward, d_out, d_lse, wanted)
            for name in wanted:
                getattr(gradients, name)[~is_right] = getattr(exact, name)[~is_right]
        return gradients


def _run_forward(call: Call, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    query, scale = with_positive_scale(call.query, call.scale)
    return torch._scaled_dot_product_flash_attention_for_cpu(
        with_dense_rows(query), with_dense_rows(call.key), with_dense_rows(call.value), 0.0,
        call.is_causal, attn_mask=mask, scale=scale,
    )  # fmt: skip


def _correct_rows(call: Call, mask: Tensor | None, out: Tensor, lse: Tensor) -> None:
    """Rewrite the rows in which the kernel met an overflow, and the lse of those that see no key."""
    is_doubtful = ~lse.isfinite()
    if mask is None:
        # Only here does the kernel's row maximum skip NaN, which hides it if no score is finite.
        is_doubtful |= (lse == 0) & ~_first_scores(call).isfinite()
    elif call.return_lse:
        lse.masked_fill_(_sees_nothing(call, mask), -torch.inf)
    if is_doubtful.any():
        exact = CHUNKED.forward(call, True)
        assert exact.lse is not None
        out[is_doubtful], lse[is_doubtful] = exact.out[is_doubtful], exact.lse[is_doubtful]


def _first_scores(call: Call) -> Tensor:
    """Each query's score [B, H, L] for the first key, which without a mask all of them see."""
    dtype = accumulator_dtype(call.query.dtype)
    by_group = call.query.unflatten(1, (call.key.shape[1], -1)).to(dtype)
    return (by_group * call.key[:, :, None, :1]).sum(4).flatten(1, 2) * call.scale


def _run_backward(whole: Call, out: Tensor, lse: Tensor, d_out: Tensor) -> Gradients:
    call = without_unseen_keys(whole)
    if call.has_key_padding:
        call = _with_zero_padding(call)
    (_, heads, rows, _), (_, kv_heads, keys, _), dtype = call.query.shape, call.key.shape, out.dtype
    query, scale = with_positive_scale(call.query, call.scale)
    operands, mask = [d_out, query, call.key, call.value, out], _additive_mask(call)
    if dtype.itemsize == 2 and max(rows * heads // kv_heads, keys) > _LONGEST_HALF_SUM:
        operands = [keeping_shared(x, Tensor.float) for x in operands]
        mask = None if mask is None else mask.float()
    gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        *(with_dense_rows(x) for x in operands), lse, 0.0, call.is_causal, attn_mask=mask, scale=scale
    )
    d_query, d_key, d_value = gradients if operands[0] is d_out else (d_x.to(dtype) for d_x in gradients)
    return for_all_keys(whole, with_positive_scale(d_query, call.scale)[0], d_key, d_value)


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


def _sees_nothing(call: Call, mask: Tensor) -> Tensor:
    sees_any, first_seen = (mask != -torch.inf).max(3)
    if call.is_causal:
        return ~sees_any | (first_seen > torch.arange(call.query.shape[2], device=mask.device))
    return ~sees_any
