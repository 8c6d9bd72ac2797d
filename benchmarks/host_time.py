"""The host time of tiny attention calls: repeated, at a new length, and through the compiled operator.

python -m benchmarks.host_time
"""

import argparse
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import attnx
from attnx._core.call import Call
from attnx._core.device import default_torch_device
from attnx._core.dropout import with_dropout_seeds
from attnx._core.text import format_table
from attnx._routing import announcing, router
from attnx._runtime import ops, prepared, schemas, shortcuts
from attnx._tools.bench.timing import synchronize
from attnx._torch.private import torch_attention
from benchmarks.tables import add_json_flag, save

Function = Callable[[], object]

HEADS, SIZE = 2, 64
BURST = 20  # few enough launches that the GPU's queue never fills and makes the host wait


class Scenario(NamedTuple):
    name: str
    attend: Callable[..., Any]
    arguments: Callable[[int], tuple[Any, ...]]  # for a length
    options: dict[str, Any]
    torch_options: dict[str, Any] | None = None  # of torch's nearest call, if it has one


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


def scenarios(device: torch.device, trains: bool) -> Iterator[Scenario]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    slopes = attnx.alibi_slopes(HEADS, device=device)

    def floats(*shape: int) -> Tensor:
        return torch.randn(*shape, SIZE, dtype=dtype, device=device, requires_grad=trains)

    def square(length: int) -> tuple[Tensor, ...]:
        return tuple(floats(1, HEADS, length) for _ in range(3))

    def decoding(length: int) -> tuple[Tensor, ...]:
        return floats(1, HEADS, 1), floats(1, HEADS, length), floats(1, HEADS, length)

    def packed(length: int) -> tuple[Any, ...]:
        offsets = torch.tensor([0, length // 2, length], dtype=torch.int32, device=device)
        return *(floats(length, HEADS) for _ in range(3)), offsets, offsets, length, length

    dense, extras = (
        attnx.scaled_dot_product_attention,
        {"alibi_slopes": slopes, "window": (4, 0), "dropout_p": 0.1},
    )
    for backend in (None, "triton.portable", "triton.hopper") if device.type == "cuda" else (None,):
        if backend == "triton.hopper" and torch.cuda.get_device_capability(device) != (9, 0):
            continue
        suffix = "" if backend is None else ", forced"
        yield Scenario(f"plain{suffix}", dense, square, {"backend": backend}, {})
        if not trains:
            yield Scenario(f"decoding{suffix}", dense, decoding, {"backend": backend}, {})
    yield Scenario("ALiBi, window, dropout", dense, square, extras)
    yield Scenario("packed", attnx.varlen_attention, packed, {"is_causal": True})


def routed_call(function: Function) -> announcing.RoutedCall:
    seen: list[announcing.RoutedCall] = []
    with mock.patch.object(announcing, "observers", [seen.append]):
        function()
    return seen[0]


def over_lengths(calls: list[Function], forget: bool) -> Function:
    """A function that makes the calls in turn. With `forget`, no length has been seen before.

    Either way it goes through the same lengths, so that the kernels and the allocator have the same work.
    """
    upcoming = itertools.cycle(enumerate(calls))

    def next_call() -> None:
        index, call = next(upcoming)
        if index == 0 and forget:  # the call that starts a burst is not timed
            prepared.by_sizes.clear()
            shortcuts.by_key.clear()
        elif index == 0:
            for other in calls:
                other()
        call()

    return next_call


def added(times: list[float], baseline: list[float]) -> list[float]:
    """The quartiles of the differences."""
    return statistics.quantiles([a - b for a, b in zip(times, baseline, strict=True)], n=4)


def measure(scenario: Scenario, device: torch.device, rounds: int) -> dict[str, Any]:
    first = 128 if device.type == "cuda" else 8

    def at(length: int) -> Function:
        return functools.partial(scenario.attend, *scenario.arguments(length), **scenario.options)

    for length in range(router.MAX_SHAPE_BUILDS):  # as after the first steps of a run with changing lengths
        at(first + BURST + 1 + length)()
    calls = [at(first + step) for step in range(BURST + 1)]
    seen, unseen = bursts_us([over_lengths(calls, False), over_lengths(calls, True)], device, rounds)

    ours = calls[0]
    backend, _, _, call, wanted = routed_call(ours)
    # A graph draws the dropout mask itself, and runs the operator without autograd.
    untracked = Call._make(x.detach() if isinstance(x, Tensor) else x for x in with_dropout_seeds(call))
    arguments = schemas.pack_named(untracked, schemas.gradient_bits(wanted))
    functions = [ours, functools.partial(ops.attention, *arguments)]
    if scenario.torch_options is not None:
        functions.append(
            functools.partial(torch_attention, *scenario.arguments(first), **scenario.torch_options)
        )
    whole, operator, *native = bursts_us(functions, device, rounds)
    return {
        "backend": backend.name,
        "us": statistics.median(whole),
        "torch_us": statistics.median(native[0]) if native else None,
        "new_length_us": added(unseen, seen),
        "operator_us": added(operator, whole),
    }


def cells(row: dict[str, Any]) -> list[str]:
    medians = ("" if us is None else f"{us:.1f}" for us in (row["us"], row["torch_us"]))
    additions = ("{1:.1f} ({0:.1f} to {2:.1f})".format(*row[x]) for x in ("new_length_us", "operator_us"))
    return [row["call"], "yes" if row["trains"] else "no", row["backend"], *medians, *additions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help=f"bursts of {BURST} calls; at least 2")
    add_json_flag(parser)
    options = parser.parse_args()
    rounds, device = max(2, options.rounds), default_torch_device()
    gc.disable()
    rows = [
        {"call": scenario.name, "trains": trains, **measure(scenario, device, rounds)}
        for trains in (False, True)
        for scenario in scenarios(device, trains)
    ]
    save(rows, options.json)
    header = ["call", "grad", "backend", "attnx's\ncall", "torch's\ncall"]
    print(
        f"Microseconds of host time for a forward call on {device}: medians (quartiles) of {rounds} bursts.\n"
    )
    print(format_table([*header, "a new length\nadds", "the operator\nadds"], list(map(cells, rows))))


if __name__ == "__main__":
    main()
