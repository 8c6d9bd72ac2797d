"""Shortcuts: what to run for a dense call that repeats an earlier one in all but its tensors' values.

A model makes the same call in every layer and step. Such a call is neither checked nor routed, and its
backend has worked out beforehand all that follows from the sizes.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import Call
from attnx._core.structure import Picker, structure_of
from attnx._routing import announcing, registry
from attnx._runtime.shapes import Shapes, unfold
from attnx._torch import private
from attnx._torch.tensors import layout_test
from attnx.backends.kernel import KernelBackend, as_function_of_tensors

MOST_KEYS = 1024
_WINDOW = Call._fields.index("window")
_MOST_LAYOUTS = 4  # for one key, which holds no dtype, device or stride


class Shortcut(NamedTuple):
    pick: Picker  # the tensors among a call's fields
    fits: Callable[[tuple[Tensor, ...]], bool]
    run: Callable[..., Any]  # from those tensors to what the public function returns


# Emptied when it is full, since `keep` soon refills it.
by_key: dict[Hashable, list[Shortcut]] = {}
registry.change_listeners.append(by_key.clear)

_is_grad_enabled, _is_inference = torch.is_grad_enabled, torch.is_inference_mode_enabled


def look_up(fields: tuple[Any, ...], numbers: tuple[Any, ...]) -> tuple[Hashable | None, Sequence[Shortcut]]:
    """A call's key and the shortcuts that may fit it. The key is None if it must not take one.

    `fields` are the first of a Call's, and `numbers` all the arguments that are no tensors. What the key
    leaves out about the tensors, and every tracer, transform and dispatch mode, is left to `Shortcut.fits`.
    """
    if announcing.observers or private.may_have_tangents():
        return None, ()
    is_tracked, window = _is_grad_enabled(), fields[_WINDOW]
    if not (is_tracked or private.is_outside_function() or _is_inference()):
        return None, ()  # perhaps in a reentrant checkpoint, which is routed like its second run
    # Without the types True would equal 1, and a missing mask a given one.
    sides = tuple(map(type, window)) if type(window) is tuple else None
    try:
        key = fields[0].shape, fields[1].shape, is_tracked, numbers, sides, *map(type, fields)
        return key, by_key.get(key, ())
    except (AttributeError, RuntimeError, TypeError):  # no tensor, a nested one, or something unhashable
        return None, ()


def keep(key: Hashable, raw: Call, checked: Call, backend: Backend, shapes: Shapes | None) -> None:
    """Make a shortcut for calls like `raw`, if it can have one. `checked` is its four-dimensional form."""
    structure = structure_of(raw)
    given, folded = structure.tensors(raw), structure.tensors(checked)
    # Expanding or repeating a tensor takes more than a new shape.
    if any(x.numel() != y.numel() for x, y in zip(given, folded, strict=True)):
        return
    if (fits := layout_test(given)) is None:
        return
    reshaped = [
        (place, y.shape) for place, (x, y) in enumerate(zip(given, folded, strict=True)) if x is not y
    ]
    run = _bind(backend, structure.join(_reshape(given, reshaped), structure.others(checked)))
    if reshaped or shapes is not None:
        run = _folding(run, reshaped, shapes)
    if len(by_key) >= MOST_KEYS:
        by_key.clear()
    by_key[key] = [Shortcut(structure.tensors, fits, run), *by_key.get(key, ())][:_MOST_LAYOUTS]


def _bind(backend: Backend, call: Call) -> Callable[..., Any]:
    if isinstance(backend, KernelBackend) and not call.return_lse:
        return backend.bind(call)
    return as_function_of_tensors(backend, call)


def _reshape(tensors: tuple[Tensor, ...], reshaped: list[tuple[int, torch.Size]]) -> list[Tensor]:
    folded = list(tensors)
    for place, shape in reshaped:
        folded[place] = folded[place].reshape(shape)
    return folded


def _folding(
    run: Callable[..., Any], reshaped: list[tuple[int, torch.Size]], shapes: Shapes | None
) -> Callable[..., Any]:
    def run_folded(*tensors: Tensor) -> Any:
        found = run(*_reshape(tensors, reshaped))
        if shapes is None:
            return found
        return tuple(unfold(x, shapes) for x in found) if isinstance(found, tuple) else unfold(found, shapes)

    return run_folded
