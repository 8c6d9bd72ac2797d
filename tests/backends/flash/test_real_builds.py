"""The adapters' own cases on the builds that are installed. tests/conformance runs the common ones."""

import pytest

from attnx._tools.conformance import build
from tests.backends.flash.cases import EDGE_CASES, SPLIT_CASES
from tests.conformance.support import DEVICE, PRESENT, assert_right_or_refused, case_parameters


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [name for name in PRESENT if name.startswith("flash.")])
@pytest.mark.parametrize("case", case_parameters((*EDGE_CASES, *SPLIT_CASES)))
def test_case(case, backend):
    assert_right_or_refused(build(case, DEVICE), backend)
