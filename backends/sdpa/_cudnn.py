"""cuDNN's attention, through torch."""

import math
import os
from collections.abc import Callable

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.capabilities import Capabilities, Limit, Reason
from attnx._core.device import Device
from attnx._core.options import Feature
from attnx._core.spec import CallSpec
from attnx.backends.kernel import Forward
from attnx.backends.operands import resized_copy, stored_in_order
from attnx.backends.sdpa._base import AMPERE_ONWARD, HALF_DTYPES, GpuKernel, unused_random_state
from attnx.backends.sdpa.faults import CUDNN_FAULTS, has_huge_operand

# The first release that torch itself prefers to its other kernels.
_OLDEST_CUDNN = 91501

# torch looks a backward plan up by the bytes of its arguments, dropout_p among them, but not by the strides
# of the output's gradient, which the plan fixes. The sign keeps our plans apart from those of torch's calls.
_NO_DROPOUT = -0.0


def _has_large_heads(spec: CallSpec) -> bool:
    sizes = (spec.head_size, spec.value_size)
    if sizes == (192, 128):
        return not spec.device.matches(("sm_90", "sm_10[03]"))
    return max(sizes) > 128 and not (sizes[0] == sizes[1] and spec.device.matches(("sm_90",)))


def _query(call: Call) -> Tensor:
    """The query, copied if it is expanded and the output's shape differs: see CUDNN_FAULTS."""
    query = call.query
    if 0 in query.stride() and call.value.shape[3] != query.shape[3]:
        return resized_copy(query, query.shape[3])
    return query


class CudnnBackend(GpuKernel):
    name = "sdpa.cudnn"
    operators = ("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward")
    has_derivative = True
    # Masks and dropout are left out for their faults.
    capabilities = Capabilities(
        devices=AMPERE_ONWARD,
        dtypes=HALF_DTYPES,
        features={
            Feature.BACKWARD,
            Feature.VMAP,
            Feature.CAUSAL,
            Feature.TOP_LEFT,
            Feature.GQA,
            Feature.VALUE_HEAD_SIZE,
            Feature.LSE,
        },
        max_head_size=256,
        limits=(
            Limit(
                "takes head sizes up to 128; 192 with 128 for value on sm_90 and sm_100; and equal ones up "
                "to 256 on sm_90",
                when=_has_large_heads,
            ),
            Limit("needs more than one key", when=lambda spec: spec.kv_len == 1),
            Limit(
                "takes is_causal for more than one query",
                features={Feature.CAUSAL},
                when=lambda spec: spec.q_len == 1,
            ),
            Limit(
                "trains on tensors below 2^31 elements", features={Feature.BACKWARD}, when=has_huge_operand
            ),
        ),
        faults=CUDNN_FAULTS,
        builds_per_shape=True,
    )

    def build_problem(self, device: Device) -> Reason | None:
        version = torch.backends.cudnn.version() if torch.backends.cudnn.is_available() else None
        if version is None or version < _OLDEST_CUDNN:
            return Reason(
                f"needs cuDNN 9.15.1 or later, and torch has {version or 'none'}",
                "install a build of torch for CUDA 12.8 or later",
            )
        if os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1":
            return Reason("TORCH_CUDNN_SDPA_AVOID_RECOMPILE changes the layout of its lse", "unset it")
        return None

    def bare_operator(self, call: Call, trains: bool) -> Callable[..., Tensor] | None:
        if _query(call) is not call.query:
            return None
        operator, is_causal, scale = torch._scaled_dot_product_cudnn_attention, call.is_causal, call.scale
        return lambda q, k, v: operator(q, k, v, None, trains, _NO_DROPOUT, is_causal, scale=scale)[0]

    def run_forward(self, call: Call, needs_lse: bool) -> Forward:
        results = torch._scaled_dot_product_cudnn_attention(
            _query(call), call.key, call.value, None, needs_lse, _NO_DROPOUT, call.is_causal, scale=call.scale
        )
        return Forward(results[0], results[1].squeeze(3) if needs_lse else None)

    def run_backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, random_state: tuple[Tensor | None, ...]
    ) -> tuple[Tensor, ...]:
        query, key, value = _query(call), call.key, call.value
        order = (*sorted(range(3), key=lambda dim: query.stride(dim) or math.inf, reverse=True), 3)
        out, d_out = stored_in_order(out, order), stored_in_order(d_out, order)
        lse = stored_in_order(lse.unsqueeze(3), range(4))
        return torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            d_out, query, key, value, out, lse, *unused_random_state(query), None, None, None,
            query.shape[2], key.shape[2], _NO_DROPOUT, call.is_causal, scale=call.scale,
        )  # fmt: skip
