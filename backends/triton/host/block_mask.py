"""Finds what a mask function shows of each block, for create_block_mask."""

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.mods import Mods
from attnx.backends.triton.host import walks
from attnx.backends.triton.host.backward import Backward
from attnx.backends.triton.host.forward import Outputs
from attnx.backends.triton.host.passes import Passes
from attnx.backends.triton.host.planner import Planner

SIDES = (64, 32, 16)  # of the blocks that the kernel takes


def _passes_for(side: int) -> Passes:
    def plan_scan(planner: Planner, trains: bool) -> Outputs:
        return Outputs(walks.scan(planner, side, side).pointer, None, None)

    return Passes(plan_scan, Backward)


_PASSES = {side: _passes_for(side) for side in SIDES}


def scan_blocks(mods: Mods, scores: tuple[int, int, int, int], side: int, device: torch.device) -> Tensor:
    """The states [B or 1, H or 1, rows, columns] of square blocks over scores [B, H, L, S]."""
    # The kernel takes a whole call, but never reads its operands.
    row = torch.empty(16, dtype=torch.float16, device=device)
    query, key = (row.expand(*scores[:2], length, -1) for length in scores[2:])
    return _PASSES[side].forward(Call(query, key, key, 1.0, mods=mods), False).out
