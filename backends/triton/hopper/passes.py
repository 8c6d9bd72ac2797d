"""Launches the Hopper kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnx._core.call import OPERAND_FIELDS, empty_like_heads
from attnx.backends.kernel import Forward
from attnx.backends.triton.backward import Backward, RowPass, plan_term_sum
from attnx.backends.triton.forward import allocate_results, is_decoding
from attnx.backends.triton.hopper import bias_gradient
from attnx.backends.triton.hopper.backward import KEYS, QUERIES, Targets, hopper_gradients
from attnx.backends.triton.hopper.forward import GROUPS, PANEL, hopper_attend
from attnx.backends.triton.hopper.jobs import Queue
from attnx.backends.triton.hopper.pipeline import GROUP_ROWS
from attnx.backends.triton.hopper.split_sum import SplitSum
from attnx.backends.triton.kernels.backward import Saved
from attnx.backends.triton.planning import Plan
from attnx.backends.triton.problem import MAX_ROW_STRIDE, Variant, operand
from attnx.backends.triton.tiles import Tiles

_ROWS = GROUP_ROWS.value
_TERM_STAGES = {32: 4, 64: 3}  # by the width of a head's buffer
_REGISTERS = 168  # for each thread at the launch: the whole register file


class ForwardShape(NamedTuple):
    keys: int
    stages: int
    query_slots: int


def _width(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 32)


def _widest(variant: Variant) -> int:
    return max(variant.head_size, variant.value_size)


def forward_shape(variant: Variant) -> ForwardShape:
    """Tuned on an H100."""
    if variant.value_size > 128 or variant.head_size > 192:
        return ForwardShape(64, 2, 1)
    if variant.head_size > 128:
        return ForwardShape(128, 2, 1)
    return ForwardShape(128, 2 if _widest(variant) > 64 else 4, 2)


def backward_stages(plan: Plan) -> int:
    """Tuned on an H100. A float32 term leaves room for no more than two."""
    term = _aligned_term(plan)
    return 4 if _widest(plan.variant) <= 64 and (term is None or term.itemsize == 2) else 2


def _aligned_term(plan: Plan) -> Tensor | None:
    name = plan.variant.aligned_term
    return None if name is None else getattr(plan.call, name)


def _has_simple_terms(plan: Plan) -> bool:
    """Whether at most one term varies by query, and that one is aligned and within float32."""
    varying = [
        x for x in (plan.problem.mask, plan.problem.bias) if x is not None and x.row_stride is not None
    ]
    term = _aligned_term(plan)
    return not varying or (len(varying) == 1 and term is not None and term.itemsize <= 4)


def _suits_tma(*tensors: Tensor) -> bool:
    return all(0 not in x.stride() for x in tensors)


def takes_forward(plan: Plan, trains: bool) -> bool:
    """Small heads leave too short a product to hide dropout behind, and the portable kernel is faster."""
    call = plan.call
    is_slower = is_decoding(plan, trains) or (call.dropout_keys is not None and _widest(plan.variant) <= 64)
    has_float_term = plan.variant.has_bias or plan.variant.has_float_mask
    return _suits_tma(call.query, call.key, call.value) and not (is_slower or has_float_term)


def takes_backward(plan: Plan, d_out: Tensor) -> bool:
    """Beyond head size 128, the gradients of 64 keys no longer fit a warpgroup's registers."""
    call = plan.call
    is_readable = _suits_tma(call.query, call.key, call.value, d_out) and _has_simple_terms(plan)
    return is_readable and _widest(plan.variant) <= 128


def _takes_one_pass(plan: Plan, wanted: frozenset[str]) -> bool:
    call, mask, variant = plan.call, plan.problem.mask, plan.variant
    # A program skips the same tiles for all the heads of its group.
    has_one_range = mask is None or not mask.head_stride or plan.problem.group == 1
    is_wide = min(variant.head_size, variant.value_size) > 32
    return wanted.issuperset(OPERAND_FIELDS) and not call.deterministic and has_one_range and is_wide


def _takes_term_gradient(plan: Plan, name: str) -> bool:
    problem = plan.problem
    return (
        name == plan.variant.aligned_term and problem.q_offsets is None and problem.k_rows <= MAX_ROW_STRIDE
    )


@functools.cache
def _layout(swizzle: int, bits: int) -> NVMMASharedLayout:
    return NVMMASharedLayout(swizzle, bits, rank=4)


def _descriptor(x: Tensor, rows: int, columns: int, swizzle: int = 128) -> TensorDescriptor:
    """TMA reads zeros beyond the tensor's edges, and writes nothing there."""
    swizzle = min(swizzle, columns * x.itemsize)
    return TensorDescriptor(x, x.shape, x.stride(), [1, 1, rows, columns], _layout(swizzle, 8 * x.itemsize))


