"""The backward pass, as one kernel over query tiles and one over key tiles.

Each output element has one owner, which sums in a fixed order, so the result is bitwise repeatable.
Given a direction in `Saved.along`, every kernel of the backward gives the tangent of its result instead.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Operand, Problem
from attnx.backends.triton.kernels.directions import (
    Along,
    gradient_tangents,
    key_side,
    load_row_tangents,
    query_side,
)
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
    query_range,
)
from attnx.backends.triton.kernels.panels import (
    accumulate,
    load_keys,
    load_rows,
    paired_products,
    row_pointers,
    row_products,
    scale_rows,
    store_rows,
    tile_program,
    zero_rows,
)
from attnx.backends.triton.kernels.scores import (
    INFINITY,
    Head,
    Tile,
    before_score_mod,
    distances,
    load_head,
    product_gradients,
    row_index,
    scores_of,
    tile_shift,
    usable_keys,
)
from attnx.backends.triton.kernels.softmax import RowStats, probabilities, score_gradients, sink_weight

# The planes of `row_sums`, each [B, H, L]: every row's share of a gradient that the host then sums.
SINK, SLOPE, FAR_LEFT, FAR_RIGHT = (tl.constexpr(plane) for plane in range(4))


class Saved(NamedTuple):
    """What the backward kernels read besides the Problem."""

    d_out: Any
    records: Any  # an Operand [B, H, L, 4] of RowStats, which the kernel over query tiles writes
    along: Any = None  # an Along, for a second derivative


@triton.jit
def split_record(record: tl.tensor) -> RowStats:
    """Split the rows' records [rows, 4] into the four vectors of RowStats."""
    even, odd = tl.split(tl.reshape(record, [record.shape[0], 2, 2]))
    peak, delta = tl.split(even)
    log_total, seed = tl.split(odd)
    return RowStats(peak, log_total, delta, seed.to(tl.int32, bitcast=True))


@triton.jit
def _records(saved: Saved, seq: Sequence, head: tl.tensor, first: tl.tensor, rows: tl.tensor) -> tl.tensor:
    records = saved.records
    start = records.pointer + seq.entry * records.batch_stride + head * records.head_stride
    return start + (seq.q_start + first).to(tl.int64) * 4 + rows * 4


@triton.jit
def store_record(
    saved: Saved, seq: Sequence, head: tl.tensor, first: tl.tensor, rows: tl.tensor, stats: RowStats
) -> None:
    record = _records(saved, seq, head, first, rows)
    for i in tl.static_range(4):
        tl.store(record + i, stats[i].to(tl.float32, bitcast=True), mask=first + rows < seq.q_len)


