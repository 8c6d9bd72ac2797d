"""Packs what the edge tiles show into bits, once for all the heads and entries that share their lists.

A Hopper kernel then hides a score in about one instruction, whatever the mask, and needs no compiling for a
new one. Each row of a tile has four words, one for each of the lanes that share a row of a product.
"""

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.scores import Tile, hide_masked, load_head, within_reach
from attnx.backends.triton.kernels.tile_lists import find_list

LANES = tl.constexpr(4)


@triton.jit
def pack_edges(
    P: Problem,
    lists: tl.tensor,
    words: tl.tensor,
    heads: tl.tensor,
    parts: tl.tensor,
    V: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> None:
    """The kernel that writes a Problem's edge_bits. `parts` programs share the edge tiles of a list."""
    seq, head_number, own, start = find_list(P, tl.program_id(0) // parts, heads, (OWN, OTHER), BY_KEYS)
    head = load_head(P, V, seq, head_number)
    ours, lanes = tl.arange(0, OWN)[:, None], tl.arange(0, LANES)[None, :]
    for step in range(tl.program_id(0) % parts, tl.load(lists + start), parts):
        place = start + 2 + step
        first, word = tl.load(lists + place) * OTHER, tl.zeros([OWN, LANES], tl.int32)
        for bit in range(OTHER // LANES):
            theirs = first + bit // 2 * 2 * LANES + bit % 2
            tile = (
                Tile(theirs, 2 * lanes, own * OWN, ours)
                if BY_KEYS
                else Tile(own * OWN, ours, theirs, 2 * lanes)
            )
            word |= hide_masked(within_reach(P, seq, tile).to(tl.int32), 0, P, V, seq, head, tile) << bit
        tl.store(words + place * (OWN * LANES) + (ours * LANES + lanes), word.to(words.dtype.element_ty))
