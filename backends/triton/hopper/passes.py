"""Launches the Hopper kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnx._call import empty_like_heads
from attnx.backends.kernel import Forward
from attnx.backends.triton.backward import Backward, RowPass
from attnx.backends.triton.forward import allocate_results, is_decoding
from attnx.backends.triton.hopper.backward import KEYS, QUERIES, Targets, hopper_gradients
from attnx.backends.triton.hopper.forward import GROUPS, PANEL, hopper_attend
from attnx.backends.triton.hopper.jobs import Queue
from attnx.backends.triton.hopper.pipeline import GROUP_ROWS
from attnx.backends.triton.hopper.split_sum import SplitSum
from attnx.backends.triton.planning import Plan
from attnx.backends.triton.problem import Variant, operand
from attnx.backends.triton.tiles import Tiles

_ROWS = GROUP_ROWS.value
_REGISTERS = 168  # for each thread at the launch: the whole register file


class ForwardShape(NamedTuple):
    keys: int
    stages: int
    query_slots: int


def _width(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 64)


def _widest(variant: Variant) -> int:
    return max(variant.head_size, variant.value_size)


def forward_shape(variant: Variant) -> ForwardShape:
    """Tuned on an H100."""
    if variant.value_size > 128 or variant.head_size > 192:
        return ForwardShape(64, 2, 1)
    if variant.head_size > 128:
        return ForwardShape(128, 2, 1)
    return ForwardShape(128, 2 if _widest(variant) > 64 else 4, 2)


def backward_stages(variant: Variant) -> int:
    """Tuned on an H100."""
    return 4 if _widest(variant) <= 64 else 2


def _suits_tma(*tensors: Tensor) -> bool:
    return all(0 not in x.stride() for x in tensors)


def takes_forward(plan: Plan, trains: bool) -> bool:
    """Small heads leave too short a product to hide dropout behind, and the portable kernel is faster."""
    call = plan.call
    is_slower = is_decoding(plan, trains) or (call.dropout_keys is not None and _widest(plan.variant) <= 64)
    return _suits_tma(call.query, call.key, call.value) and not is_slower


def takes_backward(plan: Plan, d_out: Tensor, wanted: frozenset[str]) -> bool:
    """Beyond head size 128, the gradients of 64 keys no longer fit a warpgroup's registers."""
    call, variant = plan.call, plan.variant
    is_one_pass = wanted >= {"query", "key", "value"} and not call.deterministic
    fits = _widest(variant) <= 128
    return is_one_pass and fits and _suits_tma(call.query, call.key, call.value, d_out)


@functools.cache
def _layout(swizzle: int, bits: int) -> NVMMASharedLayout:
    return NVMMASharedLayout(swizzle, bits, rank=4)


def _descriptor(x: Tensor, rows: int, columns: int, swizzle: int = 128) -> TensorDescriptor:
    """TMA reads zeros beyond the tensor's edges, and writes nothing there."""
    return TensorDescriptor(x, x.shape, x.stride(), [1, 1, rows, columns], _layout(swizzle, 8 * x.itemsize))


def _queue(plan: Plan, tile: int, by_keys: bool) -> tuple[Queue, int]:
    """The tiles of queries or of keys, and the number of programs that share them."""
    call = plan.call
    _, heads, rows, _ = (call.key if by_keys else call.query).shape
    order, size = plan.schedule(rows, tile, heads)
    counter = call.query.new_zeros(1, dtype=torch.int32)
    return Queue(order, plan.spans(tile, by_keys), counter, size), min(size, plan.processors)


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


class OnePassBackward(Backward):
    def __init__(self, plan: Plan, stages: int | None = None) -> None:
        super().__init__(plan)
        self.stages = stages or backward_stages(plan.variant)

    def operand_gradients(self, work: RowPass, wanted: frozenset[str]) -> dict[str, Tensor]:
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
            *(_descriptor(half, QUERIES.value, head // 2) for half in d_query.halves),
        )
        queue, programs = _queue(plan, KEYS.value, True)
        tiles = Tiles(QUERIES.value, KEYS.value, 4, 1, _REGISTERS)
        plan.launch(
            hopper_gradients, programs, tiles, (problem, queue, targets, *descriptors), (variant, self.stages)
        )
        return {"query": d_query.finish(plan), "key": d_key, "value": d_value}
