"""Attention over sequences packed end to end."""

from typing import Any

import torch
from torch import Tensor

from attnx import _checks
from attnx._call import Call, Window
from attnx._dense import check_scalars
from attnx._dispatch import dispatch
from attnx._errors import InvalidInputError
from attnx._forcing import BackendChoice, forced_by


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    is_causal: bool = False,
    dropout_p: float = 0.0,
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
    """Attention within each of several sequences. Each one's last query sits at its last key.

    The options mean what they do in `scaled_dot_product_attention`; GQA needs no flag.

    Args:
        query: [query tokens, H, D].
        key: [key tokens, Hkv, D].
        value: [key tokens, Hkv, Dv].
        cu_seqlens_q: integer [sequences + 1], rising from 0: sequence b has rows cu[b] to cu[b + 1].
        cu_seqlens_k: the same for keys.
        max_seqlen_q: at least the length of the longest sequence of queries.
        max_seqlen_k: the same for keys.

    Returns:
        [query tokens, H, Dv], zero past the last offset; with `return_lse`, also the lse [H, query tokens].
    """
    query, key, value = _checks.cast_for_autocast(query, key, value)
    _checks.check_operands(query, key, value)
    if not query.dim() == key.dim() == value.dim() == 3 or key.shape[:2] != value.shape[:2]:
        raise InvalidInputError(
            f"query, key and value have shapes {[list(x.shape) for x in (query, key, value)]}, but must be "
            "[query tokens, H, D], [key tokens, Hkv, D] and [key tokens, Hkv, Dv]."
        )
    _checks.check_head_groups(query.shape[1], key.shape[1])
    _check_offsets("q", cu_seqlens_q, max_seqlen_q, query)
    _check_offsets("k", cu_seqlens_k, max_seqlen_k, key)
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise InvalidInputError(
            f"cu_seqlens_q has {cu_seqlens_q.shape[0]} offsets and cu_seqlens_k {cu_seqlens_k.shape[0]}, but "
            "both must have one more than there are sequences."
        )
    raw = Call(
        query=query.transpose(0, 1)[None],
        key=key.transpose(0, 1)[None],
        value=value.transpose(0, 1)[None],
        scale=scale,  # type: ignore[arg-type]
        relative_bias=relative_bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        is_causal=is_causal,
        window=window,
        q_offset=None,
        softcap=softcap,
        dropout_p=dropout_p,
        return_lse=return_lse,
        deterministic=torch.are_deterministic_algorithms_enabled()
        if deterministic is None
        else deterministic,
        cu_seqlens_q=_checks.as_int32(cu_seqlens_q),
        cu_seqlens_k=_checks.as_int32(cu_seqlens_k),
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
    )
    out, lse = dispatch(_checks.with_sequence_terms(check_scalars(raw)), forced_by(backend))
    rows = out[0].transpose(0, 1)
    return (rows, lse[0]) if return_lse and lse is not None else rows


def _check_offsets(side: str, offsets: Tensor, longest: int, rows: Tensor) -> None:
    name = f"cu_seqlens_{side}"
    _checks.check_tensor(name, offsets, rows, _checks.INTEGER_DTYPES)
    if offsets.dim() != 1 or offsets.shape[0] < 2:
        raise InvalidInputError(
            f"{name} has shape {list(offsets.shape)}, but must be [sequences + 1], as in [0, 3, 8]."
        )
    if not _checks.is_integer(longest) or longest < 0:
        raise InvalidInputError(
            f"max_seqlen_{side} is {longest!r}, but must be a Python integer of at least 0. Any upper bound "
            f"will do, such as {rows.shape[0]}."
        )
    if not _checks.may_read(offsets):
        return
    values = offsets.tolist()
    lengths = [end - start for start, end in zip(values, values[1:], strict=False)]  # noqa: RUF007
    if values[0] != 0 or min(lengths) < 0 or values[-1] > rows.shape[0]:
        raise InvalidInputError(
            f"{name} is {offsets}, but must start at 0, never fall, and end within the {rows.shape[0]} tokens. "
            "It is the running sum of the lengths."
        )
    if max(lengths) > longest:
        raise InvalidInputError(
            f"max_seqlen_{side} is {longest}, but a sequence has {max(lengths)} tokens. Pass at least that."
        )
