"""Times training steps with score and mask functions, through attnx and through FlexAttention.

    python -m benchmarks.flex --json first.json
    python -m benchmarks.flex --only swin table-2d --peers-from first.json --kernels
    python -m benchmarks.flex --toy                # tiny sizes, which a CPU can run

attnx            attnx.compat.flex_attention, with a block mask that is built outside the timing
attnx-mask-mod   scaled_dot_product_attention with mask_mod, and no block mask
attnx-dense      scaled_dot_product_attention with the pattern as a bool tensor
flex             compiled FlexAttention, against whose results the others are checked
flex-fa4         the same on flash-attn-4, if that is installed and nothing captured is learned

A ratio is the peer's time over ours. The exit code is 1 if attnx failed or gave a wrong result.
"""

import argparse
import collections
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attnx
from attnx._tools.bench import results, timing
from attnx._tools.cli._flags import checked_timeout, integer_from, present_device
from benchmarks import flex_report, flex_tasks
from benchmarks.flex_contestants import OURS, PEERS, contestants_of
from benchmarks.flex_report import Row
from benchmarks.flex_tasks import Entry, Pair
from benchmarks.flex_workloads import WORKLOADS
from benchmarks.pool import Task, Worker, run_tasks, stop

_FORMAT = "attnx-flex-1"
_MOST_JOBS = 15


