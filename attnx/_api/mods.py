"""Adds the user's score function, mask function and block mask to a call."""

import math
from typing import Any

from torch import Tensor

from attnx._api.dense import check_dense
from attnx._api.jagged import is_jagged
from attnx._core.call import Call
from attnx._core.errors import UnsupportedError
from attnx._mods.blocks import check_block_mask
from attnx._mods.tracing import MaskMod, ScoreMod, trace
from attnx._runtime.checks import check_operands, is_sharded


def with_mods(
    raw: Call,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
    block_mask: Any = None,
    enable_gqa: bool = True,
) -> Call:
    """The call, whose other fields are not yet checked, with its functions traced."""
    if score_mod is None and mask_mod is None and block_mask is None:
        return raw
    if not all(isinstance(x, Tensor) for x in raw[:3]):
        check_operands(raw.query, raw.key, raw.value)
    if is_sharded(raw.query):
        raise UnsupportedError(
            "query is a DTensor, which takes no score_mod, mask_mod or block_mask, since each rank would "
            "count its batch and heads from 0. Pass .to_local(), with functions that add the rank's offset."
        )
    if block_mask is not None:
        if is_jagged(raw):
            raise UnsupportedError("Jagged tensors take no block_mask. Pass its function as mask_mod.")
        check_block_mask(block_mask, _scores_shape(raw, enable_gqa))
    return raw._replace(mods=trace(raw.query.device, score_mod, mask_mod, block_mask, raw))


def _scores_shape(raw: Call, enable_gqa: bool) -> tuple[int, ...]:
    query, key, value = raw.query.shape, raw.key.shape, raw.value.shape
    if (
        len(query) == len(key) == len(value) == 4
        and query[0] >= key[0] == value[0]
        and query[1] >= key[1] == value[1]
    ):
        return *query[:3], key[2]
    shapes = check_dense(raw, enable_gqa)[1]  # they broadcast, or are wrong
    return math.prod(shapes.batch), shapes.heads, query[-2], key[-2]
