"""The two passes in Triton. They compile once for each dtype and number of classes, and skip ignored rows."""

import operator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnx._core.device import Device
from attnx.backends.operands import VECTOR_BYTES
from attnx.backends.triton.kernels.arguments import Operand
from attnx.backends.triton.runtime.launch import launcher_for
from attnx.backends.triton.runtime.plan import Buffer, LaunchPlan, Tiles
from attnx.backends.triton.runtime.runner import PlanCache

_LARGEST_BLOCK = 4096
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


class UnalignedRows(NamedTuple):
    pointer: Any
    row_stride: Any


@triton.jit
def statistics_kernel(
    logits: Operand,
    labels: tl.tensor,
    statistics: tl.tensor,
    classes: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start = logits.pointer + row * logits.row_stride
    label = tl.load(labels + row)
    peak = tl.full((), _LOWEST, tl.float32)  # finite, so that a block of -inf alone gives no NaN
    exp_sum = tl.zeros((), tl.float32)
    plain_sum = tl.zeros((), tl.float32)
    picked = tl.zeros((), tl.float32)
    if label >= 0:
        picked = tl.load(start + label).to(tl.float32)
        for first in range(0, classes, block):
            columns = first + tl.arange(0, block)
            x = tl.load(start + columns, mask=columns < classes, other=0.0).to(tl.float32)
            plain_sum += tl.sum(x)
            x = tl.where(columns < classes, x, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(x))
            exp_sum *= tl.exp2((peak - new_peak) * _LOG2_E)
            exp_sum += tl.sum(tl.exp2((x - new_peak) * _LOG2_E))
            peak = new_peak
    out = statistics + row * 4
    tl.store(out, peak)
    tl.store(out + 1, tl.log(exp_sum))
    tl.store(out + 2, picked)
    tl.store(out + 3, plain_sum / classes)


@triton.jit
def gradient_kernel(
    logits: Operand,
    labels: tl.tensor,
    terms: tl.tensor,
    gradient: Operand,
    classes: tl.constexpr,
    block: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (classes + block - 1) // block
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * block + tl.arange(0, block)
    label = tl.load(labels + row).to(tl.int32)
    is_read = (columns < classes) & (label >= 0)
    x = tl.load(logits.pointer + row * logits.row_stride + columns, mask=is_read, other=0.0).to(tl.float32)
    peak = tl.load(terms + row * 4)
    of_softmax = tl.load(terms + row * 4 + 1)
    of_label = tl.load(terms + row * 4 + 2)
    of_all = tl.load(terms + row * 4 + 3)
    d_x = of_softmax * tl.exp2((x - peak) * _LOG2_E) - tl.where(columns == label, of_label + of_all, of_all)
    d_x = tl.where(label >= 0, d_x, 0.0)
    tl.store(gradient.pointer + row * gradient.row_stride + columns, d_x, mask=columns < classes)


def _rows(plan: LaunchPlan, matrix: Buffer) -> Operand | UnalignedRows:
    """A matrix as the kernels take it. An Operand tells the compiler that it may load 16 bytes at a time."""
    assert matrix.strides is not None
    row_stride = matrix.strides[0]
    if plan.decide(_is_aligned, row_stride, matrix.dtype.itemsize, matrix.misalignment):
        return Operand(matrix, 0, 0, row_stride)
    return UnalignedRows(matrix, row_stride)


def _is_aligned(row_stride: int, itemsize: int, misalignment: int) -> bool:
    return not (row_stride * itemsize | misalignment) % VECTOR_BYTES


def _write_plan(plan: LaunchPlan, _device: Device) -> None:
    """Plan one launch: of the statistics kernel given three inputs, or of the gradient kernel given four."""
    logits, labels, by_row, *gradient = plan.inputs
    (classes,), rows = plan.fix(logits.shape[1]), logits.shape[0]
    block = min(triton.next_power_of_2(classes), _LARGEST_BLOCK)
    tiles, arguments = Tiles(queries=1, keys=block, warps=4, stages=1), (_rows(plan, logits), labels, by_row)
    if gradient:
        programs = plan.compute("programs", operator.mul, rows, triton.cdiv(classes, block))
        plan.launch(
            gradient_kernel, programs, tiles, (*arguments, _rows(plan, gradient[0])), (classes, block)
        )
    else:
        plan.launch(statistics_kernel, rows, tiles, arguments, (classes, block))


PLANS = PlanCache(_write_plan)


def _run(names: tuple[str, ...], logits: Tensor, *others: Tensor) -> None:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    tensors = logits, *others
    PLANS.bind(launcher_for(logits.device), ("logits", "labels", *names), (), tensors)(*tensors)


def write_statistics(logits: Tensor, labels: Tensor, statistics: Tensor) -> None:
    _run(("statistics",), logits, labels, statistics)


def write_gradient(logits: Tensor, labels: Tensor, terms: Tensor, gradient: Tensor) -> None:
    _run(("terms", "gradient"), logits, labels, terms, gradient)
