"""The record from which a conformance case's tensors are made."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnx._core.scalars import Window
from attnx._core.spec import dtype_name

# How a tensor lies in memory. Gaps hold NaN, so that reading one shows.
Layout = Literal[
    "contiguous",
    "swapped",  # its second and third last dimensions trade places: [B, L, H, D] for [B, H, L, D]
    "sliced",  # the front of rows three times as wide, like one part of a fused projection
    "odd",  # a row stride that is no multiple of 2
    "misaligned",  # contiguous, but one element past an aligned address
    "columns",  # the last dimension is not the densest
    "shared",  # stride 0 along the third last dimension
    "constant",  # all strides 0, like the gradient of a sum
]
MaskKind = Literal["random", "blocks", "left", "right", "holes", "float"]

DerivativeKind = Literal["vmap", "tangent", "second"]  # see derivatives.py

QKV = ("query", "key", "value")

# Lengths suit Triton's interpreter and its small tiles. A GPU's tiles are up to 128 wide.
GPU_STRETCH = 9
_SMALLEST_STRETCHED = 10  # below this, a number means itself: one token, a window of three


def captured_names(function: Callable[..., Tensor] | None) -> tuple[str, ...]:
    """What a case's score or mask function captures: its keyword-only parameters."""
    return () if function is None else tuple(inspect.getfullargspec(function).kwonlyargs)


class Blocks(NamedTuple):
    """How a case's block mask is made. Random lists hide and show blocks whatever the function says."""

    function: Callable[..., Tensor]  # it may capture numbers, but no tensor
    source: Literal["function", "lists", "partial_lists"] = "function"
    shape: Literal["11", "B1", "1H", "BH"] = "11"
    size: tuple[int, int] = (16, 16)
    size_on_gpu: tuple[int, int] = (128, 128)


