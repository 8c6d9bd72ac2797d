"""The scores of one tile, from the product of queries and keys on, in either orientation."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import LARGEST_TILE, OPEN_SIDE, TABLE_MARGIN, Problem, Term
from attnx.backends.triton.kernels.geometry import Sequence, UsableKeys, clamp, keys_in_reach, term_entry
from attnx.backends.triton.kernels.scalar_functions import gather, tanh

INFINITY = tl.constexpr(float("inf"))
# In NVIDIA's products only these bits of an index along a row vary by lane. Set apart, the others are
# constants in the code, and take no registers.
_BY_LANE = tl.constexpr(6)
_ANY_POSITION = tl.constexpr(OPEN_SIDE - 1)
_LARGEST_TILE = tl.constexpr(LARGEST_TILE)
_TABLE_MARGIN = tl.constexpr(TABLE_MARGIN)


class Tile(NamedTuple):
    """A tile's positions within a sequence.

    `rows` and `columns` count from `first_row` and `first_column`, and broadcast together.
    """

    first_row: Any
    rows: Any
    first_column: Any
    columns: Any


class Head(NamedTuple):
    """What a tile needs of its query head: scalars, or a value for each row where rows mix heads."""

    number: Any  # int64
    slope: Any
    table: Any  # points at the relative bias of distance 0
    far_left: Any
    far_right: Any


class Trail(NamedTuple):
    """What the backward needs of the way from a product to its score."""

    capped: Any  # the product after the softcap's tanh
    unmodified: Any  # the score before the score function
    derivative: Any  # of that function


@triton.jit
def score_unit(P: Problem, V: tl.constexpr) -> tl.tensor:
    """What a score must be multiplied by to give the formula's."""
    return 1.0 if V.natural_units else (P.scale if P.softcap is None else P.softcap)


@triton.jit
def load_head(P: Problem, V: tl.constexpr, seq: Sequence, number: tl.tensor) -> Head:
    number = number.to(tl.int64)
    slope, table, far_left, far_right = 0.0, 0, 0.0, 0.0
    if P.slopes is not None:
        slope = tl.load(P.slopes + seq.number.to(tl.int64) * P.slopes_stride + number) / score_unit(P, V)
    if P.relative_bias is not None:
        centre = P.radius + _TABLE_MARGIN
        table = P.relative_bias + number * (2 * centre + 1) + centre
        far_left, far_right = tl.load(table - P.radius), tl.load(table + P.radius)
    return Head(number, slope, table, far_left, far_right)


