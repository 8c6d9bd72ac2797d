"""Each class of lengths and head sizes of the short kernels, since every one is other machine code."""

import pytest
import torch

from attnx._tools.conformance import Case, build
from tests.conformance.support import DEVICE, assert_right_or_refused


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "keys"), [(5, 9), (20, 30), (60, 59), (100, 120), (300, 59), (1100, 77)])
@pytest.mark.parametrize(
    ("size", "value_size"), [(16, 16), (24, 24), (64, 32), (80, 80), (128, 128), (160, 160), (256, 256)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_class_of_tiles(dtype, size, value_size, rows, keys):
    sizes = {"q_len": rows, "kv_len": keys, "head_size": size, "value_size": value_size}
    case = Case("", dtype=dtype, mask="B1LS", stretches=False, **sizes)
    assert_right_or_refused(build(case, DEVICE), "triton.short")
