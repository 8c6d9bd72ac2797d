"""The tables that give the Triton kernels their tiles, and how to put a candidate in an entry's place."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

from attnx.backends.triton.host import (
    derivatives,
    hopper_backward,
    hopper_forward,
    planner,
    short_tiles,
    split_sum,
)
from attnx.backends.triton.host.tiles import TileSet

Changes = dict[str, Any]  # to some fields of an entry


class Table(NamedTuple):
    passes: str  # "portable", "short", "hopper" or "derivatives"
    kernels: tuple[str, ...]  # which are timed together
    patch: Callable[[Changes], AbstractContextManager[Any]]
    candidates: list[Changes]


def grid(**choices: Iterable[Any]) -> list[Changes]:
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def one_at_a_time(**choices: Iterable[Any]) -> list[Changes]:
    return [{field: value} for field, values in choices.items() for value in values]


def _changed(entry: Any, changes: Changes) -> Any:
    if entry is None:
        return None
    return entry._replace(**changes) if isinstance(entry, tuple) else replace(entry, **changes)


def result_of(module: Any, name: str, change: Callable[[Any, Changes], Any] = _changed) -> Callable[..., Any]:
    """A patch that changes what a function returns."""

    def patch(changes: Changes) -> AbstractContextManager[Any]:
        choose = getattr(module, name)
        return mock.patch.object(module, name, lambda *arguments: change(choose(*arguments), changes))

    return patch


def constant(module: Any, name: str) -> Callable[..., Any]:
    return lambda changes: mock.patch.object(module, name, _changed(getattr(module, name), changes))


def fields(*names: str) -> Callable[[TileSet, Changes], TileSet]:
    """Changes these entries of a TileSet, of which a call picks one."""
    return lambda tiles, changes: tiles._replace(**{x: _changed(getattr(tiles, x), changes) for x in names})


def stored(which: int) -> Callable[[TileSet, Changes], TileSet]:
    def change(tiles: TileSet, changes: Changes) -> TileSet:
        pair = tiles.stored and tuple(
            _changed(x, changes if i == which else {}) for i, x in enumerate(tiles.stored)
        )
        return tiles._replace(stored=pair)

    return change


def term_stages(changes: Changes) -> AbstractContextManager[Any]:
    stages = hopper_backward._TERM_STAGES
    return mock.patch.dict(stages, dict.fromkeys(stages, changes["stages"]))


def _portable(
    change: Callable[[TileSet, Changes], TileSet], *kernels: str, candidates: list[Changes]
) -> Table:
    return Table("portable", kernels, result_of(planner, "choose_tiles", change), candidates)


def _derivative(field: str, kernel: str) -> Table:
    return Table("derivatives", (kernel,), result_of(derivatives, "derivative_tiles", fields(field)), _TILES)


_LAUNCHES = grid(warps=(4, 8), stages=(1, 2, 3))
_TILES = grid(queries=(32, 64, 128), keys=(32, 64, 128), warps=(4, 8), stages=(2, 3))
_DECODING = grid(keys=(32, 64, 128), warps=(1, 2, 4), stages=(2, 3, 5))
_SHORT = grid(warps=(1, 2, 4, 8), stages=(1, 2, 3))
_ROWS = grid(queries=(16, 32, 64), warps=(2, 4, 8))
_EITHER = (False, True)
_FORWARD_SHAPES = one_at_a_time(groups=(2,), keys=(64, 128), stages=(2, 3, 4), query_slots=(1, 2))
_BACKWARD_SHAPES = one_at_a_time(
    stages=(2, 3, 4),
    key_stages=(1, 2),
    holds_keys=_EITHER,
    holds_values=_EITHER,
    folds_stats=(False,),
)

# fmt: off
TABLES = {
    "forward": _portable(fields("forward", "tall_forward", "ragged_forward"), "attend", candidates=_TILES),
    "decode": _portable(fields("decode", "crowded_decode"), "attend", "merge_partials", candidates=_DECODING),
    "query_gradients": _portable(fields("query_gradients"), "query_gradients", candidates=_TILES),
    "key_gradients": _portable(fields("key_gradients"), "key_gradients", candidates=_TILES),
    "bias_gradients": _portable(
        fields("bias_gradients"), "term_gradient", "band_gradient", candidates=_TILES
    ),
    "store_scores": _portable(stored(0), "store_scores", candidates=_LAUNCHES),
    "sum_stored": _portable(stored(1), "sum_stored", candidates=_LAUNCHES),
    "tangent": _derivative("forward", "output_tangents"),
    "second_query_gradients": _derivative("query_gradients", "query_gradients"),
    "second_key_gradients": _derivative("key_gradients", "key_gradients"),
    "second_bias_gradients": _derivative("bias_gradients", "term_gradient"),
    "short_forward": Table("short", ("short_attend",), result_of(short_tiles, "forward_tiles"), _SHORT),
    "short_backward": Table("short", ("short_gradients",), result_of(short_tiles, "_tiles"), _SHORT),
    "hopper_forward": Table(
        "hopper", ("hopper_attend",), result_of(hopper_forward, "forward_shape"),
        _FORWARD_SHAPES + grid(overlaps=_EITHER, takes_turns=_EITHER),
    ),
    "hopper_backward": Table(
        "hopper", ("hopper_gradients",), result_of(hopper_backward, "backward_shape"), _BACKWARD_SHAPES
    ),
    "hopper_term": Table("hopper", ("hopper_term_gradient",), term_stages, grid(stages=(2, 3, 4, 5))),
    "prepare_sum": Table("hopper", ("prepare_sum",), constant(split_sum, "_PREPARING"), _ROWS),
    "join_halves": Table("hopper", ("join_halves",), constant(split_sum, "_JOINING"), _ROWS),
}
# fmt: on
