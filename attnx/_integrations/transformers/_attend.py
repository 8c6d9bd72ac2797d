"""transformers' attention interface: turns a layer's arguments and its mask into one attnx call."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from attnx._api.sdpa import scaled_dot_product_attention
from attnx._api.varlen import varlen_attention
from attnx._core.errors import InvalidInputError
from attnx._integrations.transformers._mask import Mask, Packing

# Arguments that change the result and that attnx has no option for.
_REFUSED = {
    "head_mask": "attnx cannot mask heads. Zero those heads' columns of the output projection instead.",
    "indices": 'attnx has no sparse attention over chosen keys. Load it with attn_implementation="sdpa".',
    "block_indices": 'attnx has no block-sparse attention. Load it with attn_implementation="sdpa".',
}


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[B, H, L, D] in, [B, L, H, Dv] out. `kwargs` also holds whatever else the model was called with.

    Causality and windows come from the mask, as in eager attention, and not from the layer's hints.
    """
    _refuse_unhonoured(module, kwargs)
    sinks = kwargs.get("s_aux")
    options = {
        "dropout_p": dropout,
        "scale": scaling,
        "softcap": kwargs.get("softcap"),
        "sinks": kwargs.get("sinks") if sinks is None else sinks,
        "deterministic": kwargs.get("deterministic") or None,
    }
    bias = kwargs.get("position_bias")
    if bias is not None:
        is_relative = bias.dim() == 2 and hasattr(module, "relative_attention_max_distance")
        options["relative_bias" if is_relative else "bias"] = bias
    if attention_mask is None:
        is_causal = kwargs.get("is_causal")
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        attention_mask = _unpadded(query, key, bool(is_causal))
    return attend(query, key, value, attention_mask, options, _given_packing(query, key, kwargs)), None


def refuse_weights(module: nn.Module) -> None:
    raise InvalidInputError(
        f"output_attentions is True, but attnx never forms the attention weights of {type(module).__name__}. "
        'Load the model with attn_implementation="eager" to get them.'
    )


def _refuse_unhonoured(module: nn.Module, kwargs: dict[str, Any]) -> None:
    # Some models record the weights with hooks and tell the layer nothing.
    recorded = None if torch.compiler.is_compiling() else _active_collector.get()
    if kwargs.get("output_attentions") or (recorded and any("attentions" in name for name in recorded)):
        refuse_weights(module)
    for name, reason in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise InvalidInputError(f"{type(module).__name__} was given {name}, but {reason}")


def _unpadded(query: Tensor, key: Tensor, is_causal: bool) -> Mask:
    """What no mask means to transformers' "sdpa": a lone query sees every key, and causal is top-left."""
    batch, _, length, _ = query.shape
    mask = Mask(torch.Size((batch, 1, length, key.shape[2])), query.dtype, query.device)
    if is_causal and length > 1:
        mask.is_causal = True
    return mask


def _given_packing(query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> Packing | None:
    """The sequence boundaries that a padding-free collator passes along with the batch."""
    offsets = kwargs.get("cu_seq_lens_q")
    if offsets is None:
        return None
    if query.shape[2] != key.shape[2]:
        raise InvalidInputError(
            f"cu_seq_lens_q was given for {query.shape[2]} queries and {key.shape[2]} keys, but attnx packs "
            "only as many keys as queries, so neither after a cache nor for cross-attention. Pad the batch "
            "and pass attention_mask instead."
        )
    key_offsets = kwargs.get("cu_seq_lens_k")
    bounds = (kwargs.get("max_length_q"), kwargs.get("max_length_k"))
    # Reading a tensor's value would wait for the GPU in every layer, and any upper bound will do.
    longest = max([bound if isinstance(bound, int) else query.shape[2] for bound in bounds])
    return Packing(offsets, offsets if key_offsets is None else key_offsets, longest).to(query.device)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | Tensor,
    options: dict[str, Any],
    packing: Packing | None = None,
) -> Tensor:
    """The [B, L, H, Dv] result under `mask`. `options` are those of scaled_dot_product_attention."""
    batch, _, length, _ = query.shape
    keys = key.shape[2]
    if isinstance(mask, Mask) and mask.device != query.device:
        mask = mask.to(query.device)
    if isinstance(mask, Mask) and mask.additive is None and mask.shape[2] == length and mask.shape[3] == keys:
        options = {**options, "is_causal": mask.is_causal, "window": mask.window}
        packing = mask.packing if packing is None else packing
        if packing is not None and mask.allowed is None and "bias" not in options:
            return _attend_packed(query, key, value, packing, options)
        attn_mask, q_offset = mask.allowed, mask.q_offset
        if "relative_bias" in options and not mask.is_causal:
            q_offset = keys - length
    else:
        attn_mask, q_offset = _as_tensor(mask, keys, query.device), keys - length
    if packing is not None:
        attn_mask = _both(attn_mask, packing.same_sequence(batch, length))
    out = scaled_dot_product_attention(
        query, key, value, attn_mask, enable_gqa=True, q_offset=q_offset, **options
    )
    return out.transpose(1, 2).contiguous()  # no copy: the output is stored as the query is


def _attend_packed(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: dict[str, Any]
) -> Tensor:
    rows = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
    out = varlen_attention(rows[0], rows[1], rows[2], *packing, packing.longest, **options)
    return out.unflatten(0, (query.shape[0], query.shape[2])).contiguous()


def _as_tensor(mask: Mask | Tensor, keys: int, device: torch.device) -> Tensor:
    """A mask that the caller made, that the model computed with, or that is for other lengths."""
    if isinstance(mask, Mask):
        mask = mask.visible() if mask.additive is None or mask.dtype == torch.bool else mask.additive
    return mask[..., :keys].to(device)


def _both(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -torch.inf)
