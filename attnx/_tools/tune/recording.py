"""Notes the largest call of each kind, without holding on to its tensors, and makes a like one later."""

import math
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.device import Device
from attnx._core.options import GRADIENT_FEATURES, TRANSFORM_FEATURES
from attnx._core.spec import CallSpec
from attnx._routing import announcing, tuned
from attnx._routing.forcing import forced_names
from attnx.backends.operands import VECTOR_BYTES, without_broadcast

# These are large, and no kernel's work depends on their values.
_REDRAWN = (*OPERAND_FIELDS, "bias")
# A float mask hides keys with such values. In a row of nothing else they would round the scores away.
_HIDING = -1e3


class _TensorSpec(NamedTuple):
    """A tensor without its values."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int  # enough of the storage offset to tell whether the rows are aligned
    dtype: torch.dtype

    def draw(self, generator: torch.Generator, spread: float) -> Tensor:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        storage = torch.empty(self.offset + last + 1, dtype=self.dtype, device=generator.device)
        storage.normal_(0, spread, generator=generator)
        return storage.as_strided(self.shape, self.strides, self.offset)


class _Values(NamedTuple):
    """A tensor's shape, and a copy of its values on the host.

    The copy is on the host because a CUDA graph's warm-up must leave nothing behind in the graph's pool.
    """

    shape: torch.Size
    unexpanded: Tensor


class Sample:
    """One call, as far as its speed depends on it."""

    def __init__(self, call: Call, spec: CallSpec, wanted: frozenset[str]) -> None:
        self.spec, self.wanted, self.device = spec, wanted, call.query.device
        self._fields: dict[str, Any] = call._asdict()
        for name, x in call._asdict().items():
            if isinstance(x, Tensor) and name in _REDRAWN:
                offset = int(x.storage_offset()) % VECTOR_BYTES
                self._fields[name] = _TensorSpec(x.shape, x.stride(), offset, x.dtype)
            elif isinstance(x, Tensor):
                self._fields[name] = _Values(x.shape, without_broadcast(x.detach()).to("cpu", copy=True))

    def make_call(self, generator: torch.Generator) -> Call:
        """The call on new tensors, none of which requires grad."""
        # Scores of unit size, since the gradients of a softmax that is all but one-hot are mostly rounding.
        query_spread = 1 / max(abs(self.spec.scale) * math.sqrt(self.spec.head_size), 1)
        fields = dict(self._fields)
        for name, kept in self._fields.items():
            if isinstance(kept, _TensorSpec):
                fields[name] = kept.draw(generator, query_spread if name == "query" else 1)
            elif isinstance(kept, _Values):
                fields[name] = kept.unexpanded.to(self.device, copy=True).expand(kept.shape)
        if (mask := fields["attn_mask"]) is not None and mask.is_floating_point():
            torch.threshold_(without_broadcast(mask), _HIDING, -torch.inf)
        return Call(**fields)


class Recording:
    """Within its block, collects a sample for each device and kind of call, from every thread."""

    def __init__(self) -> None:
        self.samples: dict[tuple[Device, str], Sample] = {}
        self.forced_calls = 0
        self._lock = threading.Lock()

    def __enter__(self) -> "Recording":
        announcing.observers.append(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        announcing.observers.remove(self._note)

    def _note(self, routed: announcing.RoutedCall) -> None:
        _, spec, _, call, needed = routed
        # A transform's derivatives are not timed, and a capture allows no copy to the host.
        # Two functions may differ in their best backend, and a kind of call does not tell them apart.
        if not TRANSFORM_FEATURES.isdisjoint(spec.features) or call.mods is not None:
            return
        if call.query.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        key, wanted = (spec.device, tuned.kind_of(spec)), _wanted(spec, needed)
        with self._lock:
            known = self.samples.get(key)
            if forced_names(call.forced):
                self.forced_calls += 1
            elif known is None or _weight(spec, wanted) > _weight(known.spec, known.wanted):
                self.samples[key] = Sample(call, spec, wanted)


def _wanted(spec: CallSpec, needed: frozenset[str]) -> frozenset[str]:
    """The gradients with which to time a call.

    A call that is routed for training is timed with a backward, even if this run of it has none.
    """
    terms = (name for name, feature in GRADIENT_FEATURES.items() if feature in spec.features)
    return needed.intersection(terms).union(OPERAND_FIELDS) if spec.trains else frozenset()


def _weight(spec: CallSpec, wanted: frozenset[str]) -> tuple[int, int]:
    return len(wanted), spec.q_rows * spec.kv_len
