"""Compiles a call's kernels for a card that need not be present, and reports what they use."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

from attnx._device import Device
from attnx.backends.triton.launch import Launcher, compile_kernel
from attnx.backends.triton.tiles import Tiles


class Resources(NamedTuple):
    kernel: str
    tiles: Tiles
    shared_memory: int  # bytes
    registers: int  # for each thread
    spilled: int  # 4-byte words for each thread


class Compiler(Launcher):
    """Stands in for a Launcher: compiles each kernel and runs none, so meta tensors will do."""

    def __init__(self, device: Device, only: tuple[str, ...] = ()) -> None:
        super().__init__(device)
        self.only = only
        self.reports: list[Resources] = []
        self.kernels: list[Any] = []

    def __call__(
        self, kernel: Any, programs: int, tiles: Tiles, arguments: tuple[Any, ...], constants: tuple[Any, ...]
    ) -> None:
        if self.only and kernel.__name__ not in self.only:
            return
        compiled = compile_kernel(kernel, self.device, tiles, arguments, constants)
        used = _amd_registers(compiled) if self.device.kind == "rocm" else _nvidia_registers(compiled)
        tiles = tiles._replace(stages=compiled.metadata.num_stages)
        self.reports.append(Resources(kernel.__name__, tiles, compiled.metadata.shared, *used))
        self.kernels.append(compiled)


def _number_after(label: str, text: str) -> int:
    return int(re.findall(rf"{re.escape(label)}\s*(\d+)", text)[0])


def _amd_registers(compiled: Any) -> tuple[int, int]:
    assembly = compiled.asm["amdgcn"]
    return _number_after(".vgpr_count:", assembly), _number_after(".vgpr_spill_count:", assembly)


def _nvidia_registers(compiled: Any) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return _number_after("REG:", usage), _number_after("STACK:", usage) // 4
