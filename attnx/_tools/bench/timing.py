"""Timers. On a GPU: CUDA events, with the L2 cache flushed before every run."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

Function = Callable[[], object]

BUDGET_MS = 70.0
_VERY_SLOW_MS = 500.0
_MOST_REPEATS = 200
_FLUSH_BYTES = 2**28
_COPY_BYTES = 2**29
_CALLS_PER_GRAPH = 10


@functools.cache
def _flush_buffer(device: torch.device) -> Tensor:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)


def free_memory() -> None:
    """Hand back to the GPU all that no tensor uses, for other processes to have."""
    _flush_buffer.cache_clear()
    torch.cuda.empty_cache()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def wall_ms(function: Function, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    function()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3


def _run_ms(function: Function, device: torch.device, repeats: int) -> list[float]:
    if device.type != "cuda":
        return [wall_ms(function, device) for _ in range(repeats)]
    flush = _flush_buffer(device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        flush.zero_()
        start.record()
        function()
        end.record()
    synchronize(device)
    return [start.elapsed_time(end) for start, end in events]


def samples_ms(function: Function, device: torch.device, budget_ms: float = BUDGET_MS) -> list[float]:
    """The times of about `budget_ms` worth of runs. The function must have been compiled already."""
    first = wall_ms(function, device)  # also pays for whatever memory is not in torch's pool yet
    if first > _VERY_SLOW_MS:
        return [first]
    estimate = wall_ms(lambda: _run_ms(function, device, 1), device)
    return _run_ms(function, device, max(2, min(_MOST_REPEATS, round(budget_ms / estimate))))


def median_ms(function: Function, device: torch.device, budget_ms: float = BUDGET_MS) -> float:
    """The median time of a call, not counting the first, which may compile."""
    function()
    return statistics.median(samples_ms(function, device, budget_ms))


def samples_and_peak(function: Function, device: torch.device, budget_ms: float) -> tuple[list[float], int]:
    """`samples_ms`, and on a GPU the most bytes held at once above those held before."""
    if device.type != "cuda":
        return samples_ms(function, device, budget_ms), 0
    _flush_buffer(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return samples_ms(function, device, budget_ms), torch.cuda.max_memory_allocated(device) - before


def graph_ms(function: Function, device: torch.device, budget_ms: float = BUDGET_MS) -> float:
    """The time of one call among several in a CUDA graph, which leaves out the host and the launch."""
    stream = torch.cuda.Stream(device)
    synchronize(device)
    with torch.cuda.stream(stream):
        function()  # libraries set up their state for a new stream here, which a capture would forbid
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(_CALLS_PER_GRAPH):
            function()
    return median_ms(graph.replay, device, budget_ms) / _CALLS_PER_GRAPH


def copy_bandwidth(device: torch.device) -> float:
    """The bytes read and written per second by a large copy on the GPU."""
    source, target = torch.zeros(2, _COPY_BYTES // 4, device=device)
    # The driver's copy and a kernel's differ in speed, and the faster one is the standard to meet.
    copies = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return 2 * _COPY_BYTES / (min(graph_ms(copy, device) for copy in copies) / 1e3)
