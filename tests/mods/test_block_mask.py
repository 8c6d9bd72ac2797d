"""create_block_mask gives torch's own result."""

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

from attnx._mods.tracing import trace
from attnx.compat import _block_states
from attnx.compat.flex_attention import BlockMask, create_block_mask
from tests.conformance.support import DEVICE, OWN_KERNELS

PREFIXES = torch.tensor([5, 70], device=DEVICE)


def prefix_or_window(b, h, q_idx, kv_idx):
    return (kv_idx < PREFIXES[b]) | ((q_idx - kv_idx).abs() < 40 * h)


@pytest.mark.parametrize("mask_mod", [prefix_or_window, lambda b, h, i, j: i >= j, torch_flex.noop_mask])
@pytest.mark.parametrize("size", [128, 32, (64, 16), (7, 20)])
def test_the_lists_are_torchs(mask_mod, size, monkeypatch):
    monkeypatch.setattr(_block_states, "_CPU_PAIRS", 2**12)  # so that it works in several pieces
    arguments = mask_mod, 2, 3, 150, 270, DEVICE, size
    found, expected = create_block_mask(*arguments), torch_flex.create_block_mask(*arguments)
    assert type(found) is BlockMask
    assert (found.seq_lengths, found.BLOCK_SIZE, found.mask_mod) == (
        expected.seq_lengths,
        expected.BLOCK_SIZE,
        mask_mod,
    )
    for prefix in ("kv", "full_kv", "q", "full_q"):
        for name in (f"{prefix}_num_blocks", f"{prefix}_indices"):
            torch.testing.assert_close(getattr(found, name), getattr(expected, name), check_stride=False)


@pytest.mark.skipif(not OWN_KERNELS, reason="needs Triton")
def test_the_kernel_finds_the_states_that_torch_does():
    from attnx.backends.triton.host.block_mask import scan_blocks

    mods, scores = trace(DEVICE, None, prefix_or_window), (2, 2, 70, 100)
    found = _block_states._merged(scan_blocks(mods, scores, 32, DEVICE), 1, 2)
    expected = _block_states._test_with_torch(mods, scores, (32, 64), DEVICE)
    assert torch.equal(found, expected)
    assert expected.unique().tolist() == [0, 1, 2]


def test_no_tensor_is_as_large_as_the_scores():
    largest = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watcher():
        create_block_mask(lambda b, h, i, j: i >= j, None, None, 4096, 4096, "cpu")
    assert 0 < max(largest) <= 4096 * 4096 // 16
