"""Replaces a file atomically."""

import contextlib
import os
import re
import shutil
from pathlib import Path


def check_replaceable(path: str | Path) -> None:
    """Raise OSError if the path is no regular file but a folder, a pipe or a device such as /dev/null."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError("it is no regular file")


def replace_file(path: str | Path, text: str) -> None:
    """Replace a file atomically, so that a reader finds the old file or the new one, whole.

    It also removes the drafts that killed processes left, so writers of one file must take turns.
    """
    check_replaceable(path)
    target = Path(os.path.realpath(path))  # a link stays a link
    for neighbour in target.parent.iterdir():
        if re.fullmatch(rf"{re.escape(target.name)}\.\d+\.tmp", neighbour.name):
            with contextlib.suppress(OSError):  # in a shared folder it may be another user's
                neighbour.unlink()
    draft = target.with_name(f"{target.name}.{os.getpid()}.tmp")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
