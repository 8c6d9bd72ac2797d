"""The declarations of attnx's three Triton backends. Triton is imported only when one is probed."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnx._core.backend import Installation
from attnx._core.call import Call, Gradients
from attnx._core.capabilities import ANOTHER_BACKEND, Capabilities, Limit, Reason
from attnx._core.derivative import Derivative, Named
from attnx._core.device import Device
from attnx._core.options import Feature
from attnx._core.scalars import MAX_LENGTH
from attnx._core.spec import CallSpec
from attnx.backends.kernel import Forward, KernelBackend
from attnx.backends.triton.host.short_tiles import most_keys

if TYPE_CHECKING:
    from attnx.backends.triton.host.passes import Passes

_PORTABLE = "use backend='triton', which includes triton.portable"
_UPGRADE = "upgrade torch, which brings Triton"
# Found by compiling for each card. For some of them the compiler ends the process.
_UNKNOWN_TO_TRITON = (
    (("sm_110", "gfx1250"), "<3.7", _UPGRADE),
    (("gfx1251",), "<3.8", _UPGRADE),
    (("sm_107", "gfx1154", "gfx117?"), "<3.9", _UPGRADE),
    (("sm_101",), ">=3.7", ANOTHER_BACKEND),
    (("sm_88", "gfx940"), "<3.10", ANOTHER_BACKEND),
)
# fmt: off
_SHARED_FEATURES = frozenset({
    Feature.BACKWARD, Feature.DETERMINISTIC, Feature.LSE, Feature.LSE_GRAD, Feature.VMAP,
    Feature.CAUSAL, Feature.WINDOW, Feature.TOP_LEFT, Feature.BOTTOM_RIGHT, Feature.Q_OFFSET,
    Feature.GQA, Feature.VALUE_HEAD_SIZE, Feature.DROPOUT, Feature.DROPOUT_KEYS, Feature.SOFTCAP,
    Feature.ALIBI, Feature.ALIBI_GRAD, Feature.SINKS, Feature.SINKS_GRAD,
    Feature.RELATIVE_BIAS, Feature.RELATIVE_BIAS_GRAD, Feature.BIAS, Feature.BIAS_GRAD, Feature.GROUPED_BIAS,
    Feature.KEY_PADDING, Feature.BOOL_MASK, Feature.PACKED, Feature.KV_CACHE,
    Feature.SCORE_MOD, Feature.SCORE_MOD_GRAD, Feature.MASK_MOD, Feature.BLOCK_MASK, Feature.ROW_MAX,
    Feature.TANGENT, Feature.SECOND_DERIVATIVE,
})
# fmt: on
_CACHE_FEATURES = frozenset({Feature.PAGED, Feature.PACKED_QUERIES, Feature.FP8_CACHE})
_DERIVATIVES = (Feature.TANGENT, Feature.SECOND_DERIVATIVE)
_DERIVATIVE_LIMITS = (
    *(
        Limit("differentiates a score_mod only once, and backwards", features={x, Feature.SCORE_MOD})
        for x in _DERIVATIVES
    ),
    *(
        Limit(
            "has these derivatives up to head size 128, not {spec.head_size} and {spec.value_size}",
            features={x},
            when=lambda spec: max(spec.head_size, spec.value_size) > 128,
        )
        for x in _DERIVATIVES
    ),
)
# The kernels count the rows of packed queries, one for each token and head of a group, in 32 bits. Half of
# that range is left for the tiles that reach past the end.
_MOST_MIXED_ROWS = 2**30


def _has_too_many_mixed_rows(spec: CallSpec) -> bool:
    group = spec.heads // spec.kv_heads
    # Small groups are settled by the first test. It reads no length, which keeps their routing quick.
    return group * MAX_LENGTH > _MOST_MIXED_ROWS and group * spec.q_rows > _MOST_MIXED_ROWS


_SIZE_LIMITS = (
    Limit("takes values up to size 512, not {spec.value_size}", when=lambda spec: spec.value_size > 512),
    Limit(
        "has a backward up to head size 512, not {spec.head_size}",
        features={Feature.BACKWARD},
        when=lambda spec: spec.head_size > 512,
    ),
    Limit(
        "takes up to 2^30 for the tokens times the query heads of one key head, "
        "not {spec.q_rows} times {spec.heads}/{spec.kv_heads}",
        "split the batch",
        features={Feature.PACKED_QUERIES},
        when=_has_too_many_mixed_rows,
    ),
)


class PortableBackend(KernelBackend):
    """The Triton kernels that take every option, on NVIDIA and AMD cards."""

    name = "triton.portable"
    draws_seeds = True
    private_parts: tuple[str, ...] = ("compiler",)  # of Triton: see runtime/private.py
    capabilities = Capabilities(
        devices=("sm_75", "sm_8?", "sm_9?", "sm_1??", "CDNA[2-5]", "RDNA[34]*", "cpu"),
        dtypes=(torch.float16, torch.bfloat16, torch.float32),
        features=_SHARED_FEATURES | _CACHE_FEATURES,
        max_head_size=576,
        limits=(
            Limit("needs Triton 3.6 or later", _UPGRADE, versions="<3.6"),
            *(
                Limit(
                    f"Triton {versions} cannot compile for this card",
                    remedy,
                    devices=cards,
                    versions=versions,
                )
                for cards, versions, remedy in _UNKNOWN_TO_TRITON
            ),
            *_DERIVATIVE_LIMITS,
            *_SIZE_LIMITS,
            Limit("sm_75 has no bfloat16", "use float16", dtypes=(torch.bfloat16,), devices=("sm_75",)),
            Limit(
                "sm_75 has room for head sizes up to 128, not {spec.head_size} and {spec.value_size}",
                devices=("sm_75",),
                when=lambda spec: max(spec.head_size, spec.value_size) > 128,
            ),
        ),
    )

    def probe(self, device: Device) -> Installation:
        if importlib.util.find_spec("triton") is None:
            return Installation(
                problem=Reason("Triton is not installed", "install a GPU build of torch for Linux")
            )
        import triton

        from attnx.backends.triton.runtime.private import missing_name

        if device.kind == "cpu" and not triton.knobs.runtime.interpret:
            problem = Reason(
                "runs on a CPU only in Triton's interpreter", "set TRITON_INTERPRET=1 before starting"
            )
            return Installation(triton.__version__, problem)
        parts = ("interpreter",) if triton.knobs.runtime.interpret else self.private_parts
        if (name := missing_name(*parts)) is not None:
            problem = Reason(f"needs {name}, which Triton {triton.__version__} lacks", "upgrade attnx")
            return Installation(triton.__version__, problem)
        return Installation(triton.__version__)

    @functools.cached_property
    def passes(self) -> "Passes":
        from attnx.backends.triton.host import backward, forward, passes

        return passes.Passes(forward.plan_forward, backward.Backward)

    def forward(self, call: Call, trains: bool) -> Forward:
        return self.passes.forward(call, trains)

    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        return self.passes.backward(call, forward, d_out, d_lse, wanted)

    def differentiate(self, derivative: Derivative) -> Named:
        if not derivative.directions:
            return super().differentiate(derivative)
        from attnx.backends.triton.host import derivatives

        return derivatives.differentiate(derivative, self.forward_of(derivative))

    def bind(self, call: Call) -> Callable[..., Tensor]:
        from attnx.backends.triton.host import bound

        return bound.bind(self, self.passes, call, super().bind(call))


def _has_too_many_keys(spec: CallSpec) -> bool:
    return spec.kv_len > most_keys(
        spec.device, spec.dtype.itemsize == 2, max(spec.head_size, spec.value_size)
    )


class ShortBackend(PortableBackend):
    """Kernels for dense calls whose keys fit in one tile: one launch forward, and one backward."""

    name = "triton.short"
    reads_results = False
    capabilities = replace(
        PortableBackend.capabilities,
        features=PortableBackend.capabilities.features
        - {Feature.PACKED, Feature.KV_CACHE, *_CACHE_FEATURES, *_DERIVATIVES},
        max_head_size=256,
        limits=(
            *PortableBackend.capabilities.limits,
            Limit(
                "takes up to 128 keys, or fewer of large heads and on small cards, not {spec.kv_len}",
                _PORTABLE,
                when=_has_too_many_keys,
            ),
        ),
    )

    @functools.cached_property
    def passes(self) -> "Passes":
        from attnx.backends.triton.host import passes, short

        return passes.Passes(short.plan_forward, short.ShortBackward, short.ShortPlanner, self.reads_results)


class HopperBackend(PortableBackend):
    """Kernels for sm_90. A pass runs on the portable one if that is faster, or TMA cannot read it."""

    name = "triton.hopper"
    private_parts = ("compiler", "gluon")
    capabilities = replace(
        PortableBackend.capabilities,
        devices=("sm_90",),
        dtypes=(torch.float16, torch.bfloat16),
        features=PortableBackend.capabilities.features - {Feature.FP8_CACHE},
        limits=(
            *_DERIVATIVE_LIMITS,
            *_SIZE_LIMITS,
            # Gluon's interface is experimental, so a version is admitted once the kernels compile on it.
            Limit("is written for Triton 3.6 to 3.9", _PORTABLE, versions="<3.6"),
            Limit("is written for Triton 3.6 to 3.9", _PORTABLE, versions=">=3.10.dev0"),
            Limit(
                "takes a bias at head sizes up to 64, not {spec.head_size} and {spec.value_size}",
                _PORTABLE,
                features={Feature.BIAS},
                when=lambda spec: max(spec.head_size, spec.value_size) > 64,
            ),
        ),
    )

    @functools.cached_property
    def passes(self) -> "Passes":
        from attnx.backends.triton.host import hopper_backward, hopper_forward, passes

        return passes.Passes(hopper_forward.plan_forward, hopper_backward.HopperBackward)
