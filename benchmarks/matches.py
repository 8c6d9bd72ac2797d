"""Times a call of attnx against one peer, and compares their results."""

import argparse
import statistics
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._tools.bench.timing import free_memory, median_ms
from benchmarks.routes import routes_taken
from benchmarks.tables import add_json_flag, format_rows, save

Run = Callable[[], Tensor]
_ROUNDS = 3  # in which the two take turns, since a card's clock drifts


class Match(NamedTuple):
    ours: Run
    peer_name: str
    peer: Run | None


class Setup(NamedTuple):
    device: torch.device
    backend: str | None
    is_toy: bool

    def sized(self, *sizes: int) -> list[int]:
        return [-(-n // 64) if self.is_toy else n for n in sizes]

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def heads_first(self, batch: int, heads: int, rows: int, size: int) -> Tensor:
        return self.randn(batch, rows, heads, size).transpose(1, 2)

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def cache(self, lengths: Sequence[int], heads: int, size: int, page: int) -> tuple[Tensor, Tensor | None]:
        """A cache and, given a page size, its shuffled block table."""
        if not page:
            return self.heads_first(len(lengths), heads, max(lengths), size), None
        pages = len(lengths) * -(-max(lengths) // page)
        table = torch.randperm(pages, dtype=torch.int32, device=self.device).view(len(lengths), -1)
        return self.heads_first(pages, heads, page, size), table


Workloads = Mapping[str, Callable[[Setup], Match]]


def measure(match: Match, device: torch.device) -> dict[str, Any]:
    with routes_taken() as routes:
        found = match.ours().float()
    runs = [run for run in (match.ours, match.peer) if run is not None]
    rounds = [[median_ms(run, device, 30) for run in runs] for _ in range(_ROUNDS)]
    ms = [statistics.median(times) for times in zip(*rounds, strict=True)]
    row = {"backend": "+".join(routes), "ms": ms[0], "peer": match.peer_name}
    if match.peer is None:
        return row | dict.fromkeys(("peer_ms", "ratio", "difference"))
    expected = match.peer().float()
    difference = ((found - expected).norm() / expected.norm()).item()
    return row | {"peer_ms": ms[1], "ratio": ms[1] / ms[0], "difference": difference}


def run_matches(
    workloads: Workloads, description: str | None, arguments: list[str] | None
) -> list[dict[str, Any]]:
    """The command line of a script that times these workloads."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN")
    parser.add_argument("--backend", help="force this one")
    add_json_flag(parser)
    parser.add_argument("--toy", action="store_true", help="tiny sizes")
    chosen, rows = parser.parse_args(arguments), []
    names = [name for name in workloads if any(fnmatchcase(name, pattern) for pattern in chosen.only)]
    if not names:
        parser.error(f"no workload is named like {chosen.only}; choose from {', '.join(workloads)}")
    if not (chosen.toy or torch.cuda.is_available()):
        parser.error("the full sizes need a GPU; pass --toy")
    setup = Setup(torch.device("cpu" if chosen.toy else "cuda"), chosen.backend, chosen.toy)
    for name in names:
        torch.manual_seed(0)
        rows.append({"workload": name, **measure(workloads[name](setup), setup.device)})
        free_memory()
        save(rows, chosen.json)  # after every result, so that a run cut short keeps what it measured
    print(format_rows(rows))
    return rows
