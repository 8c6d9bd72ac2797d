"""Which workloads run, and which contestants enter each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from attnx._core.errors import InvalidInputError
from attnx._routing import registry
from attnx._tools.bench import flash_peers, ours, torch_peers
from attnx._tools.bench.contestant import Contestant
from attnx._tools.bench.workloads import SETS, WORKLOADS, Workload


def select_workloads(patterns: Sequence[str]) -> list[Workload]:
    """The workloads that names, shell-style patterns and names of sets stand for."""
    chosen: list[Workload] = []
    for pattern in patterns:
        _check_known("workload", pattern, [*SETS, *WORKLOADS])
        chosen += SETS.get(pattern) or [w for name, w in WORKLOADS.items() if fnmatchcase(name, pattern)]
    return list(dict.fromkeys(chosen))


def _check_known(kind: str, pattern: str, names: Sequence[str]) -> None:
    if not any(_matches(name, [pattern]) for name in names):
        raise InvalidInputError(f"No {kind} matches {pattern!r}. The known names are {', '.join(names)}.")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern fits the name or its last word, so that "fa2" means "attnx/flash.fa2" too."""
    last_word = name.replace("/", ".").rpartition(".")[2]
    return any(fnmatchcase(name, pattern) or last_word == pattern for pattern in patterns)


@dataclass(frozen=True)
class Lineup:
    """The user's choice of contestants."""

    only: Sequence[str] = ()  # patterns; none means all but the very slow, or in a swap attnx and SDPA
    skips: Sequence[str] = ()  # WORKLOAD:CONTESTANT, both patterns

    def check(self, workloads: Sequence[Workload]) -> None:
        forced = map(ours.forced_name, registry.backends())
        names = [ours.UNFORCED, ours.WITHOUT_FLASH, *forced, *torch_peers.NAMES, *flash_peers.NAMES]
        for pattern in self.only:
            _check_known("contestant", pattern, names)
        for skip in self.skips:
            workload, colon, contestant = skip.partition(":")
            if not colon:
                raise InvalidInputError(
                    f"Cannot skip {skip!r}. Give WORKLOAD:CONTESTANT, as in 'gemma2:fa2'."
                )
            _check_known("workload", workload, list(WORKLOADS | {w.name: w for w in workloads}))
            _check_known("contestant", contestant, names)

    def admits(self, workload: Workload, contestant: Contestant) -> bool:
        pairs = [skip.split(":", 1) for skip in self.skips]
        if _matches(contestant.name, [whom for where, whom in pairs if fnmatchcase(workload.name, where)]):
            return False
        if self.only:
            return _matches(contestant.name, self.only)
        if workload.is_swap:
            return contestant.name in (ours.UNFORCED, torch_peers.SDPA)
        return not contestant.on_request
