import sys
from types import SimpleNamespace

import pytest

import attnx
from attnx._integrations import patch
from attnx._routing import announcing


@pytest.fixture
def exit_handlers(monkeypatch, tmp_path):
    """Lets a command run a script in this process, in an empty folder. Lists what would run at the exit."""
    handlers, observers = [], announcing.observers.copy()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    at_exit = SimpleNamespace(register=handlers.append, unregister=handlers.remove)
    monkeypatch.setattr("attnx._tools.cli.run.atexit", at_exit)
    yield handlers
    announcing.observers[:] = observers
    attnx.unpatch()
    patch.left_to_torch.clear()
