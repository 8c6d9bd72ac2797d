"""What the ROCm builds need beyond the cases that every build runs."""

from dataclasses import replace

import pytest
import torch

import attnx
from attnx._routing import registry
from attnx._tools.conformance import Case, MismatchError, build, check_problem
from attnx.backends.flash import rocm
from tests.backends.flash.builds import BUILDS, admit_despite_faults, running
from tests.backends.flash.stand_ins.flash2 import ComposableKernel

CPU = torch.device("cpu")


@pytest.mark.parametrize(("key", "keys"), [("ck", 2049), ("triton-2.7", 1025)])
def test_a_refused_backward_would_have_taken_quadratic_memory(key, keys, tmp_path, monkeypatch):
    problem = build(Case("", batch=1, heads=1, q_len=3, kv_len=keys, deterministic=key == "ck"), CPU)
    with running(BUILDS[key], tmp_path):
        admit_despite_faults(problem, BUILDS[key].backend, monkeypatch)
        out, _ = problem.with_leaves().run(BUILDS[key].backend)
        with pytest.raises(AssertionError, match="quadratic memory"):
            out.sum().backward()


@pytest.mark.parametrize("case", [Case("dense"), Case("packed", "packed", q_lengths=(41, 20))])
def test_ck_gets_a_copy_of_a_view_that_it_cannot_address(case, tmp_path, monkeypatch):
    # 16 KiB stands for 2 GiB: a sequence has 10 KiB, and spans three times that as a slice.
    monkeypatch.setattr(rocm, "_INT32", 2**14)
    monkeypatch.setattr(ComposableKernel, "offset_limit", 2**14)
    with running(BUILDS["ck"], tmp_path):
        check_problem(build(replace(case, layout="sliced", d_out_layout="sliced"), CPU), "flash.ck")


def test_a_refused_float16_backward_would_have_been_nan_for_low_scores(tmp_path, monkeypatch):
    def with_low_scores(keys):
        problem = build(Case("", dtype=torch.float16, kv_len=keys, spread=0.1), CPU)
        return problem.changed(query=problem.arguments["query"] + 1, key=problem.arguments["key"] - 2)

    with running(BUILDS["triton-2.8"], tmp_path):
        check_problem(with_low_scores(64), "flash.amd_triton")
        admit_despite_faults(with_low_scores(41), "flash.amd_triton", monkeypatch)
        with pytest.raises(MismatchError, match="d_query"):
            check_problem(with_low_scores(41), "flash.amd_triton")


def test_ck_refuses_dropout_on_another_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(rocm, "_is_on_default_stream", lambda _: False)
    with running(BUILDS["ck"], tmp_path):
        check_problem(build(Case(""), CPU), "flash.ck")
        with pytest.raises(attnx.UnsupportedError, match=r"dropout_p=0\.25 only on the default stream"):
            build(Case("", dropout_p=0.25), CPU).run("flash.ck")


def test_the_triton_build_declares_that_each_length_costs_a_compilation(tmp_path):
    backend = registry.backends()["flash.amd_triton"]
    with running(BUILDS["triton-2.8"], tmp_path):
        for length in (5, 6):
            build(Case("", q_len=length), CPU).run(backend.name)
        assert backend.capabilities.builds_per_shape == (len(backend.library.stand_in.compiled_lengths) == 2)
