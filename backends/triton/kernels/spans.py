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

    any_start, any_end, all_start, all_end = length, length * 0, length, length
    for block in range(tl.cdiv(length, STEP)):
        first = block * STEP
        if BY_KEYS:
            tile = Tile(first, steps[None, :], first_line, lines)
        else:
            tile = Tile(first_line, lines, first, steps[None, :])
        values = load_term(mask, V.mask_vector, seq, head, tile, True)
        shown = (values != 0 if V.has_bool_mask else values.to(tl.float32) != -INFINITY).to(tl.int32)
        positions = first + steps
        has_any = (tl.max(shown, 0) != 0) & (positions < length)
        any_start = tl.minimum(any_start, tl.min(tl.where(has_any, positions, length)))
        any_end = tl.maximum(any_end, tl.max(tl.where(has_any, positions + 1, 0)))
        if V.has_bool_mask:
            has_all = tl.min(shown, 0) != 0
            all_start = tl.minimum(all_start, tl.min(tl.where(has_all, positions, length)))
            all_end = tl.minimum(
                all_end, tl.min(tl.where(~has_all & (positions > all_start), positions, length))
            )
    if not V.has_bool_mask:  # a float mask is added in every tile, so none needs masking for its sake
        all_start = length * 0
    span = spans + program.to(tl.int64) * 4
    tl.store(span, any_start)
    tl.store(span + 1, any_end)
    tl.store(span + 2, all_start)
    tl.store(span + 3, all_end)
