"""Chooses how a kernel finds its tiles: in one range, or in a list that other kernels write first."""

import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from attnx._mods.graph import read_graph
from attnx.backends.triton.host.mods import shared_strides
from attnx.backends.triton.host.planner import UNSCANNED, Planner, ceil_div
from attnx.backends.triton.kernels.arguments import Blocks, Problem, TileLists, Variant
from attnx.backends.triton.kernels.edge_bits import LANES, pack_edges
from attnx.backends.triton.kernels.geometry import Spans
from attnx.backends.triton.kernels.tile_lists import list_tiles, scan_blocks
from attnx.backends.triton.runtime.plan import Number, Tiles

_LIST_TILES = Tiles(queries=0, keys=128, warps=1, stages=1)  # `keys` tiles at a time
_SCAN_PROGRAMS = 32  # for each processor
_PACK_PROGRAMS = 16  # likewise
_ROOM_FOR_BITS = 2**26  # bytes that any call may take
_MOST_LISTED = 2**31 - 1  # a place in the lists is an int32


class Walk(NamedTuple):
    """The two arguments from which a kernel learns which tiles to visit."""

    problem: Problem
    spans: Spans | None


def _has_bool_rows(planner: Planner) -> bool:
    return planner.variant.has_bool_mask and planner.problem.mask.row_stride is not None


def has_blocks(planner: Planner) -> bool:
    """Whether the call's masks are worth summing up in blocks. Those of packed sequences never are."""
    if planner.problem.cu_seqlens_q is not None:
        return False
    return planner.variant.mask_mod is not None or (_has_bool_rows(planner) and planner.scans_mask(False))


def sharing(planner: Planner) -> tuple[Number, Number]:
    """The batch and the heads, or 1 for one along which the blocks and the lists are all alike."""
    problem, mods, read = planner.problem, planner.call.mods, frozenset[str]()
    if mods is not None and (graph := read_graph(mods.graph)).mask is not None:
        read = graph.inputs[graph.mask]
    masks = [x for x in (problem.mask, problem.blocks) if x is not None]
    by_entry = "batch" in read or problem.q_offsets is not None or problem.cache_seqlens is not None
    return (
        planner.plan.compute(
            "mask_entries", _size_if_any, problem.batch, by_entry, *[x.batch_stride for x in masks]
        ),
        planner.plan.compute(
            "mask_heads", _size_if_any, problem.heads, "head" in read, *[x.head_stride for x in masks]
        ),
    )


def _size_if_any(size: int, *reasons: Any) -> int:
    return size if any(reasons) else 1


def blocks_of(planner: Planner) -> Blocks:
    """What the mask function, the block mask and a dense bool mask show of each block. Found once a pass."""
    if planner.blocks is None:
        mods = planner.call.mods
        is_known = mods is not None and read_graph(mods.graph).has_only_blocks and not _has_bool_rows(planner)
        side = 64 if planner.device.is_gpu else 16
        planner.blocks = planner.problem.blocks if is_known else scan(planner, side, side)
    return planner.blocks


def scan(planner: Planner, height: int, width: int) -> Blocks:
    """Test every pair, in blocks whose sides are powers of two."""
    plan, problem, (entries, heads) = planner.plan, planner.problem, sharing(planner)
    down, across, stretch, programs, batch_stride, head_stride = plan.compute(
        "blocks_down blocks_across stretch scan_programs scanned.batch_stride scanned.head_stride",
        _scan_layout,
        *(entries, heads, problem.q_rows, problem.k_rows, height, width, planner.processors),
    )
    states = plan.allocate("scanned", (entries, heads, down, across), torch.uint8)
    arguments = (problem, states, heads, stretch)
    plan.launch(
        scan_blocks, programs, Tiles(height, width, 4, 1), arguments, (planner.variant, height, width)
    )
    return Blocks(states, batch_stride, head_stride, across, height, width)


def _scan_layout(
    entries: int, heads: int, rows: int, keys: int, height: int, width: int, processors: int
) -> tuple[int, ...]:
    down, across = ceil_div(rows, height), ceil_div(keys, width)
    lines = entries * heads * down
    stretch = ceil_div(across, ceil_div(_SCAN_PROGRAMS * processors, lines))
    return (
        down,
        across,
        stretch,
        lines * ceil_div(across, stretch),
        *shared_strides(entries, heads, down * across),
    )


def walk(planner: Planner, own: int, other: int, by_keys: bool = False) -> Walk:
    """For programs that each hold a tile of `own` queries or, `by_keys`, keys, and visit tiles of `other`."""
    if not has_blocks(planner):
        return walk_in_range(planner, planner.spans(own, by_keys))
    return _in_lists(
        planner, None if _has_bool_rows(planner) else planner.spans(own, by_keys), own, other, by_keys
    )


