"""Plans the portable forward kernels."""

import operator
from typing import NamedTuple

import torch

from attnx._core.spec import MOST_DECODE_QUERIES
from attnx.backends.triton.host.planner import MOST_KEYS_ALONE, Planner, ceil_div
from attnx.backends.triton.host.problem import has_ragged_keys
from attnx.backends.triton.host.tiles import choose_tiles
from attnx.backends.triton.host.walks import decoding_walk, walk
from attnx.backends.triton.kernels.arguments import Operand
from attnx.backends.triton.kernels.forward import Partials, Results, attend, merge_partials
from attnx.backends.triton.kernels.geometry import Schedule
from attnx.backends.triton.runtime.plan import Buffer, Number, Tiles, absent

MAX_PARTS = 64
MIN_PART_TILES = 4
_FEW_PARTS = 4
_MOST_DECODE_ROWS = 64
_WIDEST_IN_TALL_TILES = 256  # the sums of larger heads would spill
_PEAK_AND_TOTAL = 4  # floats after each partial sum; four, so that the next starts on 16 bytes
# Programs for each processor. A cache's sequences differ in length, which finer parts even out. In fp8 a
# part has less to read, so the time that it takes to start weighs more.
_DENSE_PROGRAMS, _CACHE_PROGRAMS, _FP8_PROGRAMS = 2, 24, 8


class Outputs(NamedTuple):
    """The buffers of a `Forward`."""

    out: Buffer
    lse: Buffer | None
    stats: Buffer | None


def allocate_outputs(planner: Planner, needs_stats: bool) -> Outputs:
    query = planner.call.query
    out = planner.like_heads("out", query, planner.variant.value_size)
    returns_lse = planner.plan.decide(operator.truth, planner.call.return_lse)
    if not (needs_stats or returns_lse):
        return Outputs(out, None, None)
    shape = (*query.shape[:3], 2) if planner.variant.returns_max else query.shape[:3]
    lse = planner.floats("lse", *shape) if returns_lse or planner.needs_lse else None
    return Outputs(out, lse, planner.floats("stats", 2, *query.shape[:3]))


def as_results(planner: Planner, outputs: Outputs) -> Results:
    (out, lse, stats), nowhere = outputs, absent(torch.float32)
    stats_stride = 0 if stats is None else planner.all_rows
    return Results(planner.operand(out), lse or nowhere, stats or nowhere, stats_stride, int(lse is not None))


def is_decoding(planner: Planner, trains: bool) -> bool:
    """Whether so few queries meet so many keys that the programs should share out the keys."""
    call = planner.call
    if call.cu_seqlens_q is not None:
        return call.cache_seqlens is not None  # some of whose sequences may decode
    if call.dropout_keys is not None:
        return False
    if trains and planner.tiles.forward.chunk:  # the backward would round the scores differently
        return False
    problem = planner.problem
    sizes = problem.batch, problem.heads, problem.q_rows, problem.k_rows
    return planner.plan.decide(
        _has_few_queries, trains, *sizes, planner.tiles.forward.queries, planner.device.processors
    )


def _has_few_queries(
    trains: bool, batch: int, heads: int, rows: int, keys: int, tile: int, processors: int
) -> bool:
    leaves_gpu_idle = 2 * batch * heads * ceil_div(rows, tile) <= processors
    return (rows <= MOST_DECODE_QUERIES and not trains) or (leaves_gpu_idle and keys > MOST_KEYS_ALONE)


def plan_forward(planner: Planner, trains: bool) -> Outputs:
    outputs = allocate_outputs(planner, trains)
    results = as_results(planner, outputs)
    if is_decoding(planner, trains):
        _plan_decoding(planner, results)
        return outputs
    problem, tiles = planner.problem, planner.tiles.forward
    # Every program draws the seeds of all keys, which only a short call can afford.
    draw = planner.draw_seeds(problem.cu_seqlens_q is None and not planner.is_long())
    order, programs = planner.schedule(problem.q_rows, tiles.queries, problem.heads)
    problem, spans = walk(planner, tiles.queries, tiles.keys)
    arguments = (problem, order, spans, results, None, draw)
    planner.launch(attend, programs, tiles, arguments, tiles.queries, tiles.keys)
    return outputs


