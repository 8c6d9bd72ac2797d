"""Checks sampled rows of a result against the formula, so that no wrong result is timed."""

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._api.sdpa import scaled_dot_product_attention
from attnx._core.call import accumulator_dtype
from attnx._tools.bench.inputs import Inputs

_FEWEST_DROPPED = 20
_SAMPLES = 6
_ROWS = 32


class WrongResult(Exception):
    """A contestant computed something else than the workload."""


class _SampledRows(NamedTuple):
    place: tuple[slice, slice, slice]  # in [B, H, L]
    expected: list[Tensor]  # the output without dropout and, in training, the gradient of query

    def error(self, index: int, result: Tensor) -> float:
        """The relative error of the output, at index 0, or of the gradient."""
        out = self.expected[0]
        # With few keys the gradient is a difference of terms of this size, which may all but cancel.
        least_size = float(out.square().sum()) / math.sqrt(out.numel()) if index else 0.0
        return _relative_error(result[self.place], self.expected[index], least_size)


class SampledReference:
    """The formula on blocks of rows, spread from the first sequence, head and row to the last."""

    def __init__(self, inputs: Inputs) -> None:
        w = self._workload = inputs.workload
        counts = w.key_counts()
        corners = set()
        for step in range(_SAMPLES):
            share = step / (_SAMPLES - 1)
            sequence = round(share * (len(counts) - 1))
            queries, _ = w.queries_among(counts[sequence])
            corners.add((sequence, round(share * (w.kv_heads - 1)), round(share * max(0, queries - _ROWS))))
        self._samples = [_sample(inputs, counts, *corner) for corner in sorted(corners)]

    def check(self, results: list[Tensor]) -> float:
        """The output's relative error. Raises WrongResult if it, or that of query's gradient, is large."""
        w = self._workload
        if not all(result.isfinite().all() for result in results):
            raise WrongResult("the output or the gradient of query is not finite")
        tolerance = max(6 * torch.finfo(w.dtype).eps, 1e-4)
        errors = [
            [sample.error(index, result) for sample in self._samples] for index, result in enumerate(results)
        ]
        if 0 < w.dropout_p < 1:
            return self._check_dropout(errors[0], tolerance)
        for name, worst in zip(("output", "gradient of query"), map(max, errors), strict=False):
            if worst > tolerance:
                raise WrongResult(
                    f"the {name} is off by {worst:.2g} of its size; the limit is {tolerance:.2g}"
                )
        return max(errors[0])

    def _check_dropout(self, errors: list[float], tolerance: float) -> float:
        """The output's typical error. Raises WrongResult unless it is about what dropout explains.

        Each library draws its own mask, but on random values any mask moves the output about as far.
        """
        p = self._workload.dropout_p
        rows = sum(math.prod(sample.expected[0].shape[:3]) for sample in self._samples)
        expected, slack = math.sqrt(p / (1 - p)), 1.25 + 1.5 / math.sqrt(rows * p * (1 - p))
        found = math.sqrt(statistics.fmean(error**2 for error in errors))
        # Among a few weights, none that matters may have been dropped.
        least = expected / slack if rows * self._workload.kv_len * p >= _FEWEST_DROPPED else 0.0
        if not least - tolerance <= found <= expected * slack + tolerance:
            raise WrongResult(
                f"the output is off by {found:.2g} of its size; dropout explains {expected:.2g}"
            )
        return found


def _relative_error(found: Tensor, expected: Tensor, least_size: float) -> float:
    size = max(float(expected.norm()), least_size)
    is_zero = size < 1e-4  # as when dropout drops everything
    return float((found - expected).norm()) / (math.sqrt(expected.numel()) if is_zero else size)


def _sample(inputs: Inputs, counts: list[int], sequence: int, kv_head: int, first_row: int) -> _SampledRows:
    w, keys = inputs.workload, counts[sequence]
    dtype = accumulator_dtype(w.dtype)
    queries, offset = w.queries_among(keys)
    entry, start = (sequence, 0) if w.documents is None else (0, sum(counts[:sequence]))
    group = w.heads // w.kv_heads
    heads = slice(kv_head * group, (kv_head + 1) * group)
    rows = slice(start + first_row, start + min(first_row + _ROWS, queries))
    place = (slice(entry, entry + 1), heads, rows)

    def of_sequence(tensor: Tensor) -> Tensor:
        head = tensor.detach()[:, kv_head]
        tokens = head[entry] if inputs.block_table is None else head[inputs.block_table[entry]].flatten(0, 1)
        return tokens[None, None, start : start + keys].to(dtype)

    options = {name: x.detach()[heads] if torch.is_tensor(x) else x for name, x in inputs.options().items()}
    query = inputs.query.detach()[place].to(dtype).requires_grad_(w.trains)
    out = scaled_dot_product_attention(
        query,
        of_sequence(inputs.key),
        of_sequence(inputs.value),
        dropout_p=float(w.dropout_p == 1),
        bias=None if inputs.bias is None else inputs.bias.detach()[:, heads, rows, :keys],
        q_offset=offset + first_row,
        enable_gqa=True,
        return_lse=False,
        backend="math",
        **options,
    )
    gradients = torch.autograd.grad(out, query, inputs.d_out[place].to(dtype)) if w.trains else ()
    return _SampledRows(place, [out.detach(), *gradients])
