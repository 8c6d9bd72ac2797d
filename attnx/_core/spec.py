"""The description of a call that routing reads: hashable, and free of tensor values."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from attnx._core.call import DIFFERENTIABLE_FIELDS, FP8_DTYPES, Call
from attnx._core.device import Device
from attnx._core.errors import InvalidInputError
from attnx._core.options import DERIVATIVE_FEATURES, GRADIENT_FEATURES, OPTIONS, Feature
from attnx._core.scalars import Window
from attnx._torch import private
from attnx._torch.tracing import has_tangent, is_known

MOST_DECODE_QUERIES = 16
_TRANSFORMS = {"Vmap": Feature.VMAP, "Grad": Feature.VMAP, "Jvp": Feature.TANGENT}
_DIFFERENTIABLE_PLACES = tuple((name, Call._fields.index(name)) for name in DIFFERENTIABLE_FIELDS)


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


# The fields that change with a call's lengths and batch. The others make up its kind.
_SIZE_FIELDS = ("batch", "q_len", "kv_len", "q_rows", "kv_rows", "page_size", "attn_mask", "bias")
_KIND_ATTRIBUTES = {*CallSpec._fields, "trains"}.difference(_SIZE_FIELDS)


def without_sizes(spec: CallSpec) -> tuple[object, ...]:
    """The spec's fields without its sizes: the part that all calls of one kind share."""
    return tuple(x is None if name in _SIZE_FIELDS else x for name, x in zip(spec._fields, spec, strict=True))


def reads_sizes(condition: Callable[[CallSpec], bool], spec: CallSpec) -> bool:
    """Whether a condition looks at a size of this call. If not, its answer holds for all of its kind."""
    watcher = _Watcher(spec)
    try:
        condition(cast(CallSpec, watcher))
    except TypeError:  # it indexes or unpacks the description, and so may see anything
        return True
    return watcher.has_shown_a_size


class _Watcher:
    """Stands in for a CallSpec, and notes whether anything is read that could hold a size."""

    def __init__(self, spec: CallSpec) -> None:
        self._spec = spec
        self.has_shown_a_size = False

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._spec, name)
        self.has_shown_a_size |= value is not None and name not in _KIND_ATTRIBUTES
        return value

    def __str__(self) -> str:
        self.has_shown_a_size = True
        return str(self._spec)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_nothing_to_compute(call: Call) -> bool:
    """Whether a dimension is empty or the tensors have no data. The formula alone gives such a result."""
    sizes = (call.key_capacity, call.query.numel(), call.key.numel(), call.value.numel())
    return call.query.is_meta or any(is_known(size == 0) for size in sizes)


def needed_gradients(call: Call) -> frozenset[str]:
    """The fields of the call that autograd will ask a gradient for."""
    if not torch.is_grad_enabled():
        return frozenset()
    fields: tuple[Any, ...] = call
    names = [name for name, i in _DIFFERENTIABLE_PLACES if (x := fields[i]) is not None and x.requires_grad]
    if call.mods is not None:
        names += [name for name, x in call.captures.items() if x.requires_grad]
    return frozenset(names)


def describe(call: Call, device: Device, gradients: frozenset[str]) -> CallSpec:
    """Describe `call` as run on `device`, with a backward for the fields named in `gradients`."""
    features = _option_features(call) | _shape_features(call) | _alignment_features(call)
    return describe_with(
        call, device, transform_features(call) | features | _backward_features(call, gradients)
    )


def transform_features(call: Call) -> frozenset[Feature]:
    """What the active transforms, or the tangents of the call's tensors, ask of a backend."""
    if private.is_transforming():
        return frozenset(_TRANSFORMS.get(name, Feature.TRANSFORMS) for name in private.active_transforms())
    return frozenset({Feature.TANGENT} if has_tangent(call) else ())


