"""The forward pass: an online softmax over tiles of keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Operand, Problem
from attnx.backends.triton.kernels.dropout import drop, load_seeds
from attnx.backends.triton.kernels.fp8 import in_float16, scale_of
from attnx.backends.triton.kernels.geometry import (
    Range,
    Schedule,
    Sequence,
    Spans,
    count_tiles,
    find_sequence,
    heads_and_tokens,
    key_head,
    key_range,
    locate,
    nth_tile,
    rows_of_token,
    share_of,
    tokens_in,
)
from attnx.backends.triton.kernels.panels import (
    accumulate,
    load_keys,
    load_rows,
    row_pointers,
    row_products,
    scale_rows,
    store_rows,
    tile_program,
    zero_rows,
)
from attnx.backends.triton.kernels.scalar_functions import LOG2_E
from attnx.backends.triton.kernels.scores import (
    INFINITY,
    Head,
    Tile,
    load_head,
    load_terms,
    row_index,
    score_unit,
    scores_with,
)
from attnx.backends.triton.kernels.seeds import Draw, draw_tile_seeds
from attnx.backends.triton.kernels.softmax import (
    decay_between,
    exponents,
    finish_softmax,
    finite_peak,
    frame_at,
)


class Results(NamedTuple):
    out: Any
    lse: Any
    stats: Any  # [2, B, H, L]
    stats_stride: Any  # 0 if they are not wanted
    has_lse: Any


class Partials(NamedTuple):
    """Unnormalised results of programs that each took a share of the keys."""

    sums: Any  # an Operand [1, B * H * L, parts, Dv + 4], whose last four hold the peak and the total
    parts: Any  # a single one goes straight to the Results


@triton.jit
def store_softmax(
    P: Problem,
    V: tl.constexpr,
    results: Results,
    seq: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    softmax: tl.tuple,
) -> tl.tensor:
    """Store the rows' lse and statistics, and return the factor that normalises their output."""
    index, valid = row_index(P, seq, head, rows), (rows < seq.q_len) & (results.stats_stride != 0)
    # The peak goes first. Stored later, Triton 3.6 may use its change of layout before making it, and fail.
    tl.store(results.stats + index, finite_peak(softmax[0]), mask=valid)
    factor, lse, _, log_total = finish_softmax(P, V, head, softmax[0], softmax[1])
    if V.returns_max:
        tl.store(results.lse + 2 * index, lse, mask=valid)
        tl.store(results.lse + 2 * index + 1, softmax[0] * score_unit(P, V), mask=valid)
    else:
        tl.store(results.lse + index, lse, mask=valid & (results.has_lse != 0))
    tl.store(results.stats + results.stats_stride + index, log_total, mask=valid)
    return factor


@triton.jit
def store_results(
    P: Problem,
    V: tl.constexpr,
    results: Results,
    seq: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    state: tl.tuple,
) -> None:
    """Finish some rows from their sums, peaks and totals."""
    factor = store_softmax(P, V, results, seq, head, rows, (state[1][:, None], state[2][:, None]))
    pointers = row_pointers(results.out, seq.entry, head, seq.q_start + rows, 0)
    store_rows(pointers, rows < seq.q_len, scale_rows(state[0], factor), V, True)


