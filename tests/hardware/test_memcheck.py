"""compute-sanitizer's memcheck over every kernel, on the conformance cases."""

import ast
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.support import OWN_KERNELS
from tests.test_layout import MODULES, ROOT, decorated

SANITIZER = shutil.which("compute-sanitizer")
CLEAN = "ERROR SUMMARY: 0 errors"
needs_sanitizer = pytest.mark.skipif(SANITIZER is None, reason="needs compute-sanitizer")


def all_kernels():
    """The Triton functions that no other one names. Generated code calls those of scalar_functions."""
    functions = [
        x for name in MODULES if not name.endswith("scalar_functions") for x in decorated(name, ".jit")
    ]
    named = {getattr(x, "id", None) or getattr(x, "attr", None) for y in functions for x in ast.walk(y)}
    return {x.name for x in functions} - named


def under_memcheck(*arguments):
    # Without torch's pool each tensor is an allocation of its own. Mangled names are torch's own kernels.
    command = [SANITIZER, "--tool", "memcheck", "--padding", "512", "--kernel-name-exclude", "kns=_ZN"]
    return subprocess.run(
        [*command, sys.executable, "-m", "tests.hardware.launches", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.gpu
@needs_sanitizer
def test_a_read_past_the_end_is_found():
    assert re.search(r"Invalid __global__ read.*\n.*attend", under_memcheck("fault").stdout)


@pytest.mark.gpu
@needs_sanitizer
def test_no_kernel_reaches_outside_its_tensors():
    shares = min(os.cpu_count(), 16)
    with ThreadPoolExecutor(shares) as threads:
        runs = list(threads.map(lambda share: under_memcheck(share, shares), range(shares)))
    for run in runs:
        assert (run.returncode, CLEAN in run.stdout) == (0, True), run.stdout[-4000:]
    launched = set(re.findall(r"^kernel (\w+)", "".join(run.stdout for run in runs), re.MULTILINE))
    if "triton.hopper" in OWN_KERNELS:  # on other cards some kernels have no use
        assert launched == all_kernels()
