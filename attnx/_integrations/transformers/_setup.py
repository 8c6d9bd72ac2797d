"""Registers attnx with transformers, adapts the families that need it, and switches a model over.

Adapters wrap classes and look at the model's setting on every call. Instances therefore hold nothing of
attnx, and copy, pickle, replicate and switch back as they always do.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

import attnx._integrations.transformers._version  # noqa: F401

# isort: split
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from attnx._core.errors import InvalidInputError
from attnx._integrations.transformers._alibi import adapt_bloom, adapt_falcon, adapt_mpt
from attnx._integrations.transformers._attend import attention_forward
from attnx._integrations.transformers._describe import describe_mask
from attnx._integrations.transformers._hook import NAME, register_name
from attnx._integrations.transformers._t5 import adapt_t5

_ADAPTERS: dict[str, tuple[str, Callable[[Any], None]]] = {
    "transformers.models.t5.modeling_t5": ("T5Attention", adapt_t5),
    "transformers.models.mt5.modeling_mt5": ("MT5Attention", adapt_t5),
    "transformers.models.umt5.modeling_umt5": ("UMT5Attention", adapt_t5),
    "transformers.models.bloom.modeling_bloom": ("BloomAttention", adapt_bloom),
    "transformers.models.mpt.modeling_mpt": ("MptAttention", adapt_mpt),
    "transformers.models.falcon.modeling_falcon": ("FalconAttention", adapt_falcon),
}
_adapted: set[type] = set()


def prepare(model: nn.Module) -> None:
    """Make the name work for this model, which may still be without its layers."""
    _register()
    for module in model.modules():
        for base in type(module).__mro__:
            if base.__module__ in _ADAPTERS:
                _adapt(base.__module__)
        if type(module) in _adapted:
            _rebind_forward(module)
    if not list(model.children()) and _picks_layers_by_name(type(model)):
        raise _unreachable(model)


def switch(model: nn.Module) -> None:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if not any(isinstance(module, PreTrainedModel) for module in modules):
        raise InvalidInputError(
            f"model is a {type(model).__name__}, but must be a transformers model or hold one. "
            "For a plain PyTorch model, use attnx.patch()."
        )
    prepare(model)
    if not _is_reached(model):
        raise _unreachable(model)
    # Not set_attn_implementation, which skips Bloom, MPT and, in transformers 5.17, T5's two stacks.
    configs = [(module, getattr(module, "config", None)) for module in modules]
    configs = [(module, config) for module, config in configs if isinstance(config, PreTrainedConfig)]
    reached = {id(config): config for module, config in configs if _is_reached(module)}
    for config in reached.values():
        config._attn_implementation_internal = NAME  # type: ignore[union-attr]


@functools.cache
def _register() -> None:
    register_name()
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, describe_mask)
    stock = PreTrainedModel.post_init

    @functools.wraps(stock)
    def post_init(model: Any) -> None:
        if model.config._attn_implementation == NAME:
            # A part without attention, such as a convolutional backbone, is no fault.
            has_attention = any("Attention" in type(module).__name__ for module in model.modules())
            if has_attention and not _is_reached(model):
                raise _unreachable(model)
        stock(model)

    PreTrainedModel.post_init = post_init  # type: ignore[method-assign, assignment]


@functools.cache
def _adapt(modeling: str) -> None:
    name, adapt = _ADAPTERS[modeling]
    layer_class = getattr(sys.modules[modeling], name)
    adapt(layer_class)
    _adapted.add(layer_class)


def _rebind_forward(layer: nn.Module) -> None:
    """An instance's own forward may have bound the class's before that was adapted."""
    if "_old_forward" in vars(layer):  # accelerate's device hooks
        vars(layer)["_old_forward"] = type(layer).forward.__get__(layer)
    elif "forward" in vars(layer):
        raise InvalidInputError(
            f"The forward of a {type(layer).__name__} has been replaced, which would bypass attnx. "
            "Call attnx.enable(model) before whatever replaces it."
        )


def _picks_layers_by_name(model_class: type) -> bool:
    """Whether building it would end in a bare KeyError, from a table of attention classes without ours."""
    names = getattr(sys.modules.get(model_class.__module__), "__dict__", {})
    return any(name.endswith("ATTENTION_CLASSES") and NAME not in table for name, table in names.items())


def _is_reached(model: nn.Module) -> bool:
    return any(_calls_attnx(type(module)) for module in model.modules())


def _calls_attnx(layer_class: Any) -> bool:
    is_adapted = any(layer_class.forward is adapted.forward for adapted in _adapted)  # type: ignore[attr-defined]
    return is_adapted or _uses_interface(layer_class)


@functools.cache
def _uses_interface(layer_class: type) -> bool:
    """Read from the bytecode, since a class defined in a notebook has no source."""
    bases = (base for base in layer_class.__mro__ if base not in PreTrainedModel.__mro__)
    methods = (method for base in bases for method in vars(base).values() if inspect.isfunction(method))
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods)
    return any(code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def _unreachable(model: nn.Module) -> InvalidInputError:
    return InvalidInputError(
        f"attnx reaches no attention layer of {type(model).__name__}: none uses transformers' attention "
        "interface or belongs to Bloom, MPT or Falcon. Leave it on its default attention; attnx.patch() "
        "still takes over any calls it makes to torch's scaled_dot_product_attention."
    )
