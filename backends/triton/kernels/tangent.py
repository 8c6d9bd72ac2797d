"""The tangents of the output and the lse along a direction, from the forward's results.

With weights P and the scores' tangents T, the lse's is rowsum(P * T), and the output's is
(P * T) V + P V' - rowsum(P * T) * out. The weights are known, so one sum holds both products.

An offset that a row of T shares cancels in that difference, but its rounding errors stay. So a tile with
such a row is computed again, with each row's mean taken from T before anything is rounded.
"""

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Operand, Problem
from attnx.backends.triton.kernels.directions import Along, QuerySide, key_side, query_side, score_tangents
from attnx.backends.triton.kernels.dropout import drop, load_seeds
from attnx.backends.triton.kernels.forward import Results
from attnx.backends.triton.kernels.geometry import (
    Range,
    Schedule,
    Sequence,
    Spans,
    count_tiles,
    find_sequence,
    key_range,
    locate,
    nth_tile,
)
from attnx.backends.triton.kernels.panels import (
    accumulate,
    load_rows,
    load_valid_keys,
    paired_products,
    row_pointers,
    row_products,
    store_rows,
    zero_rows,
)
from attnx.backends.triton.kernels.scores import (
    INFINITY,
    Head,
    Tile,
    load_head,
    row_index,
    scores_of,
    usable_keys,
)
from attnx.backends.triton.kernels.softmax import Frame, exponents, frame_at, sink_weight

# The share of a row's mean square that its squared mean may take. The mean is then four standard deviations.
_MOST_OFFSET = tl.constexpr(16 / 17)


@triton.jit
def _visit_keys(
    state: tl.tuple,
    side: QuerySide,
    frame: Frame,
    centre: tl.tensor,
    P: Problem,
    U: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    first_row: tl.tensor,
    tiles: Range,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    sums, mean, mean_square = state
    rows, columns = tl.arange(0, side.queries[0].shape[0])[:, None], tl.arange(0, KEYS)[None, :]
    kv_head, key_rows = head.number.to(tl.int32) // P.group, tl.arange(0, KEYS)[:, None]
    row_seeds = load_seeds(P, seq, head.number, first_row, rows, False, True)
    for step in range(count_tiles(tiles, EDGE)):
        first = nth_tile(P, tiles, step, EDGE) * KEYS
        valid = usable_keys(P, V, seq, first, key_rows) if EDGE else None
        keys, values = load_valid_keys(P, V, seq, kv_head, first, key_rows, valid)
        other, tile = key_side(U, V, seq, kv_head, first, keys, valid), Tile(first_row, rows, first, columns)
        scores, trail = scores_of(row_products(side.queries, keys, V), P, V, seq, head, tile, EDGE)
        exponent = exponents(scores, frame)
        if not V.is_half:  # a float32 product may round differently than in the forward
            exponent = tl.where(exponent > frame.excess[:, None], frame.excess[:, None], exponent)
        weights = tl.exp2(exponent)
        tangents = score_tangents(U, V, seq, tile, side, other, weights, centre, trail, EDGE)[0]
        moved = weights * tangents
        column_seeds = load_seeds(P, seq, head.number, first, columns, True, EDGE)
        mean += tl.sum(moved, 1)
        mean_square += tl.sum(moved * tangents, 1)
        sums = accumulate(sums, drop(P, V, moved, row_seeds, column_seeds), values, V, True)
        if U.value is not None:
            weights = drop(P, V, weights, row_seeds, column_seeds)
            sums = accumulate(sums, weights, other.value_tangents, V, True)
    return sums, mean, mean_square


@triton.jit
def output_tangents(
    P: Problem,
    order: Schedule,
    spans: Spans,
    along: Along,
    forward: Results,
    result: Operand,
    d_out: Operand,
    repeats: tl.tensor,
    is_repeat: tl.tensor,
    V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The kernel. One program takes a tile of queries. Given `d_out`, it finds delta's tangent too.

    It is launched twice, since a loop around it would spill. The first launch notes in `repeats` which
    programs the second must repeat.
    """
    tl.static_assert(V.strips == 1)
    needs_repeat = repeats + tl.program_id(0)
    if tl.load(needs_repeat, mask=is_repeat != 0, other=1) == 0:
        return
    number, head_number, tile = locate(P, order, tl.program_id(0), QUERIES, False)
    seq, U = find_sequence(P, number, False), along.direction
    head, first_row, rows = load_head(P, V, seq, head_number), tile * QUERIES, tl.arange(0, QUERIES)[:, None]
    valid, index = first_row + rows < seq.q_len, row_index(P, seq, head.number, first_row + rows)
    start = seq.q_start + first_row
    queries = load_rows(row_pointers(P.query, seq.entry, head.number, start, rows), valid, V, False)
    side = query_side(U, V, seq, load_head(U, V, seq, head_number), first_row, queries, True)
    frame = frame_at(P, V, tl.reshape(tl.load(forward.stats + index, mask=valid, other=0), [QUERIES]))

    tiles = key_range(P, spans, seq, head_number, tile, (first_row, first_row + QUERIES), KEYS)
    centre = tl.load(along.lse + index, mask=valid & (is_repeat != 0), other=0)
    zeros = tl.zeros([QUERIES], tl.float32)
    state = zero_rows(QUERIES, V, True), zeros, zeros
    for edge in tl.static_range(2):
        state = _visit_keys(state, side, frame, centre, P, U, V, seq, head, first_row, tiles, KEYS, edge == 1)
    log_total = tl.load(forward.stats + forward.stats_stride + index, mask=valid, other=INFINITY)
    normaliser = tl.exp2(-frame.excess[:, None] - log_total)  # applied last, which spares each score a step
    mean, mean_square = state[1][:, None] * normaliser, state[2][:, None] * normaliser
    squared_mean = mean * mean
    if P.sinks is not None:
        lse = tl.load(forward.lse + index, mask=valid, other=INFINITY)
        weight = sink_weight(P, head.number, lse)
        mean += weight * ((0.0 if U.sinks is None else tl.load(U.sinks + head.number)) - centre)
        mean_square *= 1 - weight  # the keys' weights add up to no more
    tl.store(needs_repeat, tl.max((squared_mean > _MOST_OFFSET * mean_square).to(tl.int32)))
    tl.store(along.lse + index, centre + mean, mask=valid)

    outputs = load_rows(row_pointers(forward.out, seq.entry, head.number, start, rows), valid, V, True)
    found = ()
    for i in tl.static_range(len(outputs)):
        kept = state[0][i] * (normaliser if P.dropout_keys is None else normaliser * P.keep_scale)
        found += (kept - mean * outputs[i].to(tl.float32),)
    if result is not None:
        store_rows(row_pointers(result, seq.entry, head.number, start, rows), valid, found, V, True)
    if d_out is not None:
        d_rows = load_rows(row_pointers(d_out, seq.entry, head.number, start, rows), valid, V, True)
        tl.store(along.delta + index, paired_products(found, d_rows, V), mask=valid)
