import os

import pytest


def pytest_configure(config):
    # pytest-xdist declares this too, but the tests also run without it.
    config.addinivalue_line("markers", "xdist_group(name): tests that should share a process")


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """Triton's interpreter patches triton.language for a launch, and again at each call of a helper in it.

    The repeats change nothing, and take 40% of the time (Triton 3.6).
    """
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    try:
        import triton.language as tl
        from triton.runtime.interpreter import _patch_lang as patch
    except ImportError:
        return

    def patch_once(function):
        is_launched = not tl.core.is_builtin(tl.load)
        return None if is_launched and function.__globals__.get("tl") is tl else patch(function)

    monkeypatch.setattr("triton.runtime.interpreter._patch_lang", patch_once)
