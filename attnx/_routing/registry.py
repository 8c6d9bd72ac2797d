"""Which backends exist, whether they are installed, and what each has against a call."""

import functools
import importlib
import re
import threading
import warnings
from collections.abc import Callable, Mapping

import torch
from packaging.version import InvalidVersion, Version

from attnx._core.backend import Backend, Installation
from attnx._core.capabilities import Capabilities, Limit, Reason
from attnx._core.device import Device
from attnx._core.errors import InvalidInputError
from attnx._core.spec import CallSpec, dtype_name

ENTRY_POINT_GROUP = "attnx.backends"
INSTALL_IT = "install it"  # the remedy for a library that is assumed to be missing

# Modules of attnx.backends, loaded on first use. Each lists its BACKENDS, and imports no optional package
# until one of them is probed.
_BUILT_IN = ("flash", "triton", "sdpa", "chunked", "math")

# Backend or family name -> the version to take as installed, or None to take it as missing.
Assumptions = Mapping[str, str | None]

_backends: dict[str, Backend] = {}
_plug_ins: list[Backend] = []
_is_loaded = False
_loading = threading.RLock()
change_listeners: list[Callable[[], None]] = []


def backends() -> Mapping[str, Backend]:
    """Every backend by name, present on this machine or not."""
    global _is_loaded
    with _loading:
        if not _is_loaded:
            for module in _BUILT_IN:
                members = importlib.import_module(f"attnx.backends.{module}").BACKENDS
                _backends.update({backend.name: backend for backend in members})
            _is_loaded = True
            _load_entry_points()
    return _backends


def plug_ins() -> tuple[Backend, ...]:
    backends()
    return tuple(_plug_ins)


def _load_entry_points() -> None:
    from importlib import metadata  # slow to import, and not needed before the first call

    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            register_backend(entry_point.load())
        except Exception as error:  # a broken plug-in must not take the other backends with it
            warnings.warn(f"attnx skipped the plug-in {entry_point.value}: {error!r}", stacklevel=2)


def register_backend(backend: Backend | type[Backend]) -> None:
    """Add a backend, given as an instance or a class. It is tried first unless it sets `ranks_before`."""
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if not isinstance(backend, Backend) or not isinstance(
        getattr(backend, "capabilities", None), Capabilities
    ):
        raise InvalidInputError(
            f"{backend!r} is not a backend. Subclass attnx.plugin.Backend, and set `name` and `capabilities`."
        )
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z]\w*(\.\w+)?", name) or name != name.lower():
        raise InvalidInputError(f"A backend is named 'word' or 'family.word', in lower case, not {name!r}.")
    with _loading:
        if name in known_names() or name == "auto":
            raise InvalidInputError(f"The backend name {name!r} is taken. Choose another.")
        if family(name) in _backends:
            raise InvalidInputError(
                f"{family(name)!r} is a backend, so forcing it would select {name!r} too. Rename it."
            )
        if backend.ranks_before is not None:
            members(backend.ranks_before)
        _backends[name] = backend
        _plug_ins.append(backend)
    forget_choices()


def unregister_backend(name: str) -> None:
    with _loading:
        _plug_ins.remove(_backends.pop(name))
    forget_choices()


def forget_choices() -> None:
    """Drop every cached probe and route."""
    _probe.cache_clear()
    _restrictions.cache_clear()
    for listener in change_listeners:
        listener()


def family(name: str) -> str:
    return name.partition(".")[0]


def known_names() -> list[str]:
    return sorted({*backends(), *map(family, backends())})


def members(name: str) -> list[str]:
    """The backends that a backend's or a family's name stands for."""
    found = [member for member in backends() if name in (member, family(member))]
    if not found:
        raise InvalidInputError(f"Unknown backend {name!r}. The known names are {', '.join(known_names())}.")
    return found


def check_assumptions(assume: Assumptions | None) -> dict[str, str | None]:
    """The assumptions by backend, with families spelled out. A backend's own entry beats its family's."""
    if assume is not None and not isinstance(assume, Mapping):
        raise InvalidInputError(f"assume is {assume!r}, but must be a dict such as {{'flash.ck': '2.8.3'}}.")
    checked: dict[str, str | None] = {}
    for name, version in (assume or {}).items():
        if version is not None and parse_version(version) is None:
            raise InvalidInputError(
                f"assume gives {name} the version {version!r}. Give one such as '2.8.3', or None for missing."
            )
        for member in members(name.lower()):
            if member == name.lower() or member not in checked:
                checked[member] = version
    return checked


def installation(backend: Backend, device: Device, assume: Assumptions | None = None) -> Installation:
    """Whether the backend can run on the device at all, and in which version."""
    if problem := backend.capabilities.device_refusal(device):
        return Installation(problem=problem)
    if assume and backend.name in assume:
        version = assume[backend.name]
        return Installation(version, None if version else Reason("assumed to be missing", INSTALL_IT))
    return _probe(backend, device)


@functools.cache
def _probe(backend: Backend, device: Device) -> Installation:
    try:
        return backend.probe(device)
    except Exception as error:  # an extension built for another torch raises ImportError, OSError or worse
        return Installation(problem=Reason(f"is installed but fails to load: {error!r}", "reinstall it"))


def parse_version(version: str) -> Version | None:
    try:
        return Version(version)
    except (InvalidVersion, TypeError):
        return None


@functools.cache
def _restrictions(backend: Backend, device: Device, version: str | None) -> tuple[Limit, ...]:
    # A version that cannot be read is held to the faults of every version.
    return backend.capabilities.restrictions(device, parse_version(version) if version else None)


def triton_refusal(device: Device, dtype: torch.dtype) -> Reason | None:
    """Why a Triton kernel that is no attention cannot run, or None. It needs what `triton.portable` does."""
    backend = backends()["triton.portable"]
    if dtype not in backend.capabilities.dtypes:
        return Reason(f"does not take {dtype_name(dtype)}", "pass backend='torch'")
    if problem := installation(backend, device).problem:
        return problem
    for limit in restrictions(backend, device):
        if limit.when is None and not limit.features and dtype in (limit.dtypes or (dtype,)):
            return Reason(limit.problem, limit.remedy)
    return None


def restrictions(backend: Backend, device: Device, assume: Assumptions | None = None) -> tuple[Limit, ...]:
    """The limits and uncured faults of the installed or assumed version on this device."""
    return _restrictions(backend, device, installation(backend, device, assume).version)


def refusals(backend: Backend, spec: CallSpec, assume: Assumptions | None = None) -> list[Reason]:
    """Everything that the backend has against the call. An empty list means that it takes it."""
    if problem := backend.capabilities.device_refusal(spec.device):
        return [problem]
    reasons = list(backend.capabilities.call_refusals(spec))
    if problem := installation(backend, spec.device, assume).problem:
        return [problem, *reasons]
    limits = restrictions(backend, spec.device, assume)
    return reasons + [limit.reason(spec) for limit in limits if limit.covers(spec)]


def fits(backend: Backend, spec: CallSpec, assume: Assumptions | None = None) -> bool:
    """Whether `refusals` is empty, without importing a library that could not take the call anyway."""
    return not any(backend.capabilities.call_refusals(spec)) and not refusals(backend, spec, assume)
