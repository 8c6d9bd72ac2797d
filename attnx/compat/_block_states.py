"""Finds what a mask function shows of each block of the scores, in memory that grows only with the blocks."""

import torch
from torch import Tensor

from attnx._core.device import probe
from attnx._core.mods import FULL, HIDDEN, PARTIAL, Mods
from attnx._mods.evaluation import Pairs, along, visibility
from attnx._mods.graph import read_graph
from attnx._routing import registry

_CPU_PAIRS, _GPU_PAIRS = 2**20, 2**23  # that torch tests at once


def find_block_states(
    mods: Mods, scores: tuple[int, int, int, int], block: tuple[int, int], device: torch.device
) -> Tensor:
    """HIDDEN, PARTIAL or FULL as [B or 1, H or 1, rows, columns]. A block past the end is never full."""
    if (
        device.type == "cuda"
        and registry.installation(registry.backends()["triton.portable"], probe(device)).problem is None
    ):
        from attnx.backends.triton.host.block_mask import SIDES, scan_blocks

        for side in SIDES:
            if block[0] % side == 0 and block[1] % side == 0:
                return _merged(scan_blocks(mods, scores, side, device), block[0] // side, block[1] // side)
    return _test_with_torch(mods, scores, block, device)


def _merged(states: Tensor, height: int, width: int) -> Tensor:
    """The states of larger blocks, each of `height` by `width` of these."""
    rows, columns = states.shape[2:]
    padded = torch.nn.functional.pad(states, (0, -columns % width, 0, -rows % height), value=HIDDEN)
    parts = padded.unflatten(3, (-1, width)).unflatten(2, (-1, height))
    return torch.maximum(parts.amin((3, 5)), parts.amax((3, 5)).clamp_(max=PARTIAL))


def _test_with_torch(
    mods: Mods, scores: tuple[int, int, int, int], block: tuple[int, int], device: torch.device
) -> Tensor:
    graph, (batch, heads, rows, keys), (height, width) = read_graph(mods.graph), scores, block
    assert graph.mask is not None
    batch = batch if "batch" in graph.inputs[graph.mask] else 1
    heads = heads if "head" in graph.inputs[graph.mask] else 1
    blocks = max((_CPU_PAIRS if device.type == "cpu" else _GPU_PAIRS) // (batch * heads * height * width), 1)
    states = torch.empty(
        batch, heads, -(-rows // height), -(-keys // width), dtype=torch.uint8, device=device
    )
    across = min(blocks, states.shape[3])
    down = blocks // across
    entries, head_numbers = along(0, slice(0, batch), device), along(1, slice(0, heads), device)
    for top in range(0, states.shape[2], down):
        row = along(2, slice(top * height, min((top + down) * height, rows)), device)
        for left in range(0, states.shape[3], across):
            key = along(3, slice(left * width, min((left + across) * width, keys)), device)
            shown = visibility(mods, Pairs(entries, head_numbers, row, row, key, keys, torch.float32))
            assert shown is not None
            pairs = shown.to(torch.uint8).mul_(FULL).expand(-1, -1, row.shape[2], key.shape[3])
            states[:, :, top : top + down, left : left + across] = _merged(pairs, height, width)
    return states
