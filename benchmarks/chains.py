"""Times many calls quickly, each in a chain of layers, through torch's SDPA and through attnx.

    rows = measure(SETS["swap"], Settings(torch.device("cuda", 0), also=("triton.portable",)))

Call it under `if __name__ == "__main__":`, since the worker processes import the main module.
"""

import contextlib
import functools
import gc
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
_MOST_IDLE_BYTES = 2**30  # that a worker keeps between rows
Prepare = Callable[[Inputs], TimedPasses]


class Settings(NamedTuple):
    device: torch.device
    also: Sequence[str] = ()  # backends to force, where they fit
    kernels: bool = False  # whether to add each contestant's time by kernel
    jobs: int = 15  # processes that compile side by side, and then time their rows in turn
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
    pool = [
        Worker(settings.device, settings.timeout_s) for _ in range(max(min(settings.jobs, len(workloads)), 1))
    ]
    try:
        # No disk cache keeps what cuDNN builds, so each row is timed by the process that warmed it up.
        owners = (
            _warm_up(workloads, settings, pool)
            if settings.jobs
            else dict.fromkeys(range(len(workloads)), pool[0])
        )

        def results(function: Callable[..., Row]) -> Iterator[tuple[int, Row]]:
            for task in _tasks(function, workloads, settings):
                yield from run_tasks({owners[task.row]: iter([task])})

        with _stage(f"Timing {len(workloads)} calls"):
            for index, result in results(time_row):
                rows.append(_described(workloads[index]) | result)
                on_change(rows)
        if settings.kernels:  # last, since a process that has profiled launches its kernels more slowly
            with _stage("Profiling"):
                for index, result in results(profile_row):
                    rows[index]["kernels"] = result
                    on_change(rows)
    finally:
        stop(pool)
    return rows


def _tasks(function: Callable[..., Row], workloads: Sequence[Workload], *arguments: Any) -> Iterator[Task]:
    return (
        Task(index, functools.partial(_then_free, function, w, *arguments))
        for index, w in enumerate(workloads)
    )


def _then_free(function: Callable[..., Row], *arguments: Any) -> Row:
    try:
        return function(*arguments)
    finally:
        if torch.cuda.memory_reserved() > _MOST_IDLE_BYTES:
            gc.collect()
            timing.free_memory()


@contextlib.contextmanager
def _stage(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{name} took {time.perf_counter() - start:.1f} s.", file=sys.stderr, flush=True)


def _described(w: Workload) -> Row:
    fields = vars(w) | {"dtype": dtype_name(w.dtype), "mask_form": w.mask_form.name}
    return {"name": w.name, "description": str(w), "workload": fields, "contestants": {}}


def _warm_up(workloads: Sequence[Workload], settings: Settings, pool: Sequence[Worker]) -> dict[int, Worker]:
    """Runs a step of each row in the pool, and says which worker took which."""
    tasks, owners = _tasks(_step_once, workloads, settings), {}

    def taken_by(worker: Worker) -> Iterator[Task]:
        for task in tasks:
            owners[task.row] = worker
            yield task

    with _stage(f"Compiling in {len(pool)} processes"):
        for _ in run_tasks({worker: taken_by(worker) for worker in pool}):
            pass
    return owners


def _step_once(workload: Workload, settings: Settings) -> Row:
    router.forget_builds()
    inputs = make_inputs(workload, settings.device)
    for prepare in settings.contestants().values():
        with contextlib.suppress(Exception):  # `time_row` meets it again, and reports it
            prepare(inputs).step()
    SampledReference(inputs)  # loads torch's kernels for the check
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
