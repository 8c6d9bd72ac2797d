"""Keys and values reach a library as views, where it can read them so."""

import pytest
import torch

import attnx
from attnx._tools.conformance import Case, build, check_problem
from tests.backends.flash.builds import BUILDS, running
from tests.backends.flash.stand_ins.kernel import Kernel
from tests.conformance.support import assert_right_or_refused

CPU = torch.device("cpu")
EXPANDED = {"heads": (slice(None), slice(1)), "batch": (slice(1),), "both": (slice(1), slice(1))}


@pytest.fixture
def kernels(monkeypatch):
    """Every kernel that a stand-in sets up."""
    seen, check = [], Kernel.__post_init__
    monkeypatch.setattr(Kernel, "__post_init__", lambda kernel: (seen.append(kernel), check(kernel)))
    return seen


def expanded(problem, dims, names=("key", "value")):
    operands = {name: problem.arguments[name] for name in names}
    return problem.changed(**{name: x[EXPANDED[dims]].clone().expand_as(x) for name, x in operands.items()})


def stored_bytes(x):
    return x.untyped_storage().nbytes()


@pytest.mark.parametrize("names", [("key", "value"), ("key",)])
@pytest.mark.parametrize("dims", EXPANDED)
def test_expanded_operands_give_the_right_result(any_build, dims, names):
    backend, device = any_build
    assert_right_or_refused(expanded(build(Case("", q_len=9, kv_len=20), device), dims, names), backend)


@pytest.mark.parametrize("head_size", [64, 60])
@pytest.mark.parametrize(
    ("key", "dims", "trains"),
    [
        *((key, "both", True) for key in ("cuda", "ck", "fa4")),
        *((key, "batch", False) for key in ("cuda", "ck", "fa4", "triton-2.7", "triton-2.8")),
        *((key, "heads", False) for key in BUILDS),
    ],
)
def test_expanded_operands_are_not_copied_out(key, dims, trains, head_size, kernels, tmp_path):
    case = Case("", batch=3, heads=4, q_len=9, head_size=head_size, gradients=("key",) * trains)
    problem = expanded(build(case, CPU), dims)
    with running(BUILDS[key], tmp_path):
        check_problem(problem, BUILDS[key].backend)
    padded_bytes = stored_bytes(problem.arguments["key"]) // head_size * 64
    assert {stored_bytes(x) for kernel in kernels for x in (kernel.k, kernel.v)} == {padded_bytes}


@pytest.mark.parametrize("key", ["cuda", "ck", "fa4"])
def test_packed_self_attention_with_a_window_copies_no_keys(key, kernels, tmp_path):
    rows = torch.randn(30, 2, 64, dtype=torch.bfloat16, requires_grad=True)
    offsets = torch.tensor([0, 12, 30], dtype=torch.int32)
    with running(BUILDS[key], tmp_path):
        options = {"window": (3, 0), "backend": BUILDS[key].backend}
        attnx.varlen_attention(rows, rows, rows, offsets, offsets, 18, 18, **options).sum().backward()
    assert {x.data_ptr() for kernel in kernels for x in (kernel.k, kernel.v)} == {rows.data_ptr()}