@triton.jit
def row_index(P: Problem, seq: Sequence, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Where a row lies in a contiguous [B, H, L] tensor."""
    return (seq.entry * P.heads + head) * P.q_rows + seq.q_start + row


@triton.jit
def tile_shift(seq: Sequence, tile: Tile) -> tl.tensor:
    """The key's position minus the query's, at the tile's first row and column."""
    return tile.first_column - (tile.first_row + seq.offset)


@triton.jit
def _difference(across: tl.tensor, down: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (across & ~_BY_LANE).to(DTYPE) + ((across & _BY_LANE) - down).to(DTYPE)


@triton.jit
def distances(seq: Sequence, tile: Tile, DTYPE: tl.constexpr) -> tl.tensor:
    shift = tile_shift(seq, tile)
    if tile.rows.shape[1] == 1:
        found = _difference(tile.columns, tile.rows - shift, DTYPE)
    else:
        found = -_difference(tile.rows, tile.columns + shift, DTYPE)
    return found


@triton.jit
def term_width(keys: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The length of a term's rows. Those of an aligned one hold whole vectors, if need be with zeros."""
    return (keys + (VECTOR - 1)) // VECTOR * VECTOR


@triton.jit
def load_term(
    term: Term, VECTOR: tl.constexpr, seq: Sequence, head: tl.tensor, tile: Tile, EDGE: tl.constexpr
) -> tl.tensor:
    """A tile of a mask or bias. Rows past the end repeat the last, and columns past it read 0."""
    start = term.pointer + term_entry(term, seq) * term.batch_stride
    if term.head_stride is not None:
        start += head * term.head_stride
    rows, columns = tile.rows, tile.columns
    step = 1 if term.column_stride is None else term.column_stride
    start += tile.first_column.to(tl.int64) * step
    if term.row_stride is not None:
        if EDGE or tile.rows.shape[1] == 1:
            start += tl.minimum(tile.first_row + rows, seq.q_len - 1).to(tl.int64) * term.row_stride
        else:
            start += tile.first_row.to(tl.int64) * term.row_stride
            start += rows.to(tl.int64) * term.row_stride
    pointers = start + (columns if term.column_stride is None else columns.to(tl.int64) * step)
    if EDGE:
        values = tl.load(pointers, mask=columns < term_width(seq.k_len, VECTOR) - tile.first_column, other=0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def usable_keys(
    P: Problem, V: tl.constexpr, seq: Sequence, first: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Which keys are not past the end, padding or out of reach. Others may hold NaN, so are read as 0."""
    usable = columns < seq.k_len - first
    if V.mask_layout == "padding":
        usable = load_term(P.mask, V.mask_vector, seq, 0, Tile(first, columns, first, columns), True) != 0
    if V.has_unseen_keys:
        start, end = keys_in_reach(P, seq)
        usable &= (columns >= start - first) & (columns < end - first)
    return usable


@triton.jit
def relative_bias_of(
    P: Problem, V: tl.constexpr, seq: Sequence, head: Head, tile: Tile, EDGE: tl.constexpr
) -> tl.tensor:
    shift = tile_shift(seq, tile)
    if EDGE:
        shift = clamp(shift, -P.radius - _LARGEST_TILE, P.radius + _LARGEST_TILE)
        if tile.rows.shape[1] == 1:
            pointers = (
                head.table + (shift - tile.rows + (tile.columns & _BY_LANE)) + (tile.columns & ~_BY_LANE)
            )
        else:
            pointers = head.table + (shift + tile.columns - (tile.rows & _BY_LANE)) - (tile.rows & ~_BY_LANE)
        bias = gather(pointers, V)
    else:
        bias = tl.where(shift > 0, head.far_right, head.far_left)
    return bias


@triton.jit
def _within(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """low <= x <= high for an x of at least 0, in one unsigned comparison."""
    low = tl.maximum(low, 0)
    return _difference(x, low, tl.uint32) < (tl.maximum(high + 1, low) - low).to(tl.uint32)


@triton.jit
def within_reach(P: Problem, seq: Sequence, tile: Tile, keys: tl.tuple = None) -> tl.tensor:
    """Which of the tile's entries are not hidden by causality, the window or the sequence's ends.

    `keys` is a range within the sequence, outside which all are hidden too.
    """
    shift, last_row = tile_shift(seq, tile), seq.q_len - 1 - tile.first_row
    last_column = (seq.k_len if keys is None else keys[1]) - 1 - tile.first_column
    if tile.rows.shape[1] == 1:
        diagonal = tile.rows - shift
        high = tl.where(tile.rows <= last_row, tl.minimum(diagonal + P.right, last_column), -1)
        low = (
            diagonal - P.left if keys is None else tl.maximum(diagonal - P.left, keys[0] - tile.first_column)
        )
        visible = _within(tile.columns, low, high)
    else:
        diagonal = tile.columns + shift
        high = tl.where(tile.columns <= last_column, tl.minimum(diagonal + P.left, last_row), -1)
        if keys is not None:
            high = tl.where(tile.columns >= keys[0] - tile.first_column, high, -1)
        visible = _within(tile.rows, diagonal - P.right, high)
    return visible


@triton.jit
def mod_arguments(seq: Sequence, head: Head, tile: Tile) -> tl.tuple:
    """The batch entry, head, query, row and key that a score or mask function is given."""
    # This shows the compiler that neither is negative, which halves the cost of a division.
    rows = (tile.first_row & _ANY_POSITION) + tile.rows
    keys = (tile.first_column & _ANY_POSITION) + tile.columns
    return seq.number, head.number.to(tl.int32), rows + seq.offset, rows, keys


@triton.jit
def _shown_by_function(P: Problem, V: tl.constexpr, seq: Sequence, head: Head, tile: Tile) -> tl.tensor:
    blocks, state = P.blocks, 0
    if blocks is not None:
        if V.blocks_hold_tiles and len(head.number.shape) == 0:
            rows, columns = tile.first_row, tile.first_column
        else:
            rows, columns = tile.first_row + tile.rows, tile.first_column + tile.columns
        down = tl.minimum(rows, P.q_rows - 1) // blocks.height
        across = tl.minimum(columns, P.k_rows - 1) // blocks.width
        start = blocks.pointer + seq.entry * blocks.batch_stride + head.number * blocks.head_stride
        state = gather(start + down * blocks.row_stride + across, V)
    return V.mask_mod.function(state, *mod_arguments(seq, head, tile), P.mods, V)


@triton.jit
def hide_masked(
    x: tl.tensor, hidden: tl.tensor, P: Problem, V: tl.constexpr, seq: Sequence, head: Head, tile: Tile
) -> tl.tensor:
    if V.has_bool_mask:
        x = tl.where(load_term(P.mask, V.mask_vector, seq, head.number, tile, True) != 0, x, hidden)
    if V.mask_mod is not None:
        x = tl.where(_shown_by_function(P, V, seq, head, tile), x, hidden)
    return x


@triton.jit
def _hide(
    scores: tl.tensor,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    shown: tl.tensor = None,
    usable: UsableKeys = None,
) -> tl.tensor:
    if shown is not None:
        scores = tl.where(shown != 0, scores, -INFINITY)
    elif usable is not None and V.mask_layout == "padding" and V.mask_mod is None:
        has_others = usable.has_others != 0
        keys = tl.where(has_others, 0, usable.start), tl.where(has_others, seq.k_len, usable.end)
        scores = tl.where(within_reach(P, seq, tile, keys), scores, -INFINITY)
        if has_others:
            scores = hide_masked(scores, -INFINITY, P, V, seq, head, tile)
    else:
        scores = tl.where(within_reach(P, seq, tile), scores, -INFINITY)
        scores = hide_masked(scores, -INFINITY, P, V, seq, head, tile)
    return scores


@triton.jit
def _added_terms(
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    EDGE: tl.constexpr,
    held: tl.tensor,
    HELD: tl.constexpr,
) -> tl.tuple:
    bias, mask = 0.0, 0.0
    if V.has_bias:
        bias = held if HELD == "bias" else load_term(P.bias, V.bias_vector, seq, head.number, tile, EDGE)
    if V.has_float_mask:
        mask = held if HELD == "attn_mask" else load_term(P.mask, V.mask_vector, seq, head.number, tile, EDGE)
    return bias, mask


@triton.jit
def _scores(
    bias: tl.tensor,
    mask: tl.tensor,
    product: tl.tensor,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    EDGE: tl.constexpr,
) -> tl.tuple:
    capped = product if P.softcap is None else tanh(product * (P.scale / P.softcap), V)
    scores = capped
    if V.natural_units:
        added = bias.to(tl.float32) if V.has_bias else 0.0
        if P.relative_bias is not None:
            relative = relative_bias_of(P, V, seq, head, tile, EDGE)
            added = added + relative if V.has_bias else relative
        # Fused by hand, so that every kernel rounds a score alike.
        scores = tl.fma(capped, P.scale if P.softcap is None else P.softcap, added)
    if P.slopes is not None:
        scores = tl.fma(tl.abs(distances(seq, tile, tl.float32)), -head.slope, scores)
    if V.has_float_mask:
        scores += mask.to(tl.float32)
    unmodified, derivative = scores, 1.0
    if V.score_mod is not None:
        scores, derivative = V.score_mod.function(scores, *mod_arguments(seq, head, tile), P.mods, V)
        scores = tl.broadcast(scores, unmodified)[0]
    return scores, Trail(capped, unmodified, derivative)


@triton.jit
def unhidden_scores(
    product: tl.tensor,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    EDGE: tl.constexpr,
    held: tl.tensor,
    HELD: tl.constexpr,
) -> tl.tuple:
    """The scores, and their Trail.

    A caller that already holds this tile of a term passes it in, with its name: "bias" or "attn_mask".
    """
    bias, mask = _added_terms(P, V, seq, head, tile, EDGE, held, HELD)
    return _scores(bias, mask, product, P, V, seq, head, tile, EDGE)


@triton.jit
def scores_of(
    product: tl.tensor,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    EDGE: tl.constexpr,
    held: tl.tensor = None,
    HELD: tl.constexpr = None,
) -> tl.tuple:
    """The results of `unhidden_scores`, with a score of -inf where a key is hidden."""
    scores, trail = unhidden_scores(product, P, V, seq, head, tile, EDGE, held, HELD)
    return _hide(scores, P, V, seq, head, tile) if EDGE else scores, trail


@triton.jit
def load_terms(
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    EDGE: tl.constexpr,
    held: tl.tensor = None,
    HELD: tl.constexpr = None,
) -> tl.tuple:
    """A tile of the bias and one of the mask, for `scores_with`. One that is not needed is a placeholder.

    Load them before the product. Triton lays out a row's maximum like the last of the tiles that it comes
    from, and for any layout but the product's it computes the whole softmax twice.
    """
    bias, mask = _added_terms(P, V, seq, head, tile, EDGE, held, HELD)
    if V.has_bool_mask and EDGE:
        mask = load_term(P.mask, V.mask_vector, seq, head.number, tile, EDGE)
    return bias, mask


@triton.jit
def scores_with(
    terms: tl.tuple,
    product: tl.tensor,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """`scores_of` for a tile whose terms have been loaded."""
    scores, trail = _scores(terms[0], terms[1], product, P, V, seq, head, tile, EDGE)
    if EDGE:
        scores = tl.where(within_reach(P, seq, tile), scores, -INFINITY)
        if V.has_bool_mask:
            scores = tl.where(terms[1] != 0, scores, -INFINITY)
        if V.mask_mod is not None:
            scores = tl.where(_shown_by_function(P, V, seq, head, tile), scores, -INFINITY)
    return scores, trail


@triton.jit
def scores_at(
    product: tl.tensor,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
    at_edge: tl.tensor,
    shown: tl.tensor,
    usable: UsableKeys,
    held: tl.tensor = None,
    HELD: tl.constexpr = None,
) -> tl.tuple:
    """`scores_of` for a tile that is only known at run time to be an edge tile or not.

    `shown`, unless it is None, is 0 wherever an edge tile is hidden. The branch is kept small, since a
    larger one would cost registers.
    """
    if P.relative_bias is None:
        # As an edge, so that a term is never read past its end.
        scores, trail = unhidden_scores(product, P, V, seq, head, tile, True, held, HELD)
        if at_edge:
            scores = _hide(scores, P, V, seq, head, tile, shown, usable)
    elif at_edge:
        scores, trail = unhidden_scores(product, P, V, seq, head, tile, True, held, HELD)
        scores = _hide(scores, P, V, seq, head, tile, shown, usable)
    else:
        scores, trail = scores_of(product, P, V, seq, head, tile, False, held, HELD)
    return scores, trail


@triton.jit
def before_score_mod(V: tl.constexpr, d_scores: tl.tensor, trail: Trail) -> tl.tensor:
    """The gradient of what the score function was given. At a hidden pair its derivative may be NaN."""
    return d_scores if V.only_adds else tl.where(d_scores == 0, 0.0, d_scores * trail.derivative)


@triton.jit
def product_gradients(P: Problem, d_scores: tl.tensor, trail: Trail) -> tl.tensor:
    """The gradient of the product, short of the factor `scale`."""
    return d_scores if P.softcap is None else d_scores * (1 - trail.capped * trail.capped)
