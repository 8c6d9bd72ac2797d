"""What the cases with score and mask functions need besides the comparison with the reference."""

import pytest
import torch

import attnx
from attnx._tools.conformance import CASES, Case, build, check
from attnx._tools.conformance.functions import same_document
from tests.conformance.support import DEVICE, OWN_KERNELS, case_parameters, skip_if_refused
from tests.conformance.untraced import assert_reference_follows_functions

WITH_FUNCTIONS = [
    x for x in CASES if (x.score_mod or x.mask_mod or x.blocks or x.return_max) and not x.derivative
]


@pytest.mark.parametrize("case", WITH_FUNCTIONS, ids=lambda case: case.name)
def test_the_reference_follows_the_functions_themselves(case):
    assert_reference_follows_functions(build(case.sized_for(DEVICE), torch.device("cpu")))


@pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning")
def test_dropout_is_routed_with_a_mask_function_and_no_score_function():
    check(Case("", batch=1, heads=1, q_len=19, mask_mod=same_document, dropout_p=0.25), None, DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", OWN_KERNELS)
@pytest.mark.parametrize("case", case_parameters([case for case in WITH_FUNCTIONS if case.deterministic]))
def test_the_gradients_of_captured_tensors_repeat_bitwise(case, backend):
    problem = build(case, DEVICE).with_leaves()
    skip_if_refused(problem, backend)
    leaves = [problem.arguments[name] for name in problem.gradients]
    first, *others = (torch.autograd.grad(problem.run(backend)[0].square().sum(), leaves) for _ in range(8))
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.parametrize("backend", [name for name in OWN_KERNELS if name != "triton.short"])
def test_nan_in_one_packed_sequence_stays_out_of_a_captured_gradient_for_the_next(backend):
    query, key, value = torch.randn(3, 30, 1, 64, dtype=torch.float16, device=DEVICE)
    starts, gate = torch.tensor([0, 10, 30], dtype=torch.int32, device=DEVICE), torch.randn(30, device=DEVICE)
    leaves = [
        x.requires_grad_() for x in (gate, query, key, value.index_fill(0, starts[:1].long(), torch.nan))
    ]

    def forgetting(score, b, h, i, j):
        return score + gate[starts[b] + i] - gate[starts[b] + j]

    out = attnx.varlen_attention(*leaves[1:], starts, starts, 20, 20, score_mod=forgetting, backend=backend)
    d_gate = torch.autograd.grad(out, leaves, torch.randn_like(out))[0]
    assert d_gate.isnan().tolist() == [True] * 10 + [False] * 20
