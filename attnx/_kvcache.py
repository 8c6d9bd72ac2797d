"""Attention over a KV cache, for inference."""

from typing import Any

import torch
from torch import Tensor

from attnx import _checks
from attnx._call import Call, Window
from attnx._dense import check_scalars
from attnx._dispatch import dispatch
from attnx._errors import InvalidInputError
from attnx._forcing import BackendChoice, forced_by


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
    deterministic: bool | None = None,
    backend: BackendChoice = None,
) -> Any:
    """Attention of the last L tokens of each sequence over its cached keys. It only reads the cache.

    What lies past a sequence's length never affects the result, NaN included. The result has no gradient.
    The options mean what they do in `scaled_dot_product_attention`; GQA needs no flag.

    Args:
        query: [B, H, L, D].
        key_cache: [B, Hkv, capacity, D], or [pages, Hkv, page size, D] with a `block_table`.
        value_cache: like `key_cache`, with head size Dv.
        cache_seqlens: integer [B]: the keys in use, the L new tokens included.
        block_table: integer [B, n]: each sequence's pages in order. Entries past its length may hold anything.

    Returns:
        [B, H, L, Dv]; with `return_lse`, also the lse [B, H, L].
    """
    query, key_cache, value_cache = _checks.cast_for_autocast(query, key_cache, value_cache)
    _checks.check_operands(query, key_cache, value_cache)
    _check_shapes(query, key_cache, value_cache, cache_seqlens, block_table)
    raw = Call(
        query=query,
        key=key_cache,
        value=value_cache,
        scale=scale,  # type: ignore[arg-type]
        relative_bias=relative_bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        is_causal=is_causal,
        window=window,
        q_offset=None,
        softcap=softcap,
        return_lse=return_lse,
        deterministic=False if deterministic is None else deterministic,
        cache_seqlens=_checks.as_int32(cache_seqlens),
        block_table=None if block_table is None else _checks.as_int32(block_table),
    )
    if _checks.may_read(cache_seqlens):
        _check_contents(raw, cache_seqlens, block_table)
    with torch.no_grad():
        out, lse = dispatch(_checks.with_sequence_terms(check_scalars(raw)), forced_by(backend))
    return (out, lse) if return_lse else out


def _check_shapes(query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, table: Tensor | None) -> None:
    is_4d = query.dim() == keys.dim() == values.dim() == 4
    if not is_4d or keys.shape[:3] != values.shape[:3] or (table is None and keys.shape[0] != query.shape[0]):
        raise InvalidInputError(
            f"query and the caches have shapes {[list(x.shape) for x in (query, keys, values)]}, but must be "
            "[B, H, L, D] and twice [B, Hkv, capacity, D], or [pages, Hkv, page size, D] with a block_table."
        )
    _checks.check_head_groups(query.shape[1], keys.shape[1])
    batch = query.shape[0]
    _checks.check_tensor("cache_seqlens", lengths, query, _checks.INTEGER_DTYPES)
    if not _checks.has_shape(lengths, (batch,)):
        raise InvalidInputError(
            f"cache_seqlens has shape {list(lengths.shape)}, but must be [B] = {[batch]}: a length a sequence."
        )
    if table is not None:
        _checks.check_tensor("block_table", table, query, _checks.INTEGER_DTYPES)
        if table.dim() != 2 or table.shape[0] != batch or keys.shape[0] == 0:
            raise InvalidInputError(
                f"block_table has shape {list(table.shape)} and the cache {keys.shape[0]} pages. The table must "
                f"be [B, n] with B = {batch}, and the cache must have a page."
            )


def _check_contents(call: Call, lengths: Tensor, table: Tensor | None) -> None:
    wrong = lengths[(lengths < 0) | (lengths > call.key_capacity)]
    if wrong.numel():
        raise InvalidInputError(
            f"cache_seqlens holds {int(wrong[0])}, but must lie in [0, {call.key_capacity}], the capacity of a "
            "sequence. Grow the cache before it is full."
        )
    if table is not None:
        pages, _, page_size, _ = call.key.shape
        in_use = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
        wrong = table[in_use & ((table < 0) | (table >= pages))]
        if wrong.numel():
            raise InvalidInputError(
                f"block_table names page {int(wrong[0])} within a sequence's length, but the cache has pages 0 "
                f"to {pages - 1}. Assign the page before its tokens are counted."
            )
