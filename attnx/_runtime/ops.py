"""The two operators that stand for any backend in a traced graph: their schemas, layouts and autograd.

They are pure, and route when they run, so one graph serves every length and machine. `dispatch` gives
them their kernels. Saved programs name these operators, so their arguments may only be added to.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnx._core.backend import Backend
from attnx._core.call import (
    DIFFERENTIABLE_FIELDS,
    OPERAND_FIELDS,
    Call,
    Gradients,
    accumulator_dtype,
    empty_like_heads,
)
from attnx._core.dropout import draw_seeds
from attnx._core.spec import needed_gradients
from attnx._routing.forcing import Forced
from attnx._torch.tracing import is_exporting
from attnx.backends.kernel import Forward, gradients_by_autograd, needs_formula
from attnx.backends.math import MathBackend

# The differentiable tensors lead, in the order of DIFFERENTIABLE_FIELDS. `gradients` has a bit for each.
_ARGUMENTS = """
    Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? bias, Tensor? relative_bias,
    Tensor? alibi_slopes, Tensor? sinks, Tensor? dropout_keys, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k,
    Tensor? cache_seqlens, Tensor? block_table, Tensor? q_offsets,
    SymInt? q_offset, SymInt? window_left, SymInt? window_right, SymInt max_seqlen_q, SymInt max_seqlen_k,
    SymBool is_causal, float scale, float? softcap, float dropout_p, bool return_lse, bool deterministic,
    str? backend, int gradients
"""
_TENSORS = _ARGUMENTS.count("Tensor")

# torch.library.custom_op would add more to the import, and imports the compiler at its first call.
_library = torch.library.Library("attnx", "DEF")
_TAGS = (
    torch.Tag.pt2_compliant_tag,
    torch.Tag.needs_exact_strides,
)  # the outputs' strides follow the inputs'
_library.define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"attention_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, Tensor stats, {_ARGUMENTS})"
    " -> Tensor[]",
    tags=_TAGS,
)
# Inductor turns randint into seeds, which a checkpoint no longer covers, and leaves this alone. The argument
# gives the shape, and is itself random so that the draws of two calls are not merged into one.
_library.define("redraw_keys(Tensor keys) -> Tensor", tags=(*_TAGS, torch.Tag.nondeterministic_seeded))
_library.impl("redraw_keys", lambda keys: draw_seeds(keys.shape, keys.device), "CompositeExplicitAutograd")
_library.impl("redraw_keys", lambda keys: keys.new_empty(keys.shape), "Meta")
redraw_keys = torch.ops.attnx.redraw_keys.default
attention = torch.ops.attnx.attention.default
attention_backward = torch.ops.attnx.attention_backward.default


def flatten(call: Call, forced: Forced) -> tuple[Any, ...]:
    """The operator's arguments. Autograd fills in `gradients`, so an exported graph trains and infers."""
    offsets = (call.q_offset, None) if isinstance(call.q_offset, Tensor) else (None, call.q_offset)
    # Inductor passes no symbolic bool, so the flag gets a guard, unless there can be no second graph.
    is_causal = call.is_causal
    if not is_exporting():
        is_causal = True if is_causal else False  # noqa: SIM210  (bool() would leave it symbolic)
    window = (None, None) if call.window is None else call.window
    return (
        call.query, call.key, call.value, call.attn_mask, call.bias, call.relative_bias, call.alibi_slopes,
        call.sinks, call.dropout_keys, call.cu_seqlens_q, call.cu_seqlens_k, call.cache_seqlens,
        call.block_table, *offsets, *window, call.max_seqlen_q, call.max_seqlen_k, is_causal, call.scale,
        call.softcap, call.dropout_p, call.return_lse, call.deterministic, forced, 0,
    )  # fmt: skip


def _unflatten(arguments: Sequence[Any]) -> tuple[Call, Forced, frozenset[str]]:
    (
        query, key, value, attn_mask, bias, relative_bias, alibi_slopes, sinks, dropout_keys, cu_seqlens_q,
        cu_seqlens_k, cache_seqlens, block_table, q_offsets, q_offset, left, right, max_seqlen_q,
        max_seqlen_k, is_causal, scale, softcap, dropout_p, return_lse, deterministic, forced, gradients,
    ) = arguments  # fmt: skip
    call = Call(
        query, key, value, scale, attn_mask, bias, relative_bias, alibi_slopes, sinks, is_causal,
        None if left is None and right is None else (left, right),
        q_offset if q_offsets is None else q_offsets, softcap, dropout_p, return_lse, deterministic,
        dropout_keys, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, cache_seqlens, block_table,
    )  # fmt: skip
    return call, forced, _names(gradients)


@functools.cache
def _names(bits: int) -> frozenset[str]:
    return frozenset(name for bit, name in enumerate(DIFFERENTIABLE_FIELDS) if bits >> bit & 1)


def _in_order(names: frozenset[str]) -> list[str]:
    return [name for name in DIFFERENTIABLE_FIELDS if name in names]


