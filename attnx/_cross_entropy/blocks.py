"""The two passes in plain torch, a block of rows at a time.

A CPU is many times slower on subnormal numbers, which a confident row's probabilities would be. So neither
pass lets an exponential or a product fall below the smallest normal number.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_ELEMENTS = 2**23


def _blocks(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, BLOCK_ELEMENTS // logits.shape[1])
    return zip(*(x.split(rows) for x in (logits, *others)), strict=True)


def _lowest_exponent(dtype: torch.dtype) -> float:
    """The log of twice the smallest normal number, which leaves room for rounding."""
    return math.log(2 * torch.finfo(dtype).tiny)


def write_statistics(logits: Tensor, labels: Tensor, statistics: Tensor) -> None:
    lowest = _lowest_exponent(statistics.dtype)  # what the clamp adds vanishes in a sum of at least 1
    for block, label, out in _blocks(logits, labels[:, None], statistics):
        x = block.to(out.dtype, copy=True)
        peak, mean = x.amax(1, keepdim=True), x.mean(1, keepdim=True)
        picked = x.gather(1, label.clamp(min=0))
        log_sum = x.sub_(peak).clamp_(min=lowest).exp_().sum(1, keepdim=True).log_()
        out.copy_(torch.cat([peak, log_sum, picked, mean], 1))


def write_gradient(logits: Tensor, labels: Tensor, terms: Tensor, gradient: Tensor) -> None:
    for block, label, row_terms, out in _blocks(logits, labels[:, None], terms, gradient):
        peak, of_softmax, of_label, of_all = row_terms.split(1, 1)
        x = _scaled_exp_(block - peak, of_softmax).sub_(of_all)
        x.scatter_add_(1, label.clamp(min=0), -of_label)
        out.copy_(x.masked_fill_(label < 0, 0))


def _scaled_exp_(x: Tensor, factor: Tensor) -> Tensor:
    """Compute factor * exp(x) in place, with 0 where exp(x) or the product would be nearly subnormal."""
    tiny = torch.finfo(x.dtype).tiny
    # The part of the factor that shrinks comes first, so that one threshold fits every row.
    shrinking = factor.abs().clamp(math.sqrt(tiny), 1)
    x.clamp_(min=_lowest_exponent(x.dtype) - shrinking.log()).exp_().mul_(shrinking)
    return torch.threshold_(x, 4 * tiny, 0).mul_(factor / shrinking)
