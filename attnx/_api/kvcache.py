"""Attention over a KV cache, for inference."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from attnx._api.mods import with_mods
from attnx._api.varlen import as_batch, as_rows
from attnx._core.call import FP8_DTYPES, Call, Forced, differentiable_tensors
from attnx._core.errors import InvalidInputError
from attnx._core.scalars import Window
from attnx._core.spec import needed_gradients
from attnx._mods.tracing import MaskMod, ScoreMod
from attnx._routing.forcing import BackendChoice, forced_by
from attnx._runtime import checks
from attnx._runtime.dispatch import dispatch
from attnx._runtime.prepared import attend_prepared, eager_context, prepare
from attnx._runtime.shapes import check_sequence_terms
from attnx._torch.private import may_autocast
from attnx._torch.proxies import fx_leaf, has_proxy, record_call
from attnx.backends.math import FLOAT_DTYPES

_SCALES = ("k_scale", "v_scale")


@overload
def kvcache_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...
@overload
def kvcache_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[False] = ...,
    **options: Any,
) -> Tensor: ...
@overload
def kvcache_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: bool,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]: ...
@fx_leaf  # type: ignore[misc]
def kvcache_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    block_table: Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    relative_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    deterministic: bool | None = None,
    backend: BackendChoice = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of the last L tokens of each sequence over its cached keys. It only reads the cache.

    What lies past a sequence's length or behind the window never affects the result, NaN included.
    The result has no gradient.

    The options mean what they do in `scaled_dot_product_attention`; GQA needs no flag. In `score_mod` and
    `mask_mod`, b numbers the sequence, and both positions count from its first key.

    Args:
        query: [B, H, L, D], or [tokens, H, D] with `cu_seqlens_q`.
        key_cache: [B, Hkv, capacity, D], or [pages, Hkv, page size, D] with a `block_table`. It has
            the query's dtype or, under a 16-bit query, float8_e4m3fn or float8_e5m2.
        value_cache: like `key_cache`, with head size Dv. A view of the keys' first columns is read only once.
        cache_seqlens: integer [B]: the keys in use, the L new tokens included.
        block_table: integer [B, n]: each sequence's pages in order. Those that no query sees may be anything.
        cu_seqlens_q: integer [B + 1], rising from 0: sequence b has the queries from cu[b] to cu[b + 1].
        max_seqlen_q: at least the most queries of one sequence. The default is all the tokens.
        k_scale: what an fp8 key is multiplied by: a number, or a float32 tensor [] or [Hkv].
        v_scale: the same for values.

    Returns:
        [B, H, L, Dv]; with `return_lse`, also the lse [B, H, L]. If packed, [tokens, H, Dv] and [H, tokens].
    """
    if not type(query) is type(key_cache) is Tensor and has_proxy(query, key_cache, value_cache):
        return record_call(kvcache_attention, locals())
    if may_autocast(query):
        query, key_cache, value_cache = checks.cast_for_autocast(query, key_cache, value_cache)
    raw = cached_call(
        query, key_cache, value_cache, cache_seqlens, block_table, is_causal, scale, relative_bias,
        alibi_slopes, window, softcap, sinks, return_lse, score_mod, mask_mod, deterministic, cu_seqlens_q,
        max_seqlen_q, k_scale, v_scale, forced_by(backend),
    )  # fmt: skip
    context = eager_context(raw)
    if (results := attend_prepared(raw, context)) is None:
        call = check_cached(raw)
        if not (needed_gradients(call) or any(x.requires_grad for x in _scale_tensors(call).values())):
            prepare(raw, context, call)
        results = dispatch(detached(call))
    out, lse = results
    if cu_seqlens_q is not None:
        return as_rows(out, lse, return_lse)
    return (out, lse) if return_lse and lse is not None else out


