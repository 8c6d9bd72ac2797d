"""transformers' mask interface: reads the structure out of the function that defines a mask."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._core.scalars import Window
from attnx._integrations.transformers._documents import PAD_INSTEAD, packing_from_starts
from attnx._integrations.transformers._mask import Function, Mask
from attnx._integrations.transformers._model_call import ModelCall, running_model_call
from attnx._integrations.transformers._recording import may_meet_other_sizes, may_read
from attnx._mods.tracing import MaskMod, trace

MaskFunction = Callable[..., Any]


def _code_made_by(factory: str, *arguments: Any) -> object:
    """The code that all closures from one of transformers' factories share, if it has that factory."""
    make = getattr(masking_utils, factory, None)
    return None if make is None else make(*arguments).__code__


_AND = _code_made_by("and_masks")
_SLIDING = _code_made_by("sliding_window_overlay", 1)
_SLIDING_BOTH_WAYS = _code_made_by("sliding_window_bidirectional_overlay", 1)
_PACKED = _code_made_by("packed_sequence_mask_function", None)
_REMAPPED = _code_made_by("remap_positions_for_packed_sequence", None, None)


@dataclass
class _Pattern:
    """The conditions that a mask function joins with "and"."""

    is_causal: bool = False
    left: int | None = None
    right: int | None = None
    sequence_ids: Tensor | None = None  # [B, L]
    is_remapped: bool = False

    def add(self, function: MaskFunction) -> bool:
        """Add a mask function's conditions to the pattern. False if attnx has no option for one of them."""
        # torch.compile cannot look into a closure.
        code = False if torch.compiler.is_compiling() else getattr(function, "__code__", False)
        if function is masking_utils.causal_mask_function:
            self.is_causal = True
        elif code is _AND:
            # A list, so that the known parts are added even after an unknown one.
            return all([self.add(part) for part in _captured(function, "mask_functions")])  # noqa: C419
        elif code is _SLIDING or code is _SLIDING_BOTH_WAYS:
            width = _captured(function, "sliding_window")
            if self.left is not None or not isinstance(width, int) or width < 1:
                return False
            self.left, self.right = (width - 1, None) if code is _SLIDING else (width, width)
        elif code is _PACKED and self.sequence_ids is None:
            self.sequence_ids = _captured(function, "packed_sequence_mask")
        elif code is _REMAPPED:
            # Positions rise by 1 within a packed sequence, so the distances there are those of the indices.
            self.is_remapped = True
            return self.add(_captured(function, "mask_function"))
        else:
            return function is masking_utils.bidirectional_mask_function
        return True

    def add_hinted(self, hints: dict[str, Any]) -> bool:
        """Add the sliding window that transformers' hints describe. False if they describe none.

        The hints allow skipping the mask only if no other condition applies, so the window is then all of it.
        """
        width, config = hints.get("local_size"), hints.get("config")
        is_chunked = getattr(config, "attention_chunk_size", None) is not None
        if width is None or width != getattr(config, "sliding_window", None) or is_chunked:
            return False
        if hints.get("allow_is_causal_skip"):
            self.is_causal, self.left = True, width - 1
        elif hints.get("allow_is_bidirectional_skip"):
            self.left = self.right = width
        return self.left is not None

    def window(self, q_length: int, kv_length: int, q_offset: int | Tensor) -> Window | None:
        """The window, or None if it hides nothing, so that kernels without windows qualify."""
        if self.left is None:
            return None
        if not (isinstance(q_offset, Tensor) or torch.compiler.is_compiling() or may_meet_other_sizes()):
            sees_last_key = self.right is None or q_offset + self.right >= kv_length - 1
            if sees_last_key and q_offset + q_length - 1 <= self.left:
                return None
        return self.left, self.right


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **hints: Any,
) -> Mask | Tensor:
    """The mask that `mask_function`, the padding and the boundaries of a packed batch define.

    It runs once in a forward pass for each kind of layer, so it may wait for the GPU, as layers may not.
    """
    if isinstance(attention_mask, Mask):  # generate() made it ahead of the model
        return attention_mask
    mask = Mask(torch.Size((batch_size, 1, q_length, kv_length)), dtype, torch.device(device))
    # The subtraction also copies a static cache's counter, which the first layer advances in place.
    offset = q_offset - kv_offset
    pattern = _Pattern()
    is_known = pattern.add(mask_function) or (torch.compiler.is_compiling() and pattern.add_hinted(hints))
    ids = pattern.sequence_ids
    # A trace cannot count packed sequences, and a packed call takes no padding.
    packs = ids is not None and may_read(ids) and attention_mask is None and q_length == kv_length
    fits_options = is_known and (packs or (ids is None and not pattern.is_remapped))
    if not fits_options:
        evaluate: Callable[..., Any] = functools.partial(
            masking_utils.sdpa_mask,
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=offset + kv_offset,  # type: ignore[arg-type]
            kv_offset=kv_offset,
            mask_function=mask_function,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        if (mask_mod := _as_mask_mod(mask_function, kv_offset, mask)) is None:
            mask.allowed = evaluate(attention_mask=attention_mask)
        else:
            mask.function = Function(mask_mod, evaluate)
    if fits_options or mask.function is not None:
        mask.q_offset = offset.int().reshape(-1).repeat(batch_size) if isinstance(offset, Tensor) else offset
        # Beside a function these are only for speed: the kernels then skip more without a test.
        if fits_options or not pattern.is_remapped:
            mask.is_causal, mask.window = pattern.is_causal, pattern.window(q_length, kv_length, offset)
        if fits_options and ids is not None:
            mask.packing = packing_from_starts(ids.diff(prepend=ids[:, :1] - 1) != 0)
        if attention_mask is not None:
            mask.may_read = not isinstance(offset, Tensor) and may_read(attention_mask)
            mask.allowed = _real_keys(attention_mask, kv_offset, kv_length, mask.may_read)

    call = running_model_call()
    if call is None:
        return mask
    mask.is_for_text = call.is_over_tokens(hints.get("config"), batch_size, q_length)
    if mask.is_for_text:
        _keep_documents_apart(mask, call, offset, hints, is_packed=ids is not None)
    return mask.as_tensor() if call.wants_tensors else mask


def _as_mask_mod(function: MaskFunction, kv_offset: int, mask: Mask) -> MaskMod | None:
    """The function as attnx calls it, or None if the mask is better made as a tensor, or has to be."""

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        first_head = h.new_zeros(())  # transformers gives every head that one's mask
        return function(b, first_head, q_idx + kv_offset, kv_idx + kv_offset)

    # A lone query's mask is one row. A graph would have to follow transformers' closures.
    probe = torch.empty(0, device=mask.device)
    if not may_read(probe) or mask.shape[2] == 1:
        return None
    try:
        trace(probe.device, None, mask_mod)
    except (InvalidInputError, UnsupportedError):
        return None
    return mask_mod


def _keep_documents_apart(
    mask: Mask, call: ModelCall, q_offset: int | Tensor, hints: dict[str, Any], is_packed: bool
) -> None:
    """Narrow a self-attention mask to the call's documents. `is_packed`: transformers has found them too."""
    documents = call.documents
    if documents is None or not documents.fit(mask.shape[0], mask.shape[2]):
        return
    # Only the makers of bidirectional masks give this hint. Such a mask may be that of cross-attention,
    # which looks like any other when the two lengths happen to agree.
    if call.has_cross_attention and "allow_is_bidirectional_skip" in hints and not documents.is_paired:
        return
    documents.is_honoured = True
    if is_packed and documents.packing is None:
        return
    chunk = getattr(hints.get("config"), "attention_chunk_size", None)
    is_chunked = chunk is not None and chunk == hints.get("local_size") and documents.length > chunk
    if is_chunked and not is_packed and documents.may_share_a_row():
        raise InvalidInputError(
            f"A packed row of {documents.length} tokens was given to a model that attends in chunks of "
            f"{chunk}, which it counts from the row's start and not from each document's. {PAD_INSTEAD}"
        )
    documents.keep_apart(mask, q_offset)


def _real_keys(padding: Tensor, start: int, count: int, is_readable: bool) -> Tensor | None:
    """The key mask, or None where nothing is padded: the fastest kernels take no mask."""
    keys = padding[:, start : start + count].bool()
    if not is_readable or keys.shape[1] < count:  # the unused end of a static cache is padding too
        keys = torch.nn.functional.pad(keys, (0, count - keys.shape[1]))
    elif keys.all():
        return None
    return keys[:, None, None, :]
