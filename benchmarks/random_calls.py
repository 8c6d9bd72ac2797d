"""Times seeded random calls through torch's SDPA and through attnx, each in a chain of layers.

    python -m benchmarks.random_calls --seed 1 --count 200 --json random.json
    python -m benchmarks.random_calls --seed 1 --only 17 42 --also triton.portable --kernels --json two.json
    python -m benchmarks.random_calls --swap       # the calls of `attnx bench --only swap` instead

A ratio is SDPA's time over attnx's. The exit code is 1 if attnx failed on a call or gave a wrong result.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import attnx
from attnx._core.text import format_table
from attnx._routing import registry
from attnx._tools.bench import results
from attnx._tools.bench.ours import UNFORCED, forced_name
from attnx._tools.bench.torch_peers import SDPA
from attnx._tools.bench.workloads import SETS, Workload
from attnx._tools.cli._flags import integer_from, present_device
from benchmarks.chains import Row, Settings, measure
from benchmarks.draws import draw_call

SLOW = 0.85
_PERCENTILES = (5, 10, 25, 50, 75, 90, 95)
_MOST_ROWS_IN_FULL = 32
_PROBLEM_WIDTH = 160


def table(rows: Sequence[Row], also: Sequence[str]) -> str:
    names = [SDPA, UNFORCED, *map(forced_name, also)]
    lines = []
    for row in rows:
        times = (row["contestants"].get(name, {}).get("us") for name in names)
        cells = ["-" if us is None else f"{us:.1f}" for us in times]
        call = row["name"] if row["name"] in {w.name for w in SETS["swap"]} else row["description"]
        lines.append([str(row["index"]), *cells, row["route"] or "-", f"{row['ratio']:.2f}", call])
    return format_table(["index", "SDPA us", "attnx us", *also, "route", "ratio", "call"], lines)


def problems(rows: Sequence[Row]) -> Iterator[tuple[Row, str, str]]:
    """What went amiss: in which row, with whom, and how."""
    for row in rows:
        for name, entry in ({"the process": row} | row["contestants"]).items():
            for kind in ("failed", "wrong"):
                if kind in entry:
                    yield row, name, f"{kind}: {' '.join(entry[kind].split())[:_PROBLEM_WIDTH]}"


def summary(rows: Sequence[Row], also: Sequence[str] = ()) -> str:
    """The slow rows, or all if they are few, then the problems and the ratios' statistics."""
    timed = [row for row in rows if "ratio" in row]
    by_ratio = sorted(timed, key=lambda row: row["ratio"])
    slow = [row for row in by_ratio if row["ratio"] < SLOW]
    shown = timed if len(rows) <= _MOST_ROWS_IN_FULL else slow
    lines = [table(shown, also), ""] if shown else []
    lines += [f"{row['index']} ({row['description']}): {name} {how}" for row, name, how in problems(rows)]
    lines.append(f"{len(timed)} of {len(rows)} calls were timed, and {len(slow)} are under {SLOW}.")
    if timed:
        worst, ratios = by_ratio[0], [row["ratio"] for row in by_ratio]
        lines.append(f"Worst: {worst['ratio']:.2f}, index {worst['index']} ({worst['description']})")
        quantiles = (f"{p}% {ratios[round(p / 100 * (len(ratios) - 1))]:.2f}" for p in _PERCENTILES)
        lines.append(f"Quantiles: {', '.join(quantiles)}")
        lines.append(f"Geometric mean: {statistics.geometric_mean(ratios):.3f}")
    return "\n".join(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, defaults = parser.add_argument, Settings._field_defaults
    add("--seed", type=int, default=0)
    add("--count", type=integer_from(1), default=200)
    add("--swap", action="store_true", help="time the set 'swap' instead of random calls")
    add("--only", type=integer_from(0), nargs="+", metavar="INDEX", help="time these rows alone")
    add("--also", nargs="+", default=[], metavar="BACKEND", help="force each of these too, where it fits")
    add("--kernels", action="store_true", help="add a layer's GPU time by kernel to the JSON")
    add("--json", type=Path, help="write every row here, after each")
    add("--device", help="default: the best of this machine")
    add("--jobs", type=integer_from(0), help="processes that compile first; 0 if Triton's cache is warm")
    add("--budget", type=float, default=defaults["budget_ms"], metavar="MS", help="for each measurement")
    add("--timeout", type=float, default=defaults["timeout_s"], metavar="S", help="for each row")
    return parser


def _chosen(options: argparse.Namespace) -> dict[int, Workload]:
    if not options.swap:
        return {index: draw_call(options.seed, index) for index in options.only or range(options.count)}
    calls = SETS["swap"]
    if max(options.only or [0]) >= len(calls):
        raise attnx.InvalidInputError(f"--only is {options.only}, but the last index is {len(calls) - 1}.")
    return {index: calls[index] for index in options.only or range(len(calls))}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        calls, device = _chosen(options), present_device(options.device)
        for name in options.also:
            registry.members(name)
        header = results.describe_machine(device) | {"seed": None if options.swap else options.seed}
        if options.json:  # so that a bad path costs no measuring
            results.save(header | {"rows": []}, options.json)
    except attnx.InvalidInputError as error:
        parser.error(str(error))
    jobs = options.jobs
    if jobs is None:
        jobs = (
            min(Settings._field_defaults["jobs"], (os.cpu_count() or 1) - 1) if device.type == "cuda" else 0
        )

    def indexed(rows: list[Row]) -> list[Row]:
        return [{"index": index} | row for index, row in zip(calls, rows, strict=False)]

    def save(rows: list[Row]) -> None:
        if options.json:
            results.save(header | {"rows": indexed(rows)}, options.json)

    settings = Settings(device, options.also, options.kernels, jobs, options.budget, options.timeout)
    rows = indexed(measure(list(calls.values()), settings, save))
    print(header["device"], summary(rows, options.also), sep="\n")
    return int(any(name != SDPA for _, name, _ in problems(rows)))


if __name__ == "__main__":
    sys.exit(main())
