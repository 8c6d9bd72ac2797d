"""The three ways to force a backend: the argument, use_backend and ATTNX_BACKEND."""

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch.compiler import is_dynamo_compiling

from attnx._core import environment
from attnx._core.call import Forced
from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._routing import registry
from attnx._torch import checkpoint, private

# What a user may give. None leaves the choice to attnx.
BackendChoice = str | Sequence[str] | None

AUTOMATIC = "auto"


class _Scope:
    """An open use_backend block."""

    def __init__(self, forced: Forced) -> None:
        self.forced = forced
        self.backward_pass = private.backward_pass_number()  # during which the block began; -1 for none


class _Thread(threading.local):
    def __init__(self) -> None:
        # Not class attributes, or a compiled function would miss a block that is entered around it.
        self.blocks: list[_Scope] = []
        self.forced: Forced = None  # by the last of them, for torch.compile, which cannot trace a ContextVar


_thread = _Thread()
# The asyncio tasks of a thread share its blocks, and each heeds those that it entered or was started in.
_entered: contextvars.ContextVar[tuple[_Scope, ...]] = contextvars.ContextVar("attnx_blocks", default=())


def forced_by(backend: BackendChoice, dropout_p: object = 0) -> Forced:
    """The strongest setting in force for a call that was given `backend`."""
    if backend is not None:
        return _join(backend)
    if is_dynamo_compiling():
        forced = _thread.forced
    else:
        forced = carry_into_checkpoints(dropout_p) if _thread.blocks else None
    return environment.read("ATTNX_BACKEND") if forced is None else forced


def _block_setting() -> Forced:
    """What the innermost open block of this thread and task forces."""
    block = next((block for block in reversed(_thread.blocks) if block in _entered.get()), None)
    if block is None or block.forced is None:
        return None
    # A block around backward() does not reach the recomputation of a forward that ran outside it.
    is_inherited = block.backward_pass != private.backward_pass_number()
    return None if is_inherited and checkpoint.is_recomputing() else block.forced


def carry_into_checkpoints(dropout_p: object = 0) -> Forced:
    """The setting of the enclosing block, which the enclosing checkpoints will now recompute under."""
    forced = _block_setting() if _thread.blocks else None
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
    """Force the calls that this thread or task makes inside the block, unless they pass `backend=`.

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
    if is_dynamo_compiling():
        previous, _thread.forced = _thread.forced, forced
        try:
            yield
        finally:
            _thread.forced = previous
        return
    state = vars(_thread)  # a generator may end in another thread
    block, blocks = _Scope(forced), _thread.blocks
    blocks.append(block)
    _thread.forced = forced
    _entered.set((*[outer for outer in _entered.get() if outer in blocks], block))
    try:
        yield
    finally:  # tasks and generators may end their blocks in any order
        blocks.remove(block)
        state["forced"] = blocks[-1].forced if blocks else None