@triton.jit
def with_lse_gradient(delta: tl.tensor, lse: tl.tensor, d_lse: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """The rows' delta, less the gradient that `d_lse` points at. A row that sees nothing passes none back."""
    return delta - tl.where(lse == -INFINITY, 0.0, tl.load(d_lse, mask=valid, other=0))


@triton.jit
def _load_floats(pointers: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(pointers) if valid is None else tl.load(pointers, mask=valid, other=0)


@triton.jit
def load_stats(
    V: tl.constexpr, saved: Saved, seq: Sequence, head: tl.tensor, tile: Tile, EDGE: tl.constexpr
) -> RowStats:
    AXIS: tl.constexpr = 1 if tile.rows.shape[1] == 1 else 0
    rows = tl.arange(0, tile.rows.shape[1 - AXIS])[:, None] if V.has_ptx else tile.rows
    pointers = _records(saved, seq, head, tile.first_row, rows)
    valid, stats = rows < seq.q_len - tile.first_row if EDGE else None, ()
    if V.has_ptx:  # one wide load: Triton would have every thread fetch its own share of four narrow ones
        vectors = split_record(_load_floats(pointers + tl.arange(0, 4)[None, :], valid))
        for i in tl.static_range(4):
            stats += (tl.expand_dims(vectors[i], AXIS),)
    else:  # Triton 3.6 cannot split a record for RDNA's products
        for i in tl.static_range(4):
            field = _load_floats(pointers + i, valid)
            stats += (field.to(tl.int32, bitcast=True) if i == 3 else field,)
    return RowStats(stats[0], stats[1], stats[2], stats[3])


@triton.jit
def load_queries(
    P: Problem,
    V: tl.constexpr,
    saved: Saved,
    seq: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    QUERIES: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """A tile of queries, and the gradient of their output."""
    rows = tl.arange(0, QUERIES)[:, None]
    valid = first + rows < seq.q_len if EDGE else None
    queries = load_rows(row_pointers(P.query, seq.entry, head, seq.q_start + first, rows), valid, V, False)
    return queries, load_rows(
        row_pointers(saved.d_out, seq.entry, head, seq.q_start + first, rows), valid, V, True
    )


@triton.jit
def add_row_sums(
    sums: tl.tuple,
    d_scores: tl.tensor,
    P: Problem,
    seq: Sequence,
    tile: Tile,
    EDGE: tl.constexpr,
    SLOPES: tl.constexpr,
    RELATIVE: tl.constexpr,
) -> tl.tuple:
    """Add a tile's share of the gradients of the slope and of the relative bias's two end values."""
    slope, far_left, far_right = sums
    if SLOPES:
        slope -= tl.sum(d_scores * tl.abs(distances(seq, tile, tl.float32)), 1)
    if RELATIVE and EDGE:
        distance = distances(seq, tile, tl.int32)
        far_left += tl.sum(tl.where(distance <= -P.radius, d_scores, 0.0), 1)
        far_right += tl.sum(tl.where(distance >= tl.maximum(P.radius, 1), d_scores, 0.0), 1)
    elif RELATIVE:
        whole, is_right = tl.sum(d_scores, 1), tile_shift(seq, tile) > 0
        far_left += tl.where(is_right, 0.0, whole)
        far_right += tl.where(is_right, whole, 0.0)
    return slope, far_left, far_right


@triton.jit
def store_row_sums(
    sums: tl.tuple,
    row_sums: tl.tensor,
    plane_stride: tl.tensor,
    valid: tl.tensor,
    SLOPES: tl.constexpr,
    RELATIVE: tl.constexpr,
) -> None:
    if SLOPES:
        tl.store(row_sums + SLOPE * plane_stride, sums[0][:, None], mask=valid)
    if RELATIVE:
        tl.store(row_sums + FAR_LEFT * plane_stride, sums[1][:, None], mask=valid)
        tl.store(row_sums + FAR_RIGHT * plane_stride, sums[2][:, None], mask=valid)


@triton.jit
def store_sink_shares(
    P: Problem,
    head: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    row_sums: tl.tensor,
    plane_stride: tl.tensor,
    valid: tl.tensor,
) -> None:
    tl.store(row_sums + SINK * plane_stride, -sink_weight(P, head, lse) * delta, mask=valid)


@triton.jit
def _visit_keys(
    state: tl.tuple,
    rows_held: tl.tuple,
    along: Along,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    first_row: tl.tensor,
    tiles: Range,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
    SLOPES: tl.constexpr,
    RELATIVE: tl.constexpr,
) -> tl.tuple:
    d_queries, sums = state
    queries, d_out, stats = rows_held[0], rows_held[1], rows_held[2]
    rows, columns = tl.arange(0, queries[0].shape[0])[:, None], tl.arange(0, KEYS)[None, :]
    kv_head = head.number.to(tl.int32) // P.group
    for step in range(count_tiles(tiles, EDGE)):
        first = nth_tile(P, tiles, step, EDGE) * KEYS
        keys, values = load_keys(P, V, seq, kv_head, first, KEYS, EDGE)
        tile = Tile(first_row, rows, first, columns)
        scores, trail = scores_of(row_products(queries, keys, V), P, V, seq, head, tile, EDGE)
        column_seeds = load_seeds(P, seq, head.number, first, columns, True, EDGE)
        weights = probabilities(P, V, scores, stats)
        d_scores = score_gradients(P, weights, row_products(d_out, values, V), stats, column_seeds)
        d_scores = before_score_mod(V, d_scores, trail)
        d_products = product_gradients(P, d_scores, trail)
        if V.has_direction:
            valid = usable_keys(P, V, seq, first, tl.arange(0, KEYS)[:, None]) if EDGE else None
            side = key_side(along.direction, V, seq, kv_head, first, keys, valid)
            if along.direction.key is not None:
                d_queries = accumulate(d_queries, d_products, side.tangents, V, False)
            found = weights, d_scores, trail, d_out, stats, column_seeds
            d_scores, d_products = gradient_tangents(
                along.direction, V, seq, tile, rows_held[3], side, rows_held[4], found, EDGE
            )[1:]
        sums = add_row_sums(sums, d_scores, P, seq, tile, EDGE, SLOPES, RELATIVE)
        d_queries = accumulate(d_queries, d_products, keys, V, False)
    return d_queries, sums


@triton.jit
def find_stats(
    P: Problem,
    V: tl.constexpr,
    forward: Results,
    d_out: tl.tuple,
    d_lse: tl.tensor,
    seq: Sequence,
    head: tl.tensor,
    first: tl.tensor,
) -> tl.tuple:
    """The RowStats and the lse of a tile of queries."""
    rows = tl.arange(0, d_out[0].shape[0])[:, None]
    valid, index = first + rows < seq.q_len, row_index(P, seq, head, first + rows)
    outputs = load_rows(row_pointers(forward.out, seq.entry, head, seq.q_start + first, rows), valid, V, True)
    delta = paired_products(outputs, d_out, V)
    lse = tl.load(forward.lse + index, mask=valid & (forward.has_lse != 0), other=0)
    if d_lse is not None:
        delta = with_lse_gradient(delta, lse, d_lse + index, valid)
    # An infinite sum gives the rows past the end weights of 0.
    peak = tl.load(forward.stats + index, mask=valid, other=0)
    log_total = tl.load(forward.stats + forward.stats_stride + index, mask=valid, other=INFINITY)
    return RowStats(peak, log_total, delta, load_seeds(P, seq, head, first, rows, False, True)), lse


@triton.jit
def query_gradients(
    P: Problem,
    order: Schedule,
    spans: Spans,
    saved: Saved,
    forward: Results,
    d_lse: tl.tensor,
    d_query: Operand,
    row_sums: tl.tensor,
    V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SLOPES: tl.constexpr,
    RELATIVE: tl.constexpr,
) -> None:
    """The kernel for the queries' delta and, given `d_query`, their gradient and row sums.

    One program takes a tile of queries.
    """
    number, head_number, tile = locate(P, order, tile_program(V), QUERIES, False)
    seq = find_sequence(P, number, False)
    head, first_row = load_head(P, V, seq, head_number), tile * QUERIES
    rows = tl.arange(0, QUERIES)[:, None]
    valid, index = first_row + rows < seq.q_len, row_index(P, seq, head.number, first_row + rows)
    queries, d_out = load_queries(P, V, saved, seq, head.number, first_row, QUERIES, True)

    stats, lse = find_stats(P, V, forward, d_out, d_lse, seq, head.number, first_row)
    store_record(saved, seq, head.number, first_row, rows, stats)
    held, delta = (queries, d_out, stats), stats.delta
    if V.has_direction:
        U = saved.along.direction
        row_tangents = load_row_tangents(saved.along, seq, head.number, first_row, rows)
        side = query_side(U, V, seq, load_head(U, V, seq, head_number), first_row, queries, True)
        held = queries, d_out, stats, side, row_tangents
        sink_tangent = 0.0 if U.sinks is None else tl.load(U.sinks + head.number)
        delta = (sink_tangent - row_tangents[0]) * delta + row_tangents[1]  # as the sink's gradient takes it
    if P.sinks is not None:
        store_sink_shares(P, head.number, lse, delta, row_sums + index, forward.stats_stride, valid)

    if d_query is not None:
        tiles = key_range(P, spans, seq, head_number, tile, (first_row, first_row + QUERIES), KEYS)
        zeros = tl.zeros([QUERIES], tl.float32)
        state = zero_rows(QUERIES, V, False), (zeros, zeros, zeros)
        for edge in tl.static_range(2):
            state = _visit_keys(
                state, held, saved.along, P, V, seq, head, first_row, tiles, KEYS, edge == 1, SLOPES, RELATIVE
            )
        pointers = row_pointers(d_query, seq.entry, head.number, seq.q_start + first_row, rows)
        store_rows(pointers, valid, scale_rows(state[0], P.scale), V, False)
        if SLOPES or RELATIVE:
            store_row_sums(state[1], row_sums + index, forward.stats_stride, valid, SLOPES, RELATIVE)


@triton.jit
def _add_by_key(
    sums: tl.tuple,
    tile: tl.tensor,
    rows: tl.tuple,
    V: tl.constexpr,
    OF_VALUES: tl.constexpr,
    QUERY_MAJOR: tl.constexpr,
) -> tl.tuple:
    return accumulate(sums, tl.trans(tile) if QUERY_MAJOR else tile, rows, V, OF_VALUES)


@triton.jit
def _visit_queries(
    state: tl.tuple,
    keys_held: tl.tuple,
    P: Problem,
    V: tl.constexpr,
    saved: Saved,
    seq: Sequence,
    head: Head,
    first_column: tl.tensor,
    tiles: Range,
    QUERIES: tl.constexpr,
    QUERY_MAJOR: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """Add the shares of the edge or interior query tiles to the gradients of one tile of keys and values.

    Transposed scores are the left operand of both sums as they stand. QUERY_MAJOR ones suit a dense bias.
    """
    d_keys, d_values = state
    keys, values = keys_held[0], keys_held[1]
    AXIS: tl.constexpr = 1 if QUERY_MAJOR else 0
    DTYPE: tl.constexpr = P.key.pointer.dtype.element_ty
    rows = tl.expand_dims(tl.arange(0, QUERIES), AXIS)
    columns = tl.expand_dims(tl.arange(0, keys[0].shape[0]), 1 - AXIS)
    column_seeds = load_seeds(P, seq, head.number, first_column, columns, True, True)
    for step in range(count_tiles(tiles, EDGE)):
        first = nth_tile(P, tiles, step, EDGE) * QUERIES
        queries, d_out = load_queries(P, V, saved, seq, head.number, first, QUERIES, EDGE)
        tile = Tile(first, rows, first_column, columns)
        stats = load_stats(V, saved, seq, head.number, tile, EDGE)
        product = row_products(queries, keys, V) if QUERY_MAJOR else row_products(keys, queries, V)
        scores, trail = scores_of(product, P, V, seq, head, tile, EDGE)
        weights = probabilities(P, V, scores, stats)
        if not V.has_direction:
            dropped = drop(P, V, weights, stats.dropout_seed, column_seeds)
            d_values = _add_by_key(d_values, dropped.to(DTYPE), d_out, V, True, QUERY_MAJOR)
        d_dropped = row_products(d_out, values, V) if QUERY_MAJOR else row_products(values, d_out, V)
        d_scores = before_score_mod(V, score_gradients(P, weights, d_dropped, stats, column_seeds), trail)
        d_products = product_gradients(P, d_scores, trail)
        if V.has_direction:
            U, found = saved.along.direction, (weights, d_scores, trail, d_out, stats, column_seeds)
            side = query_side(U, V, seq, load_head(U, V, seq, head.number), first, queries, EDGE)
            if U.query is not None:
                d_keys = _add_by_key(d_keys, d_products.to(DTYPE), side.tangents, V, False, QUERY_MAJOR)
            row_tangents = load_row_tangents(saved.along, seq, head.number, first, rows)
            tangents = gradient_tangents(U, V, seq, tile, side, keys_held[2], row_tangents, found, EDGE)
            dropped, d_products = drop(P, V, tangents[0], stats.dropout_seed, column_seeds), tangents[2]
            d_values = _add_by_key(d_values, dropped.to(DTYPE), d_out, V, True, QUERY_MAJOR)
        d_keys = _add_by_key(d_keys, d_products.to(DTYPE), queries, V, False, QUERY_MAJOR)
    return d_keys, d_values


@triton.jit
def store_key_gradients(
    P: Problem,
    V: tl.constexpr,
    targets: tl.tuple,
    seq: Sequence,
    entry: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    sums: tl.tuple,
) -> None:
    """Scale the sums of a tile of keys and of one of values, and store them as their gradients."""
    rows = tl.arange(0, sums[0][0].shape[0])[:, None]
    valid, start = first + rows < seq.k_len, seq.k_start + first
    d_values = sums[1] if P.dropout_keys is None else scale_rows(sums[1], P.keep_scale)
    store_rows(
        row_pointers(targets[0], entry, head, start, rows), valid, scale_rows(sums[0], P.scale), V, False
    )
    store_rows(row_pointers(targets[1], entry, head, start, rows), valid, d_values, V, True)


@triton.jit
def key_gradients(
    P: Problem,
    order: Schedule,
    spans: Spans,
    saved: Saved,
    d_key: Operand,
    d_value: Operand,
    parts: tl.tensor,
    V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    QUERY_MAJOR: tl.constexpr,
) -> None:
    """The kernel for the keys' and values' gradients.

    One program takes a tile of them, and sums over the query heads of its group. Given `parts`, it takes only
    a share of those heads, and the results are [parts * B, Hkv, S, D].
    """
    program, part, first_member, end_member = tile_program(V), 0, 0, P.group
    if parts is not None:
        program, part = program // parts, program % parts
        first_member, end_member = part * P.group // parts, (part + 1) * P.group // parts
    number, kv_head, tile = locate(P, order, program, KEYS, True)
    seq, first_column = find_sequence(P, number, True), tile * KEYS
    held = load_keys(P, V, seq, kv_head, first_column, KEYS, True)
    if V.has_direction:
        valid = usable_keys(P, V, seq, first_column, tl.arange(0, KEYS)[:, None])
        held = (
            held[0],
            held[1],
            key_side(saved.along.direction, V, seq, kv_head, first_column, held[0], valid),
        )
    state = zero_rows(KEYS, V, False), zero_rows(KEYS, V, True)
    for member in range(first_member, end_member):
        head = load_head(P, V, seq, kv_head * P.group + member)
        tiles = query_range(P, spans, seq, head.number, tile, KEYS, QUERIES)
        for edge in tl.static_range(2):
            state = _visit_queries(
                state, held, P, V, saved, seq, head, first_column, tiles, QUERIES, QUERY_MAJOR, edge == 1
            )
    entry = seq.entry + part * (P.batch if P.cu_seqlens_q is None else 1)
    store_key_gradients(P, V, (d_key, d_value), seq, entry, kv_head, first_column, state)
