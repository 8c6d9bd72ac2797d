"""Check every backend present, forward and backward, against the formula in float64."""

import argparse
import json
import pkgutil
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from tqdm import tqdm

from attnx import __version__
from attnx._core.device import probe
from attnx._core.errors import InvalidInputError
from attnx._core.options import Feature
from attnx._core.text import format_table
from attnx._routing import registry
from attnx._routing.forcing import forced_names
from attnx._tools.cli._flags import checked_timeout, present_device, words
from attnx._tools.conformance import CASES, Case
from attnx._tools.conformance.isolation import Findings, Outcome, examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="families or backends, separated by commas (default: all present)")
    parser.add_argument(
        "--case",
        type=words,
        action="extend",
        metavar="PATTERN",
        help="only cases with such a name, as in 'alibi*'",
    )
    parser.add_argument("--device", help="cpu, mps, cuda or cuda:N (default: the best of this machine)")
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="MODULE:CLASS", help="register this backend first"
    )
    parser.add_argument(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for each case (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print every result, for a bug report")


def run(arguments: argparse.Namespace) -> int:
    timeout = checked_timeout(arguments.timeout)
    for origin in arguments.plugin:
        _register(origin)
    device, cases = present_device(arguments.device), _selected_cases(arguments.case)
    if device.type == "mps":
        cases = [case for case in cases if case.dtype != torch.float64]  # which it cannot even store
    asked = {name: registry.members(name) for name in forced_names(arguments.backend)}
    names = [member for members in asked.values() for member in members] or list(registry.backends())

    report = {}
    for name in dict.fromkeys(names):
        with tqdm(total=len(cases), desc=name, unit="case", leave=False, disable=None) as progress:
            backend = registry.backends()[name]
            report[name] = examine(backend, cases, device, timeout, progress.update)

    # Success must not be claimed for a backend that was asked for and never ran.
    unproven = [
        name
        for name, members in (asked or {"any backend": names}).items()
        if all(outcome.status == "refused" for member in members for outcome in report[member].outcomes)
    ]
    failures = sum(outcome.is_failure for findings in report.values() for outcome in findings.outcomes)
    verdict = f"FAILED: {failures} of the cases." if failures else "Every case that ran is right."
    if unproven and not failures:
        verdict = f"FAILED: no case ran on {', '.join(unproven)}."
    passed = not failures and not unproven
    if arguments.json:
        print(json.dumps({"passed": passed, "verdict": verdict, **_as_data(report, device)}, indent=2))
    else:
        print(*_as_text(report, device), verdict, sep="\n\n")
    return 0 if passed else 1


def _register(origin: str) -> None:
    try:
        backend = pkgutil.resolve_name(origin.strip())
    except Exception as error:  # importing runs the plug-in's code
        raise InvalidInputError(
            f"--plugin {origin} cannot be loaded: {error!r}. Give an importable MODULE:CLASS."
        ) from error
    registry.register_backend(backend)


def _selected_cases(patterns: Sequence[str] | None) -> list[Case]:
    for pattern in patterns or ():
        if not any(fnmatchcase(case.name.lower(), pattern) for case in CASES):
            kinds = ", ".join(dict.fromkeys(f"{case.name.partition('-')[0]}*" for case in CASES))
            raise InvalidInputError(f"No case is named like {pattern!r}. Try one of {kinds}.")
    return [case for case in CASES if any(fnmatchcase(case.name.lower(), x) for x in patterns or ["*"])]


def _environment(device: torch.device) -> dict[str, str | None]:
    return {
        "device": str(probe(device)),
        "attnx": __version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }


def _as_data(report: Mapping[str, Findings], device: torch.device) -> dict[str, object]:
    backends = {
        name: {**vars(findings), "outcomes": [outcome._asdict() for outcome in findings.outcomes]}
        for name, findings in report.items()
    }
    return {"environment": _environment(device), "backends": backends}


def _as_text(report: Mapping[str, Findings], device: torch.device) -> list[str]:
    present = {name: findings for name, findings in report.items() if not findings.absence}
    rows = [["all cases", *(_cell(findings.outcomes) for findings in present.values())]]
    for feature in Feature:
        cells = [_cell([o for o in each.outcomes if feature in o.features]) for each in present.values()]
        if set(cells) - {"-"}:
            rows.append([str(feature), *cells])
    header = ["", *(f"{name}\n{findings.version or ''}" for name, findings in present.items())]
    paragraphs = [
        ", ".join(f"{name} {value}" for name, value in _environment(device).items() if value),
        format_table(header, rows) if present else "",
        "\n".join(f"{name} is absent: {each.absence}" for name, each in report.items() if each.absence),
        "\n".join(line for name, each in present.items() for line in _failure_lines(name, each.outcomes)),
    ]
    return [paragraph for paragraph in paragraphs if paragraph]


def _cell(outcomes: Sequence[Outcome]) -> str:
    admitted = [outcome for outcome in outcomes if outcome.status != "refused"]
    if failures := sum(outcome.is_failure for outcome in admitted):
        return f"FAIL {failures}/{len(admitted)}"
    return f"ok {len(admitted)}" if admitted else "-"


def _failure_lines(name: str, outcomes: Sequence[Outcome]) -> list[str]:
    lines = [
        f"{name}, case {outcome.case}: {outcome.status}\n  " + outcome.detail.replace("\n", "\n  ")
        for outcome in outcomes
        if outcome.is_failure and outcome.status != "not run"
    ]
    skipped = Counter(outcome.detail for outcome in outcomes if outcome.status == "not run")
    return lines + [f"{name}: {count} cases not run, {detail}" for detail, count in skipped.items()]
