"""Time each Triton kernel alone, with its table's entry and with other candidates.

python -m benchmarks.tune_tiles causal-8k t5-2k
python -m benchmarks.tune_tiles sinks --tables 'hopper_*'
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.derivative import Derivative
from attnx._core.device import Device, probe
from attnx._core.dropout import with_dropout_seeds
from attnx._tools import bench
from attnx._tools.bench.workloads import layer
from attnx.backends.kernel import Forward
from attnx.backends.triton.backend import HopperBackend, PortableBackend, ShortBackend
from attnx.backends.triton.host import derivatives
from attnx.backends.triton.host.ahead_of_time import resources_of
from attnx.backends.triton.host.short_tiles import most_keys
from attnx.backends.triton.runtime import private
from attnx.backends.triton.runtime.compiler import compile_kernel
from attnx.backends.triton.runtime.launch import Launcher
from attnx.backends.triton.runtime.plan import Launch
from benchmarks.tile_tables import TABLES, Changes

WORKLOADS = bench.WORKLOADS | {"head-512": layer("head-512", 1, (16, 2), 8192, 512, is_causal=True)}
_BACKENDS = {"short": ShortBackend, "hopper": HopperBackend}
_BEST_SHOWN = 3


class Trial(NamedTuple):
    workload: str
    table: str
    changes: Changes  # none for the table's own entry

    def patch(self) -> contextlib.AbstractContextManager[Any]:
        return TABLES[self.table].patch(self.changes) if self.changes else contextlib.nullcontext()


@functools.lru_cache(1)
def workload_call(name: str, device: str) -> tuple[Call, torch.Tensor]:
    inputs = bench.make_inputs(WORKLOADS[name], device)
    options = {field: value for field, value in inputs.dense_options().items() if field in Call._fields}
    options["scale"] = inputs.query.shape[3] ** -0.5
    if inputs.workload.documents:
        options |= {"cu_seqlens_q": inputs.offsets, "cu_seqlens_k": inputs.offsets, "q_offset": None}
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(inputs.workload.key_counts()))
    if inputs.block_table is not None:
        options |= {"cache_seqlens": inputs.key_counts, "block_table": inputs.block_table, "q_offset": None}
    return with_dropout_seeds(Call(inputs.query, inputs.key, inputs.value, **options)), inputs.d_out


def _wanted(call: Call) -> frozenset[str]:
    return frozenset((*OPERAND_FIELDS, *filter(call.uses, ("bias", "relative_bias"))))


def _second_derivative(call: Call, d_out: torch.Tensor) -> Derivative:
    return Derivative(
        call, _wanted(call) | {"out"}, ({x: call.named(x) for x in OPERAND_FIELDS},), {"out": d_out}
    )


def launches_of(trial: Trial, device: Device) -> list[Launch]:
    """All that the trial launches, of which the table's kernels are timed."""
    kind, trains = TABLES[trial.table].passes, WORKLOADS[trial.workload].trains
    passes = _BACKENDS.get(kind, PortableBackend)().passes
    call, d_out = workload_call(trial.workload, "meta")
    with trial.patch():
        launches = passes.forward_plan(call, trains, device).launches
        if kind == "derivatives":
            lse = torch.empty(call.query.shape[:3], device="meta")
            forward = Forward(d_out, lse, torch.stack([lse, lse]))
            return launches + derivatives.plan_for(_second_derivative(call, d_out), forward, device).launches
        return launches + (passes.backward_plan(call, _wanted(call), device).launches if trains else [])


def timed_launches(trial: Trial, device: Device) -> list[Launch]:
    return [x for x in launches_of(trial, device) if x.kernel.__name__ in TABLES[trial.table].kernels]


def applies(name: str, table: str, device: Device) -> bool:
    """Whether the workload runs a kernel that gets its tiles from this table."""
    w, is_half = WORKLOADS[name], WORKLOADS[name].dtype.itemsize == 2
    size = max(w.head_size, w.value_size)
    is_possible = {
        "portable": (table == "decode") == w.decodes,
        "short": w.kv_len <= most_keys(device, is_half, size) and size <= 256 and w.page_size is None,
        "hopper": device.sm == 90 and is_half and (size <= 64 or not w.bias),
        "derivatives": w.trains and size <= 128,
    }
    return is_possible[TABLES[table].passes] and bool(timed_launches(Trial(name, table, {}), device))


