"""Plans the backward that keeps a round's scores in memory."""

import operator

import torch

from attnx.backends.triton.host.planner import UNSCANNED, Planner, ceil_div
from attnx.backends.triton.host.walks import walk_in_range
from attnx.backends.triton.kernels.arguments import MAX_ROW_STRIDE, Operand
from attnx.backends.triton.kernels.backward import Saved
from attnx.backends.triton.kernels.stored_scores import Rounds, Targets, store_scores, sum_stored
from attnx.backends.triton.runtime.plan import Buffer, Number, absent

# The bytes of a round, unless one tile of a group's queries needs more. Fewer would leave an H100 idle.
_ROOM_ON_GPU = 2**29
_ROOM_IN_INTERPRETER = 2**13  # so that tests take several rounds


def _longest_keys(planner: Planner) -> Number:
    if planner.problem.cu_seqlens_q is None:
        return planner.problem.k_rows
    return planner.plan.compute("longest_keys", min, planner.call.max_seqlen_k, planner.problem.k_rows)


def stores_scores(planner: Planner) -> bool:
    """Whether the call's heads are that large, and its rows of scores are not too long to address."""
    if planner.tiles.stored is None:
        return False
    return planner.plan.decide(operator.lt, _longest_keys(planner), MAX_ROW_STRIDE // 2)


def plan_stored_scores(
    planner: Planner,
    saved: Saved,
    gradients: list[Buffer],
    row_sums: Buffer | None,
    sums_wanted: tuple[bool, bool],
) -> None:
    """Write the gradients of query, key and value, and the wanted row sums: the slopes' and the table's."""
    assert planner.tiles.stored is not None
    plan, problem, call = planner.plan, planner.problem, planner.call
    scoring, summing = planner.tiles.stored
    side, is_packed = scoring.queries, problem.cu_seqlens_q is not None
    room = (_ROOM_ON_GPU if planner.device.is_gpu else _ROOM_IN_INTERPRETER) // call.query.dtype.itemsize
    groups, tiles, bands, key_tiles, count, heads, rows, width, by_queries, by_both = plan.compute(
        "groups band_tiles bands key_tiles rounds stored_heads band_rows stored_width by_queries by_both",
        _divide_rounds,
        *(*call.key.shape[:3], problem.group, problem.q_rows, _longest_keys(planner)),
        *(problem.batch if is_packed else 0, side, room),
    )
    stored = plan.allocate("stored_scores", (2, heads, rows, width), call.query.dtype)
    rounds = Rounds(planner.operand(stored), groups, tiles, bands, key_tiles)
    carried = [Operand(absent(torch.float32), 0, 0, 0)] * 2
    if plan.decide(operator.gt, bands, 1):
        carried = [
            planner.operand(planner.floats(f"{x}_sums", 1, groups, *x.shape[2:])) for x in gradients[1:]
        ]
    targets = Targets(*map(planner.operand, gradients), *carried)
    walk, plane_stride = walk_in_range(planner, None if problem.mask is None else UNSCANNED), planner.all_rows
    with plan.repeated("round", count) as number:
        arguments = (*walk, saved, rounds, number, row_sums, plane_stride)
        planner.launch(store_scores, by_queries, scoring, arguments, side, *sums_wanted)
        planner.launch(
            sum_stored, by_both, summing, (problem, saved.d_out, rounds, number, targets), side, summing.keys
        )


def _divide_rounds(
    entries: int, kv_heads: int, keys: int, group: int, queries: int, longest: int, packed: int, side: int,
    room: int,
) -> tuple[int, ...]:  # fmt: skip
    """Cut the work into rounds of at most `room` elements. `packed` counts the sequences, or is 0.

    Returns four fields of Rounds, the number of rounds, the stored shape, and each kernel's tiles.
    """
    all_tiles, key_tiles = (n // side + packed + 1 if packed else ceil_div(n, side) for n in (queries, keys))
    width, all_groups = max(ceil_div(longest, side), 1) * side, entries * kv_heads
    fitting = max(room // (2 * group * side * width), 1)  # tiles of one group
    bands = ceil_div(all_tiles, fitting)
    turns = ceil_div(all_groups, max(fitting // all_tiles, 1))
    groups, tiles = ceil_div(all_groups, turns), ceil_div(all_tiles, bands)
    by_queries = groups * group * tiles
    shape = groups * group, tiles * side, width
    return (
        groups,
        tiles,
        bands,
        key_tiles,
        turns * bands,
        *shape,
        by_queries,
        by_queries + 2 * groups * key_tiles,
    )
