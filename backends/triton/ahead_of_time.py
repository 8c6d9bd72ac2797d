"""Compiles a call's kernels for a card that need not be present, and reports what they use."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import torch
import triton

from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.device import Device
from attnx._core.dropout import with_dropout_seeds
from attnx.backends.triton.backward import Backward
from attnx.backends.triton.forward import run_forward
from attnx.backends.triton.launch import Launcher, compile_kernel, fits_on_chip
from attnx.backends.triton.planning import Plan
from attnx.backends.triton.tiles import Tiles


class Resources(NamedTuple):
    kernel: str
    tiles: Tiles
    fits: bool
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
        fits = fits_on_chip(compiled, self.device)
        self.reports.append(Resources(kernel.__name__, tiles, fits, compiled.metadata.shared, *used))
        self.kernels.append(compiled)


def sample_call(dtype: torch.dtype, head_size: int, queries: int = 1024, **options: Any) -> Call:
    """A call on meta tensors. An option given as a tuple is the shape of a float32 tensor."""
    query = torch.empty(2, 4, queries, head_size, dtype=dtype, device="meta")
    key = query.new_empty(2, 4, 1024, head_size)
    for name, value in options.items():
        options[name] = torch.empty(value, device="meta") if isinstance(value, tuple) else value
    return with_dropout_seeds(Call(query, key, key, 1.0, **options))


def compile_step(plan: Plan, learned: tuple[str, ...] = (), backward: type[Backward] = Backward) -> None:
    """Take a plan's launcher through the portable forward, and a backward."""
    forward = run_forward(plan, True)
    backward(plan).run(forward, forward.out, None, frozenset((*OPERAND_FIELDS, *learned)))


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
