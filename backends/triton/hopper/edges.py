"""Reads the bits that kernels/edge_bits.py has packed."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from attnx.backends.triton.hopper.pipeline import GROUP_ROWS, LISTED_ROWS, by_lane, indices, lane_layout
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.edge_bits import LANES
from attnx.backends.triton.kernels.geometry import Range, is_edge


@gluon.jit
def load_edge_bits(P: Problem, tiles: Range, place: gl.tensor, first: gl.tensor) -> gl.tensor:
    """The words [64, 4] of the warpgroup whose rows start at `first`, or None if the launch has none.

    Call it well ahead of `shown_by`, since they come from the L2 cache.
    """
    words = None
    if P.edge_bits is not None:
        rows = first % LISTED_ROWS + indices(GROUP_ROWS, 0, lane_layout())
        start = P.edge_bits + place.to(gl.int64) * (LISTED_ROWS * LANES)
        words = gl.load(
            start + (rows * LANES + indices(LANES, 1, lane_layout())), mask=is_edge(P, tiles, place)
        )
    return words


@gluon.jit
def shown_by(words: gl.tensor, product: gl.tensor) -> gl.tensor:
    """For each entry of an edge tile's product, a number that is 0 if it is hidden."""
    shown = None
    if words is not None:
        SCORES: gl.constexpr = product.type.layout
        lanes = by_lane(product)
        words = gl.convert_layout(words, gl.SliceLayout(1, gl.SliceLayout(3, lanes.type.layout)), True)
        spread = gl.broadcast(gl.expand_dims(gl.expand_dims(words.to(gl.int32), 1), 3), lanes)[0]
        spread = gl.convert_layout(spread.reshape(product.shape), SCORES, True)
        columns = indices(product.shape[1], 1, SCORES)
        shown = spread & 1 << (columns >> 3 << 1 | columns & 1)
    return shown
