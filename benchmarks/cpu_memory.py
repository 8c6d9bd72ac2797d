"""Peak memory and time of one CPU training step with a learned relative bias. Linux and macOS.

    python -m benchmarks.cpu_memory [--length 16384]

Exits with 1 if the step, inputs included, adds 512 MiB or more. The peak never falls, so a
process measures one step.
"""

import argparse
import resource
import sys
import time

import torch

import attnx

TARGET_MIB = 512
HEADS, HEAD_SIZE, RADIUS = 2, 32, 128


def peak_mib() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Measure one CPU training step with a learned relative bias."
    )
    parser.add_argument("--length", type=int, default=16384)
    shape = [1, HEADS, parser.parse_args().length, HEAD_SIZE]

    before = peak_mib()
    query, key, value = (torch.randn(shape, requires_grad=True) for _ in range(3))
    table = torch.randn(HEADS, 2 * RADIUS + 1, requires_grad=True)
    start = time.perf_counter()
    attnx.scaled_dot_product_attention(query, key, value, relative_bias=table).square().sum().backward()
    seconds, peak = time.perf_counter() - start, peak_mib()

    backend = attnx.explain(query, key, value, relative_bias=table).backend
    print(f"{shape} float32 on {backend}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"step: {seconds:.2f} s")
    print(f"peak resident memory: {peak:.0f} MiB in all, {peak - before:.0f} MiB above the imports")
    return int(peak - before >= TARGET_MIB)


if __name__ == "__main__":
    sys.exit(main())
