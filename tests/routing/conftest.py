from collections import defaultdict

import pytest

from attnx._core.device import find_device
from attnx._routing import announcing, registry, router


@pytest.fixture
def own_registry(monkeypatch):
    """A registry that holds math alone, and a router that remembers nothing."""
    for variable in ("ATTNX_BACKEND", "ATTNX_STRICT"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(registry, "_backends", {"math": registry.backends()["math"]})
    monkeypatch.setattr(registry, "_plug_ins", [])
    monkeypatch.setattr(announcing, "_warned", set())
    monkeypatch.setattr(router, "_built_shapes", defaultdict(set))
    registry.forget_choices()
    yield
    registry.forget_choices()


@pytest.fixture
def seeming_gpu(monkeypatch):
    for module in ("_runtime.routes", "backends.derivatives"):
        monkeypatch.setattr(f"attnx.{module}.probe", lambda device: find_device("sm_80"))
