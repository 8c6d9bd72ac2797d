"""Time each Triton kernel alone with candidate tiles, to fill the tables in attnx.backends.triton.tiles.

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
from attnx.backends.triton.ahead_of_time import Compiler
from attnx.backends.triton.backward import Backward
from attnx.backends.triton.forward import run_forward
from attnx.backends.triton.hopper import passes
from attnx.backends.triton.launch import Launcher
from attnx.backends.triton.planning import Plan
from attnx.backends.triton.tiles import Tiles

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


@torch.no_grad()
def run_trial(trial: Trial, launcher: Launcher, device: str) -> None:
    call, d_out = workload_call(trial.workload, device)
    plan, shape = Plan(call, launcher), trial.tiles
    if trial.kind == "hopper_forward":
        passes.run_forward(plan, passes.ForwardShape(*shape))
        return
    if trial.kind in plan.tiles._fields and shape:
        plan.tiles = plan.tiles._replace(**{trial.kind: Tiles(*shape)})
    forward = run_forward(plan, WORKLOADS[trial.workload].trains)
    if trial.kind not in ("forward", "decode"):
        learned = [name for name in ("bias", "relative_bias") if getattr(call, name) is not None]
        backward = passes.HopperBackward(plan, *shape) if trial.kind == "hopper_backward" else Backward(plan)
        backward.run(forward, d_out, None, frozenset((*OPERAND_FIELDS, *learned)))


def compile_trial(trial: Trial, device: Device) -> str:
    """Fills Triton's disk cache. Returns what the kernel uses, or why it is unfit, starting with "!"."""
    compiler = Compiler(device, KERNELS[trial.kind] if trial.tiles else ())
    try:
        run_trial(trial, compiler, "meta")
    except (triton.TritonError, RuntimeError) as error:
        return f"! {str(error)[-100:]!r}"
    if torch.cuda.is_available():
        for kernel in compiler.kernels:  # each signature has a launcher in C, which is slow to build too
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    used = compiler.reports[0]
    verdict = "" if used.fits else "! "
    return f"{verdict}{used.shared_memory // 1024} KiB, {used.registers} registers, {used.spilled} spilled"


class Recorder(Launcher):
    """Launches as usual, and keeps the launches of some kernels for replay."""

    names: tuple[str, ...] = ()
    replays: list[Callable[[], None]]

    def __call__(self, kernel: Any, *arguments: Any) -> None:
        launch = functools.partial(super().__call__, kernel, *arguments)
        launch()
        if kernel.__name__ in self.names:
            queues = [x for x in arguments[2] if hasattr(x, "counter")]
            self.replays += [*(queue.counter.zero_ for queue in queues), launch]


def time_trial(trial: Trial, recorder: Recorder) -> float:
    recorder.names, recorder.replays = KERNELS[trial.kind], []
    run_trial(trial, recorder, "cuda")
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
