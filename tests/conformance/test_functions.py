"""What the cases with score and mask functions need besides the comparison with the reference."""

import pytest
import torch

from attnx._tools.conformance import CASES, Case, build, check
from attnx._tools.conformance.functions import same_document
from tests.conformance.support import DEVICE, OWN_KERNELS, case_parameters, skip_if_refused
from tests.conformance.untraced import assert_reference_follows_functions

WITH_FUNCTIONS = [case for case in CASES if case.score_mod or case.mask_mod or case.blocks or case.return_max]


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
