"""The package `flash_attn` in its three builds: CUDA, Composable Kernel and AMD Triton."""

import importlib
import importlib.util
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnx._core.backend import Installation
from attnx._core.capabilities import Capabilities, Limit, Reason
from attnx._core.options import Feature
from attnx.backends.flash import faults
from attnx.backends.flash.adapter import (
    CACHE_WITHOUT_PADDING,
    COMMON_FEATURES,
    COMMON_LIMITS,
    HALF_DTYPES,
    MAX_HEAD_SIZE,
    FlashAttnBackend,
    missing,
    undispatched,
)
from attnx.backends.flash.launch import FlashCall
from attnx.backends.kernel import Forward

TRITON_SWITCH = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
_UPGRADE = "upgrade flash-attn"

_LIMITS = (
    *COMMON_LIMITS,
    Limit("needs flash-attn 2.7 or later", _UPGRADE, versions="<2.7"),
    Limit(
        "counts ALiBi's distances from the bottom right, not from the top left",
        features={Feature.ALIBI, Feature.TOP_LEFT},
    ),
)
_DROPOUT_BELOW_ONE = Limit(
    "needs dropout_p below 1", features={Feature.DROPOUT}, when=lambda spec: spec.dropout_p >= 1
)
_COMPILED_FEATURES = COMMON_FEATURES | {Feature.ALIBI, Feature.WINDOW, Feature.DROPOUT, Feature.DETERMINISTIC}


