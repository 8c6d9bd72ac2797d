"""The rotary embedding in plain torch, for flash_attn_with_kvcache and for the stand-in."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.call import accumulator_dtype
from attnx._core.errors import InvalidInputError
from attnx._runtime import checks
from attnx.backends.math import FLOAT_DTYPES
from attnx.compat._validity import Validity


class Rotary(NamedTuple):
    cos: Tensor  # [positions, rotated size / 2]
    sin: Tensor
    is_interleaved: bool
    query_advances: bool  # or else all of a sequence's queries take the first new position

    def rotate(self, x: Tensor, first: Tensor, advances: bool, validity: Validity) -> Tensor:
        """Apply the rotary embedding to `x` [B, L, H, D].

        Positions start at `first` [B], and rise by 1 a token if `advances`.
        """
        positions = first[:, None] + torch.arange(x.shape[1] if advances else 1, device=x.device)
        positions = validity.within(
            "A token's position",
            positions,
            self.cos.shape[0] - 1,
            "Compute rotary_cos and rotary_sin for more positions.",
        )
        cos, sin = (table[positions][:, :, None] for table in (self.cos, self.sin))
        rotated, columns = x.clone(), rotated_columns(x, cos, sin, self.is_interleaved)
        # Not an assignment, in which torch.jit.trace would fix the shape of an example with a batch of 1.
        rotated[..., : columns.shape[3]].copy_(columns)
        return rotated


def check_rotary_tables(tables: dict[str, Tensor], x: Tensor) -> None:
    """Check the cosines and the sines, given by the caller's names for them, against x [..., D]."""
    for name, table in tables.items():
        checks.check_tensor(name, table, x, FLOAT_DTYPES)
    cos, sin = tables.values()
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise InvalidInputError(
            f"{' and '.join(tables)} have shapes {list(cos.shape)} and {list(sin.shape)}, but must both be "
            f"[positions, n], with n at most half the head size of {x.shape[-1]}."
        )


def rotated_columns(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    """The first 2n columns of `x`, rotated in pairs by `cos` and `sin` [..., n], in float32 at least."""
    cos, sin = (table.to(accumulator_dtype(x.dtype)) for table in (cos, sin))
    half = cos.shape[-1]
    if is_interleaved:
        real, imaginary = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    else:
        real, imaginary = x[..., :half], x[..., half : 2 * half]
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    return torch.stack(parts, -1 if is_interleaved else -2).flatten(-2)