def _plan_decoding(planner: Planner, results: Results) -> None:
    """Each program takes a group's heads and a share of the keys, and a second kernel merges the shares."""
    plan, problem, variant, tiles = planner.plan, planner.problem, planner.variant, planner.tiles.decode
    typical_rows = _group_rows(planner)
    if is_packed := problem.cu_seqlens_q is not None:
        typical_rows = plan.compute("mean_rows", ceil_div, typical_rows, problem.batch)
    if variant.head_rest or variant.value_rest:  # two panels of more keys would spill
        tiles = tiles._replace(keys=min(tiles.keys, 64))
    forward = choose_tiles(planner.device, variant).forward
    if prefills := is_packed and plan.decide(operator.gt, typical_rows, _MOST_DECODE_ROWS):
        tiles = forward
    elif plan.decide(operator.gt, typical_rows, tiles.queries):
        if max(variant.head_size, variant.value_size) <= _WIDEST_IN_TALL_TILES:
            tiles = tiles._replace(queries=min(_MOST_DECODE_ROWS, forward.queries))
    # With pages to look up, the few warps of a crowded tile would spill.
    elif (crowded := planner.tiles.crowded_decode) is not None and not variant.page_size:
        slices = planner.product("slices", problem.batch, planner.call.key.shape[1])
        tiles = crowded if plan.decide(operator.gt, slices, 2 * planner.processors) else tiles
    order, tile_count = mixed_schedule(planner, tiles.queries)
    sizes = tile_count, tiles.keys, problem.batch, problem.q_rows, problem.k_rows, problem.left
    is_ragged = has_ragged_keys(problem) and not prefills
    ragged_programs = _FP8_PROGRAMS if variant.fp8_format else _CACHE_PROGRAMS
    settings = is_ragged, ragged_programs, planner.device.is_gpu, variant.value_size, planner.processors
    parts = plan.compute("parts", _split_keys, *sizes, *settings)
    partials, (walking, spans) = allocate_partials(planner, parts), decoding_walk(planner, tiles)
    arguments = (walking, order, spans, results, partials, None)
    programs = planner.product("part_programs", tile_count, parts)
    planner.launch(attend, programs, tiles, arguments, tiles.queries, tiles.keys, mixes_heads=True)
    plan_merge(planner, results, partials)


def _group_rows(planner: Planner) -> Number:
    return planner.product("group_rows", planner.problem.q_rows, planner.problem.group)


def mixed_schedule(planner: Planner, tile: int) -> tuple[Schedule, Number]:
    """The order and the number of tiles whose rows mix the heads of a group."""
    return planner.schedule(_group_rows(planner), tile, planner.call.key.shape[1])


def allocate_partials(planner: Planner, parts: Number) -> Partials:
    width = planner.variant.value_size + _PEAK_AND_TOTAL
    if not planner.plan.decide(operator.gt, parts, 1):
        return Partials(Operand(absent(torch.float32), 0, 0, width), parts)
    sums = planner.floats("sums", planner.all_rows, parts, width)
    return Partials(Operand(sums, 0, planner.product("sums.head_stride", parts, width), width), parts)


def plan_merge(planner: Planner, results: Results, partials: Partials) -> None:
    """Merge the shares of the keys, if there are several."""
    plan, variant = planner.plan, planner.variant
    if not plan.decide(operator.gt, partials.parts, 1):
        return
    # Many rows have few parts, so steps that had room for all would be mostly empty.
    if plan.decide(operator.gt, planner.all_rows, planner.processors):
        step, warps = _FEW_PARTS, max(variant.value_panel // 128, 1)
    else:
        step, warps = MAX_PARTS, 4 if variant.value_panel <= _WIDEST_IN_TALL_TILES else 16
    arguments = (planner.problem, results, partials)
    plan.launch(merge_partials, planner.all_rows, Tiles(0, 0, warps, 1), arguments, (variant, step))


def _split_keys(
    programs: int,
    tile: int,
    batch: int,
    rows: int,
    keys: int,
    left: int,
    is_ragged: bool,
    ragged_programs: int,
    is_gpu: bool,
    size: int,
    processors: int,
) -> int:
    """Into how many parts to cut the keys."""
    wanted = (ragged_programs if is_ragged and batch > 1 else _DENSE_PROGRAMS) * processors // programs
    parts = min(wanted, ceil_div(min(keys, left + rows), tile * MIN_PART_TILES), MAX_PARTS) or 1
    if is_gpu and not is_ragged and programs <= processors and keys * max(size, 64) <= MOST_KEYS_ALONE * 128:
        parts = 1  # which spares the host a second launch
    return parts
