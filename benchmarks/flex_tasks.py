"""What a worker of benchmarks.flex does with one contestant on one workload: warm up, time and profile."""

import functools
import gc
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from attnx._tools.bench import timing
from benchmarks.flex_contestants import PEERS, Attend, attempts, our_block_mask
from benchmarks.flex_workloads import LONG_MASK, WORKLOADS, make_pattern, make_tensors
from benchmarks.routes import routes_taken

Entry = dict[str, Any]

_SKETCH_SIZE = 128
_PROFILED_RUNS = 3
_REST_S = 0.05  # a card at its power limit lowers its clock, which would slow the next contestant


class Pair(NamedTuple):
    workload: str
    contestant: str
    is_toy: bool
    device: torch.device


class _Warm(NamedTuple):
    passes: dict[str, timing.Function]  # those that are timed, with the main one last
    facts: Entry


def sketch(tensors: Sequence[Tensor]) -> list[float]:
    """A few sums of all the elements, with random signs that are the same in every process.

    Two sketches are about as far apart, relatively, as their tensors. So results can be compared across
    processes, and with those of an earlier run.
    """
    flat = torch.cat([x.detach().flatten() for x in tensors]).float()
    generator = torch.Generator(flat.device).manual_seed(1)
    flat *= torch.empty_like(flat).bernoulli_(generator=generator).mul_(2).sub_(1)
    padded = torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH_SIZE))
    return padded.view(_SKETCH_SIZE, -1).sum(1).tolist()


@functools.cache
def _warm(pair: Pair) -> _Warm:
    """Kept until the process ends. A worker that replaces a crashed one builds it again."""
    shape, device = WORKLOADS[pair.workload].sized(pair.is_toy), pair.device
    pattern = make_pattern(pair.workload, pair.is_toy, device)
    *operands, d_out = make_tensors(shape, device)
    has_backward = device.type == "cuda" or pair.contestant not in PEERS  # FlexAttention has none on a CPU
    leaves = [x.requires_grad_(has_backward) for x in (*operands, *pattern.learned)]

    def run_once(attend: Attend, remark: str) -> _Warm:
        forward = functools.partial(attend, *operands)

        def step() -> tuple[Tensor, ...]:
            out = forward()
            return out, *torch.autograd.grad(out, leaves, d_out)

        passes: dict[str, timing.Function] = {"forward": forward}
        if pair.workload == LONG_MASK:
            passes["create_block_mask"] = functools.partial(our_block_mask, pattern, shape, device)
        elif has_backward:
            passes["step"] = step
        with routes_taken() as routes:
            results = step() if "step" in passes else (forward(),)
        parts = {name: [x] for name, x in zip(("out", "d_query", "d_key", "d_value"), results, strict=False)}
        if results[4:]:  # as one, since the gradient of a term that a whole row shares is only rounding
            parts["d_learned"] = list(results[4:])
        sketches = {name: sketch(x) for name, x in parts.items() if pair.workload != LONG_MASK}
        return _Warm(passes, {"route": ", ".join(routes) or remark, "sketches": sketches})

    *earlier, (last_remark, last) = attempts(pair.contestant, pattern, shape, device).items()
    for remark, attend in earlier:
        try:
            return run_once(attend, remark)
        except Exception:  # the last attempt's error is the one to report
            continue
    return run_once(last, last_remark)


def warm_up(pair: Pair) -> Entry:
    """Compiles and runs the pair. Gives its route, sketches of its results, and the seconds that it took."""
    start = time.perf_counter()
    try:
        return _warm(pair).facts | {"warm_up_s": round(time.perf_counter() - start, 1)}
    finally:
        gc.collect()
        timing.free_memory()
        gc.freeze()  # a collection of all that the compilers leave behind would stall a timed call


def _then_free(task: Callable[..., Entry]) -> Callable[..., Entry]:
    @functools.wraps(task)
    def run(*arguments: Any) -> Entry:
        try:
            return task(*arguments)
        finally:
            timing.free_memory()

    return run


@_then_free
def sample(pair: Pair, budget_ms: float) -> Entry:
    """The times of each pass, and on a GPU the main pass's peak memory."""
    is_gpu, samples, peak = pair.device.type == "cuda", {}, 0
    for name, function in _warm(pair).passes.items():
        time.sleep(_REST_S * is_gpu)
        samples[name], peak = timing.samples_and_peak(function, pair.device, budget_ms)
    return {"samples": samples, "peak_mib": peak / 2**20 if is_gpu else None}


@_then_free
def kernel_times(pair: Pair) -> Entry:
    """The main pass's microseconds by GPU kernel, or on a CPU by operator."""
    *_, function = _warm(pair).passes.values()
    is_gpu = pair.device.type == "cuda"
    timing.wall_ms(function, pair.device)
    with profile(
        activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU], acc_events=True
    ) as p:
        for _ in range(_PROFILED_RUNS):
            timing.wall_ms(function, pair.device)
    totals = {
        event.key: event.self_device_time_total if is_gpu else event.self_cpu_time_total
        for event in p.key_averages()
        if (event.device_type == DeviceType.CUDA) == is_gpu
    }
    by_time = sorted(totals.items(), key=lambda item: -item[1])
    return {"kernels_us": {kernel: round(us / _PROFILED_RUNS, 1) for kernel, us in by_time if us > 0}}
