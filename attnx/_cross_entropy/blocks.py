"""The two passes in plain torch, a block of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_ELEMENTS = 2**23


def _blocks(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, BLOCK_ELEMENTS // logits.shape[1])
    return zip(*(x.split(rows) for x in (logits, *others)), strict=True)


def write_statistics(logits: Tensor, labels: Tensor, statistics: Tensor) -> None:
    for block, label, out in _blocks(logits, labels[:, None], statistics):
        x = block.to(out.dtype, copy=True)
        peak, mean = x.amax(1, keepdim=True), x.mean(1, keepdim=True)
        picked = x.gather(1, label.clamp(min=0))
        log_sum = x.sub_(peak).exp_().sum(1, keepdim=True).log_()
        out.copy_(torch.cat([peak, log_sum, picked, mean], 1))


def write_gradient(logits: Tensor, labels: Tensor, terms: Tensor, gradient: Tensor) -> None:
    for block, label, row_terms, out in _blocks(logits, labels[:, None], terms, gradient):
        peak, of_softmax, of_label, of_all = row_terms.split(1, 1)
        x = (block - peak).exp_().mul_(of_softmax).sub_(of_all)
        x.scatter_add_(1, label.clamp(min=0), -of_label)
        out.copy_(x.masked_fill_(label < 0, 0))
