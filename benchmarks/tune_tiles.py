"""Time each Triton kernel alone with candidate tiles, to fill the tables in attnx.backends.triton.host.tiles.

python -m benchmarks.tune_tiles causal-8k t5-2k
"""

import argparse
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton

from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.device import Device, probe
from attnx._core.dropout import with_dropout_seeds
from attnx._tools.bench import WORKLOADS, make_inputs, median_ms
from attnx.backends.triton.host.ahead_of_time import resources_of
from attnx.backends.triton.host.backward import Backward
from attnx.backends.triton.host.forward import plan_forward
from attnx.backends.triton.host.hopper_backward import HopperBackward
from attnx.backends.triton.host.hopper_forward import ForwardShape, plan_own_forward
from attnx.backends.triton.host.passes import Passes
from attnx.backends.triton.host.planner import Planner
from attnx.backends.triton.runtime import private
from attnx.backends.triton.runtime.compiler import compile_kernel
from attnx.backends.triton.runtime.launch import Launcher
from attnx.backends.triton.runtime.plan import Launch, Tiles

# The kernels that each kind of tile belongs to.
KERNELS = {
    "forward": ("attend",),
    "decode": ("attend", "merge_partials"),
    "query_gradients": ("query_gradients",),
    "key_gradients": ("key_gradients",),
    "bias_gradients": ("term_gradient", "band_gradient"),
    "hopper_forward": ("hopper_attend",),
    "hopper_backward": ("hopper_gradients",),
}


class Trial(NamedTuple):
    workload: str
    kind: str
    tiles: tuple[int, ...]


@functools.lru_cache(1)
def workload_call(name: str, device: str) -> tuple[Call, torch.Tensor]:
    inputs = make_inputs(WORKLOADS[name], device)
    options = {field: value for field, value in inputs.dense_options().items() if field in Call._fields}
    options["scale"] = inputs.query.shape[3] ** -0.5
    if inputs.workload.documents:
        options |= {"cu_seqlens_q": inputs.offsets, "cu_seqlens_k": inputs.offsets, "q_offset": None}
    if inputs.block_table is not None:
        options |= {"cache_seqlens": inputs.key_counts, "block_table": inputs.block_table, "q_offset": None}
    return with_dropout_seeds(Call(inputs.query, inputs.key, inputs.value, **options)), inputs.d_out


def passes_of(trial: Trial) -> Passes:
    """The portable or the Hopper passes, with the trial's tiles in place of the table's."""

    def retiled(planner: Planner) -> Planner:
        if trial.kind in planner.tiles._fields and trial.tiles:
            planner.tiles = planner.tiles._replace(**{trial.kind: Tiles(*trial.tiles)})
        return planner

    def forward(planner: Planner, trains: bool) -> Any:
        if trial.kind == "hopper_forward":
            return plan_own_forward(planner, trains, ForwardShape(*trial.tiles))
        return plan_forward(retiled(planner), trains)

    def backward(planner: Planner) -> Backward:
        is_hopper = trial.kind == "hopper_backward"
        return HopperBackward(planner, *trial.tiles) if is_hopper else Backward(retiled(planner))

    return Passes(forward, backward)


def wanted_by(trial: Trial, call: Call) -> frozenset[str]:
    """The gradients of the trial's backward; none if it times a forward."""
    if trial.kind in ("forward", "decode", "hopper_forward"):
        return frozenset()
    return frozenset((*OPERAND_FIELDS, *filter(call.uses, ("bias", "relative_bias"))))


def compile_trial(trial: Trial, device: Device) -> str:
    """Fills Triton's disk cache. Returns what the kernel uses, or why it is unfit, starting with "!"."""
    passes, (call, _) = passes_of(trial), workload_call(trial.workload, "meta")
    launches = passes.forward_plan(call, WORKLOADS[trial.workload].trains, device).launches
    if wanted := wanted_by(trial, call):
        launches += passes.backward_plan(call, wanted, device).launches
    launches = [x for x in launches if not trial.tiles or x.kernel.__name__ in KERNELS[trial.kind]]
    try:
        kernels = [compile_kernel(launch, device) for launch in launches]
    except (triton.TritonError, RuntimeError) as error:
        return f"! {str(error)[-100:]!r}"
    if torch.cuda.is_available():
        for kernel in kernels:  # each signature has a launcher in C, which is slow to build too
            private.build_launcher(kernel)
    used = resources_of(launches[0], device)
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
    recorder.names, recorder.replays = KERNELS[trial.kind], []
    passes, (call, d_out) = passes_of(trial), workload_call(trial.workload, "cuda")
    forward = passes.forward(call, WORKLOADS[trial.workload].trains, recorder)
    if wanted := wanted_by(trial, call):
        passes.backward(call, forward, d_out, None, wanted, recorder)
    return median_ms(lambda: [replay() for replay in recorder.replays], torch.device("cuda", 0), 15)


def sweep(trials: Sequence[Trial]) -> Iterator[tuple[Trial, float | None, str]]:
    device = probe(torch.device("cuda", 0))
    # The kernels that run before the timed one have their usual tiles.
    defaults = [
        Trial(name, "key_gradients", ()) for name in {x.workload for x in trials if "decode" not in x}
    ]
    with concurrent.futures.ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        notes = list(pool.map(compile_trial, [*defaults, *trials], itertools.repeat(device)))
    recorder = Recorder(device, 0)
    for trial, note in zip(trials, notes[len(defaults) :], strict=True):
        yield trial, None if note.startswith("!") else time_trial(trial, recorder), note


def candidates(name: str) -> Iterator[Trial]:
    workload = WORKLOADS[name]
    if not workload.trains:
        yield from (
            Trial(name, "decode", (16, *x)) for x in itertools.product((32, 64, 128), (2, 4), (2, 3, 5))
        )
        return
    kinds = ["forward", "query_gradients", "key_gradients"]
    for kind in kinds + ["bias_gradients"] * (workload.bias or workload.radius is not None):
        for tiles in itertools.product((32, 64, 128), (32, 64, 128), (4, 8), (2, 3)):
            yield Trial(name, kind, tiles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    trials = [trial for name in parser.parse_args().workloads for trial in candidates(name)]
    for (name, kind), results in itertools.groupby(sweep(trials), lambda result: result[0][:2]):
        print(name, kind)
        for trial, ms, note in sorted((x for x in results if x[1] is not None), key=lambda x: x[1])[:5]:
            print(f"  {ms:8.3f} ms  {trial.tiles}  {note}")


if __name__ == "__main__":
    main()
