"""Checks indices without waiting for the GPU: a sequence with a bad one gets NaN for its result."""

import torch
from torch import Tensor

from attnx._core.errors import InvalidInputError
from attnx._runtime import indices as index_checks
from attnx._torch.tracing import is_recorded


class Validity:
    """Which sequences have sound indices. Where they can be read without waiting, any other is an error."""

    def __init__(self) -> None:
        self.mask: Tensor | None = None  # bool [B]; None while all are known to be sound

    def within(self, what: str, indices: Tensor, highest: int | Tensor, remedy: str) -> Tensor:
        """`indices`, [B] or [B, n], clamped to [0, highest]. A sequence with one outside is unsound."""
        if isinstance(highest, Tensor) and highest.dim():
            clamped = indices.clamp(min=0).minimum(highest)
        else:  # beside a number, a size of torch.jit.trace counts as one, and so need not be on the GPU
            clamped = indices.clamp(0, highest)  # type: ignore[arg-type]
        is_sound = clamped == indices
        if is_recorded() or not index_checks.may_read(indices):
            is_sound = is_sound if is_sound.dim() == 1 else is_sound.all(1)
            self.mask = is_sound if self.mask is None else self.mask & is_sound
        elif not is_sound.all():
            limit = int(torch.as_tensor(highest, device=indices.device).expand_as(indices)[~is_sound][0])
            raise InvalidInputError(
                f"{what} is {int(indices[~is_sound][0])}, but must lie in [0, {limit}]. {remedy}"
            )
        return clamped

    def spoil(self, result: Tensor) -> Tensor:
        """`result` [B, ...] with NaN for each unsound sequence."""
        if self.mask is None:
            return result
        return torch.where(self.mask.view(-1, *[1] * (result.dim() - 1)), result, torch.nan)
