"""T5, mT5 and UMT5: the position bias as one value per distance, and none in cross-attention."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnx._api.positions import t5_relative_bias
from attnx._integrations.transformers._name import NAME


def adapt_t5(attention: Any) -> None:
    """Make the attention class build no [H, L, S] bias in models that are set to attnx."""
    stock_bias, stock_forward = attention.compute_bias, attention.forward

    @functools.wraps(stock_bias)
    def compute_bias(
        self: Any, query_length: int, key_length: int, device: Any = None, past_seen_tokens: Any = 0
    ) -> Tensor | None:
        if self.config._attn_implementation == NAME:
            if not hasattr(self, "relative_attention_bias"):
                return None
            # The layers share the bias but not its offset, so the last query must be at the last key. In a
            # static cache it is not; there a step's bias is a single row anyway.
            if not isinstance(past_seen_tokens, Tensor) and past_seen_tokens + query_length == key_length:
                return _by_distance(self, device)
        return stock_bias(self, query_length, key_length, device, past_seen_tokens)

    @functools.wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_stock = self.config._attn_implementation != NAME or torch.compiler.is_compiling()
        if is_stock or hasattr(self, "relative_attention_bias"):
            return stock_forward(self, *args, **kwargs)
        # A layer without a table fills [H, L, S] with zeros, unless this flag sends it to compute_bias.
        # The flag cannot stay set, since weight initialisation reads it.
        self.has_relative_attention_bias = True
        try:
            return stock_forward(self, *args, **kwargs)
        finally:
            self.has_relative_attention_bias = False

    attention.compute_bias, attention.forward = compute_bias, forward


def _by_distance(layer: Any, device: torch.device | None) -> Tensor:
    embedding = layer.relative_attention_bias
    buckets = torch.arange(layer.relative_attention_num_buckets, device=device or embedding.weight.device)
    # Through the module rather than its weight, which offloading and adapters stand in for.
    return t5_relative_bias(
        embedding(buckets),
        bidirectional=not layer.is_decoder,
        max_distance=layer.relative_attention_max_distance,
    )