class _Flash2(FlashAttnBackend):
    """The builds share one Python interface, and differ in what lies under it."""

    build: str

    def load(self) -> ModuleType:
        return importlib.import_module("flash_attn.flash_attn_interface")

    def find(self) -> Installation:
        package = importlib.util.find_spec("flash_attn")
        # flash-attn-4 alone makes `flash_attn` a namespace package, which has no origin.
        if package is None or package.origin is None:
            return missing("flash-attn is not installed")
        try:
            is_triton = getattr(self.library, "USE_TRITON_ROCM", False)
        except ModuleNotFoundError as error:
            if error.name != "flash_attn_2_cuda" or not torch.version.hip:
                raise
            problem = "flash-attn has no compiled extension, and its Triton build is switched off"
            return Installation(problem=Reason(problem, f"set {TRITON_SWITCH}=TRUE before Python starts"))
        build = "AMD Triton" if is_triton else "CK" if torch.version.hip else "CUDA"
        if build != self.build:
            return missing(f"flash-attn runs its {build} build here, not the {self.build} build")
        return Installation(importlib.import_module("flash_attn").__version__)

    def run_forward(self, launch: FlashCall, needs_lse: bool) -> Forward:
        library = self.library
        function = library._flash_attn_varlen_forward if launch.is_packed else library._flash_attn_forward
        out, lse, _, rng_state = undispatched(function)(**self.arguments(launch), return_softmax=False)
        return Forward(out, lse, None, (rng_state,) if launch.call.dropout_p else ())

    def run_backward(
        self, launch: FlashCall, forward: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        library = self.library
        function = library._flash_attn_varlen_backward if launch.is_packed else library._flash_attn_backward
        d_query, d_key, d_value = map(torch.empty_like, (launch.query, launch.key, launch.value))
        undispatched(function)(
            **self.arguments(launch),
            dout=d_out,
            out=forward.out,
            softmax_lse=forward.lse,
            dq=d_query,
            dk=d_key,
            dv=d_value,
            deterministic=launch.call.deterministic,
            rng_state=forward.extras[0] if forward.extras else None,
        )
        return d_query, d_key, d_value

    def arguments(self, launch: FlashCall) -> dict[str, Any]:
        """What both passes take."""
        call, keys = launch.call, launch.kv_len
        arguments = {
            "q": launch.query,
            "k": launch.key,
            "v": launch.value,
            "dropout_p": call.dropout_p,
            "softmax_scale": launch.scale,
            "causal": launch.right == 0,
            "window_size_left": -1 if launch.left is None else launch.left,
            "window_size_right": -1 if launch.right is None else launch.right,
            "softcap": call.softcap or 0.0,
            "alibi_slopes": None if call.alibi_slopes is None else _dense_slopes(call.alibi_slopes),
        }
        if launch.is_packed:
            # Both are mere upper bounds, and raising them cures two faults: see faults.py.
            queries = max(launch.q_len, 2)
            keys = max(keys, queries)
            arguments.update(
                cu_seqlens_q=call.cu_seqlens_q,
                cu_seqlens_k=call.cu_seqlens_k,
                max_seqlen_q=queries,
                max_seqlen_k=keys,
            )
        if _shifts_lse(launch) and self.avoids_shift(launch):
            arguments["window_size_left"] = keys - 1
        return arguments

    def avoids_shift(self, launch: FlashCall) -> bool:
        """Whether causal ALiBi goes to the windowed kernel, which measures distances as we do."""
        return True


def _dense_slopes(slopes: Tensor) -> Tensor:
    # A copy, since contiguous() would leave the stride of a single head as it is.
    is_ready = slopes.dtype == torch.float32 and slopes.stride(-1) == 1
    return slopes if is_ready else slopes.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _shifts_lse(launch: FlashCall) -> bool:
    """Whether a causal kernel would add slope * j in place of ALiBi's term, which moves only the lse."""
    return launch.call.alibi_slopes is not None and launch.left is None and launch.right == 0


def _shifted(launch: FlashCall, lse: Tensor | None, sign: int) -> Tensor | None:
    slopes = launch.call.alibi_slopes
    if lse is None or slopes is None or not launch.is_dense or not _shifts_lse(launch):
        return lse
    positions = torch.arange(launch.kv_len - launch.q_len, launch.kv_len, dtype=lse.dtype, device=lse.device)
    return torch.addcmul(lse, slopes.float()[..., None], positions, value=sign)


class Flash2Cuda(_Flash2):
    name = "flash.fa2"
    build = "CUDA"
    empty_row_lse = torch.inf
    capabilities = Capabilities(
        devices=("sm_8?", "sm_90", "sm_1[02]?"),
        dtypes=HALF_DTYPES,
        features=_COMPILED_FEATURES | {Feature.SOFTCAP, Feature.KV_CACHE, Feature.PAGED},
        max_head_size=MAX_HEAD_SIZE,
        limits=(
            *_LIMITS,
            _DROPOUT_BELOW_ONE,
            CACHE_WITHOUT_PADDING,
            Limit("runs on Blackwell from 2.7.3", _UPGRADE, devices=("sm_1??",), versions="<2.7.3"),
            Limit("does not combine softcap with dropout", features={Feature.SOFTCAP, Feature.DROPOUT}),
            Limit(
                "needs pages of a multiple of 256 keys, not {spec.page_size}",
                features={Feature.PAGED},
                when=lambda spec: bool((spec.page_size or 0) % 256),
            ),
        ),
        faults=faults.FA2_FAULTS,
    )

    def avoids_shift(self, launch: FlashCall) -> bool:
        # The causal kernel skips the mask on most tiles, and a dense call's shift is known on the host.
        return not launch.is_dense

    def run_forward(self, launch: FlashCall, needs_lse: bool) -> Forward:
        if launch.call.cache_seqlens is not None:
            return self._read_cache(launch)
        result = super().run_forward(launch, needs_lse)
        return result._replace(lse=_shifted(launch, result.lse, -1)) if needs_lse else result

    def run_backward(
        self, launch: FlashCall, forward: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        return super().run_backward(
            launch, forward._replace(lse=_shifted(launch, forward.lse, 1)), d_out, None
        )

    def _read_cache(self, launch: FlashCall) -> Forward:
        shared, table = self.arguments(launch), launch.call.block_table
        out, lse = self.library.flash_attn_with_kvcache(
            q=launch.query,
            k_cache=launch.key,
            v_cache=launch.value,
            cache_seqlens=launch.call.cache_seqlens,
            block_table=table,
            window_size=(shared["window_size_left"], shared["window_size_right"]),
            return_softmax_lse=True,
            **{name: shared[name] for name in ("softmax_scale", "causal", "softcap", "alibi_slopes")},
        )
        return Forward(out, lse)


class Flash2ComposableKernel(_Flash2):
    """Its cache call is not offered: its unpadded kernels are chosen by the capacity, not the length."""

    name = "flash.ck"
    build = "CK"
    capabilities = Capabilities(
        devices=("gfx90a", "gfx94?", "gfx950"),
        dtypes=HALF_DTYPES,
        features=_COMPILED_FEATURES,
        max_head_size=MAX_HEAD_SIZE,
        limits=(
            *_LIMITS,
            _DROPOUT_BELOW_ONE,
            Limit("is built for gfx950 from 2.8", _UPGRADE, devices=("gfx950",), versions="<2.8"),
        ),
        faults=faults.CK_FAULTS,
    )


class Flash2AmdTriton(_Flash2):
    name = "flash.amd_triton"
    build = "AMD Triton"
    capabilities = Capabilities(
        devices=("gfx90a", "gfx94?", "gfx950", "RDNA3*", "RDNA4"),
        dtypes=HALF_DTYPES,
        features=COMMON_FEATURES | {Feature.ALIBI},
        max_head_size=MAX_HEAD_SIZE,
        limits=(
            *_LIMITS,
            Limit(
                "reads a packed call's offsets on the host before 2.8",
                _UPGRADE,
                features={Feature.PACKED},
                versions="<2.8",
            ),
            Limit(
                "has other kernels from 2.8.4, whose packed call attnx does not know",
                features={Feature.PACKED},
                versions=">=2.8.4.dev0",
            ),
        ),
        faults=faults.AMD_TRITON_FAULTS,
    )

    def avoids_shift(self, launch: FlashCall) -> bool:
        return False  # it has neither the shift nor a window

    def arguments(self, launch: FlashCall) -> dict[str, Any]:
        # Contiguous operands: its backward uses one tensor's strides for another, and a view's offsets
        # could pass 32 bits.
        arguments = super().arguments(launch)
        arguments.update({name: arguments[name].contiguous() for name in "qkv"})
        if (slopes := arguments["alibi_slopes"]) is not None:
            arguments["alibi_slopes"] = slopes.expand(launch.call.sequences, -1).contiguous()
        return arguments

    def run_forward(self, launch: FlashCall, needs_lse: bool) -> Forward:
        out, lse, *_ = super().run_forward(launch, needs_lse)
        return Forward(out, self._transposed(launch, lse))

    def run_backward(
        self, launch: FlashCall, forward: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        query, key, value = (x.contiguous() for x in (launch.query, launch.key, launch.value))
        launch = launch._replace(query=query, key=key, value=value)
        forward = Forward(forward.out.contiguous(), self._transposed(launch, forward.lse))
        return super().run_backward(launch, forward, d_out.contiguous(), None)

    @staticmethod
    def _transposed(launch: FlashCall, lse: Tensor | None) -> Tensor | None:
        return lse.T.contiguous() if launch.is_packed and lse is not None else lse
