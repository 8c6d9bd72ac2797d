"""A public call with its arguments, which can be run by a backend or by the formula."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnx._api.dense import check_dense
from attnx._api.kvcache import kvcache_attention
from attnx._api.sdpa import scaled_dot_product_attention
from attnx._api.varlen import varlen_attention
from attnx._core.call import DIFFERENTIABLE_FIELDS, Call
from attnx._core.capabilities import Reason
from attnx._core.device import Device
from attnx._core.spec import CallSpec
from attnx._routing import registry
from attnx._runtime.checks import check_scalars
from attnx._runtime.routes import routing_spec
from attnx._runtime.shapes import check_sequence_terms, fold
from attnx._tools.conformance.case import QKV, Layout


@dataclass(frozen=True)
class CaseProblem:
    """One public call: its arguments, and the gradients to take of it.

    `arguments` go by the names of Call's fields, and their offsets and lengths tell which call it is.
    """

    arguments: dict[str, Any]
    gradients: tuple[str, ...] = QKV
    d_out_layout: Layout = "contiguous"

    @property
    def device(self) -> torch.device:
        return self.arguments["query"].device

    @property
    def is_packed(self) -> bool:
        return "cu_seqlens_q" in self.arguments

    @property
    def is_dense(self) -> bool:
        return not self.is_packed and "cache_seqlens" not in self.arguments

    def changed(self, **arguments: Any) -> "CaseProblem":
        return replace(self, arguments={**self.arguments, **arguments})

    def with_leaves(self, dtype: torch.dtype | None = None) -> "CaseProblem":
        """The problem on new leaves that require the wanted gradients, cast to `dtype` if one is given."""
        tensors = {name: self.arguments.get(name) for name in DIFFERENTIABLE_FIELDS}
        return self.changed(**{
            name: x.detach().to(dtype or x.dtype).requires_grad_(name in self.gradients)
            for name, x in tensors.items()
            if x is not None and x.is_floating_point()
        })  # fmt: skip

    def run(self, backend: str | None) -> tuple[Tensor, Tensor | None]:
        """The output and the lse of the public call, in its own layout."""
        options = dict(self.arguments)
        operands = [options.pop(name) for name in QKV]
        function: Callable[..., Any] = varlen_attention if self.is_packed else kvcache_attention
        if self.is_dense:
            function, options["enable_gqa"] = scaled_dot_product_attention, True
        result = function(*operands, **options, backend=backend or "auto")
        return result if options.get("return_lse") else (result, None)

    def as_call(self) -> Call:
        """The call as a backend would receive it."""
        fields: dict[str, Any] = {"scale": None, **self.arguments}
        raw = Call(**fields)
        if self.is_dense:
            return fold(*check_dense(raw, enable_gqa=True))
        operands: dict[str, Any] = {name: self.folded(self.arguments[name]) for name in QKV}
        return check_sequence_terms(check_scalars(raw._replace(q_offset=None, **operands)))

    def folded(self, rows: Tensor) -> Tensor:
        """An operand or an output, from the public layout into [B, H, length, size]."""
        return rows.transpose(0, 1)[None] if self.is_packed else rows.flatten(0, -4)

    def spec(self, backend: str | None, device: Device | None = None) -> CallSpec:
        with torch.enable_grad():
            return routing_spec(self.with_leaves().as_call()._replace(forced=backend), device)

    def refusals(self, backend: str) -> list[Reason]:
        """What the backend has against this call. An empty list means that it must get it right."""
        return registry.refusals(registry.backends()[backend], self.spec(backend))
