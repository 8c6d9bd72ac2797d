"""The three ways to force a backend: the argument, use_backend and ATTNX_BACKEND."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch.compiler import is_dynamo_compiling

from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._routing import registry
from attnx._torch import checkpoint

# What a user may give, and the hashable form in which it is passed on. None leaves the choice to attnx.
BackendChoice = str | Sequence[str] | None
Forced = str | None

AUTOMATIC = "auto"


class _Scope(threading.local):
    def __init__(self) -> None:
        # Not class attributes, or a compiled function would miss a block that is entered around it.
        self.forced: Forced = None
        self.backward_pass = -1  # autograd's number for the pass during which the block began; -1 for none


# Thread-local rather than a ContextVar, which torch.compile cannot trace.
scope = _Scope()

# os.environ.get raises and catches a KeyError for an unset name, a fifth of a cached route's time.
_environment = os.environ._data  # type: ignore[attr-defined]
_encoded = functools.cache(os.environ.encodekey)
_BACKEND_VARIABLE = _encoded("ATTNX_BACKEND")


def forced_by(backend: BackendChoice, dropout_p: object = 0) -> Forced:
    """The strongest setting in force for a call that was given `backend`."""
    if backend is not None:
        return _join(backend)
    if (forced := scope.forced) is not None:
        if is_dynamo_compiling():
            return forced
        if (forced := carry_into_checkpoints(dropout_p)) is not None:
            return forced
    return os.environ["ATTNX_BACKEND"] if _BACKEND_VARIABLE in _environment else None


def _block_setting() -> Forced:
    """A block around backward() does not reach the recomputation of a forward that ran outside it."""
    is_inherited = scope.forced is not None and scope.backward_pass != torch._C._current_graph_task_id()
    return None if is_inherited and checkpoint.is_recomputing() else scope.forced


def carry_into_checkpoints(dropout_p: object = 0) -> Forced:
    """The setting of the enclosing block, which the enclosing checkpoints will now recompute under."""
    forced = _block_setting()
    if forced is not None and not checkpoint.recompute_within(lambda: _setting(forced)):
        problem = (
            f"use_backend cannot reach the recomputation of a checkpoint in torch {torch.__version__}, which "
            f"may take another route. Pass backend={forced!r}, or move the block inside the checkpoint."
        )
        if dropout_p:
            raise UnsupportedError(f"{problem} Another route may draw another dropout mask.")
        warnings.warn(problem, RuntimeWarning, stacklevel=4)
    return forced


def _join(backend: str | Sequence[str]) -> str:
    if isinstance(backend, str):
        return backend
    if isinstance(backend, list | tuple) and backend and all(isinstance(name, str) for name in backend):
        return ",".join(backend)
    raise InvalidInputError(f"backend is {backend!r}. Give a name such as 'triton', or a list of names.")


def split_names(forced: Forced) -> list[str]:
    return [part.strip().lower() for part in (forced or "").split(",") if part.strip()]


def forced_names(forced: Forced) -> list[str]:
    """The known backend and family names that `forced` lists; none if the choice is left to attnx."""
    names = split_names(forced)
    if names == [AUTOMATIC]:
        return []
    for name in names:
        registry.members(name)
    return names


@contextlib.contextmanager
def use_backend(backend: BackendChoice) -> Iterator[None]:
    """Force the calls that this thread makes inside the block, unless they pass `backend=` themselves.

    `backend` is a family, a backend, or several in order of preference. None or "auto" restores automatic
    routing, also against ATTNX_BACKEND. A checkpoint that began in the block is recomputed under it too.
    """
    forced = AUTOMATIC if backend is None else _join(backend)
    if not is_dynamo_compiling():
        forced_names(forced)
        # A checkpoint around this block began under the outer setting, and will enter the block itself.
        outer = _block_setting()
        checkpoint.recompute_within(lambda: _setting(outer))
    with _setting(forced):
        yield


@contextlib.contextmanager
def _setting(forced: Forced) -> Iterator[None]:
    previous = scope.forced, scope.backward_pass
    scope.forced = forced
    if not is_dynamo_compiling():
        scope.backward_pass = torch._C._current_graph_task_id()
    try:
        yield
    finally:
        scope.forced, scope.backward_pass = previous


def is_switched_on(variable: str) -> bool:
    """Whether an environment variable such as ATTNX_STRICT is set to something other than 0 or false."""
    if _encoded(variable) not in _environment:
        return False
    return os.environ[variable].strip().lower() not in ("", "0", "false", "no", "off")