def _empty_forward(call: Call, wanted: frozenset[str]) -> Iterator[Tensor]:
    """The output, the lse and the stats. The last two have no elements where nothing will read them."""
    rows, dtype = call.query.shape[:3], accumulator_dtype(call.query.dtype)
    yield empty_like_heads(call.query, call.value.shape[3])
    yield call.query.new_empty(rows if wanted or call.return_lse else (0,), dtype=dtype)
    yield call.query.new_empty((2, *rows) if wanted else (0,), dtype=dtype)


def _empty_gradients(call: Call, wanted: frozenset[str]) -> Iterator[Tensor]:
    for name in _in_order(wanted):
        x = getattr(call, name)
        yield empty_like_heads(x, x.shape[3]) if name in OPERAND_FIELDS else x.new_empty(x.shape)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call, _, wanted = _unflatten(arguments)
    return tuple(_empty_forward(call, wanted))


def _fake_backward(*arguments: Any) -> list[Tensor]:
    call, _, wanted = _unflatten(arguments[5:])
    return list(_empty_gradients(call, wanted))


def _as_promised(
    found: Sequence[Tensor | None], empty: Iterator[Tensor], inputs: Sequence[Tensor | None]
) -> list[Tensor]:
    """The results as the graph was traced: in the layouts of `empty`, and each with storage of its own."""
    taken = {x.untyped_storage().data_ptr() for x in inputs if x is not None}
    results = []
    for x, promise in zip(found, empty, strict=True):
        if not promise.numel():
            x = promise
        elif x is None:
            x = promise.zero_()
        elif not _is_laid_out(x, promise) or x.data_ptr() in taken:
            x = promise.copy_(x)
        taken.add(x.data_ptr())
        results.append(x)
    return results


def _is_laid_out(x: Tensor, like: Tensor) -> bool:
    if x.dtype != like.dtype or x.shape != like.shape or x.storage_offset():
        return False
    strides = zip(x.shape, x.stride(), like.stride(), strict=True)
    return all(size == 1 or actual == promised for size, actual, promised in strides)


# Tuning may change a route between the passes, and a backend can read no stats but its own.
_authors: weakref.WeakKeyDictionary[torch.UntypedStorage, Backend] = weakref.WeakKeyDictionary()


def implement(forward: Callable[..., tuple[Forward, Backend]], backward: Callable[..., Gradients]) -> None:
    """Register what the operators do with tensors that hold data."""

    def run_forward(*arguments: Any) -> tuple[Tensor, ...]:
        call, forced, wanted = _unflatten(arguments)
        found, backend = forward(call, forced, wanted)
        out, lse, stats = _as_promised(found[:3], _empty_forward(call, wanted), arguments[:_TENSORS])
        if wanted:
            _authors[stats.untyped_storage()] = backend
        return out, lse, stats

    def run_backward(d_out: Tensor, d_lse: Tensor | None, *arguments: Any) -> list[Tensor]:
        saved = Forward(*arguments[:3])
        call, forced, wanted = _unflatten(arguments[3:])
        author = _authors.get(arguments[2].untyped_storage())
        gradients = backward(call, forced, wanted, saved, author, d_out, d_lse)
        found = [getattr(gradients, name) for name in _in_order(wanted)]
        return _as_promised(found, _empty_gradients(call, wanted), (d_out, d_lse, *arguments[: 3 + _TENSORS]))

    _library.impl("attention", run_forward, "CompositeExplicitAutograd")
    _library.impl("attention_backward", run_backward, "CompositeExplicitAutograd")


def _below_autograd(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return attention.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _with_autograd(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    """Written out, as register_autograd cannot tell the forward which gradients will be needed."""
    if torch.is_grad_enabled():
        call = _unflatten(arguments)[0]
        if call.cache_seqlens is None and (needed := needed_gradients(call)):
            bits = sum(1 << DIFFERENTIABLE_FIELDS.index(name) for name in needed)
            return _Tracked.apply(keys, *arguments[:-1], arguments[-1] | bits)
    if forward_ad._current_level >= 0:
        return _Tracked.apply(keys, *arguments)  # refuses a tangent, which would otherwise be dropped
    return _below_autograd(keys, *arguments)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keys: torch.DispatchKeySet, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        out, lse, stats = _below_autograd(keys, *arguments)
        ctx.save_for_backward(out, lse, stats, *arguments[:_TENSORS])
        ctx.scalars = arguments[_TENSORS:]
        ctx.mark_non_differentiable(stats, *(() if _unflatten(arguments)[0].return_lse else (lse,)))
        ctx.set_materialize_grads(False)
        return out, lse, stats

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        out, lse, stats, *tensors = ctx.saved_tensors
        arguments = (*tensors, *ctx.scalars)
        call, _forced, wanted = _unflatten(arguments)
        if d_out is None:
            d_out = torch.zeros_like(out)
        if needs_formula(d_out, d_lse):
            gradients = gradients_by_autograd(MathBackend(), call, d_out, d_lse, wanted)
        else:
            found = attention_backward(d_out, d_lse, out, lse, stats, *arguments)
            gradients = Gradients(**dict(zip(_in_order(wanted), found, strict=True)))
        return None, *gradients, *[None] * (len(arguments) - len(gradients))


_library.impl("attention", _with_autograd, "Autograd", with_keyset=True)
_library.impl("attention", _fake_forward, "Meta")
_library.impl("attention_backward", _fake_backward, "Meta")
