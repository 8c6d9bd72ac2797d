from collections import defaultdict

import pytest

from attnx._routing import registry, router, tuned
from attnx._tools.tune import trial
from tests.tools.tune.support import Fake, add, ran


def stated_ms(function, device, budget):
    function()
    return [ran[-1][0].ms]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """The tuning file. The default order is usual (2 ms), quick (1 ms), math."""
    for variable in ("ATTNX_BACKEND", "ATTNX_STRICT", "ATTNX_TUNING_FILE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(registry, "_backends", {"math": Fake("math", 0.0, linear_memory=False)})
    monkeypatch.setattr(registry, "_plug_ins", [])
    monkeypatch.setattr(router, "_built_shapes", defaultdict(set))
    monkeypatch.setattr(tuned, "_table", tuned._LoadedFile())
    monkeypatch.setattr(trial, "samples_ms", stated_ms)
    add("usual", 2.0)
    add("quick", 1.0)
    yield tmp_path / "attnx" / "tuning.json"
    ran.clear()
    registry.forget_choices()
