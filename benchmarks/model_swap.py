"""Times whole models on their stock "sdpa" and after `attnx.enable`, taking turns."""

import copy
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import attnx
from attnx._core.text import format_table
from attnx._routing import router
from attnx._tools.bench.timing import free_memory, wall_ms
from benchmarks.model_cases import Case
from benchmarks.pool import Task, Worker, run_tasks, stop
from benchmarks.routes import routes_taken

Row = dict[str, Any]
Step = Callable[[], torch.Tensor]

SECONDS = 6.0
_GENERATION_FACTOR = 3  # its steps are long, and as noisy as the host
_FEWEST_ROUNDS = 6
_WANTED_MARGIN = 0.004
_TIMEOUT_S = 180.0  # besides the time for the rounds


def _steps(case: Case, device: torch.device) -> dict[str, Step]:
    """The step of the stock model, and of a copy on attnx that shares its weights."""
    stock = case.model(device)
    ours = attnx.enable(copy.deepcopy(stock, {id(x): x for x in stock.parameters()}))
    return {"sdpa": case.step(stock), "attnx": case.step(ours)}


def _in_clean_state(function: Callable[..., Row], *arguments: Any) -> Row:
    """Routes as a new process would, and afterwards leaves the GPU's memory to the other workers."""
    router.forget_builds()
    try:
        return function(*arguments)
    finally:
        gc.collect()
        free_memory()


def _warm_up(case: Case, device: torch.device) -> Row:
    for step in _steps(case.shallow(), device).values():
        step()
    return {}


def ratio_and_margin(stock_ms: Sequence[float], our_ms: Sequence[float]) -> tuple[float, float]:
    """The median of each round's ratio, and half the width of its 95% confidence interval."""
    ratios = [theirs / ours for theirs, ours in zip(stock_ms, our_ms, strict=True)]
    ratio = statistics.median(ratios)
    # The deviation is taken from the median one, which a stalled step does not move. A median's standard
    # error is 1.25 times a mean's.
    deviation = 1.48 * statistics.median(abs(x - ratio) for x in ratios)
    return ratio, 2 * 1.25 * deviation / math.sqrt(len(ratios))


def take_turns(time_ms: Callable[[str], float], seconds: float) -> dict[str, list[float]]:
    """Times "sdpa" and "attnx" in both orders, until the ratio is known well enough or the time is up."""
    times: dict[str, list[float]] = {"sdpa": [], "attnx": []}
    start = time.monotonic()
    while True:
        for name in ("sdpa", "attnx", "attnx", "sdpa"):
            times[name].append(time_ms(name))
        share_spent = (time.monotonic() - start) / seconds
        ratio, margin = ratio_and_margin(times["sdpa"], times["attnx"])
        is_known = share_spent >= 1 / 3 and margin <= _WANTED_MARGIN * ratio  # a few rounds agree by chance
        if len(times["sdpa"]) >= _FEWEST_ROUNDS and (share_spent >= 1 or is_known):
            return times


def compare(case: Case, device: torch.device, seconds: float) -> Row:
    """Times one case in this process."""
    steps, routes = _steps(case, device), {}
    for name, step in steps.items():
        with routes_taken() as routes[name]:
            if not step().isfinite().all():
                raise FloatingPointError(f"The loss on {name} is not finite.")
    if routes["sdpa"] or not routes["attnx"]:
        raise RuntimeError(
            f"Only the enabled model may call attnx, and it must, but the calls were {routes}."
        )
    gc.freeze()  # a collection of the models' own objects would stall a step
    try:
        times = take_turns(lambda name: wall_ms(steps[name], device), seconds)
    finally:
        gc.unfreeze()
    ratio, margin = ratio_and_margin(times["sdpa"], times["attnx"])
    medians = {f"{name}_ms": statistics.median(samples) for name, samples in times.items()}
    return medians | {"ratio": ratio, "margin": margin, "routes": routes["attnx"], "samples_ms": times}


def compare_all(cases: Mapping[str, Case], device: torch.device, seconds: float, jobs: int) -> Iterator[Row]:
    """A row for each case. The workers import and compile side by side, and are then timed one at a time."""
    timeout_s = _TIMEOUT_S + _GENERATION_FACTOR * seconds
    workers = [Worker(device, timeout_s) for _ in range(min(jobs, len(cases)))]

    def tasks(function: Callable[..., Row], chosen: Sequence[Case], *arguments: Any) -> Iterator[Task]:
        return (Task(0, functools.partial(_in_clean_state, function, x, device, *arguments)) for x in chosen)

    try:
        shares = {x: list(cases.values())[first :: len(workers)] for first, x in enumerate(workers)}
        for _ in run_tasks({worker: tasks(_warm_up, share) for worker, share in shares.items()}):
            pass
        for index, (name, case) in enumerate(cases.items()):
            queue = tasks(compare, [case], seconds * (_GENERATION_FACTOR if case.new_tokens else 1))
            for _, result in run_tasks({workers[index % len(workers)]: queue}):
                yield {"model": name} | result
    finally:
        stop(workers)


def cells(row: Row) -> list[str]:
    if "failed" in row:
        return [row["model"], "", "", "", "", f"failed: {' '.join(row['failed'].split())}"]
    times = (f"{row[field]:.1f}" for field in ("sdpa_ms", "attnx_ms"))
    ratio, rounds = f"{row['ratio']:.3f} +- {row['margin']:.3f}", len(row["samples_ms"]["sdpa"])
    return [row["model"], *times, ratio, str(rounds), ", ".join(row["routes"])]


def table(rows: Sequence[Row]) -> str:
    header = ["model", "stock ms", "attnx ms", "stock over attnx", "rounds", "routes"]
    return format_table(header, [cells(row) for row in rows])
