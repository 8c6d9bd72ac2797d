"""Applies rotary tables to a tensor: each token's rows of the tables, and rotation in place."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core import scalars
from attnx._core.errors import InvalidInputError
from attnx._runtime import checks
from attnx._torch import private
from attnx._torch.tracing import is_tracing, is_under_transform
from attnx.backends.math import FLOAT_DTYPES
from attnx.compat._rotary import check_rotary_tables, rotated_columns
from attnx.compat._validity import Validity

_MORE_POSITIONS = "Compute cos and sin for more positions, or give RotaryEmbedding a larger max_seqlen."


class Angles(NamedTuple):
    """The rows of the tables for each token, which broadcast against [..., H, pairs]."""

    cos: Tensor
    sin: Tensor

    def rotate_(self, x: Tensor, is_interleaved: bool) -> Tensor:
        # The gradient of learned tables reads x as it was.
        source = x.clone() if self.cos.requires_grad or self.sin.requires_grad else x
        x[..., : 2 * self.cos.shape[-1]].copy_(rotated_columns(source, *self, is_interleaved))
        return x


def find_angles(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    first: int | Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | Tensor | None = None,
) -> Angles:
    """The angles for x [B, L, H, D], or for packed x [tokens, H, D], whose sequences start at `first`."""
    checks.check_tensor("x", x, x, FLOAT_DTYPES)
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise InvalidInputError(
            f"x has shape {list(x.shape)}, but must be [B, L, H, D], or [tokens, H, D] with cu_seqlens."
        )
    check_rotary_tables({"cos": cos, "sin": sin}, x)
    if cu_seqlens is not None:
        return _packed_angles(x, cos, sin, first, cu_seqlens, max_seqlen)
    if isinstance(first, Tensor):
        positions = _starts(first, x.shape[0], x)[:, None] + torch.arange(x.shape[1], device=x.device)
        return _look_up(cos, sin, positions, Validity())
    if not scalars.is_integer(first) or first < 0 or first + x.shape[1] > cos.shape[0]:
        raise InvalidInputError(
            f"seqlen_offsets is {first!r} and there are {x.shape[1]} tokens, but their positions must be "
            f"integers in [0, {cos.shape[0] - 1}]. {_MORE_POSITIONS}"
        )
    return Angles(*(table[first : first + x.shape[1], None] for table in (cos, sin)))


def _starts(first: int | Tensor, sequences: int, x: Tensor) -> Tensor:
    starts = first.to(x.device) if isinstance(first, Tensor) else torch.full((), first, device=x.device)
    if starts.dtype not in checks.INTEGER_DTYPES or starts.shape not in ((), (sequences,)):
        raise InvalidInputError(
            f"seqlen_offsets is {starts.dtype} {list(starts.shape)}, but must be an integer, or int32 or "
            f"int64 [B] = {[sequences]}."
        )
    return starts.expand(sequences)


def _packed_angles(
    x: Tensor, cos: Tensor, sin: Tensor, first: int | Tensor, offsets: Tensor, longest: int | Tensor | None
) -> Angles:
    checks.check_offsets("cu_seqlens", offsets, x)
    if longest is None:
        raise InvalidInputError("cu_seqlens is given, so max_seqlen must be given too.")
    tokens, sequences = torch.arange(x.shape[0], device=x.device), offsets.shape[0] - 1
    is_spare = tokens >= offsets[-1]
    owners = torch.searchsorted(offsets[1:].long().contiguous(), tokens, right=True).clamp(max=sequences - 1)
    validity = Validity()
    places = validity.within(
        "A token's place in its sequence",
        (tokens - offsets[owners]).masked_fill(is_spare, 0),
        longest - 1,
        "Start cu_seqlens at 0, and pass a max_seqlen of at least the longest length.",
    )
    positions = (places + _starts(first, sequences, x)[owners]).masked_fill(is_spare, 0)
    cos, sin = _look_up(cos, sin, positions, validity)
    return Angles(cos.masked_fill(is_spare[:, None, None], 1), sin.masked_fill(is_spare[:, None, None], 0))


def _look_up(cos: Tensor, sin: Tensor, positions: Tensor, validity: Validity) -> Angles:
    positions = validity.within("A token's position", positions, cos.shape[0] - 1, _MORE_POSITIONS)
    return Angles(validity.spoil(cos[positions]).unsqueeze(-2), sin[positions].unsqueeze(-2))


def edited(x: Tensor, edit: Callable[[Tensor], object]) -> Tensor:
    """Apply `edit` to x in place, and return a tensor with x's new values and their gradient.

    That is x itself, unless autograd forbids editing it, as it does a leaf or a result of `unbind` or
    `split`. flash-attn's kernels write to those unseen, and model code counts on it.
    """
    if is_tracing():
        edit(x)
        return x
    if _is_view_in_a_function(x):
        edit(x.data)  # an edit that autograd saw would make it refuse the other views of x's base
        return x
    try:
        edit(x)
    except RuntimeError as error:  # raised before the first write; torch has no public way to ask
        if not x.requires_grad or "inplace" not in str(error).replace("-", ""):
            raise
        result = x.clone()
        edit(result)
        x.data.copy_(result.detach())
        return result
    return x


def _is_view_in_a_function(x: Tensor) -> bool:
    """Whether x is a view whose gradient the caller's own autograd.Function takes care of.

    A dispatch mode must see the edit: selective checkpointing would rotate a tensor that it kept twice.
    """
    if torch.is_grad_enabled() or not x.requires_grad or x._base is None:
        return False
    return not private.count_dispatch_modes() and not is_under_transform((x,))
