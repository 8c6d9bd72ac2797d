"""Follows the calls of models and their parts, so that each part gets only the arguments meant for it.

transformers hands a model's keyword arguments to whichever layers accept them: a vision tower gets the
text's boundaries, and Bloom's layers get none. So attnx reads the boundaries where the model is called, and
puts them into the mask of the tokens that they describe. From there they reach the right layers, also when
a checkpoint runs a layer again.
"""

import functools
import inspect
import threading
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attnx._core.errors import InvalidInputError
from attnx._integrations.transformers._documents import PAD_INSTEAD, Documents
from attnx._integrations.transformers._mask import Mask
from attnx._integrations.transformers._name import NAME

# The keyword under which a layer learns which of its options came from the model's caller.
FROM_CALLER = "attnx_from_caller"
_LAYER_OPTIONS = ("cu_seq_lens_q", "is_causal", "softcap", "s_aux", "sinks", "position_bias")
_OTHER_SEQUENCES = ("encoder_hidden_states", "encoder_outputs", "cross_attention_states")

# Model classes whose code tells tensors from other masks, and so must get tensors.
needs_tensor_masks: set[type] = set()


@dataclass(eq=False)
class ModelCall:
    """One running call of a model, or of a part that is a model itself."""

    config: Any
    tokens: Tensor | None  # its ids or their embeddings; None for a part that takes no text
    documents: Documents | None  # from its own arguments, or those of a model around it
    is_tower: bool  # whether it lies beside the text model of a packed multimodal call
    wants_tensors: bool
    has_cross_attention: bool

    def has_tower(self, config: Any) -> bool:
        """Whether the part with this config is a tower, such as an image encoder beside the text model.

        A tower may itself be a language model that is fed images.
        """
        if self.is_tower or self.documents is None or not hasattr(self.config, "text_config"):
            return self.is_tower
        is_packed = self.documents.packing is not None or self.documents.restarts is not None
        return is_packed and type(config) not in (type(self.config), type(self.config.text_config))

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
    return getattr(_thread, "forward", None)


def follow_calls(model_class: Any) -> None:
    """Wrap the class's forward. For a model that is not set to attnx, the wrapper only passes the call on."""
    stock = model_class.forward
    if getattr(stock, "is_followed", False):
        return
    parameters = list(inspect.signature(stock).parameters.values())[1:]
    names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer = running_model_call()
        if outer is None and self.config._attn_implementation != NAME:
            return stock(self, *args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        call = _describe_call(self, names, arguments, outer)
        if arguments.get("attention_mask") is not None and self.config._attn_implementation == NAME:
            mask = _adapted(arguments["attention_mask"], call)
            if "attention_mask" in kwargs:
                kwargs["attention_mask"] = mask
            else:
                args = tuple(mask if x is arguments["attention_mask"] else x for x in args)
        # A part gets its other options from the model around it, which knows what the part needs.
        options = _LAYER_OPTIONS if outer is None else ("cu_seq_lens_q",)
        given = tuple(name for name in options if kwargs.get(name) is not None and name not in names)
        if given:
            kwargs[FROM_CALLER] = kwargs.get(FROM_CALLER, ()) + given
        _thread.forward = call
        try:
            result = stock(self, *args, **kwargs)
        finally:
            _thread.forward = outer
        if outer is None or call.documents is not outer.documents:
            _require_honoured(self, call.documents)
        return result

    vars(forward)["is_followed"] = True
    model_class.forward = forward


def _describe_call(
    model: Any, names: tuple[str, ...], arguments: dict[str, Any], outer: ModelCall | None
) -> ModelCall:
    """Describe a model's call from its arguments. `names` are the parameters of the model's forward."""
    takes_text = "input_ids" in names or "input_ids" in arguments or model.main_input_name == "inputs_embeds"
    takes_text = takes_text or ("position_ids" in names and model.main_input_name == "input_ids")
    prefix = "" if takes_text else "decoder_"  # as in a speech recogniser, whose only text is its target
    is_tower = outer is not None and outer.has_tower(model.config)
    tokens = None if is_tower else _tokens(arguments, prefix)
    documents = None if outer is None else outer.documents
    if tokens is not None:
        documents = _find_documents(model, arguments, prefix, tokens, documents)
    if model.config._attn_implementation != NAME:
        if tokens is not None and documents is not None:
            documents.is_honoured = True  # or not, but that is up to this part's own attention
    elif takes_text and "decoder_input_ids" in names and _has_targets(model, arguments):
        _refuse_packed_pairs(model, names, arguments, documents)
        documents = Documents(0, 0)
    return ModelCall(
        model.config,
        tokens,
        documents,
        is_tower,
        wants_tensors=type(model) in needs_tensor_masks or (outer is not None and outer.wants_tensors),
        has_cross_attention=not takes_text or any(arguments.get(x) is not None for x in _OTHER_SEQUENCES),
    )


def _find_documents(
    model: Any, arguments: dict[str, Any], prefix: str, tokens: Tensor, inherited: Documents | None
) -> Documents | None:
    """The boundaries of a model around this one, or else those in this one's arguments."""
    if inherited is not None and inherited.packing is not None:
        return inherited
    positions = arguments.get(f"{prefix}position_ids") if inherited is None else None
    own = Documents.from_arguments(arguments, tokens, positions, arguments.get(f"{prefix}attention_mask"))
    if own is None and inherited is None and positions is None and _is_from_transformers(model):
        # One document a row, so that the positions which it makes up for its parts count for nothing.
        return Documents(tokens.shape[0], tokens.shape[1])
    return inherited if own is None else own


def _has_targets(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether the model decodes a second text, as an encoder-decoder does.

    The signature does not tell: BLIP-2 takes a decoder's arguments whatever its language model.
    """
    return getattr(model.config, "is_encoder_decoder", False) or _tokens(arguments, "decoder_") is not None


def _is_from_transformers(model: Any) -> bool:
    return type(model).__module__.startswith("transformers.")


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


def _refuse_packed_pairs(
    model: Any, names: tuple[str, ...], arguments: dict[str, Any], sources: Documents | None
) -> None:
    """Refuse a packed call of a model from text to text."""
    tokens = _tokens(arguments, "decoder_")
    positions, mask = arguments.get("decoder_position_ids"), arguments.get("decoder_attention_mask")
    targets = None if tokens is None else Documents.from_arguments(arguments, tokens, positions, mask)
    for documents, keyword in ((sources, "position_ids"), (targets, "decoder_position_ids")):
        # Positions that the model has no use for can only be meant as boundaries.
        if documents is not None and documents.may_share_a_row(if_unreadable=keyword not in names):
            raise InvalidInputError(
                f"{type(model).__name__} was given a packed batch (cu_seq_lens_q, or {keyword} that "
                f"restart), but nothing tells attnx which target belongs to which source. {PAD_INSTEAD}"
            )


def _require_honoured(model: Any, documents: Documents | None) -> None:
    if documents is not None and not documents.is_honoured and documents.may_share_a_row():
        raise InvalidInputError(
            f"{type(model).__name__} was given a packed batch (cu_seq_lens_q, or position_ids that restart), "
            f"but made no self-attention mask through attnx for its {documents.length} tokens, so the "
            f"documents would see each other. {PAD_INSTEAD}"
        )