def compile_trial(trial: Trial, device: Device) -> str:
    """Fills Triton's disk cache. Returns what the kernel uses, or why it is unfit, starting with "!"."""
    timed = timed_launches(trial, device)
    try:
        kernels = [
            compile_kernel(x, device) for x in (timed if trial.changes else launches_of(trial, device))
        ]
    except (triton.TritonError, RuntimeError) as error:
        return f"! {str(error)[-100:]!r}"
    if torch.cuda.is_available():
        for kernel in kernels:  # each signature has a launcher in C, which is slow to build too
            private.build_launcher(kernel)
    used = resources_of(timed[0], device)
    verdict = "" if used.fits else "! "
    return f"{verdict}{used.shared_memory // 1024} KiB, {used.registers} registers, {used.spilled} spilled"


class Recorder(Launcher):
    """Launches as usual, and keeps the launches of some kernels for replay."""

    takes_addresses = False  # a replay must hold on to its tensors
    names: tuple[str, ...] = ()
    replays: list[Callable[[], None]]

    def load(self, launch: Launch) -> Callable[..., None]:
        run = super().load(launch)

        def run_and_keep(*arguments: Any) -> None:
            run(*arguments)
            if launch.kernel.__name__ in self.names:
                queues = [x for x in arguments if hasattr(x, "counter")]
                self.replays += [
                    *(queue.counter.zero_ for queue in queues),
                    functools.partial(run, *arguments),
                ]

        return run_and_keep


@torch.no_grad()
def time_trial(trial: Trial, recorder: Recorder) -> float:
    table, trains = TABLES[trial.table], WORKLOADS[trial.workload].trains
    recorder.names, recorder.replays = table.kernels, []
    passes = _BACKENDS.get(table.passes, PortableBackend)().passes
    call, d_out = workload_call(trial.workload, "cuda")
    with trial.patch():
        forward = passes.forward(call, trains, recorder)
        if table.passes == "derivatives":
            fresh = {"launcher_for": lambda _: recorder, "plans": derivatives.PlanCache(derivatives._write)}
            with mock.patch.multiple(derivatives, **fresh):
                derivatives.differentiate(_second_derivative(call, d_out), forward)
        elif trains:
            passes.backward(call, forward, d_out, None, _wanted(call), recorder)
    return bench.median_ms(lambda: [replay() for replay in recorder.replays], torch.device("cuda", 0), 15)


def sweep(trials: Sequence[Trial], device: Device) -> Iterator[tuple[Trial, float, str]]:
    """The time and the resources of each trial that fits the card."""
    with concurrent.futures.ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        notes = list(pool.map(compile_trial, trials, itertools.repeat(device)))
    recorder = Recorder(device, 0)
    for trial, note in zip(trials, notes, strict=True):
        if not note.startswith("!"):
            yield trial, time_trial(trial, recorder), note


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--tables", nargs="+", default=["*"], help=f"patterns for {', '.join(TABLES)}")
    chosen, device = parser.parse_args(), probe(torch.device("cuda", 0))
    tables = [table for table in TABLES if any(fnmatch(table, pattern) for pattern in chosen.tables)]
    trials = [
        Trial(name, table, changes)
        for name, table in itertools.product(chosen.workloads, tables)
        if applies(name, table, device)
        for changes in ({}, *TABLES[table].candidates)
    ]
    for (name, table), group in itertools.groupby(sweep(trials, device), lambda result: result[0][:2]):
        own, *others = group
        print(name, table)
        for trial, ms, note in (own, *sorted(others, key=lambda result: result[1])[:_BEST_SHOWN]):
            print(f"  {ms:8.3f} ms  {trial.changes or 'as in the table'}  {note}", flush=True)


if __name__ == "__main__":
    main()