def _term_descriptor(term: Tensor | None) -> TensorDescriptor | None:
    """TMA takes no stride of 0, so a dimension that broadcasts gets a size of 1."""
    if term is None:
        return None
    shape = [size if stride else 1 for size, stride in zip(term.shape, term.stride(), strict=True)]
    strides = [term.stride(i if shape[i] > 1 else 2) for i in range(4)]
    return TensorDescriptor(
        term, shape, strides, [1, 1, QUERIES.value, _ROWS], _layout(128, 8 * term.itemsize)
    )


def _counter(plan: Plan) -> Tensor:
    return plan.call.query.new_zeros(1, dtype=torch.int32)


def _queue(plan: Plan, tile: int, by_keys: bool) -> tuple[Queue, int]:
    """The tiles of queries or of keys, and the number of programs that share them."""
    call = plan.call
    _, heads, rows, _ = (call.key if by_keys else call.query).shape
    order, size = plan.schedule(rows, tile, heads)
    return Queue(order, plan.spans(tile, by_keys), _counter(plan), size), min(size, plan.processors)


def run_forward(plan: Plan, shape: ForwardShape | None = None) -> Forward:
    call, problem, variant = plan.call, plan.problem, plan.variant
    forward, results = allocate_results(plan)
    shape = shape or forward_shape(variant)
    tiles = Tiles(GROUPS.value * _ROWS, shape.keys, 4, 1, _REGISTERS)
    queue, programs = _queue(plan, tiles.queries, False)
    descriptors = (
        _descriptor(call.query, _ROWS, PANEL.value),
        _descriptor(call.key, shape.keys, PANEL.value),
        _descriptor(call.value, shape.keys, _width(variant.value_size)),
    )
    arguments = (problem, queue, results, *descriptors)
    plan.launch(hopper_attend, programs, tiles, arguments, (variant, shape.stages, shape.query_slots))
    return forward


class HopperBackward(Backward):
    """For a call that passes `takes_backward`. Each part falls back to its portable kernel on its own."""

    def __init__(self, plan: Plan, stages: int | None = None) -> None:
        super().__init__(plan)
        self.stages = stages or backward_stages(plan)

    def operand_gradients(self, work: RowPass, wanted: frozenset[str]) -> dict[str, Tensor]:
        if not _takes_one_pass(self.plan, wanted):
            return super().operand_gradients(work, wanted)
        plan, call, problem, variant = self.plan, self.plan.call, self.plan.problem, self.plan.variant
        slope_sums, relative_sums = (work.row_sums if flag else None for flag in (work.slopes, work.relative))
        if work.row_sums is not None and (work.slopes or work.relative):
            work.row_sums.zero_()
        self.over_queries(work._replace(slopes=False, relative=False), None)
        d_query = SplitSum(call.query, _width(variant.head_size) // 2)
        d_key, d_value = (
            empty_like_heads(call.key, variant.head_size),
            empty_like_heads(call.value, variant.value_size),
        )
        targets = Targets(
            operand(d_key), operand(d_value), slope_sums, relative_sums, call.query.shape[:3].numel()
        )

        head, value = _width(variant.head_size), _width(variant.value_size)
        descriptors = (
            _descriptor(call.query, QUERIES.value, head),
            _descriptor(call.key, KEYS.value, head, swizzle=head),  # so that it splits into halves of columns
            _descriptor(call.value, _ROWS, value),
            _descriptor(work.saved.d_out.pointer, QUERIES.value, value),
            _descriptor(work.saved.records.pointer, QUERIES.value, 4, swizzle=0),
            _term_descriptor(_aligned_term(plan)),
            *(_descriptor(half, QUERIES.value, head // 2) for half in d_query.halves),
        )
        queue, programs = _queue(plan, KEYS.value, True)
        tiles = Tiles(QUERIES.value, KEYS.value, 4, 1, _REGISTERS)
        plan.launch(
            hopper_gradients, programs, tiles, (problem, queue, targets, *descriptors), (variant, self.stages)
        )
        return {"query": d_query.finish(plan), "key": d_key, "value": d_value}

    def term_gradient_parts(self, saved: Saved, name: str) -> Tensor:
        plan, call, problem = self.plan, self.plan.call, self.plan.problem
        if not _takes_term_gradient(plan, name):
            return super().term_gradient_parts(saved, name)
        tiles = Tiles(bias_gradient.TILE.value, bias_gradient.TILE.value, 4, 1, _REGISTERS)
        work = plan_term_sum(plan, name, tiles)
        spans = None if problem.mask is None or name == "attn_mask" else plan.spans(1)
        queue = Queue(work.division, spans, _counter(plan), work.programs)
        width = _width(_widest(plan.variant))
        operands = (call.query, saved.d_out.pointer, call.key, call.value)
        descriptors = (
            *(_descriptor(x, _ROWS, width) for x in operands),
            _descriptor(saved.records.pointer, _ROWS, 4, swizzle=0),
        )
        arguments = (problem, queue, operand(work.parts.flatten(0, 1)), *descriptors)
        constants = (plan.variant, work.term, _TERM_STAGES[width])
        programs = min(work.programs, plan.processors)
        plan.launch(bias_gradient.hopper_term_gradient, programs, tiles, arguments, constants)
        return work.parts
