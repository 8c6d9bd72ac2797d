"""The host time of tiny attention calls: what a cached route adds, and the whole call beside torch's.

python -m benchmarks.host_time
"""

import argparse
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import attnx
from attnx._core.call import Call
from attnx._core.device import default_torch_device
from attnx._core.text import format_table
from attnx._routing import registry
from attnx._tools.bench.timing import synchronize

Function = Callable[[], object]

HEADS = 2
BURST = 20  # few enough launches that the GPU's queue never fills and makes the host wait


def bursts_us(functions: list[Function], device: torch.device, rounds: int) -> list[list[float]]:
    """For each function, the host time of one call in each round. Neighbours in time share their noise."""
    times: list[list[float]] = [[] for _ in functions]
    pairs = list(zip(functions, times, strict=True))
    for index in range(rounds):
        for function, samples in pairs[:: -1 if index % 2 else 1]:
            function()
            synchronize(device)
            start = time.perf_counter_ns()
            for _ in range(BURST):
                function()
            samples.append((time.perf_counter_ns() - start) / BURST / 1e3)
    return times


def measure(operands: list[Tensor], options: dict[str, Any], torch_options: Any, rounds: int) -> list[str]:
    device = operands[0].device
    ours = functools.partial(attnx.scaled_dot_product_attention, *operands, **options)
    theirs = functools.partial(torch._C._nn.scaled_dot_product_attention, *operands, **torch_options)
    backend = registry.backends()[str(attnx.explain(*operands, **options).backend)]
    with mock.patch.object(backend, "attend", wraps=backend.attend) as spy:
        ours()
    call: Call = spy.call_args.args[0]
    direct = functools.partial(backend.attend, call)

    whole, inner, native = bursts_us([ours, direct, theirs], device, rounds)
    lower, added, upper = statistics.quantiles([a - b for a, b in zip(whole, inner, strict=True)], n=4)
    result = direct()
    with mock.patch.object(backend, "attend", new=lambda call: result):  # noqa: PT008 (a Mock is slow)
        (alone,) = bursts_us([ours], device, rounds)
    medians = (f"{statistics.median(times):.1f}" for times in (alone, inner, whole, native))
    return [backend.name, f"{added:.1f} ({lower:.1f} to {upper:.1f})", *medians]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help=f"bursts of {BURST} calls; at least 2")
    rounds = max(2, parser.parse_args().rounds)
    device = default_torch_device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    length = 128 if device.type == "cuda" else 8
    slopes = attnx.alibi_slopes(HEADS, device=device)
    distance = torch.arange(length, device=device) - torch.arange(length, device=device)[:, None]
    mask = (slopes[:, None, None] * distance).masked_fill((distance > 0) | (distance < -4), -torch.inf)
    cases: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "plain": ({}, {}),
        "ALiBi, window, dropout": (
            {"alibi_slopes": slopes, "window": (4, 0), "dropout_p": 0.1},
            {"attn_mask": mask[None].to(dtype), "dropout_p": 0.1},
        ),
    }
    gc.disable()
    rows = []
    for name, (options, torch_options) in cases.items():
        for trains in (False, True):
            shape = (1, HEADS, length, 64)
            operands = [
                torch.randn(shape, dtype=dtype, device=device, requires_grad=trains) for _ in range(3)
            ]
            rows.append([name, "yes" if trains else "no", *measure(operands, options, torch_options, rounds)])
    header = ["call", "grad", "backend", "route adds\n(quartiles)", "route\nalone", "backend's\ncall"]
    print(f"Microseconds of host time for a forward call on {device}: medians of {rounds} bursts.")
    print("'Route adds' is attnx's call less the backend's; 'route alone' has a backend that does nothing.\n")
    print(format_table([*header, "attnx's\ncall", "torch's\ncall"], rows))


if __name__ == "__main__":
    main()