def has_room_for_bits(planner: Planner) -> bool:
    """Whether the call has lists, and a bit for each pair would take no more memory than its inputs do."""
    if not has_blocks(planner):
        return False
    if _has_bool_rows(planner) and planner.variant.mask_mod is None:
        inputs = planner.call.attn_mask
    else:
        inputs = planner.call.query
    pairs = *sharing(planner), planner.problem.q_rows, planner.problem.k_rows
    layout = *inputs.shape, *planner.plan.strides_of(inputs)
    return planner.plan.decide(_bits_fit, *pairs, inputs.dtype.itemsize, *layout)


def _bits_fit(entries: int, heads: int, rows: int, keys: int, itemsize: int, *layout: int) -> bool:
    elements = math.prod(map(_size_if_any, layout[:4], layout[4:]))
    # Each list starts with two counts, which take the places of two tiles.
    bits = entries * heads * (rows + 3 * 128) * (keys + 3 * 128)
    return bits // 8 <= max(elements * itemsize, _ROOM_FOR_BITS)


def walk_with_bits(planner: Planner, own: int, other: int, by_keys: bool) -> tuple[Walk, Variant]:
    """Like `walk`, for a call that `has_room_for_bits`. The kernel is left knowing nothing of the masks."""
    plan, variant, (problem, spans) = planner.plan, planner.variant, walk(planner, own, other, by_keys)
    lists = problem.lists.pointer
    parts, programs = plan.compute(
        "pack_parts pack_programs", _divide_packing, *lists.shape, planner.processors
    )
    dtype = {128: torch.int32, 64: torch.int16}[other]
    words = plan.allocate("edge_bits", (*lists.shape, own * LANES.value), dtype)
    arguments = (planner.problem, lists, words, sharing(planner)[1], parts)
    plan.launch(pack_edges, programs, Tiles(own, other, 4, 1), arguments, (variant, own, other, by_keys))

    problem = problem._replace(edge_bits=words, blocks=None)
    variant = replace(variant, mask_mod=None, blocks_hold_tiles=False)
    if variant.score_mod is None:
        problem = problem._replace(mods=None)
        variant = replace(variant, has_float_mod=False, has_costly_mod=False)
    if _has_bool_rows(planner):
        problem = problem._replace(mask=None)
        variant = replace(variant, has_bool_mask=False, mask_layout="", mask_vector=1)
    return Walk(problem, spans), variant


def _divide_packing(lists: int, width: int, processors: int) -> tuple[int, int]:
    parts = min(ceil_div(_PACK_PROGRAMS * processors, lists), width - 2)
    return parts, parts * lists


def decoding_walk(planner: Planner, tiles: Tiles) -> Walk:
    """For tiles that mix heads and tokens, and so can skip only what is hidden from all of them."""
    plan, problem, mask = planner.plan, planner.problem, planner.problem.mask
    is_shared = mask is None or (
        mask.row_stride is None and not plan.decide(operator.truth, mask.head_stride)
    )
    spans = planner.spans(tiles.queries, decodes=True) if is_shared else UNSCANNED
    if problem.blocks is None or not is_shared or plan.decide(operator.gt, sharing(planner)[1], 1):
        return walk_in_range(planner, spans)
    return _in_lists(planner, spans, problem.q_rows, tiles.keys, False)


def walk_in_range(planner: Planner, spans: Spans | None) -> Walk:
    return Walk(planner.problem._replace(only_edges=None if planner.variant.mask_mod is None else 1), spans)


def _in_lists(planner: Planner, spans: Spans | None, own: Number, other: int, by_keys: bool) -> Walk:
    plan, problem, (entries, heads) = planner.plan, planner.problem, sharing(planner)
    lengths = (problem.k_rows, problem.q_rows) if by_keys else (problem.q_rows, problem.k_rows)
    programs, width, *strides = plan.compute(
        "list_count list_width lists.batch_step lists.head_step lists.tile_step",
        _list_layout,
        *(entries, heads, *lengths, own, other),
    )
    if not plan.decide(_fit_int32, programs, width):
        return walk_in_range(planner, UNSCANNED if _has_bool_rows(planner) else spans)
    lists = plan.allocate("tile_lists", (programs, width), torch.int32)
    arguments = (problem, spans, blocks_of(planner), lists, heads, own, other)
    plan.launch(list_tiles, programs, _LIST_TILES, arguments, (by_keys, _LIST_TILES.keys))
    return Walk(problem._replace(lists=TileLists(lists, *strides)), spans)


def _list_layout(
    entries: int, heads: int, length: int, other_length: int, own: int, other: int
) -> tuple[int, ...]:
    tiles, width = ceil_div(length, own), 2 + ceil_div(other_length, other)
    return entries * heads * tiles, width, *shared_strides(entries, heads, tiles * width), width * (tiles > 1)


def _fit_int32(lists: int, width: int) -> bool:
    return lists * width <= _MOST_LISTED
