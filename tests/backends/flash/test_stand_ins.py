"""The adapters, held to the formula over stand-ins for their libraries."""

import functools

import pytest
import torch

from attnx._routing import registry
from attnx._tools.conformance import CASES, MismatchError, build, check_problem
from tests.backends.flash.builds import BUILDS, admit_despite_faults, running
from tests.backends.flash.cases import EDGE_CASES, SPLIT_CASES

CPU = torch.device("cpu")
BY_NAME = {case.name: case for case in (*CASES, *EDGE_CASES, *SPLIT_CASES)}


@functools.cache
def problem(name):
    return build(BY_NAME[name], CPU)


def admitted(key):
    stand_in = BUILDS[key]
    backend, assume = registry.backends()[stand_in.backend], {stand_in.backend: stand_in.version}
    names = [case.name for case in (*CASES, *EDGE_CASES)]
    if key == "fa3-custom-ops":  # it differs from "fa3" only in the names of some parameters
        names = ["causal", "window-3-5", "softcap-64", "packed-window", "paged-16"]
    specs = {name: problem(name).spec(stand_in.backend, stand_in.device) for name in names}
    return [name for name, spec in specs.items() if not registry.refusals(backend, spec, assume)]


@pytest.mark.parametrize(("key", "name"), [(key, name) for key in BUILDS for name in admitted(key)])
def test_case(key, name, tmp_path):
    with running(BUILDS[key], tmp_path):
        check_problem(problem(name), BUILDS[key].backend)


@pytest.mark.parametrize("name", [case.name for case in SPLIT_CASES])
def test_fa4_splits_the_keys_to_decode_on_sm_90(name, tmp_path):
    with running(BUILDS["fa4"], tmp_path):
        check_problem(problem(name), "flash.fa4")
        batches = registry.backends()["flash.fa4"].library.stand_in.batches
    assert batches == [8 * len(problem(name).arguments["query"])]


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("cuda", "window-past-the-keys-far"),
        ("ck", "softcap-64"),
        ("triton-2.7", "alibi-64"),
        ("triton-2.8", "window-causal"),
        ("triton-2.8", "empty-rows-lse"),
        ("fa3", "cache-1"),
        ("fa4", "paged-128"),
    ],
)
def test_a_refused_call_would_have_been_wrong(key, name, tmp_path, monkeypatch):
    with running(BUILDS[key], tmp_path):
        admit_despite_faults(problem(name), BUILDS[key].backend, monkeypatch)
        with pytest.raises(MismatchError):
            check_problem(problem(name), BUILDS[key].backend)
