"""Which backend offers what on a device, read from the backends' declarations."""

import string
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attnx._core.backend import Backend
from attnx._core.capabilities import Limit
from attnx._core.device import Device, find_device
from attnx._core.options import IMPLIED_FEATURES, Feature
from attnx._core.spec import dtype_name
from attnx._core.text import format_markdown, format_table
from attnx._routing import registry
from attnx._routing.registry import Assumptions

_WIDTH = 100
_SHORT_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


class _Column(NamedTuple):
    """One backend on one device."""

    runs_on_device: bool
    problem: str | None  # why it is not available
    version: str | None
    dtypes: list[str]
    max_head_size: int | None
    limits: list[str]  # those that concern no feature in particular
    features: dict[Feature, list[str] | None]  # the limits on each; None if it is not offered


@dataclass(frozen=True)
class FeatureTable:
    """What each backend offers on one device. Prints as a table of the backends that are made for it."""

    device: Device
    _columns: dict[str, _Column]

    def to_dict(self) -> dict[str, dict[str, object]]:
        """For every backend, each feature as True, False, or the text of the limits that apply to it.

        Beside the features stand `available`, `problem` (why it is not), `version`, `dtypes`,
        `max_head_size` (None for any) and `limits` (those that concern no feature in particular).
        """
        return {
            name: {
                "available": column.problem is None,
                "problem": column.problem,
                "version": column.version,
                "dtypes": list(column.dtypes),
                "max_head_size": column.max_head_size,
                "limits": list(column.limits),
                **{
                    feature.value: limits is not None and ("; ".join(limits) or True)
                    for feature, limits in column.features.items()
                },
            }
            for name, column in self._columns.items()
        }

    def to_markdown(self) -> str:
        names, rows, notes = self._cells()
        parts = [f"Backends on {self.device}:", format_markdown(["", *names], rows)]
        parts.append("\n".join(f"{number}. {note}" for number, note in enumerate(notes, 1)))
        return "\n\n".join(filter(None, [*parts, self._elsewhere()]))

    def __str__(self) -> str:
        names, rows, notes = self._cells()
        header = ["", *("\n".join(name.partition(".")[::2]) for name in names)]
        footnotes = (
            textwrap.fill(f"{number:>2}. {note}", _WIDTH, subsequent_indent="    ")
            for number, note in enumerate(notes, 1)
        )
        parts = [f"Backends on {self.device}", *_fitted_tables(header, rows), "\n".join(footnotes)]
        return "\n\n".join(filter(None, [*parts, textwrap.fill(self._elsewhere(), _WIDTH)]))

    __repr__ = __str__

    def _elsewhere(self) -> str:
        names = [name for name, column in self._columns.items() if not column.runs_on_device]
        return f"For other devices: {', '.join(names)}." if names else ""

    def _cells(self) -> tuple[list[str], list[list[str]], list[str]]:
        """The names of the backends shown, the rows, and the footnotes that the rows refer to by number."""
        shown = {name: column for name, column in self._columns.items() if column.runs_on_device}
        notes: list[str] = []

        def noted(word: str, texts: list[str]) -> str:
            if not texts:
                return word
            if (note := "; ".join(texts)) not in notes:
                notes.append(note)
            return f"{word} {notes.index(note) + 1}"

        columns = shown.values()
        rows = [
            ["available", *("yes" if x.problem is None else noted("no", [x.problem]) for x in columns)],
            ["version", *((x.version or "-").partition("+")[0] for x in columns)],
            *(
                [short, *("yes" if dtype in x.dtypes else "-" for x in columns)]
                for dtype, short in _SHORT_DTYPES.items()
            ),
            ["max head size", *(str(x.max_head_size or "any") for x in columns)],
            ["other limits", *(noted("see", x.limits) if x.limits else "-" for x in columns)],
        ]
        for feature in Feature:
            offers = (column.features[feature] for column in columns)
            rows.append(
                [feature.value, *("-" if limits is None else noted("yes", limits) for limits in offers)]
            )
        return list(shown), rows, notes


def _fitted_tables(header: list[str], rows: list[list[str]]) -> list[str]:
    """One table, or as few of equal size as fit the width, each with the first column."""

    def part(first: int, count: int) -> str:
        cut = [[line[0], *line[first : first + count]] for line in (header, *rows)]
        return format_table(cut[0], cut[1:])

    backends = len(header) - 1
    for pieces in range(1, backends + 1):
        count = -(-backends // pieces)
        tables = [part(first, count) for first in range(1, backends + 1, count)]
        if all(len(line) <= _WIDTH for table in tables for line in table.splitlines()):
            break
    return tables


def feature_table(
    device: Device | torch.device | str | None = None, *, assume: Assumptions | None = None
) -> FeatureTable:
    """Which backend offers which feature, with the limits and known faults that hold on a device.

    Args:
        device: a torch device, or an architecture such as "sm_80" or "gfx90a". The default is the best
            device of this machine.
        assume: versions to take as installed, such as {"flash.ck": "2.8.3"}. None marks one as missing.
            A library whose version is unknown is shown with the limits of every version.
    """
    target, versions = find_device(device), registry.check_assumptions(assume)
    backends = registry.backends().items()
    return FeatureTable(target, {name: _column(backend, target, versions) for name, backend in backends})


def _column(backend: Backend, device: Device, assume: Assumptions) -> _Column:
    capabilities = backend.capabilities
    version, problem = registry.installation(backend, device, assume)
    limits = registry.restrictions(backend, device, assume)
    # A limit on some versions rules nothing out while it is unknown which one will be installed.
    certain = [x for x in limits if x.when is None and (version is not None or not x.versions)]
    dtypes = [
        dtype
        for dtype in capabilities.dtypes
        if not any(not x.features and dtype in (x.dtypes or (dtype,)) for x in certain)
    ]
    obstacle = None if problem is None else problem.problem
    if not dtypes and obstacle is None:
        obstacle = "; ".join(_texts([x for x in certain if not x.features], version))
    limits = tuple(x for x in limits if not x.dtypes or set(x.dtypes) & set(dtypes))

    def offer(feature: Feature) -> list[str] | None:
        needed = {feature} | IMPLIED_FEATURES.get(feature, frozenset())
        ruled_out = {dtype for x in certain if x.features <= needed for dtype in x.dtypes or dtypes}
        if not needed <= capabilities.features or ruled_out >= set(dtypes):
            return None
        return _texts([limit for limit in limits if feature in limit.features], version)

    return _Column(
        runs_on_device=capabilities.device_refusal(device) is None,
        problem=obstacle,
        version=version,
        dtypes=list(map(dtype_name, dtypes)),
        max_head_size=capabilities.max_head_size,
        limits=_texts([limit for limit in limits if not limit.features], version),
        features={feature: offer(feature) for feature in Feature},
    )


def _texts(limits: list[Limit], version: str | None) -> list[str]:
    texts = (
        _without_call(limit.problem)
        + (f" (versions {limit.versions})" if limit.versions and not version else "")
        for limit in limits
    )
    return list(dict.fromkeys(texts))


def _without_call(problem: str) -> str:
    """A limit's text with each field of a call, such as {spec.head_size}, named instead of filled in."""
    if "{spec" not in problem:
        return problem
    pieces = string.Formatter().parse(problem)
    return "".join(
        text + (f"<{field.removeprefix('spec.')}>" if field else "") for text, field, _, _ in pieces
    )
