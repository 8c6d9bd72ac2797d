"""DeBERTa-v2 and v3, whose scores add the query's and the key's products with their distance's embedding.

Those products are tables [B, H, L, embeddings], which a score function reads. Distant pairs all use the first
or the last embedding, and so need no function: they take two plain calls, which are merged in by their lse.
"""

import builtins
import functools
import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._api.sdpa import scaled_dot_product_attention
from attnx._integrations.transformers._attend import refuse_weights
from attnx._integrations.transformers._divert import divert_in_forward, take_over
from attnx._integrations.transformers._recording import may_meet_other_sizes, may_read
from attnx._torch.private import is_transforming

_MODELING = "transformers.models.deberta_v2.modeling_deberta_v2"


def adapt_deberta_encoder(encoder: Any) -> None:
    """Make the encoder build neither its L x L mask nor its L x L distances in models that are on attnx."""
    methods: dict[str, Any] = {"get_attention_mask": _padding, "get_rel_pos": _given_distances}
    divert_in_forward(encoder, ("attention", "self"), methods)


def adapt_deberta(attention: Any) -> None:
    """Send DisentangledSelfAttention through attnx in models that are set to it."""
    take_over(attention, _forward, "disentangled_attention_bias", "transpose_for_scores")


class _Padding(NamedTuple):
    """Stands in for the mask that hides a padded token both as a key and as a query."""

    is_real: Tensor  # [B, 1, 1, S]
    is_full: builtins.bool  # True if nothing is padded

    def bool(self) -> Tensor:
        """The whole mask. The stock forward asks for it by this name."""
        return self.is_real & self.is_real.mT


def _padding(encoder: Any, attention_mask: Tensor) -> _Padding:
    if attention_mask.dim() != 2:
        return NotImplemented
    is_real = attention_mask.bool()
    return _Padding(is_real[:, None, None, :], _is_plain(is_real) and bool(is_real.all()))


def _is_plain(x: Tensor) -> bool:
    """Whether tensors here are ordinary ones, which may be read or kept."""
    return may_read(x) and not is_transforming()


def _given_distances(
    encoder: Any, hidden_states: Any, query_states: Any = None, relative_pos: Any = None
) -> Any:
    return relative_pos


class _Embeddings(NamedTuple):
    """The embeddings of distances, projected to [H, embeddings, D]. None for a term that the model lacks."""

    for_queries: Tensor | None
    for_keys: Tensor | None


def _forward(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | _Padding,
    output_attentions: bool = False,
    query_states: Tensor | None = None,
    relative_pos: Tensor | None = None,
    rel_embeddings: Tensor | None = None,
) -> tuple[Tensor, None]:
    if output_attentions:
        refuse_weights(self)
    query_states = hidden_states if query_states is None else query_states
    has_terms = self.relative_attention and ("c2p" in self.pos_att_type or "p2c" in self.pos_att_type)
    if query_states.shape[1] != hidden_states.shape[1]:
        return NotImplemented
    if has_terms and (relative_pos is not None or _reach(self) is None):
        return NotImplemented
    query = _in_heads(self, self.query_proj(query_states))
    key, value = (_in_heads(self, project(hidden_states)) for project in (self.key_proj, self.value_proj))
    terms = 1 + ("c2p" in self.pos_att_type) + ("p2c" in self.pos_att_type)
    visible, sees_keys = _masks(attention_mask)
    options = {
        "attn_mask": visible,
        "dropout_p": self.dropout.p if self.training else 0.0,
        "scale": (self.attention_head_size * terms) ** -0.5,
    }
    if has_terms:
        out = _attend(self, query, key, value, _project(self, self.pos_dropout(rel_embeddings)), options)
    else:
        out = scaled_dot_product_attention(query, key, value, **options)
    if sees_keys is not None:
        # DeBERTa hides every key from a padded query, which then averages the values. Its losses read that.
        out = torch.where(sees_keys, out, value.mean(2, keepdim=True))
    return out.transpose(1, 2).flatten(2), None


