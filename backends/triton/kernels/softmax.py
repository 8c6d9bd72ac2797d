"""The softmax of a tile of scores, and its gradient.

Scores may be as large as float32 allows: a row that is all finfo.min is no empty row. So the softmax is kept
as a peak and a sum, never as their rounded total, and see `Frame` for the exponent.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.scalar_functions import LOG2_E
from attnx.backends.triton.kernels.scores import INFINITY, score_unit

LN_2 = tl.constexpr(0.6931471805599453)


class Frame(NamedTuple):
    """The numbers that turn a row's scores into weights, as exp2(score * rate - origin).

    That is one fused operation, and gives the peak a weight of 2^excess. The excess is the rounding of
    `origin`, and is divided out at the end. From 2^24 on it would overflow the weights, so there the rate is
    a power of two, which makes it 0; scores that large have no fraction left.
    """

    peak: Any
    rate: Any
    origin: Any
    excess: Any


class RowStats(NamedTuple):
    """What the backward needs of each query row."""

    peak: Any
    log_total: Any  # base 2
    delta: Any  # the mean, under the softmax, of the weights' gradient, less the lse's
    dropout_seed: Any


@triton.jit
def finite_peak(peak: tl.tensor) -> tl.tensor:
    """The peak, or 0 for a row that has seen nothing, so that its weights come out as 0 and not NaN."""
    return tl.where(peak == -INFINITY, 0.0, peak)


@triton.jit
def frame_at(P: Problem, V: tl.constexpr, peak: tl.tensor) -> Frame:
    base, rate = finite_peak(peak), tl.cast(score_unit(P, V) * LOG2_E, tl.float32)
    power_of_two = (rate.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    rate = tl.where(tl.abs(base * rate) < 2.0**24, rate, power_of_two)
    origin = base * rate
    return Frame(peak, rate, origin, tl.fma(base, rate, -origin))


@triton.jit
def exponents(scores: tl.tensor, frame: Frame) -> tl.tensor:
    return tl.fma(scores, frame.rate[:, None], -frame.origin[:, None])


@triton.jit
def decay_between(old: Frame, new: Frame) -> tl.tensor:
    """The factor that rescales sums of weights from the old frame to the new one."""
    return tl.exp2(tl.fma(old.peak, new.rate, -new.origin) - old.excess)


@triton.jit
def finish_softmax(
    P: Problem, V: tl.constexpr, head: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tl.tuple:
    """Finish a row's softmax from its running peak and total.

    Returns the factor for its output, its lse, and the peak and the log of the total for RowStats.
    """
    peak = finite_peak(peak)
    lse = peak * score_unit(P, V) + tl.log2(total) * LN_2
    if P.sinks is not None:
        sink = tl.load(P.sinks + head)
        larger = finite_peak(tl.maximum(lse, sink))
        lse = larger + tl.log2(tl.exp2((lse - larger) * LOG2_E) + tl.exp2((sink - larger) * LOG2_E)) * LN_2
        total += tl.exp2((sink - peak * score_unit(P, V)) * LOG2_E)
    total = tl.where(total == 0, 1.0, total)
    return (1.0 if P.dropout_keys is None else P.keep_scale) / total, lse, peak, tl.log2(total)


@triton.jit
def probabilities(P: Problem, V: tl.constexpr, scores: tl.tensor, stats: RowStats) -> tl.tensor:
    return weights_from(P, V, scores - stats.peak, stats.log_total)


@triton.jit
def weights_from(P: Problem, V: tl.constexpr, below_peak: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    # Fused by hand, for the kernels in which the compiler may not. A minus sign would cost an instruction.
    exponent = tl.fma(below_peak, score_unit(P, V) * LOG2_E, log_total * -1.0)
    if not V.is_half:  # a float32 product may round differently when transposed
        exponent = tl.where(exponent > 0, 0.0, exponent)
    return tl.exp2(exponent)


@triton.jit
def sink_weight(P: Problem, head: tl.tensor, lse: tl.tensor) -> tl.tensor:
    return tl.exp2((tl.load(P.sinks + head) - finite_peak(lse)) * LOG2_E)


@triton.jit
def score_gradients(
    P: Problem, weights: tl.tensor, d_dropped: tl.tensor, stats: RowStats, column_seeds: tl.tensor
) -> tl.tensor:
    """The gradient of the formula's scores, from that of the weights after dropout."""
    if P.dropout_keys is None:
        centred = d_dropped - stats.delta
    else:
        is_kept = stats.dropout_seed * column_seeds >= P.keep_threshold
        centred = tl.where(is_kept, d_dropped * P.keep_scale - stats.delta, -stats.delta)
    return weights * centred
