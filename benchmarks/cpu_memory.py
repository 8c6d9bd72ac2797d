"""Peak memory and time of one derivative on a CPU, with a learned relative bias. Linux and macOS.

    python -m benchmarks.cpu_memory                 # a training step at [1, 2, 16384, 32]
    python -m benchmarks.cpu_memory jvp             # the others are at [2, 2, 4096, 16]

Exits with 1 if a step, inputs included, adds 512 MiB or more, or another derivative 256. The peak never
falls, so a process measures one.
"""

import argparse
import resource
import sys
import time

import torch
from torch import Tensor, func

import attnx
from attnx._routing import announcing
from benchmarks.tables import add_json_flag, save

HEADS, RADIUS = 2, 128


def peak_mib() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**20


def attend(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
    return attnx.scaled_dot_product_attention(query, key, value, relative_bias=table)


def loss(*inputs: Tensor) -> Tensor:
    return attend(*inputs).square().sum()


def penalty(*inputs: Tensor) -> Tensor:
    return sum(x.square().sum() for x in torch.autograd.grad(loss(*inputs), inputs, create_graph=True))


def tangent(*inputs: Tensor) -> Tensor:
    return func.jvp(attend, inputs, tuple(map(torch.randn_like, inputs)))[1]


DERIVATIVES = {
    "step": lambda *inputs: loss(*inputs).backward(),
    "jvp": tangent,
    "jvp-backward": lambda *inputs: tangent(*inputs).square().sum().backward(),
    "penalty": lambda *inputs: penalty(*inputs).backward(),
    "per-sample": func.vmap(func.grad(loss, (0, 1, 2, 3)), (0, 0, 0, None)),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("derivative", nargs="?", choices=DERIVATIVES, default="step")
    parser.add_argument("--length", type=int)
    add_json_flag(parser)
    chosen, backends = parser.parse_args(), set()
    batch, length, size, target = (1, 16384, 32, 512) if chosen.derivative == "step" else (2, 4096, 16, 256)
    shape = [batch, HEADS, chosen.length or length, size]
    announcing.observers.append(lambda routed: backends.add(routed.backend.name))

    before = peak_mib()
    inputs = [torch.randn(x, requires_grad=True) for x in (shape, shape, shape, [HEADS, 2 * RADIUS + 1])]
    start = time.perf_counter()
    DERIVATIVES[chosen.derivative](*inputs)
    seconds, peak = time.perf_counter() - start, peak_mib()
    save({"shape": shape, "seconds": seconds, "added_mib": peak - before}, chosen.json)

    threads = torch.get_num_threads()
    print(f"{shape} float32 on {', '.join(sorted(backends))}, torch {torch.__version__}, {threads} threads")
    print(f"{chosen.derivative}: {seconds:.2f} s")
    print(f"peak resident memory: {peak:.0f} MiB in all, {peak - before:.0f} MiB above the imports")
    return int(peak - before >= target)


if __name__ == "__main__":
    sys.exit(main())
