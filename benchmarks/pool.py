"""Worker processes that run one task after another, and are replaced if a task brings one down."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from attnx._tools.bench.runner import process_context
from attnx._tools.bench.timing import synchronize

_LONGEST_FAILURE = 600


class Task(NamedTuple):
    row: int
    run: Callable[[], dict[str, Any]]  # it must pickle


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:_LONGEST_FAILURE]


def _serve(device: torch.device, parent: Connection) -> None:
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            run = parent.recv()
            try:
                result = run()
            except Exception as error:
                result = {"failed": describe_error(error)}
            try:
                synchronize(device)
            except RuntimeError as error:  # after an illegal access the process cannot use the GPU again
                parent.send(({"failed": describe_error(error)} | result, False))
                return
            parent.send((result, True))


class Worker:
    """It starts its process when it is given a task and has none."""

    def __init__(self, device: torch.device, timeout_s: float) -> None:
        self._device, self._timeout_s = device, timeout_s
        self.process: Any = None
        self.task: Task | None = None

    def begin(self, task: Task) -> None:
        if self.process is None:
            context = process_context()
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(self._device, theirs), daemon=True)
            self.process.start()
            theirs.close()
        self.task, self._deadline = task, time.monotonic() + self._timeout_s
        with contextlib.suppress(OSError):  # `result` finds that the process has ended
            self.connection.send(task.run)

    def result(self) -> dict[str, Any] | None:
        """What the task gave, or why it failed. None while it runs."""
        if self.connection.poll():
            try:
                result, can_go_on = self.connection.recv()
            except (EOFError, OSError):
                self.process.join(10)
                result, can_go_on = {"failed": f"crashed with exit code {self.process.exitcode}"}, False
        elif time.monotonic() > self._deadline:
            result, can_go_on = {"failed": f"was stopped after {self._timeout_s:g} s"}, False
        else:
            return None
        self.task = None
        if not can_go_on:
            stop([self])
        return result


def stop(workers: Iterable[Worker]) -> None:
    running = [worker for worker in workers if worker.process is not None]
    for worker in running:
        worker.process.kill()
    for worker in running:
        worker.process.join()
        worker.connection.close()
        worker.process = worker.task = None


def run_tasks(queues: Mapping[Worker, Iterator[Task]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each task's row and result, as it ends. Workers may share a queue."""
    ended: Sequence[tuple[int, dict[str, Any]]] = ()
    while True:
        for worker, queue in queues.items():
            if worker.task is None and (task := next(queue, None)):
                worker.begin(task)
        yield from ended  # only now, so that no worker waits for the caller
        busy = {worker: worker.task.row for worker in queues if worker.task is not None}
        if not busy:
            return
        wait([worker.connection for worker in busy], timeout=1.0)
        ended = [(row, result) for worker, row in busy.items() if (result := worker.result()) is not None]
