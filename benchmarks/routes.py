"""Tells which backends a piece of work ran on."""

import collections
import contextlib
from collections.abc import Iterator

from attnx._routing import announcing


@contextlib.contextmanager
def routes_taken() -> Iterator[dict[str, int]]:
    """Counts the block's calls to attnx, by backend."""
    counts: dict[str, int] = collections.defaultdict(int)

    def count(routed: announcing.RoutedCall) -> None:
        counts[routed.backend.name] += 1

    announcing.observers.append(count)
    try:
        yield counts
    finally:
        announcing.observers.remove(count)
