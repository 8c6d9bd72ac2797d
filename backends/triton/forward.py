"""Launches the portable forward kernels."""

from attnx._core.call import empty_like_heads
from attnx._core.spec import MOST_DECODE_QUERIES
from attnx.backends.kernel import Forward
from attnx.backends.triton.kernels.forward import Partials, Results, attend, merge_partials
from attnx.backends.triton.planning import Plan, ceil_div
from attnx.backends.triton.problem import operand
from attnx.backends.triton.tiles import Tiles

_MAX_PARTS = 64
_MIN_PART_TILES = 4
# Programs for each processor. A cache's sequences differ in length, which finer parts even out.
_DENSE_PROGRAMS, _CACHE_PROGRAMS = 2, 24
_MERGE_TILES = Tiles(queries=0, keys=0, warps=4, stages=1)


def allocate_results(plan: Plan) -> tuple[Forward, Results]:
    query = plan.call.query
    out = empty_like_heads(query, plan.variant.value_size)
    lse, stats = plan.floats(*query.shape[:3]), plan.floats(2, *query.shape[:3])
    forward = Forward(out, lse, stats)
    return forward, as_results(forward)


def as_results(forward: Forward) -> Results:
    return Results(operand(forward.out), forward.lse, forward.stats, forward.out.shape[:3].numel())


def is_decoding(plan: Plan, trains: bool) -> bool:
    """Whether so few queries meet so many keys that reading those is all that counts."""
    call = plan.call
    has_simple_mask = plan.variant.mask_layout in ("", "padding") and call.cu_seqlens_q is None
    is_inference = not trains and call.dropout_keys is None
    return plan.problem.q_rows <= MOST_DECODE_QUERIES and has_simple_mask and is_inference


def run_forward(plan: Plan, trains: bool) -> Forward:
    forward, results = allocate_results(plan)
    if is_decoding(plan, trains):
        _decode(plan, results)
        return forward
    problem, tiles = plan.problem, plan.tiles.forward
    order, programs = plan.schedule(problem.q_rows, tiles.queries, problem.heads)
    arguments = (problem, order, plan.spans(tiles.queries), results, None)
    plan.launch(attend, programs, tiles, arguments, (plan.variant, tiles.queries, tiles.keys, False))
    return forward


def _decode(plan: Plan, results: Results) -> None:
    problem, tiles = plan.problem, plan.tiles.decode
    rows = problem.q_rows * problem.group
    if rows > tiles.queries:
        tiles = tiles._replace(queries=min(64, plan.tiles.forward.queries))
    order, programs = plan.schedule(rows, tiles.queries, problem.heads // problem.group)
    visible_keys = min(problem.k_rows, problem.left + problem.q_rows)
    is_ragged = plan.variant.may_hold_garbage and problem.batch > 1
    parts = min(
        (_CACHE_PROGRAMS if is_ragged else _DENSE_PROGRAMS) * plan.processors // programs,
        ceil_div(visible_keys, tiles.keys * _MIN_PART_TILES),
        _MAX_PARTS,
    )
    # Always in parts, if only one, so that a growing cache needs no second kernel.
    parts = max(parts, 1)
    count = results.lse.numel()
    sums = plan.floats(1, count, parts, plan.variant.value_size)
    partials = Partials(operand(sums), plan.floats(count, parts), plan.floats(count, parts), parts)
    arguments = (problem, order, plan.spans(tiles.queries), results, partials)
    plan.launch(attend, programs * parts, tiles, arguments, (plan.variant, tiles.queries, tiles.keys, True))
    plan.launch(merge_partials, count, _MERGE_TILES, (problem, results, partials), (plan.variant, _MAX_PARTS))
