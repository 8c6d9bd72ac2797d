"""The description of a call that routing reads: hashable, and free of tensor values."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnx._core.call import DIFFERENTIABLE_FIELDS, Call, Window
from attnx._core.device import Device

MOST_DECODE_QUERIES = 16


class Feature(str, enum.Enum):
    """Something that a call may need and a backend may offer. `meaning` says what, in the user's terms."""

    meaning: str

    def __new__(cls, value: str, meaning: str = "") -> "Feature":
        member = str.__new__(cls, value)
        member._value_ = value
        member.meaning = meaning
        return member

    def __str__(self) -> str:
        return self.value

    BACKWARD = "backward", "a backward pass"
    CAUSAL = "causal", "is_causal"
    WINDOW = "window", "a window"
    TOP_LEFT = "top_left", "positions counted from the top left (q_offset = 0) with L != S"
    BOTTOM_RIGHT = "bottom_right", "positions counted from the bottom right (q_offset = S - L) with L != S"
    Q_OFFSET = "q_offset", "a q_offset other than 0 or S - L, or one per batch entry"
    GQA = "gqa", "fewer key heads than query heads"
    VALUE_HEAD_SIZE = "value_head_size", "a different head size for value"
    DROPOUT = "dropout", "dropout"
    SOFTCAP = "softcap", "softcap"
    ALIBI = "alibi", "alibi_slopes"
    ALIBI_GRAD = "alibi_grad", "the gradient of alibi_slopes"
    SINKS = "sinks", "sinks"
    SINKS_GRAD = "sinks_grad", "the gradient of sinks"
    KEY_PADDING = "key_padding", "a bool attn_mask of shape [B, 1, 1, S]"
    BOOL_MASK = "bool_mask", "a bool attn_mask that varies by head or query"
    BIAS = "bias", "bias or a float attn_mask"
    BIAS_GRAD = "bias_grad", "the gradient of bias or of a float attn_mask"
    GROUPED_BIAS = "grouped_bias", "a bias or mask of a 5-D call that is shared along its second dimension"
    RELATIVE_BIAS = "relative_bias", "relative_bias"
    RELATIVE_BIAS_GRAD = "relative_bias_grad", "the gradient of relative_bias"
    LSE = "lse", "return_lse"
    LSE_GRAD = "lse_grad", "a differentiable lse"
    DETERMINISTIC = "deterministic", "a bitwise repeatable backward"
    DROPOUT_KEYS = "dropout_keys", "a dropout mask drawn outside the kernel (torch.compile, ring attention)"
    PACKED = "packed", "packed sequences"
    KV_CACHE = "kv_cache", "a KV cache"
    PAGED = "paged", "a paged KV cache"
    TRANSFORMS = "transforms", "a torch.func transform or forward-mode AD"


# A call that has the key always has these too.
IMPLIED_FEATURES: dict[Feature, frozenset[Feature]] = {
    Feature.ALIBI_GRAD: frozenset({Feature.ALIBI, Feature.BACKWARD}),
    Feature.SINKS_GRAD: frozenset({Feature.SINKS, Feature.BACKWARD}),
    Feature.BIAS_GRAD: frozenset({Feature.BIAS, Feature.BACKWARD}),
    Feature.RELATIVE_BIAS_GRAD: frozenset({Feature.RELATIVE_BIAS, Feature.BACKWARD}),
    Feature.LSE_GRAD: frozenset({Feature.LSE, Feature.BACKWARD}),
    Feature.DETERMINISTIC: frozenset({Feature.BACKWARD}),
    Feature.DROPOUT_KEYS: frozenset({Feature.DROPOUT}),
    Feature.PAGED: frozenset({Feature.KV_CACHE}),
}

GRADIENT_FEATURES = {
    "attn_mask": Feature.BIAS_GRAD,
    "bias": Feature.BIAS_GRAD,
    "relative_bias": Feature.RELATIVE_BIAS_GRAD,
    "alibi_slopes": Feature.ALIBI_GRAD,
    "sinks": Feature.SINKS_GRAD,
}


