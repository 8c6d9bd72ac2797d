"""Installs a stand-in as files on the path, and passes the CPU off as its card."""

import contextlib
import importlib
import sys
from dataclasses import dataclass, replace

import pytest
import torch

from attnx._core import device as devices
from attnx._core.device import find_device
from attnx._routing import registry
from attnx._runtime import routes
from attnx.backends import derivatives

_MODULES = ("flash_attn", "flash_attn_interface", "flash_attn_3", "flash_attn_config")


def interface(stand_in):
    """The source of a module that offers a stand-in's attributes, given as "module.Class"."""
    module, name = stand_in.split(".")
    return (
        f"from tests.backends.flash.stand_ins.{module} import {name}\n"
        f"stand_in = {name}()\n"
        "def __getattr__(name): return getattr(stand_in, name)\n"
    )


def distribution(name, version):
    return {f"{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}


def flash2_files(version, source):
    return {
        "flash_attn/__init__.py": f"__version__ = {version!r}\nimport flash_attn.flash_attn_interface\n",
        "flash_attn/flash_attn_interface.py": source,
    }


def flash3_files(stand_in, path="flash_attn_interface.py"):
    return {path: interface(stand_in), **distribution("flash_attn_3", "3.0.0b1")}


def flash4_files(stand_in="flash4.Beta43", version="4.0.0b43"):
    return {
        "flash_attn/cute/__init__.py": "__version__ = '0.0.0'\n",
        "flash_attn/cute/interface.py": interface(stand_in),
        **distribution("flash_attn_4", version),
    }


@dataclass(frozen=True)
class Build:
    backend: str
    version: str
    arch: str
    files: dict[str, str]

    @property
    def device(self):
        return replace(find_device(self.arch), processors=132)


def _flash2(backend, version, arch, stand_in):
    return Build(backend, version, arch, flash2_files(version, interface(f"flash2.{stand_in}")))


BUILDS = {
    "cuda": _flash2("flash.fa2", "2.8.3.post2", "sm_90", "Cuda"),
    "ck": _flash2("flash.ck", "2.8.3", "gfx942", "ComposableKernel"),
    "triton-2.7": _flash2("flash.amd_triton", "2.7.4.post1", "gfx90a", "AmdTriton27"),
    "triton-2.8": _flash2("flash.amd_triton", "2.8.3", "gfx1100", "AmdTriton28"),
    "fa3": Build("flash.fa3", "3.0.0b1", "sm_90", flash3_files("flash3.Released")),
    "fa3-custom-ops": Build("flash.fa3", "3.0.0b1", "sm_90", flash3_files("flash3.WithCustomOps")),
    # A regular package, so that it hides a real flash-attn 2.
    "fa4": Build("flash.fa4", "4.0.0b43", "sm_90", {**flash4_files(), "flash_attn/__init__.py": ""}),
}


def _take_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in _MODULES]
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def installed(files, folder, *, is_rocm=False):
    for path, source in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(source)
    real = _take_modules()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.setattr(torch.version, "hip", "7.0" if is_rocm else None)
            registry.forget_choices()
            yield
    finally:
        _take_modules()
        sys.modules.update(real)
        importlib.invalidate_caches()
        registry.forget_choices()


@contextlib.contextmanager
def running(build, folder):
    device = build.device
    with installed(build.files, folder, is_rocm=device.kind == "rocm"), pytest.MonkeyPatch.context() as patch:
        for module in (devices, routes, derivatives):
            patch.setattr(module, "probe", lambda _: device)
        yield


def admit_despite_faults(refused, name, monkeypatch):
    """Make a backend take a problem that it refuses for a known fault."""
    backend = registry.backends()[name]
    assert any("known fault" in reason.problem for reason in refused.refusals(name))
    capabilities = replace(backend.capabilities, features=refused.spec(name).features, faults=())
    monkeypatch.setattr(backend, "capabilities", capabilities)
    registry.forget_choices()
