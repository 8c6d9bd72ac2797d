import pytest

from tests.distributed.checks import CHECKS
from tests.distributed.launch import PASSED, run_group


@pytest.fixture(scope="module", params=[2, 4], ids="{}-ranks".format)
def outcomes(request, tmp_path_factory):
    return run_group(request.param, tmp_path_factory.mktemp("ranks"))


@pytest.mark.xdist_group("ranks")  # or each process would start the groups anew
@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(name, outcomes):
    for rank, outcome in enumerate(outcomes):
        if outcome[name] != PASSED:
            pytest.fail(f"rank {rank}: {outcome[name]}", pytrace=False)
