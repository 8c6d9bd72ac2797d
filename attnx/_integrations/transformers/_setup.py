"""Registers attnx with transformers, and switches a model over."""

import functools
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

import attnx._integrations.transformers._version  # noqa: F401

# isort: split
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from attnx._core.errors import InvalidInputError
from attnx._integrations.transformers import _bytecode
from attnx._integrations.transformers._adapters import adapt, adapted, calls_attnx, needs_config
from attnx._integrations.transformers._attend import SPARSE_KEYWORDS, attention_forward, eager_only_layers
from attnx._integrations.transformers._batching import adapt_batching
from attnx._integrations.transformers._describe import describe_mask
from attnx._integrations.transformers._divert import is_on_attnx, rebind_forward
from attnx._integrations.transformers._model_call import follow_calls, followed, tensor_mask_parts
from attnx._integrations.transformers._name import NAME

_adapted_models: weakref.WeakSet[type] = weakref.WeakSet()
# Models being built under the name, each with the ids of the configs that were given another one.
_unfinished: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


def request(model: PreTrainedModel) -> str | None:
    """Answer a model that asks for attnx by name, with the attention that it is to use for the present.

    A model under construction is built on its default attention, and switched once it has its layers. So
    the name does just what enable does, also where only some parts can be reached.
    """
    _register()
    is_built = bool(list(model.children()))
    if not is_built and _bytecode.calls_post_init(type(model)):
        configs = list(_config_tree(model.config))
        _unfinished[model] = {id(x) for x in configs if x._attn_implementation not in (NAME, None)}
        for config in configs:
            if config._attn_implementation == NAME:
                config._attn_implementation_internal = None
        return None
    _adapt_parts(model)
    if is_built and not _is_reached(model):  # set_attn_implementation asks for each part
        return model.config._attn_implementation
    return NAME


def restore(model: PreTrainedModel) -> None:
    """Prepare this process for a model that was on attnx when it was pickled."""
    if type(model) not in _adapted_models:
        _register()
        configs = (part.config for part in model.modules() if isinstance(part, PreTrainedModel))
        _adapt_parts(model, {id(x) for x in configs if x._attn_implementation != NAME})


def _finish(model: PreTrainedModel, except_configs: Collection[int]) -> None:
    """Switch a model that was built under the name, and leave the name for parts that it builds later."""
    if not _bytecode.may_build_after_post_init(type(model)):
        switch(model, except_configs)
        return
    if _is_reached(model):
        switch(model, except_configs)
    else:
        _adapt_parts(model, except_configs)
    in_use = {id(getattr(part, "config", None)) for part in model.modules() if part is not model}
    for config in _config_tree(model.config):
        if id(config) not in in_use and id(config) not in except_configs:
            config._attn_implementation_internal = NAME


def require_model(model: nn.Module) -> None:
    """Refuse what neither is a transformers model nor holds one."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    if not any(isinstance(module, PreTrainedModel) for module in modules):
        raise InvalidInputError(
            f"model is a {type(model).__name__}, but must be a transformers model or hold one. "
            "For a plain PyTorch model, use attnx.patch()."
        )


def switch(model: nn.Module, except_configs: Collection[int] = ()) -> None:
    """Set every part that attnx reaches to attnx, or refuse the model and change none of its settings."""
    require_model(model)
    _register()
    _adapt_parts(model, except_configs)
    if not _is_reached(model):
        raise InvalidInputError(
            f"attnx reaches no attention layer of {type(model).__name__}: none uses transformers' attention "
            "interface or has an adapter in attnx. Leave it on its default attention; attnx.patch() "
            "still takes over any calls it makes to torch's scaled_dot_product_attention."
        )
    # Not set_attn_implementation, which skips Bloom, MPT and, in transformers 5.17, T5's two stacks.
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and id(config) not in except_configs and _is_reached(module):
            config._attn_implementation_internal = NAME


def _adapt_parts(model: nn.Module, except_configs: Collection[int] = ()) -> None:
    """Adapt the classes of the model's parts, or refuse a part that attnx cannot serve."""
    for part_class in {type(module) for module in model.modules()}:
        adapt(part_class)
    for module in model.modules():
        if id(getattr(module, "config", None)) not in except_configs:
            _refuse_sparse_attention(model, module)
        adapter = adapted.get(type(module))
        if adapter is not None and rebind_forward(module) is not None and adapter.refuses_other_forward:
            raise InvalidInputError(
                f"The forward of a {type(module).__name__} has been replaced, which would bypass attnx. "
                "Call attnx.enable(model) before whatever replaces it."
            )
        if isinstance(module, PreTrainedModel):
            _adapt_model(module)
    _share_configs(model, None)


