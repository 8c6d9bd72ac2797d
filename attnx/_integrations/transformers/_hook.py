"""Makes transformers accept the name "attnx", without importing it or changing any other model."""

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from attnx._integrations.transformers._name import NAME, is_set_to_attnx

_MODELING_UTILS = "transformers.modeling_utils"
_IMPORTS_ATTNX = "_imports_attnx"


def register_name() -> None:
    """Teach transformers the name now if it is loaded, or else as soon as it is."""
    loaded = sys.modules.get(_MODELING_UTILS)
    if loaded is not None:
        _watch_for_name(loaded)
    elif _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _watch_for_name(modeling_utils: ModuleType) -> None:
    """Wrap the method that every model asks to vet its attention's name, when built and when switched."""
    base: Any = getattr(modeling_utils, "PreTrainedModel", None)
    vet: Any = getattr(base, "get_correct_attn_implementation", None)
    if vet is None or hasattr(vet, "knows_attnx"):
        return

    @functools.wraps(vet)
    def vet_with_attnx(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME:
            from attnx._integrations.transformers._setup import request

            requested_attention = request(model)
        return vet(model, requested_attention, *args, **kwargs)

    vars(vet_with_attnx)["knows_attnx"] = True
    base.get_correct_attn_implementation = vet_with_attnx
    _watch_for_pickles(base)


def _watch_for_pickles(base: Any) -> None:
    """Make a pickled model on attnx work in a new process, where no constructor asks for the name."""
    get_state, set_state = base.__getstate__, base.__setstate__

    def get_state_with_attnx(model: Any) -> dict[str, Any]:
        state = get_state(model)
        # Loading a reference to one of attnx's functions imports attnx.
        return {**state, _IMPORTS_ATTNX: register_name} if is_set_to_attnx(state.get("config")) else state

    def set_state_with_attnx(model: Any, state: dict[str, Any]) -> None:
        set_state(model, {name: value for name, value in state.items() if name != _IMPORTS_ATTNX})
        if is_set_to_attnx(state.get("config")):
            from attnx._integrations.transformers._setup import restore

            restore(model)

    base.__getstate__, base.__setstate__ = get_state_with_attnx, set_state_with_attnx


class _Finder:
    """An import hook that adds a step after transformers' modeling_utils has loaded.

    It leaves finding and loading to the other finders.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODELING_UTILS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _watch_for_name(module)


_finder = _Finder()
