"""Compiles a call's kernels for a card that need not be present, and reports what they use."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import torch
import triton

from attnx._core.call import Call
from attnx._core.device import Device
from attnx._core.dropout import with_dropout_seeds
from attnx.backends.triton.runtime.compiler import compile_kernel, fits_on_chip
from attnx.backends.triton.runtime.plan import Launch, Tiles


class Resources(NamedTuple):
    kernel: str
    tiles: Tiles
    fits: bool
    shared_memory: int  # bytes
    registers: int  # for each thread
    spilled: int  # 4-byte words for each thread


def resources_of(launch: Launch, device: Device) -> Resources:
    """Compile a launch's kernel, and say what it uses."""
    compiled = compile_kernel(launch, device)
    used = _amd_registers(compiled) if device.kind == "rocm" else _nvidia_registers(compiled)
    tiles = launch.tiles._replace(stages=compiled.metadata.num_stages)
    return Resources(
        launch.kernel.__name__, tiles, fits_on_chip(compiled, device), compiled.metadata.shared, *used
    )


def sample_call(
    dtype: torch.dtype, head_size: int, queries: int = 1024, keys: int = 1024, **options: Any
) -> Call:
    """A call on meta tensors. An option given as a tuple is the shape of a float32 tensor."""
    query = torch.empty(2, 4, queries, head_size, dtype=dtype, device="meta")
    key = query.new_empty(2, 4, keys, head_size)
    for name, value in options.items():
        options[name] = torch.empty(value, device="meta") if type(value) is tuple else value
    return with_dropout_seeds(Call(query, key, key, 1.0, **options))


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
