"""attnx.cross_entropy beside torch's on upcast logits: time, memory, and error against float64.

python -m benchmarks.cross_entropy
python -m benchmarks.cross_entropy --rows 256 --classes 4096    # on a CPU

Exits with 1 if the loss or the gradient is wrong. torch's side needs about 50 GiB at the default size.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import attnx
from attnx._core.device import default_torch_device, probe
from attnx._core.text import format_table
from attnx._tools.bench.timing import median_ms, samples_and_peak
from benchmarks.tables import add_json_flag, save

Loss = Callable[..., Tensor]

SAMPLED_ROWS = 32  # at random, and as many again from the end
BUDGET_MS = 300.0
LOSS_TOLERANCE = 1e-5


def upcast_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels)


def sampled_errors(logits: Tensor, labels: Tensor, **options: bool) -> tuple[float, float]:
    """The largest relative error of a row's loss, and of an entry of its gradient, on sampled rows."""
    rows = len(logits)
    sample = torch.cat([torch.randint(rows, (SAMPLED_ROWS,)), torch.arange(rows)[-SAMPLED_ROWS:]])
    sample = sample.to(logits.device)
    exact_logits = logits.detach()[sample].cpu().double().requires_grad_()
    exact = functional.cross_entropy(exact_logits, labels[sample].cpu(), reduction="none")
    (d_exact,) = torch.autograd.grad(exact.sum(), exact_logits)
    losses = attnx.cross_entropy(logits, labels, reduction="none", **options)
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    loss_error = (losses.detach()[sample].cpu() - exact.detach()).abs() / exact.detach().clamp(min=1)
    gradient_error = (gradient[sample].cpu() - d_exact).abs() / d_exact.abs().clamp(min=1e-30)
    return float(loss_error.max()), float(gradient_error.max())


def measure(loss: Loss, logits: Tensor, labels: Tensor) -> tuple[float, float, int]:
    """The forward's time, the time with the backward, and the most bytes that both add."""

    def step() -> None:
        torch.autograd.grad(loss(logits, labels), logits)

    step()
    times, peak = samples_and_peak(step, logits.device, BUDGET_MS)
    return median_ms(lambda: loss(logits, labels), logits.device), statistics.median(times), peak


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=65536)
    parser.add_argument("--classes", type=int, default=50304)
    add_json_flag(parser)
    arguments = parser.parse_args(argv)
    if arguments.rows < 1 or arguments.classes < 2:
        parser.error("--rows must be at least 1 and --classes at least 2")
    device, shape = default_torch_device(), (arguments.rows, arguments.classes)
    torch.manual_seed(0)
    logits = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=3).requires_grad_()
    labels = torch.randint(arguments.classes, shape[:1], device=device)

    print(f"{shape[0]} x {shape[1]} bfloat16 logits on {probe(device)}")
    loss_error, gradient_error = sampled_errors(logits, labels)
    gradient_tolerance = torch.finfo(logits.dtype).eps
    is_right = loss_error <= LOSS_TOLERANCE and gradient_error <= gradient_tolerance
    print(
        f"Relative error against float64 on sampled rows, the last included: loss {loss_error:.1e} (limit "
        f"{LOSS_TOLERANCE:.0e}), gradient {gradient_error:.1e} (limit {gradient_tolerance:.1e}): "
        f"{'right' if is_right else 'WRONG'}\n",
        flush=True,
    )
    contestants: dict[str, Loss] = {
        "torch, upcast": upcast_loss,
        "attnx": attnx.cross_entropy,
        "attnx, in place": functools.partial(
            attnx.cross_entropy, inplace_backward=True
        ),  # last: spoils logits
    }
    results = {name: measure(loss, logits, labels) for name, loss in contestants.items()}
    figures = {
        name: {"forward_ms": forward, "step_ms": both, "peak_gib": peak / 2**30}
        for name, (forward, both, peak) in results.items()
    }
    save({"errors": {"loss": loss_error, "gradient": gradient_error}, "rows": figures}, arguments.json)
    baseline = results["torch, upcast"][1]
    rows = [
        [
            name,
            f"{forward:.2f}",
            f"{both:.2f}",
            f"{baseline / both:.2f}",
            f"{peak / 2**30:.2f}" if peak else "-",
        ]
        for name, (forward, both, peak) in results.items()
    ]
    print(format_table(["", "forward ms", "with backward ms", "speed-up", "extra GiB"], rows))
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
