"""The manual's tables of measurements. Each function fills the place that bears its name in a page."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attnx._core.text import format_markdown
from attnx._tools.bench.contestant import Side
from attnx._tools.bench.results import PASSES, PEERS, timed_entries
from benchmarks.flex_contestants import COMPAT, DENSE, MASK_MOD
from benchmarks.flex_contestants import PEERS as FLEX_PEERS
from benchmarks.flex_workloads import LONG_MASK, WORKLOADS
from benchmarks.random_calls import SLOW
from docs import measurements
from docs.measurements import cpu, gpu, number, peer_name, ratio

FIGURES: dict[str, Callable[[], str]] = {}

_PATTERNS = {
    "documents": "causal documents of 64 to 4100 tokens",
    "prefix-lm": "prefix-LM",
    "dense-causal-pad": "causal with padding",
    "neighbourhood": "neighbourhoods of 13 × 13 in 128 × 128",
    "block-sparse": "a random tenth of the blocks",
    "alibi-mod": "causal ALiBi as a score function",
    "table-2d": "a learned 2-D table over 64 × 64",
    "swin": "Swin's learned table over 7 × 7",
    "forget-gate": "causal, with a learned forget gate",
}
_SERVING_CALLS = {
    "head-512": "1, 16/2, 8192, 512; a causal step",
    "head-512-1k": "the same at 1024 tokens",
    "vae-512": "1, 1, 16384, 512; a forward",
    "vae-512-4k": "the same at 4096 tokens",
    "mla-16": "batch 64, 4096 keys of 576 with values of 512, 16 heads",
    "mla-128": "the same with 128 heads",
    "mla-128-pages-64": "that, in pages of 64",
    "mla-16-pages-16-ragged": "batch 150, 1024 to 4096 keys in pages of 16, 16 heads",
    "mla-128-b2": "batch 2, 65536 keys, 128 heads",
    "fp8-decode": "batch 32, 8192 keys",
    "fp8-decode-pages-16": "the same in pages of 16",
    "fp8-decode-b1": "batch 1, 131072 keys",
    "mixed": "4 prefills of 2048, and 60 decodes over 4096 keys",
    "mixed-1k": "the same, with decodes over 1024 keys",
    "mixed-one-prefill": "1 prefill of 512, and 200 decodes over 2048 keys",
    "prefills": "2 prefills of 8192",
}
_DETERMINISTIC_CALLS = {
    "causal-8k": "2, 16, 8192, 128; causal",
    "llama-gqa": "4, 32/8, 4096, 128; causal",
    "plain-2k": "4, 16, 2048, 128",
}
_MODELS = {
    "gpt2": ("GPT-2", "8 × 1024"),
    "bert-128": ("BERT-base, classifying", "32 × 128, padded"),
    "bert-512": ("BERT-base, classifying", "32 × 512, padded"),
    "vit": ("ViT-base", "64 images"),
    "t5-512": ("T5-base", "16 × 512, padded, with 128 target tokens"),
    "llama-padded": ("Llama of 1.1B", "4 × 2048, padded"),
    "generate-135m": ("Llama of 135M, generating 32 tokens", "1 × 200"),
    "generate-1b": ("Llama of 1.1B, generating 32 tokens", "16 × 1000, padded on the left"),
}
_FIRST_STEPS = {"t5-stock": "t5-512, stock", "t5-attnx": "t5-512 on attnx", "causal-layer": "causal-8k"}
_CPU_DERIVATIVES = {
    "step": "a training step",
    "jvp": "a JVP",
    "jvp-backward": "a backward through a JVP",
    "penalty": "a gradient penalty",
    "per-sample": "per-sample gradients",
}


def figure(function: Callable[[], str]) -> Callable[[], str]:
    FIGURES[function.__name__] = function
    return function


def _machine(run: dict[str, Any], packages: Sequence[str]) -> str:
    versions = ", ".join(f"{x} {run['versions'][x].partition('+')[0]}" for x in packages)
    return f"{run['name']}, with {versions}, on {run['date']}."


@figure
def machines() -> str:
    ours = ("attnx", "torch", "triton", "transformers")
    peers = ("flash-attn-4", "fa3-fwd", "jvp-flash-attention")
    return f"- {_machine(gpu('run'), (*ours, *peers))}\n- {_machine(cpu('run'), ours[:2])}"


def _values(result: dict[str, Any], sides: Sequence[Side], field: str) -> list[float]:
    return [x[field] for x in timed_entries(result).values() if x["side"] in sides and field in x]


def _chain_ratio(result: dict[str, Any]) -> float | None:
    """None unless attnx and its fastest peer were both quick enough to be timed in a chain."""
    ours, theirs = (_values(result, sides, "chain_us") for sides in ((Side.UNFORCED,), PEERS["all"]))
    return min(theirs) / ours[0] if ours and theirs else None


@figure
def layers() -> str:
    rows = []
    for name, result in gpu("layers")["workloads"].items():
        entries, (peer, theirs) = timed_entries(result), measurements.fastest_peer(result)
        ours = entries["attnx"]
        passes = PASSES if ours["forward_ms"] != ours["step_ms"] else ("forward",)
        our_ms, their_ms = ("/".join(number(entry[f"{x}_ms"]) for x in passes) for entry in (ours, theirs))
        ratios = "/".join(ratio(measurements.layer_ratio(name, x)) for x in passes)
        to_torch = ratio(measurements.layer_ratio(name, peers="torch"))
        peaks = "/".join(number(entries[x]["peak_mib"]) for x in ("attnx", "sdpa") if x in entries)
        cells = [our_ms, f"`{ours['route']}`", f"{their_ms}, {peer}", ratios, ratio(_chain_ratio(result))]
        rows.append([name, *cells, to_torch, peaks])
    header = ["Workload", "attnx", "Route", "Fastest peer", "Ratio", "In a chain", "To torch alone"]
    return format_markdown([*header, "Peak MiB, attnx/SDPA"], rows)


@figure
def decoding() -> str:
    rows = []
    for name, result in gpu("layers")["workloads"].items():
        if "graph_ms" in timed_entries(result)["attnx"]:
            sides = ((Side.UNFORCED,), (Side.OWN_KERNEL,), PEERS["all"])
            rates = [max(_values(result, x, "cache_gb_per_s")) for x in sides]
            copy = result["copy_gb_per_s"]
            rows.append([name, *(f"{rate / copy:.0%}" for rate in rates), number(copy)])
    return format_markdown(["Workload", "attnx", "Its own kernel", "Fastest peer", "A copy, GB/s"], rows)


def _matches(name: str, calls: Mapping[str, str]) -> str:
    rows = [
        [
            row["workload"],
            calls[row["workload"]],
            number(row["ms"]),
            f"{number(row['peer_ms'])}, {peer_name(row['peer'])}",
            ratio(row["ratio"]),
        ]
        for row in gpu(name)
    ]
    return format_markdown(["Workload", "Call", "attnx", "Peer", "Ratio"], rows)


@figure
def serving() -> str:
    return _matches("serving", _SERVING_CALLS)


@figure
def deterministic() -> str:
    return _matches("deterministic", _DETERMINISTIC_CALLS)


@figure
def swap() -> str:
    ratios = measurements.swap_ratios()
    cells = [[name, ratio(x)] for name, x in ratios.items()]
    half = len(cells) // 2
    rows = [left + right for left, right in zip(cells[:half], cells[half:], strict=True)]
    mean = ratio(statistics.geometric_mean(ratios.values()))
    return f"{format_markdown(['Call', 'Ratio'] * 2, rows)}\n\nThe geometric mean is {mean}."


@figure
def random_calls() -> str:
    rows = sorted(gpu("random")["rows"], key=lambda row: row["ratio"])
    ratios = measurements.random_ratios()
    slow = [[x["description"], f"`{x['route']}`", ratio(x["ratio"])] for x in rows if x["ratio"] < SLOW]
    longer = measurements.longer_random_ratios()
    return (
        f"The geometric mean is {ratio(statistics.geometric_mean(ratios))}, and the median "
        f"{ratio(statistics.median(ratios))}. Calls on few keys gain the most: for the {len(longer)} with "
        f"over {measurements.FEW_KEYS} keys the mean is {ratio(statistics.geometric_mean(longer))}.\n"
        f"Of the {len(rows)} calls, {sum(x < 1 for x in ratios)} are "
        f"under 1, and these are under {SLOW}:\n\n{format_markdown(['Call', 'Route', 'Ratio'], slow)}"
    )


@figure
def models() -> str:
    rows = [
        [x["model"], *_MODELS[x["model"]], number(x["attnx_ms"]), f"{x['ratio']:.3f} ± {x['margin']:.3f}"]
        for x in gpu("models")["swaps"]
    ]
    return format_markdown(["Name", "Model", "Batch × length", "attnx, ms", "Ratio"], rows)


@figure
def first_step() -> str:
    rows = [
        [_FIRST_STEPS[x["name"]], f"{x['first_s']:.1f}", str(len(x["compiled"]))]
        for x in gpu("first-step")["rows"]
    ]
    return format_markdown(["Case", "First step, s", "Kernels compiled"], rows)


def _host_time(measured: Sequence[dict[str, Any]]) -> str:
    rows = [
        [
            x["call"] + ", with a gradient" * x["trains"],
            f"`{x['backend']}`",
            *(
                "" if us is None else str(round(us))
                for us in (x["us"], x["torch_us"], x["new_length_us"][1], x["operator_us"][1])
            ),
        ]
        for x in measured
        if "forced" not in x["call"] or (x["call"], x["backend"]) == ("plain, forced", "triton.hopper")
    ]
    header = ["Call", "Backend", "attnx", "torch", "A new length adds", "The compiled operator adds"]
    return format_markdown(header, rows)


@figure
def gpu_host_time() -> str:
    return _host_time(gpu("host-time"))


@figure
def cpu_host_time() -> str:
    return _host_time(cpu("host-time"))


@figure
def import_time() -> str:
    return f"`import attnx` adds {cpu('import-time')['ms']:.0f} ms to torch's import."


@figure
def cpu_memory() -> str:
    results = {what: cpu(f"memory-{name}") for name, what in _CPU_DERIVATIVES.items()}
    rows = [[what, ", ".join(map(str, x["shape"])), f"{x['added_mib']:.0f}"] for what, x in results.items()]
    return format_markdown(["What", "B, H, L, D", "MiB"], rows)


@figure
def many_sequences() -> str:
    by_sizes = measurements.many_sequences_ratios()
    titles = ["{} heads of {}, n = {}".format(*sizes.split(",")) for sizes in by_sizes]
    rows = [
        [name, *("/".join(map(ratio, ratios[name])) for ratios in by_sizes.values())]
        for name in next(iter(by_sizes.values()))
    ]
    return format_markdown(["Call", *titles], rows)


@figure
def patterns() -> str:
    def passes(by_pass: dict[str, float] | None, show: Callable[[float], str]) -> str:
        return "/".join(show(by_pass[x]) for x in PASSES) if by_pass else ""

    def cells(entry: dict[str, Any]) -> list[str]:
        return [passes(entry["ms"], number), *(passes(entry["ratios"].get(x), ratio) for x in FLEX_PEERS)]

    measured, rows = gpu("functions")["rows"], []
    for name, pattern in _PATTERNS.items():
        batch, heads, kv_heads, length, size = WORKLOADS[name].shape
        shape = f"{batch}, {heads}{f'/{kv_heads}' * (kv_heads != heads)}, {length}, {size}"
        bare = measured[name].get(MASK_MOD, {}).get("ms")
        rows.append([pattern, shape, *cells(measured[name][COMPAT]), passes(bare, number)])
        if dense := measured[name].get(DENSE):
            rows.append(["the same as a dense bool `attn_mask`", "", *cells(dense), ""])
    header = ["Pattern", "B, H (/Hkv), L, D", "attnx, ms", "Compiled FlexAttention"]
    header += ["The same on flash-attn-4", "attnx with `mask_mod` alone, ms"]
    long = measured[LONG_MASK][COMPAT]
    return (
        f"{format_markdown(header, rows)}\n\n"
        f"`create_block_mask` for documents of {WORKLOADS[LONG_MASK].shape.length:,} tokens in all takes "
        f"{number(long['ms']['create_block_mask'])} ms and {long['peak_mib']:.0f} MiB. One forward with it "
        f"takes {number(long['ms']['forward'])} ms."
    )


@figure
def derivatives() -> str:
    def cell(row: dict[str, Any] | None) -> str:
        return f"{number(row['ms'])} ms, {row['peak_mib']:.0f} MiB" if row else ""

    names = {"jvp": "`torch.func.jvp`", "penalty": "A gradient penalty"}
    columns = {
        "attnx": "attnx",
        "attnx, long": "At ten times the length",
        "sdpa-math": "SDPA's math kernel",
        "jvp-flash-attention": "jvp-flash-attention",
    }
    rows = []
    for workload, what in names.items():
        found = measurements.derivative_rows(workload)
        rows.append([what, str(found["attnx"]["length"]), *(cell(found.get(name)) for name in columns)])
    return format_markdown(["What", "Length", *columns.values()], rows)


@figure
def deberta() -> str:
    def cell(result: dict[str, Any]) -> str:
        return f"{number(result['ms'])} ms, {result['peak_gib']:.1f} GiB"

    rows = [
        [batch, cell(stock), cell(ours), ratio(stock["ms"] / ours["ms"])]
        for batch, (stock, ours) in measurements.model_pairs().items()
    ]
    return format_markdown(["DeBERTa-v3-base", 'Stock, `"eager"`', "attnx", "Ratio"], rows)


@figure
def continuous_batching() -> str:
    rows = []
    for x in gpu("batching")["results"]:
        is_ours = x["attention"] == "attnx"
        graphs = ("yes" if x["cuda_graphs"] else "no") + ", its default" * (x["cuda_graphs"] == is_ours)
        times = map(number, (x["first_s"], x["seconds"], x["tokens_per_s"]))
        rows.append(["attnx" if is_ours else '`"sdpa"`', graphs, *times])
    header = ["Attention", "CUDA graphs", "First generation, s", "Later ones, s", "New tokens/s"]
    return format_markdown(header, rows)


@figure
def cross_entropy() -> str:
    report = gpu("cross-entropy")
    rows = [
        [name, number(x["forward_ms"]), number(x["step_ms"]), f"{x['peak_gib']:.2f}"]
        for name, x in report["rows"].items()
    ]
    table = format_markdown(["", "Forward, ms", "With backward, ms", "GiB above the logits"], rows)
    return (
        f"{table}\n\nThe relative error is {report['errors']['loss']:.1e} in the loss and "
        f"{report['errors']['gradient']:.1e} in the gradient, which is rounded to bfloat16."
    )


@figure
def ring() -> str:
    single, ranks = (gpu("ring")[name] for name in ("single_ms", "ranks_ms"))
    times = [f"{number(ms)} ms" for ms in (single, sum(ranks))]
    shares = [ratio(sum(ranks) / single), ratio(max(ranks) / statistics.fmean(ranks))]
    header = ["Single call", "All ranks", "Total over the single call", "Slowest rank over the mean"]
    return format_markdown(header, [times + shares])
