"""The benchmark's results as tables, for the terminal or in Markdown."""

import statistics
from typing import NamedTuple

from attnx._core.text import format_markdown, format_table
from attnx._tools.bench.chain import LAYERS
from attnx._tools.bench.contestant import Side
from attnx._tools.bench.results import PASSES, PEERS, Json, failures, fastest, timed_entries
from attnx._tools.bench.workloads import SWAP_PREFIX

NOTHING = "-"
_MOST_FAILURES = 8
_FAILURE_WIDTH = 150

_RATIO_COLUMNS = {
    "attnx, all peers": (Side.UNFORCED, "all"),
    "attnx, torch": (Side.UNFORCED, "torch"),
    "no flash-attn, torch": (Side.WITHOUT_FLASH, "torch"),
    "own kernel, all peers": (Side.OWN_KERNEL, "all"),
    "own kernel, torch": (Side.OWN_KERNEL, "torch"),
}


class _Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]

    def render(self, markdown: bool) -> str:
        if markdown:
            return f"{self.caption}\n\n{format_markdown(self.header, self.rows)}"
        header = [title.replace(", ", ",\n") for title in self.header]
        return f"{self.caption}\n{format_table(header, self.rows)}"


def _number(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _both(entry: Json, unit: str) -> str:
    return "/".join(_number(entry[f"{which}_{unit}"]) for which in PASSES)


def _times(report: Json) -> _Table:
    rows = []
    for workload, result in report["workloads"].items():
        row = [workload]
        for side in (Side.UNFORCED, Side.OWN_KERNEL, Side.TORCH, Side.FLASH_ATTN):
            name, entry = fastest(result, (side,)) or ("", {})
            label = (entry.get("route") or name).removeprefix("triton." if side is Side.OWN_KERNEL else "")
            row.append(f"{_both(entry, 'ms')} {label}" if entry else NOTHING)
        peaks = (timed_entries(result).get(name, {}).get("peak_mib") for name in ("attnx", "sdpa"))
        rows.append([*row, "/".join(map(_number, peaks))])
    header = ["workload", "attnx", "own kernel", "best of torch", "best flash-attn", "peak MiB, attnx/SDPA"]
    return _Table("Milliseconds, forward/step.", header, rows)


def _ratios(report: Json) -> _Table:
    rows = []
    for workload, result in report["workloads"].items():
        ratios = (result["ratios"][side.value][peers] for side, peers in _RATIO_COLUMNS.values())
        cells = (
            "/".join(f"{ratio[which]:.2f}" for which in PASSES) if ratio else NOTHING for ratio in ratios
        )
        rows.append([workload, *cells])
    caption = "The fastest peer's time over ours, forward/step. Above 1, attnx is faster."
    return _Table(caption, ["workload", *_RATIO_COLUMNS], rows)


def _chains(report: Json, title: str) -> _Table:
    rows, ratios = [], []
    for workload, result in report["workloads"].items():
        theirs, ours = (timed_entries(result).get(name, {}) for name in ("sdpa", "attnx"))
        times = [theirs.get("chain_us"), ours.get("chain_us")]
        if not any(times):
            continue
        ratio = NOTHING
        if all(times):
            ratios.append(theirs["chain_us"] / ours["chain_us"])
            ratio = f"{ratios[-1]:.2f}"
        rows.append([workload, *map(_number, times), ours.get("route", NOTHING), ratio])
    if len(ratios) > 1:
        rows.append(
            [f"geometric mean of {len(ratios)}", "", "", "", f"{statistics.geometric_mean(ratios):.2f}"]
        )
    caption = f"{title}: microseconds for a layer in a chain of {LAYERS}. Above 1, attnx is faster."
    return _Table(caption, ["workload", "SDPA", "attnx", "route", "ratio"], rows)


def _part(report: Json, swap: bool) -> Json:
    """The report with only the calls of the set "swap", or with only the other workloads."""
    results = report["workloads"].items()
    return report | {"workloads": {name: x for name, x in results if name.startswith(SWAP_PREFIX) == swap}}


def _decoding(report: Json) -> _Table:
    rows = []
    for workload, result in report["workloads"].items():
        entries = [(name, entry) for name, entry in timed_entries(result).items() if "graph_ms" in entry]
        entries.sort(key=lambda pair: pair[1]["graph_ms"])
        for sides in ((Side.UNFORCED,), (Side.OWN_KERNEL,), (Side.TORCH, Side.FLASH_ATTN)):
            for name, entry in [pair for pair in entries if pair[1]["side"] in sides][:1]:
                rate, copy = entry["cache_gb_per_s"], result["copy_gb_per_s"]
                rows.append(
                    [workload, name, *map(_number, (entry["graph_ms"], rate, copy)), f"{rate / copy:.0%}"]
                )
    header = ["workload", "contestant", "ms", "cache GB/s", "copy GB/s", "share"]
    return _Table("Decoding in a CUDA graph: attnx, its own kernel and the fastest peer.", header, rows)


def _fastest_first(result: Json) -> list[tuple[str, Json]]:
    return sorted(timed_entries(result).items(), key=lambda pair: pair[1]["step_ms"])


def _figures(entry: Json, ours: Json | None) -> dict[str, str]:
    """A contestant's cells, by their column's title."""
    ratios = ours and "/".join(f"{entry[f'{x}_ms'] / ours[f'{x}_ms']:.2f}" for x in PASSES)
    return {
        "ms forward/step": _both(entry, "ms"),
        "time over attnx's": ratios or NOTHING,
        "TFLOP/s": _both(entry, "tflops"),
        "peak MiB": _number(entry["peak_mib"]),
        "us in a chain": _number(entry.get("chain_us")),
        "ms in a graph": _number(entry.get("graph_ms")),
        "cache GB/s": _number(entry.get("cache_gb_per_s")),
    }


def _contestants(
    workload: str, result: Json, figures: dict[str, dict[str, str]], titles: list[str]
) -> _Table:
    rows = [[name, *(row[title] for title in titles)] for name, row in figures.items()]
    return _Table(f"{workload}: {result['description']}", ["contestant", *titles], rows)


def details(report: Json, markdown: bool = False) -> str:
    """Every contestant that was timed, workload by workload."""
    tables, titles = [], ["ms forward/step", "TFLOP/s", "peak MiB", "us in a chain"]
    for workload, result in report["workloads"].items():
        figures = {name: _figures(entry, None) for name, entry in _fastest_first(result)}
        tables.append(_contestants(workload, result, figures, titles))
    return "\n\n".join(table.render(markdown) for table in tables)


def _machine(report: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return f"{report['device']}; {versions}"


def _failures(report: Json) -> str:
    if not (failed := failures(report)):
        return ""
    lines = [f"- {' '.join(failure.split())[:_FAILURE_WIDTH]}" for failure in failed[:_MOST_FAILURES]]
    return "\n".join([f"Failures ({len(failed)}; the JSON has each in full):", *lines])


def summary(report: Json, markdown: bool = False) -> str:
    """A line or two for each workload, and what went wrong."""
    others = _part(report, swap=False)
    chains = (_chains(others, "Short steps"), _chains(_part(report, swap=True), "The swap"))
    tables = (_times(others), _ratios(others), _decoding(others), *chains)
    rendered = (table.render(markdown) for table in tables if table.rows)
    return "\n\n".join(filter(None, [_machine(report), *rendered, _failures(report)]))


def _verdict(ours: Json, peer: tuple[str, Json] | None) -> str:
    work = "forward" if ours["step_ms"] == ours["forward_ms"] else "step"
    time = f"attnx takes {_number(ours['step_ms'])} ms for a {work}, on {ours['route']}"
    if peer is None:
        return f"{time}."
    ratio = peer[1]["step_ms"] / ours["step_ms"]
    return f"{time}: {ratio:.2f} times the speed of the fastest peer, {peer[0]}."


def one_workload(report: Json, markdown: bool = False, brief: bool = False) -> str:
    """The verdict on a report's only workload, and one table. A brief one has attnx and its fastest peer."""
    ((workload, result),) = report["workloads"].items()
    entries = _fastest_first(result)
    ours = next((entry for _, entry in entries if entry["side"] == Side.UNFORCED), None)
    peer = fastest(result, PEERS["all"])
    if brief and ours:
        entries = [pair for pair in entries if pair[1] is ours or pair == peer]
    figures = {name: _figures(entry, ours) for name, entry in entries}
    titles = [
        x for x in next(iter(figures.values()), ()) if any(row[x] != NOTHING for row in figures.values())
    ]
    table = _contestants(workload, result, figures, titles)
    verdict, shown = _verdict(ours, peer) if ours else "", table.render(markdown) if table.rows else ""
    return "\n\n".join(filter(None, [verdict, shown, _failures(report), _machine(report)]))