class TermSpec(NamedTuple):
    """The shape and dtype of a mask or a bias."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class CallSpec(NamedTuple):
    """Everything about a call that a backend may object to."""

    device: Device
    dtype: torch.dtype
    features: frozenset[Feature]
    batch: int  # the number of sequences, in a packed call too
    heads: int
    kv_heads: int
    q_len: int  # of the longest sequence
    kv_len: int
    head_size: int
    value_size: int
    q_rows: int  # over the whole batch
    kv_rows: int
    scale: float
    dropout_p: float = 0.0
    window: Window | None = None
    page_size: int | None = None
    attn_mask: TermSpec | None = None
    bias: TermSpec | None = None

    @property
    def trains(self) -> bool:
        return Feature.BACKWARD in self.features

    def __str__(self) -> str:
        heads = f"{self.heads}" + (f"/{self.kv_heads}" if self.kv_heads != self.heads else "")
        size = f"{self.head_size}" + (f"/{self.value_size}" if self.value_size != self.head_size else "")
        shape = f"B={self.batch} H={heads} L={self.q_len} S={self.kv_len} D={size}"
        features = "".join(f", {feature}" for feature in Feature if feature in self.features)
        return f"{self.device.arch} {dtype_name(self.dtype)} {shape}{features}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def under_transform() -> bool:
    """Whether vmap, grad, jvp or a forward-AD level is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needed_gradients(call: Call) -> frozenset[str]:
    """The fields of the call that autograd will ask a gradient for."""
    if not torch.is_grad_enabled():
        return frozenset()
    tensors = ((name, getattr(call, name)) for name in DIFFERENTIABLE_FIELDS)
    return frozenset(name for name, tensor in tensors if tensor is not None and tensor.requires_grad)


def describe(call: Call, device: Device, gradients: frozenset[str]) -> CallSpec:
    """Describe `call` as run on `device`, with a backward for the fields named in `gradients`."""
    batch, heads, rows, head_size = call.query.shape
    is_packed = call.cu_seqlens_q is not None
    return CallSpec(
        device=device,
        dtype=call.query.dtype,
        features=frozenset(_forward_features(call) | _backward_features(call, gradients)),
        batch=call.sequences,
        heads=heads,
        kv_heads=call.key.shape[1],
        q_len=call.max_seqlen_q if is_packed else rows,
        kv_len=call.max_seqlen_k if is_packed else call.key_capacity,
        head_size=head_size,
        value_size=call.value.shape[3],
        q_rows=batch * rows,
        kv_rows=call.key.shape[0] * call.key.shape[2],
        scale=call.scale,
        dropout_p=call.dropout_p,
        window=call.window,
        page_size=None if call.block_table is None else call.key.shape[2],
        attn_mask=_term(call.attn_mask),
        bias=_term(call.bias),
    )


def _term(tensor: Tensor | None) -> TermSpec | None:
    return None if tensor is None else TermSpec(tuple(tensor.shape), tensor.dtype)


def _forward_features(call: Call) -> set[Feature]:
    terms = [term for term in (call.attn_mask, call.bias) if term is not None]
    has_bool_mask = call.attn_mask is not None and call.attn_mask.dtype == torch.bool
    present = {
        Feature.CAUSAL: call.is_causal,
        Feature.WINDOW: call.window is not None,
        Feature.GQA: call.key.shape[1] != call.query.shape[1],
        Feature.VALUE_HEAD_SIZE: call.value.shape[3] != call.query.shape[3],
        Feature.DROPOUT: call.dropout_p > 0,
        Feature.DROPOUT_KEYS: call.dropout_keys is not None,
        Feature.SOFTCAP: call.softcap is not None,
        Feature.ALIBI: call.alibi_slopes is not None,
        Feature.SINKS: call.sinks is not None,
        Feature.KEY_PADDING: call.has_key_padding,
        Feature.BOOL_MASK: has_bool_mask and not call.has_key_padding,
        Feature.BIAS: any(term.is_floating_point() for term in terms),
        Feature.GROUPED_BIAS: any(1 < term.shape[0] < call.query.shape[0] for term in terms),
        Feature.RELATIVE_BIAS: call.relative_bias is not None,
        Feature.LSE: call.return_lse,
        Feature.PACKED: call.cu_seqlens_q is not None,
        Feature.KV_CACHE: call.cache_seqlens is not None,
        Feature.PAGED: call.block_table is not None,
        Feature.TRANSFORMS: under_transform(),
    }
    return {feature for feature, is_present in present.items() if is_present} | _alignment_features(call)


def _alignment_features(call: Call) -> set[Feature]:
    if not call.uses_positions:
        return set()
    if call.q_offset is None:
        return {Feature.BOTTOM_RIGHT}
    if isinstance(call.q_offset, Tensor):
        return {Feature.Q_OFFSET}
    # The lengths of packed sequences are values, which routing never reads.
    surplus = call.key.shape[2] - call.query.shape[2] if call.cu_seqlens_q is None else None
    if call.q_offset == 0:
        return set() if surplus == 0 else {Feature.TOP_LEFT}
    return {Feature.BOTTOM_RIGHT if call.q_offset == surplus else Feature.Q_OFFSET}


def _backward_features(call: Call, gradients: frozenset[str]) -> set[Feature]:
    if not gradients:
        return set()
    features = {Feature.BACKWARD} | {GRADIENT_FEATURES[name] for name in gradients & GRADIENT_FEATURES.keys()}
    if call.return_lse:
        features.add(Feature.LSE_GRAD)
    if call.deterministic:
        features.add(Feature.DETERMINISTIC)
    return features
