"""transformers' mask interface: reads the structure out of the function that defines a mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attnx._core.scalars import Window
from attnx._integrations.transformers._mask import Mask, Packing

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
        """Take in a function's conditions. False if there is one that attnx has no option for."""
        # torch.compile cannot look into a closure.
        code = False if torch.compiler.is_compiling() else getattr(function, "__code__", False)
        if function is masking_utils.causal_mask_function:
            self.is_causal = True
        elif code is _AND:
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
        """Take in a sliding window from the hints, which allow a skip only if nothing else applies."""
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
        """None if it hides nothing, so that kernels without windows qualify."""
        if self.left is None:
            return None
        if not isinstance(q_offset, Tensor) and not torch.compiler.is_compiling():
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
) -> Mask:
    """Runs once in a forward pass for each kind of layer, so it may wait for the GPU, as layers may not."""
    if isinstance(attention_mask, Mask):  # generate() made it ahead of the model
        return attention_mask
    mask = Mask(torch.Size((batch_size, 1, q_length, kv_length)), dtype, torch.device(device))
    pattern = _Pattern()
    is_known = pattern.add(mask_function) or (torch.compiler.is_compiling() and pattern.add_hinted(hints))
    ids = pattern.sequence_ids
    # A trace cannot count packed sequences, and a packed call takes no padding.
    packs = ids is not None and not is_tracing(ids) and attention_mask is None and q_length == kv_length
    if not is_known or (not packs and (ids is not None or pattern.is_remapped)):
        mask.allowed = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,  # type: ignore[arg-type]
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        return mask

    # The subtraction also copies a static cache's counter, which the first layer advances in place.
    offset = q_offset - kv_offset
    mask.q_offset = offset.int().reshape(-1).repeat(batch_size) if isinstance(offset, Tensor) else offset
    mask.is_causal = pattern.is_causal
    mask.window = pattern.window(q_length, kv_length, offset)
    if ids is not None:
        mask.packing = _packing(ids)
    if attention_mask is not None:
        mask.may_read = not isinstance(offset, Tensor) and not is_tracing(attention_mask)
        mask.allowed = _real_keys(attention_mask, kv_offset, kv_length, mask.may_read)
    return mask


def _real_keys(padding: Tensor, start: int, count: int, may_read: bool) -> Tensor | None:
    """The key mask, or None where nothing is padded: the fastest kernels take no mask."""
    keys = padding[:, start : start + count].bool()
    if keys.shape[1] < count:  # the unused end of a static cache
        keys = torch.nn.functional.pad(keys, (0, count - keys.shape[1]))
    elif may_read and keys.all():
        return None
    return keys[:, None, None, :]


def _packing(sequence_ids: Tensor) -> Packing:
    is_first = sequence_ids.diff(prepend=sequence_ids[:, :1] - 1) != 0
    starts = is_first.flatten().nonzero()[:, 0].int()
    offsets = torch.nn.functional.pad(starts, (0, 1), value=sequence_ids.numel())
    return Packing(offsets, offsets, int(offsets.diff().max()))
