import importlib.util

import pytest

from attnx._integrations.transformers import register_name
from attnx._routing import announcing

if importlib.util.find_spec("transformers") is None:
    collect_ignore_glob = ["test_*.py"]

register_name()


@pytest.fixture
def calls():
    """The description of every attnx call that runs during the test."""
    specs = []

    def record(route):
        specs.append(route.spec)

    announcing.observers.append(record)
    yield specs
    announcing.observers.remove(record)