def cached_call(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    is_causal: bool,
    scale: float | None,
    relative_bias: Tensor | None,
    alibi_slopes: Tensor | None,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
    deterministic: bool | None,
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int | None,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
    forced: Forced,
) -> Call:
    """The unchecked call for `kvcache_attention`, which passes its arguments by position for speed."""
    if cu_seqlens_q is not None:
        query = _packed_query(query)
        max_seqlen_q = query.shape[2] if max_seqlen_q is None else max_seqlen_q
    elif max_seqlen_q is not None:
        raise InvalidInputError(
            f"max_seqlen_q is {max_seqlen_q}, but needs cu_seqlens_q. Pass both or neither."
        )
    raw = Call(
        query,
        key_cache,
        value_cache,
        scale,  # type: ignore[arg-type]
        relative_bias=relative_bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        is_causal=is_causal,
        window=window,
        q_offset=None,
        softcap=softcap,
        return_lse=return_lse,
        deterministic=False if deterministic is None else deterministic,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=0 if max_seqlen_q is None else max_seqlen_q,
        cache_seqlens=cache_seqlens,
        block_table=block_table,
        forced=forced,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    return raw if score_mod is None and mask_mod is None else with_mods(raw, score_mod, mask_mod)


def detached(call: Call) -> Call:
    """A cached call as it is routed and run: nothing in it needs a gradient."""
    tensors = differentiable_tensors(call) | _scale_tensors(call)
    return call.with_named({name: x.detach() for name, x in tensors.items()})


def _scale_tensors(call: Call) -> dict[str, Tensor]:
    return {name: x for name in _SCALES if isinstance(x := getattr(call, name), Tensor)}


def _packed_query(query: Any) -> Tensor:
    checks.check_tensor("query", query, query, FLOAT_DTYPES)
    if query.dim() != 3:
        raise InvalidInputError(
            f"query has shape {list(query.shape)}, but with cu_seqlens_q it must be [tokens, H, D]."
        )
    return as_batch(query)


def check_cached(raw: Call) -> Call:
    """The checked form of a cached call. A packed query is [1, H, tokens, D] already."""
    checks.check_operands(raw.query, raw.key, raw.value, FP8_DTYPES)
    if raw.cu_seqlens_q is not None:
        checks.check_offsets("cu_seqlens_q", raw.cu_seqlens_q, raw.query)
    _check_shapes(raw)
    _check_fp8(raw)
    return check_sequence_terms(checks.check_scalars(raw))


def _check_shapes(raw: Call) -> None:
    (query, keys, values), batch, table = raw[:3], raw.sequences, raw.block_table
    is_4d = query.dim() == keys.dim() == values.dim() == 4
    if not is_4d or keys.shape[:3] != values.shape[:3] or (table is None and keys.shape[0] != batch):
        given = query if raw.cu_seqlens_q is None else query[0].transpose(0, 1)
        own = "[B, H, L, D]" if raw.cu_seqlens_q is None else f"[tokens, H, D] for B = {batch} sequences"
        raise InvalidInputError(
            f"query and the caches have shapes {[list(x.shape) for x in (given, keys, values)]}, but must be "
            f"{own} and twice [B, Hkv, capacity, D], or [pages, Hkv, page size, D] with a block_table."
        )
    checks.check_head_groups(query.shape[1], keys.shape[1])
    lengths: Any = raw.cache_seqlens
    checks.check_tensor("cache_seqlens", lengths, query, checks.INTEGER_DTYPES)
    if not checks.has_shape(lengths, (batch,)):
        raise InvalidInputError(
            f"cache_seqlens has shape {list(lengths.shape)}, but must be [B] = {[batch]}, one a sequence."
        )
    if table is not None:
        checks.check_tensor("block_table", table, query, checks.INTEGER_DTYPES)
        if table.dim() != 2 or table.shape[0] != batch or keys.shape[0] == 0:
            raise InvalidInputError(
                f"block_table has shape {list(table.shape)} and the cache {keys.shape[0]} pages. The table "
                f"must be [B, n] with B = {batch}, and the cache must have a page."
            )


def _check_fp8(raw: Call) -> None:
    dtype, heads = raw.key.dtype, raw.key.shape[1]
    if dtype in FP8_DTYPES and raw.query.dtype.itemsize != 2:
        raise InvalidInputError(
            f"query has dtype {raw.query.dtype}, but over an fp8 cache it must be torch.float16 or "
            "torch.bfloat16. Cast it with .to()."
        )
    for name in _SCALES:
        if (scale := getattr(raw, name)) is not None and dtype not in FP8_DTYPES:
            raise InvalidInputError(
                f"{name} is given, but the cache has dtype {dtype}. Only a cache in torch.float8_e4m3fn or "
                "torch.float8_e5m2 has scales. Leave it out."
            )
        if isinstance(scale, Tensor):
            checks.check_tensor(name, scale, raw.query, (torch.float32,))
            if not checks.has_shape(scale, (), (heads,)):
                raise InvalidInputError(
                    f"{name} has shape {list(scale.shape)}, but must be [] or [Hkv] = {[heads]}: one for "
                    "the whole cache, or one for each key head."
                )
