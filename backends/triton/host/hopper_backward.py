"""Plans the Hopper backward. Where it does not suit, the portable kernels do all or part of the pass."""

import operator
from dataclasses import replace

import torch

from attnx._core.call import OPERAND_FIELDS
from attnx.backends.triton.hopper import bias_gradient
from attnx.backends.triton.hopper.backward import Targets, hopper_gradients
from attnx.backends.triton.hopper.backward_loads import KEYS, QUERIES, BackwardShape, Tail
from attnx.backends.triton.hopper.jobs import Queue
from attnx.backends.triton.hopper.pipeline import GROUP_ROWS
from attnx.backends.triton.host import walks
from attnx.backends.triton.host.backward import Backward, RowPass, TermSum
from attnx.backends.triton.host.capture_gradients import LearnedLoads
from attnx.backends.triton.host.hopper_launches import (
    aligned_term,
    buffer_width,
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
from attnx.backends.triton.host.split_sum import SplitSum
from attnx.backends.triton.kernels.arguments import MAX_ROW_STRIDE, Problem, Variant
from attnx.backends.triton.kernels.backward import Saved
from attnx.backends.triton.kernels.split_sum import ADDENDS, BLOCK
from attnx.backends.triton.runtime.plan import Buffer, Descriptor, Number, Tiles

_ROWS = GROUP_ROWS.value
_FEWEST_JOBS = 1.9  # for each processor. Under a causal mask the longest job takes twice the mean.
_TERM_STAGES = {32: 4, 64: 3}  # by the width of a head's buffer


def backward_shape(planner: Planner) -> BackwardShape:
    """From timings on an H100 (benchmarks/tune_tiles.py)."""
    problem, variant, term = planner.problem, planner.variant, aligned_term(planner)
    size, is_light = widest(variant), _has_light_scores(planner)
    has_wide_term = term is not None and term.dtype.itemsize > 2
    folds = (
        is_light
        and 32 < size <= 128
        and not has_wide_term
        and planner.plan.decide(_is_moderate, problem.scale)
    )
    if size > 64:
        return BackwardShape(
            stages=2,
            key_stages=1,
            groups=2,
            holds_keys=False,
            holds_values=is_light and size <= 96,
            rounds_early=size > 128,
            folds_stats=folds,
        )
    return BackwardShape(
        stages=2 if has_wide_term or (term is not None and size > 32) else 4,
        key_stages=1 if has_wide_term and size > 32 else 2,
        groups=3,
        holds_keys=is_light,
        holds_values=problem.relative_bias is None and variant.score_mod is None,
        rounds_early=False,
        folds_stats=folds,
    )


def _is_moderate(scale: float) -> bool:
    """Whether a row's statistics may be divided by the scale."""
    return 2.0**-40 < abs(scale) < 2.0**40


def _has_light_scores(planner: Planner) -> bool:
    """Whether a score's gradient needs nothing but its weight, and so leaves registers to spare."""
    problem = planner.problem
    options = problem.dropout_keys, problem.softcap, problem.relative_bias, planner.variant.score_mod
    return all(option is None for option in options)


def _has_simple_terms(planner: Planner) -> bool:
    """Whether at most one float term varies by query, and that one is aligned and within float32."""
    terms = (planner.problem.mask, planner.problem.bias)
    varying = [
        x for x in terms if x is not None and x.row_stride is not None and x.pointer.dtype.is_floating_point
    ]
    term = aligned_term(planner)
    return not varying or (len(varying) == 1 and term is not None and term.dtype.itemsize <= 4)


def takes_backward(planner: Planner, d_out: Buffer) -> bool:
    variant = planner.variant
    # Beyond these sizes, the gradients of 64 keys no longer fit a warpgroup's registers.
    fits = variant.head_size <= (192 if _has_light_scores(planner) else 128) and variant.value_size <= 128
    fits &= _has_simple_terms(planner) and not runs_costly_mod(planner)
    return fits and suits_tma(planner, *planner.call[:3], d_out)


def _takes_one_pass(planner: Planner, wanted: frozenset[str]) -> bool:
    mask = planner.problem.mask
    if not wanted.issuperset(OPERAND_FIELDS) or (widest(planner.variant) <= 32 and not planner.is_long()):
        return False
    head_stride = None if mask is None else mask.head_stride
    if walks.has_blocks(planner):
        head_stride = planner.plan.decide(operator.gt, walks.sharing(planner)[1], 1)
    return planner.plan.decide(
        _may_share_keys, planner.call.deterministic, head_stride, planner.problem.group
    )


def _count_parts(entries: int, heads: int, keys: int, group: int, processors: int) -> int:
    """Into how many equal parts to cut each group of heads, so that a processor gets about two jobs."""
    jobs = entries * heads * ceil_div(keys, KEYS.value)
    divisors = (parts for parts in range(1, group) if group % parts == 0)
    return next((parts for parts in divisors if jobs * parts >= _FEWEST_JOBS * processors), group)


def _may_share_keys(deterministic: bool, mask_head_stride: int | None, group: int) -> bool:
    """Whether a program may serve a group's heads. It skips the same tiles for all, and adds in any order."""
    return not deterministic and (not mask_head_stride or group == 1)


def _takes_term_gradient(planner: Planner, name: str) -> bool:
    problem = planner.problem
    is_simple = name == planner.variant.aligned_term and problem.q_offsets is None and problem.mods is None
    is_simple &= not planner.variant.has_bool_mask or problem.mask.row_stride is None
    return is_simple and planner.plan.decide(operator.le, problem.k_rows, MAX_ROW_STRIDE)


def _tail(planner: Planner, queue: Queue, group: Number) -> Tail | None:
    if planner.call.cu_seqlens_q is None:
        return None
    sizes = queue.size, group, planner.call.max_seqlen_q
    return Tail(*planner.plan.compute("tail_jobs long_rows", _divide_tail, *sizes))


def _divide_tail(jobs: int, group: int, longest: int) -> tuple[int, int]:
    """A job takes a whole group of heads, so with larger groups the long ones have to start earlier."""
    return jobs * min(group, 8) // 8, longest // 4


class HopperBackward(Backward):
    def __init__(self, planner: Planner) -> None:
        super().__init__(planner)
        self.shape = backward_shape(planner)

    def operand_gradients(self, work: RowPass, wanted: frozenset[str]) -> dict[str, Buffer]:
        planner, d_out = self.planner, work.saved.d_out.pointer
        if not (takes_backward(planner, d_out) and _takes_one_pass(planner, wanted)):
            return super().operand_gradients(work, wanted)
        if work.slopes or work.relative:
            self.plan.apply("row_sums", torch.Tensor.zero_, work.row_sums, dtype=torch.float32)
        d_query, parts = SplitSum(planner), self._group_parts()
        has_peaks, addends = d_query.prepare(work, self.shape.folds_stats)
        found = {name: self.allocate_gradient(name) for name in ("key", "value")}
        sums = {name: x if parts is None else self.allocate_parts(x, parts) for name, x in found.items()}
        problem, variant, queue, programs = self._jobs(parts)
        captures = None
        # Sums over a tile's rows or keys cost little here. An atomic addition for each pair would cost much.
        if (learned := LearnedLoads(planner, wanted)).places and not learned.vary_by_pair:
            found |= learned.allocate_gradients()
            captures, variant = learned.float_sums(found), replace(variant, learned_loads=learned.function())
        slope_sums, relative_sums = (work.row_sums if x else None for x in (work.slopes, work.relative))
        d_key, d_value = map(planner.operand, sums.values())
        targets = Targets(d_key, d_value, slope_sums, relative_sums, planner.all_rows, captures, has_peaks)
        descriptors = self._descriptors(work.saved, addends, d_query)
        arguments = (problem, queue, _tail(planner, queue, problem.group), parts, targets, *descriptors)
        tiles = Tiles(QUERIES.value, KEYS.value, 4, 1, launch_registers(self.shape.groups))
        self.plan.launch(hopper_gradients, programs, tiles, arguments, (variant, self.shape))
        if parts is not None:
            for name, x in sums.items():
                self.add_parts(x, parts, found[name])
        return found | {"query": d_query.finish()}

    def _group_parts(self) -> Number:
        """Among how many jobs each group of heads is divided. None if one takes them all."""
        planner = self.planner
        sizes = *planner.call.key.shape[:3], planner.problem.group, planner.processors
        parts = self.plan.compute("group_parts", _count_parts, *sizes)
        return parts if planner.is_long() and self.plan.decide(operator.gt, parts, 1) else None

    def _jobs(self, parts: Number) -> tuple[Problem, Variant, Queue, Number]:
        """The kernel takes each part of a group for a key head with a smaller group."""
        planner, heads = self.planner, self.planner.call.key.shape[1]
        if parts is None:
            return tile_queue(planner, KEYS.value, QUERIES.value, heads, True)
        heads = planner.product("part_heads", heads, parts)
        problem, variant, queue, programs = tile_queue(planner, KEYS.value, QUERIES.value, heads, True)
        group = self.plan.compute("part_group", operator.floordiv, problem.group, parts)
        return problem._replace(group=group), variant, queue, programs

    def _descriptors(
        self, saved: Saved, addends: Buffer | None, d_query: SplitSum
    ) -> tuple[Descriptor | None, ...]:
        planner, call, queries = self.planner, self.planner.call, QUERIES.value
        head, value = panel_width(planner.variant.head_size), panel_width(planner.variant.value_size)
        return (
            descriptor(planner, call.query, queries, head),
            descriptor(planner, call.key, KEYS.value, head),
            descriptor(planner, call.value, KEYS.value, value),
            descriptor(planner, saved.d_out.pointer, queries, value),
            descriptor(planner, saved.records.pointer, queries, 4, swizzle=0),
            term_descriptor(planner, _ROWS),
            None if addends is None else descriptor(planner, addends, queries, ADDENDS.value),
            *(descriptor(planner, half, queries, BLOCK.value) for half in d_query.halves),
        )

    def sum_term(self, saved: Saved, name: str) -> TermSum:
        planner, call, problem = self.planner, self.planner.call, self.planner.problem
        if not (takes_backward(planner, saved.d_out.pointer) and _takes_term_gradient(planner, name)):
            return super().sum_term(saved, name)
        tiles = Tiles(bias_gradient.TILE.value, bias_gradient.TILE.value, 4, 1, launch_registers(2))
        work = self.divide_term_sum(name, tiles)
        spans = None if problem.mask is None or name == "attn_mask" else planner.spans(1)
        queue, programs = job_queue(planner, work.division, spans, work.programs)
        width = buffer_width(widest(planner.variant))
        operands = (call.query, saved.d_out.pointer, call.key, call.value)
        descriptors = (
            *(descriptor(planner, x, _ROWS, width) for x in operands),
            descriptor(planner, saved.records.pointer, _ROWS, 4, swizzle=0),
        )
        arguments = (problem, queue, planner.operand(work.parts), *descriptors)
        constants = (planner.variant, work.term, _TERM_STAGES[width])
        self.plan.launch(bias_gradient.hopper_term_gradient, programs, tiles, arguments, constants)
        return work
