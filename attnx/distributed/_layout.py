"""Which part of a sequence each rank holds."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from attnx._core.errors import InvalidInputError

LayoutName = Literal["contiguous", "zigzag"]


def check_choice(name: str, choice: Any, choices: Any) -> None:
    """Check that `choice` is one of the values of the Literal type `choices`."""
    if not isinstance(choice, str) or choice not in get_args(choices):
        accepted = " or ".join(map(repr, get_args(choices)))
        raise InvalidInputError(f"{name} is {choice!r}, but must be {accepted}.")


class Layout(NamedTuple):
    """The sequence is cut into equal chunks, and a rank's slice is its chunks in ascending order."""

    name: LayoutName
    ranks: int

    @property
    def chunks_per_rank(self) -> int:
        return 2 if self.name == "zigzag" else 1

    def chunks(self, rank: int) -> tuple[int, ...]:
        return (rank, 2 * self.ranks - 1 - rank) if self.name == "zigzag" else (rank,)

    def check_whole(self, length: int) -> None:
        multiple = self.ranks * self.chunks_per_rank
        if length % multiple:
            raise InvalidInputError(
                f"The length is {length}, but the {self.name} layout on {self.ranks} ranks needs a multiple "
                f"of {multiple}. Pad it to {length + -length % multiple}, and hide the rest with attn_mask."
            )

    def check_slice(self, name: str, length: int) -> None:
        if length % self.chunks_per_rank:
            raise InvalidInputError(
                f"{name} has length {length}, but a zigzag slice is two equal chunks. Pad the sequence to a "
                f"multiple of {2 * self.ranks}, and cut it with attnx.distributed.shard."
            )

    def take(self, whole: Tensor, dim: int, rank: int) -> Tensor:
        """One rank's slice, as a copy, so that the whole can be freed."""
        chunks = _cut(whole, self.ranks * self.chunks_per_rank, dim)
        return torch.cat([chunks[index] for index in self.chunks(rank)], dim)

    def deal(self, whole: Tensor, dim: int) -> Tensor:
        """Every rank's slice, along a new first dimension. `dim` is not negative."""
        chunks = _cut(whole, self.ranks * self.chunks_per_rank, dim)
        in_rank_order = [chunks[index] for rank in range(self.ranks) for index in self.chunks(rank)]
        return torch.cat(in_rank_order, dim).unflatten(dim, (self.ranks, -1)).movedim(dim, 0)

    def join(self, slices: Sequence[Tensor], dim: int) -> Tensor:
        """The whole sequence, from every rank's slice."""
        chunks: dict[int, Tensor] = {}
        for rank, part in enumerate(slices):
            chunks.update(zip(self.chunks(rank), _cut(part, self.chunks_per_rank, dim), strict=True))
        return torch.cat([chunks[index] for index in sorted(chunks)], dim)


def _cut(tensor: Tensor, count: int, dim: int) -> Sequence[Tensor]:
    return tensor.split([tensor.shape[dim] // count] * count, dim)
