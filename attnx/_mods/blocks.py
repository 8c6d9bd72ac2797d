"""torch's BlockMask: checking one against a call, and reading its lists."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnx._core.errors import InvalidInputError
from attnx._core.mods import FULL, PARTIAL

LARGEST_BLOCK = 2**30  # torch's size for a single block that holds any call


def block_lists(block_mask: Any) -> list[Tensor]:
    """The counts [B, H, rows] and indices [B, H, rows, n] of the partial blocks, then of any full ones."""
    pairs = [(block_mask.kv_num_blocks, block_mask.kv_indices)]
    if block_mask.full_kv_num_blocks is not None:
        pairs.append((block_mask.full_kv_num_blocks, block_mask.full_kv_indices))
    return [_with_rank(x, rank) for pair in pairs for x, rank in zip(pair, (3, 4), strict=True)]


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() >= rank else x[(None,) * (rank - x.dim())]


def check_block_mask(block_mask: Any, scores: Sequence[int]) -> None:
    """Check that it is a BlockMask for scores [B, H, L, S]."""
    # By its fields, since importing the class imports all of torch.compile.
    if not (hasattr(block_mask, "kv_num_blocks") and hasattr(block_mask, "BLOCK_SIZE")):
        raise TypeError(
            f"block_mask must be torch's BlockMask, not {type(block_mask).__name__}. A function goes in "
            "mask_mod, and a tensor in attn_mask."
        )
    (batch, heads, rows, keys), sizes = scores, tuple(block_mask.BLOCK_SIZE)
    if min(sizes) < 1:
        raise InvalidInputError(f"block_mask has blocks of {sizes}, but each side must be at least 1.")
    if min(sizes) < LARGEST_BLOCK and tuple(block_mask.seq_lengths) != (rows, keys):
        raise InvalidInputError(
            f"block_mask is for lengths {tuple(block_mask.seq_lengths)}, but the call has {(rows, keys)}. "
            "Make one for these lengths."
        )
    lists = block_lists(block_mask)
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        if not (
            counts.dim() == 3
            and indices.shape[:-1] == counts.shape == lists[0].shape
            and (counts.shape[0] == 1 or counts.shape[0] == batch)
            and (counts.shape[1] == 1 or counts.shape[1] == heads)
            and counts.shape[2] * sizes[0] >= rows
        ):
            raise InvalidInputError(
                f"block_mask has counts of shape {list(counts.shape)} and indices of {list(indices.shape)}, "
                f"but the call needs [{batch} or 1, {heads} or 1, {-(-rows // sizes[0])}] and one more "
                "dimension. Make it with the query's batch and heads, or with None for both."
            )
        if any(x.dtype not in (torch.int32, torch.int64) for x in (counts, indices)):
            raise InvalidInputError(
                f"block_mask has lists of {counts.dtype} and {indices.dtype}. Cast them with .int()."
            )


def block_states(lists: Sequence[Tensor], places: Sequence[Tensor], columns: int) -> Tensor:
    """HIDDEN, PARTIAL or FULL for the blocks at `places`: batch entries, heads, rows and columns, all 4-D.

    A block that is listed as both is full, and an index outside the `columns` lists nothing.
    """
    entry, head, row, column = (x.long() for x in places)
    sides = zip((entry, head), lists[0].shape, strict=False)
    where = (*[x[..., 0] if size > 1 else x.new_zeros(1) for x, size in sides], row[..., 0])
    states = lists[0].new_zeros((*lists[0][where].shape, columns + 1), dtype=torch.uint8)
    for counts, indices, state in zip(lists[::2], lists[1::2], (PARTIAL, FULL), strict=False):
        listed = indices[where].long()
        is_listed = torch.arange(listed.shape[3], device=listed.device) < counts[where][..., None]
        states = states.scatter(
            3, torch.where(is_listed & (listed >= 0), listed, columns).clamp(max=columns), state
        )
    return states.index_select(3, column.flatten())


def lists_of(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """The counts and the indices of the true entries in each row, as a BlockMask holds them."""
    order = is_listed.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return is_listed.sum(-1, dtype=torch.int32), order.to(torch.int32, memory_format=torch.contiguous_format)
