"""Which sequence and tile a program works on, and which tiles of the other axis it must visit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx._core.scalars import MAX_OFFSET
from attnx.backends.triton.kernels.arguments import OPEN_SIDE, Problem, Term

_MAX_OFFSET = tl.constexpr(MAX_OFFSET)
_OPEN_SIDE = tl.constexpr(OPEN_SIDE)


class Schedule(NamedTuple):
    """The order of the programs. A slice is one head of one batch entry."""

    tiles: Any  # in a slice
    heads: Any
    section: Any  # slices that run together, tile by tile; few, so that what they read stays in the L2 cache
    last_section: Any  # its first slice. It is wider, so that all its long tiles start well before the end
    batch_is_inner: Any  # 1 keeps together the slices that read the same bias


class Spans(NamedTuple):
    """For each tile of a mask, four int32s: the range where anything is visible, and one where all is."""

    pointer: Any
    batch_stride: Any
    head_stride: Any
    tile_stride: Any
    are_found: Any  # 0 if the mask has not been scanned, and `pointer` points at nothing


class Sequence(NamedTuple):
    """One sequence's place in the tensors. Whatever the offsets and lengths hold, it lies inside them."""

    number: Any
    entry: Any  # int64 index into the batch dimension
    q_start: Any
    q_len: Any
    k_start: Any
    k_len: Any
    offset: Any  # the key position of query 0


class Range(NamedTuple):
    """The tiles to visit, from `first` to `end`, as six rising tile numbers.

    Those from `full_first` to `full_end`, less the band, are interior: wholly visible, with one relative
    bias throughout. The others are edge tiles. With TileLists, `tile_at` turns these numbers into the tiles'.
    """

    first: Any
    full_first: Any
    band_first: Any
    band_end: Any
    full_end: Any
    end: Any


