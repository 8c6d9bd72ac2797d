"""One attention call, as a backend receives it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.mods import CAPTURE_NAMES, CAPTURE_PLACES, Mods
from attnx._core.options import POSITION_FIELDS
from attnx._core.scalars import Window

# The backends that the user allows, joined by commas. None leaves the choice to attnx.
Forced = str | None

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Call(NamedTuple):
    """Checked arguments of one call. No dimension is empty. Any strides may occur, 0 included.

    H is a multiple of Hkv, and query head h reads key head h // (H / Hkv). There are three layouts:

    - dense: as annotated below.
    - packed (`cu_seqlens_q` is set): query, key and value have a batch of 1, whose rows are all the
      sequences in turn. Rows past the last offset see no key.
    - cached (`cache_seqlens` is set): key and value are caches, [B, Hkv, capacity, D] or, with a
      `block_table`, [pages, Hkv, page_size, D]. Nothing needs a gradient. The query may be packed, without
      `cu_seqlens_k`. The caches may have one of FP8_DTYPES, and are then multiplied by their scales.

    `attn_mask` and `bias` occur in dense calls alone. Each has four dimensions, of full size or 1,
    except that its first may be any divisor of B: entry b then reads b // (B / that size).
    """

    query: Tensor  # [B, H, L, D]
    key: Tensor  # [B, Hkv, S, D]
    value: Tensor  # [B, Hkv, S, Dv]
    scale: float
    attn_mask: Tensor | None = None  # bool (True is visible) or float (added)
    bias: Tensor | None = None
    relative_bias: Tensor | None = None  # [H, 2R + 1]
    alibi_slopes: Tensor | None = None  # [H] or [sequences, H]
    sinks: Tensor | None = None  # [H]
    is_causal: bool = False
    window: Window | None = None
    q_offset: int | Tensor | None = 0  # a tensor is [B]; None puts each last query at its last key
    softcap: float | None = None
    dropout_p: float = 0.0
    return_lse: bool = False
    deterministic: bool = False
    dropout_keys: Tensor | None = None  # int32 [B, H, L + S], the seeds that fix the mask
    cu_seqlens_q: Tensor | None = None  # int32 [sequences + 1]
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0  # upper bounds on a packed sequence's lengths
    max_seqlen_k: int = 0
    cache_seqlens: Tensor | None = None  # int32 [B]
    block_table: Tensor | None = None  # int32 [B, pages per sequence]
    forced: Forced = None  # a second derivative is routed anew, and obeys this too
    mods: Mods | None = None  # the score function, the mask function and the block mask
    # Only with return_lse. The lse is then [B, H, L, 2], with each row's largest visible score beside it.
    return_max: bool = False
    k_scale: float | Tensor | None = None  # a tensor is float32 [] or [Hkv]
    v_scale: float | Tensor | None = None

    def uses(self, name: str) -> bool:
        """Whether the field of this name is set to anything but its default."""
        given = getattr(self, name)
        return isinstance(given, Tensor) or given != _DEFAULTS[name]

    @property
    def captures(self) -> dict[str, Tensor]:
        """The tensors that its functions read, by name."""
        return {} if self.mods is None else dict(zip(CAPTURE_NAMES, self.mods.tensors, strict=False))

    def named(self, name: str) -> Any:
        """A field, or a captured tensor."""
        return self.captures[name] if name in CAPTURE_PLACES else getattr(self, name)

    def with_named(self, changes: Mapping[str, Any]) -> "Call":
        """`_replace` for fields and captured tensors."""
        fields = {name: x for name, x in changes.items() if name not in CAPTURE_PLACES}
        if self.mods is not None:
            tensors = tuple([changes.get(name, x) for name, x in self.captures.items()])
            fields["mods"] = self.mods._replace(tensors=tensors)
        return self._replace(**fields)

    @property
    def sequences(self) -> int:
        return self.query.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def key_capacity(self) -> int:
        """How many keys one batch entry has room for."""
        return self.key.shape[-2] * (1 if self.block_table is None else self.block_table.shape[1])

    def scale_of(self, name: str) -> Any:
        """The scale of "key" or of "value"."""
        return self.k_scale if name == "key" else self.v_scale

    @property
    def reach(self) -> Window:
        """How far to the left and right a query sees, causality included; None is no limit."""
        left, right = self.window or (None, None)
        return left, 0 if self.is_causal else right

    @property
    def uses_positions(self) -> bool:
        """Whether q_offset has any effect."""
        return any(map(self.uses, POSITION_FIELDS))

    @property
    def has_key_padding(self) -> bool:
        """Whether the mask is a bool [B or 1, 1, 1, S], which hides keys from a whole batch entry."""
        mask = self.attn_mask
        return mask is not None and mask.dtype == torch.bool and mask.shape[1] == mask.shape[2] == 1


_DEFAULTS = dict(Call._field_defaults)


class Gradients(NamedTuple):
    """A gradient for each differentiable field of a Call, in that field's shape and dtype."""

    query: Tensor | None = None
    key: Tensor | None = None
    value: Tensor | None = None
    attn_mask: Tensor | None = None
    bias: Tensor | None = None
    relative_bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    captures: Mapping[str, Tensor] | None = None  # by their names in CAPTURE_NAMES

    def named(self, name: str) -> Any:
        """The gradient of a field or a captured tensor, or None."""
        return (self.captures or {}).get(name) if name in CAPTURE_PLACES else getattr(self, name, None)


DIFFERENTIABLE_FIELDS = Gradients._fields[:-1]
OPERAND_FIELDS = DIFFERENTIABLE_FIELDS[:3]
GRADIENT_NAMES = (*DIFFERENTIABLE_FIELDS, *CAPTURE_NAMES)


def gradients_from(by_name: Mapping[str, Any]) -> Gradients:
    captures = {name: x for name, x in by_name.items() if name in CAPTURE_PLACES}
    fields = {name: x for name, x in by_name.items() if name not in captures}
    return Gradients(**fields, captures=captures or None)


def differentiable_tensors(call: Call) -> dict[str, Tensor]:
    """Those of the call's tensors that could have a gradient, by name."""
    given = {name: getattr(call, name) for name in DIFFERENTIABLE_FIELDS} | call.captures
    return {name: x for name, x in given.items() if x is not None and x.is_floating_point()}


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of scores, sums and the lse for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def heads_strides(shape: tuple[int, ...], like: tuple[int, ...]) -> tuple[int, int, int, int]:
    """The strides of a new [B, H, L, D] tensor, stored as [B, L, H, D] if one with strides `like` is."""
    _, heads, length, size = shape
    if 0 < like[1] < like[2]:
        return length * heads * size, size, heads * size, 1
    return heads * length * size, length * size, size, 1


def empty_like_heads(like: Tensor, size: int) -> Tensor:
    """An uninitialised [B, H, L, size] tensor, stored as [B, L, H, size] if `like` is."""
    batch, heads, length, _ = like.shape
    shape = (batch, heads, length, size)
    if 0 < like.stride(1) < like.stride(2):
        return like.new_empty_strided(shape, heads_strides(shape, like.stride()))
    return like.new_empty(shape)
