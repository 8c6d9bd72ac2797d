"""flash_attn_varlen_func with a block table: packed queries over pages, for inference alone."""

from typing import Any

import torch
from torch import Tensor

from attnx._api.kvcache import kvcache_attention
from attnx._core import scalars
from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._runtime import checks
from attnx._runtime import indices as index_checks
from attnx._torch.tracing import has_tangent, is_recorded, is_under_transform
from attnx.backends.math import FLOAT_DTYPES

_TO_TRAIN = "To train, gather each sequence's keys and values from its pages, and leave out block_table."


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets_q: Tensor,
    offsets_k: Tensor,
    longest_q: int,
    longest_k: int | Tensor,
    table: Tensor,
    *,
    dropout_p: float,
    **options: Any,
) -> Any:
    """`kvcache_attention`'s result. As in flash-attn, inputs may require a gradient that nobody computes."""
    if scalars.check_dropout("dropout_p", dropout_p) > 0:
        raise UnsupportedError(f"dropout_p is {dropout_p}, but must be 0 with a block_table. {_TO_TRAIN}")
    learned = _needing_gradients(q=q, k=k, v=v, alibi_slopes=options["alibi_slopes"])
    checks.check_tensor("q", q, q, FLOAT_DTYPES)
    keys, values = _as_pages("k", k, q), _as_pages("v", v, q)
    lengths = _paged_lengths(q, offsets_q, offsets_k, longest_k)
    options |= {"block_table": table, "cu_seqlens_q": offsets_q, "max_seqlen_q": longest_q}
    if not learned:
        return kvcache_attention(q, keys, values, lengths, **options)
    return _WithoutBackward.apply(
        lambda: kvcache_attention(q, keys, values, lengths, **options), next(iter(learned)), *learned.values()
    )


class _WithoutBackward(torch.autograd.Function):
    """Ties a result to its inputs, so that a backward fails where it would otherwise pass them by."""

    @staticmethod
    def forward(ctx: Any, compute: Any, name: str, *inputs: Tensor) -> Any:
        ctx.input_name = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise _no_derivative(ctx.input_name)


def _needing_gradients(**inputs: Any) -> dict[str, Tensor]:
    """The inputs that require a gradient. A derivative that cannot wait for the backward is refused now."""
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    learned = {name: x for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()}
    for name, x in tensors.items():
        if has_tangent((x,)):
            raise _no_derivative(name)
        if name in learned and (is_recorded() or is_under_transform((x,))):
            raise _no_derivative(name)
    return learned


def _no_derivative(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} needs a derivative, but a call with a block_table has none. Detach it, or call under "
        f"torch.inference_mode(). {_TO_TRAIN}"
    )


def _as_pages(name: str, pages: Tensor, q: Tensor) -> Tensor:
    checks.check_tensor(name, pages, q, FLOAT_DTYPES)
    if pages.dim() != 4:
        raise InvalidInputError(
            f"{name} has shape {list(pages.shape)}, but with a block_table it must be "
            "[pages, page size, Hkv, D]."
        )
    return pages.transpose(1, 2)


def _paged_lengths(q: Tensor, offsets_q: Tensor, offsets_k: Tensor, longest: int | Tensor) -> Tensor:
    """Each sequence's number of keys. Only the check needs `longest`, since the table bounds them too."""
    checks.check_offset_pair(offsets_q, offsets_k, q)
    if not isinstance(longest, Tensor):
        longest = scalars.check_longest("max_seqlen_k", longest)
    lengths = offsets_k.diff()
    is_readable = not is_recorded() and index_checks.may_read(lengths)
    if is_readable and ((lengths < 0) | (lengths > int(longest))).any():
        raise InvalidInputError(
            f"cu_seqlens_k is {offsets_k}, but must never fall, nor rise by more than max_seqlen_k = "
            f"{int(longest)}. It is the running sum of the lengths."
        )
    return lengths
