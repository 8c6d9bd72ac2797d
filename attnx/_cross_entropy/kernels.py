"""The two passes in Triton. They compile once for each dtype and number of classes, and skip ignored rows."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnx.backends.operands import VECTOR_BYTES
from attnx.backends.triton.launch import Launcher
from attnx.backends.triton.portable import launcher_for
from attnx.backends.triton.problem import Operand
from attnx.backends.triton.tiles import Tiles

_LARGEST_BLOCK = 4096
_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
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
    dtype: tl.constexpr,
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
    dtype: tl.constexpr,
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
    tl.store(gradient.pointer + row * gradient.row_stride + columns, d_x.to(dtype), mask=columns < classes)


def _rows(matrix: Tensor) -> Operand | UnalignedRows:
    """An Operand tells the compiler that it may load 16 bytes at a time."""
    if matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    if (matrix.stride(0) * matrix.itemsize | matrix.data_ptr()) % VECTOR_BYTES:
        return UnalignedRows(matrix, matrix.stride(0))
    return Operand(matrix, 0, 0, matrix.stride(0))


def _configuration(logits: Tensor) -> tuple[Tiles, tuple[Any, ...]]:
    block = min(triton.next_power_of_2(logits.shape[1]), _LARGEST_BLOCK)
    return Tiles(queries=1, keys=block, warps=4, stages=1), (_DTYPES[logits.dtype], logits.shape[1], block)


def write_statistics(
    logits: Tensor, labels: Tensor, statistics: Tensor, launch: Launcher | None = None
) -> None:
    tiles, constants = _configuration(logits)
    launch = launch or launcher_for(logits.device)
    launch(statistics_kernel, logits.shape[0], tiles, (_rows(logits), labels, statistics), constants)


def write_gradient(
    logits: Tensor, labels: Tensor, terms: Tensor, gradient: Tensor, launch: Launcher | None = None
) -> None:
    tiles, constants = _configuration(logits)
    launch = launch or launcher_for(logits.device)
    programs = logits.shape[0] * triton.cdiv(logits.shape[1], tiles.keys)
    launch(gradient_kernel, programs, tiles, (_rows(logits), labels, terms, _rows(gradient)), constants)
