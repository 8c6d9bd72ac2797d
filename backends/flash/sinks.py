"""Sinks for a library that has none.

A sink only enlarges the softmax's sum. Given the rescaled output and the enlarged lse, a backward that knows
nothing of sinks computes the right weights, and with them the right gradients of query, key and value.
"""

import torch
from torch import Tensor


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """The output [B, H, L, Dv], rescaled in place, and the lse [B, H, L] that includes the sinks."""
    merged = torch.logaddexp(lse, sinks.float()[:, None])
    return out.mul_(share(lse, merged)[..., None]), merged


def sinks_gradient(sinks: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> Tensor:
    d_rows = -(out.to(lse.dtype) * d_out).sum(3)
    if d_lse is not None:
        d_rows += d_lse
    return (share(sinks.to(lse.dtype)[:, None], lse) * d_rows).sum((0, 2)).to(sinks.dtype)


def share(part: Tensor, whole: Tensor) -> Tensor:
    """The weight of one lse within another; 0 where both are -inf."""
    return (part - whole).exp_().nan_to_num_(0.0)
