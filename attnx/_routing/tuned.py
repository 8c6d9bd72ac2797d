"""Finds what `attnx tune` measured for a call."""

import os
import platform
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from attnx._core.backend import Backend
from attnx._core.device import Device
from attnx._core.options import Feature
from attnx._core.spec import CallSpec, dtype_name
from attnx._core.version import VERSION
from attnx._routing import registry, tuning_file
from attnx._routing.ranking import default_order
from attnx._routing.registry import Assumptions
from attnx._routing.tuning_file import Entry, Setup


class Tuned(NamedTuple):
    entry: Entry
    why: str


class _LoadedFile:
    """The tuning file as this process first read it.

    It is not read again: a route that changed unasked could differ between a checkpoint's two runs.
    """

    def __init__(self) -> None:
        self.path: str | None = None
        self.setups: list[Setup] | None = None
        self.warned_of: set[str] = set()


_table = _LoadedFile()
_lock = threading.RLock()


def _bucket(size: int) -> int:
    """The power of two that is nearest by ratio, so that 4000, 4096 and 4097 go together."""
    return 1 << (size * size).bit_length() // 2 if size else 0


def kind_of(spec: CallSpec) -> str:
    """The key of the entry that serves this call and those of nearby sizes."""
    # How many sequences a packed batch holds varies far more than its tokens do.
    count = f"T~{_bucket(spec.q_rows)}" if Feature.PACKED in spec.features else f"B~{_bucket(spec.batch)}"
    words = [
        f"{dtype_name(spec.dtype)} {count} H={spec.heads}/{spec.kv_heads}",
        f"L~{_bucket(spec.q_len)} S~{_bucket(spec.kv_len)} D={spec.head_size}/{spec.value_size}",
        *sorted(feature.value for feature in spec.features),
    ]
    if spec.window is not None:
        words.append("window~" + ",".join("none" if x is None else str(_bucket(x)) for x in spec.window))
    if spec.page_size is not None:
        words.append(f"page={spec.page_size}")
    for name, term in (("attn_mask", spec.attn_mask), ("bias", spec.bias)):
        if term is not None:
            axes = (axis if size > 1 else "1" for axis, size in zip("BHLS", term.shape, strict=True))
            words.append(f"{name}={''.join(axes)}")
    return " ".join(words)


def size_classes(spec: CallSpec) -> tuple[object, ...]:
    """All that `kind_of` reads of a call's sizes, found more quickly. Empty if nothing is tuned."""
    if not (_table.setups if _table.setups is not None else _setups()):
        return ()
    axes = [size > 1 for term in (spec.attn_mask, spec.bias) if term is not None for size in term.shape]
    return *map(_bucket, (spec.batch, spec.q_rows, spec.q_len, spec.kv_len)), spec.page_size, *axes


def shape_of(spec: CallSpec) -> list[int]:
    return [spec.batch, spec.q_len, spec.kv_len, spec.q_rows]


def device_name(device: Device) -> str:
    if device.is_gpu:
        return f"{device.arch} {device.name}, {device.processors} processors"
    return f"{device.kind} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def versions(
    device: Device, backends: Iterable[Backend], assume: Assumptions | None = None
) -> dict[str, str]:
    """The versions of attnx, of torch, and of the libraries behind those backends that are installed."""
    found = {"attnx": VERSION, "torch": str(torch.__version__)}
    for backend in backends:
        version, problem = registry.installation(backend, device, assume)
        if problem is None:
            found[f"backend {backend.name}"] = str(version)
    if "backend sdpa.cudnn" in found:
        found["cudnn"] = str(torch.backends.cudnn.version())
    return found


def find(spec: CallSpec, assume: Assumptions | None = None) -> Tuned | None:
    """The entry for this call, if one was measured with the libraries that could run it now."""
    if not (setups := _setups()):
        return None
    device, kind = device_name(spec.device), kind_of(spec)
    setups = [setup for setup in reversed(setups) if setup["device"] == device and kind in setup["calls"]]
    if not setups:
        return None
    fitting = [backend for backend in registry.backends().values() if registry.fits(backend, spec, assume)]
    present = versions(spec.device, fitting, assume)
    for setup in setups:
        if present.items() <= setup["versions"].items():
            _warn_of_unknown_names(setup, kind)
            return _explained(_by_backend(setup["calls"][kind], spec), {backend.name for backend in fitting})
    if not assume:
        name, version = next(x for x in present.items() if x not in setups[0]["versions"].items())
        _warn_of_file(
            f"The tuning file {_table.path} is stale: {name} is {version}, and was "
            f"{setups[0]['versions'].get(name, 'absent')} when {spec} was tuned. Run `attnx tune` again."
        )
    return None


def _normalized(name: str) -> str:
    return name.strip().lower()


def _by_backend(entry: Entry, spec: CallSpec) -> Entry:
    """The entry with backends' own names, where someone may have written a family or capitals.

    A family stands for its members in their default order, but for those that the entry names themselves.
    """
    backends = default_order(spec)[0]
    named = {_normalized(name) for name in (*entry["order"], *entry["failed"])}

    def members(name: str) -> list[str]:
        name = _normalized(name)
        return [x for x in backends if x == name or (registry.family(x) == name and x not in named)]

    failed = {member: fault for name, fault in entry["failed"].items() for member in members(name)}
    order = dict.fromkeys(x for name in entry["order"] for x in members(name) if x not in failed)
    return {**entry, "order": list(order), "failed": failed}


def _warn_of_unknown_names(setup: Setup, kind: str) -> None:
    entry, known = setup["calls"][kind], registry.known_names()
    for name in (*entry["order"], *entry["failed"]):
        # A plug-in that was timed and has since been removed is no mistake.
        if _normalized(name) not in known and f"backend {name}" not in setup["versions"]:
            _warn_once(
                f"name {name}",
                f"The tuning file {_table.path} names an unknown backend, {name!r}, for {kind!r}. attnx "
                f"passes over it. The known names are {', '.join(known)}.",
            )


def _explained(entry: Entry, fitting: set[str]) -> Tuned | None:
    if fitting.isdisjoint([*entry["order"], *entry["failed"]]):
        return None
    failures = "".join(f"; {name} failed its check" for name in entry["failed"])
    return Tuned(entry, f"tuned on this device ({_table.path}){failures}")


def _setups() -> list[Setup]:
    with _lock:
        if _table.setups is None:
            _table.path, _table.setups = tuning_file.location(), []
            # A file that was asked for by name is missed if it is not there.
            if _table.path is not None and (tuning_file.pinned_name() or os.path.exists(_table.path)):
                try:
                    _table.setups = tuning_file.read(_table.path)
                except tuning_file.UnusableFileError as error:
                    _warn_of_file(str(error))
        return _table.setups


def _warn_of_file(problem: str) -> None:
    _warn_once("file", f"{problem} Until then attnx uses its default order.")


def _warn_once(subject: str, message: str) -> None:
    with _lock:
        if subject not in _table.warned_of:
            _table.warned_of.add(subject)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def follow(path: str, additions: Sequence[Setup]) -> None:
    """Add entries that this process has just measured to those that it routes by."""
    with _lock:
        _table.setups = [*_setups(), *additions]
        _table.path = path
    registry.forget_choices()
