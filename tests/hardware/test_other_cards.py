"""The conformance cases in Ampere's and Ada's code, on a later NVIDIA card.

attnx takes the card for the older one, and so uses that one's routes, tiles and shared memory. Triton lowers
the kernels to the older card's instructions, and only the last step, ptxas, knows the real card.
"""

import concurrent.futures
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from attnx._core.device import find_device, probe
from attnx._routing import registry
from attnx._tools.conformance import CASES, build, check_problem
from tests.conformance.support import DEVICE

pytest.importorskip("triton")

from attnx.backends.triton.runtime import compiler
from attnx.backends.triton.runtime.launch import launcher_for

pytestmark = pytest.mark.gpu

VARIANTS = dict.fromkeys(case.variant for case in CASES if case.dtype != torch.float64)


def forget_the_card():
    probe.cache_clear()
    launcher_for.cache_clear()
    registry.forget_choices()


@pytest.fixture(params=["sm_80", "sm_89"])
def card(request, monkeypatch):
    real, older = probe(DEVICE), find_device(request.param)
    if real.sm <= older.sm:
        pytest.skip(f"needs a later NVIDIA card than {older.arch}")
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", f"sm{older.sm}")
    monkeypatch.setattr(compiler, "gpu_target", mock.Mock(return_value=compiler.gpu_target(real)))
    properties = SimpleNamespace(
        major=older.sm // 10, minor=older.sm % 10, multi_processor_count=real.processors, name=older.family
    )
    forget_the_card()
    with mock.patch("torch.cuda.get_device_properties", return_value=properties):
        found = probe(DEVICE)
    yield found
    concurrent.futures.wait(compiled_kernels())  # some start before they are needed
    forget_the_card()


def compiled_kernels():
    return list(launcher_for(DEVICE)._compiler._kernels.values())


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cases_of_a_variant(variant, card):
    for case in (case for case in CASES if case.variant == variant):
        problem = build(case, DEVICE)
        for backend in (name for name in ("triton.portable", "triton.short") if not problem.refusals(name)):
            try:
                check_problem(problem, backend)
            except Exception as error:
                raise AssertionError(f"{backend} on {case.name}") from error
    kernels = [future.result() for future in compiled_kernels()]
    assert any("mma.sync" in kernel.asm["ptx"] for kernel in kernels)
    assert not any("wgmma" in kernel.asm["ptx"] for kernel in kernels)
    assert max(kernel.metadata.shared for kernel in kernels) <= find_device(card.arch).shared_memory
