"""Which build to install for which card."""

from typing import NamedTuple

from attnx._core.device import Device
from attnx.backends.flash.fa2 import TRITON_SWITCH
from attnx.backends.flash.fa4 import OLDEST_VERSION

FLASH_2_VERSION = "2.8.3.post2"
_BUILD_FLASH_2 = f'pip install --no-build-isolation "flash-attn>={FLASH_2_VERSION}"'
_BUILD_TOOLS = "pip install packaging psutil ninja"
# pip would keep or reuse a wheel of another build, and setup.py would download one.
_FROM_SOURCE = "FLASH_ATTENTION_FORCE_BUILD=TRUE"
_ANEW = "--no-cache-dir --force-reinstall --no-deps"


class Advice(NamedTuple):
    backend: str
    version: str  # the oldest that is worth having
    why: str
    commands: tuple[str, ...]


def advice_for(device: Device, cuda_version: str | None) -> Advice | None:
    """The one build that serves the card best, or None if no build runs on it."""
    if device.matches(("sm_90", "sm_1[01]?")):
        extra = "[cu13]" if (cuda_version or "").startswith("13") else ""
        return Advice(
            "flash.fa4",
            OLDEST_VERSION,
            "the fastest build for Hopper and data-centre Blackwell; it needs no compiler",
            (f'pip install "flash-attn-4{extra}>={OLDEST_VERSION}"',),
        )
    if device.matches(("sm_8?", "sm_12?")):
        return Advice(
            "flash.fa2",
            FLASH_2_VERSION,
            "the build with the most features for this card",
            (_BUILD_TOOLS, f"FLASH_ATTN_CUDA_ARCHS={device.sm // 10 * 10} {_BUILD_FLASH_2}"),
        )
    rocm_build = f"BUILD_TARGET=rocm {_FROM_SOURCE} {_BUILD_FLASH_2} {_ANEW}"
    if device.matches(("gfx90a", "gfx942", "gfx950")):
        return Advice(
            "flash.ck",
            FLASH_2_VERSION,
            "the Composable Kernel build has windows and dropout, which the AMD Triton build lacks",
            (f"{_BUILD_TOOLS} einops", f"unset {TRITON_SWITCH}", f"GPU_ARCHS={device.arch} {rocm_build}"),
        )
    if device.matches(("RDNA3*", "RDNA4")):
        return Advice(
            "flash.amd_triton",
            FLASH_2_VERSION,
            "no release builds Composable Kernel for RDNA; the switch must be set at run time too",
            (f"{_BUILD_TOOLS} einops", f"export {TRITON_SWITCH}=TRUE", rocm_build),
        )
    return None
