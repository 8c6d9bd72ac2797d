"""Prints a benchmark's results."""

from collections.abc import Mapping, Sequence
from typing import Any

from attnx._core.text import format_table


def format_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    """A table with a column for each key."""
    cells = [
        ["-" if x is None else f"{x:.4g}" if isinstance(x, float) else str(x) for x in row.values()]
        for row in rows
    ]
    return format_table(list(rows[0]), cells)
