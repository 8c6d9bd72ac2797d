"""A long run in which no two steps have the same lengths leaves nothing behind."""

import gc
import sys

import pytest
import torch

import attnx
from attnx._tools.conformance import Case
from tests.calls import TRITON_ROUTES
from tests.conformance.support import DEVICE, sharing_kernels

ON_GPU = DEVICE.type == "cuda"
STEPS = 10_000
SIDE = 100  # of the square of query and key lengths


def held():
    """Python's memory in blocks, and the GPU's in bytes."""
    return sys.getallocatedblocks(), torch.cuda.memory_allocated() if ON_GPU else 0


@sharing_kernels(Case("plain"))
@pytest.mark.parametrize("backend", [None, pytest.param(TRITON_ROUTES[1], marks=pytest.mark.gpu)])
def test_memory_and_caches_stay_bounded(backend):
    dtype, size = (torch.bfloat16, 64) if ON_GPU else (torch.float32, 4)
    tensors = torch.randn(3, 1, 2, SIDE + 1, size, dtype=dtype, device=DEVICE)
    samples = []
    gc.collect()
    for step in range(STEPS):
        queries, keys = divmod(step * 37 % STEPS, SIDE)  # 37 mixes short and long calls into both halves
        lengths = (queries + 2, keys + 2, keys + 2)
        leaves = [x[:, :, :length].requires_grad_() for x, length in zip(tensors, lengths, strict=True)]
        out = attnx.scaled_dot_product_attention(*leaves, is_causal=True, backend=backend)
        torch.autograd.grad(out, leaves, out)
        if step % 20 == 0:
            samples.append(held())
    # The caches fill up in the first half. Peaks are compared, since some are emptied when full.
    blocks, gpu_bytes = torch.tensor(samples).view(2, -1, 2).amax(1).diff(dim=0)[0].tolist()
    assert blocks < STEPS, "each step leaves Python objects behind"
    assert gpu_bytes < 2**20, "each step leaves a tensor behind"