def _masks(mask: Tensor | _Padding) -> tuple[Tensor | None, Tensor | None]:
    """The mask for the call, and the column that says which queries see a key."""
    if isinstance(mask, _Padding):
        return (None, None) if mask.is_full else (mask.is_real, mask.is_real.mT)
    visible = mask.bool()
    return visible, visible.any(-1, keepdim=True)


def _in_heads(layer: Any, x: Tensor) -> Tensor:
    return x.unflatten(-1, (layer.num_attention_heads, -1)).transpose(-3, -2)


def _project(layer: Any, embeddings: Tensor) -> _Embeddings:
    def projected(term: str, name: str) -> Tensor | None:
        if term not in layer.pos_att_type:
            return None
        project = getattr(layer, name if layer.share_att_key else f"pos_{name}")
        return _in_heads(layer, project(embeddings[: 2 * layer.pos_ebd_size]))

    return _Embeddings(projected("c2p", "key_proj"), projected("p2c", "query_proj"))


def _reach(layer: Any) -> int | None:
    """A distance from which on the embedding stays the same. None if the buckets do not rise with it."""
    buckets, exact, farthest = (
        layer.position_buckets,
        layer.position_buckets // 2,
        layer.max_relative_positions,
    )
    if buckets <= 0:
        return farthest
    if not 1 < exact < farthest - 1:
        return None
    # From `exact` on, a bucket is a logarithm of the distance. This is its inverse, with room for rounding.
    return math.floor(exact * ((farthest - 1) / exact) ** ((buckets - exact - 1) / (exact - 1))) + 2


def _find_places(buckets: int, farthest: int, reach: int, device: torch.device) -> Tensor:
    """The embedding for each query's position less its key's, from -reach to reach."""
    distances = torch.arange(-reach, reach + 1, device=device)
    if buckets > 0:
        distances = sys.modules[_MODELING].make_log_bucket_position(distances, buckets, farthest)
    span = buckets if buckets > 0 else farthest
    return (distances.int() + span).clamp(0, 2 * span - 1)


# transformers' function waits for the GPU. What is kept must also serve a later call that trains.
_kept_places = functools.cache(torch.inference_mode(False)(_find_places))


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, embeddings: _Embeddings, options: dict[str, Any]
) -> Tensor:
    reach, scale = _reach(layer), options["scale"]
    assert reach is not None
    find = _kept_places if _is_plain(query) else _find_places
    places = find(layer.position_buckets, layer.max_relative_positions, reach, query.device)
    by_query, by_key = (
        None if table is None else x @ (table * scale).mT
        for x, table in zip((query, key), embeddings, strict=True)
    )

    def add_distance(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        place = places[(i - j).clamp(-reach, reach) + reach]
        score = score if by_query is None else score + by_query[b, h, i, place]
        return score if by_key is None else score + by_key[b, h, j, place]

    def attend(queries: Tensor, **part: Any) -> Any:
        return scaled_dot_product_attention(queries, key, value, **options, **part)

    if not may_meet_other_sizes() and query.shape[2] <= reach:
        return attend(query, score_mod=add_distance)
    # With one embedding, the keys' term is a shift of the query, and the queries' term one of the lse.
    ends, for_later, for_earlier = slice(None, None, 2 * layer.pos_ebd_size - 1), query, query
    if embeddings.for_keys is not None:
        for_later, for_earlier = (query.unsqueeze(2) + embeddings.for_keys[:, ends, None]).unbind(2)
    outs, lses = zip(
        attend(for_later, q_offset=reach, window=(0, None), return_lse=True),
        attend(for_earlier, q_offset=-reach, window=(None, 0), return_lse=True),
        attend(query, score_mod=add_distance, window=(reach - 1, reach - 1), return_lse=True),
        strict=True,
    )
    lse = torch.stack(lses, 3)
    if by_query is not None:
        lse = lse + torch.nn.functional.pad(by_query[..., ends], (0, 1))
    shares = lse.clamp(min=torch.finfo(lse.dtype).min).softmax(3)  # a row may see no key in any part
    return (torch.stack(outs, 3) * shares[..., None]).sum(3).to(outs[0].dtype)
