"""A public call with its arguments, which can be run by a backend or by the formula."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnx._api.dense import check_dense
from attnx._api.kvcache import kvcache_attention
from attnx._api.mods import with_mods
from attnx._api.sdpa import scaled_dot_product_attention
from attnx._api.varlen import varlen_attention
from attnx._core.call import DIFFERENTIABLE_FIELDS, Call
from attnx._core.capabilities import Reason
from attnx._core.device import Device
from attnx._core.spec import CallSpec, for_derivative
from attnx._routing import registry
from attnx._runtime.checks import check_scalars
from attnx._runtime.routes import routing_spec
from attnx._runtime.shapes import check_sequence_terms, fold
from attnx._tools.conformance.case import QKV, DerivativeKind, Layout, captured_names

_FUNCTIONS = ("score_mod", "mask_mod")


@dataclass(frozen=True)
class CaseProblem:
    """One public call: its arguments, and the gradients to take of it.

    `arguments` go by the names of Call's fields, and their offsets and lengths tell which call it is.
    Among them are the score and mask functions and, by their names, what those capture.
    """

    arguments: dict[str, Any]
    gradients: tuple[str, ...] = QKV
    d_out_layout: Layout = "contiguous"
    derivative: DerivativeKind | None = None

    @property
    def device(self) -> torch.device:
        return self.arguments["query"].device

    @property
    def is_packed(self) -> bool:
        return "cu_seqlens_q" in self.arguments

    @property
    def is_dense(self) -> bool:
        return not self.is_packed and "cache_seqlens" not in self.arguments

    @property
    def captured(self) -> list[str]:
        return [name for x in _FUNCTIONS for name in captured_names(self.arguments.get(x))]

    def public_arguments(self) -> dict[str, Any]:
        """The arguments as a user would pass them, with each function closed over what it captures."""
        captured = self.captured
        arguments = {name: x for name, x in self.arguments.items() if name not in captured}
        for name in _FUNCTIONS:
            if (function := arguments.get(name)) is not None:
                closure = {x: self.arguments[x] for x in captured_names(function)}
                arguments[name] = functools.partial(function, **closure)
        if arguments.get("block_mask") is None:  # which only the dense call takes
            arguments.pop("block_mask", None)
        return arguments

    def changed(self, **arguments: Any) -> "CaseProblem":
        return replace(self, arguments={**self.arguments, **arguments})

    def with_leaves(self, dtype: torch.dtype | None = None) -> "CaseProblem":
        """The problem on new leaves that require the wanted gradients, cast to `dtype` if one is given."""
        tensors = {name: self.arguments.get(name) for name in (*DIFFERENTIABLE_FIELDS, *self.captured)}
        return self.changed(**{
            name: x.detach().to(dtype or x.dtype).requires_grad_(name in self.gradients)
            for name, x in tensors.items()
            if isinstance(x, Tensor) and x.is_floating_point()
        })  # fmt: skip

    def run(self, backend: str | None) -> tuple[Tensor, Tensor | None]:
        """The output and the lse of the public call, in its own layout."""
        return self.results(backend)[:2]

    def results(self, backend: str | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output, the lse and the rows' maxima, with None for what the call does not ask for."""
        options = self.public_arguments()
        operands = [options.pop(name) for name in QKV]
        function: Callable[..., Any] = kvcache_attention if "cache_seqlens" in options else varlen_attention
        if self.is_dense:
            function, options["enable_gqa"] = scaled_dot_product_attention, True
        result = function(*operands, **options, backend=backend or "auto")
        out, *others = result if isinstance(result, tuple) else (result,)
        lse = others[0] if options.get("return_lse") else None
        return out, lse, others[-1] if options.get("return_max") else None

    def as_call(self) -> Call:
        """The call as a backend would receive it."""
        fields: dict[str, Any] = {"scale": None, **self.public_arguments()}
        score_mod, mask_mod, block_mask = (fields.pop(name, None) for name in (*_FUNCTIONS, "block_mask"))
        raw = with_mods(Call(**fields), score_mod, mask_mod, block_mask)
        if raw.return_max:  # which travels beside the lse
            raw = raw._replace(return_lse=True)
        if self.is_dense:
            return fold(*check_dense(raw, enable_gqa=True))
        operands: dict[str, Any] = {name: self.folded(self.arguments[name]) for name in QKV}
        return check_sequence_terms(check_scalars(raw._replace(q_offset=None, **operands)))

    def folded(self, rows: Tensor) -> Tensor:
        """An operand or an output, from the public layout into [B, H, length, size]."""
        return rows.transpose(0, 1)[None] if rows.dim() == 3 and self.is_packed else rows.flatten(0, -4)

    def spec(self, backend: str | None, device: Device | None = None) -> CallSpec:
        with torch.enable_grad():
            spec = routing_spec(self.with_leaves().as_call()._replace(forced=backend), device)
        return for_derivative(spec, self.derivative)

    def refusals(self, backend: str) -> list[Reason]:
        """What the backend has against this call. An empty list means that it must get it right."""
        return registry.refusals(registry.backends()[backend], self.spec(backend))
