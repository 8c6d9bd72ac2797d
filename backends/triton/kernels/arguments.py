"""A call as the kernels take it: run-time values in a Problem, compile-time ones in a Variant."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

OPEN_SIDE = 2**30  # a window side that hides nothing
# The relative bias is extended by its end values, so that a kernel clamps once a tile, not once an entry.
LARGEST_TILE = 256
TABLE_MARGIN = 2 * LARGEST_TILE
MAX_ROW_STRIDE = 2**31 // LARGEST_TILE - 1
TERM_VECTOR = 8  # entries of an aligned mask or bias that one load takes

# On the host these are a plan's Buffers and Numbers. A field that is None is compiled in as such.
Pointer: TypeAlias = Any
Scalar: TypeAlias = Any


class Operand(NamedTuple):
    """[B, H, rows, size], with contiguous rows that start on 16 bytes, at most MAX_ROW_STRIDE apart."""

    pointer: Pointer
    batch_stride: Scalar
    head_stride: Scalar
    row_stride: Scalar


class Term(NamedTuple):
    """A mask or a bias. A stride is 0 where it broadcasts."""

    pointer: Pointer
    batch_stride: Scalar
    head_stride: Scalar  # None for key padding
    row_stride: Scalar  # None if all rows are the same
    column_stride: Scalar  # None if 1
    batch_group: Scalar  # how many batch entries share one of its own; None if one or all


class AlignedTerm(Term):
    """A Term whose rows start on 16 bytes and hold whole vectors."""


class CacheScale(NamedTuple):
    """What an fp8 cache's keys or values are multiplied by: a number, or else one in memory for each head."""

    number: Scalar
    pointer: Pointer
    head_stride: Scalar


class Blocks(NamedTuple):
    """A byte for each block of the scores, which says whether it is HIDDEN, PARTIAL or FULL."""

    pointer: Pointer
    batch_stride: Scalar
    head_stride: Scalar
    row_stride: Scalar
    height: Scalar
    width: Scalar


class TileLists(NamedTuple):
    """For each tile of one axis, the tiles of the other that show anything, as int32s.

    A list holds the number of its edge tiles, the number of all, then the edge tiles and the interior ones.
    """

    pointer: Pointer
    batch_step: Scalar
    head_step: Scalar
    tile_step: Scalar


class Problem(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    mask: Any  # a Term
    bias: Any  # a Term
    batch: Scalar  # sequences
    heads: Scalar
    group: Scalar  # query heads for each key head
    q_rows: Scalar
    k_rows: Scalar
    q_offset: Scalar  # None: bottom-right, or given by q_offsets
    q_offsets: Pointer
    left: Scalar
    right: Scalar
    scale: Scalar
    softcap: Scalar
    relative_bias: Pointer  # float32 [H, 2 * (radius + TABLE_MARGIN) + 1]
    radius: Scalar
    slopes: Pointer
    slopes_stride: Scalar
    sinks: Pointer
    dropout_keys: Pointer
    keep_threshold: Scalar
    keep_scale: Scalar
    cu_seqlens_q: Pointer
    cu_seqlens_k: Pointer
    cache_seqlens: Pointer
    block_table: Pointer
    pages: Scalar
    mods: Any = None  # a record of the tensors and numbers that the score and mask functions read
    blocks: Any = None  # the Blocks of a block mask
    k_scale: Any = None  # these two are CacheScales if the cache is in fp8, and then points at bytes
    v_scale: Any = None
    # These three belong to one launch.
    lists: Any = None  # TileLists. The numbers in a Range are then places in those.
    edge_bits: Pointer = None  # for each place of an edge tile in the lists, what that tile shows
    only_edges: Scalar = None  # set where a mask function has no lists, so that it tests every tile


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for, besides the types of its arguments.

    A kernel can read fields but call no method, and Triton's disk cache tells variants apart by their fields.
    """

    head_size: int
    head_panel: int  # with `head_rest`, one or two powers of two that cover it, or a strip of it
    head_rest: int
    value_size: int
    value_panel: int
    value_rest: int
    is_half: bool
    precision: str  # of a float32 product
    has_ptx: bool
    # The terms are added in the formula's own units. Without any, scores stay unscaled until the exponent.
    natural_units: bool
    has_bias: bool
    has_bool_mask: bool
    has_float_mask: bool
    mask_layout: str  # "", "padding", "keys", "aligned", "rows" or "strided"
    mask_vector: int  # entries in one load
    bias_vector: int
    aligned_term: str | None  # "bias" or "attn_mask"
    page_size: int
    has_unseen_keys: bool  # causality or the window may hide a key from every query of its sequence
    may_hold_garbage: bool  # in rows of keys and values that are hidden from every query, in any way
    returns_max: bool = False
    # A tile's rows run over the heads of a group, then over tokens, so that the group reads each key once.
    mixes_heads: bool = False
    fp8_format: str = ""  # of the cache: "e4m3" or "e5m2"
    converts_e4m3: bool = False  # the card has an instruction for that
    values_in_keys: bool = False  # they are the keys' first columns, and so are the value panels
    score_mod: Any = None  # these two are Generated functions
    mask_mod: Any = None
    learned_loads: Any = None  # likewise, for a kernel that finds the gradients of captured tensors
    only_adds: bool = True  # the score function's derivative by the score is 1
    has_costly_mod: bool = False  # so long that large tiles would spill, and take minutes to compile
    has_float_mod: bool = False  # a function computes with floats, which every kernel must round alike
    blocks_hold_tiles: bool = False  # no tile lies across two blocks of the block mask
    has_direction: bool = False  # see directions.py
    has_bias_tangent: bool = False
    has_mask_tangent: bool = False
    chunk: int = 0  # these two come from the Tiles
    strips: int = 1
