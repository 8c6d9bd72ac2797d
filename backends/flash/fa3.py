"""FlashAttention-3: the distribution `flash_attn_3`, built from the repository's hopper/ folder."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnx._core.backend import Installation
from attnx._core.call import Call
from attnx._core.capabilities import Capabilities, Reason
from attnx._core.options import Feature
from attnx.backends.flash import faults
from attnx.backends.flash.adapter import (
    CACHE_WITHOUT_PADDING,
    COMMON_FEATURES,
    COMMON_LIMITS,
    HALF_DTYPES,
    MAX_HEAD_SIZE,
    FlashAttnBackend,
    installed_version,
    missing,
    undispatched,
)
from attnx.backends.flash.launch import FlashCall
from attnx.backends.flash.packed import finite, keys_marking_nan, lse_marking_nan
from attnx.backends.kernel import Forward

# A build may leave out any of these. Routing reads declarations alone, so it needs them all.
_NEEDED_PARTS = ("BACKWARD", "LOCAL", "SOFTCAP", "PAGEDKV", "VARLEN", "FP16", "HDIM256", "HDIMDIFF192")


class Flash3(FlashAttnBackend):
    name = "flash.fa3"
    reads_broadcast = False  # its kernels are not known to take a stride of 0
    capabilities = Capabilities(
        devices=("sm_90",),
        dtypes=HALF_DTYPES,
        features=COMMON_FEATURES | {Feature.WINDOW, Feature.SOFTCAP, Feature.KV_CACHE, Feature.PAGED},
        max_head_size=MAX_HEAD_SIZE,
        limits=(*COMMON_LIMITS, CACHE_WITHOUT_PADDING),
        faults=faults.FA3_FAULTS,
    )

    def load(self) -> ModuleType:
        is_top_level = importlib.util.find_spec("flash_attn_interface") is not None
        return importlib.import_module(("" if is_top_level else "flash_attn_3.") + "flash_attn_interface")

    def find(self) -> Installation:
        version = installed_version("flash_attn_3")
        if version is None:
            return missing("flash_attn_3 is not installed")
        # Every commit calls itself 3.0.0, so the signature has to tell its age.
        if "attention_chunk" not in _parameters(undispatched(self.library._flash_attn_forward)):
            problem = "this build is older than the one in flash-attn 2.8's source"
            return Installation(version, Reason(problem, "rebuild it from a newer checkout"))
        if left_out := _disabled_parts():
            problem = f"was built without {', '.join(left_out)}"
            return Installation(
                version, Reason(problem, "rebuild it with no FLASH_ATTENTION_DISABLE_* for those")
            )
        return Installation(version)

    def head_sizes(self, call: Call, is_backward: bool) -> tuple[int, int]:
        if (call.query.shape[3], call.value.shape[3]) == (192, 128) and not is_backward:
            return 192, 128
        return super().head_sizes(call, is_backward)

    def run_forward(self, launch: FlashCall, needs_lse: bool) -> Forward:
        call = launch.call
        if launch.is_packed:  # a sequence's last tile runs on into the next one: see packed.py
            key = keys_marking_nan(launch.key, launch.value)
            launch = launch._replace(key=key, value=finite(launch.value))
        out, lse, *_ = _call(
            self.library._flash_attn_forward,
            launch,
            seqused_k=call.cache_seqlens,
            page_table=call.block_table,
            num_splits=1 if launch.is_packed else 0,  # 0: as many as it sees fit
        )
        return Forward(out, lse)

    def run_backward(
        self, launch: FlashCall, forward: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        lse = forward.lse
        if (offsets := launch.call.cu_seqlens_q) is not None and lse is not None:
            lse = lse_marking_nan(lse, forward.out, d_out, offsets)
            query, key, value, d_out = map(finite, (launch.query, launch.key, launch.value, d_out))
            launch = launch._replace(query=query, key=key, value=value)
        d_query, d_key, d_value = map(torch.empty_like, (launch.query, launch.key, launch.value))
        _call(
            self.library._flash_attn_backward,
            launch,
            dout=d_out,
            out=forward.out,
            softmax_lse=lse,
            dq=d_query,
            dk=d_key,
            dv=d_value,
        )
        return d_query, d_key, d_value


def _disabled_parts() -> list[str]:
    """The needed parts that the build left out. Only newer builds record them."""
    if importlib.util.find_spec("flash_attn_config") is None:
        return []
    flags = importlib.import_module("flash_attn_config").CONFIG["build_flags"]
    prefixes = ("FLASHATTENTION_DISABLE_", "FLASH_ATTENTION_DISABLE_")
    return [part for part in _NEEDED_PARTS if any(flags.get(prefix + part) for prefix in prefixes)]


@functools.cache
def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """Each parameter's default, or None where it has none."""
    found = inspect.signature(function).parameters.values()
    return {each.name: None if each.default is each.empty else each.default for each in found}


def _call(function: Callable[..., Any], launch: FlashCall, **given: Any) -> Any:
    """Call either pass, in the spelling of this build."""
    function, call = undispatched(function), launch.call
    defaults = _parameters(function)
    left, right = (-1 if side is None else side for side in (launch.left, launch.right))
    if "window_size" in defaults:
        given["window_size"] = (left, right)
    else:
        given.update(window_size_left=left, window_size_right=right)
    given["is_causal" if "is_causal" in defaults else "causal"] = right == 0
    if launch.is_packed:
        given.update(
            cu_seqlens_q=call.cu_seqlens_q,
            cu_seqlens_k=call.cu_seqlens_k,
            max_seqlen_q=max(launch.q_len, 1),
            max_seqlen_k=max(launch.kv_len, 1),
        )
    given.update(q=launch.query, k=launch.key, v=launch.value)
    return function(**{**defaults, **given, "softmax_scale": launch.scale, "softcap": call.softcap or 0.0})
