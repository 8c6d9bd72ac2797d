"""Follows the calls of models and their parts, so that each part gets only the arguments meant for it.

transformers hands a model's keyword arguments to whichever layers accept them: a vision tower gets the
text's boundaries, and Bloom's layers get none. So attnx reads the boundaries where the model is called, and
puts them into the mask of the tokens that they describe. From there they reach the right layers, also when
a checkpoint runs a layer again.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.errors import InvalidInputError
from attnx._integrations.transformers._documents import PAD_INSTEAD, Documents
from attnx._integrations.transformers._mask import Mask
from attnx._integrations.transformers._name import NAME
from attnx._integrations.transformers._recording import may_read
from attnx._integrations.transformers._step import is_step, run_step, running_step
from attnx._torch.private import is_transforming

# The keyword under which a layer learns which of its options came from the model's caller.
FROM_CALLER = "attnx_from_caller"
_LAYER_OPTIONS = ("cu_seq_lens_q", "is_causal", "softcap", "s_aux", "sinks", "position_bias")
_OTHER_SEQUENCES = ("encoder_hidden_states", "encoder_outputs", "cross_attention_states")
# Encoder-decoders that know only distances, and make all three masks through attnx. Others count positions
# from the row's start, or have layers that no boundary reaches.
_TAKE_PACKED_PAIRS = ("t5", "mt5", "umt5", "t5gemma")

# For a model class, the classes of its parts that tell tensors from other masks, and so must get tensors.
tensor_mask_parts: dict[type, tuple[type, ...]] = {}


class _Forward(NamedTuple):
    """What is known of a forward before it is called."""

    positional: tuple[str, ...]
    names: tuple[str, ...]  # of all its named parameters
    takes_any_keyword: bool
    is_stock: bool  # whether it is transformers' own code

    @classmethod
    def of(cls, bound: Callable[..., Any]) -> "_Forward":
        parameters = inspect.signature(bound).parameters.values()
        return cls(
            tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD),
            tuple(x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)),
            any(x.kind is x.VAR_KEYWORD for x in parameters),
            str(getattr(bound, "__module__", "")).startswith("transformers."),
        )


@dataclass(eq=False)
class ModelCall:
    """One running call of a model, or of a part that is a model itself."""

    model: Any
    arguments: dict[str, Any]
    is_stock: bool  # whether transformers' own forward runs
    tokens: Tensor | None  # its ids or their embeddings; None for a part that takes no text
    documents: Documents | None  # from its own arguments, or those of a model around it
    is_tower: bool  # whether it lies beside the text model of a packed multimodal call
    wants_tensors: bool
    has_cross_attention: bool
    longest: dict[Tensor, int]  # the longest sequence, for the offsets that a tower has read

    @property
    def config(self) -> Any:
        return self.model.config

    def has_tower(self, config: Any) -> bool:
        """Whether the part with this config is a tower, such as an image encoder beside the text model.

        A tower may itself be a language model that is fed images.
        """
        if self.is_tower or self.documents is None or not hasattr(self.config, "text_config"):
            return self.is_tower
        text_configs = (type(self.config), type(self.config.text_config))
        return self.documents.is_given and type(config) not in text_configs

    def is_over_tokens(self, config: Any, batch: int, length: int) -> bool:
        """Whether a mask with this config and these queries is for this call's text."""
        if self.tokens is None or batch != self.tokens.shape[0] or length != self.tokens.shape[1]:
            return False
        # By class, since some models make a config for each layer.
        text_config = getattr(self.config, "text_config", self.config)
        return config is None or type(config) in (type(self.config), type(text_config))


_thread = threading.local()  # not a ContextVar, which torch.compile cannot trace


def running_model_call() -> ModelCall | None:
    """The innermost call of a model on attnx in this thread."""
    return getattr(_thread, "call", None)


