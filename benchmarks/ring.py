"""The cost of cutting a causal training step into a ring, with every rank run in turn on one device.

    python -m benchmarks.ring [--length 131072] [--ranks 8] [--layout zigzag] [--backend triton]

The ring's own code runs, but its messages change hands without a copy, so this measures compute alone.
Exits with 1 if the result is wrong or, on a GPU, if a target is missed. A CPU gets a toy size.
"""

import argparse
import statistics
import sys
from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import attnx
from attnx._core.call import Call, Forced
from attnx._routing.forcing import forced_by
from attnx._tools.bench.timing import wall_ms
from attnx.distributed._layout import Layout
from attnx.distributed._ring import plan_ring, run_ring
from attnx.distributed._transport import Arrival
from benchmarks.tables import add_json_flag, save

MOST_TOTAL, MOST_IMBALANCE = 1.2, 1.1
# Both results are rounded to the inputs' dtype, and the ring's parts once before that.
MOST_ERROR_EPS = {torch.bfloat16: 2, torch.float32: 32}
# Rank 0 gets what the last rank sent a round earlier. So the first round brings it the keys, the second
# the gradients from right outputs, and from the third on every message is what a real ring would carry.
SETTLING_ROUNDS = 2
RESULTS = ("out", "query", "key", "value")


class Relay:
    """A place in a ring whose ranks take turns. They share a queue, which each empties as it refills it."""

    def __init__(self, rank: int, size: int, queue: deque[Sequence[Tensor]]) -> None:
        self.rank, self.size, self.queue = rank, size, queue
        self.waiting = len(queue)

    def pass_on(self, tensors: Sequence[Tensor]) -> Arrival:
        received = self.queue.popleft() if self.waiting else [torch.zeros_like(x) for x in tensors]
        self.queue.append(tensors)
        return lambda: received


class Simulation:
    """A training step of `call`, which holds the whole sequence, on each rank of a ring."""

    def __init__(self, call: Call, d_out: Tensor, layout: Layout, forced: Forced) -> None:
        self.layout, self.forced = layout, forced
        self.calls = [_slice_of(call, layout, rank) for rank in range(layout.ranks)]
        self.d_outs = [layout.take(d_out, 2, rank) for rank in range(layout.ranks)]
        self.queue: deque[Sequence[Tensor]] = deque()
        self.results: dict[int, dict[str, Tensor]] = {}
        self.backends: set[str] = set()

    def run_rank(self, rank: int) -> None:
        call = self.calls[rank]
        if call.dropout_p:
            torch.manual_seed(0)
        planned, plan = plan_ring(
            call._replace(forced=self.forced), Relay(rank, self.layout.ranks, self.queue), self.layout
        )
        self.results[rank] = training_step(call, run_ring(planned, plan), self.d_outs[rank])
        self.backends.update(backend.name for step in plan.steps for _, backend in step)

    def run_rounds(self, count: int) -> None:
        for rank in list(range(self.layout.ranks)) * count:
            self.run_rank(rank)

    def result(self, name: str) -> Tensor:
        parts = [self.results[rank][name] for rank in range(self.layout.ranks)]
        return self.layout.join(parts, 2) if name in RESULTS else torch.stack(parts).sum(0)


def _slice_of(call: Call, layout: Layout, rank: int) -> Call:
    query, key, value = (layout.take(x.detach(), 2, rank).requires_grad_(x.requires_grad) for x in call[:3])
    mask = None if call.attn_mask is None else layout.take(call.attn_mask, 3, rank)
    return call._replace(query=query, key=key, value=value, attn_mask=mask)


def training_step(call: Call, out: Tensor, d_out: Tensor) -> dict[str, Tensor]:
    inputs = {name: x for name, x in call._asdict().items() if isinstance(x, Tensor) and x.requires_grad}
    gradients = torch.autograd.grad(out, list(inputs.values()), d_out)
    return {"out": out.detach(), **dict(zip(inputs, gradients, strict=True))}


