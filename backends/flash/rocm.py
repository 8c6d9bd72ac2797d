"""The two ROCm builds of the package `flash_attn`: Composable Kernel (CK) and AMD Triton."""

from typing import Any

import torch
from torch import Tensor

from attnx._core.capabilities import Capabilities, Limit
from attnx._core.errors import UnsupportedError
from attnx._core.options import Feature
from attnx.backends.flash import faults
from attnx.backends.flash.adapter import COMMON_FEATURES, HALF_DTYPES, MAX_HEAD_SIZE
from attnx.backends.flash.fa2 import COMPILED_FEATURES, DROPOUT_BELOW_ONE, FLASH_2_LIMITS, UPGRADE, Flash2
from attnx.backends.flash.launch import FlashCall
from attnx.backends.flash.packed import may_differ, unseen_keys
from attnx.backends.kernel import Forward
from attnx.backends.operands import without_broadcast

_INT32 = 2**31
_CK_WIDEST_TILE = 128  # in keys


class Flash2ComposableKernel(Flash2):
    """The Composable Kernel (CK) build.

    Its cache call is not used, since that picks unpadded kernels by the capacity and not the length.
    """

    name = "flash.ck"
    build = "CK"
    capabilities = Capabilities(
        devices=("gfx90a", "gfx94?", "gfx950"),
        dtypes=HALF_DTYPES,
        features=COMPILED_FEATURES,
        max_head_size=MAX_HEAD_SIZE,
        limits=(
            *FLASH_2_LIMITS,
            DROPOUT_BELOW_ONE,
            Limit("is built for gfx950 from 2.8", UPGRADE, devices=("gfx950",), versions="<2.8"),
        ),
        faults=faults.CK_FAULTS,
    )

    def run_forward(self, launch: FlashCall, needs_lse: bool) -> Forward:
        if launch.call.dropout_p and not _is_on_default_stream(launch.query):
            raise UnsupportedError(
                f"{self.name} can run dropout_p={launch.call.dropout_p} only on the default stream, where it "
                "writes its seed, and so not in a CUDA graph. Pass backend='triton'."
            )
        return super().run_forward(_with_short_offsets(launch), needs_lse)

    def run_backward(
        self, launch: FlashCall, forward: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        forward = forward._replace(out=_within_32_bits(forward.out, launch.q_len))
        d_out = _within_32_bits(d_out, launch.q_len)
        d_query, d_key, d_value = super().run_backward(_with_short_offsets(launch), forward, d_out, None)
        if may_differ(launch.call):  # a sequence may lack queries
            is_unseen = unseen_keys(launch.call, launch.kv_len)[:, None, None]
            d_key.masked_fill_(is_unseen, 0)
            d_value.masked_fill_(is_unseen, 0)
        return d_query, d_key, d_value

    def backward_arguments(self, launch: FlashCall, forward: Forward, d_out: Tensor) -> dict[str, Any]:
        # Each change cures one of faults.CK_FAULTS.
        arguments = super().backward_arguments(launch, forward, d_out)
        if arguments["rng_state"] is None:
            arguments["rng_state"] = d_out.new_empty(2, dtype=torch.int64)
        if launch.is_packed:
            rows_per_sequence = -(-launch.query.shape[0] // launch.call.sequences)
            arguments["max_seqlen_q"] = max(arguments["max_seqlen_q"], rows_per_sequence)
            if launch.call.deterministic:
                arguments["max_seqlen_k"] = max(arguments["max_seqlen_k"], _CK_WIDEST_TILE + 1)
        return arguments


def _is_on_default_stream(tensor: Tensor) -> bool:
    device = tensor.device
    return not tensor.is_cuda or torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def _with_short_offsets(launch: FlashCall) -> FlashCall:
    """The call with operands that CK can address."""
    return launch._replace(
        query=_within_32_bits(launch.query, launch.q_len),
        key=_within_32_bits(launch.key, launch.kv_len),
        value=_within_32_bits(launch.value, launch.kv_len),
    )


def _within_32_bits(rows: Tensor, length: int) -> Tensor:
    """`rows` or a copy, whose strides fit in 32 bits, as do the bytes that a sequence of `length` spans."""
    if max(length * rows.stride(-3) * rows.itemsize, *rows.stride()) < _INT32:
        return rows
    return _compact(rows)


def _compact(rows: Tensor) -> Tensor:
    """`rows` or a copy, without gaps. Expanded dimensions stay expanded."""
    return without_broadcast(rows).contiguous().expand(rows.shape)


class Flash2AmdTriton(Flash2):
    """The build whose kernels are written in Triton. It has the lengths compiled into them."""

    name = "flash.amd_triton"
    build = "AMD Triton"
    capabilities = Capabilities(
        devices=("gfx90a", "gfx94?", "gfx950", "RDNA3*", "RDNA4"),
        dtypes=HALF_DTYPES,
        features=COMMON_FEATURES | {Feature.ALIBI},
        max_head_size=MAX_HEAD_SIZE,
        limits=(
            *FLASH_2_LIMITS,
            Limit(
                "reads a packed call's offsets on the host before 2.8",
                UPGRADE,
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
        builds_per_shape=True,
    )

    def avoids_shift(self, launch: FlashCall) -> bool:
        return False  # it has neither the shift nor a window

    def arguments(self, launch: FlashCall) -> dict[str, Any]:
        arguments = super().arguments(launch)
        arguments.update({name: _compact(arguments[name]) for name in "qkv"})  # its offsets have 32 bits
        if (slopes := arguments["alibi_slopes"]) is not None:
            arguments["alibi_slopes"] = slopes.expand(launch.call.sequences, -1).contiguous()
        return arguments

    def run_forward(self, launch: FlashCall, needs_lse: bool) -> Forward:
        out, lse, *_ = super().run_forward(launch, needs_lse)
        return Forward(out, self._transposed(launch, lse))

    def run_backward(
        self, launch: FlashCall, forward: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        # All contiguous, since it uses one tensor's strides for another.
        query, key, value = (x.contiguous() for x in (launch.query, launch.key, launch.value))
        launch = launch._replace(query=query, key=key, value=value)
        forward = Forward(forward.out.contiguous(), self._transposed(launch, forward.lse))
        return super().run_backward(launch, forward, d_out.contiguous(), None)

    @staticmethod
    def _transposed(launch: FlashCall, lse: Tensor | None) -> Tensor | None:
        """A packed call's lse, from our [H, tokens] to this build's [tokens, H] or back."""
        return lse.T.contiguous() if launch.is_packed and lse is not None else lse
