"""Attention over a KV cache, for inference."""

from typing import Any, Literal, overload

from torch import Tensor

from attnx._api.mods import with_mods
from attnx._core.call import Call, differentiable_tensors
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
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of the last L tokens of each sequence over its cached keys. It only reads the cache.

    What lies past a sequence's length or behind the window never affects the result, NaN included.
    The result has no gradient.

    The options mean what they do in `scaled_dot_product_attention`; GQA needs no flag. In `score_mod` and
    `mask_mod`, b numbers the sequence, and both positions count from its first key.

    Args:
        query: [B, H, L, D].
        key_cache: [B, Hkv, capacity, D], or [pages, Hkv, page size, D] with a `block_table`.
        value_cache: like `key_cache`, with head size Dv.
        cache_seqlens: integer [B]: the keys in use, the L new tokens included.
        block_table: integer [B, n]: each sequence's pages in order. Those that no query sees may be anything.

    Returns:
        [B, H, L, Dv]; with `return_lse`, also the lse [B, H, L].
    """
    if not type(query) is type(key_cache) is Tensor and has_proxy(query, key_cache, value_cache):
        return record_call(kvcache_attention, locals())
    if may_autocast(query):
        query, key_cache, value_cache = checks.cast_for_autocast(query, key_cache, value_cache)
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
        cache_seqlens=cache_seqlens,
        block_table=block_table,
        forced=forced_by(backend),
    )
    raw = with_mods(raw, score_mod, mask_mod)
    context = eager_context(raw)
    if (results := attend_prepared(raw, context)) is None:
        checks.check_operands(query, key_cache, value_cache)
        _check_shapes(query, key_cache, value_cache, cache_seqlens, block_table)
        call = check_sequence_terms(checks.check_scalars(raw))
        if not needed_gradients(call):
            prepare(raw, context, call)
        results = dispatch(_detached(call))
    out, lse = results
    return (out, lse) if return_lse and lse is not None else out


def _detached(call: Call) -> Call:
    return call.with_named({name: x.detach() for name, x in differentiable_tensors(call).items()})


def _check_shapes(query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, table: Tensor | None) -> None:
    is_4d = query.dim() == keys.dim() == values.dim() == 4
    if not is_4d or keys.shape[:3] != values.shape[:3] or (table is None and keys.shape[0] != query.shape[0]):
        raise InvalidInputError(
            f"query and the caches have shapes {[list(x.shape) for x in (query, keys, values)]}, but must be "
            "[B, H, L, D] and twice [B, Hkv, capacity, D], or [pages, Hkv, page size, D] with a block_table."
        )
    checks.check_head_groups(query.shape[1], keys.shape[1])
    batch = query.shape[0]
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
