"""Runs a worker process for each workload: all warm up at once, and then one at a time is timed."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

import torch

from attnx._tools.bench.memory import GIB, total_bytes
from attnx._tools.bench.worker import Assignment, Message, work

_GPU_BYTES_PER_WORKER = 3 * GIB  # a CUDA context, the inputs, and a step in linear memory
_HOST_BYTES_PER_WORKER = 3 * GIB
_SHARE_FOR_QUADRATIC = 0.25  # of the GPU's memory, for all the dense masks that are in use at once


def _gpu_bytes(device: torch.device) -> int:
    return (total_bytes(device) or 0) if device.type == "cuda" else 0


def default_workers(device: torch.device) -> int:
    host_bytes = total_bytes(torch.device("cpu"))
    if device.type != "cuda" or host_bytes is None:
        return 1
    limits = (_gpu_bytes(device) // _GPU_BYTES_PER_WORKER, host_bytes // _HOST_BYTES_PER_WORKER)
    return max(1, min(*limits, 2 * (os.cpu_count() or 1)))


def process_context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    # Slow imports that every worker needs. They start no CUDA context, so forking after them is safe.
    context.set_forkserver_preload(["torch", "torch.fx.experimental.symbolic_shapes"])
    return context


class _Worker:
    """The runner's side of a worker. It outlives the process, which is replaced if it crashes."""

    def __init__(self, job: Assignment) -> None:
        self.job = job
        self.result: dict[str, Any] = {"contestants": {}}
        self.start()

    def start(self) -> None:
        context = process_context()
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(self.job, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.waits_after: Message | None = None  # None while it works
        self.busy_with: str | None = None
        self.memory = 0  # asked for, or held
        self.last_heard = time.monotonic()

    def go_ahead(self) -> None:
        self.waits_after, self.last_heard = None, time.monotonic()
        try:
            self.connection.send(None)
        except OSError:
            self.recover("was ended while it waited")

    def listen(self) -> None:
        try:
            message, value = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(10)
            self.recover(f"crashed with exit code {self.process.exitcode}")
            return
        self.last_heard = time.monotonic()
        if message is Message.BUSY:
            self.busy_with = value
        elif message is Message.ENTRY:
            self.result["contestants"].setdefault(value[0], {}).update(value[1])
        elif message is Message.FACTS:
            self.result.update(value)
        elif message is Message.FREED_MEMORY:
            self.memory = 0
        else:
            self.waits_after, self.memory = message, value or 0

    def recover(self, event: str) -> None:
        """Record the end of the process, and go on without the contestant that caused it."""
        self.process.kill()
        self.process.join()
        self.connection.close()
        if self.busy_with is None:
            self.result["failed"] = f"the worker {event}"
            self.waits_after, self.memory = Message.DONE, 0
            return
        entry = self.result["contestants"][self.busy_with]
        if "graph_failed" not in entry and "chain_failed" not in entry:
            entry.setdefault("failed", f"its worker {event}")
        self.job = self.job._replace(excluded=self.job.excluded | {self.busy_with})
        self.start()


def _run_until_all_wait(
    workers: list[_Worker], memory: float, timeout_s: float, on_change: Callable[[], None]
) -> None:
    while True:
        for worker in workers:
            held = sum(other.memory for other in workers if other.waits_after is None)
            if worker.waits_after is Message.NEEDS_MEMORY and (held == 0 or held + worker.memory <= memory):
                worker.go_ahead()
        on_change()
        working = [worker for worker in workers if worker.waits_after is None]
        if not working:
            return
        have_news = wait([worker.connection for worker in working], timeout=min(1.0, timeout_s))
        for worker in working:
            if worker.connection in have_news:
                worker.listen()
            elif time.monotonic() - worker.last_heard > timeout_s:
                worker.recover(f"was stopped after {timeout_s:g} s without progress")


def _run_together(
    jobs: Sequence[Assignment], timeout_s: float, progress: Any
) -> Iterator[tuple[Assignment, dict[str, Any]]]:
    memory = _SHARE_FOR_QUADRATIC * _gpu_bytes(jobs[0].device)
    workers, stages_before = [_Worker(job) for job in jobs], progress.n

    def show_progress() -> None:
        stages: dict[Message | None, int] = {Message.WARM: 1, Message.DONE: 2}
        reached = sum(stages.get(worker.waits_after, int(worker is timed)) for worker in workers)
        progress.set_description(f"timing {timed.job.workload.name}" if timed else "compiling", refresh=False)
        progress.update(stages_before + reached - progress.n)

    try:
        timed = None
        _run_until_all_wait(workers, memory, timeout_s, show_progress)
        for timed in workers:
            while timed.waits_after is not Message.DONE:
                timed.go_ahead()
                _run_until_all_wait(workers, memory, timeout_s, show_progress)
            yield timed.job, timed.result
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
            worker.connection.close()


def run_jobs(
    jobs: Sequence[Assignment], workers: int, timeout_s: float
) -> Iterator[tuple[Assignment, dict[str, Any]]]:
    """Each job with its measurements, as soon as they are made."""
    from tqdm import tqdm

    bar = "{desc:<24}{percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=2 * len(jobs), disable=None, leave=False, miniters=0, bar_format=bar) as progress:
        for first in range(0, len(jobs), workers):
            yield from _run_together(jobs[first : first + workers], timeout_s, progress)
