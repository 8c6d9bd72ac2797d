"""Every case on every backend present."""

import functools

import pytest
import torch

from attnx._core.device import probe
from attnx._core.options import IMPLIED_FEATURES, Feature
from attnx._routing import registry
from attnx._tools.conformance import CASES, build, check
from tests.conformance.support import BACKENDS, DEVICE, assert_right_or_refused, case_parameters

# No case has these. Dropout cases hold a backend that declares DROPOUT_KEYS to math's mask, and
# tests/runtime/test_derivatives.py runs the other two.
COVERED_ELSEWHERE = {Feature.DROPOUT_KEYS, Feature.HIGHER_DERIVATIVES, Feature.TRANSFORMS}
MAX_GPU_VARIANTS = 119


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", case_parameters(CASES))
def test_case(case, backend):
    assert_right_or_refused(build(case, DEVICE), backend)


@pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning")
@pytest.mark.parametrize("case", case_parameters(CASES if DEVICE.type == "cuda" else CASES[::7]))
def test_unforced(case):
    check(case, None, DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [case for case in CASES if "everything" in case.name or case.out_of_reach], ids=lambda c: c.name
)
def test_chunked_on_a_gpu(case):
    check(case, "chunked", DEVICE)


@functools.cache
def specs():
    return [build(case.sized_for(DEVICE), torch.device("cpu")).spec("math", probe(DEVICE)) for case in CASES]


@pytest.mark.parametrize("name", BACKENDS)
def test_every_declared_feature_is_exercised(name):
    backend = registry.backends()[name]
    exercised = {feature for spec in specs() if registry.fits(backend, spec) for feature in spec.features}
    # What a limit withdraws from every call on this device and version is not on offer here.
    limits = [x for x in registry.restrictions(backend, probe(DEVICE)) if x.when is None and not x.dtypes]
    offered = {
        feature
        for feature in backend.capabilities.features
        if not any(limit.features <= {feature, *IMPLIED_FEATURES.get(feature, ())} for limit in limits)
    }
    assert offered - exercised - COVERED_ELSEWHERE == set()


def test_names_are_unique_and_compilations_bounded():
    assert len({case.name for case in CASES}) == len(CASES)
    assert len({case.variant for case in CASES}) <= MAX_GPU_VARIANTS
