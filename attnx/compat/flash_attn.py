"""flash-attn 2.8's functions, with its arguments, layout and bottom-right alignment, on any device.

Replace `from flash_attn import ...` with `from attnx.compat.flash_attn import ...`.
"""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from attnx._api.kvcache import kvcache_attention
from attnx._api.sdpa import scaled_dot_product_attention
from attnx._api.varlen import varlen_attention
from attnx._core import scalars
from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._core.scalars import MAX_LENGTH
from attnx._runtime import checks
from attnx._torch.private import compiled_whole_or_not_at_all, may_autocast
from attnx._torch.tracing import is_recorded, is_tracing
from attnx.backends.math import FLOAT_DTYPES
from attnx.compat._append import append
from attnx.compat._cache import NewTokens, Step, cached_lengths, check_new_tokens, find_cache, per_sequence
from attnx.compat._paged import paged_attention
from attnx.compat._rotary import Rotary, check_rotary_tables
from attnx.compat._validity import Validity

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q [B, L, H, D] over k and v [B, S, Hkv, D], the last query at the last key.

    Returns [B, L, H, D]; with `return_attn_probs`, also the lse [B, H, L] and an empty tensor.
    """
    _check_ranks(q=q, k=k, v=v)
    with _keeping_half_precision(q, k, v):
        result = scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            enable_gqa=True,
            q_offset=k.shape[1] - q.shape[1],
            **_score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
            **_training_options(dropout_p, deterministic, return_attn_probs),
        )
    out, lse = result if return_attn_probs else (result, None)
    return _result(out.transpose(1, 2), lse)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v stacked as [B, S, 2, Hkv, D]."""
    k, v = _unstack("kv", kv, ("B", "S", 2, "Hkv", "D"))
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v stacked as [B, L, 3, H, D]."""
    q, k, v = _unstack("qkv", qkv, ("B", "L", 3, "H", "D"))
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within packed sequences: q [tokens, H, D], k and v [key tokens, Hkv, D].

    With a `block_table` [B, n], k and v are [pages, page size, Hkv, D], `cu_seqlens_k` gives only the
    lengths, there is no dropout, and a backward raises an error.

    Returns [tokens, H, D]; with `return_attn_probs`, also the lse [H, tokens] and an empty tensor.
    """
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    longest = _length_bound(max_seqlen_q, q)
    with _keeping_half_precision(q, k, v):
        if block_table is None:
            result = varlen_attention(
                q, k, v, cu_seqlens_q, cu_seqlens_k, longest, _length_bound(max_seqlen_k, k), **options
            )
        else:
            result = paged_attention(
                q, k, v, cu_seqlens_q, cu_seqlens_k, longest, max_seqlen_k, block_table, **options
            )
    return _result(*result) if return_attn_probs else _result(result, None)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v stacked as [key tokens, 2, Hkv, D]."""
    k, v = _unstack("kv", kv, ("tokens", 2, "Hkv", "D"))
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with q, k and v stacked as [tokens, 3, H, D]."""
    q, k, v = _unstack("qkv", qkv, ("tokens", 3, "H", "D"))
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Rotate q and k, write k and v into the caches after `cache_seqlens` tokens, and attend. No gradient.

    q is [B, L, H, D]. The caches are [rows, capacity, Hkv, D], or [pages, page size, Hkv, D] with a
    `block_table`. A sequence that would overflow its cache writes nothing. That is an error on a CPU and
    under ATTNX_CHECK=1; where looking would wait for the GPU, the sequence's output is NaN. `num_splits` is a
    hint about speed, and attnx chooses its own.
    """
    _check_ranks(q=q, k_cache=k_cache, v_cache=v_cache)
    if not (scalars.is_integer(num_splits) or isinstance(num_splits, Tensor)):
        raise InvalidInputError(f"num_splits is {num_splits!r}, but must be an integer. Pass 0.")
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise InvalidInputError(
            "A block_table excludes cache_batch_idx and cache_leftpad. Pass block_table[cache_batch_idx] in "
            "place of the first. For the second, store each sequence from its first slot, without padding."
        )
    _check_together(k=k, v=v, also_needed={"cache_seqlens": cache_seqlens})
    _check_together(rotary_cos=rotary_cos, rotary_sin=rotary_sin, also_needed={"k": k})
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    is_interleaved = _flag("rotary_interleaved", rotary_interleaved)
    return_lse = _flag("return_softmax_lse", return_softmax_lse)
    cache, validity = find_cache(q, k_cache, v_cache, cache_batch_idx, block_table), Validity()
    padding = None if cache_leftpad is None else per_sequence("cache_leftpad", cache_leftpad, q)
    if k is None or v is None:
        step = Step(q, cache, cached_lengths(cache_seqlens, q, cache, 0), padding).checked(0, validity)
    else:
        check_new_tokens(q, cache, k, v)
        step, rotary = Step(q, cache, cached_lengths(cache_seqlens, q, cache, k.shape[1]), padding), None
        if rotary_cos is not None and rotary_sin is not None:
            query_advances = options["is_causal"] or options["window"] is not None
            rotary = Rotary(rotary_cos, rotary_sin, is_interleaved, query_advances)
            check_rotary_tables({"rotary_cos": rotary_cos, "rotary_sin": rotary_sin}, q)
        step = append(step, NewTokens(k, v, rotary), validity)
    q, cache, lengths = step.query, step.cache, step.length_tensor()
    if step.padding is not None:
        cache, lengths = cache.without_left_padding(step.padding), lengths - step.padding
    query, keys, values = (x.transpose(1, 2) for x in (q, cache.keys, cache.values))
    with _keeping_half_precision(query, keys, values):
        result: Any = kvcache_attention(
            query, keys, values, lengths, block_table=cache.table, return_lse=return_lse, **options
        )
    out = validity.spoil((result[0] if return_lse else result).transpose(1, 2)).contiguous()
    return (out, validity.spoil(_as_flash_lse(result[1]))) if return_lse else out


def _keeping_half_precision(q: Any, k: Any, v: Any) -> contextlib.AbstractContextManager[Any]:
    """flash-attn ignores autocast, so callers count on bfloat16's range even under autocast to float16."""
    if may_autocast(q) and all(isinstance(x, Tensor) and x.dtype == q.dtype for x in (q, k, v)):
        kind = q.device.type
        is_at_risk = q.dtype in (torch.float16, torch.bfloat16) and kind != "meta"
        if is_at_risk and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != q.dtype:
            return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def _length_bound(longest: int | Tensor, tokens: Tensor) -> int:
    """`max_seqlen` as an integer. flash-attn also takes a tensor, such as `lengths.max()`."""
    if not isinstance(longest, Tensor):
        return longest
    # A graph must not keep the example's value, and any upper bound will do.
    if torch.jit.is_tracing():
        return MAX_LENGTH
    return tokens.shape[0] if is_tracing() else int(longest)


