"""How a tile's scores, and their gradient, change when the call's inputs move along a direction.

The direction is a second Problem, U, whose operands and terms are the inputs' tangents, or None for zeros.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.geometry import Sequence
from attnx.backends.triton.kernels.panels import load_rows, row_pointers, row_products
from attnx.backends.triton.kernels.scores import (
    Head,
    Tile,
    Trail,
    distances,
    load_term,
    product_gradients,
    relative_bias_of,
    row_index,
    score_unit,
)
from attnx.backends.triton.kernels.softmax import RowStats, score_gradients


class Along(NamedTuple):
    """A direction, with what the tangent's kernel leaves for a second derivative: two floats [B, H, L]."""

    direction: Problem
    lse: Any  # its tangent, which is the mean of the scores' under the softmax
    delta: Any  # the tangent of RowStats.delta


class QuerySide(NamedTuple):
    """A tile of queries, with all that belongs to their rows. A tangent that is zero is a placeholder."""

    queries: Any
    tangents: Any
    head: Head  # of the direction


class KeySide(NamedTuple):
    keys: Any
    tangents: Any
    value_tangents: Any


@triton.jit
def query_side(
    U: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    first: tl.tensor,
    queries: tl.tuple,
    EDGE: tl.constexpr,
) -> QuerySide:
    rows, tangents = tl.arange(0, queries[0].shape[0])[:, None], queries
    if U.query is not None:
        pointers = row_pointers(U.query, seq.entry, head.number, seq.q_start + first, rows)
        tangents = load_rows(pointers, first + rows < seq.q_len if EDGE else None, V, False)
    return QuerySide(queries, tangents, head)


@triton.jit
def key_side(
    U: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    keys: tl.tuple,
    valid: tl.tensor,
) -> KeySide:
    rows, tangents, value_tangents = tl.arange(0, keys[0].shape[0])[:, None], keys, keys
    if U.key is not None:
        tangents = load_rows(row_pointers(U.key, seq.entry, head, seq.k_start + first, rows), valid, V, False)
    if U.value is not None:
        value_tangents = load_rows(
            row_pointers(U.value, seq.entry, head, seq.k_start + first, rows), valid, V, True
        )
    return KeySide(keys, tangents, value_tangents)


@triton.jit
def _products(
    by_row: tl.tuple, by_key: tl.tuple, V: tl.constexpr, tile: Tile, start: tl.tensor = None
) -> tl.tensor:
    """In the tile's orientation."""
    if tile.rows.shape[1] == 1:
        found = row_products(by_row, by_key, V, start)
    else:
        found = row_products(by_key, by_row, V, start)
    return found


@triton.jit
def score_tangents(
    U: Problem,
    V: tl.constexpr,
    seq: Sequence,
    tile: Tile,
    rows: QuerySide,
    columns: KeySide,
    weights: tl.tensor,
    centre: tl.tensor,
    trail: Trail,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """The tangents of the formula's scores less each row's `centre`, and those of the products."""
    products = tl.zeros(trail.capped.shape, tl.float32)
    if U.query is not None:
        products = _products(rows.tangents, columns.keys, V, tile, products)
    if U.key is not None:
        products = _products(rows.queries, columns.tangents, V, tile, products)
    found, head = product_gradients(U, products * U.scale, trail) - centre, rows.head
    if V.has_bias_tangent:
        found += load_term(U.bias, 1, seq, head.number, tile, EDGE).to(tl.float32)
    if V.has_mask_tangent:
        found += load_term(U.mask, 1, seq, head.number, tile, EDGE).to(tl.float32)
    if U.relative_bias is not None:
        found += relative_bias_of(U, V, seq, head, tile, EDGE)
    if U.slopes is not None:
        found -= tl.abs(distances(seq, tile, tl.float32)) * (head.slope * score_unit(U, V))
    if V.has_bias_tangent or V.has_mask_tangent or U.relative_bias is not None:
        found = tl.where(weights == 0, 0.0, found)  # at a hidden pair, a term's tangent may be NaN
    return found, products


@triton.jit
def load_row_tangents(
    along: Along, seq: Sequence, head: tl.tensor, first: tl.tensor, rows: tl.tensor
) -> tl.tuple:
    """The tangents of some rows' lse and delta."""
    index, valid = row_index(along.direction, seq, head, first + rows), first + rows < seq.q_len
    return tl.load(along.lse + index, mask=valid, other=0), tl.load(along.delta + index, mask=valid, other=0)


@triton.jit
def gradient_tangents(
    U: Problem,
    V: tl.constexpr,
    seq: Sequence,
    tile: Tile,
    rows: QuerySide,
    columns: KeySide,
    row_tangents: tl.tuple,
    first_order: tl.tuple,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """The tangents of a tile's weights, of its scores' gradient, and of its `product_gradients`.

    `first_order` is what the ordinary backward has found of the tile.
    """
    weights, d_scores, trail, d_out, stats, column_seeds = first_order
    centred, products = score_tangents(U, V, seq, tile, rows, columns, weights, row_tangents[0], trail, EDGE)
    if U.value is None:
        found = centred * d_scores - weights * row_tangents[1]
    else:
        moved = RowStats(stats.peak, stats.log_total, row_tangents[1], stats.dropout_seed)
        d_dropped = _products(d_out, columns.value_tangents, V, tile)
        found = centred * d_scores + score_gradients(U, weights, d_dropped, moved, column_seeds)
    before_cap = found
    if U.softcap is not None:  # the tanh's own curvature
        before_cap -= d_scores * trail.capped * products * (2 * U.scale / U.softcap)
    return weights * centred, found, product_gradients(U, before_cap, trail)
