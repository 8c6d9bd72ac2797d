"""Times many calls quickly, each in a chain of layers, through torch's SDPA and through attnx.

    rows = measure(SETS["swap"], Settings(torch.device("cuda", 0), also=("triton.portable",)))

Call it under `if __name__ == "__main__":`, since the worker processes import the main module.
"""

import contextlib
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import attnx
from attnx._core.spec import dtype_name
from attnx._routing import router
from attnx._tools.bench import chain, timing
from attnx._tools.bench.contestant import TimedPasses
from attnx._tools.bench.inputs import Inputs, make_inputs
from attnx._tools.bench.ours import UNFORCED, attnx_passes, forced_name, unforced_passes
from attnx._tools.bench.reference import SampledReference, WrongResult
from attnx._tools.bench.torch_peers import SDPA, sdpa_passes
from attnx._tools.bench.workloads import Workload
from benchmarks.pool import Task, Worker, describe_error, run_tasks, stop
from benchmarks.routes import routes_taken

Row = dict[str, Any]
Prepare = Callable[[Inputs], TimedPasses]


class Settings(NamedTuple):
    device: torch.device
    also: Sequence[str] = ()  # backends to force, where they fit
    kernels: bool = False  # whether to add each contestant's time by kernel
    jobs: int = 15  # processes that fill Triton's disk cache beforehand
    budget_ms: float = 40.0  # for each contestant in each row
    timeout_s: float = 90.0  # for each row

    def contestants(self) -> dict[str, Prepare]:
        forced = {forced_name(name): functools.partial(attnx_passes, backend=name) for name in self.also}
        return {SDPA: sdpa_passes, UNFORCED: unforced_passes, **forced}


def measure(
    workloads: Sequence[Workload],
    settings: Settings,
    on_change: Callable[[list[Row]], None] = lambda rows: None,
) -> list[Row]:
    """A row for each workload: its description, and what `time_row` gives or why that "failed".

    `on_change` is given the rows so far, after each.
    """
    rows: list[Row] = []
    timer = Worker(settings.device, settings.timeout_s)
    try:
        _warm_up(workloads, settings, timer)
        with _stage(f"Timing {len(workloads)} calls"):
            for index, result in run_tasks({timer: _tasks(time_row, workloads, settings)}):
                rows.append(_described(workloads[index]) | result)
                on_change(rows)
        if settings.kernels:  # last, since a process that has profiled launches its kernels more slowly
            with _stage("Profiling"):
                for index, result in run_tasks({timer: _tasks(profile_row, workloads, settings)}):
                    rows[index]["kernels"] = result
                    on_change(rows)
    finally:
        stop([timer])
    return rows


def _tasks(function: Callable[..., Row], workloads: Sequence[Workload], *arguments: Any) -> Iterator[Task]:
    return (Task(index, functools.partial(function, w, *arguments)) for index, w in enumerate(workloads))


@contextlib.contextmanager
def _stage(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{name} took {time.perf_counter() - start:.1f} s.", file=sys.stderr, flush=True)


def _described(w: Workload) -> Row:
    fields = vars(w) | {"dtype": dtype_name(w.dtype), "mask_form": w.mask_form.name}
    return {"name": w.name, "description": str(w), "workload": fields, "contestants": {}}


def _warm_up(workloads: Sequence[Workload], settings: Settings, timer: Worker) -> None:
    """Compiles attnx's kernels in a pool. Meanwhile the timer has cuDNN build, which no disk cache keeps."""
    pool = [Worker(settings.device, settings.timeout_s) for _ in range(min(settings.jobs, len(workloads)))]
    if not pool:
        return
    ours = [name for name in settings.contestants() if name != SDPA]
    queues = dict.fromkeys(pool, _tasks(_step_once, workloads, settings, ours))
    queues[timer] = itertools.takewhile(
        lambda _: any(worker.task for worker in pool), _tasks(_step_once, workloads, settings, [SDPA])
    )
    with _stage(f"Compiling in {len(pool)} processes"):
        try:
            for _ in run_tasks(queues):
                pass
        finally:
            stop(pool)


def _step_once(workload: Workload, settings: Settings, names: Sequence[str]) -> Row:
    router.forget_builds()
    timing.free_memory()
    inputs = make_inputs(workload, settings.device)
    for name in names:
        with contextlib.suppress(Exception):  # `time_row` meets it again, and reports it
            settings.contestants()[name](inputs).step()
    return {}


def _checked(prepare: Prepare, inputs: Inputs, reference: SampledReference) -> Row:
    """The contestant's entry after one step: its route, and its error or what went amiss."""
    entry: Row = {}
    try:
        with routes_taken() as routes:
            entry["relative_error"] = reference.check(prepare(inputs).output_and_query_gradient())
    except WrongResult as error:
        entry["wrong"] = str(error)
    except Exception as error:
        is_refusal = isinstance(error, attnx.UnsupportedError) and prepare is not unforced_passes
        entry["refused" if is_refusal else "failed"] = describe_error(error)
    return entry | ({"route": ", ".join(routes)} if routes else {})


def time_row(workload: Workload, settings: Settings) -> Row:
    """Checks and times one call in this process, routed as in a new one.

    The result has each contestant's entry, with its median "us" for a layer, and SDPA's time over attnx's as
    "ratio". A wrong result is timed too, and marked: torch's own kernels have faults.
    """
    router.forget_builds()
    inputs, contestants = make_inputs(workload, settings.device), settings.contestants()
    reference = SampledReference(inputs)
    entries = {name: _checked(prepare, inputs, reference) for name, prepare in contestants.items()}
    chains: dict[str, chain.Chain] = {}
    layers: list[Inputs] = []

    def sample_us(name: str) -> float | None:
        try:
            if not layers:
                layers.extend(chain.layer_inputs(inputs))
            if name not in chains:
                chains[name] = chain.Chain(contestants[name], layers)
            return chains[name].layer_us()
        except Exception as error:
            entries[name]["failed"] = describe_error(error)
            return None

    running = [name for name, entry in entries.items() if not entry.keys() & {"failed", "refused"}]
    for name, times in chain.take_turns(running, sample_us, settings.budget_ms).items():
        entries[name] |= {"us": statistics.median(times), "least_us": min(times), "rounds": len(times)}
    row: Row = {"route": entries[UNFORCED].get("route"), "contestants": entries}
    if "us" in entries[SDPA] and "us" in entries[UNFORCED]:
        row["ratio"] = entries[SDPA]["us"] / entries[UNFORCED]["us"]
    return row


def profile_row(workload: Workload, settings: Settings) -> Row:
    """For each contestant that runs, a layer's microseconds by GPU kernel, or on a CPU by operator."""
    router.forget_builds()
    layers = chain.layer_inputs(make_inputs(workload, settings.device))
    is_gpu = settings.device.type == "cuda"
    activity = ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU
    found = {}
    for name, prepare in settings.contestants().items():
        try:
            prepare(layers[0]).step()
        except Exception:  # `time_row` has reported it
            continue
        run = chain.Chain(prepare, layers).run
        timing.synchronize(settings.device)
        with profile(activities=[activity], acc_events=True) as profiler:
            timing.wall_ms(run, settings.device)
        totals = {
            event.key: event.self_device_time_total if is_gpu else event.self_cpu_time_total
            for event in profiler.key_averages()
            if (event.device_type == DeviceType.CUDA) == is_gpu
        }
        by_time = sorted(totals.items(), key=lambda pair: -pair[1])
        found[name] = {kernel: round(us / len(layers), 2) for kernel, us in by_time if us > 0}
    return found
