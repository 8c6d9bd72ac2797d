"""Backends that are made for a test, and the way to see which one runs a call."""

from dataclasses import replace

import torch

import attnx
from attnx._routing import announcing
from attnx.plugin import Feature
from tests.calls import Recorder

X = torch.ones(1, 2, 4, 8)


def add(name, *, before=None, probe=None, without=(), **capabilities):
    """Register a fused backend that does all that math does, less the features in `without`."""
    backend = Recorder()
    backend.name, backend.ranks_before = name, before
    fused = {"fused": True, "linear_memory": True, "features": frozenset(Feature) - set(without)}
    backend.capabilities = replace(backend.capabilities, **fused | capabilities)
    if probe:
        backend.probe = probe
    attnx.register_backend(backend)
    return backend


def route(query=X, passes=1, **options):
    """The backend that runs the call. A repeat, which takes the cached path, and explain must agree."""
    seen = []
    announcing.observers.append(seen.append)
    try:
        for _ in range(2):
            attnx.scaled_dot_product_attention(query, query, query, **options)
    finally:
        announcing.observers.remove(seen.append)
    explained = attnx.explain(query, query, query, **options).backend
    assert [each.backend.name for each in seen] == [explained] * 2 * passes
    return explained
