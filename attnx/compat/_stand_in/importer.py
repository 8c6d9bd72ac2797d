"""Answers imports of `flash_attn` with modules made in memory."""

import importlib
import importlib.util
import pkgutil
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from attnx.backends.flash import package
from attnx.compat import flash_attn as functions

VERSION = "2.8.3"  # with no local part, since callers split it into integers

# Each module of flash_attn -> the module of this folder that has its names, and those names.
_HELPERS = {
    "bert_padding": (
        "padding",
        "index_first_axis index_first_axis_residual index_put_first_axis pad_input rearrange unpad_input "
        "unpad_input_for_concatenated_sequences",
    ),
    "layers.rotary": (
        "rotary",
        "RotaryEmbedding apply_rotary apply_rotary_emb apply_rotary_emb_func apply_rotary_emb_kv_ "
        "apply_rotary_emb_qkv_ apply_rotary_emb_torch rotate_half",
    ),
    "losses.cross_entropy": ("cross_entropy", "CrossEntropyLoss cross_entropy_loss"),
    "modules.mha": (
        "mha",
        "CrossAttention FlashCrossAttention FlashSelfAttention MHA RotaryEmbedding SelfAttention "
        "get_alibi_slopes",
    ),
    "ops.triton.cross_entropy": ("cross_entropy", "cross_entropy_loss"),
    "ops.triton.rotary": ("rotary", "apply_rotary"),
    "utils.generation": ("generation", "InferenceParams"),
}
# The modules that offer the attention functions, and what else each holds.
_INTERFACES: dict[str, dict[str, object]] = {
    "": {"__version__": VERSION},
    "flash_attn_interface": {"USE_TRITON_ROCM": False},
    "modules.mha": {},  # nanotron imports them from here
}
# Kernels of installed builds, which import themselves by their full names.
_LEFT_TO_BUILDS = ("cute", "flash_attn_triton_amd")

_providing = threading.Lock()


def provide_flash_attn() -> None:
    """Make `import flash_attn` give attnx's implementation from now on, in this process alone.

    Call it before the code that imports flash-attn. Calling it again does nothing. attnx goes on routing
    to a build of flash-attn that is installed.
    """
    with _providing:
        if package.is_replaced():
            return
        package.keep_imported_build()
        for name in list(sys.modules):
            if name.partition(".")[0] == package.NAME and not _is_left_to_builds(name):
                del sys.modules[name]
        sys.meta_path.insert(0, _Importer())
        _forget_what_transformers_found()


class _Importer(package.StandIn, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        root, _, inner = name.partition(".")
        if root != package.NAME:
            return None
        if inner in _INTERFACES or any(f"{helper}.".startswith(f"{inner}.") for helper in _HELPERS):
            # All are packages, so that `from module import name` asks here for a name that is missing.
            return ModuleSpec(name, self, origin="attnx's stand-in", is_package=True)
        if _is_left_to_builds(name):
            if "." in inner:
                return None
            if spec := package.installed_spec(name, _installed_folders()):
                return spec
        # An import gets the reason. importlib.util.find_spec, which calls through one frame, wants None.
        if sys._getframe(2).f_code is importlib.util.find_spec.__code__:
            return None
        # Without `name=`, or else Python would put its own message in place of this one.
        raise ModuleNotFoundError(_lacks(name))

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> Any:
            raise AttributeError(_lacks(f"{module.__name__}.{name}"))

        inner = module.__name__.partition(".")[2]
        vars(module).update(_contents(inner), __getattr__=missing, __file__=__file__)
        if not inner:
            importlib.import_module(f"{package.NAME}.flash_attn_interface")
            for name in _LEFT_TO_BUILDS:
                if kernels := sys.modules.get(f"{package.NAME}.{name}"):
                    setattr(module, name, kernels)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """What importlib.metadata asks of a finder."""
        from attnx.compat._stand_in.distribution import Distribution  # importlib.metadata is slow to import

        wanted = getattr(context, "name", None) or package.NAME
        is_on_sys_path = getattr(context, "path", sys.path) is sys.path
        if is_on_sys_path and wanted.lower().replace("-", "_") == package.NAME:
            yield Distribution(VERSION)


def _contents(inner: str) -> dict[str, object]:
    contents: dict[str, object] = {}
    if inner in _INTERFACES:
        contents |= {name: getattr(functions, name) for name in functions.__all__} | _INTERFACES[inner]
    if inner in _HELPERS:
        home, names = _HELPERS[inner]
        source = importlib.import_module(f"{__package__}.{home}")
        contents |= {name: getattr(source, name) for name in names.split()}
    return contents


def _is_left_to_builds(name: str) -> bool:
    return name.partition(".")[2].partition(".")[0] in _LEFT_TO_BUILDS


def _installed_folders() -> list[str]:
    spec = package.installed_spec()
    return list(pkgutil.extend_path(list((spec and spec.submodule_search_locations) or ()), package.NAME))


def _lacks(name: str) -> str:
    return (
        f"attnx's stand-in for flash-attn lacks {name}. It has the attention functions and parts of "
        f"{', '.join(_HELPERS)}. Turn off the model's option that needs it, or install flash-attn and run "
        "without the stand-in."
    )


def _forget_what_transformers_found() -> None:
    """transformers remembers that flash-attn was missing, if it has looked already."""
    if (checks := sys.modules.get("transformers.utils.import_utils")) is None:
        return
    for name, check in list(vars(checks).items()):
        if ("flash_attn" in name or "distribution_mapping" in name) and hasattr(check, "cache_clear"):
            check.cache_clear()
    if hasattr(checks, "PACKAGE_DISTRIBUTION_MAPPING"):  # as in 5.17, which lists the packages on import
        from importlib import metadata

        checks.PACKAGE_DISTRIBUTION_MAPPING[package.NAME] = metadata.packages_distributions().get(
            package.NAME, []
        )
