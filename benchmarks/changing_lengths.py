"""Calls whose length changes every time: what they cost, and whether memory or any cache keeps growing.

python -m benchmarks.changing_lengths [--with-torch]
"""

import argparse
import collections
import random
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import attnx
from attnx._core.device import default_torch_device
from attnx._core.text import format_table
from attnx._routing import announcing, router
from attnx._tools.bench.timing import wall_ms

HEADS, HEAD_SIZE = 4, 64
CALLS = 200
REPORTS = 5
SMALLEST_GROWTH_SHOWN = 8

Attention = Callable[..., Tensor]


def run_lengths(attention: Attention, pool: Tensor, lengths: Sequence[int], trains: bool) -> float:
    """The seconds that a causal call, or step, at each of the lengths takes in all."""

    def run() -> None:
        for length in lengths:
            operands = [x[:, :length].transpose(1, 2).requires_grad_(trains) for x in pool]
            out = attention(*operands, is_causal=True)
            if trains:
                torch.autograd.grad(out, operands, out.detach())

    return wall_ms(run, pool.device) / 1e3


def time_new_lengths(pool: Tensor, with_torch: bool) -> None:
    contestants: dict[str, Attention] = {"attnx": attnx.scaled_dot_product_attention}
    if with_torch:
        contestants["torch"] = torch._C._nn.scaled_dot_product_attention
    routes: collections.Counter[str] = collections.Counter()
    announcing.observers.append(lambda route: routes.update([route.backend.name]))
    # Warm-up must outlast the shapes that cuDNN is granted, to compile the kernel that takes over from it.
    warm_up = router.MAX_SHAPE_BUILDS + 4
    lengths = random.Random(0).sample(range(32, pool.shape[2] + 1), warm_up + CALLS)
    rows = []
    for name, attention in contestants.items():
        for trains in (False, True):
            warm_up_s = run_lengths(attention, pool, lengths[:warm_up], trains)
            routes.clear()
            seconds = run_lengths(attention, pool, lengths[warm_up:], trains)
            where = ", ".join(f"{backend} x{count}" for backend, count in routes.items())
            rows.append([name, "step" if trains else "forward", f"{warm_up_s:.2f}", f"{seconds:.3f}", where])
    announcing.observers.pop()
    print(f"Seconds for causal calls on {pool.device}, each of a new length up to {pool.shape[2]}.")
    print(format_table(["", "pass", f"first {warm_up}", f"next {CALLS}", "backends"], rows), flush=True)


def cache_sizes() -> dict[str, int]:
    """The entries of every memoised function and container at the top level of attnx's modules."""
    found: dict[int, tuple[str, int]] = {}
    for module_name in sorted(name for name in sys.modules if name.startswith("attnx.")):
        for name, value in vars(sys.modules[module_name]).items():
            if hasattr(type(value), "cache_info"):
                size = value.cache_info().currsize
            elif isinstance(value, dict | set | list) and not name.startswith("__"):
                size = len(value)
            else:
                continue
            found.setdefault(id(value), (f"{module_name.removeprefix('attnx.')}.{name}", size))
    return dict(found.values())


def watch_long_loop(pool: Tensor, steps: int, at_start: dict[str, int]) -> None:
    draw = random.Random(1)
    columns: dict[str, dict[str, int]] = {}
    for report in range(1, REPORTS + 1):
        lengths = [draw.randint(1, pool.shape[2]) for _ in range(steps // REPORTS)]
        seconds = run_lengths(attnx.scaled_dot_product_attention, pool, lengths, trains=True)
        column = {"microseconds a step": round(seconds / len(lengths) * 1e6)}
        if pool.is_cuda:
            free, total = torch.cuda.mem_get_info()
            column["GPU MiB in tensors"] = torch.cuda.memory_allocated() >> 20
            column["GPU MiB in torch's pool"] = torch.cuda.memory_reserved() >> 20
            column["GPU MiB in all processes"] = (total - free) >> 20
        sizes = cache_sizes().items()
        caches = {name: size for name, size in sizes if size >= at_start.get(name, 0) + SMALLEST_GROWTH_SHOWN}
        columns[str(report * len(lengths))] = column | caches
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(str(column.get(name, "-")) for column in columns.values())] for name in names]
    print(
        f"\nTraining on random lengths, with the caches that gained {SMALLEST_GROWTH_SHOWN} entries or more."
    )
    print(format_table(["after step", *columns], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="of the long loop; 0 leaves it out")
    parser.add_argument("--with-torch", action="store_true", help="time torch's SDPA on the new lengths too")
    arguments = parser.parse_args()
    device = default_torch_device()
    longest, dtype = (4096, torch.bfloat16) if device.type == "cuda" else (256, torch.float32)
    pool = torch.randn(3, 1, longest, HEADS, HEAD_SIZE, dtype=dtype, device=device)
    attnx.feature_table()  # loads the backends, whose constant tables are no caches
    at_start = cache_sizes()
    time_new_lengths(pool, arguments.with_torch)
    if arguments.steps > 0:
        watch_long_loop(pool, max(arguments.steps, REPORTS), at_start)


if __name__ == "__main__":
    main()
