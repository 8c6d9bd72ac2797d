"""Whether all is well on one device, what to install, what will run, and the known faults that apply."""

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
from attnx._tools.typical_calls import TypicalRoute, typical_routes
from attnx.backends.flash.adapter import ASK_THE_DOCTOR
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

    @property
    def is_absent(self) -> bool:
        """Whether its library is simply not there, as opposed to broken or too old."""
        return self.remedy in (ASK_THE_DOCTOR, registry.INSTALL_IT)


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
    troubles: list[str]  # none if all is well
    calls: list[TypicalRoute]
    calls_after_install: list[TypicalRoute]  # none if there is nothing to install

    @property
    def install_is_optional(self) -> bool:
        """Whether the advised build would take no common call."""
        name = self.install and self.install.backend
        return not any(call.is_common and call.backend == name for call in self.calls_after_install)

    def to_dict(self) -> dict[str, object]:
        install = self.install and {**self.install._asdict(), "is_optional": self.install_is_optional}
        return {**asdict(self), "install": install}

    def __str__(self) -> str:
        rows = [
            [x.name, x.version or "-", _wrapped(x.problem or "ready", _WIDTH - 36)] for x in self.backends
        ]
        parts = [
            self._state(),
            self._what_to_install(),
            self._what_runs(),
            format_table(["backend", "version", "state"], rows),
            self._faults(),
            f"attnx {self.attnx}, torch {self.torch}. `attnx verify` checks this machine against float64.",
        ]
        return "\n\n".join(filter(None, parts))

    def _state(self) -> str:
        is_named = _is_only_named(self.device)
        where = f"{self.device}, which is only named" if is_named else str(self.device)
        if self.troubles:
            return "\n".join([f"Not all is well on {where}:", *map(_bullet, self.troubles)])
        lines = [f"All {'would be' if is_named else 'is'} well on {where}."]
        if self.torch_advice:
            lines.append(self.torch_advice)
        if self.install_is_optional:
            lines.append(f"Nothing {'else ' if self.torch_advice else ''}needs installing.")
        return "\n".join(map(_wrapped, lines))

    def _what_to_install(self) -> str:
        first = [_wrapped(self.torch_advice)] if self.troubles and self.torch_advice else []
        if self.install is None:
            return "".join(first)
        urge = "Optional" if self.install_is_optional else "Recommended"
        heading = _wrapped(f"{urge}, {self.install.backend}: {self.install.why}.")
        return "\n".join([*first, heading, *(f"    {command}" for command in self.install.commands)])

    def _what_runs(self) -> str:
        header, rows = ["typical call", "runs on"], [[x.call, x.outcome] for x in self.calls]
        if self.install is not None and self.calls_after_install != self.calls:
            header.append(f"with {self.install.backend}")
            for row, after in zip(rows, self.calls_after_install, strict=True):
                row.append(after.outcome)
        return format_table(header, rows)

    def _faults(self) -> str:
        """The faults that move a call to another backend. A cured one changes nothing for the user."""
        lines = []
        for backend in (x for x in self.backends if x.problem is None):
            problems = [fault.problem for fault in backend.faults if not fault.cure]
            if problems and registry.family(backend.name) == "sdpa":  # which no other install would mend
                problems = [f"{len(problems)} of torch's own"]
            lines += [_bullet(f"{backend.name}: {problem}") for problem in problems]
        if not lines:
            return ""
        heading = "Known faults here. attnx sends the calls that could meet one to another backend:"
        return "\n".join([heading, *lines, "--json lists each with its source, and those that attnx cures."])


def diagnose(device: Device, assume: Assumptions | None = None) -> Diagnosis:
    """Examine every backend on the device, taking the versions in `assume` as installed."""
    versions = registry.check_assumptions(assume)
    backends = registry.backends().values()
    states = [_examine(x, device, versions) for x in backends if not x.capabilities.device_refusal(device)]
    calls, advice = typical_routes(device, versions), _missing_build(device, states)
    after_install = typical_routes(device, versions | {advice.backend: advice.version}) if advice else []
    return Diagnosis(
        attnx=VERSION,
        torch=str(torch.__version__),
        device=device,
        backends=states,
        other_devices=[x.name for x in backends if x.capabilities.device_refusal(device)],
        torch_advice=_torch_advice(device),
        install=advice,
        troubles=_backend_troubles(device, states) + _call_troubles(calls),
        calls=calls,
        calls_after_install=after_install,
    )


def _backend_troubles(device: Device, states: list[BackendState]) -> list[str]:
    """What keeps a backend from running, unless that is normal: no flash-attn, or no Triton on a CPU."""
    names: dict[str, list[str]] = {}
    for state in states:
        family = registry.family(state.name)
        is_normal = state.is_absent if family == "flash" else family == "triton" and not device.is_gpu
        if state.problem is not None and not is_normal:
            names.setdefault(f"{state.problem}; {state.remedy}", []).append(state.name)
    return [f"{', '.join(backends)}: {problem}" for problem, backends in names.items()]


def _call_troubles(calls: list[TypicalRoute]) -> list[str]:
    troubles = list(dict.fromkeys(call.error for call in calls if call.error))
    if any(call.is_slow_path for call in calls):
        troubles.append("some calls have no fused kernel, and take a slow path; `attnx explain` says why")
    return troubles


def _is_only_named(device: Device) -> bool:
    if device.kind == "mps":
        return not torch.backends.mps.is_available()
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
    if device.kind == "cpu" and not torch.cuda.is_available():
        return "torch is built for GPUs, but sees none. If the machine has one, check its driver."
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


def _bullet(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)


def _wrapped(text: str, width: int = _WIDTH) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)
