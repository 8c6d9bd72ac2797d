"""Backends that state their own times, so that nothing is timed, and short ways to call them."""

from dataclasses import replace

import torch

import attnx
from attnx import scaled_dot_product_attention as sdpa
from attnx._routing import registry, router, tuned
from attnx.backends.math import MathBackend
from attnx.plugin import Feature, Installation
from tests.calls import routes

X = torch.linspace(-1, 1, 512).view(1, 2, 32, 8)

ran = []


class Fake(MathBackend):
    def __init__(self, name, ms=1.0, without=(), attend=None, **capabilities):
        self.name, self.ms, self.version, self.ranks_before = name, ms, "1.0", "math"
        self.compute = attend or super().attend
        fused = {"fused": True, "linear_memory": True, "features": frozenset(Feature) - set(without)}
        self.capabilities = replace(self.capabilities, **fused | capabilities)

    def probe(self, device):
        return Installation(self.version)

    def attend(self, call):
        ran.append((self, call))
        return self.compute(call)


def add(*arguments, **options):
    attnx.register_backend(backend := Fake(*arguments, **options))
    return backend


def restart():
    """Forget what a new process would not know."""
    tuned._table.__init__()
    router._built_shapes.clear()
    registry.forget_choices()


def route(x=X, **options):
    """The backend of a call, on which its repeat and explain must agree."""
    with routes() as names:
        for _ in range(2):
            sdpa(x, x, x, **options)
    assert names == [attnx.explain(x, x, x, **options).backend] * 2
    return names[0]


def tune(x=X, **options):
    with attnx.tune() as report:
        sdpa(x, x, x, **options)
    return report


def of_length(length):
    return torch.ones(1, 2, length, 8)
