"""The README's table: what a user gains, and where attnx loses."""

import statistics
from collections.abc import Iterable

from attnx._core.text import format_markdown
from benchmarks.flex_contestants import COMPAT, FLEX, FLEX_FA4, MASK_MOD, OURS
from docs import measurements
from docs.measurements import cpu, gpu, layer_ratio, ratio

_FASTEST = "the fastest peer"
_LAYERS = "docs/benchmarks.md#one-layer"
_SERVING = "docs/benchmarks.md#large-heads-and-serving"
_RANDOM = "docs/benchmarks.md#random-calls"
_MODELS = "docs/benchmarks.md#whole-models"
_PATTERNS = "docs/functions.md#speed"


def _span(ratios: Iterable[float]) -> str:
    ordered = sorted(ratios)
    return " to ".join(dict.fromkeys(map(ratio, (ordered[0], ordered[-1]))))


def _spread(ratios: list[float]) -> str:
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    return f"{_span(ratios)}; mean {ratio(mean)}, median {ratio(median)}"


def _layers(*workloads: str) -> str:
    return _span(map(layer_ratio, workloads))


def _serving(*prefixes: str) -> str:
    return _span(x["ratio"] for x in gpu("serving") if x["workload"].startswith(prefixes))


def _ordinary() -> list[list[str]]:
    swap = list(measurements.swap_ratios().values())
    drawn = measurements.random_ratios()
    longer = measurements.longer_random_ratios()
    models = [x["ratio"] for x in gpu("models")["swaps"]]
    return [
        [
            f"[{len(swap)} calls of well-known models](docs/benchmarks.md#the-swap)",
            "SDPA",
            _spread(swap),
        ],
        [f"[{len(drawn)} random calls]({_RANDOM})", "SDPA", _spread(drawn)],
        [f"The {len(longer)} of those with over {measurements.FEW_KEYS} keys", "SDPA", _spread(longer)],
        [
            f"[Long steps]({_LAYERS}): plain or causal, at head sizes 64 to 192",
            _FASTEST,
            _layers("plain-8k", "causal-8k", "llama-gqa", "mla", "length-9216", "head-80", "head-96"),
        ],
        [f"[Decoding]({_LAYERS}), also from pages", _FASTEST, _layers("decode", "decode-b1", "paged")],
        [f"[{len(models)} whole models]({_MODELS})", "SDPA", _span(models)],
    ]


def _special() -> list[list[str]]:
    derivatives = [measurements.derivative_rows(name) for name in ("jvp", "penalty")]
    return [
        [f"[T5's learned bias]({_LAYERS})", _FASTEST, _layers("t5-2k", "t5-16k")],
        [
            f"[ALiBi, or a learned dense bias]({_LAYERS})",
            _FASTEST,
            _layers("alibi", "alibi-dropout", "bias-grad", "pair-bias"),
        ],
        [
            f"[Windows, softcap, sinks, packing]({_LAYERS})",
            _FASTEST,
            _layers("window", "gemma2", "sinks", "packed"),
        ],
        [
            f"[Score and mask functions]({_PATTERNS})",
            "compiled FlexAttention",
            _span(measurements.pattern_ratios(FLEX, "step", (COMPAT, MASK_MOD))),
        ],
        [f"[Head size 512]({_SERVING})", "SDPA", _serving("head-512", "vae-512")],
        [
            "[A JVP, or a gradient penalty](docs/derivatives.md#speed)",
            "SDPA's math kernel",
            _span(x["sdpa-math"]["ms"] / x["attnx"]["ms"] for x in derivatives),
        ],
    ]


def _losses() -> list[list[str]]:
    slow = [x for x in measurements.random_ratios() if x < 1]
    tiny = [x["torch_us"] / x["us"] for x in cpu("host-time") if x["torch_us"]]
    models = [x["ratio"] for x in gpu("models")["swaps"] if x["model"] in ("vit", "generate-135m")]
    sequences = [
        x for calls in measurements.many_sequences_ratios().values() for call in calls.values() for x in call
    ]
    first = {x["name"]: x["first_s"] for x in gpu("first-step")["rows"]}
    return [
        [f"[{len(slow)} of the random calls]({_RANDOM})", "SDPA", _span(slow)],
        [f"[ViT-base, and generation by a small Llama]({_MODELS})", "SDPA", _span(models)],
        [
            f"[Forwards]({_LAYERS}) of short calls, or with sinks",
            _FASTEST,
            _span(layer_ratio(name, "forward") for name in ("length-77", "length-1000", "sinks")),
        ],
        [
            "[A deterministic backward](docs/benchmarks.md#a-deterministic-backward) on attnx's own kernels",
            "flash-attn-4",
            _span(x["ratio"] for x in gpu("deterministic")),
        ],
        [
            f"[Forwards with a fixed pattern]({_PATTERNS}), as a function or a dense mask",
            "FlexAttention on flash-attn-4",
            _span(measurements.pattern_ratios(FLEX_FA4, "forward", OURS)),
        ],
        [f"[MLA decoding]({_SERVING})", "FlashAttention-3", _serving("mla")],
        [f"[Prefill into a paged cache]({_SERVING})", "flash-attn-4", _serving("mixed", "prefills")],
        ["[Tiny calls on a CPU](docs/benchmarks.md#host-time)", "SDPA", _span(tiny)],
        ["[Many short sequences on a CPU](docs/benchmarks.md#on-a-cpu)", "SDPA", _span(sequences)],
        [
            "[T5's first step](docs/benchmarks.md#the-first-step), which compiles kernels",
            "SDPA",
            f"{first['t5-attnx']:.0f} s in place of {first['t5-stock']:.0f} s",
        ],
    ]


def headline() -> str:
    groups = {
        "Ordinary calls": _ordinary(),
        "Patterns, biases and more, mostly as steps": _special(),
        "Where attnx loses, always or at times": _losses(),
    }
    rows = [row for title, group in groups.items() for row in ([f"**{title}**", "", ""], *group)]
    return format_markdown(["", "Against", "Speed-up"], rows)
