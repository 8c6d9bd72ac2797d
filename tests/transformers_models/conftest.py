import importlib.util

import pytest

from attnx import _router
from attnx._transformers import register_name

if importlib.util.find_spec("transformers") is None:
    collect_ignore_glob = ["test_*.py"]

register_name()


@pytest.fixture
def calls():
    """The description of every attnx call that runs during the test."""
    specs = []

    def record(route):
        specs.append(route.spec)

    _router.observers.append(record)
    yield specs
    _router.observers.remove(record)
