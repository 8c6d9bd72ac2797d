"""Times a JVP and a gradient penalty against SDPA's math kernel, and jvp-flash-attention if it is installed.

    python -m benchmarks.derivatives --json derivatives.json
    python -m benchmarks.derivatives --toy    # on a CPU

attnx also runs at ten times the length. Each result's error is relative to SDPA's in float32, on one head.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnx
from attnx._tools.bench.timing import free_memory, samples_and_peak
from benchmarks.tables import add_json_flag, format_rows, save

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Derivative = Callable[[Attend, Sequence[Tensor]], Tensor]


def jvp(attend: Attend, tensors: Sequence[Tensor]) -> Tensor:
    return torch.func.jvp(attend, tuple(tensors[:3]), tuple(tensors[3:]))[1]


def penalty(attend: Attend, tensors: Sequence[Tensor]) -> Tensor:
    """The query's gradient of the squared first gradients. The key's and the value's are found too."""
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    first = torch.autograd.grad(attend(*leaves), leaves, tensors[3], create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)[0]


WORKLOADS = {"jvp": (jvp, (4, 16, 4096, 64)), "penalty": (penalty, (4, 16, 2048, 64))}


def sdpa_math(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)


def contestants(name: str, device: torch.device) -> dict[str, Attend]:
    found: dict[str, Attend] = {"attnx": attnx.scaled_dot_product_attention, "sdpa-math": sdpa_math}
    if name == "jvp" and device.type == "cuda" and importlib.util.find_spec("jvp_flash_attention"):
        from jvp_flash_attention.jvp_attention import JVPAttn

        found["jvp-flash-attention"] = JVPAttn.fwd_dual
    return found


def measure(
    derivative: Derivative, attend: Attend, shape: Sequence[int], device: torch.device, checks: bool
) -> dict[str, Any]:
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(6)]
    found, error = derivative(attend, tensors)[-1:, -1:].float(), None
    if checks:
        expected = derivative(sdpa_math, [x[-1:, -1:].float() for x in tensors])
        error = ((found - expected).norm() / expected.norm()).item()
    times, peak = samples_and_peak(lambda: derivative(attend, tensors), device, 300)
    return {"length": shape[2], "ms": statistics.median(times), "peak_mib": peak / 2**20, "error": error}


def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_json_flag(parser)
    parser.add_argument("--toy", action="store_true", help="tiny sizes")
    chosen, rows = parser.parse_args(arguments), []
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name, (derivative, shape) in WORKLOADS.items():
        batch, heads, length, size = (1, 2, 16, 64) if chosen.toy else shape
        runs = [
            (label, attend, length)
            for label, attend in contestants(name, device).items()
            if not chosen.toy or label != "jvp-flash-attention"
        ]
        for label, attend, own_length in (*runs, ("attnx", attnx.scaled_dot_product_attention, 10 * length)):
            figures = measure(
                derivative, attend, (batch, heads, own_length, size), device, own_length == length
            )
            rows.append({"workload": name, "contestant": label, **figures})
            free_memory()
    print(format_rows(rows))
    save(rows, chosen.json)
    return rows


if __name__ == "__main__":
    main()