@dataclass(frozen=True)
class Case:
    """One call of a public function, and the gradients to take of it.

    `mask` and `bias` spell a shape with the letters B, N, H, L, S and 1, as in "B11S".
    """

    name: str
    call: Literal["dense", "packed", "cached"] = "dense"
    dtype: torch.dtype = torch.bfloat16
    batch: int = 2
    rows: int | None = None  # N, which makes a dense call [B, N, H, L, D]
    heads: int = 2
    kv_heads: int | None = None
    q_len: int = 41
    kv_len: int | None = None
    head_size: int = 64
    value_size: int | None = None
    q_lengths: tuple[int, ...] = ()  # of a packed call's sequences, or of a cached call's packed queries
    kv_lengths: tuple[int, ...] = ()  # of a packed or cached call's; a packed call's default to q_lengths
    spare: int = 0  # rows past the last offset, or a cache's room past its longest sequence
    page_size: int | None = None
    cache_dtype: torch.dtype | None = None  # an fp8 one
    cache_scales: Literal["number", "scalar", "K"] | None = None
    values_in_keys: bool = False  # the value cache is a view of the key cache
    layout: Layout = "swapped"
    kv_layout: Layout | None = None
    term_layout: Layout = "contiguous"
    d_out_layout: Layout = "swapped"
    spread: float = 1.0  # the standard deviation of query and key
    scale: float | None = None
    is_causal: bool = False
    q_offset: int | tuple[int, ...] | Literal["bottom_right"] = 0  # a tuple becomes a tensor
    window: Window | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    alibi: Literal["H", "BH"] | None = None
    sinks: bool = False
    per_head: tuple[str, ...] = ()  # the names of further options [H], each drawn like sinks
    relative_reach: int | None = None  # R of a relative_bias
    mask: str | None = None
    mask_kind: MaskKind = "random"
    nan_padding: bool = False  # NaN in what a [B, 1, 1, S] mask hides, and in a packed call's spare rows
    out_of_reach: Literal["nan", "inf"] | None = None  # in the keys and values that no query's position sees
    wild_pages: bool = False  # the pages wholly behind the window have numbers that do not exist
    bias: str | None = None
    term_dtype: torch.dtype | None = None  # of the float options but alibi_slopes; None is `dtype`
    score_mod: Callable[..., Tensor] | None = None  # see functions.py
    mask_mod: Callable[..., Tensor] | None = None
    blocks: Blocks | None = None
    return_lse: bool = False
    return_max: bool = False
    deterministic: bool = False
    gradients: tuple[str, ...] = QKV
    derivative: DerivativeKind | None = None  # taken along `gradients`, in place of one backward
    stretches: bool = True
    heads_on_gpu: int | None = None  # for a case that must keep a GPU busy
    seed: int = 0

    def sized_for(self, device: torch.device) -> "Case":
        """The case with lengths that span several of the device's tiles."""
        if device.type == "cpu" or not self.stretches:
            return self
        lengths = (
            "q_len",
            "kv_len",
            "q_lengths",
            "kv_lengths",
            "spare",
            "q_offset",
            "window",
            "relative_reach",
        )
        stretched = {name: _stretch(getattr(self, name)) for name in lengths}
        blocks = self.blocks and self.blocks._replace(size=self.blocks.size_on_gpu)
        return replace(
            self, stretches=False, heads=self.heads_on_gpu or self.heads, blocks=blocks, **stretched
        )

    @property
    def variant(self) -> str:
        """A name for the kernels that the case needs. Cases with the same one can share their compilation."""
        flags = {
            self.call: True,
            "paged": self.page_size is not None,
            "packed_queries": self.call == "cached" and bool(self.q_lengths),
            f"{self.cache_dtype}_{self.cache_scales}": self.cache_dtype is not None,
            "shared": self.values_in_keys,
            "offsets": isinstance(self.q_offset, tuple),
            "softcap": self.softcap is not None,
            "dropout": self.dropout_p > 0,
            "alibi": self.alibi is not None,
            **dict.fromkeys(self.per_head_names, True),
            "relative": self.relative_reach is not None,
            "padding": self.has_key_padding,
            "mask": self.mask is not None and self.mask_kind != "float" and not self.has_key_padding,
            "added": self.mask is not None and self.mask_kind == "float",
            "bias": self.bias is not None,
            f"terms_{dtype_name(self.term_dtype or self.dtype)}": self.term_dtype not in (None, self.dtype),
            **{function.__name__: True for function in (self.score_mod, self.mask_mod) if function},
            **({f"blocks_{self.blocks.function.__name__}": True} if self.blocks else {}),
            "lse": self.return_lse,
            "max": self.return_max,
        }
        learned = [f"d_{name}" for name in self.gradients if name not in QKV]
        sizes = f"{self.head_size}x{self.value_size or self.head_size}"
        return "-".join(
            [dtype_name(self.dtype), sizes, *(name for name, on in flags.items() if on), *learned]
        )

    @property
    def per_head_names(self) -> tuple[str, ...]:
        """All the options [H] that the case passes."""
        return ("sinks", *self.per_head) if self.sinks else self.per_head

    @property
    def term_names(self) -> tuple[str, ...]:
        """The float tensors that the case passes besides query, key and value. Each may have a gradient."""
        is_passed = {
            "attn_mask": self.mask is not None and self.mask_kind == "float",
            "bias": self.bias is not None,
            "relative_bias": self.relative_reach is not None,
            "alibi_slopes": self.alibi is not None,
        }
        captured = [
            x for x in captured_names(self.score_mod) if x.startswith("by_") or x in ("scalar", "table")
        ]
        return (*(name for name, on in is_passed.items() if on), *self.per_head_names, *captured)

    @property
    def has_key_padding(self) -> bool:
        return self.mask is not None and self.mask_kind != "float" and not set(self.mask) & set("HL")


def _stretch(size: Any) -> Any:
    if isinstance(size, tuple):
        return tuple(map(_stretch, size))
    return size * GPU_STRETCH if isinstance(size, int) and abs(size) >= _SMALLEST_STRETCHED else size
