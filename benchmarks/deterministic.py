"""Times steps with a deterministic backward, on attnx's own kernels and on flash-attn-4 if it is installed.

python -m benchmarks.deterministic --json deterministic.json
python -m benchmarks.deterministic --toy    # on a CPU
"""

import functools
from typing import Any

import torch
from torch import Tensor

import attnx
from attnx.backends.flash.adapter import installed_version
from benchmarks.matches import Match, Setup, Workloads, run_matches


def step(setup: Setup, batch: int, heads: int, kv_heads: int, length: int, is_causal: bool) -> Match:
    """A step at head size 128, whose result is the query's gradient."""
    batch, length = setup.sized(batch, length)
    tensors = [setup.heads_first(batch, n, length, 128).requires_grad_() for n in (heads, kv_heads, kv_heads)]
    d_out = torch.randn_like(tensors[0])

    def run(backend: str | None) -> Tensor:
        out = attnx.scaled_dot_product_attention(
            *tensors, is_causal=is_causal, enable_gqa=True, deterministic=True, backend=backend
        )
        return torch.autograd.grad(out, tensors, d_out)[0]

    if setup.is_toy:
        return Match(functools.partial(run, setup.backend), "fa4", None)
    peer = functools.partial(run, "flash.fa4") if installed_version("flash-attn-4") else None
    return Match(functools.partial(run, setup.backend or "triton"), "fa4", peer)


WORKLOADS: Workloads = {
    "causal-8k": lambda setup: step(setup, 2, 16, 16, 8192, is_causal=True),
    "llama-gqa": lambda setup: step(setup, 4, 32, 8, 4096, is_causal=True),
    "plain-2k": lambda setup: step(setup, 4, 16, 16, 2048, is_causal=False),
}


def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    return run_matches(WORKLOADS, __doc__, arguments)


if __name__ == "__main__":
    main()
