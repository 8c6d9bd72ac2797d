"""The state of every backend on one device, the known faults that apply there, and what to install."""

import textwrap
from dataclasses import asdict, dataclass

import torch
from packaging.version import Version

from attnx._core.backend import Backend
from attnx._core.capabilities import Reason
from attnx._core.device import Device
from attnx._core.text import format_table
from attnx._core.version import VERSION
from attnx._routing import registry
from attnx._routing.registry import Assumptions
from attnx.backends.flash.advice import Advice, Toolchain, advice_for

_WIDTH = 100


@dataclass(frozen=True)
class KnownFault:
    problem: str
    versions: str  # empty for all
    cure: str  # empty if attnx routes around it
    source: str


@dataclass(frozen=True)
class BackendState:
    name: str
    version: str | None
    problem: str | None  # None if it is ready
    remedy: str | None
    faults: list[KnownFault]


@dataclass(frozen=True)
class Diagnosis:
    """All that `attnx doctor` finds out about one device. Prints as a report."""

    attnx: str
    torch: str
    device: Device
    backends: list[BackendState]
    other_devices: list[str]  # the backends that are not made for this one
    torch_advice: str | None
    install: Advice | None

    def to_dict(self) -> dict[str, object]:
        return {**asdict(self), "install": self.install and self.install._asdict()}

    def __str__(self) -> str:
        named = ", which is only named" if _is_only_named(self.device) else ""
        rows = [[x.name, x.version or "-", _wrapped(_state(x), _WIDTH - 36)] for x in self.backends]
        parts = [
            f"attnx {self.attnx}, torch {self.torch}\nDevice: {self.device}{named}",
            format_table(["backend", "version", "state"], rows),
            _wrapped(f"For other devices: {', '.join(self.other_devices)}.") if self.other_devices else "",
            *(_fault_list(backend) for backend in self.backends if backend.faults),
            _wrapped(self.torch_advice or ""),
            self._what_to_install(),
            "`attnx verify` checks every backend against float64 on the machine's own device.",
        ]
        return "\n\n".join(filter(None, parts))

    def _what_to_install(self) -> str:
        if self.install is None:
            return "No flash-attn build needs installing."
        heading = _wrapped(f"Install {self.install.backend}: {self.install.why}.")
        return "\n    ".join([heading, *self.install.commands])


def diagnose(device: Device, assume: Assumptions | None = None) -> Diagnosis:
    """Examine every backend on the device, taking the versions in `assume` as installed."""
    versions = registry.check_assumptions(assume)
    backends = registry.backends().values()
    states = [_examine(x, device, versions) for x in backends if not x.capabilities.device_refusal(device)]
    return Diagnosis(
        attnx=VERSION,
        torch=str(torch.__version__),
        device=device,
        backends=states,
        other_devices=[x.name for x in backends if x.capabilities.device_refusal(device)],
        torch_advice=_torch_advice(device),
        install=_missing_build(device, states),
    )


def _is_only_named(device: Device) -> bool:
    return device.is_gpu and not device.processors


def _examine(backend: Backend, device: Device, assume: Assumptions) -> BackendState:
    version, problem = registry.installation(backend, device, assume)
    is_installed = problem is None
    if is_installed:
        # A limit with no condition on the call, such as too old a version, rules the backend out.
        limits = registry.restrictions(backend, device, assume)
        total = (x for x in limits if not (x.features or x.dtypes or x.when))
        problem = next((Reason(limit.problem, limit.remedy) for limit in total), None)
    # For another card, the faults of a missing build are what one wants to know before installing it.
    faults = [
        KnownFault(fault.problem, fault.versions, fault.cure, fault.source)
        for fault in backend.capabilities.faults
        if (is_installed or _is_only_named(device)) and fault.concerns(device, _parsed(version))
    ]
    obstacle, remedy = (None, None) if problem is None else (problem.problem, problem.remedy)
    return BackendState(backend.name, version, obstacle, remedy, list(dict.fromkeys(faults)))


def _torch_advice(device: Device) -> str | None:
    platform, version = ("ROCm", torch.version.hip) if device.kind == "rocm" else ("CUDA", torch.version.cuda)
    if device.is_gpu and not version:
        return f"This card needs a {platform} build of torch, which also brings Triton. Install that first."
    if device.kind == "cpu" and not (torch.version.cuda or torch.version.hip):
        return "This build of torch sees no GPU. If the machine has one, install a CUDA or ROCm build."
    return None


def _missing_build(device: Device, states: list[BackendState]) -> Advice | None:
    """The advised build, unless it is installed, ready and new enough."""
    triton = next((_parsed(state.version) for state in states if state.name == "triton.portable"), None)
    advice = advice_for(device, Toolchain(Version(torch.__version__), torch.version.cuda, triton))
    if advice is None:
        return None
    state = next(state for state in states if state.name == advice.backend)
    found = _parsed(state.version)
    return None if state.problem is None and found and found >= Version(advice.version) else advice


def _parsed(version: str | None) -> Version | None:
    return registry.parse_version(version) if version else None


def _state(backend: BackendState) -> str:
    # The report itself ends in what to install.
    if backend.problem is None or "attnx doctor" in str(backend.remedy):
        return backend.problem or "ready"
    return f"{backend.problem}; {backend.remedy}"


def _fault_list(backend: BackendState) -> str:
    lines = [f"Known faults of {backend.name} {backend.version or '(any version)'}:"]
    for fault in sorted(backend.faults, key=lambda fault: bool(fault.cure)):
        versions = f" (versions {fault.versions})" if fault.versions else ""
        text = f"- {'cured' if fault.cure else 'avoided'}: {fault.problem}{versions}"
        lines.append(textwrap.fill(text, _WIDTH, subsequent_indent="  "))
        if not fault.cure:
            lines.append(f"  {fault.source}")
    return "\n".join(lines)


def _wrapped(text: str, width: int = _WIDTH) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)
