"""What the benchmark times: shapes and options, without tensors."""

import enum
import random
from dataclasses import dataclass, replace
from typing import Any

import torch

from attnx._core.scalars import Window
from attnx._core.spec import dtype_name

# It keeps the calls of the set "swap" apart from other workloads of the same model, such as decode-b1.
SWAP_PREFIX = "swap-"


class MaskForm(str, enum.Enum):
    """How a workload's `attn_mask` is spelled. A float mask has the dtype of the inputs."""

    KEY_BOOL = "bool [B,1,1,S]"  # the padding
    KEY_FLOAT = "float [B,1,1,S]"  # the padding, as 0 and -inf
    DENSE_BOOL = "bool [B,1,L,S]"  # the padding, with any causality folded in
    DENSE_FLOAT = "float [B,1,L,S]"  # the same, as 0 and -inf
    BIAS = "float [1,H,L,S]"  # the learned bias, in a call without padding

    @property
    def is_dense(self) -> bool:
        return self in (MaskForm.DENSE_BOOL, MaskForm.DENSE_FLOAT)


@dataclass(frozen=True)
class Workload:
    """One attention layer."""

    name: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_size: int
    value_size: int
    dtype: torch.dtype = torch.bfloat16
    trains: bool = True
    is_causal: bool = False
    window: Window | None = None
    q_offset: int = 0
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    alibi: bool = False
    sinks: bool = False  # learned
    bias: bool = False  # learned, [1, H, L, S]
    radius: int | None = None  # of a learned relative bias
    padding: bool = False  # each batch entry has between S / 4 and S keys
    documents: tuple[int, int] | None = None  # packed: the bounds on the lengths in the one batch entry
    page_size: int | None = None  # paged: each batch entry has between `fewest_keys` and S keys
    fewest_keys: int = 1
    mask_form: MaskForm = MaskForm.KEY_BOOL

    @property
    def is_swap(self) -> bool:
        return self.name.startswith(SWAP_PREFIX)

    @property
    def is_torch_call(self) -> bool:
        """Whether the arguments of torch's SDPA say it all, so that attnx can be given the very same."""
        extras = (self.window, self.softcap, self.radius, self.documents, self.page_size)
        if self.alibi or self.sinks or any(extra is not None for extra in extras):
            return False
        if self.bias and self.mask_form is not MaskForm.BIAS:
            return False
        # torch's flag is_causal is top-left, and goes with no mask.
        return self.mask_form.is_dense or not (
            self.is_causal and (self.padding or self.bias or self.q_offset)
        )

    @property
    def reach(self) -> Window:
        left, right = self.window or (None, None)
        return left, 0 if self.is_causal else right

    @property
    def uses_positions(self) -> bool:
        return self.reach != (None, None) or self.alibi or self.radius is not None

    def key_counts(self) -> list[int]:
        """The number of keys of each sequence: the same on every machine."""
        draw = random.Random(0)
        if self.documents is not None:
            return _document_lengths(self.q_len, *self.documents, draw)
        if self.page_size is None and not self.padding:
            return [self.kv_len] * self.batch
        fewest = max(1, self.kv_len // 4) if self.padding else self.fewest_keys
        return [draw.randint(fewest, self.kv_len) for _ in range(self.batch)]

    def queries_among(self, keys: int) -> tuple[int, int]:
        """How many queries a sequence of `keys` keys has, and the key position of the first."""
        if self.documents is not None:
            return keys, 0
        return self.q_len, self.q_offset if self.page_size is None else keys - self.q_len

    def visible_entries(self) -> int:
        """How many scores are not hidden, over all heads."""
        left, right = self.reach
        total = 0
        for keys in self.key_counts():
            queries, offset = self.queries_among(keys)
            position = torch.arange(queries) + offset
            first = torch.zeros_like(position) if left is None else (position - left).clamp(min=0)
            end = keys if right is None else (position + right + 1).clamp(max=keys)
            total += int((end - first).clamp(min=0).sum())
        return total * self.heads

    def flops(self) -> tuple[int, int]:
        """The operations of the forward's two matrix products, and of a step, whose backward has five."""
        twice_visible = 2 * self.visible_entries()
        forward = twice_visible * (self.head_size + self.value_size)
        backward = twice_visible * (3 * self.head_size + 2 * self.value_size)
        return forward, forward + backward * self.trains

    @property
    def decodes(self) -> bool:
        """Whether reading the cache is the whole cost."""
        return self.q_len == 1 and not self.trains

    def cache_bytes(self) -> int:
        """The size of the keys and values that a decoding step sees."""
        keys = self.visible_entries() // self.heads
        return keys * self.kv_heads * (self.head_size + self.value_size) * self.dtype.itemsize

    def __str__(self) -> str:
        shape = (
            f"B={self.batch} H={self.heads}/{self.kv_heads} L={self.q_len} S={self.kv_len} "
            f"D={self.head_size}/{self.value_size} {dtype_name(self.dtype)}"
        )
        options = {
            "causal": self.is_causal,
            f"window {self.window}": self.window,
            f"q_offset {self.q_offset}": self.q_offset,
            f"scale {self.scale}": self.scale is not None,
            f"softcap {self.softcap}": self.softcap,
            "ALiBi": self.alibi,
            "sinks": self.sinks,
            "bias": self.bias,
            f"relative bias R={self.radius}": self.radius is not None,
            "padding": self.padding,
            f"attn_mask {self.mask_form.value}": self.mask_form is not MaskForm.KEY_BOOL,
            f"dropout {self.dropout_p}": self.dropout_p,
            f"packed documents of {self.documents} tokens": self.documents,
            f"pages of {self.page_size}": self.page_size,
            "forward only": not self.trains,
        }
        return ", ".join([shape, *(text for text, is_set in options.items() if is_set)])


def _document_lengths(tokens: int, shortest: int, longest: int, draw: random.Random) -> list[int]:
    """Random document lengths that add up to `tokens`, both extremes among them.

    They are log-uniform: many short documents and a few long ones, as in real text.
    """
    lengths = [shortest, longest]
    while (room := tokens - sum(lengths)) > 0:
        length = round(shortest * (longest / shortest) ** draw.random())
        lengths.append(room if room < 2 * shortest else min(length, room - shortest))
    draw.shuffle(lengths)
    return lengths


Sizes = int | tuple[int, int]


def layer(name: str, batch: int, heads: Sizes, length: Sizes, size: Sizes, **options: Any) -> Workload:
    """A workload from B, H or (H, Hkv), L or (L, S), and D or (D, Dv)."""
    pairs = [(x, x) if isinstance(x, int) else x for x in (heads, length, size)]
    return Workload(name, batch, *pairs[0], *pairs[1], *pairs[2], **options)


_STANDARD = (
    layer("plain-8k", 2, 16, 8192, 128),
    layer("causal-8k", 2, 16, 8192, 128, is_causal=True),
    layer("llama-gqa", 4, (32, 8), 4096, 128, is_causal=True),
    layer("gpt2-dropout", 16, 12, 1024, 64, is_causal=True, dropout_p=0.1),
    layer("mla", 1, 32, 8192, (192, 128), is_causal=True),
    layer("alibi", 2, 32, 4096, 128, is_causal=True, alibi=True),
    layer("alibi-dropout", 8, 16, 2048, 64, is_causal=True, alibi=True, dropout_p=0.1),
    layer("window", 1, (32, 8), 16384, 128, is_causal=True, window=(1023, 0)),
    layer("gemma2", 1, (16, 8), 8192, 256, is_causal=True, window=(4095, 0), softcap=50.0),
    layer("sinks", 1, (64, 8), 8192, 64, is_causal=True, sinks=True),
    layer("t5-2k", 8, 12, 2048, 64, radius=128, padding=True, dropout_p=0.1),
    layer("t5-16k", 1, 12, 16384, 64, radius=128),
    layer("bias-grad", 8, 12, 2048, 64, bias=True),
    layer("pair-bias", 384, 4, 384, 32, bias=True, padding=True),
    layer("bert-pad", 32, 16, 1024, 64, padding=True),
    layer("fp32", 4, 16, 2048, 64, is_causal=True, dtype=torch.float32),
    layer("decode", 32, (32, 8), (1, 8192), 128, trains=False),
    layer("decode-b1", 1, (32, 8), (1, 65536), 128, trains=False),
    layer("packed", 1, (32, 8), 32768, 128, is_causal=True, documents=(64, 8192)),
    layer("paged", 64, (32, 8), (1, 16384), 128, trains=False, page_size=16, fewest_keys=100),
)

# No tile table may be fitted to these: they show what other shapes can expect.
_UNTUNED = (
    layer("length-77", 256, 12, 77, 64, is_causal=True),
    layer("length-1000", 16, 16, 1000, 128, is_causal=True),
    layer("length-9216", 2, 10, 9216, 64),
    layer("head-80", 8, 32, 2048, 80, is_causal=True),
    layer("head-96", 4, 32, 4096, 96, is_causal=True),
)


def masked(form: MaskForm) -> dict[str, Any]:
    """The options of a workload whose `attn_mask` has this form."""
    return {"mask_form": form, "bias" if form is MaskForm.BIAS else "padding": True}


_FP16: dict[str, Any] = {"dtype": torch.float16}
_FP32: dict[str, Any] = {"dtype": torch.float32}

# The calls that well-known models make to torch's SDPA.
_SWAP = tuple(
    replace(call, name=SWAP_PREFIX + call.name)
    for call in (
        layer("vit-b", 64, 12, 197, 64),
        layer("clip-text", 256, 8, 77, 64, **_FP16, is_causal=True),
        layer("bert-128", 32, 12, 128, 64, **masked(MaskForm.DENSE_BOOL), dropout_p=0.1),
        layer("gpt2", 8, 12, 1024, 64, is_causal=True, dropout_p=0.1),
        layer("swin-49", 4096, 3, 49, 32, **masked(MaskForm.BIAS)),
        layer("swin-49-infer", 4096, 3, 49, 32, **_FP16, **masked(MaskForm.BIAS), trains=False),
        layer("beit-197", 64, 12, 197, 64, **masked(MaskForm.BIAS)),
        layer("sd15-self", 8, 8, 4096, 40, **_FP16, trains=False),
        layer("sdxl-cross", 8, 10, (4096, 77), 64, **_FP16),
        layer("flux", 1, 24, 4608, 128, trains=False),
        layer("video-temporal", 8192, 8, 16, 64, **_FP16),
        layer("llama-pad-4d", 8, 32, 1000, 128, **masked(MaskForm.DENSE_BOOL), is_causal=True),
        layer("decode-pad", 16, 32, (1, 1000), 128, **masked(MaskForm.KEY_BOOL), trains=False),
        layer("decode-b1", 1, 9, (1, 200), 64, trains=False),
        layer("series-fp32", 256, 8, 96, 16, **_FP32, dropout_p=0.1),
        layer("mha-fp32", 64, 8, 100, 64, **_FP32, **masked(MaskForm.KEY_FLOAT), dropout_p=0.1),
    )
)

SETS = {"standard": _STANDARD, "untuned": _UNTUNED, "swap": _SWAP, "all": _STANDARD + _UNTUNED + _SWAP}
WORKLOADS = {workload.name: workload for workload in SETS["all"]}