def worst_error(found: Tensor, expected: Tensor, chunks: int) -> float:
    """The relative error of the worst chunk, since early rows are far larger than late ones."""
    pairs = zip(found.chunk(chunks, 2), expected.chunk(chunks, 2), strict=True)
    return float(torch.stack([(a.float() - b).norm() / b.float().norm() for a, b in pairs]).max())


def parse(arguments: Sequence[str] | None, is_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time each rank of a causal ring in turn on one device.")
    parser.add_argument("--length", type=int, default=2**17 if is_gpu else 512)
    parser.add_argument("--heads", type=int, default=16 if is_gpu else 2)
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--layout", choices=("zigzag", "contiguous"), default="zigzag")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, of which the median counts")
    parser.add_argument("--backend")
    add_json_flag(parser)
    options = parser.parse_args(arguments)
    if min(options.length, options.heads, options.head_size, options.ranks, options.rounds) < 1:
        parser.error("sizes and counts must be at least 1")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    is_gpu = torch.cuda.is_available()
    options = parse(arguments, is_gpu)
    device, dtype = (torch.device("cuda"), torch.bfloat16) if is_gpu else (torch.device("cpu"), torch.float32)
    layout, shape = (
        Layout(options.layout, options.ranks),
        [1, options.heads, options.length, options.head_size],
    )
    layout.check_whole(options.length)
    torch.manual_seed(0)
    query, key, value, d_out = (torch.randn(shape, dtype=dtype, device=device) for _ in range(4))
    operands = [x.requires_grad_() for x in (query, key, value)]
    call = Call(query, key, value, options.head_size**-0.5, is_causal=True)
    settings = {"is_causal": True, "backend": options.backend}

    def single_step() -> dict[str, Tensor]:
        return training_step(call, attnx.scaled_dot_product_attention(*operands, **settings), d_out)

    expected = single_step()
    ring = Simulation(call, d_out, layout, forced_by(options.backend))
    ring.run_rounds(SETTLING_ROUNDS)
    # In alternation, so that the single call and the ranks meet the same clock speeds.
    steps = [single_step, *(partial(ring.run_rank, rank) for rank in range(layout.ranks))]
    rounds = [[wall_ms(step, device) for step in steps] for _ in range(options.rounds)]
    single, *ranks = map(statistics.median, zip(*rounds, strict=True))
    errors = {name: worst_error(ring.result(name), expected[name], layout.ranks) for name in RESULTS}
    save({"single_ms": single, "ranks_ms": ranks, "errors": errors}, options.json)

    card = torch.cuda.get_device_name() if is_gpu else "CPU"
    print(f"{shape} {dtype}, causal, {layout.name}, forward and backward; {card}, torch {torch.__version__}")
    print(f"single call: {single:.2f} ms on {attnx.explain(*operands, **settings).backend}")
    print(f"ring: {sum(ranks):.2f} ms on {', '.join(sorted(ring.backends))}")
    meets_targets = report_times(single, ranks)
    is_right = report_errors(errors, MOST_ERROR_EPS[dtype] * torch.finfo(dtype).eps)
    return int(not is_right or (is_gpu and not meets_targets))


def report_times(single: float, ranks: list[float]) -> bool:
    for rank, milliseconds in enumerate(ranks):
        print(f"  rank {rank}: {milliseconds:.2f} ms")
    total, imbalance = sum(ranks) / single, max(ranks) / statistics.fmean(ranks)
    print(f"sum over the single call: {total:.3f} (target on a GPU: at most {MOST_TOTAL})")
    print(f"slowest over the mean: {imbalance:.3f} (target on a GPU: at most {MOST_IMBALANCE})")
    return total <= MOST_TOTAL and imbalance <= MOST_IMBALANCE


def report_errors(errors: dict[str, float], allowed: float) -> bool:
    is_right = all(error <= allowed for error in errors.values())
    listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"relative error: {listed}; allowed {allowed:.1e}: {'right' if is_right else 'WRONG'}")
    return is_right


if __name__ == "__main__":
    sys.exit(main())
