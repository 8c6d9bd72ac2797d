"""Plans the Hopper forwards. The pass runs on the portable kernel where they do not suit."""

import math
import operator
from dataclasses import replace

from attnx._core.spec import MOST_DECODE_QUERIES
from attnx.backends.triton.hopper import wide_forward
from attnx.backends.triton.hopper.forward import ForwardShape, hopper_attend
from attnx.backends.triton.hopper.pipeline import GROUP_ROWS, LISTED_ROWS, PANEL
from attnx.backends.triton.host import forward as portable
from attnx.backends.triton.host import walks
from attnx.backends.triton.host.forward import (
    MAX_PARTS,
    MIN_PART_TILES,
    Outputs,
    allocate_outputs,
    allocate_partials,
    as_results,
    is_decoding,
    mixed_schedule,
    plan_merge,
)
from attnx.backends.triton.host.hopper_launches import (
    aligned_term,
    descriptor,
    job_queue,
    launch_registers,
    panel_width,
    runs_costly_mod,
    suits_tma,
    term_descriptor,
    tile_queue,
    widest,
)
from attnx.backends.triton.host.planner import Planner, ceil_div
from attnx.backends.triton.runtime.plan import Descriptor, Tiles

_WIDEST_IN_ONE_WARPGROUP = 256
_SMALLEST_BLOCK = 16  # keys of one page that TMA loads at once
_TILES_FOR_A_START = 4  # a program of the wide kernel takes as long to start and end as for this many tiles
_SHORTEST_FOR_THREE = 2048  # queries and keys, for three warpgroups
_FEWEST_KEYS_WITH_TERM = 1024
_MOST_WAVES = 3  # of programs, for which the keys are shared out


def forward_shape(planner: Planner) -> ForwardShape:
    """From timings on an H100 (benchmarks/tune_tiles.py)."""
    variant, size = planner.variant, widest(planner.variant)
    # With larger heads the products set the pace, and with smaller ones the softmax.
    takes_turns = size <= 96 and not _has_packed_queries(planner)
    return ForwardShape(
        groups=3 if size <= 64 and _suits_three_groups(planner) else 2,
        keys=64 if variant.value_size > 128 or variant.head_size > 192 else 128,
        stages=2 if size > 64 else 4 if aligned_term(planner) is None else 3,
        query_slots=1 if size > 128 or _has_packed_queries(planner) else 2,
        overlaps=not takes_turns and planner.call.dropout_keys is None,
        takes_turns=takes_turns,
    )


def _suits_three_groups(planner: Planner) -> bool:
    """A third warpgroup hides more of the softmax, but leaves few registers for anything else."""
    problem = planner.problem
    options = problem.mask, problem.bias, problem.slopes, problem.mods, problem.dropout_keys
    if any(option is not None for option in (*options, problem.cu_seqlens_q)):
        return False
    return planner.plan.decide(
        _fills_three_groups, problem.q_rows, problem.k_rows, problem.left, problem.right
    )


def _fills_three_groups(rows: int, keys: int, left: int, right: int) -> bool:
    """Taller tiles waste more at a sequence's end, and far more along a diagonal."""
    if min(left, right) >= rows + keys:
        return min(rows, keys) >= _SHORTEST_FOR_THREE
    return min(rows, keys, 2 * (left + right)) >= 4 * _SHORTEST_FOR_THREE


def _streams_term(planner: Planner) -> bool:
    """Whether the call's one dense bias or float mask fits the buffers, and has enough keys to gain."""
    variant, term = planner.variant, aligned_term(planner)
    if term is None or term.dtype.itemsize != 2 or (variant.has_bias and variant.has_float_mask):
        return False
    fits = 32 < widest(variant) <= 64 and planner.call.cache_seqlens is None
    return fits and planner.plan.decide(operator.ge, planner.problem.k_rows, _FEWEST_KEYS_WITH_TERM)


def plan_forward(planner: Planner, trains: bool) -> Outputs:
    variant = planner.variant
    if _can_load(planner):
        is_wide = widest(variant) > _WIDEST_IN_ONE_WARPGROUP
        if is_wide and variant.value_size > PANEL.value and not variant.has_costly_mod:
            return plan_wide_forward(planner, trains)
        if not is_wide and _is_faster(planner, trains):
            return plan_own_forward(planner, trains)
    return portable.plan_forward(planner, trains)


def _can_load(planner: Planner) -> bool:
    variant = planner.variant
    if (variant.has_bias or variant.has_float_mask) and not _streams_term(planner):
        return False
    return variant.page_size % _SMALLEST_BLOCK == 0 and suits_tma(planner, *planner.call[:3])


