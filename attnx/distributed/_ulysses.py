"""Ulysses: the ranks trade their slice of the sequence for a slice of the heads, attend, and trade back."""

import math

import torch.distributed as dist
from torch import Tensor

from attnx._core.call import Call
from attnx._core.dropout import draw_seeds
from attnx._core.errors import InvalidInputError
from attnx._core.options import PER_HEAD_OPTIONS
from attnx._runtime.dispatch import dispatch
from attnx.distributed._layout import Layout
from attnx.distributed._transport import all_to_all


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise InvalidInputError(
            f"query has {heads} heads, but strategy='ulysses' needs a multiple of the {ranks} ranks. "
            "Pass strategy='ring', which takes any number."
        )


def run_ulysses(call: Call, group: dist.ProcessGroup, layout: Layout) -> Tensor:
    ranks, (batch, heads, rows, _) = layout.ranks, call.query.shape
    own = slice(heads // ranks * group.rank(), heads // ranks * (group.rank() + 1))

    def own_heads(x: Tensor) -> Tensor:
        if x.shape[1] % ranks:  # ranks whose queries share a key head each need a copy
            x = x.repeat_interleave(ranks // math.gcd(x.shape[1], ranks), dim=1)
        return layout.join(all_to_all(x.unflatten(1, (ranks, -1)).movedim(1, 0), group).unbind(), 2)

    mask, seeds = call.attn_mask, None
    if mask is not None:
        mask = layout.join(all_to_all(mask.expand(ranks, *mask.shape), group).unbind(), 3)
    if call.dropout_p:
        # The draw of a single call: if each rank drew for its heads alone, equal seeds would repeat masks.
        shape = batch, heads, (rows + call.key.shape[2]) * ranks
        seeds = draw_seeds(shape, call.query.device)[:, own].clone()
    head_terms = {
        option.name: term.narrow(option.axis("H"), own.start, heads // ranks)
        for option in PER_HEAD_OPTIONS
        if (term := getattr(call, option.name)) is not None
    }
    whole_sequence = call._replace(
        query=own_heads(call.query),
        key=own_heads(call.key),
        value=own_heads(call.value),
        attn_mask=mask,
        dropout_keys=seeds,
        **head_terms,
    )
    out, _ = dispatch(whole_sequence)
    return all_to_all(layout.deal(out, 2), group).movedim(0, 1).flatten(1, 2)