class _Contest:
    """Fills in the rows' entries. Each pair stays with the worker that compiled it."""

    def __init__(self, pairs: Sequence[Pair], rows: dict[str, Row]) -> None:
        self._pairs, self._rows = pairs, rows
        self._owners: dict[Pair, Worker] = {}

    def _entry(self, pair: Pair) -> Entry:
        return self._rows[pair.workload][pair.contestant]

    def _run_alone(self, task: Callable[..., Entry], pair: Pair, *arguments: Any) -> Entry:
        queue = iter([Task(0, functools.partial(task, pair, *arguments))])
        ((_, result),) = run_tasks({self._owners[pair]: queue})
        return result

    def warm_up(self, pool: Sequence[Worker]) -> None:
        # The peers go first, since they take longest to compile.
        waiting = iter(sorted(enumerate(self._pairs), key=lambda item: item[1].contestant not in PEERS))

        def taken_by(worker: Worker) -> Iterator[Task]:
            for index, pair in waiting:
                self._owners[pair] = worker
                yield Task(index, functools.partial(flex_tasks.warm_up, pair))

        for index, result in run_tasks({worker: taken_by(worker) for worker in pool}):
            pair = self._pairs[index]
            self._entry(pair).update(result)
            if "failed" in result:  # at once, in case the run is cut short
                _note(f"{pair.workload}, {pair.contestant}: {result['failed']}")

    def time(self, workload: str, budget_ms: float) -> None:
        pairs = [pair for pair in self._pairs if pair.workload == workload]
        samples: dict[tuple[Pair, str], list[float]] = collections.defaultdict(list)
        # There and back again, so that a card that warms up meanwhile slows everyone alike.
        for pair in pairs + pairs[::-1]:
            if "failed" not in (entry := self._entry(pair)):
                result = self._run_alone(flex_tasks.sample, pair, budget_ms / 2)
                for name, times in result.pop("samples", {}).items():
                    samples[pair, name] += times
                entry.update(result)
        for (pair, name), times in samples.items():
            self._entry(pair).setdefault("ms", {})[name] = statistics.median(times)

    def profile(self, workload: str) -> None:
        for pair in self._pairs:
            if pair.workload == workload and pair.contestant in OURS and "failed" not in self._entry(pair):
                result = self._run_alone(flex_tasks.kernel_times, pair)
                self._entry(pair).update(
                    {"profile_failed": result["failed"]} if "failed" in result else result
                )


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _earlier_peers(path: Path, header: dict[str, Any]) -> dict[str, Row]:
    """The peers' entries in an earlier run's file."""
    remedy = "Give a file that benchmarks.flex wrote with --json."
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise attnx.InvalidInputError(f"Cannot read {path}: {error}. {remedy}") from error
    if not isinstance(report, dict) or report.get("format") != _FORMAT:
        raise attnx.InvalidInputError(f"{path} is not in the format {_FORMAT}. {remedy}")
    if report["is_toy"] != header["is_toy"]:
        raise attnx.InvalidInputError(f"{path} is for other sizes. Give --toy to both runs, or to neither.")
    header["peers_from"] = report.get("peers_from") or {"file": str(path), "device": report["device"]}
    return {
        workload: {name: entry | {"is_reused": True} for name, entry in row.items() if name in PEERS}
        for workload, row in report["rows"].items()
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, contestants = parser.add_argument, [*OURS, *PEERS]
    add("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), help="these workloads alone")
    add("--contestants", nargs="+", choices=contestants, default=contestants)
    add("--json", type=Path, help="write every row here, after each")
    add(
        "--peers-from", type=Path, metavar="FILE", help="run no peer, and use their times and results in FILE"
    )
    add("--kernels", action="store_true", help="add attnx's GPU time by kernel")
    add("--toy", action="store_true", help="tiny sizes; on a CPU FlexAttention runs only a forward")
    add("--device", help="default: the best of this machine")
    add("--jobs", type=integer_from(1), help="processes that compile side by side")
    add("--budget", type=float, default=2 * timing.BUDGET_MS, metavar="MS", help="for each measurement")
    add("--timeout", type=float, default=150.0, metavar="S", help="for each contestant in each row")
    return parser


def _measure(
    pairs: Sequence[Pair], rows: dict[str, Row], options: argparse.Namespace, save: Callable[[], None]
) -> None:
    device = pairs[0].device
    jobs = options.jobs or (min(_MOST_JOBS, (os.cpu_count() or 1) - 1) if device.type == "cuda" else 1)
    pool = [Worker(device, options.timeout) for _ in range(max(min(jobs, len(pairs)), 1))]
    contest, start = _Contest(pairs, rows), time.perf_counter()
    try:
        contest.warm_up(pool)
        _note(
            f"Compiling {len(pairs)} calls, {len(pool)} at a time, took {time.perf_counter() - start:.0f} s."
        )
        for workload, row in rows.items():
            contest.time(workload, options.budget)
            flex_report.compare(row)
            save()
        if options.kernels:  # last, since a process that has profiled launches its kernels more slowly
            for workload in rows:
                contest.profile(workload)
                save()
    finally:
        stop(pool)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    rows: dict[str, Row] = {}

    def save() -> None:
        if options.json:
            results.save(header | {"rows": rows}, options.json)

    try:
        device, options.timeout = present_device(options.device), checked_timeout(options.timeout)
        if device.type != "cuda" and not options.toy:
            raise attnx.InvalidInputError(f"The workloads need a CUDA GPU, not {device}. Pass --toy.")
        header = {"format": _FORMAT, **results.describe_machine(device), "is_toy": options.toy}
        reused = _earlier_peers(options.peers_from, header) if options.peers_from else {}
        chosen = [name for name in options.contestants if not (options.peers_from and name in PEERS)]
        pairs = []
        for workload in dict.fromkeys(options.only):
            if names := [name for name in contestants_of(workload, device) if name in chosen]:
                pairs += [Pair(workload, name, options.toy, device) for name in names]
                rows[workload] = {name: {} for name in names} | reused.get(workload, {})
        if not pairs:
            raise attnx.InvalidInputError(f"None of {options.contestants} would run any of {options.only}.")
        save()  # so that a bad path costs no measuring
    except attnx.InvalidInputError as error:
        parser.error(str(error))

    _measure(pairs, rows, options, save)
    if options.kernels:
        print(flex_report.kernel_table(rows), end="\n\n")
    print(header["device"], flex_report.summary(rows), sep="\n")
    if source := header.get("peers_from"):
        print(f"* Not measured in this run, but taken from {source['file']}, on {source['device']}.")
    return int(any(name in OURS for name, _ in flex_report.problems(rows)))


if __name__ == "__main__":
    sys.exit(main())
