"""What a tuning found, as a table and as data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from attnx._core.spec import CallSpec
from attnx._core.text import format_table
from attnx._routing.tuning_file import Entry


class Finding(NamedTuple):
    spec: CallSpec
    default: str
    entry: Entry | None  # None if memory ran out
    is_deferred: bool  # this process keeps the route that it had

    def to_dict(self) -> dict[str, object]:
        entry = self.entry
        return {
            "call": str(self.spec),
            "default": self.default,
            "winner": entry["order"][0] if entry and entry["order"] else None,
            "milliseconds": entry["milliseconds"] if entry else {},
            "failed": entry["failed"] if entry else {},
            "saved": entry is not None,
            "deferred": self.is_deferred,
        }

    def __str__(self) -> str:
        if self.entry is None:
            return f"{self.spec}\nNot tuned: memory ran out. Free some before the block ends."
        rows: list[list[str]] = []
        for name, time in self.entry["milliseconds"].items():
            marks = {"winner": not rows, "default": name == self.default}
            rows.append([name, f"{time:g}", ", ".join(mark for mark, applies in marks.items() if applies)])
        rows += [[name, "", f"FAILED: {problem}"] for name, problem in self.entry["failed"].items()]
        table = format_table(["backend", "step ms" if self.spec.trains else "forward ms", "verdict"], rows)
        return f"{self.spec}\n{table}" + "\nThis takes effect in the next process." * self.is_deferred


@dataclass
class Report:
    """What a tuning found, filled in when its block ends. Prints as a table for each kind of call."""

    path: str
    outcomes: list[Finding] = field(default_factory=list)
    forced_calls: int = 0

    def failures(self) -> list[str]:
        return [
            f"{name} on {each.spec}: {problem}"
            for each in self.outcomes
            for name, problem in (each.entry["failed"] if each.entry else {}).items()
        ]

    def to_dict(self) -> dict[str, object]:
        calls = [each.to_dict() for each in self.outcomes]
        return {"file": self.path, "calls": calls, "forced_calls": self.forced_calls}

    def __str__(self) -> str:
        parts = [str(each) for each in self.outcomes]
        if self.forced_calls:
            parts.append(f"Calls left out because their backend was forced: {self.forced_calls}.")
        is_saved = any(each.entry for each in self.outcomes)
        return "\n\n".join([*parts, f"Saved in {self.path}" if is_saved else "No attention call was tuned."])
