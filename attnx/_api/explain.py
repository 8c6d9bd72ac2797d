"""Where a call would go, without running it."""

import inspect
from typing import Any

import torch
from torch import Tensor

from attnx._api.dense import check_dense
from attnx._api.jagged import as_packed, has_ragged_heads, is_jagged, without_nesting
from attnx._api.mods import with_mods
from attnx._api.sdpa import scaled_dot_product_attention
from attnx._core.call import Call
from attnx._core.device import Device, find_device, probe
from attnx._core.spec import for_derivative
from attnx._routing import registry
from attnx._routing.forcing import forced_by, forced_names
from attnx._routing.registry import Assumptions
from attnx._routing.router import Decision, decide
from attnx._runtime.checks import cast_for_autocast
from attnx._runtime.rearranging import rearrange
from attnx._runtime.routes import routing_spec
from attnx._runtime.shapes import fold, needs_rearranging


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *arguments: Any,
    device: Device | torch.device | str | None = None,
    assume: Assumptions | None = None,
    derivative: str | None = None,
    **options: Any,
) -> Decision:
    """Say which backend would run a scaled_dot_product_attention call, and why the others would not.

    Takes that function's arguments, and runs nothing: meta tensors will do.

    Args:
        device: answer for another device, such as "sm_80" or "gfx90a". The default is the tensors' own
            or, for meta tensors, the best one of this machine.
        assume: versions to take as installed, such as {"flash.ck": "2.8.3"}. None marks one as missing.
        derivative: answer for "vmap" (with torch.func.grad or not), a "tangent", a "second" derivative or a
            "higher" one.
    """
    bound = inspect.signature(scaled_dot_product_attention).bind(query, key, value, *arguments, **options)
    bound.apply_defaults()
    given = bound.arguments
    forced, enable_gqa = forced_by(given.pop("backend")), given.pop("enable_gqa")
    if given["deterministic"] is None:
        given["deterministic"] = torch.are_deterministic_algorithms_enabled()
    cast = ("query", "key", "value", "attn_mask")
    given.update(zip(cast, cast_for_autocast(*(given[name] for name in cast)), strict=True))

    functions = [given.pop(name) for name in ("score_mod", "mask_mod", "block_mask")]
    if given["return_max"] is True:
        given["return_lse"] = True
    call = _as_dispatched(with_mods(Call(**given, forced=forced), *functions, enable_gqa), enable_gqa)  # type: ignore[call-arg]
    target = probe(query.device) if device is None and not query.is_meta else find_device(device)
    spec, assumed = for_derivative(routing_spec(call, target), derivative), registry.check_assumptions(assume)
    if any(x.numel() == 0 for x in (call.query, call.key, call.value)):
        forced_names(forced)
        return Decision(str(spec), "math", "a dimension is empty, so no kernel is needed", ["math"], {})
    return decide(spec, forced, assumed)


def _as_dispatched(raw: Call, enable_gqa: bool) -> Call:
    if has_ragged_heads(raw):
        raw = without_nesting(raw)[0]
    if is_jagged(raw):
        return as_packed(raw, enable_gqa)[0]
    call, shapes = check_dense(raw, enable_gqa)
    if 0 not in shapes.batch and needs_rearranging(call, shapes):
        call, shapes, *_ = rearrange(call, shapes)
    return fold(call, shapes)
