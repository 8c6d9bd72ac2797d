"""Where a call would go, without running it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnx._api.dense import check_dense
from attnx._api.jagged import as_packed, has_ragged_heads, is_jagged, without_nesting
from attnx._api.kvcache import cached_call, check_cached, detached, kvcache_attention
from attnx._api.mods import with_mods
from attnx._api.sdpa import scaled_dot_product_attention
from attnx._api.varlen import check_packed, packed_call, varlen_attention
from attnx._core.call import Call
from attnx._core.device import Device, find_device, probe
from attnx._core.errors import InvalidInputError
from attnx._core.options import Feature
from attnx._core.spec import for_derivative
from attnx._routing import registry
from attnx._routing.decision import Decision, decide
from attnx._routing.forcing import forced_by, forced_names
from attnx._routing.registry import Assumptions
from attnx._runtime.checks import INTEGER_DTYPES, cast_for_autocast, check_unsharded
from attnx._runtime.indices import with_checked_indices
from attnx._runtime.rearranging import rearrange
from attnx._runtime.routes import routing_spec
from attnx._runtime.shapes import fold, needs_rearranging

_CACHED_KEYWORDS = frozenset({"cache_seqlens", "block_table", "k_scale", "v_scale"})
_PACKED_KEYWORDS = frozenset({"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"})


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
    """Say which backend would run a call, and why the others would not.

    Takes the arguments of `scaled_dot_product_attention`, `varlen_attention` or `kvcache_attention`, with
    that function's defaults and errors. `cache_seqlens` makes the call a cached one, and offsets without it a
    packed one. Nothing is run, so meta tensors will do.

    Args:
        device: answer for another device, such as "sm_80" or "gfx90a". The default is the tensors' own
            or, for meta tensors, the best one of this machine.
        assume: versions to take as installed, such as {"flash.ck": "2.8.3"}. None marks one as missing.
        derivative: answer for "vmap" (with torch.func.grad or not), a "tangent", a "second" derivative or a
            "higher" one. A cached call takes only "vmap".
    """
    function = _function_for(arguments, options)
    given = _bind(function, *cast_for_autocast(query, key, value), *arguments, **options)
    given["forced"] = forced_by(given.pop("backend"))
    call = _CHECKED_CALLS[function](given)
    target = probe(query.device) if device is None and not query.is_meta else find_device(device)
    spec, assumed = for_derivative(routing_spec(call, target), derivative), registry.check_assumptions(assume)
    if function is kvcache_attention and derivative is not None and Feature.VMAP not in spec.features:
        raise InvalidInputError(
            f"derivative is {derivative!r}, but the result of a cached call has no gradient and no tangent. "
            "Ask for 'vmap', or leave it out."
        )
    if call.key_capacity == 0 or any(x.numel() == 0 for x in (call.query, call.key, call.value)):
        forced_names(call.forced)
        return Decision(str(spec), "math", "a dimension is empty, so no kernel is needed", ["math"], {})
    return decide(spec, call.forced, assumed)


def _function_for(arguments: tuple[Any, ...], options: dict[str, Any]) -> Callable[..., Any]:
    """The public function that takes these arguments after query, key and value."""
    # No attn_mask is an integer tensor, so a fourth argument like this holds lengths or offsets.
    first = arguments[0] if arguments else None
    has_indices = isinstance(first, Tensor) and first.dim() == 1 and first.dtype in INTEGER_DTYPES
    if options.keys() & _CACHED_KEYWORDS:
        return kvcache_attention
    if has_indices and len(arguments) == 1 and "cu_seqlens_k" not in options:
        return kvcache_attention
    # The dense function has three more positional arguments, and the packed one four.
    if options.keys() & _PACKED_KEYWORDS or len(arguments) > 3:
        return varlen_attention
    return scaled_dot_product_attention


def _bind(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> dict[str, Any]:
    """Every argument of the function by name, defaults included."""
    try:
        bound = inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise TypeError(f"Taken as a call of {function.__name__}: {error}") from None
    bound.apply_defaults()
    return bound.arguments


def _packed(given: dict[str, Any]) -> Call:
    call = check_packed(packed_call(**given), given["query"], given["key"], given["value"])
    check_unsharded(call)
    return with_checked_indices(call)


def _cached(given: dict[str, Any]) -> Call:
    call = detached(check_cached(cached_call(**given)))
    check_unsharded(call)
    return with_checked_indices(call)


def _dense(given: dict[str, Any]) -> Call:
    enable_gqa = given.pop("enable_gqa")
    if given["deterministic"] is None:
        given["deterministic"] = torch.are_deterministic_algorithms_enabled()
    given["attn_mask"] = cast_for_autocast(given["query"], given["attn_mask"])[1]
    functions = [given.pop(name) for name in ("score_mod", "mask_mod", "block_mask")]
    if given["return_max"] is True:
        given["return_lse"] = True
    return _as_dispatched(with_mods(Call(**given), *functions, enable_gqa), enable_gqa)  # type: ignore[call-arg]


def _as_dispatched(raw: Call, enable_gqa: bool) -> Call:
    if has_ragged_heads(raw):
        raw = without_nesting(raw)[0]
    if is_jagged(raw):
        return as_packed(raw, enable_gqa)[0]
    call, shapes = check_dense(raw, enable_gqa)
    if 0 not in shapes.batch and needs_rearranging(call, shapes):
        call, shapes, *_ = rearrange(call, shapes)
    return fold(call, shapes)


# What each function hands to the router, from its arguments by name.
_CHECKED_CALLS: dict[Callable[..., Any], Callable[[dict[str, Any]], Call]] = {
    scaled_dot_product_attention: _dense,
    varlen_attention: _packed,
    kvcache_attention: _cached,
}