def for_derivative(spec: CallSpec, kind: str | None) -> CallSpec:
    """The description of the same call when a derivative of this kind, if any, is taken of it."""
    if kind is None:
        return spec
    if not (isinstance(kind, str) and (features := DERIVATIVE_FEATURES.get(kind.strip().lower()))):
        raise InvalidInputError(
            f"derivative is {kind!r}, but must be None or one of {list(DERIVATIVE_FEATURES)}."
        )
    seeds = {Feature.DROPOUT_KEYS} if spec.dropout_p else set()  # all its passes share one mask
    return spec._replace(features=spec.features | features | seeds)


def lengths_of(call: Call) -> tuple[int, int, int]:
    """The `q_rows`, `q_len` and `kv_len` of a call's description."""
    batch, _, rows, _ = call.query.shape
    q_len = rows if call.cu_seqlens_q is None else call.max_seqlen_q
    if call.cu_seqlens_k is not None:
        return batch * rows, q_len, call.max_seqlen_k
    return batch * rows, q_len, call.key.shape[2] if call.block_table is None else call.key_capacity


def describe_with(call: Call, device: Device, features: frozenset[Feature]) -> CallSpec:
    """Describe a call whose features are known already."""
    query = call.query
    (batch, heads, q_len, head_size), (entries, kv_heads, kv_len, _) = query.shape, call.key.shape
    q_rows, kv_rows, page_size = batch * q_len, entries * kv_len, None
    if call.cu_seqlens_q is not None:
        batch, q_len = call.sequences, call.max_seqlen_q
    if call.cu_seqlens_k is not None:
        kv_len = call.max_seqlen_k
    elif call.block_table is not None:
        page_size, kv_len = kv_len, call.key_capacity
    fields = (
        device, query.dtype, features, batch, heads, kv_heads, q_len, kv_len, head_size, call.value.shape[3],
        q_rows, kv_rows, call.scale, call.dropout_p, call.window, page_size,
        None if call.attn_mask is None else _term(call.attn_mask),
        None if call.bias is None else _term(call.bias),
    )  # fmt: skip
    return tuple.__new__(CallSpec, fields)  # twice as quick as its constructor


def _term(tensor: Tensor) -> TermSpec:
    return TermSpec(tuple(tensor.shape), tensor.dtype)


def _option_features(call: Call) -> set[Feature]:
    features = {option.feature for option in OPTIONS.values() if option.feature and call.uses(option.name)}
    if (mods := call.mods) is not None:
        has = {
            Feature.SCORE_MOD: mods.has_score,
            Feature.MASK_MOD: mods.has_mask,
            Feature.BLOCK_MASK: mods.has_blocks,
        }
        features.update(feature for feature, is_present in has.items() if is_present)
    return features


def _shape_features(call: Call) -> set[Feature]:
    mask, batch = call.attn_mask, call.query.shape[0]
    present = {
        Feature.GQA: call.key.shape[1] != call.query.shape[1],
        Feature.VALUE_HEAD_SIZE: call.value.shape[3] != call.query.shape[3],
        Feature.PACKED_QUERIES: call.cu_seqlens_q is not None and call.cache_seqlens is not None,
        Feature.FP8_CACHE: call.key.dtype in FP8_DTYPES,
        Feature.KEY_PADDING: call.has_key_padding,
        Feature.BOOL_MASK: mask is not None and mask.dtype == torch.bool and not call.has_key_padding,
        Feature.BIAS: mask is not None and mask.is_floating_point(),
        Feature.GROUPED_BIAS: any(x is not None and 1 < x.shape[0] < batch for x in (mask, call.bias)),
    }
    return {feature for feature, is_present in present.items() if is_present}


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
    features = {
        Feature.BACKWARD,
        *(GRADIENT_FEATURES.get(name, Feature.SCORE_MOD_GRAD) for name in gradients),
    }
    if call.return_lse:
        features.add(Feature.LSE_GRAD)
    if call.deterministic:
        features.add(Feature.DETERMINISTIC)
    return features
