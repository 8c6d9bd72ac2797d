"""torch.nn.attention.flex_attention on attnx: change the import, and drop torch.compile if you like."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from attnx._api.sdpa import scaled_dot_product_attention
from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._core.mods import FULL, HIDDEN, PARTIAL
from attnx._core.scalars import MAX_LENGTH, is_integer
from attnx._mods.blocks import lists_of
from attnx._mods.tracing import MaskMod, ScoreMod, trace
from attnx.compat._block_states import find_block_states

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """torch's flex_attention, with its arguments and results. `kernel_options` tune only its own kernels."""
    if not query.dim() == key.dim() == value.dim() == 4:
        raise InvalidInputError(
            f"query, key and value have shapes {[list(x.shape) for x in (query, key, value)]}, but must each "
            "be [B, H, length, head size]."
        )
    if return_lse and return_aux is not None:
        raise InvalidInputError("return_lse and return_aux are both given. Pass AuxRequest(lse=True) alone.")
    request = AuxRequest(lse=return_lse) if return_aux is None else return_aux
    results: Any = scaled_dot_product_attention(
        query,
        key,
        value,
        scale=scale,
        enable_gqa=enable_gqa,
        score_mod=score_mod,
        block_mask=block_mask,
        return_lse=request.lse,
        return_max=request.max_scores,
    )
    if return_aux is None:
        return results
    out, *others = results if isinstance(results, tuple) else (results,)
    return out, AuxOutput(others[0] if request.lse else None, others[-1] if request.max_scores else None)


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """torch's create_block_mask, with its arguments and its result, but without an [L, S] tensor."""
    if compute_dq_write_order:
        raise UnsupportedError(
            "compute_dq_write_order serves only FlexAttention's own backward. Leave it out, and use "
            "torch.use_deterministic_algorithms for a repeatable one."
        )
    if _compile:
        warnings.warn("_compile has no effect: attnx needs no compiling.", DeprecationWarning, stacklevel=2)
    height, width = BLOCK_SIZE if isinstance(BLOCK_SIZE, tuple | list) else (BLOCK_SIZE, BLOCK_SIZE)
    scores = 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN
    names = ("B", "H", "Q_LEN", "KV_LEN", "BLOCK_SIZE", "BLOCK_SIZE")
    for name, size in zip(names, (*scores, height, width), strict=True):
        if not (is_integer(size) and 1 <= size <= MAX_LENGTH):
            raise InvalidInputError(f"{name} is {size!r}, but must be an integer from 1 to {MAX_LENGTH}.")
    if mask_mod is None:
        raise TypeError(
            "mask_mod must be a function of (b, h, q_idx, kv_idx), not None. noop_mask hides nothing."
        )
    return _build(mask_mod, scores, (height, width), device, separate_full_blocks)


# Existing code often compiles create_block_mask, which would undo this decorator there.
@torch.compiler.disable
def _build(
    mask_mod: MaskMod,
    scores: tuple[int, int, int, int],
    block: tuple[int, int],
    device: Any,
    separate_full_blocks: bool,
) -> BlockMask:
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    device = torch.empty(0, device=device).device  # with its index
    states = find_block_states(trace(device, None, mask_mod), scores, block, device)

    def lists(is_listed: Tensor | None) -> list[Tensor | None]:
        """Its counts and indices by query, then by key. torch's kernels need them written out for B and H."""
        if is_listed is None:
            return [None] * 4
        found = (*lists_of(is_listed), *lists_of(is_listed.transpose(2, 3)))
        return [x.expand(*scores[:2], *x.shape[2:]).contiguous() for x in found]

    partial = lists(states == PARTIAL if separate_full_blocks else states != HIDDEN)
    full = lists(states == FULL if separate_full_blocks else None)
    tensors: Any = (*partial[:2], *full[:2], *partial[2:], *full[2:])
    return BlockMask(scores[2:], *tensors, BLOCK_SIZE=block, mask_mod=mask_mod)  # type: ignore[misc]
