"""The three ways to force a backend: the argument, use_backend and ATTNX_BACKEND."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

import torch

from attnx import _registry
from attnx._errors import InvalidInputError

# What a user may give, and the hashable form in which it is passed on. None leaves the choice to attnx.
BackendChoice = str | Sequence[str] | None
Forced = str | None

AUTOMATIC = "auto"


class _Scope(threading.local):
    forced: Forced = None


# Thread-local rather than a ContextVar, which torch.compile cannot trace.
scope = _Scope()

# os.environ.get raises and catches a KeyError for an unset name, a fifth of a cached route's time.
_environment = os.environ._data  # type: ignore[attr-defined]
_BACKEND_VARIABLE = os.environ.encodekey("ATTNX_BACKEND")


def forced_by(backend: BackendChoice) -> Forced:
    """The strongest setting in force for a call that was given `backend`."""
    if backend is not None:
        return _join(backend)
    if scope.forced is not None:
        return scope.forced
    return os.environ["ATTNX_BACKEND"] if _BACKEND_VARIABLE in _environment else None


def _join(backend: str | Sequence[str]) -> str:
    if isinstance(backend, str):
        return backend
    if isinstance(backend, list | tuple) and backend and all(isinstance(name, str) for name in backend):
        return ",".join(backend)
    raise InvalidInputError(f"backend is {backend!r}. Give a name such as 'triton', or a list of names.")


def forced_names(forced: Forced) -> list[str]:
    """The known backend and family names that `forced` lists; none if the choice is left to attnx."""
    names = [name for part in (forced or "").split(",") if (name := part.strip().lower())]
    if names == [AUTOMATIC]:
        return []
    for name in names:
        _registry.members(name)
    return names


@contextlib.contextmanager
def use_backend(backend: BackendChoice) -> Iterator[None]:
    """Force the calls that this thread makes inside the block, unless they pass `backend=` themselves.

    `backend` is a family, a backend, or several in order of preference. None or "auto" restores automatic
    routing, also against ATTNX_BACKEND.
    """
    forced = AUTOMATIC if backend is None else _join(backend)
    if not torch.compiler.is_compiling():
        forced_names(forced)
    previous, scope.forced = scope.forced, forced
    try:
        yield
    finally:
        scope.forced = previous


def is_switched_on(variable: str) -> bool:
    """Whether an environment variable such as ATTNX_STRICT is set to something other than 0 or false."""
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")
