"""Times transformers' generate_batch on "sdpa" and on attnx, with random weights in SmolLM2-135M's shape.

    python -m benchmarks.continuous_batching [--toy] [--json results.json]

Each attention runs with and without CUDA graphs. A first generation, which compiles kernels and captures
graphs, is timed apart. The later ones have new prompts of the same lengths, and find no prefix in the cache.
"""

import argparse
import dataclasses
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers

import attnx
from attnx._core.text import format_table
from attnx._tools.bench.timing import free_memory
from benchmarks.model_cases import CASES, LLAMA_TOY
from benchmarks.tables import add_json_flag, save

_SETTINGS = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}


class Workload(NamedTuple):
    model: dict[str, Any]
    requests: int
    longest_prompt: int  # the shortest has an eighth of that
    new_tokens: int
    batch_tokens: int
    pages: int  # of 256 tokens


_SMOL = CASES["generate-135m"].sizes
FULL = Workload(_SMOL, requests=64, longest_prompt=1024, new_tokens=128, batch_tokens=2048, pages=512)
TOY = Workload(LLAMA_TOY, requests=3, longest_prompt=16, new_tokens=3, batch_tokens=16, pages=8)
# Each is an attention, and whether it runs in CUDA graphs. By default attnx does, and "sdpa" does not.
CONTESTANTS = (("sdpa", False), ("attnx", False), ("attnx", True), ("sdpa", True))


def _model(workload: Workload, attention: str, device: torch.device) -> Any:
    torch.manual_seed(0)
    # This name keeps transformers 5.17 from switching to flash attention; later ones have a setting.
    stock = "sdpa" if "auto_switch_to_flash" in _SETTINGS else "paged|sdpa"
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(**workload.model),
        attn_implementation=stock if attention == "sdpa" else "sdpa",
        dtype=torch.bfloat16,
    ).to(device)
    return attnx.enable(model) if attention == "attnx" else model


def _prompts(workload: Workload, seed: int) -> list[list[int]]:
    lengths = torch.linspace(workload.longest_prompt // 8, workload.longest_prompt, workload.requests)
    generator = torch.Generator().manual_seed(seed)
    vocabulary = workload.model["vocab_size"]
    return [torch.randint(vocabulary, (int(n),), generator=generator).tolist() for n in lengths]


def measure(
    workload: Workload, attention: str, has_graphs: bool, device: torch.device, rounds: int
) -> dict[str, Any]:
    model = _model(workload, attention, device)
    settings: dict[str, Any] = {"auto_switch_to_flash": False} if "auto_switch_to_flash" in _SETTINGS else {}
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=workload.pages,
        max_batch_tokens=workload.batch_tokens,
        use_cuda_graph=has_graphs,
        **settings,
    )
    generation = transformers.GenerationConfig(
        max_new_tokens=workload.new_tokens, do_sample=False, eos_token_id=-1
    )
    tokens, seconds = workload.requests * workload.new_tokens, []
    for seed in range(1 + rounds):
        prompts, start = _prompts(workload, seed), time.perf_counter()
        results = model.generate_batch(
            prompts, generation, batching, progress_bar=False, persistent_manager=True
        ).values()
        # generate_batch logs its errors, and returns what it has.
        if (generated := sum(len(x.generated_tokens) for x in results)) != tokens:
            errors = {x.error for x in results} - {None}
            raise RuntimeError(f"{attention} generated {generated} of {tokens} tokens: {errors}")
        # Up to the last token, since generate_batch goes on to collect garbage.
        seconds.append(max(x.lifespan[1] for x in results) - start)
    model.destroy_cached_continuous_batching_manager()
    median = statistics.median(seconds[1:])
    row = {"attention": attention, "cuda_graphs": has_graphs, "first_s": seconds[0], "seconds": median}
    return row | {"tokens_per_s": tokens / median}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3, help="timed generations after the first")
    add_json_flag(parser)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the script")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}, but must be at least 1")
    has_gpu = torch.cuda.is_available()
    if not has_gpu and not options.toy:
        parser.error("the full sizes need a GPU; pass --toy")
    device = torch.device("cuda:0" if has_gpu else "cpu")

    rows: list[dict[str, Any]] = []
    report = {
        "device": torch.cuda.get_device_name() if has_gpu else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "results": rows,
    }
    for attention, has_graphs in CONTESTANTS:
        if has_graphs and not has_gpu:
            continue
        rows.append(measure(TOY if options.toy else FULL, attention, has_graphs, device, options.rounds))
        free_memory()
        print(rows[-1], file=sys.stderr, flush=True)
        save(report, options.json)  # after every result, so that a run cut short keeps what it measured
    header = ["attention", "CUDA graphs", "first, s", "then, s", "new tokens/s"]
    print(format_table(header, [_cells(row) for row in rows]))
    return 0


def _cells(row: dict[str, Any]) -> list[str]:
    graphs = "yes" if row["cuda_graphs"] else "no"
    times = [f"{row[name]:.2f}" for name in ("first_s", "seconds")]
    return [row["attention"], graphs, *times, f"{row['tokens_per_s']:.0f}"]


if __name__ == "__main__":
    sys.exit(main())
