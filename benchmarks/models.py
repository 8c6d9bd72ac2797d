"""Times whole models in transformers, with attnx and without.

    python -m benchmarks.models [--json models.json]    # stock "sdpa" against attnx.enable
    python -m benchmarks.models --only t5 long llama deberta    # long inputs, with AdamW and the peak memory
    python -m benchmarks.models --toy                   # tiny models and inputs, for a CPU

The models are random and in bf16, so nothing is downloaded.
"""

import argparse
import gc
import json
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import attnx
from attnx._core.text import format_table
from attnx._integrations.transformers import register_name
from attnx._tools.bench.timing import wall_ms
from benchmarks import model_swap
from benchmarks.model_cases import CASES, DEBERTA_BASE, DEBERTA_TOY, LLAMA_1B, LLAMA_TOY, T5_BASE, T5_TOY
from benchmarks.routes import routes_taken
from benchmarks.tables import save

STOCK = ("eager", "sdpa")
TOY_SECONDS = 0.05
SHORTER_INPUTS = 8  # a stock setting that runs out of memory retries at 7/8 of the length, then 6/8...


class Sizes(NamedTuple):
    t5: dict[str, int]
    llama: dict[str, int]
    t5_length: int
    long_length: int
    target_length: int
    llama_batch: tuple[int, int]
    deberta: dict[str, Any]
    deberta_batches: tuple[tuple[int, int], ...]


FULL = Sizes(
    T5_BASE,
    LLAMA_1B,
    t5_length=8192,
    long_length=65536,
    target_length=128,
    llama_batch=(2, 4096),
    deberta=DEBERTA_BASE,
    deberta_batches=((1, 4096), (16, 512)),
)
TOY = Sizes(
    T5_TOY,
    LLAMA_TOY,
    t5_length=64,
    long_length=256,
    target_length=8,
    llama_batch=(2, 32),
    deberta=DEBERTA_TOY,
    deberta_batches=((1, 40),),
)


class Result(NamedTuple):
    workload: str
    attention: str
    tokens: int
    ms: float | None = None  # the median step; None if it ran out of memory
    peak_gib: float | None = None  # weights and optimizer included; None off a GPU
    backends: tuple[str, ...] = ()


class Run:
    """A model in training, with its optimizer."""

    def __init__(self, model_class: Any, config: Any, attention: str, device: torch.device) -> None:
        torch.manual_seed(0)
        with device:
            model = model_class.from_config(config, attn_implementation=attention, dtype=torch.bfloat16)
        self.model, self.device = model.train(), device
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def tokens(self, *shape: int) -> torch.Tensor:
        return torch.randint(self.model.config.vocab_size, shape, device=self.device)

    def step_ms(self, inputs: dict[str, torch.Tensor]) -> float:
        losses = []

        def step() -> None:
            losses.append(self.model(**inputs, use_cache=False).loss)
            losses[0].backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

        ms = wall_ms(step, self.device)
        if not math.isfinite(losses[0].item()):
            raise FloatingPointError(f"The loss is {losses[0].item()}.")
        return ms

    def observed_step(self, inputs: dict[str, torch.Tensor]) -> tuple[float, float | None, tuple[str, ...]]:
        """One step's time, its peak memory in GiB, and the attnx backends that it ran on."""
        is_gpu = self.device.type == "cuda"
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        with routes_taken() as backends:
            ms = self.step_ms(inputs)
        peak = torch.cuda.max_memory_allocated() / 2**30 if is_gpu else None
        return ms, peak, tuple(sorted(backends))


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def t5_run(sizes: Sizes, attention: str, device: torch.device) -> Run:
    free_memory()
    config = transformers.T5Config(**sizes.t5, dropout_rate=0.1, decoder_start_token_id=0)
    return Run(transformers.AutoModelForSeq2SeqLM, config, attention, device)


def t5_inputs(run: Run, sizes: Sizes, length: int) -> dict[str, torch.Tensor]:
    return {"input_ids": run.tokens(1, length), "labels": run.tokens(1, sizes.target_length)}


def time_t5(run: Run, sizes: Sizes, length: int, steps: int) -> Result:
    attention, inputs = run.model.config._attn_implementation, t5_inputs(run, sizes, length)
    try:
        run.step_ms(inputs)
        times, peaks, backends = zip(*(run.observed_step(inputs) for _ in range(steps)), strict=True)
    except torch.OutOfMemoryError:
        run.optimizer.zero_grad()
        return Result("t5", attention, length)
    return Result("t5", attention, length, statistics.median(times), peaks[-1], backends[-1])


