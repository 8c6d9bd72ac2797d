"""Prints and saves a benchmark's results."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attnx._core.text import format_table


def format_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    """A table with a column for each key."""
    cells = [
        ["-" if x is None else f"{x:.4g}" if isinstance(x, float) else str(x) for x in row.values()]
        for row in rows
    ]
    return format_table(list(rows[0]), cells)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")


def save(results: object, path: Path | None) -> None:
    """Writes the results as JSON, if the flag gave a path."""
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")
