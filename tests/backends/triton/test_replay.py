"""From its third run on, a pass of our Triton kernels is played from a tape."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import attnx
from attnx._routing import registry
from attnx._tools.conformance import CASES, build, check_problem
from tests.conformance.support import DEVICE, OWN_KERNELS, case_parameters, skip_if_refused

replay = pytest.importorskip("attnx.backends.triton.replay")

pytestmark = pytest.mark.parametrize("backend", OWN_KERNELS)


@pytest.fixture
def passes(backend):
    both = registry.backends()[backend]._forward_pass, registry.backends()[backend]._backward_pass
    for one in both:
        one.tapes.clear()
    return both


def operands(length=20):
    return torch.randn(3, 1, 2, length, 64, device=DEVICE, dtype=torch.float16).unbind()


@pytest.mark.parametrize("case", case_parameters(CASES[:: 2 if DEVICE.type == "cuda" else 11]))
def test_a_tape_is_right_for_other_values(case, backend, passes, monkeypatch):
    problem, decoy = build(case, DEVICE), build(replace(case, seed=case.seed + 1), DEVICE)
    skip_if_refused(problem, backend)
    for _ in range(2):
        check_problem(decoy, backend)
    assert all(tape is not None for one in passes for tape in one.tapes.values())
    for one in passes:
        monkeypatch.setattr(one, "_function", None)
    check_problem(problem, backend)


def test_a_tape_of_self_attention_takes_three_tensors(backend, passes):
    query, key, value = operands()
    expected = attnx.scaled_dot_product_attention(query, key, value, backend=backend)
    attnx.scaled_dot_product_attention(value, value, value, backend=backend)
    assert torch.equal(attnx.scaled_dot_product_attention(query, key, value, backend=backend), expected)


def test_tapes_hold_no_tensor_and_are_bounded(backend, passes, monkeypatch):
    monkeypatch.setattr(replay, "MOST_TAPES", 3)
    for length in range(17, 22):
        tensors = operands(length)
        outputs = [attnx.scaled_dot_product_attention(*tensors, backend=backend) for _ in range(3)]
    storages = [weakref.ref(x.untyped_storage()) for x in (*tensors, *outputs)]
    del tensors, outputs
    gc.collect()
    assert [storage() for storage in storages] == [None] * 6
    assert 0 < len(passes[0].tapes) <= 3


def test_nothing_is_taped_while_function_modes_are_off(backend, passes):
    with torch._C.DisableTorchFunction():
        for _ in range(2):
            attnx.scaled_dot_product_attention(*operands(), backend=backend)
    assert list(passes[0].tapes.values()) == [None]
