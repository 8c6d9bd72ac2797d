"""What the adapters of all flash-attn builds have in common."""

import abc
import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnx._core.backend import Installation
from attnx._core.call import Call, Gradients
from attnx._core.capabilities import Limit, Reason
from attnx._core.device import Device
from attnx._core.options import Feature
from attnx.backends.flash.launch import FlashCall, padded_size, to_flash_call
from attnx.backends.flash.package import StandIn
from attnx.backends.flash.packed import spare_rows
from attnx.backends.flash.sinks import sinks_gradient, with_sinks
from attnx.backends.kernel import Forward, KernelBackend
from attnx.backends.operands import with_positive_scale

HALF_DTYPES = (torch.float16, torch.bfloat16)
MAX_HEAD_SIZE = 256
_MAX_GRID = 65535

COMMON_FEATURES = frozenset({
    Feature.BACKWARD, Feature.VMAP, Feature.CAUSAL, Feature.TOP_LEFT, Feature.BOTTOM_RIGHT, Feature.GQA,
    Feature.VALUE_HEAD_SIZE, Feature.SINKS, Feature.SINKS_GRAD, Feature.LSE, Feature.PACKED,
})  # fmt: skip

COMMON_LIMITS = (
    Limit(
        "counts a packed sequence's positions from its end, not from its start",
        features={Feature.PACKED, Feature.TOP_LEFT},
    ),
    Limit(
        f"a batch of {{spec.batch}} with {{spec.heads}} heads is over its limit of {_MAX_GRID} for each",
        "split the batch",
        when=lambda spec: max(spec.batch, spec.heads) > _MAX_GRID,
    ),
)

CACHE_WITHOUT_PADDING = Limit(
    "reads a cache only if both head sizes are one multiple of 8, not {spec.head_size} and {spec.value_size}",
    features={Feature.KV_CACHE},
    when=lambda spec: not spec.head_size == spec.value_size == padded_size(spec.head_size),
)


ASK_THE_DOCTOR = "run `attnx doctor` to see what to install"


def missing(problem: str) -> Installation:
    """The state of a build that is not there."""
    return Installation(problem=Reason(problem, ASK_THE_DOCTOR))


def installed_version(distribution: str) -> str | None:
    from importlib import metadata  # slow to import, and not needed before a probe

    found = metadata.distributions(name=distribution)
    return next((x.version for x in found if not isinstance(x, StandIn)), None)


def undispatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """The Python function inside a torch custom op. We do autograd ourselves, so its dispatch is all cost."""
    return getattr(function, "_init_fn", function)


class FlashAttnBackend(KernelBackend):
    """Brings a call to a library's conventions, and the library's results back to the formula."""

    fuses_sinks = False
    reads_broadcast = True  # whether keys and values may have a stride of 0 along batch and heads
    writes_spare_rows = False  # whether the results are defined past a packed call's last offset
    empty_row_lse = -torch.inf  # what the library's forward leaves, and its backward expects

    @abc.abstractmethod
    def load(self) -> ModuleType:
        """Import the module that holds the library's forward and backward functions."""

    @abc.abstractmethod
    def find(self) -> Installation:
        """Tell whether this very build is installed. It may raise if the build is broken."""

    @abc.abstractmethod
    def run_forward(self, launch: FlashCall, needs_lse: bool) -> Forward:
        """The forward pass, in the library's layout."""

    @abc.abstractmethod
    def run_backward(
        self, launch: FlashCall, forward: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        """The gradients of query, key, value and perhaps `launch.sinks`, all in the library's layout."""

    def head_sizes(self, call: Call, is_backward: bool) -> tuple[int, int]:
        """The sizes to which the heads of query and of value are padded with zeros."""
        size = padded_size(max(call.query.shape[3], call.value.shape[3]))
        return size, size

    @functools.cached_property
    def library(self) -> ModuleType:
        return self.load()

    def probe(self, device: Device) -> Installation:
        vars(self).pop("library", None)
        return self.find()

    def _prepare(self, call: Call, is_backward: bool, fuses_sinks: bool) -> FlashCall:
        sizes, reads_broadcast = self.head_sizes(call, is_backward), self.reads_broadcast
        return to_flash_call(
            call, sizes, is_backward=is_backward, fuses_sinks=fuses_sinks, reads_broadcast=reads_broadcast
        )

    def forward(self, call: Call, trains: bool) -> Forward:
        launch = self._prepare(call, False, self.fuses_sinks)
        sinks = call.sinks if launch.sinks is None else None
        needs_lse = trains or call.return_lse or sinks is not None
        with _on_device_of(call.query):
            out, lse, _, extras = self.run_forward(launch, needs_lse)
        lse = lse if needs_lse else None
        if lse is not None and self.empty_row_lse == torch.inf and launch.may_have_empty_rows:
            lse.nan_to_num_(torch.nan, posinf=-torch.inf, neginf=-torch.inf)
        if call.cu_seqlens_q is not None and not self.writes_spare_rows:
            is_spare = spare_rows(out, call.cu_seqlens_q)
            out.masked_fill_(is_spare[:, None, None], 0)
            lse = None if lse is None else lse.masked_fill_(is_spare, -torch.inf)
        out = launch.our_rows(out, call.query.shape[2], call.value.shape[3])
        if lse is not None:
            lse = launch.our_lse(lse)
            if sinks is not None:
                out, lse = with_sinks(out, lse, sinks)
        return Forward(out, lse, None, extras)

    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        assert forward.lse is not None
        launch = self._prepare(call, True, self.fuses_sinks and "sinks" in wanted)
        value_size = launch.value.shape[-1]
        lse = launch.library_lse(forward.lse)
        if self.empty_row_lse == torch.inf and launch.may_have_empty_rows:
            lse = lse.nan_to_num(torch.nan, posinf=torch.inf, neginf=torch.inf)
        with _on_device_of(call.query):
            d_query, d_key, d_value, *fused = self.run_backward(
                launch,
                Forward(launch.like_query(forward.out, value_size), lse, None, forward.extras),
                launch.like_query(d_out, value_size),
                None if d_lse is None else launch.library_lse(d_lse),
            )
        if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None and not self.writes_spare_rows:
            d_query.masked_fill_(spare_rows(d_query, call.cu_seqlens_q)[:, None, None], 0)
            is_spare = spare_rows(d_key, call.cu_seqlens_k)[:, None, None]
            d_key.masked_fill_(is_spare, 0)
            d_value.masked_fill_(is_spare, 0)
        d_query, _ = with_positive_scale(d_query, call.scale)
        d_sinks = fused[0] if fused else None
        if d_sinks is None and call.sinks is not None and "sinks" in wanted:
            d_sinks = sinks_gradient(call.sinks, forward.out, forward.lse, d_out, d_lse)
        return Gradients(
            launch.our_rows(d_query, *call.query.shape[2:]),
            launch.our_rows(d_key, call.key.shape[2], call.key.shape[3], launch.first_key),
            launch.our_rows(d_value, call.value.shape[2], call.value.shape[3], launch.first_key),
            sinks=d_sinks,
        )


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Make the tensor's device the current one, on which the builds that compile just in time launch."""
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return contextlib.nullcontext()
