"""What a backend can do, as data, and the one place that turns that data into refusals."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from attnx._core.device import Device
from attnx._core.options import TRANSFORM_FEATURES, Feature
from attnx._core.spec import CallSpec, dtype_name

ANOTHER_BACKEND = "let attnx choose the backend"


@dataclass(frozen=True)
class Reason:
    """Why a backend does not take a call."""

    problem: str
    remedy: str = ANOTHER_BACKEND
    source: str = ""

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}" + (f" [{self.source}]" if self.source else "")


@dataclass(frozen=True)
class Limit:
    """Calls that a backend refuses although it offers each of their features.

    It applies where all of its conditions hold; a condition left out always holds. `problem` may name
    fields of the call's description, as in "head size {spec.head_size} is over 128".
    """

    problem: str
    remedy: str = ANOTHER_BACKEND
    features: Set[Feature] = frozenset()  # the call has every one of these
    dtypes: tuple[torch.dtype, ...] = ()
    devices: tuple[str, ...] = ()  # patterns for Device.matches
    versions: str = ""  # a PEP 440 specifier for the backend's library
    when: Callable[[CallSpec], bool] | None = None

    def concerns(self, device: Device, version: Version | None) -> bool:
        """Whether the limit could apply to some call on this device and library version."""
        if self.devices and not device.matches(self.devices):
            return False
        return version is None or SpecifierSet(self.versions).contains(version, prereleases=True)

    def covers(self, spec: CallSpec) -> bool:
        if not self.features <= spec.features or (self.dtypes and spec.dtype not in self.dtypes):
            return False
        return self.when is None or self.when(spec)

    def reason(self, spec: CallSpec) -> Reason:
        return Reason(self.problem.format(spec=spec), self.remedy)


@dataclass(frozen=True, kw_only=True)
class Fault(Limit):
    """A wrong result or a crash of an outside library. It is routed around unless the adapter cures it.

    Its `problem` is printed without a call at hand too, so it names no field of one.
    """

    source: str
    cure: str = ""

    def reason(self, spec: CallSpec) -> Reason:
        return Reason(f"known fault: {self.problem}", self.remedy, self.source)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """A backend's declaration. Routing, explain, the feature table and the conformance cases all read it."""

    devices: tuple[str, ...]  # patterns for Device.matches
    dtypes: tuple[torch.dtype, ...]
    features: Set[Feature]
    max_head_size: int | None = None
    limits: tuple[Limit, ...] = ()
    faults: tuple[Fault, ...] = ()
    fused: bool = True  # False: on a GPU, far slower than a fused kernel
    linear_memory: bool = True
    builds_per_shape: bool = False  # True: each new length costs a compilation

    def __post_init__(self) -> None:
        if Feature.TRANSFORMS in self.features:
            object.__setattr__(self, "features", TRANSFORM_FEATURES.union(self.features))

    def restrictions(self, device: Device, version: Version | None) -> tuple[Limit, ...]:
        """The limits and uncured faults that hold on this device and library version."""
        uncured = (fault for fault in self.faults if not fault.cure)
        return tuple(limit for limit in (*self.limits, *uncured) if limit.concerns(device, version))

    def device_refusal(self, device: Device) -> Reason | None:
        if device.matches(self.devices):
            return None
        return Reason(f"runs on {', '.join(self.devices)}, not on {device.arch}")

    def call_refusals(self, spec: CallSpec) -> Iterator[Reason]:
        """Refusals that depend on neither the device nor the library version."""
        if spec.dtype not in self.dtypes:
            accepted = ", ".join(map(dtype_name, self.dtypes))
            yield Reason(
                f"takes {accepted}, not {dtype_name(spec.dtype)}", f"cast the inputs, or {ANOTHER_BACKEND}"
            )
        largest = max(spec.head_size, spec.value_size)
        if self.max_head_size is not None and largest > self.max_head_size:
            yield Reason(f"head size {largest} is over its limit of {self.max_head_size}")
        for feature in sorted(spec.features - self.features):
            yield Reason(f"does not support {feature.meaning}")
