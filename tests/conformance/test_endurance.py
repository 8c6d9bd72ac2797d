"""A long run in which no two steps have the same lengths, or the same closure, leaves nothing behind."""

import gc
import logging
import sys

import pytest
import torch

import attnx
from attnx._tools.conformance import Case
from tests.calls import TRITON_ROUTES
from tests.conformance.support import DEVICE, sharing_kernels

ON_GPU = DEVICE.type == "cuda"
SIDE = 100 if ON_GPU else 60  # of the square of query and key lengths
STEPS = SIDE**2


def held():
    """Python's memory in blocks, and the GPU's in bytes."""
    return sys.getallocatedblocks(), torch.cuda.memory_allocated() if ON_GPU else 0


def new_closures(step):
    """Functions that read new numbers, and a tensor of a new size."""
    gate = torch.zeros(SIDE + 1 + step % 877, device=DEVICE, requires_grad=True)
    return {
        "score_mod": lambda score, b, h, i, j: score * (1 + step / STEPS) + gate[j],
        "mask_mod": lambda b, h, i, j: (i - j) // (step + 1) < 3,
    }


@sharing_kernels(Case("plain"))
@pytest.mark.parametrize("functions", [lambda _: {}, new_closures], ids=["lengths", "closures"])
@pytest.mark.parametrize("backend", [None, pytest.param(TRITON_ROUTES[1], marks=pytest.mark.gpu)])
def test_memory_and_caches_stay_bounded(backend, functions, caplog):
    dtype, size = (torch.bfloat16, 64) if ON_GPU else (torch.float32, 4)
    tensors = torch.randn(3, 1, 2, SIDE + 1, size, dtype=dtype, device=DEVICE)
    samples = []
    caplog.set_level(logging.INFO, "attnx.compile")
    gc.collect()
    for step in range(STEPS):
        queries, keys = divmod(step * 37 % STEPS, SIDE)  # 37 mixes short and long calls into both halves
        lengths = (queries + 2, keys + 2, keys + 2)
        leaves = [x[:, :, :length].requires_grad_() for x, length in zip(tensors, lengths, strict=True)]
        out = attnx.scaled_dot_product_attention(*leaves, is_causal=True, backend=backend, **functions(step))
        torch.autograd.grad(out, leaves, out)
        if step % 20 == 0:
            samples.append(held())
    # The caches fill up in the first half. Peaks are compared, since some are emptied when full.
    blocks, gpu_bytes = torch.tensor(samples).view(2, -1, 2).amax(1).diff(dim=0)[0].tolist()
    assert blocks < STEPS, "each step leaves Python objects behind"
    assert gpu_bytes < 2**20, "each step leaves a tensor behind"
    assert caplog.text.count("compiling") < 40, "new lengths or numbers compile new kernels"
