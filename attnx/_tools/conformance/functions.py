"""The cases' score and mask functions.

A function's keyword-only parameters name what it captures: see captures.py. Several score functions read
more than one tensor, since each function costs a compilation.
"""

import torch
from torch import Tensor

_GRID_WIDTH = 7


def gated(
    score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, by_head: Tensor, by_query: Tensor
) -> Tensor:
    # Factors, because what is added to a whole row has no gradient.
    return score * (1 + by_head[h] / 2) * (2 * by_query[b, h, q].sigmoid())


def keyed(
    score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, by_key: Tensor, scalar: Tensor
) -> Tensor:
    return score * scalar.cos() + by_key[b, h, kv]


def forgetting(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, by_token: Tensor) -> Tensor:
    return score + by_token[b, h, q] - by_token[b, h, kv]


def distant(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, by_distance: Tensor) -> Tensor:
    return score + by_distance[h, kv - q]  # negative for an earlier key


def paired(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, by_pair: Tensor) -> Tensor:
    return score + by_pair[h, q, kv]


def on_a_grid(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, table: Tensor) -> Tensor:
    down, across = q // _GRID_WIDTH - kv // _GRID_WIDTH, q % _GRID_WIDTH - kv % _GRID_WIDTH
    return score + table[h, down.clamp(-4, 4) + 4, across + _GRID_WIDTH - 1]


def bucketed(
    score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, by_bucket: Tensor, bucket: Tensor
) -> Tensor:
    return score + by_bucket[h, bucket[b, q, kv]]


def bent(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, by_head: Tensor) -> Tensor:
    """Its slope is far from 1, and differs from pair to pair."""
    return 3 * torch.tanh(score / 2 + by_head[h] / 4) + score * ((q - kv + b) % 3) / 4


def every_way(
    score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *,
    scalar: Tensor, by_token: Tensor, by_distance: Tensor, by_bucket: Tensor, bucket: Tensor,
) -> Tensor:  # fmt: skip
    scaled = score * scalar.cos() * by_token[b, h, q].sigmoid()
    return scaled + by_token[b, h, kv] + by_distance[h, kv - q] + by_bucket[h, bucket[b, q, kv]]


def undefined_where_hidden(
    score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, by_head: Tensor, by_key: Tensor
) -> Tensor:
    """NaN, and so is its slope, for a later key and for one that `every_third_hidden` hides."""
    factor = ((q - kv + 0.5).log() / 4 + 1) * ((q + kv) % 3 - 0.5).sqrt()
    return (score + by_key[b, h, kv]) * factor * by_head[h].cos()


def every_third_hidden(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return (q + kv) % 3 != 0


def same_document(b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, document: Tensor) -> Tensor:
    return document[b, q] == document[b, kv]


def with_a_gap(b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, quarter: int) -> Tensor:
    """The first keys and the nearest ones. Whole tiles between them are hidden, and others full."""
    return (kv <= quarter) | ((q - kv).abs() <= quarter // 2)


def striped(b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, quarter: int) -> Tensor:
    """Other stripes for each batch entry and head. Single rows see nothing, as does a long run."""
    is_blind = ((q % 11 == 3) & (q < quarter)) | ((q < 3 * quarter // 2) & (h == 1))
    return (((kv - q) // (2 * quarter) + b + h) % 2 == 0) & ~is_blind


def in_the_tree(
    b: Tensor, h: Tensor, q: Tensor, kv: Tensor, *, ancestors: Tensor, first_query: Tensor
) -> Tensor:
    """For speculative decoding: each new token sees the cache, and its ancestors among the new ones."""
    first = first_query[b]
    return (kv < first) | ancestors[q - first, (kv - first).clamp(min=0)]
