"""Compiles and launches kernels.

Triton's own launcher compiles anew whenever an integer becomes 1 or a multiple of 16, which lengths do all
the time. Here the signature follows from the arguments' types alone, which also makes a launch cheaper.
"""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from attnx._core.device import Device, probe
from attnx._torch.private import count_dispatch_modes, current_device, current_stream, empty_on_current_gpu
from attnx.backends.operands import VECTOR_BYTES
from attnx.backends.triton.kernels.arguments import TERM_VECTOR, AlignedTerm, Operand
from attnx.backends.triton.runtime import private
from attnx.backends.triton.runtime.plan import Buffer, Descriptor, Launch, Slot

_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_TENSOR_MEMORY_COLUMNS = 512  # on sm_100, which holds its products there
Path = tuple[int, ...]


def is_record(x: object) -> bool:
    return isinstance(x, tuple) and hasattr(x, "_fields")


class _Signature:
    """The types, constants and alignments of a kernel's arguments, in the form that ASTSource takes."""

    def __init__(self, launch: Launch) -> None:
        names, arguments = launch.kernel.arg_names, launch.arguments
        self.constants: dict[Path, Any] = {(len(arguments) + i,): x for i, x in enumerate(launch.constants)}
        self.attributes: dict[Path, Any] = {}
        self.types = dict.fromkeys(names, "constexpr")
        for i, value in enumerate(arguments):
            self.types[names[i]] = self._type(names[i], value, (i,))

    def _type(self, name: str, value: Any, path: Path) -> Any:
        if value is None:
            self.constants[path] = None
            return "constexpr"
        if isinstance(value, Buffer):
            return "*" + _TYPE_NAMES[value.dtype]
        if isinstance(value, Descriptor):
            return private.descriptor_type(value.block, value.swizzle, value.buffer.dtype)
        if not is_record(value):
            is_float = isinstance(value.example if isinstance(value, Slot) else value, float)
            return "fp32" if is_float else "i64" if name.endswith("stride") else "i32"
        if isinstance(value, Operand | AlignedTerm):
            vector = (
                VECTOR_BYTES // value.pointer.dtype.itemsize if isinstance(value, Operand) else TERM_VECTOR
            )
            for i, multiple in enumerate((VECTOR_BYTES, vector, vector, vector)):
                self.attributes[(*path, i)] = [["tt.divisibility", multiple]]
        types = [self._type(field, value[i], (*path, i)) for i, field in enumerate(value._fields)]
        return collections.namedtuple(type(value).__name__, value._fields)(*types)


def gpu_target(device: Device) -> GPUTarget:
    if device.kind == "rocm":
        return GPUTarget("hip", device.arch, device.wave_size)
    return GPUTarget("cuda", device.sm, 32)


def fits_on_chip(compiled: Any, device: Device) -> bool:
    columns = getattr(compiled.metadata, "tmem_size", None) or 0
    return compiled.metadata.shared <= device.shared_memory and columns <= _TENSOR_MEMORY_COLUMNS


def compile_kernel(launch: Launch, device: Device) -> Any:
    """Compile for `device`, which need not be present, with as many of the stages as its memory holds."""
    signature, tiles = _Signature(launch), launch.tiles
    source = private.kernel_source(launch.kernel, signature.types, signature.constants, signature.attributes)
    options: dict[str, Any] = {"num_warps": tiles.warps, "enable_fp_fusion": True}
    if tiles.registers:
        options["maxnreg"] = tiles.registers
    for stages in range(tiles.stages, 0, -1):
        compiled = triton.compile(source, gpu_target(device), {**options, "num_stages": stages})
        if fits_on_chip(compiled, device):
            break
    return compiled


class Launcher:
    """Runs kernels on one GPU."""

    takes_addresses = True  # a kernel's arguments may be plain tuples, with integers for tensors
    allocate_directly: Any = empty_on_current_gpu

    def __init__(self, device: Device, index: int | None = None) -> None:
        self.device = device
        self.index = index
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def may_allocate_directly(self, like: Tensor) -> bool:
        """Whether `allocate_directly`, which skips torch's dispatcher, gives what `like.new_empty` would."""
        return (
            type(like) is Tensor
            and like.is_cuda
            and current_device() == self.index
            and not count_dispatch_modes()
            and self.allocate_directly is not None
        )

    def pointer_to(self, dtype: torch.dtype) -> Callable[[Tensor], Any]:
        """The function that makes a kernel's pointer to `dtype` from a tensor."""
        if self.takes_addresses:
            return Tensor.data_ptr
        return lambda x: x if x.dtype == dtype else x.view(dtype)

    def load(self, launch: Launch) -> Callable[..., None]:
        """The launch as a function of the number of programs and the run-time arguments."""
        signature, constants, index = _Signature(launch), launch.constants, self.index
        key = (id(launch.kernel), launch.tiles, constants, *signature.types.values(), *signature.attributes)
        if (compiled := self._compiled.get(key)) is None:
            compiled = compile_kernel(launch, self.device)
            with torch.cuda.device(index):
                compiled[1, 1, 1]  # loads the kernel onto the current device
            self._compiled[key] = compiled
        start, handles = private.direct_launcher(compiled) or (None, ())

        def run(programs: int, *arguments: Any) -> None:
            if start is not None and current_device() == index and not private.has_launch_hooks():
                start(programs, 1, 1, current_stream(index), *handles, *arguments, *constants)
            else:
                with torch.cuda.device(index):
                    compiled[programs, 1, 1](*arguments, *constants, stream=current_stream(index))

        return run


class Interpreter(Launcher):
    """Runs kernels in Triton's interpreter."""

    takes_addresses = False
    _one_at_a_time = threading.Lock()  # the interpreter patches triton.language while it runs

    def load(self, launch: Launch) -> Callable[..., None]:
        import numpy

        def run(programs: int, *arguments: Any) -> None:
            with self._one_at_a_time, numpy.errstate(all="ignore"), private.mended_interpreter():
                launch.kernel[(programs,)](*arguments, *launch.constants)

        return run


@functools.cache
def launcher_for(device: torch.device) -> Launcher:
    if triton.knobs.runtime.interpret:
        return Interpreter(probe(torch.device("cpu")))
    return Launcher(probe(device), device.index)
