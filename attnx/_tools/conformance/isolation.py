"""Runs a backend's cases in a process of their own, so that a crash or a hang costs one case."""

import multiprocessing
import os
import pkgutil
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import torch

from attnx._core.backend import Backend, Installation
from attnx._core.device import probe
from attnx._routing import registry
from attnx._tools.conformance.case import Case
from attnx._tools.conformance.checking import check_problem
from attnx._tools.conformance.inputs import build
from attnx._tools.conformance.tolerance import MismatchError

Status = Literal["passed", "refused", "wrong", "error", "crashed", "hung", "not run"]

# Each costs a new process, and a hang the whole timeout as well.
MAX_LOST_PROCESSES = 5
_START_SECONDS = 120  # on top of the timeout, for importing torch and the backend's library
_EXIT_SECONDS = 10


class Outcome(NamedTuple):
    case: str
    status: Status
    detail: str = ""
    features: tuple[str, ...] = ()

    @property
    def is_failure(self) -> bool:
        return self.status not in ("passed", "refused")


@dataclass
class Findings:
    """What became of one backend."""

    version: str | None = None
    absence: str | None = None  # why it is missing or does not load
    outcomes: list[Outcome] = field(default_factory=list)


class _LostError(Exception):
    """The worker died or fell silent."""

    def __init__(self, status: Status, detail: str) -> None:
        self.status, self.detail = status, detail


class _Worker:
    def __init__(self, backend: Backend, cases: Sequence[Case], device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")  # a forked process cannot use the GPU
        self._pipe, sender = context.Pipe(duplex=False)
        origin = f"{type(backend).__module__}:{type(backend).__qualname__}"
        self._process = context.Process(target=_work, args=(sender, backend.name, origin, cases, device))
        self._process.start()
        sender.close()

    def receive(self, seconds: float) -> Any:
        if not self._pipe.poll(seconds):
            raise _LostError("hung", f"no answer in {seconds:g} s")
        try:
            return self._pipe.recv()
        except EOFError:
            self._process.join(_EXIT_SECONDS)
            code = self._process.exitcode
            cause = signal.strsignal(-code) if code is not None and code < 0 else f"exit status {code}"
            raise _LostError("crashed", f"the process died: {cause}") from None

    def close(self) -> None:
        self._process.kill()
        self._process.join(_EXIT_SECONDS)
        self._pipe.close()


def examine(
    backend: Backend, cases: Sequence[Case], device: torch.device, timeout: float, step: Callable[[], object]
) -> Findings:
    """Run the cases that the backend admits, giving each `timeout` seconds. `step` is called after each."""
    findings = Findings()
    if refusal := backend.capabilities.device_refusal(probe(device)):
        return Findings(absence=refusal.problem)
    for _ in range(MAX_LOST_PROCESSES):
        remaining = cases[len(findings.outcomes) :]
        if not remaining or findings.absence:
            return findings
        worker = _Worker(backend, remaining, device)
        try:
            _listen(worker, remaining, findings, timeout, step)
        except _LostError as lost:
            findings.outcomes.append(Outcome("(loading)", lost.status, lost.detail))
            return findings
        finally:
            worker.close()
    if remaining := cases[len(findings.outcomes) :]:
        detail = f"given up after {MAX_LOST_PROCESSES} crashes, hangs or errors"
        findings.outcomes += [Outcome(case.name, "not run", detail) for case in remaining]
    return findings


def _listen(
    worker: _Worker, cases: Sequence[Case], findings: Findings, timeout: float, step: Callable[[], object]
) -> None:
    """Record outcomes until the worker is done or lost. Raises _LostError only if it never got going."""
    installation: Installation = worker.receive(timeout + _START_SECONDS)
    findings.version = installation.version
    if installation.problem:
        findings.absence = installation.problem.problem
        return
    for case in cases:
        features = ()
        try:
            features = worker.receive(timeout)
            status, detail = worker.receive(timeout)
        except _LostError as lost:
            status, detail = lost.status, lost.detail
        findings.outcomes.append(Outcome(case.name, status, detail, features))
        step()
        # After an error on a GPU, every later call in that process may fail too.
        if status in ("error", "crashed", "hung"):
            return


def _work(pipe: Connection, name: str, origin: str, cases: Sequence[Case], device: torch.device) -> None:
    """Run the cases in the worker process. Sends the installation, then each case's features and result."""
    os.dup2(2, 1)  # what a library prints must not end up in the report
    if name not in registry.backends():
        registry.register_backend(pkgutil.resolve_name(origin))
    installation = registry.installation(registry.backends()[name], probe(device))
    pipe.send(installation)
    for case in () if installation.problem else cases:
        problem = build(case, device)
        pipe.send(tuple(sorted(map(str, problem.spec(name).features))))
        if refusals := problem.refusals(name):
            pipe.send(("refused", refusals[0].problem))
            continue
        try:
            check_problem(problem, name)
            pipe.send(("passed", ""))
        except MismatchError as mismatch:
            pipe.send(("wrong", str(mismatch)))
        except Exception as error:  # the backend admitted the call, so whatever it raises is a finding
            pipe.send(("error", f"{type(error).__name__}: {error}"))
            return