class UsableKeys(NamedTuple):
    """A range of keys that are not past the end, padding or out of reach."""

    start: Any
    end: Any
    has_others: Any  # 1 if the padding has holes or was not scanned, so that other keys may be usable too


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def ceil_div(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return (x + (divisor - 1)) // divisor


@triton.jit
def _packed_rows(offsets: tl.tensor, number: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Start and length of a packed sequence. Number `count` stands for the rows past the last offset."""
    start = clamp(tl.load(offsets + number), 0, rows)
    end = clamp(tl.load(offsets + number + 1, mask=number < count, other=rows), start, rows)
    return start, end - start


@triton.jit
def find_sequence(P: Problem, number: tl.tensor, BY_KEYS: tl.constexpr) -> Sequence:
    zero = number * 0
    entry = number.to(tl.int64)
    q_start, q_len, k_start, k_len = zero, P.q_rows, zero, P.k_rows
    if P.cache_seqlens is not None:
        k_len = clamp(tl.load(P.cache_seqlens + number, mask=number < P.batch, other=0), 0, P.k_rows)
    if P.cu_seqlens_q is not None:
        entry = entry * 0
        q_start, q_len = _packed_rows(P.cu_seqlens_q, number, P.batch, P.q_rows)
        if P.cu_seqlens_k is not None:
            k_start, k_len = _packed_rows(P.cu_seqlens_k, number, P.batch, P.k_rows)
        # The rows past the last offset have nothing on the other side, and so get their zeros.
        if BY_KEYS:
            q_len = tl.where(number < P.batch, q_len, 0)
        else:
            k_len = tl.where(number < P.batch, k_len, 0)
        number = tl.minimum(number, P.batch - 1)
    if P.q_offsets is not None:
        offset = clamp(tl.load(P.q_offsets + number), -_MAX_OFFSET, _MAX_OFFSET).to(tl.int32)
    elif P.q_offset is not None:
        offset = P.q_offset
    else:
        offset = k_len - q_len
    return Sequence(number, entry, q_start, q_len, k_start, k_len, offset)


@triton.jit
def key_entry(P: Problem, seq: Sequence) -> tl.tensor:
    """The sequence's entry in the keys, the values or the block table. A cache has one for each."""
    return seq.entry if P.cache_seqlens is None else seq.number.to(tl.int64)


@triton.jit
def page_at(P: Problem, V: tl.constexpr, seq: Sequence, key: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """The page that holds a key. Only the `valid` keys are looked up; None means that all are."""
    slots = P.block_table + key_entry(P, seq) * (P.k_rows // V.page_size) + key // V.page_size
    return clamp(tl.load(slots) if valid is None else tl.load(slots, mask=valid, other=0), 0, P.pages - 1)


@triton.jit
def first_packed_tile(
    offsets: tl.tensor, number: tl.tensor, rows: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number of a packed sequence's first tile.

    The numbering leaves every sequence room for its tiles, and wastes at most one program on each.
    """
    return clamp(tl.load(offsets + number), 0, rows) * slots // BLOCK + number


@triton.jit
def find_packed_tile(
    P: Problem, tile: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr, BY_KEYS: tl.constexpr
) -> tl.tuple:
    """The sequence that a tile of a packed call belongs to, and the tile's number within it."""
    offsets = P.cu_seqlens_k if BY_KEYS else P.cu_seqlens_q
    rows = P.k_rows if BY_KEYS else P.q_rows
    number, last = tile * 0, P.batch
    while number < last:
        middle = (number + last + 1) // 2
        is_reached = first_packed_tile(offsets, middle, rows, slots, BLOCK) <= tile
        number = tl.where(is_reached, middle, number)
        last = tl.where(is_reached, last, middle - 1)
    tile = tl.maximum(tile - first_packed_tile(offsets, number, rows, slots, BLOCK), 0)
    return number, tile


@triton.jit
def locate(
    P: Problem,
    order: Schedule,
    program: tl.tensor,
    BLOCK: tl.constexpr,
    BY_KEYS: tl.constexpr,
    slots: tl.tensor = 1,
) -> tl.tuple:
    """The numbers of a program's sequence, head and tile. A packed sequence may end before the tile.

    Each token takes `slots` rows of a tile.
    """
    entries = P.batch if P.cu_seqlens_q is None else 1
    first_slice = tl.minimum(program // (order.section * order.tiles) * order.section, order.last_section)
    within = program - first_slice * order.tiles
    width = tl.where(first_slice < order.last_section, order.section, entries * order.heads - first_slice)
    tile = within // width
    if not BY_KEYS:
        tile = order.tiles - 1 - tile  # under a causal mask, the last queries and the first keys work longest
    index = first_slice + within % width
    number = tl.where(order.batch_is_inner != 0, index % entries, index // order.heads)
    head = tl.where(order.batch_is_inner != 0, index // entries, index % order.heads)
    if P.cu_seqlens_q is not None:
        number, tile = find_packed_tile(P, tile, slots, BLOCK, BY_KEYS)
    return number, head, tile


@triton.jit
def rows_of_token(P: Problem, V: tl.constexpr) -> tl.tensor:
    """How many rows of a tile each token takes. Where heads are mixed, a program's head is a key head."""
    return P.group if V.mixes_heads else 1


@triton.jit
def key_head(P: Problem, V: tl.constexpr, head: tl.tensor) -> tl.tensor:
    return head if V.mixes_heads else head // P.group


@triton.jit
def tokens_in(P: Problem, V: tl.constexpr, first: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The range of the tokens in some rows of a tile."""
    return (first // P.group, ceil_div(first + ROWS, P.group)) if V.mixes_heads else (first, first + ROWS)


@triton.jit
def heads_and_tokens(
    P: Problem, V: tl.constexpr, head: tl.tensor, first: tl.tensor, rows: tl.tensor
) -> tl.tuple:
    """The query head of each row from `first` on, and its token, counted from that of the first."""
    if V.mixes_heads:
        slots = first % P.group + rows
        head, rows = head * P.group + slots % P.group, slots // P.group
    return head, rows


@triton.jit
def term_entry(term: Term, seq: Sequence) -> tl.tensor:
    return seq.entry if term.batch_group is None else (seq.number // term.batch_group).to(tl.int64)


@triton.jit
def load_span(P: Problem, spans: Spans, seq: Sequence, head: tl.tensor, tile: tl.tensor) -> tl.tuple:
    entry = term_entry(P.mask, seq)
    span = spans.pointer + entry * spans.batch_stride + head * spans.head_stride + tile * spans.tile_stride
    # Unscanned, any tile may show something, and only a float mask is sure to need no hiding.
    all_end = _OPEN_SIDE if P.mask.pointer.dtype.element_ty.is_floating() else 0
    found = spans.are_found != 0
    return (
        tl.load(span, mask=found, other=0),
        tl.load(span + 1, mask=found, other=_OPEN_SIDE),
        tl.load(span + 2, mask=found, other=0),
        tl.load(span + 3, mask=found, other=all_end),
    )


@triton.jit
def _tile_range(
    P: Problem,
    low: tl.tensor,
    high: tl.tensor,
    reach: tl.tuple,
    span: tl.tuple,
    length: tl.tensor,
    size: tl.tensor,
) -> Range:
    """The tiles of the other axis for a tile whose diagonal runs from `low` to `high` on that axis."""
    before, after = reach
    any_start = clamp(tl.maximum(low - before, span[0]), 0, length)
    any_end = clamp(tl.minimum(high + after + 1, span[1]), 0, length)
    all_start = clamp(tl.maximum(high - before, span[2]), 0, length)
    all_end = clamp(tl.minimum(low + after + 1, span[3]), 0, length if P.only_edges is None else 0)
    first = any_start // size
    end = tl.where(any_start < any_end, ceil_div(any_end, size), first)
    full_first = clamp(ceil_div(all_start, size), first, end)
    full_end = clamp(all_end // size, full_first, end)
    band_first, band_end = full_end, full_end
    if P.relative_bias is not None:
        band_first = clamp(tl.maximum(low - P.radius + 1, 0) // size, full_first, full_end)
        band_end = clamp(ceil_div(tl.maximum(high + P.radius, 0), size), band_first, full_end)
    return Range(first, full_first, band_first, band_end, full_end, end)


@triton.jit
def key_range(
    P: Problem,
    spans: Spans,
    seq: Sequence,
    head: tl.tensor,
    tile: tl.tensor,
    rows: tl.tuple,
    key_tile: tl.tensor,
) -> Range:
    """The key tiles for the queries from rows[0] up to rows[1]."""
    return (
        _keys_in_range(P, spans, seq, head, tile, rows, key_tile)
        if P.lists is None
        else _listed(P, seq, head, tile)
    )


@triton.jit
def _listed(P: Problem, seq: Sequence, head: tl.tensor, tile: tl.tensor) -> Range:
    lists = P.lists
    start = seq.number * lists.batch_step + head.to(tl.int32) * lists.head_step + tile * lists.tile_step
    edge_end, end = start + 2 + tl.load(lists.pointer + start), start + 2 + tl.load(lists.pointer + start + 1)
    return Range(start + 2, edge_end, end, end, end, end)


@triton.jit
def tile_at(P: Problem, place: tl.tensor) -> tl.tensor:
    """The number of the tile at a place in a Range."""
    return place if P.lists is None else tl.load(P.lists.pointer + place)


@triton.jit
def _keys_in_range(
    P: Problem,
    spans: Spans,
    seq: Sequence,
    head: tl.tensor,
    tile: tl.tensor,
    rows: tl.tuple,
    key_tile: tl.tensor,
) -> Range:
    low, high = rows[0] + seq.offset, tl.minimum(rows[1], seq.q_len) - 1 + seq.offset
    length = tl.where(rows[0] < seq.q_len, seq.k_len, 0)
    span = (0, length, 0, length) if spans is None else load_span(P, spans, seq, head, tile)
    return _tile_range(P, low, high, (P.left, P.right), span, length, key_tile)


@triton.jit
def query_range(
    P: Problem,
    spans: Spans,
    seq: Sequence,
    head: tl.tensor,
    tile: tl.tensor,
    key_tile: tl.tensor,
    query_tile: tl.tensor,
) -> Range:
    """The query tiles for one tile of keys."""
    return (
        _queries_in_range(P, spans, seq, head, tile, key_tile, query_tile)
        if P.lists is None
        else _listed(P, seq, head, tile)
    )


@triton.jit
def _queries_in_range(
    P: Problem,
    spans: Spans,
    seq: Sequence,
    head: tl.tensor,
    tile: tl.tensor,
    key_tile: tl.tensor,
    query_tile: tl.tensor,
) -> Range:
    start, end = tile * key_tile, tile * key_tile + key_tile
    any_start, any_end, all_start, all_end = 0, seq.q_len, 0, seq.q_len
    if spans is not None:
        span = load_span(P, spans, seq, head, tile)
        if P.mask.row_stride is None:  # the span runs along the keys
            any_end = tl.where((start < span[1]) & (end > span[0]), any_end, 0)
            all_end = tl.where((start >= span[2]) & (end <= span[3]), all_end, 0)
        else:
            any_start, any_end, all_start, all_end = span
    all_end = tl.where(end <= seq.k_len, all_end, 0)
    low, high = start - seq.offset, tl.minimum(end, seq.k_len) - 1 - seq.offset
    length = tl.where(start < seq.k_len, seq.q_len, 0)
    return _tile_range(
        P, low, high, (P.right, P.left), (any_start, any_end, all_start, all_end), length, query_tile
    )


@triton.jit
def share_of(tiles: Range, part: tl.tensor, parts: tl.tensor) -> Range:
    """One of several nearly equal stretches of a range."""
    size = ceil_div(tiles.end - tiles.first, parts)
    first = tl.minimum(tiles.first + part * size, tiles.end)
    end = tl.minimum(first + size, tiles.end)
    return Range(
        first,
        clamp(tiles.full_first, first, end),
        clamp(tiles.band_first, first, end),
        clamp(tiles.band_end, first, end),
        clamp(tiles.full_end, first, end),
        end,
    )


@triton.jit
def count_tiles(tiles: Range, EDGE: tl.constexpr) -> tl.tensor:
    interior = (tiles.band_first - tiles.full_first) + (tiles.full_end - tiles.band_end)
    return tiles.end - tiles.first - interior if EDGE else interior


@triton.jit
def nth_tile(P: Problem, tiles: Range, step: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """The number of the edge tile, or without EDGE the interior tile, that this step visits.

    The steps have no gaps, so that one pipelined loop visits all the tiles of either sort.
    """
    if EDGE:
        tile = tiles.first + step
        tile += tl.where(tile >= tiles.full_first, tiles.band_first - tiles.full_first, 0)
        if P.relative_bias is not None:
            tile += tl.where(tile >= tiles.band_end, tiles.full_end - tiles.band_end, 0)
    else:
        tile = tiles.full_first + step
        if P.relative_bias is not None:
            tile += tl.where(tile >= tiles.band_first, tiles.band_end - tiles.band_first, 0)
    return tile_at(P, tile)


@triton.jit
def is_edge(P: Problem, tiles: Range, tile: tl.tensor) -> tl.tensor:
    at_edge = (tile < tiles.full_first) | (tile >= tiles.full_end)
    if P.relative_bias is not None:
        at_edge |= (tile >= tiles.band_first) & (tile < tiles.band_end)
    return at_edge


@triton.jit
def keys_in_reach(P: Problem, seq: Sequence) -> tl.tuple:
    """The range of the keys that causality and the window leave to at least one query of the sequence."""
    return seq.offset - P.left, seq.q_len + seq.offset + P.right


@triton.jit
def usable_span(P: Problem, V: tl.constexpr, spans: Spans, seq: Sequence) -> UsableKeys:
    start, end, has_others = 0, seq.k_len, 0
    if V.mask_layout == "padding":
        span = load_span(P, spans, seq, 0, 0)
        start, end = span[2], tl.minimum(span[3], seq.k_len)
        has_others = ((span[0] != span[2]) | (span[1] != span[3])).to(tl.int32)
    if V.has_unseen_keys:
        reach = keys_in_reach(P, seq)
        start, end = tl.maximum(start, reach[0]), tl.minimum(end, reach[1])
    return UsableKeys(start, end, has_others)
