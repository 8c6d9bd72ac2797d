"""FlashAttention-4: the distribution `flash-attn-4`, whose kernels are compiled on first use."""

import importlib
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnx._core import device as devices
from attnx._core.backend import Installation
from attnx._core.call import Call, empty_like_heads
from attnx._core.capabilities import Capabilities, Limit, Reason
from attnx._core.options import Feature
from attnx._core.spec import CallSpec
from attnx.backends.flash import faults
from attnx.backends.flash.adapter import (
    COMMON_FEATURES,
    COMMON_LIMITS,
    HALF_DTYPES,
    MAX_HEAD_SIZE,
    FlashAttnBackend,
    installed_version,
    missing,
)
from attnx.backends.flash.launch import FlashCall, padded_size
from attnx.backends.flash.packed import finite, lse_marking_nan
from attnx.backends.flash.sinks import share
from attnx.backends.kernel import Forward

# Its functions and its treatment of unused cache slots change from beta to beta.
OLDEST_VERSION = "4.0.0b43"
_WITHOUT_TMA = ("sm_8?", "sm_12?")

# An H100 takes about 10 ns a key for one unsplit head, and splitting costs some ten small launches.
MIN_KEYS_TO_SPLIT = 8192
MIN_KEYS_PER_SPLIT = 1024


def _has_odd_cache_heads(spec: CallSpec) -> bool:
    size = spec.head_size
    return size != spec.value_size or size % 16 != 0 or 128 < size < 256