def _share_configs(module: nn.Module, config: PreTrainedConfig | None) -> None:
    """Give each layer that needs a config, and has none, that of the nearest module around it."""
    if isinstance(own := getattr(module, "config", None), PreTrainedConfig):
        config = own
    elif own is None and config is not None and needs_config(type(module)):
        vars(module)["config"] = config
    for child in module.children():
        _share_configs(child, config)


def _adapt_model(model: PreTrainedModel) -> None:
    """Follow the model's calls, and note what its code expects of masks."""
    # Its bases too, since a subclass may change the arguments before it calls theirs.
    for base in reversed(type(model).__mro__):
        if base is type(model) or (issubclass(base, PreTrainedModel) and "forward" in vars(base)):
            follow_calls(base)
    _adapted_models.add(type(model))
    if (name := rebind_forward(model)) is not None:
        vars(model)[name] = followed(model, vars(model)[name])
    part_classes = {type(part) for part in model.modules()}
    if found := set(filter(_bytecode.tests_mask_for_tensor, part_classes.difference(adapted))):
        tensor_mask_parts[type(model)] = tuple(found.union(tensor_mask_parts.get(type(model), ())))
    modeling = type(model).__module__
    if modeling.startswith("transformers.") and not (model._supports_sdpa or model._supports_flash_attn):
        eager_only_layers.update(x for x in part_classes if x.__module__ == modeling)


def _refuse_sparse_attention(model: nn.Module, layer: nn.Module) -> None:
    # Some families choose keys only in the layers that the config gives an indexer.
    if getattr(layer, "indexer", layer) is None:
        return
    for keyword, reason in SPARSE_KEYWORDS.items():
        if _bytecode.passes_keyword(type(layer), keyword):
            raise InvalidInputError(
                f"{type(layer).__name__} in {type(model).__name__} passes {keyword} to its attention, but "
                f"{reason}"
            )


def _config_tree(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            yield from _config_tree(part)


@functools.cache
def _register() -> None:
    """Register attnx's two functions, and wrap what transformers shares between all models."""
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, describe_mask)
    adapt_batching()
    _wrap_post_init()
    _wrap_set_attn_implementation()


def _wrap_post_init() -> None:
    """Have each model that is built under the name switched when it is done."""
    stock = PreTrainedModel.post_init

    @functools.wraps(stock)
    def post_init(model: Any) -> None:
        if model in _unfinished:
            _finish(model, _unfinished.pop(model))
        stock(model)

    PreTrainedModel.post_init = post_init  # type: ignore[method-assign, assignment]


def _wrap_set_attn_implementation() -> None:
    """Make "eager" reach every part that is on attnx. transformers skips those without its interface."""
    stock = PreTrainedModel.set_attn_implementation

    @functools.wraps(stock)
    def set_attn_implementation(model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        if attn_implementation == "eager":
            for part in filter(is_on_attnx, model.modules()):
                part.config._attn_implementation_internal = "eager"
        return stock(model, attn_implementation, *args, **kwargs)

    PreTrainedModel.set_attn_implementation = set_attn_implementation  # type: ignore[method-assign, assignment]


def _is_reached(model: nn.Module) -> bool:
    return any(calls_attnx(type(module)) for module in model.modules())