@triton.jit
def _visit_keys(
    state: tl.tuple,
    queries: tl.tuple,
    factor: tl.tensor,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    tiles: Range,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    sums, frame, total = state
    columns = tl.arange(0, KEYS)[None, :]
    row_seeds = load_seeds(P, seq, head.number, first_row, rows, False, True)
    for step in range(count_tiles(tiles, EDGE)):
        first = nth_tile(P, tiles, step, EDGE) * KEYS
        keys, values = load_keys(P, V, seq, kv_head, first, KEYS, EDGE)
        tile = Tile(first_row, rows, first, columns)
        terms = load_terms(P, V, seq, head, tile, EDGE)
        product = (
            row_products(queries, keys, V) * factor if V.fp8_format != "" else row_products(queries, keys, V)
        )
        scores = scores_with(terms, product, P, V, seq, head, tile, EDGE)[0]
        new_frame = frame_at(P, V, tl.maximum(frame.peak, tl.max(scores, 1)))
        weights, decay = tl.exp2(exponents(scores, new_frame)), decay_between(frame, new_frame)
        frame, total = new_frame, total * decay + tl.sum(weights, 1)
        column_seeds = load_seeds(P, seq, head.number, first, columns, True, EDGE)
        weights = drop(P, V, weights, row_seeds, column_seeds)
        sums = accumulate(scale_rows(sums, decay[:, None]), weights, values, V, True)
    return sums, frame, total


@triton.jit
def attend(
    P: Problem,
    order: Schedule,
    spans: Spans,
    results: Results,
    partials: Partials,
    draw: Draw,
    V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The forward kernel.

    One program takes a tile of queries, and all their keys or, given `partials`, a share of them.
    """
    program = tile_program(V)
    if partials is not None:
        program, part = program // partials.parts, program % partials.parts
    number, head_number, tile = locate(P, order, program, QUERIES, False, rows_of_token(P, V))
    seq = find_sequence(P, number, False)
    first_row, end_row = tokens_in(P, V, tile * QUERIES, QUERIES)
    heads, rows = heads_and_tokens(P, V, head_number, tile * QUERIES, tl.arange(0, QUERIES)[:, None])
    kv_head, head = key_head(P, V, head_number), load_head(P, V, seq, heads)
    tiles = key_range(P, spans, seq, head_number, tile, (first_row, end_row), KEYS)
    if partials is not None:
        tiles = share_of(tiles, part, partials.parts)

    valid = first_row + rows < seq.q_len
    queries = load_rows(
        row_pointers(P.query, seq.entry, head.number, seq.q_start + first_row, rows), valid, V, False
    )
    factor = 1.0
    if V.fp8_format != "":
        if V.is_half and V.chunk == 0:
            queries, factor = in_float16(queries)
        factor *= scale_of(P.k_scale, kv_head)
    if draw is not None:
        draw_tile_seeds(P, draw, seq, head_number, first_row, QUERIES, 128)
    zeros = tl.zeros([QUERIES], tl.float32)
    state = zero_rows(QUERIES, V, True), frame_at(P, V, zeros - INFINITY), zeros
    for edge in tl.static_range(2):
        state = _visit_keys(
            state, queries, factor, P, V, seq, head, kv_head, first_row, rows, tiles, KEYS, edge == 1
        )
    surplus = tl.exp2(-state[1].excess)
    unit = surplus * scale_of(P.v_scale, kv_head) if V.fp8_format != "" else surplus
    result = scale_rows(state[0], unit[:, None]), state[1].peak, state[2] * surplus

    if partials is None or partials.parts == 1:
        store_results(P, V, results, seq, head.number, first_row + rows, result)
    else:
        pointers = partial_sums(partials.sums, row_index(P, seq, head.number, first_row + rows), part)
        store_rows(pointers, valid, result[0], V, True)
        tl.store(pointers + V.value_size, result[1][:, None], mask=valid)
        tl.store(pointers + V.value_size + 1, result[2][:, None], mask=valid)


@triton.jit
def partial_sums(sums: Operand, index: tl.tensor, part: tl.tensor) -> tl.tensor:
    return sums.pointer + index * sums.head_stride + part * sums.row_stride


@triton.jit
def _load_partials(V: tl.constexpr, partials: Partials, index: tl.tensor, parts: tl.tensor) -> tl.tuple:
    """The sums, peaks and totals of some parts of a row."""
    valid, pointers = parts < partials.parts, partial_sums(partials.sums, index, parts)
    peaks = tl.load(pointers + V.value_size, mask=valid, other=-INFINITY)
    totals = tl.load(pointers + V.value_size + 1, mask=valid, other=0)
    return load_rows(pointers, valid, V, True), peaks, totals


@triton.jit
def _weight_under(P: Problem, V: tl.constexpr, own_peak: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.exp2((own_peak - finite_peak(peak)) * (score_unit(P, V) * LOG2_E))


@triton.jit
def merge_partials(
    P: Problem, results: Results, partials: Partials, V: tl.constexpr, STEP: tl.constexpr
) -> None:
    """The kernel that merges partial results. One program takes one row, STEP parts at a time."""
    index = tl.program_id(0)
    row, head = index % P.q_rows, index // P.q_rows % P.heads
    entry = index // (P.q_rows * P.heads)
    seq = Sequence(entry, entry.to(tl.int64), 0, P.q_rows, 0, 0, 0)  # packed rows count from the first token
    index, parts = index.to(tl.int64), tl.arange(0, STEP)[:, None]
    shares, peaks, totals = _load_partials(V, partials, index, parts)
    for first in range(STEP, partials.parts, STEP):
        more, their_peaks, their_totals = _load_partials(V, partials, index, first + parts)
        higher = tl.maximum(peaks, their_peaks)
        ours, theirs = _weight_under(P, V, peaks, higher), _weight_under(P, V, their_peaks, higher)
        peaks, totals, merged = higher, totals * ours + their_totals * theirs, ()
        for i in tl.static_range(len(shares)):
            merged += (shares[i] * ours + more[i] * theirs,)
        shares = merged
    peak = tl.max(peaks, 0)
    weights, sums = _weight_under(P, V, peaks, peak[None, :]), ()
    for i in tl.static_range(len(shares)):
        sums += (tl.sum(shares[i] * weights, 0)[None, :],)
    state = sums, peak, tl.sum(totals * weights, 0)
    store_results(P, V, results, seq, head, row + tl.zeros([1, 1], tl.int32), state)
