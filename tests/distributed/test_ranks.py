import pytest

from tests.distributed.checks import CHECKS
from tests.distributed.launch import PASSED, run_group

# With gloo beside NCCL, the ranks compare their calls on the CPU.
GROUPS = [
    *(pytest.param((size, "gloo"), id=f"{size}-ranks") for size in (2, 4)),
    pytest.param((2, "nccl"), id="nccl", marks=pytest.mark.gpu),
    pytest.param((2, "cpu:gloo,cuda:nccl"), id="nccl-and-gloo", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=GROUPS)
def outcomes(request, tmp_path_factory):
    return run_group(*request.param, tmp_path_factory.mktemp("ranks"))


@pytest.mark.xdist_group("ranks")  # or each process would start the groups anew
@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(name, outcomes):
    for rank, outcome in enumerate(outcomes):
        if outcome[name] != PASSED:
            pytest.fail(f"rank {rank}: {outcome[name]}", pytrace=False)
