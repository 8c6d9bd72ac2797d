"""From the user's functions and block mask to a call's Mods."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import accumulator_dtype
from attnx._core.errors import InvalidInputError
from attnx._core.mods import Mods
from attnx._mods.blocks import LARGEST_BLOCK, block_lists
from attnx._mods.dynamo import TensorStandIns
from attnx._mods.functions import FUNCTIONS, elements_of
from attnx._mods.graph import BOOL, FLOAT, INT32
from attnx._mods.recorder import Recorder, Value
from attnx._torch.private import compiled_whole_or_not_at_all

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_SIGNATURES = {4: "(b, h, q_idx, kv_idx)", 5: "(score, b, h, q_idx, kv_idx)"}


# Dynamo must never meet the user's function with the plain stand-ins: see TensorStandIns.
@compiled_whole_or_not_at_all
def trace(
    device: torch.device,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
    block_mask: Any = None,
    operands: Sequence[Any] = (),
) -> Mods:
    """Run the functions on stand-ins. At least one of the three must be given.

    `operands` are the call's other arguments, the query first.
    """
    r = Recorder(device, FUNCTIONS, accumulator_dtype(operands[0].dtype) if operands else torch.float32)
    batch, head, query, key = (r.node(name, INT32) for name in ("batch", "head", "query", "key"))
    if score_mod is not None:
        score = r.node("score", FLOAT)
        result = _run(r, "score_mod", score_mod, (score, batch, head, query, key), operands)
        if result.kind == BOOL:
            r.refuse("returns a bool, but must return the score", "A function that hides keys is a mask_mod.")
        r.node("score_result", FLOAT, r.cast(result, FLOAT))
    visible = None if mask_mod is None else _visibility(r, "mask_mod", mask_mod, batch, head, query, key)
    if block_mask is not None:
        # A block mask's lists count the queries from 0, and so its function must too.
        state, row = _block_state(r, block_mask), r.node("row", INT32)
        in_partial = _visibility(r, "block_mask.mask_mod", block_mask.mask_mod, batch, head, row, key)
        in_blocks = r.node("in_blocks", BOOL, state, in_partial)
        visible = in_blocks if visible is None else r.node("and", BOOL, visible, in_blocks)
    if visible is not None:
        r.node("mask_result", BOOL, visible)
    has = score_mod is not None, visible is not None, block_mask is not None
    return Mods(";".join(r.words), *has, tuple(r.tensors), tuple(r.integers), tuple(r.floats))


def _run(
    r: Recorder, subject: str, function: Any, arguments: tuple[Value, ...], operands: Sequence[Any] = ()
) -> Value:
    r.begin(subject)
    signature = _SIGNATURES[len(arguments)]
    if not callable(function):
        raise TypeError(f"{subject} must be a function of {signature}, not {type(function).__name__}.")
    try:
        if torch.compiler.is_dynamo_compiling():
            result = TensorStandIns(r, operands).run(function, arguments)
        else:
            result = function(*arguments)
    except TypeError as error:
        raise InvalidInputError(
            f"{subject} raised a TypeError: {error}. It must take {signature}, all scalars, and pass torch's "
            "elementwise functions only their usual arguments."
        ) from error
    except IndexError as error:  # NumPy replaces our own error with this
        raise InvalidInputError(
            f"{subject} raised an IndexError: {error}. If it indexes an array, make that a tensor first."
        ) from error
    if len(elements := elements_of(r, result)) != 1:
        r.refuse(f"returns {len(elements)} elements for one pair", "Index or sum them down to one.")
    return r.cast(elements[0])


def _visibility(r: Recorder, subject: str, function: Any, *arguments: Value) -> Value:
    result = _run(r, subject, function, arguments)
    if result.kind != BOOL:
        r.refuse(
            f"returns {result.dtype}, but must return a bool", "Compare it, with True for a visible key."
        )
    return result


def _block_state(r: Recorder, block_mask: Any) -> Value:
    r.begin("block_mask")
    places = [r.capture(x) for x in block_lists(block_mask)]
    r.integers.extend([min(size, LARGEST_BLOCK) for size in block_mask.BLOCK_SIZE])
    return r.node("block_state", INT32, len(r.integers) - 2, len(r.integers) - 1, *places)
