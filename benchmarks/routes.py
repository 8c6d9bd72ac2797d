"""Tells which backends a piece of work ran on."""

import collections
import contextlib
from collections.abc import Iterator

from attnx._routing import router


@contextlib.contextmanager
def routes_taken() -> Iterator[dict[str, int]]:
    """Counts the block's calls to attnx, by backend."""
    counts: dict[str, int] = collections.defaultdict(int)

    def count(routed: router.RoutedCall) -> None:
        counts[routed.backend.name] += 1

    router.observers.append(count)
    try:
        yield counts
    finally:
        router.observers.remove(count)
