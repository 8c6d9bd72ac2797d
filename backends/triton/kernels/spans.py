"""Summarises a mask, so that the attention kernels skip its hidden tiles and don't read its full ones."""

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Term
from attnx.backends.triton.kernels.geometry import Sequence
from attnx.backends.triton.kernels.scores import INFINITY, Tile, load_term


@triton.jit
def find_spans(
    mask: Term,
    spans: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    V: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> None:
    """The kernel that finds a mask's spans.

    One program scans a tile of LINES queries along the keys or, BY_KEYS, of keys along the queries.
    """
    program = tl.program_id(0)
    first_line, head = program % tiles * LINES, (program // tiles % heads).to(tl.int64)
    number = program // (tiles * heads) * (1 if mask.batch_group is None else mask.batch_group)
    seq = Sequence(number, number.to(tl.int64), 0, q_len, 0, k_len, 0)
    length = q_len if BY_KEYS else k_len
    lines, steps = tl.arange(0, LINES)[:, None], tl.arange(0, STEP)

    # For each place in a step: the first and the last position where any line shows, and where all do.
    none = tl.zeros([STEP], tl.int32)
    any_starts, any_ends, all_starts, all_ends, all_counts = none + length, none, none + length, none, none
    for block in range(tl.cdiv(length, STEP)):
        first = block * STEP
        if BY_KEYS:
            tile = Tile(first, steps[None, :], first_line, lines)
        else:
            tile = Tile(first_line, lines, first, steps[None, :])
        values = load_term(mask, V.mask_vector, seq, head, tile, True)
        shown = (values != 0 if V.has_bool_mask else values.to(tl.float32) != -INFINITY).to(tl.int32)
        positions = first + steps
        count = tl.where(positions < length, tl.sum(shown, 0), 0)
        any_starts = tl.where(count > 0, tl.minimum(any_starts, positions), any_starts)
        any_ends = tl.where(count > 0, positions + 1, any_ends)
        all_starts = tl.where(count == LINES, tl.minimum(all_starts, positions), all_starts)
        all_ends = tl.where(count == LINES, positions + 1, all_ends)
        all_counts += (count == LINES).to(tl.int32)
    any_start, any_end = tl.min(any_starts), tl.max(any_ends)
    all_start, all_end = length * 0, length  # a float mask is added in every tile, so none needs hiding
    if V.has_bool_mask:
        all_start, all_end = tl.min(all_starts), tl.max(all_ends)
        has_no_gaps = tl.sum(all_counts) == all_end - all_start
        all_end = tl.where(has_no_gaps, all_end, all_start)
    span = spans + program.to(tl.int64) * 4
    tl.store(span, any_start)
    tl.store(span + 1, any_end)
    tl.store(span + 2, all_start)
    tl.store(span + 3, all_end)
