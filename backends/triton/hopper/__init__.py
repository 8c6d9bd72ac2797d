"""The backend `triton.hopper`: warp-specialised Gluon kernels for sm_90."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnx._core.call import Gradients
from attnx._core.capabilities import Limit
from attnx._core.options import Feature
from attnx.backends.kernel import Forward
from attnx.backends.triton.portable import PortableBackend

if TYPE_CHECKING:
    from attnx.backends.triton.planning import Plan

_PORTABLE = "use backend='triton', which includes triton.portable"
_NOT_OFFERED = {Feature.BOOL_MASK, Feature.PAGED}


class HopperBackend(PortableBackend):
    """A pass runs on the portable kernel instead where that is faster, or TMA cannot read a layout."""

    name = "triton.hopper"
    capabilities = replace(
        PortableBackend.capabilities,
        devices=("sm_90",),
        dtypes=(torch.float16, torch.bfloat16),
        features=PortableBackend.capabilities.features - _NOT_OFFERED,
        limits=(
            # Gluon's interface is experimental, so a version is admitted once the kernels compile on it.
            Limit("is written for Triton 3.6 to 3.9", _PORTABLE, versions="<3.6"),
            Limit("is written for Triton 3.6 to 3.9", _PORTABLE, versions=">=3.10.dev0"),
            Limit(
                "without a bias, takes head sizes above 32, not {spec.head_size} and {spec.value_size}",
                _PORTABLE,
                when=lambda spec: (
                    min(spec.head_size, spec.value_size) <= 32 and Feature.BIAS not in spec.features
                ),
            ),
            Limit(
                "takes a bias at head sizes up to 64, not {spec.head_size} and {spec.value_size}",
                _PORTABLE,
                features={Feature.BIAS},
                when=lambda spec: max(spec.head_size, spec.value_size) > 64,
            ),
        ),
    )

    def run_forward(self, plan: "Plan", trains: bool) -> Forward:
        from attnx.backends.triton.hopper import passes

        return (
            passes.run_forward(plan)
            if passes.takes_forward(plan, trains)
            else super().run_forward(plan, trains)
        )

    def run_backward(
        self, plan: "Plan", forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        from attnx.backends.triton.hopper import passes

        if passes.takes_backward(plan, d_out):
            return passes.HopperBackward(plan).run(forward, d_out, d_lse, wanted)
        return super().run_backward(plan, forward, d_out, d_lse, wanted)