def t5(sizes: Sizes, device: torch.device, steps: int) -> Iterator[Result]:
    """Time T5 in each stock setting at the longest input that fits, then attnx at those and full length."""
    lengths = {sizes.t5_length}
    for attention in STOCK:
        run = t5_run(sizes, attention, device)
        for eighths in range(SHORTER_INPUTS, 0, -1):
            result = time_t5(run, sizes, sizes.t5_length * eighths // SHORTER_INPUTS, steps)
            yield result
            if result.ms is not None:
                lengths.add(result.tokens)
                break
            free_memory()
        del run
    run = t5_run(sizes, "attnx", device)
    for length in sorted(lengths, reverse=True):
        yield time_t5(run, sizes, length, steps)


def long(sizes: Sizes, device: torch.device, steps: int) -> Iterator[Result]:
    """Time one checkpointed T5 step on a very long input, after a short one that compiles the kernels."""
    run = t5_run(sizes, "attnx", device)
    run.model.gradient_checkpointing_enable()
    run.step_ms(t5_inputs(run, sizes, sizes.t5_length))
    measured = run.observed_step(t5_inputs(run, sizes, sizes.long_length))
    yield Result("t5, checkpointed", "attnx", sizes.long_length, *measured)


def in_turns(
    name: str, run: Run, stock: str, inputs: dict[str, torch.Tensor], steps: int
) -> Iterator[Result]:
    """Time the stock attention and attnx in turns, so that a drifting clock favours neither."""
    times: dict[str, list[float]] = {stock: [], "attnx": []}
    observed = {}
    for turn in range(2 + 2 * steps):
        for attention in sorted(times, reverse=turn % 2 == 0):
            if attention == stock:
                run.model.set_attn_implementation(stock)
            else:
                attnx.enable(run.model)
            if turn < 2:  # the second has the optimizer's state in its peak
                observed[attention] = run.observed_step(inputs)[1:]
            else:
                times[attention].append(run.step_ms(inputs))
    for attention, samples in times.items():
        yield Result(
            name, attention, inputs["input_ids"].numel(), statistics.median(samples), *observed[attention]
        )


def llama(sizes: Sizes, device: torch.device, steps: int) -> Iterator[Result]:
    free_memory()
    run = Run(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**sizes.llama), "sdpa", device)
    tokens = run.tokens(*sizes.llama_batch)
    yield from in_turns("llama", run, "sdpa", {"input_ids": tokens, "labels": tokens}, steps)


def deberta(sizes: Sizes, device: torch.device, steps: int) -> Iterator[Result]:
    """Time DeBERTa-v3 as a classifier. Its only stock attention is the eager one."""
    free_memory()
    config = transformers.DebertaV2Config(**sizes.deberta)
    run = Run(transformers.AutoModelForSequenceClassification, config, "eager", device)
    for batch, length in sizes.deberta_batches:
        inputs = {"input_ids": run.tokens(batch, length), "labels": run.tokens(batch) % 2}
        yield from in_turns(f"deberta, {batch} x {length}", run, "eager", inputs, steps)


WORKLOADS = {"t5": t5, "long": long, "llama": llama, "deberta": deberta}


def table(results: list[Result]) -> str:
    """The results as a table. Each stock row ends with how attnx compares at the same length."""
    ours = {(result.workload, result.tokens): result for result in results if result.attention == "attnx"}
    rows = []
    for result in results:
        remark = ", ".join(result.backends)
        rival = ours.get((result.workload, result.tokens))
        if rival is not None and rival is not result and result.ms and rival.ms:
            remark = f"attnx is {result.ms / rival.ms:.2f}x as fast"
            if result.peak_gib and rival.peak_gib:
                remark += f", in {rival.peak_gib / result.peak_gib:.2f}x the memory"
        ms = "out of memory" if result.ms is None else f"{result.ms:.1f}"
        peak = "" if result.peak_gib is None else f"{result.peak_gib:.1f}"
        rows.append([result.workload, result.attention, str(result.tokens), ms, peak, remark])
    return format_table(["workload", "attention", "tokens", "ms", "peak GiB", ""], rows)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=[*CASES, *WORKLOADS], default=list(CASES))
    add("--seconds", type=float, help="the most time for a model's rounds; generation takes three times that")
    add("--steps", type=int, default=3, help="timed steps of t5; llama and deberta take twice as many")
    add("--json", type=Path, help="write the results here, and not to the output")
    add("--toy", action="store_true", help="tiny sizes, to try the script")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}, but must be at least 1")
    if options.seconds is not None and not 0 < options.seconds < math.inf:
        parser.error(f"--seconds is {options.seconds}, but must be a number above 0")
    if not torch.cuda.is_available() and not options.toy:
        parser.error("the full sizes need a GPU; pass --toy")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "swaps": [],
        "results": [],
    }

    def keep(part: str, row: dict[str, Any], line: object) -> None:
        print(line, file=sys.stderr, flush=True)
        report[part].append(row)
        save(report, options.json)  # after every result, so that a run cut short keeps what it measured

    cases = {
        name: CASES[name].toy() if options.toy else CASES[name] for name in options.only if name in CASES
    }
    seconds = options.seconds or (TOY_SECONDS if options.toy else model_swap.SECONDS)
    for row in model_swap.compare_all(cases, device, seconds, jobs=1 if options.toy else len(cases)):
        keep("swaps", row, "  ".join(model_swap.cells(row)))
    results = []
    for name in filter(WORKLOADS.__contains__, options.only):
        register_name()
        for result in WORKLOADS[name](TOY if options.toy else FULL, device, options.steps):
            results.append(result)
            keep("results", result._asdict(), result)
    if not options.json:
        print(json.dumps(report))
    if cases:
        print(model_swap.table(report["swaps"]))
    if results:
        print(table(results))
    return int(any("failed" in row for row in report["swaps"]))


if __name__ == "__main__":
    sys.exit(main())
