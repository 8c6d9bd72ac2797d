"""What follows from the measurements of benchmarks.flex: errors, ratios and tables."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from attnx._core.text import format_table
from benchmarks.flex_contestants import FLEX, OURS, PEERS
from benchmarks.flex_workloads import LONG_MASK

Row = dict[str, dict[str, Any]]  # a workload's entries, by contestant

TOLERANCE = 0.03  # of the relative error, between two results that are each rounded to bfloat16
_PROBLEM_WIDTH = 400
_MOST_KERNELS = 8
_KERNEL_WIDTH = 48


def compare(row: Row) -> None:
    """Adds to the entries their errors against FlexAttention's results, and to ours the peers' ratios."""
    expected = row.get(FLEX, {}).get("sketches", {})
    for name, entry in row.items():
        sketches = {} if name == FLEX else entry.get("sketches", {})
        entry["errors"] = {
            part: math.dist(x, expected[part]) / (math.hypot(*expected[part]) or 1.0)
            for part, x in sketches.items()
            if part in expected
        }
        wrong = [f"{part} is off by {x:.2g}" for part, x in entry["errors"].items() if not x <= TOLERANCE]
        entry["wrong"] = ", ".join(wrong) or None
        if name in OURS:
            entry["ratios"] = {peer: _ratios(row[peer], entry) for peer in PEERS if peer in row}


def _ratios(peer: dict[str, Any], ours: dict[str, Any]) -> dict[str, float]:
    return {
        name: ms / ours["ms"][name] for name, ms in peer.get("ms", {}).items() if name in ours.get("ms", {})
    }


def problems(rows: Mapping[str, Row]) -> Iterator[tuple[str, str]]:
    """What went amiss: with which contestant, and a line about it."""
    for workload, row in rows.items():
        for name, entry in row.items():
            for kind in ("failed", "wrong", "profile_failed"):
                if entry.get(kind):
                    yield (
                        name,
                        f"{workload}, {name}: {kind}: {' '.join(entry[kind].split())[:_PROBLEM_WIDTH]}",
                    )


def _number(x: float | None, style: str) -> str:
    return "-" if x is None else format(x, style)


def _both_passes(numbers: Mapping[str, float], style: str) -> str:
    return "/".join(_number(numbers.get(name), style) for name in ("forward", "step")) if numbers else "-"


def _cells(entry: dict[str, Any]) -> list[str]:
    errors = entry["errors"].values()
    return [
        _both_passes(entry.get("ms", {}), ".3f"),
        *[_both_passes(entry.get("ratios", {}).get(peer, {}), ".2f") for peer in PEERS],
        _number(entry.get("peak_mib"), ".0f"),
        "WRONG" if entry["wrong"] else _number(max(errors, default=None), ".4f"),
        "FAILED" if "failed" in entry else entry.get("route", ""),
    ]


def _long_mask(row: Row) -> Iterator[str]:
    for entry in row.values():
        if ms := entry.get("ms"):
            memory = "" if entry["peak_mib"] is None else f" and {entry['peak_mib']:.1f} MiB"
            yield (
                f"{LONG_MASK}: create_block_mask takes {ms['create_block_mask']:.2f} ms{memory}. "
                f"A forward with its mask takes {ms['forward']:.2f} ms on {entry['route']}."
            )


def summary(rows: Mapping[str, Row]) -> str:
    header = ["workload", "contestant", "ms", *[f"{x} / it" for x in PEERS], "peak MiB", "error", "route"]
    lines = [
        [workload, name + "*" * entry.get("is_reused", False), *_cells(entry)]
        for workload, row in rows.items()
        for name, entry in row.items()
        if workload != LONG_MASK
    ]
    legend = "Times and ratios are forward/step. The error is the largest relative one against flex."
    table = [format_table(header, lines), legend] if lines else []
    return "\n".join([*table, *_long_mask(rows.get(LONG_MASK, {})), *[line for _, line in problems(rows)]])


def kernel_table(rows: Mapping[str, Row]) -> str:
    lines = []
    for workload, row in rows.items():
        for name, entry in row.items():
            if slowest := list(entry.get("kernels_us", {}).items())[:_MOST_KERNELS]:
                kernels = "\n".join(kernel[:_KERNEL_WIDTH] for kernel, _ in slowest)
                lines.append([workload, name, "\n".join(f"{us:.0f}" for _, us in slowest), kernels])
    return format_table(["workload", "contestant", "us", "kernel"], lines)
