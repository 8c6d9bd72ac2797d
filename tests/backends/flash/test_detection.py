"""Each build is told from the others, and a broken one is skipped."""

import importlib.util
import random

import pytest

from attnx._core.device import find_device
from attnx._routing import registry
from tests.backends.flash.builds import BUILDS, flash2_files, flash3_files, flash4_files, installed, interface

pytestmark = pytest.mark.skipif(
    any(map(importlib.util.find_spec, ("flash_attn", "flash_attn_3"))),
    reason="a real build would be found too",
)

CUDA, TRITON = BUILDS["cuda"].files, BUILDS["triton-2.8"].files
CARDS = {"flash.ck": "gfx942", "flash.amd_triton": "gfx942"}


def state(name):
    return registry.installation(registry.backends()[name], find_device(CARDS.get(name, "sm_90")))


@pytest.mark.parametrize(
    ("files", "is_rocm", "expected"),
    [
        ({}, False, {}),
        (CUDA, False, {"flash.fa2": "2.8.3.post2"}),
        (CUDA, True, {"flash.ck": "2.8.3.post2"}),
        (TRITON, True, {"flash.amd_triton": "2.8.3"}),
        (flash4_files(), False, {"flash.fa4": "4.0.0b43"}),
        ({**CUDA, **flash4_files()}, False, {"flash.fa2": "2.8.3.post2", "flash.fa4": "4.0.0b43"}),
        (
            {**CUDA, "flash_attn/cute/interface.py": interface("flash4.CopyInFlash2")},
            False,
            {"flash.fa2": "2.8.3.post2"},
        ),
        (flash3_files("flash3.Released"), False, {"flash.fa3": "3.0.0b1"}),
        (
            flash3_files("flash3.WithCustomOps", "flash_attn_3/flash_attn_interface.py"),
            False,
            {"flash.fa3": "3.0.0b1"},
        ),
    ],
)
def test_only_the_installed_builds_are_found(files, is_rocm, expected, tmp_path):
    with installed(files, tmp_path, is_rocm=is_rocm):
        states = {name: state(name) for name in registry.members("flash")}
    assert {name: x.version for name, x in states.items() if x.problem is None} == expected
    assert not any("fails to load" in str(x.problem) for x in states.values())


BROKEN = flash2_files("2.8.3", "raise ImportError('undefined symbol: _ZN3c105Error')")
NO_EXTENSION = flash2_files("2.8.3", "import flash_attn_2_cuda")
ON_NEW_TRITON = flash2_files("2.8.3", "raise ValueError('key contains names that are not kernel arguments')")
NO_BACKWARD = {"flash_attn_config.py": "CONFIG = {'build_flags': {'FLASHATTENTION_DISABLE_BACKWARD': True}}"}
OLD_FLASH_3 = {"flash_attn_interface.py": "def _flash_attn_forward(q, k, v, softmax_scale, causal): ..."}


@pytest.mark.parametrize(
    ("files", "name", "words"),
    [
        (BROKEN, "flash.fa2", "undefined symbol: _ZN3c105Error"),
        ({**BROKEN, **flash4_files()}, "flash.fa4", "undefined symbol"),
        (NO_EXTENSION, "flash.fa2", "flash_attn_2_cuda"),
        (NO_EXTENSION, "flash.amd_triton", "FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE"),
        (
            ON_NEW_TRITON,
            "flash.amd_triton",
            "on Triton 3.9 or later; unset FLASH_ATTENTION_TRITON_AMD_ENABLE",
        ),
        (TRITON, "flash.ck", "AMD Triton build"),
        ({**CUDA, **flash4_files("flash4.CopyInFlash2")}, "flash.fa4", "--force-reinstall"),
        ({**flash3_files("flash3.WithCustomOps"), **NO_BACKWARD}, "flash.fa3", "without BACKWARD"),
        ({**flash3_files("flash3.Released"), **OLD_FLASH_3}, "flash.fa3", "older"),
    ],
)
def test_an_unusable_build_gives_its_reason(files, name, words, tmp_path):
    with installed(files, tmp_path, is_rocm=name in CARDS):
        assert words in str(state(name).problem)


def test_looking_for_a_build_leaves_pythons_generator_alone(tmp_path):
    before = random.getstate()
    with installed(TRITON, tmp_path, is_rocm=True):
        assert state("flash.amd_triton").problem is None
    assert random.getstate() == before
