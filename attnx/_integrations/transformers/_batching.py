"""Makes transformers' continuous batching keep a model on attnx, and plan for it as for flash attention.

Each wrapper runs the stock code for a model that is not set to attnx.
"""

import copy
import functools
import inspect
from typing import Any

import torch
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
    cache,
    initialization,
)

from attnx._integrations.transformers import _bytecode
from attnx._integrations.transformers._name import is_set_to_attnx
from attnx._integrations.transformers._step import refuse, running_step


def adapt_batching() -> None:
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_attnx)
    _wrap(ContinuousBatchingManager, "__init__", _start_manager)
    # In transformers 5.17 only the attention function calls it, and torch.compile must still trace that.
    if "read_index" not in inspect.signature(PagedAttentionCache.update).parameters:
        _wrap(PagedAttentionCache, "update", _update)
    # transformers 5.17 has the second name, and asks in `cache` too, to set memory aside for masks.
    _wrap(initialization, "ensure_block_table_is_available", _keep_block_table)
    _wrap(initialization, "ensure_decode_fast_path_is_available", _keep_block_table)
    _wrap(initialization, "is_flash_attention_requested", _needs_no_mask)
    _wrap(cache, "is_flash_attention_requested", _needs_no_mask)


def _wrap(owner: Any, name: str, replacement: Any) -> None:
    stock = getattr(owner, name, None)
    if stock is None:
        return

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    setattr(owner, name, wrapper)


def _start_manager(
    stock: Any,
    manager: Any,
    model: Any,
    generation_config: Any,
    continuous_batching_config: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """transformers would turn on CUDA graphs wherever there is a GPU, even if the model is not on it."""
    settings = continuous_batching_config
    is_elsewhere = is_set_to_attnx(model.config.get_text_config()) and model.device.type != "cuda"
    if is_elsewhere and settings.use_cuda_graph is None:
        settings = copy.copy(settings)
        settings.use_cuda_graph = False
    stock(manager, model, generation_config, settings, *args, **kwargs)


def _keep_attnx(stock: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers would switch to flash attention, or refuse the name."""
    config = model.config.get_text_config()
    if not is_set_to_attnx(config):
        stock(manager, model, *args, **kwargs)
    elif (reason := _obstacle(model, config)) is not None:
        refuse(f"{type(model).__name__} {reason}")


def _obstacle(model: Any, config: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "has an encoder"
    if getattr(model, "_is_stateful", False):  # as transformers 5.17 marks them
        return "has a recurrent state, which the paged cache does not hold"
    if not getattr(config, "is_causal", True):
        return "is not causal"
    if not any(_bytecode.uses_interface(layer) for layer in {type(x) for x in model.modules()}):
        return "does not use transformers' attention interface"
    return None


@torch.compiler.disable
def _update(
    stock: Any, paged: Any, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
) -> Any:
    """Hand the layer its new keys back, where transformers would gather all of them from the cache."""
    step = running_step()
    if step is not None and step.cache is paged and step.add(layer_idx, key_states, value_states):
        return key_states, value_states
    return stock(paged, key_states, value_states, layer_idx, *args, **kwargs)


def _keep_block_table(stock: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """With a block table, a step that decodes need not list every cached token on the host."""
    kinds = getattr(config, "layer_types", None)
    is_full = set(kinds) == {"full_attention"} if kinds else getattr(config, "sliding_window", None) is None
    if not (is_full and is_set_to_attnx(config)):  # transformers has no table for other layers
        stock(config, *args, **kwargs)


def _needs_no_mask(stock: Any, config: Any = None, *args: Any, **kwargs: Any) -> bool:
    """Unless a version is named, the answer turns on CUDA graphs and asynchronous batches."""
    return (is_set_to_attnx(config) and not args and not kwargs) or stock(config, *args, **kwargs)
