"""The formula with a function itself, run on real tensors. It owes nothing to attnx's tracer."""

import torch


def on_every_pair(function, *sizes, scores=None):
    """The function's results [B, H, L, S], from one call for each pair under vmap."""
    leading = () if scores is None else (scores,)
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*[0] * len(leading), *[0 if x == axis else None for x in range(4)]))
    return function(*leading, *(torch.arange(size, dtype=torch.int32) for size in sizes))


def attention(query, key, value, score_mod=None, mask_mod=None):
    scores = query @ key.mT / query.shape[3] ** 0.5
    if score_mod is not None:
        scores = on_every_pair(score_mod, *scores.shape, scores=scores)
    if mask_mod is not None:
        scores = scores.masked_fill(~on_every_pair(mask_mod, *scores.shape), -torch.inf)
    return scores.softmax(3) @ value


def operands(rows=9, keys=11, batch=2, heads=2, size=16, **options):
    return [torch.randn(batch, heads, n, size, requires_grad=True, **options) for n in (rows, keys, keys)]


def assert_same_step(found, expected, leaves, **tolerances):
    d_out = torch.randn_like(expected)
    gradients = (torch.autograd.grad(x, leaves, d_out, materialize_grads=True) for x in (found, expected))
    torch.testing.assert_close(found, expected, **tolerances)
    torch.testing.assert_close(*gradients, **tolerances)
