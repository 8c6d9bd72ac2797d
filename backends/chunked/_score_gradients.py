"""Takes a tile's gradient back through the score function, to the scores and the captured tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from attnx._core.mods import CAPTURE_NAMES, CAPTURE_PLACES, Mods
from attnx._mods.derivatives import derivatives_of
from attnx._mods.evaluation import Pairs, evaluate, within


def pass_back(mods: Mods, pairs: Pairs, scores: Tensor, d_scores: Tensor, sums: Mapping[str, Tensor]) -> None:
    """Add to the captured tensors' `sums`, and turn `d_scores` into the gradient of the given `scores`."""
    derivatives = derivatives_of(mods.graph)
    graph, loads = derivatives.graph, derivatives.loads_of(frozenset(CAPTURE_PLACES[name] for name in sums))
    needed = [x for load in loads for x in (derivatives.of_loads[load], *graph.nodes[load].operands)]
    needed += [] if derivatives.of_score is None else [derivatives.of_score]
    if not needed:
        return
    values = dict(zip(needed, evaluate(graph, needed, mods, pairs, scores), strict=True))
    is_idle = d_scores == 0  # as at a hidden pair, where a derivative may be NaN
    for load in loads:
        node = graph.nodes[load]
        shares = (d_scores * values[derivatives.of_loads[load]]).masked_fill_(is_idle, 0)
        _add_at(sums[CAPTURE_NAMES[int(node.literals[0])]], [values[x] for x in node.operands], shares)
    if derivatives.of_score is not None:
        d_scores.mul_(values[derivatives.of_score]).masked_fill_(is_idle, 0)


def _add_at(total: Tensor, indices: list[Tensor], shares: Tensor) -> None:
    places = shares.new_zeros((1, 1, 1, 1), dtype=torch.int64)
    for index, size in zip(indices, total.shape, strict=True):
        places = places * size + within(index, size)
    shares = shares.sum_to_size(places.shape).flatten()
    if total.is_cpu:  # each of these two adds in a fixed order on its device, and the other does not
        total.view(-1).index_add_(0, places.flatten(), shares)
    else:
        total.view(-1).index_put_((places.flatten(),), shares, accumulate=True)