def _is_faster(planner: Planner, trains: bool) -> bool:
    call, problem = planner.call, planner.problem
    # Small heads leave too short a product to hide dropout behind.
    if runs_costly_mod(planner) or (call.dropout_keys is not None and widest(planner.variant) <= 64):
        return False
    if not _has_packed_queries(planner):
        return not is_decoding(planner, trains)
    sizes = call.max_seqlen_q, problem.q_rows, problem.batch, problem.heads, problem.group
    return planner.plan.decide(_has_prefills, *sizes, planner.processors)


def _has_packed_queries(planner: Planner) -> bool:
    return planner.call.cu_seqlens_q is not None and planner.call.cache_seqlens is not None


def _has_prefills(bound: int, tokens: int, batch: int, heads: int, group: int, processors: int) -> bool:
    """Whether a packed call over a cache does more than decode, and has jobs for half the GPU."""
    longest = min(bound, tokens - (batch - 1))  # if no sequence is empty
    jobs = heads // group * (batch - 1 + ceil_div(longest * group, LISTED_ROWS.value))
    return longest > MOST_DECODE_QUERIES and 2 * jobs > processors


def _keys_and_values(planner: Planner, keys: int, value_width: int) -> tuple[Descriptor, Descriptor]:
    """The descriptors for tiles of `keys` keys, which are loaded in blocks that lie within a page."""
    rows = math.gcd(keys, planner.variant.page_size)
    return (
        descriptor(planner, planner.call.key, rows, PANEL.value),
        descriptor(
            planner, planner.call.value, rows, value_width if rows == keys else min(value_width, PANEL.value)
        ),
    )


def plan_own_forward(planner: Planner, trains: bool) -> Outputs:
    outputs, shape = allocate_outputs(planner, trains), forward_shape(planner)
    planner.draw_seeds()
    tiles = Tiles(shape.groups * GROUP_ROWS.value, shape.keys, 4, 1, launch_registers(shape.groups))
    if _has_packed_queries(planner):
        order, size = mixed_schedule(planner, tiles.queries)
        problem, spans = walks.decoding_walk(planner, tiles)
        queue, programs = job_queue(planner, order, spans, size)
        variant, queries = replace(planner.variant, mixes_heads=True), None
    else:
        problem, variant, queue, programs = tile_queue(
            planner, tiles.queries, tiles.keys, planner.problem.heads, False
        )
        queries = descriptor(planner, planner.call.query, GROUP_ROWS.value, PANEL.value)
    width = panel_width(variant.value_size)
    arguments = (
        problem,
        queue,
        as_results(planner, outputs),
        queries,
        *_keys_and_values(planner, shape.keys, width),
        term_descriptor(planner, shape.keys),
    )
    constants = (variant, shape, width)
    planner.plan.launch(hopper_attend, programs, tiles, arguments, constants)
    return outputs


def plan_wide_forward(planner: Planner, trains: bool) -> Outputs:
    problem, outputs = planner.problem, allocate_outputs(planner, trains)
    planner.draw_seeds()
    tiles, parts = Tiles(GROUP_ROWS.value, wide_forward.KEYS.value, 4, 1, launch_registers(2)), 1
    if mixes_heads := is_decoding(planner, trains):
        order, jobs = mixed_schedule(planner, tiles.queries)
        walking, spans = walks.decoding_walk(planner, tiles)
        sizes = problem.q_rows, problem.k_rows, problem.left
        parts = planner.plan.compute("parts", _quickest_parts, jobs, *sizes, planner.processors)
    else:
        order, jobs = planner.schedule(problem.q_rows, tiles.queries, problem.heads)
        walking, spans = walks.walk(planner, tiles.queries, tiles.keys)
    results, partials = as_results(planner, outputs), allocate_partials(planner, parts)
    arguments = (
        walking,
        order,
        spans,
        results,
        partials,
        *_keys_and_values(planner, tiles.keys, PANEL.value),
    )
    programs = planner.product("part_programs", jobs, parts)
    planner.launch(wide_forward.hopper_attend_wide, programs, tiles, arguments, mixes_heads=mixes_heads)
    plan_merge(planner, results, partials)
    return outputs


def _quickest_parts(jobs: int, rows: int, keys: int, left: int, processors: int) -> int:
    """Into how many parts to cut the keys. A processor holds one program, so the last wave should be full."""
    tiles = ceil_div(min(keys, left + rows), wide_forward.KEYS.value)
    most = min(ceil_div(tiles, MIN_PART_TILES), MAX_PARTS)
    choices = [min(waves * processors // jobs, most) or 1 for waves in range(_MOST_WAVES + 1)]
    return min(choices, key=lambda n: ceil_div(jobs * n, processors) * (tiles / n + _TILES_FOR_A_START))