@compiled_whole_or_not_at_all
def _flag(name: str, flag: Any) -> bool:
    """The flag as a bool. As in flash-attn, None, 0, 1 and the bools of NumPy and torch will do."""
    if isinstance(flag, Tensor) and is_recorded():
        raise UnsupportedError(
            f"{name} is a tensor, and the traced graph would keep its present value. Pass a bool that is "
            "right at every size, as causal=True is for one query too."
        )
    if isinstance(flag, bool | torch.SymBool) or flag not in (None, 0, 1):
        return scalars.check_flag(name, flag)
    return bool(flag)


def _check_together(also_needed: dict[str, object], **pair: object) -> None:
    given = [name for name, argument in pair.items() if argument is not None]
    missing = [name for name, argument in (pair | also_needed).items() if argument is None]
    if given and missing:
        raise InvalidInputError(f"{given[0]} is given, so {' and '.join(missing)} must be given too.")


def _check_ranks(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        checks.check_tensor(name, tensor, tensors["q"], FLOAT_DTYPES)
        if tensor.dim() != 4:
            raise InvalidInputError(
                f"{name} has shape {list(tensor.shape)}, but must be [batch, length, heads, head size]. "
                "Packed sequences go to flash_attn_varlen_func."
            )


def _unstack(name: str, stacked: Tensor, shape: tuple[str | int, ...]) -> tuple[Tensor, ...]:
    checks.check_tensor(name, stacked, stacked, FLOAT_DTYPES)
    if stacked.dim() != len(shape) or stacked.shape[-3] != shape[-3]:
        raise InvalidInputError(
            f"{name} has shape {list(stacked.shape)}, but must be [{', '.join(map(str, shape))}]."
        )
    return stacked.unbind(-3)


@compiled_whole_or_not_at_all
def _sides(window_size: Any) -> list[int]:
    """The window's two integers. flash-attn also takes an array or a tensor, for both or for each."""
    is_sequence = isinstance(window_size, tuple | list)
    sides = list(window_size) if is_sequence else [window_size]
    if any(isinstance(side, Tensor) for side in sides) and is_recorded():
        raise UnsupportedError(
            "window_size is a tensor or is computed from a size, and the traced graph would keep its present "
            "value. Pass the model's own window as integers. It may be wider than the sequence."
        )
    sides = [x if scalars.is_integer(x) or not hasattr(x, "tolist") else x.tolist() for x in sides]
    sides = sides if is_sequence else sides[0]
    if not isinstance(sides, list) or len(sides) != 2 or not all(scalars.is_integer(x) for x in sides):
        raise InvalidInputError(f"window_size is {window_size!r}, but must be two integers; -1 opens a side.")
    return sides


def _score_options(
    scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, slopes: Tensor | None
) -> dict[str, Any]:
    return {
        "scale": scale,
        "is_causal": _flag("causal", causal),
        "window": scalars.check_window("window", [None if x < 0 else x for x in _sides(window_size)]),
        "softcap": None if scalars.check_number("softcap", softcap) <= 0 else softcap,
        "alibi_slopes": slopes,
    }


def _training_options(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    return_lse = _flag("return_attn_probs", return_attn_probs)
    if return_lse and scalars.check_dropout("dropout_p", dropout_p) > 0:
        raise UnsupportedError(
            "With dropout, return_attn_probs asks for S_dmask, which attnx never stores. For the lse alone, "
            "pass return_lse=True to attnx.varlen_attention, or to attnx.scaled_dot_product_attention with "
            "q, k and v as [B, H, L, D] and q_offset=S - L."
        )
    return {
        "dropout_p": dropout_p,
        "deterministic": True if _flag("deterministic", deterministic) else None,
        "return_lse": return_lse,
    }


def _as_flash_lse(lse: Tensor) -> Tensor:
    """The lse with +inf for a row that sees no key, as flash-attn 2 gives it."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _result(out: Tensor, lse: Tensor | None) -> Any:
    out = out.contiguous()  # callers merge the heads with .view()
    return out if lse is None else (out, _as_flash_lse(lse), out.new_empty(0))
