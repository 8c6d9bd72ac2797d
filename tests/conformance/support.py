"""Which backends the conformance tests run on this machine.

ATTNX_TEST_BUILDS describes libraries that were built with only some of their kernels. It holds entries such
as "flash.fa2=bfloat16:33-64,97-128", separated by ";". The backend then refuses every other dtype and size.
"""

import os
from dataclasses import replace

import pytest
import torch

import attnx
from attnx._core.capabilities import Limit
from attnx._core.device import probe
from attnx._core.spec import dtype_name
from attnx._routing import registry
from attnx._tools.conformance import CaseProblem, check, check_problem
from attnx._tools.conformance.checking import derivatives_on

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def partial_build_limit(description):
    """The limit for a description such as "bfloat16,float16:33-64,128"."""
    dtypes, _, sizes = description.partition(":")
    spans = [[int(end) for end in span.split("-")] for span in sizes.split(",")]

    def is_missing(spec):
        has_size = any(span[0] <= max(spec.head_size, spec.value_size) <= span[-1] for span in spans)
        is_built = has_size and dtype_name(spec.dtype) in dtypes.split(",")
        return not is_built and spec.device == probe(DEVICE)  # a card that is only named has whole builds

    return Limit(f"this build has only {description}", when=is_missing)


for _entry in filter(None, os.environ.get("ATTNX_TEST_BUILDS", "").split(";")):
    _name, _, _description = _entry.strip().partition("=")
    _backend = registry.backends()[_name]
    _limits = (*_backend.capabilities.limits, partial_build_limit(_description))
    _backend.capabilities = replace(_backend.capabilities, limits=_limits)
    registry.forget_choices()

PRESENT = [
    name
    for name, backend in registry.backends().items()
    if registry.installation(backend, probe(DEVICE)).problem is None
]
# The unfused backends are the same code on every device, so a GPU's time goes to its own.
BACKENDS = [name for name in PRESENT if DEVICE.type == "cpu" or registry.backends()[name].capabilities.fused]
OWN_KERNELS = [name for name in BACKENDS if registry.family(name) == "triton"]
ROUTES = [pytest.param(None, id="unforced"), *BACKENDS]


def sharing_kernels(case):
    """Under `pytest -n N --dist loadgroup`, keeps cases that compile the same kernels in one process."""
    return pytest.mark.xdist_group(case.variant)


def case_parameters(cases):
    return [pytest.param(case, id=case.name, marks=sharing_kernels(case)) for case in cases]


def skip_if_refused(problem, backend):
    """The declaration decides whether a test applies, and a call that it refuses must raise."""
    if backend is not None and (reasons := problem.refusals(backend)):
        with pytest.raises(attnx.UnsupportedError, match=backend):
            (derivatives_on if problem.derivative else CaseProblem.run)(problem.with_leaves(), backend)
        pytest.skip(f"{backend}: {reasons[0].problem}")


def assert_right_or_refused(problem, backend):
    skip_if_refused(problem, backend)
    check_problem(problem, backend)


def check_with_fresh_plans(case, name, monkeypatch):
    """For a test that has changed how a Triton backend writes its plans."""
    backend = registry.backends()[name]
    monkeypatch.setattr(backend, "passes", type(backend)().passes)
    check(case, name, DEVICE)