class Flash4(FlashAttnBackend):
    name = "flash.fa4"
    fuses_sinks = True
    writes_spare_rows = True
    capabilities = Capabilities(
        devices=("sm_8?", "sm_90", "sm_1[012]?"),
        dtypes=HALF_DTYPES,
        features=COMMON_FEATURES
        | {Feature.WINDOW, Feature.SOFTCAP, Feature.LSE_GRAD, Feature.DETERMINISTIC}
        | {Feature.KV_CACHE, Feature.PAGED},
        max_head_size=MAX_HEAD_SIZE,
        limits=(
            *COMMON_LIMITS,
            Limit(
                f"needs flash-attn-4 {OLDEST_VERSION} or later",
                "upgrade flash-attn-4",
                versions=f"<{OLDEST_VERSION}",
            ),
            Limit("has no backward before sm_90", features={Feature.BACKWARD}, devices=("sm_8?",)),
            Limit("has no repeatable backward here", features={Feature.DETERMINISTIC}, devices=("sm_12?",)),
            Limit(
                "takes head sizes up to 128 here, not {spec.head_size} and {spec.value_size}",
                devices=_WITHOUT_TMA,
                when=lambda spec: max(spec.head_size, spec.value_size) > 128,
            ),
            Limit(
                "reads a cache only if both head sizes are 256 or one multiple of 16 up to 128, "
                "not {spec.head_size} and {spec.value_size}",
                features={Feature.KV_CACHE},
                when=_has_odd_cache_heads,
            ),
        ),
        faults=faults.FA4_FAULTS,
    )

    def load(self) -> ModuleType:
        return importlib.import_module("flash_attn.cute.interface")

    def find(self) -> Installation:
        # The module's own __version__ reads "0.0.0", and flash-attn 2.8 has a module of the same name.
        version = installed_version("flash-attn-4")
        if version is None:
            return missing("flash-attn-4 is not installed")
        if "dlse" not in inspect.signature(self.library._flash_attn_bwd).parameters:
            problem = "flash_attn.cute is an older copy, such as the one that flash-attn 2.8 writes over it"
            remedy = "run `pip install --upgrade --force-reinstall --no-deps --pre flash-attn-4`"
            return Installation(version, Reason(problem, remedy))
        return Installation(version)

    def head_sizes(self, call: Call, is_backward: bool) -> tuple[int, int]:
        sizes = padded_size(call.query.shape[3]), padded_size(call.value.shape[3])
        size = max(sizes)
        if size <= 128:
            return size, size
        is_hopper = devices.probe(call.query.device).sm == 90
        needs_one_size = is_hopper and is_backward and call.query.shape[1] != call.key.shape[1]
        if sizes[0] <= 192 and sizes[1] <= 128 and not needs_one_size:
            return 192, 128
        return (192, 192) if is_hopper and size <= 192 else (256, 256)

    def run_forward(self, launch: FlashCall, needs_lse: bool) -> Forward:
        call, device = launch.call, devices.probe(launch.query.device)
        arguments = _arguments(launch)
        arguments.update(seqused_k=call.cache_seqlens, page_table=call.block_table)
        splits = _count_splits(launch, device)
        if splits > 1:
            return self._run_split(launch, arguments, splits)
        if not launch.is_packed:
            arguments["out"] = empty_like_heads(
                launch.query.transpose(1, 2), launch.value.shape[3]
            ).transpose(1, 2)
            arguments["num_splits"] = 0 if device.sm // 10 in (10, 11) else 1  # 0: as many as it sees fit
        out, lse, *_ = self.library._flash_attn_fwd(**arguments, return_lse=needs_lse)
        return Forward(out, lse)

    def _run_split(self, launch: FlashCall, arguments: dict[str, Any], splits: int) -> Forward:
        """Decode with each part of the keys as a batch entry of its own, and merge the parts."""
        call, keys = launch.call, launch.kv_len // splits
        arguments.update(q=launch.query.repeat_interleave(splits, dim=0), learnable_sink=None)
        if call.block_table is not None:
            arguments["page_table"] = call.block_table.view(-1, call.block_table.shape[1] // splits)
        else:
            arguments.update(
                {name: arguments[name].unflatten(1, (splits, keys)).flatten(0, 1) for name in "kv"}
            )
        if (lengths := call.cache_seqlens) is not None:
            starts = torch.arange(0, launch.kv_len, keys, dtype=lengths.dtype, device=lengths.device)
            arguments["seqused_k"] = (lengths[:, None] - starts).clamp_(0, keys).flatten()
        outs, lses, *_ = self.library._flash_attn_fwd(**arguments, return_lse=True)
        outs, lses = outs.unflatten(0, (-1, splits)), lses.unflatten(0, (-1, splits))
        lse = lses.logsumexp(1)
        if launch.sinks is not None:
            lse = torch.logaddexp(lse, launch.sinks.float()[:, None])
        # [B, splits, 1, H, Dv] weighted by [B, splits, 1, H, 1]
        out = (outs * share(lses, lse[:, None])[:, :, None]).sum(1)
        return Forward(out.to(outs.dtype), lse)

    def run_backward(
        self, launch: FlashCall, forward: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        if launch.sinks is not None and devices.probe(d_out.device).matches(_WITHOUT_TMA):
            launch = launch._replace(sinks=None)  # these kernels have no gradient for them
        lse = forward.lse
        if (offsets := launch.call.cu_seqlens_q) is not None and lse is not None:
            # On sm_90 a sequence's last tile of queries runs on into the next one: see packed.py.
            lse = lse_marking_nan(lse, forward.out, d_out, offsets)
            launch, d_out = launch._replace(query=finite(launch.query)), finite(d_out)
        return self.library._flash_attn_bwd(
            **_arguments(launch),
            out=forward.out,
            lse=lse,
            dout=d_out,
            # A copy, since contiguous() would leave the stride of a single row as it is.
            dlse=None if d_lse is None else d_lse.clone(memory_format=torch.contiguous_format),
            deterministic=launch.call.deterministic,
        )


def _arguments(launch: FlashCall) -> dict[str, Any]:
    """The arguments of both passes. The library picks its causal kernel for a window of (None, 0)."""
    call, sinks = launch.call, launch.sinks
    if sinks is not None and (sinks.dtype == torch.float64 or sinks.stride(0) != 1):
        sinks = sinks.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    arguments = {
        "q": launch.query,
        "k": launch.key,
        "v": launch.value,
        "softmax_scale": launch.scale,
        "softcap": call.softcap or 0.0,
        "window_size_left": launch.left,
        "window_size_right": launch.right,
        "learnable_sink": None if sinks is None else sinks.detach(),
    }
    if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
        # The spare queries become a sequence without keys, and the spare keys one without queries. The
        # kernels then zero those rows, which saves a pass over each result. Their grid follows the token
        # count, so they need no max_seqlen, which these two sequences could exceed.
        ends = torch.cat([call.cu_seqlens_k, call.cu_seqlens_k[-1:]])
        arguments["cu_seqlens_q"] = pad(call.cu_seqlens_q, (0, 2), value=launch.query.shape[0])
        arguments["cu_seqlens_k"] = pad(ends, (0, 1), value=launch.key.shape[0])
    return arguments


def _count_splits(launch: FlashCall, device: devices.Device) -> int:
    """Into how many equal parts to cut the keys of a one-token call. The library never splits on sm_90."""
    keys, table = launch.kv_len, launch.call.block_table
    if launch.q_len != 1 or keys < MIN_KEYS_TO_SPLIT or launch.left is not None:
        return 1
    if device.sm != 90 or launch.is_packed:
        return 1
    batch, kv_heads = launch.query.shape[0], launch.key.shape[2]
    is_one_run = all(x.stride(0) == keys * x.stride(1) for x in (launch.key, launch.value))
    if table is None and batch > 1 and not is_one_run:
        return 1  # the parts would be a copy of the cache
    units = keys if table is None else table.shape[1]
    most = min(device.processors // (batch * kv_heads), keys // MIN_KEYS_PER_SPLIT)
    return next((splits for splits in range(most, 1, -1) if units % splits == 0), 1)
