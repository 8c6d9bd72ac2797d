"""The kernels for calls whose keys fit in one tile.

A program sees whole rows of scores, so the softmax takes one step, and the backward repeats it and needs
nothing from the forward. One program finds all three gradients, and sums in a fixed order.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Operand, Problem
from attnx.backends.triton.kernels.backward import (
    Saved,
    add_row_sums,
    load_queries,
    store_key_gradients,
    store_record,
    store_row_sums,
    store_sink_shares,
    with_lse_gradient,
)
from attnx.backends.triton.kernels.dropout import drop, load_seeds
from attnx.backends.triton.kernels.forward import Results, store_results
from attnx.backends.triton.kernels.geometry import Sequence, ceil_div, find_sequence
from attnx.backends.triton.kernels.panels import (
    accumulate,
    load_keys,
    load_rows,
    row_pointers,
    row_products,
    scale_rows,
    store_rows,
    zero_rows,
)
from attnx.backends.triton.kernels.scalar_functions import LOG2_E
from attnx.backends.triton.kernels.scores import (
    Head,
    Tile,
    before_score_mod,
    load_head,
    load_terms,
    product_gradients,
    row_index,
    score_unit,
    scores_with,
)
from attnx.backends.triton.kernels.seeds import Draw, draw_tile_seeds
from attnx.backends.triton.kernels.softmax import RowStats, finish_softmax, finite_peak


@dataclass(frozen=True)
class Duties:
    """What the backward kernel is compiled to do."""

    # What a program loops over: "" for nothing; "rows" for the tiles of queries of a group's heads;
    # "entries" for the batch entries that share a learned term.
    loop: str
    term: str | None  # "bias" or "attn_mask", with a loop over entries
    slopes: bool
    relative: bool


class Loop(NamedTuple):
    """A loop of the backward, and among how many programs it is divided. Each writes its own sums."""

    steps: Any
    parts: Any


class Targets(NamedTuple):
    """Where the backward writes."""

    d_query: Operand
    d_key: Operand  # with a loop over rows, [parts * B, Hkv, S, D], like the next
    d_value: Operand
    d_term: Any  # with a loop over entries, a contiguous [parts, *the term's shape]
    row_sums: Any
    row_sums_stride: Any


@triton.jit
def _weights(
    terms: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    P: Problem,
    V: tl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
) -> tl.tuple:
    """The weights, not yet divided by their total; the rows' peaks and totals; and the scores' Trail."""
    scores, trail = scores_with(terms, row_products(queries, keys, V), P, V, seq, head, tile, True)
    peak = tl.max(scores, 1)
    weights = tl.exp2((scores - finite_peak(peak)[:, None]) * (score_unit(P, V) * LOG2_E))
    return weights, peak, tl.sum(weights, 1), trail


@triton.jit
def _drop(P: Problem, V: tl.constexpr, x: tl.tensor, seq: Sequence, head: Head, tile: Tile) -> tl.tensor:
    row_seeds = load_seeds(P, seq, head.number, tile.first_row, tile.rows, False, True)
    return drop(P, V, x, row_seeds, load_seeds(P, seq, head.number, 0, tile.columns, True, True))


@triton.jit
def _tile_at(first_row: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> Tile:
    return Tile(first_row, tl.arange(0, QUERIES)[:, None], first_row * 0, tl.arange(0, KEYS)[None, :])


@triton.jit
def short_attend(
    P: Problem, results: Results, draw: Draw, V: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> None:
    """The forward kernel. One program takes a tile of queries."""
    program, tiles = tl.program_id(0), ceil_div(P.q_rows, QUERIES)
    tile, head_number = _tile_at(program % tiles * QUERIES, QUERIES, KEYS), program // tiles % P.heads
    seq = find_sequence(P, program // tiles // P.heads, False)
    head, rows = load_head(P, V, seq, head_number), tile.first_row + tile.rows
    pointers = row_pointers(P.query, seq.entry, head.number, tile.first_row, tile.rows)
    queries = load_rows(pointers, rows < seq.q_len, V, False)
    keys, values = load_keys(P, V, seq, head_number // P.group, tile.first_column, KEYS, True)
    if draw is not None:
        draw_tile_seeds(P, draw, seq, head_number, tile.first_row, QUERIES, 2 * KEYS if KEYS < 64 else 128)
    terms = load_terms(P, V, seq, head, tile, True)
    weights, peak, total, _ = _weights(terms, queries, keys, P, V, seq, head, tile)
    sums = accumulate(zero_rows(QUERIES, V, True), _drop(P, V, weights, seq, head, tile), values, V, True)
    store_results(P, V, results, seq, head.number, rows, (sums, peak, total))


@triton.jit
def _visit_queries(
    sums: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    P: Problem,
    V: tl.constexpr,
    saved: Saved,
    d_lse: tl.tensor,
    targets: Targets,
    seq: Sequence,
    head_number: tl.tensor,
    tile: Tile,
    DUTIES: tl.constexpr,
    held: tl.tensor = None,
) -> tl.tuple:
    """Store the gradient of a tile of queries.

    Returns the `sums` for the keys and the values with this tile's share, and the scores' gradient.
    """
    QUERIES: tl.constexpr = tile.rows.shape[0]
    HELD: tl.constexpr = DUTIES.term
    head, valid = load_head(P, V, seq, head_number), tile.first_row + tile.rows < seq.q_len
    index = row_index(P, seq, head.number, tile.first_row + tile.rows)
    queries, d_out = load_queries(P, V, saved, seq, head.number, tile.first_row, QUERIES, True)
    terms = load_terms(P, V, seq, head, tile, True, held, HELD)
    weights, peak, total, trail = _weights(terms, queries, keys, P, V, seq, head, tile)
    _, lse, peak, log_total = finish_softmax(P, V, head.number, peak[:, None], total[:, None])
    weights *= tl.exp2(-log_total)

    dropped = _drop(P, V, weights, seq, head, tile)
    d_values = accumulate(sums[1], tl.trans(dropped.to(keys[0].dtype)), d_out, V, True)
    weighted = dropped * row_products(d_out, values, V)
    if P.dropout_keys is not None:
        weighted *= P.keep_scale
    delta = tl.sum(weighted, 1)[:, None]
    if d_lse is not None:
        delta = with_lse_gradient(delta, lse, d_lse + index, valid)
    d_scores = before_score_mod(V, weighted - weights * delta, trail)

    d_products = product_gradients(P, d_scores, trail).to(keys[0].dtype)
    d_keys = accumulate(sums[0], tl.trans(d_products), queries, V, False)
    d_queries = scale_rows(accumulate(zero_rows(QUERIES, V, False), d_products, keys, V, False), P.scale)
    pointers = row_pointers(targets.d_query, seq.entry, head.number, tile.first_row, tile.rows)
    store_rows(pointers, valid, d_queries, V, False)

    if saved.records is not None:
        seeds = load_seeds(P, seq, head.number, tile.first_row, tile.rows, False, True)
        store_record(
            saved, seq, head.number, tile.first_row, tile.rows, RowStats(peak, log_total, delta, seeds)
        )
    if targets.row_sums is not None:
        row_sums = targets.row_sums + index
        stride = targets.row_sums_stride
        zeros = tl.zeros([QUERIES], tl.float32)
        if P.sinks is not None:
            store_sink_shares(P, head.number, lse, delta, row_sums, stride, valid)
        shares = add_row_sums(
            (zeros, zeros, zeros), d_scores, P, seq, tile, True, DUTIES.slopes, DUTIES.relative
        )
        store_row_sums(shares, row_sums, stride, valid, DUTIES.slopes, DUTIES.relative)
    return (d_keys, d_values), d_scores


@triton.jit
def short_gradients(
    P: Problem,
    saved: Saved,
    d_lse: tl.tensor,
    targets: Targets,
    loop: Loop,
    V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DUTIES: tl.constexpr,
) -> None:
    """The backward kernel. One program takes a key head, and a part of the loop if there is one."""
    program, kv_heads = tl.program_id(0), P.heads // P.group
    kv_head = program % kv_heads
    part = program // kv_heads % loop.parts
    owner = program // kv_heads // loop.parts
    first = part * ceil_div(loop.steps, loop.parts)
    end = tl.minimum(first + ceil_div(loop.steps, loop.parts), loop.steps)
    tile = _tile_at(program * 0, QUERIES, KEYS)
    zeros = zero_rows(KEYS, V, False), zero_rows(KEYS, V, True)

    if DUTIES.loop == "entries":
        own_seq = find_sequence(P, owner * loop.steps, False)
        own_terms = load_terms(P, V, own_seq, load_head(P, V, own_seq, kv_head), tile, True)
        held, total = own_terms[0 if DUTIES.term == "bias" else 1], tl.zeros([QUERIES, KEYS], tl.float32)
        for step in range(first, end):
            seq = find_sequence(P, owner * loop.steps + step, False)
            keys, values = load_keys(P, V, seq, kv_head, tile.first_column, KEYS, True)
            sums, d_scores = _visit_queries(
                zeros, keys, values, P, V, saved, d_lse, targets, seq, kv_head, tile, DUTIES, held
            )
            store_key_gradients(P, V, (targets.d_key, targets.d_value), seq, seq.entry, kv_head, 0, sums)
            total += d_scores
        plane = (part.to(tl.int64) * (P.batch // loop.steps) + owner) * P.heads + kv_head
        pointers = targets.d_term + plane * P.q_rows * P.k_rows + (tile.rows * P.k_rows + tile.columns)
        tl.store(pointers, total, mask=(tile.rows < P.q_rows) & (tile.columns < P.k_rows))
    else:
        seq = find_sequence(P, owner, False)
        keys, values = load_keys(P, V, seq, kv_head, tile.first_column, KEYS, True)
        if DUTIES.loop == "rows":
            sums, tiles = zeros, ceil_div(P.q_rows, QUERIES)
            for step in range(first, end):
                head = kv_head * P.group + step // tiles
                rows = _tile_at(step % tiles * QUERIES, QUERIES, KEYS)
                sums = _visit_queries(
                    sums, keys, values, P, V, saved, d_lse, targets, seq, head, rows, DUTIES
                )[0]
        else:
            sums = _visit_queries(
                zeros, keys, values, P, V, saved, d_lse, targets, seq, kv_head, tile, DUTIES
            )[0]
        entry = part.to(tl.int64) * P.batch + seq.entry
        store_key_gradients(P, V, (targets.d_key, targets.d_value), seq, entry, kv_head, 0, sums)
