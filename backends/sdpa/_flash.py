"""torch's own build of FlashAttention-2, and AOTriton's kernel in its place on ROCm."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.capabilities import Capabilities, Limit, Reason
from attnx._core.device import Device
from attnx._core.options import Feature
from attnx.backends.kernel import Forward
from attnx.backends.operands import stored_in_order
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
from attnx.backends.sdpa.faults import FLASH_FAULTS

_STATE_DTYPE = torch.int64 if torch.version.hip else torch.uint64


class TorchFlashBackend(GpuKernel):
    name = "sdpa.flash"
    operators = ("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward")
    has_derivative = True
    capabilities = Capabilities(
        devices=(*AMPERE_ONWARD, *AOTRITON_CARDS),
        dtypes=HALF_DTYPES,
        features={
            Feature.BACKWARD,
            Feature.VMAP,
            Feature.CAUSAL,
            Feature.BOTTOM_RIGHT,  # unlike torch's public function, the operator counts from there
            Feature.GQA,
            Feature.DROPOUT,
            Feature.LSE,
        },
        max_head_size=256,
        limits=(
            TOTAL_DROPOUT,
            AOTRITON_LSE,
            Limit(
                "on this card its backward takes head sizes up to 192, and over 224 without dropout",
                features={Feature.BACKWARD},
                devices=("sm_8[6-9]", "sm_12?"),
                when=lambda spec: spec.head_size > 192 and (spec.head_size <= 224 or spec.dropout_p > 0),
            ),
            Limit(
                "on ROCm it takes is_causal with L = S", features={Feature.BOTTOM_RIGHT}, devices=("rocm",)
            ),
        ),
        faults=FLASH_FAULTS,
    )

    def build_problem(self, device: Device) -> Reason | None:
        if not torch.backends.cuda.is_flash_attention_available():
            return Reason("torch was built without flash attention")
        return rocm_problem(device, torch.backends.cuda.can_use_flash_attention)

    def bare_operator(self, call: Call, trains: bool) -> Callable[..., Tensor] | None:
        operator, is_causal, scale = torch._scaled_dot_product_flash_attention, call.is_causal, call.scale
        return lambda q, k, v: operator(q, k, v, 0.0, is_causal, scale=scale)[0]

    def run_forward(self, call: Call, needs_lse: bool) -> Forward:
        results = torch._scaled_dot_product_flash_attention(
            call.query, call.key, call.value, call.dropout_p, call.is_causal, scale=call.scale
        )
        return Forward(results[0], results[1], None, (results[6], results[7]) if call.dropout_p else ())

    def run_backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, random_state: tuple[Tensor | None, ...]
    ) -> tuple[Tensor, ...]:
        query, key, value = call[:3]
        # The operator would make the same copies, but lets a misaligned tensor through.
        out, d_out = stored_in_order(out, SEQUENCE_MAJOR), stored_in_order(d_out, SEQUENCE_MAJOR)
        return torch.ops.aten._scaled_dot_product_flash_attention_backward.default(
            d_out, query, key, value, out, lse.contiguous(), None, None, query.shape[2], key.shape[2],
            call.dropout_p, call.is_causal, *(random_state or unused_random_state(query, _STATE_DTYPE)),
            scale=call.scale,
        )  # fmt: skip
