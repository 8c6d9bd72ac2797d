import pytest
import torch

from tests.backends.flash.builds import BUILDS, running
from tests.conformance.support import DEVICE, PRESENT

_REAL = [pytest.param(name, marks=pytest.mark.gpu) for name in PRESENT if name.startswith("flash.")]


@pytest.fixture(params=[*BUILDS, *_REAL])
def any_build(request, tmp_path):
    """A backend's name and its device: each stand-in in turn, then each real build that is installed."""
    if request.param not in BUILDS:
        yield request.param, DEVICE
        return
    with running(BUILDS[request.param], tmp_path):
        yield BUILDS[request.param].backend, torch.device("cpu")