def follow_calls(model_class: Any) -> None:
    """Wrap the class's forward. For a model that is not set to attnx, the wrapper only passes the call on."""
    stock = model_class.forward
    # The mark alone does not tell, since another library's wrapper around ours would copy it.
    if getattr(stock, "followed", None) is getattr(stock, "__wrapped__", stock):
        return
    about = _Forward.of(MethodType(stock, model_class))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if running_model_call() is None and self.config._attn_implementation != NAME:
            return stock(self, *args, **kwargs)
        return _run(self, functools.partial(stock, self), about, *args, **kwargs)

    # torch.compile limits its compilations for each code object, so each class needs its own.
    forward.__code__ = forward.__code__.replace(co_name=f"{model_class.__name__}_forward")
    functools.update_wrapper(forward, stock)
    vars(forward)["followed"] = stock
    model_class.forward = forward


def followed(model: Any, bound: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper of the forward that an instance holds, which copies and pickles along with the model."""
    if isinstance(bound, functools.partial) and bound.func is _run:
        return bound
    about = _Forward.of(bound)
    if not about.names:  # it takes *args and **kwargs, for the class's forward
        of_class = _Forward.of(MethodType(type(model).forward, model))
        about = of_class._replace(is_stock=False)
    return functools.update_wrapper(functools.partial(_run, model, bound, about), bound)


def _run(model: Any, bound: Callable[..., Any], about: _Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Call a model's forward as the running call, and refuse boundaries that no mask took in."""
    if running_step() is not None:  # a part of a model that does continuous batching
        return bound(*args, **kwargs)
    if is_step(kwargs):
        return run_step(model, bound, args, kwargs)
    outer = running_model_call()
    if outer is None and model.config._attn_implementation != NAME:
        return bound(*args, **kwargs)
    arguments = dict(zip(about.positional, args, strict=False)) | kwargs
    call = _describe_call(model, about, arguments, outer)
    documents, outer_documents = call.documents, None if outer is None else outer.documents
    has_own_boundaries = documents is not None and documents.is_given
    has_mask = arguments.get("attention_mask") is not None
    if has_mask and model.config._attn_implementation == NAME:
        mask = _adapted(arguments["attention_mask"], call)
        if "attention_mask" in kwargs:
            kwargs["attention_mask"] = mask
        else:
            args = tuple(mask if x is arguments["attention_mask"] else x for x in args)
    _mark_callers_options(kwargs, about, is_part=outer is not None)
    _thread.call = call
    try:
        result = bound(*args, **kwargs)
    finally:
        _thread.call = outer
    if documents is outer_documents:
        return result
    _require_honoured(model, documents)
    if outer is not None and outer_documents is not None:
        # The outer forward may have cut or extended the text and its boundaries, or made a mask for it.
        is_passed_on = has_own_boundaries and documents is not None and documents.is_honoured
        if is_passed_on or (has_mask and not outer.is_stock and not outer_documents.is_by_offsets):
            outer_documents.is_honoured = True
    return result


def _mark_callers_options(kwargs: dict[str, Any], about: _Forward, is_part: bool) -> None:
    """List under FROM_CALLER, in place, the layers' options that the forward will merely pass on."""
    # A part gets its other options from the model around it, which knows what the part needs.
    options = ("cu_seq_lens_q",) if is_part else _LAYER_OPTIONS
    given = tuple(name for name in options if kwargs.get(name) is not None and name not in about.names)
    given = kwargs.pop(FROM_CALLER, ()) + given
    if given and about.takes_any_keyword:
        kwargs[FROM_CALLER] = given


def _describe_call(
    model: Any, about: _Forward, arguments: dict[str, Any], outer: ModelCall | None
) -> ModelCall:
    """Describe a model's call from its arguments."""
    names = about.names
    takes_text = "input_ids" in names or "input_ids" in arguments or model.main_input_name == "inputs_embeds"
    takes_text = takes_text or ("position_ids" in names and model.main_input_name == "input_ids")
    prefix = "" if takes_text else "decoder_"  # as in a speech recogniser, whose only text is its target
    tokens = _tokens(arguments, prefix)
    is_tower = outer is not None and outer.has_tower(model.config)
    if outer is not None and is_tower and tokens is not None and not (outer.is_stock or outer.is_tower):
        is_tower = not _has_own_boundaries(arguments, prefix, outer)
    tokens = None if is_tower else tokens
    documents = None if outer is None else outer.documents
    if tokens is not None and (outer is None or not _inherits(model, arguments, prefix, tokens, outer)):
        positions, mask = arguments.get(f"{prefix}position_ids"), arguments.get(f"{prefix}attention_mask")
        documents = Documents.from_arguments(arguments, tokens, positions, mask)
        if documents is None and about.is_stock and (positions is None or mask is not None):
            # One document a row, so that the positions which it makes up for its parts count for nothing.
            documents = Documents(tokens.shape[0], tokens.shape[1])
    if model.config._attn_implementation != NAME:
        if tokens is not None and documents is not None:
            documents.is_honoured = True  # or not, but that is up to this part's own attention
    elif takes_text and "decoder_input_ids" in names and _has_targets(model, arguments):
        documents = _paired_documents(model, names, arguments, documents)
    return ModelCall(
        model,
        arguments,
        about.is_stock,
        tokens,
        documents,
        is_tower,
        wants_tensors=(outer is not None and outer.wants_tensors) or needs_tensor_masks(model),
        has_cross_attention=not takes_text or any(arguments.get(x) is not None for x in _OTHER_SEQUENCES),
        longest={},
    )


def needs_tensor_masks(model: Any) -> bool:
    """Whether the model has a part that tells tensors from other masks."""
    # Another model of its class may have been given such a part, and this one not.
    classes = tensor_mask_parts.get(type(model))
    return classes is not None and any(isinstance(part, classes) for part in model.modules())


def _inherits(model: Any, arguments: dict[str, Any], prefix: str, tokens: Tensor, outer: ModelCall) -> bool:
    """Whether the outer call's documents hold for this call, in place of those in its own arguments."""
    documents, offsets = outer.documents, arguments.get("cu_seq_lens_q")
    if documents is None:
        return False
    texts = [outer.tokens, _tokens(outer.arguments, "decoder_") if documents.is_paired else None]
    is_same_text = any(_is_same(tokens, text) for text in texts)
    if outer.is_stock and outer.model is not model:
        # transformers passes its text on, often as embeddings, and makes up masks and positions for it.
        if offsets is not None:
            return outer.arguments.get("cu_seq_lens_q") is not None
        are_ids = all(x is not None and not x.is_floating_point() for x in (tokens, outer.tokens))
        return is_same_text or not (documents.is_given and are_ids and may_read(tokens))
    # Any other code may run a model on a second text, even one of the same shape.
    if _has_own_boundaries(arguments, prefix, outer):
        return False
    if offsets is not None:
        return documents.is_by_offsets
    has_mask = arguments.get(f"{prefix}attention_mask") is not None
    return is_same_text and documents.is_given and (documents.is_by_offsets or not has_mask)


def _has_own_boundaries(arguments: dict[str, Any], prefix: str, outer: ModelCall) -> bool:
    """Whether a call has offsets, or else positions, that are not the outer call's."""
    offsets, positions = arguments.get("cu_seq_lens_q"), arguments.get(f"{prefix}position_ids")
    if offsets is not None:
        return not _is_same(offsets, outer.arguments.get("cu_seq_lens_q"))
    if positions is None or arguments.get(f"{prefix}attention_mask") is not None:
        return False
    return not _is_same(positions, outer.arguments.get("position_ids"))


def _is_same(one: Any, other: Any) -> bool:
    """Whether the two are one tensor, or equal views of the same memory."""
    if one is other:
        return True
    if not (isinstance(one, Tensor) and isinstance(other, Tensor) and may_read(one)):
        return False
    return not is_transforming() and one.device == other.device and one.is_set_to(other)


def _has_targets(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether the model decodes a second text, as an encoder-decoder does.

    The signature does not tell: BLIP-2 takes a decoder's arguments whatever its language model.
    """
    return getattr(model.config, "is_encoder_decoder", False) or _tokens(arguments, "decoder_") is not None


def _tokens(arguments: dict[str, Any], prefix: str) -> Tensor | None:
    given = [arguments.get(prefix + name) for name in ("input_ids", "inputs_embeds")]
    found = [x for x in given if isinstance(x, Tensor) and x.dim() >= 2]
    return found[0] if found else None


def _adapted(mask: Any, call: ModelCall) -> Any:
    """A finished mask, or a dict of them, with the given offsets and in the form that the model needs."""
    documents, tokens = call.documents, call.tokens
    if documents is not None:
        is_pending = documents.packing is not None and not documents.is_honoured
        if not (is_pending and tokens is not None and documents.fit(tokens.shape[0], tokens.shape[1])):
            documents = None

    def adapt(one: Any) -> Any:
        if getattr(one, "ndim", None) != 4:
            return one
        if isinstance(one, Mask) and (documents is not None or call.wants_tensors):
            one = one.as_tensor()
        return one if documents is None else documents.narrowed(one)

    return {kind: adapt(x) for kind, x in mask.items()} if isinstance(mask, dict) else adapt(mask)


def _paired_documents(
    model: Any, names: tuple[str, ...], arguments: dict[str, Any], sources: Documents | None
) -> Documents:
    """The documents of a model from text to text. Refuses a packed call whose pairs it cannot keep apart."""
    tokens = _tokens(arguments, "decoder_")
    if sources is not None and tokens is not None and _divides_targets_too(model, arguments, sources, tokens):
        return replace(sources, is_paired=True, is_honoured=False)
    positions, mask = arguments.get("decoder_position_ids"), arguments.get("decoder_attention_mask")
    targets = None if tokens is None else Documents.from_arguments(arguments, tokens, positions, mask)
    for documents, keyword in ((sources, "position_ids"), (targets, "decoder_position_ids")):
        # Positions that the model has no use for can only be meant as boundaries.
        if documents is not None and documents.may_share_a_row(if_unreadable=keyword not in names):
            raise InvalidInputError(
                f"{type(model).__name__} was given a packed batch (cu_seq_lens_q, or {keyword} that "
                "restart), but attnx knows which target belongs to which source only in T5, mT5, UMT5 and "
                "T5Gemma, where one set of cu_seq_lens divides both input_ids and decoder_input_ids. "
                f"{PAD_INSTEAD}"
            )
    return Documents(0, 0)


def _divides_targets_too(model: Any, arguments: dict[str, Any], sources: Documents, targets: Tensor) -> bool:
    """Whether the sources' offsets describe the targets as well, and will reach all three masks."""
    if sources.packing is None or not sources.is_by_offsets or not sources.fit(*targets.shape[:2]):
        return False
    if model.config.model_type not in _TAKE_PACKED_PAIRS:
        return False
    if any(x.config._attn_implementation != NAME for x in (model.get_encoder(), model.get_decoder())):
        return False
    masks = [arguments.get(name) for name in ("attention_mask", "decoder_attention_mask")]
    if any(x is not None and getattr(x, "ndim", None) != 2 for x in masks):
        return False
    offsets, key_offsets, _ = sources.packing
    return offsets is key_offsets or not may_read(offsets) or torch.equal(offsets, key_offsets)


def _require_honoured(model: Any, documents: Documents | None) -> None:
    if documents is not None and not documents.is_honoured and documents.may_share_a_row():
        raise InvalidInputError(
            f"{type(model).__name__} was given a packed batch (cu_seq_lens_q, or position_ids that restart), "
            f"but made no self-attention mask through attnx for its {documents.length} tokens, so the "
            f"documents would see each other. {PAD_INSTEAD}"
        )
