"""Reads and writes the file of tuned routes. docs/tuning.md gives its format."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from attnx._core.errors import InvalidInputError
from attnx._core.files import check_replaceable, replace_file

VARIABLE = "ATTNX_TUNING_FILE"
FORMAT_VERSION = 1
_OFF = "off"
_LOCK_SECONDS = 60


class Entry(TypedDict):
    """What was found for one kind of call."""

    order: list[str]  # the backends that were right, best first
    failed: dict[str, str]  # the others, each with what went wrong
    shape: list[int]  # of the call that was timed: batch, q_len, kv_len and q_rows
    milliseconds: dict[str, float]


class Setup(TypedDict):
    """The entries for one device under one set of library versions."""

    device: str
    versions: dict[str, str]
    calls: dict[str, Entry]


class UnusableFileError(InvalidInputError):
    """The tuning file is damaged, too new, or out of reach."""


def pinned_name() -> str:
    return os.environ.get(VARIABLE, "").strip()


def location() -> str | None:
    """The file's path, or None if tuning is switched off."""
    if pinned_name().lower() == _OFF:
        return None
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
    return os.path.abspath(os.path.expanduser(pinned_name() or os.path.join(cache, "attnx", "tuning.json")))


def read(path: str) -> list[Setup]:
    """The file's setups, oldest first."""
    return _read_document(path)["setups"]


def _empty_document() -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "setups": []}


def _read_document(path: str) -> dict[str, Any]:
    def unusable(problem: str, remedy: str = "Mend it, delete it if attnx wrote it") -> UnusableFileError:
        return UnusableFileError(
            f"The tuning file {path} {problem}. {remedy}, or name another in {VARIABLE}."
        )

    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise unusable(f"cannot be read ({error.strerror})", "Check the path and its permissions") from error
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and not error.doc.strip():  # as mktemp or touch leave it
            return _empty_document()
        raise unusable(f"is damaged ({error})") from error
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise unusable("is damaged (it states no format version)")
    if version > FORMAT_VERSION:
        raise unusable(f"has format {version}, and this attnx reads up to {FORMAT_VERSION}", "Upgrade attnx")
    if not _is_list(document.get("setups"), dict) or not all(map(_is_setup, document["setups"])):
        raise unusable("is damaged (a field is missing or has the wrong type)")
    return document


def _is_list(found: object, kind: type) -> bool:
    return isinstance(found, list) and all(isinstance(item, kind) for item in found)


def _is_mapping(found: object, *kinds: type) -> bool:
    return isinstance(found, dict) and all(isinstance(item, kinds) for item in found.values())


def _is_setup(setup: dict[str, Any]) -> bool:
    return (
        isinstance(setup.get("device"), str)
        and _is_mapping(setup.get("versions"), str)
        and _is_mapping(setup.get("calls"), dict)
        and all(map(_is_entry, setup["calls"].values()))
    )


def _is_entry(entry: dict[str, Any]) -> bool:
    return (
        _is_list(entry.get("order"), str)
        and _is_mapping(entry.get("failed"), str)
        and _is_list(entry.get("shape"), int)
        and _is_mapping(entry.get("milliseconds"), int, float)
    )


def _merged(setups: Sequence[Setup], additions: Sequence[Setup]) -> list[Setup]:
    """`setups` with the added entries in place of those for the same calls. What was added to comes last."""
    result = list(setups)
    for added in additions:
        same = [
            old for old in result if (old["device"], old["versions"]) == (added["device"], added["versions"])
        ]
        calls = {kind: entry for setup in (*same, added) for kind, entry in setup["calls"].items()}
        result = [old for old in result if old not in same]
        result.append({**(same[-1] if same else added), "calls": calls})
    return result


def add(path: str, additions: Sequence[Setup]) -> None:
    """Merge into the file, creating it if need be. A file that cannot be read is left as it is."""
    import filelock  # imports asyncio

    target = os.path.realpath(path)  # every link to the file shares its lock
    try:
        check_replaceable(target)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with filelock.FileLock(f"{target}.lock", timeout=_LOCK_SECONDS):
            document = _read_document(path) if os.path.exists(target) else _empty_document()
            document["setups"] = _merged(document["setups"], additions)
            replace_file(target, json.dumps(document, indent=2) + "\n")
    except (OSError, NotImplementedError) as error:  # the latter from a file system without locks
        raise UnusableFileError(
            f"The tuning file {path} cannot be written ({error}). Name another in {VARIABLE}."
        ) from error
