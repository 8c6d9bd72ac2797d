"""The process that warms up and times one workload's contestants, when the runner says so."""

import contextlib
import enum
import gc
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from attnx._tools.bench import chain, timing
from attnx._tools.bench.contestant import CannotRun, Contestant, TimedPasses
from attnx._tools.bench.flash_peers import flash_contestants
from attnx._tools.bench.inputs import make_inputs
from attnx._tools.bench.memory import is_out_of_memory
from attnx._tools.bench.ours import attnx_contestants
from attnx._tools.bench.reference import SampledReference
from attnx._tools.bench.selection import Lineup
from attnx._tools.bench.torch_peers import torch_contestants
from attnx._tools.bench.workloads import Workload

_LONGEST_FAILURE = 600
_REST_S = 0.05  # a card at its power limit lowers its clock, which would slow the next contestant
_SHORT_STEP_MS = 3.0  # below this the host's time counts, and so a chain is timed too


class Message(enum.Enum):
    """What a worker tells the runner, each with one value."""

    BUSY = enum.auto()  # the contestant to blame for a crash from now on, or None
    NEEDS_MEMORY = enum.auto()  # bytes; it waits for a go-ahead
    FREED_MEMORY = enum.auto()
    ENTRY = enum.auto()  # a contestant's name, and fields to add to its entry
    FACTS = enum.auto()  # fields to add to the workload's result
    WARM = enum.auto()  # it waits for a go-ahead, and then has the device to itself
    DONE = enum.auto()


class Assignment(NamedTuple):
    workload: Workload
    device: torch.device
    lineup: Lineup
    budget_ms: float = timing.BUDGET_MS
    excluded: frozenset[str] = frozenset()  # contestants that brought an earlier worker down


def work(job: Assignment, runner: Connection) -> None:
    """Measures the job and reports to the runner. Ends quietly when the runner does."""
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            _measure(job, runner)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            runner.send(
                (Message.FACTS, {"failed": "memory ran out. Give a smaller --shape or fewer --jobs."})
            )
        timing.free_memory()
        runner.send((Message.DONE, None))
        runner.recv()  # an exit tears down a CUDA context, which would disturb the next worker's timing


def _measure(job: Assignment, runner: Connection) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the other workers use the other cores
    if job.device.type == "cuda":
        torch.set_num_threads(1)
        torch.cuda.set_device(job.device)
    contest = _Contest(job, runner)
    contest.warm_up()
    runner.send((Message.WARM, None))
    runner.recv()
    contest.time()


class _Contest:
    def __init__(self, job: Assignment, runner: Connection) -> None:
        self.job, self.runner, self.device = job, runner, job.device
        self.inputs = make_inputs(job.workload, job.device)
        # In rising order of the time that they take to compile, which a crash would waste.
        makers = (flash_contestants, attnx_contestants, torch_contestants)
        self.contestants = [
            contestant
            for maker in makers
            for contestant in maker(self.inputs)
            if job.lineup.admits(job.workload, contestant) and contestant.name not in job.excluded
        ]
        self.prepared: dict[str, TimedPasses] = {}

    def record(self, contestant: Contestant, **fields: Any) -> None:
        self.runner.send((Message.ENTRY, (contestant.name, fields)))

    @contextlib.contextmanager
    def turn_of(self, contestant: Contestant, failure_field: str = "failed") -> Iterator[None]:
        """Runs the block in the contestant's context. An error is recorded, and removes the contestant."""
        self.runner.send((Message.BUSY, contestant.name))
        try:
            with contestant.context():
                yield
            timing.synchronize(self.device)
        except CannotRun as reason:
            self.record(contestant, refused=str(reason))
            self.contestants.remove(contestant)
        except Exception as error:
            self.record(contestant, **{failure_field: f"{type(error).__name__}: {error}"[:_LONGEST_FAILURE]})
            self.contestants.remove(contestant)
            # After an illegal access this raises too, and the runner starts a fresh worker.
            timing.synchronize(self.device)
        self.runner.send((Message.BUSY, None))

    def passes(self, contestant: Contestant) -> TimedPasses:
        return self.prepared.get(contestant.name) or contestant.prepare(self.inputs)

    def warm_up(self) -> None:
        reference = SampledReference(self.inputs)
        for contestant in list(self.contestants):
            timing.free_memory()
            self.record(contestant, side=contestant.side.value, route=contestant.route)
            if contestant.quadratic_bytes:
                self.runner.send((Message.NEEDS_MEMORY, contestant.quadratic_bytes))
                self.runner.recv()
            with self.turn_of(contestant):
                if not contestant.quadratic_bytes:  # a dense mask is built again for each use
                    self.prepared[contestant.name] = contestant.prepare(self.inputs)
                error = reference.check(self.passes(contestant).output_and_query_gradient())
                self.record(contestant, relative_error=error)
            timing.free_memory()
            self.runner.send((Message.FREED_MEMORY, None))
        # A collection of all that the compilers leave behind would stall a timed call.
        gc.collect()
        gc.freeze()
        timing.free_memory()

    def time(self) -> None:
        # There and back again, so that a card that warms up meanwhile slows everyone alike.
        samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for contestant in self.contestants + self.contestants[::-1]:
            if contestant in self.contestants:
                with self.turn_of(contestant):
                    self.time_once(contestant, samples[contestant.name])
        self.time_chains([x for x in self.contestants if self.needs_chain(samples[x.name]["step_ms"])])
        if self.job.workload.decodes and not self.job.workload.is_swap and self.device.type == "cuda":
            self.runner.send((Message.FACTS, {"copy_gb_per_s": timing.copy_bandwidth(self.device) / 1e9}))
            for contestant in list(self.contestants):
                with self.turn_of(contestant, "graph_failed"):
                    forward = self.passes(contestant).forward
                    milliseconds = timing.graph_ms(forward, self.device, self.job.budget_ms / 2)
                    self.record(contestant, graph_ms=milliseconds)

    def needs_chain(self, step_ms: list[float]) -> bool:
        workload = self.job.workload
        return workload.is_swap or (workload.trains and min(step_ms) < _SHORT_STEP_MS)

    def time_chains(self, contestants: list[Contestant]) -> None:
        layers = chain.layer_inputs(self.inputs) if contestants else []
        chains: dict[Contestant, chain.Chain] = {}

        def sample_us(contestant: Contestant) -> float | None:
            layer_us = None
            with self.turn_of(contestant, "chain_failed"):
                if contestant not in chains:
                    chains[contestant] = chain.Chain(contestant.prepare, layers)
                layer_us = chains[contestant].layer_us()
            return layer_us if contestant in self.contestants else None

        for contestant, times in chain.take_turns(contestants, sample_us, self.job.budget_ms).items():
            self.record(contestant, chain_us=statistics.median(times))

    def time_once(self, contestant: Contestant, samples: dict[str, list[float]]) -> None:
        passes, budget_ms = self.passes(contestant), self.job.budget_ms / 2
        is_gpu, trains = self.device.type == "cuda", self.job.workload.trains
        time.sleep(_REST_S * is_gpu)
        times, peak = timing.samples_and_peak(passes.step, self.device, budget_ms)
        samples["step_ms"] += times
        if trains:
            times = timing.samples_ms(passes.forward, self.device, budget_ms)
        samples["forward_ms"] += times
        medians = {field: statistics.median(values) for field, values in samples.items()}
        self.record(contestant, **medians, peak_mib=peak / 2**20 if is_gpu else None)
