"""Compiles kernels, side by side.

Triton's own launcher compiles anew whenever an integer becomes 1 or a multiple of 16, which lengths do all
the time. Here the signature follows from the arguments' types alone, which also makes a launch cheaper.
"""

import collections
import logging
import os
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnx._core.cache import BoundedCache
from attnx._core.device import Device
from attnx._core.spec import dtype_name
from attnx.backends.operands import VECTOR_BYTES
from attnx.backends.triton.kernels.arguments import TERM_VECTOR, AlignedTerm, Operand, Problem, Variant
from attnx.backends.triton.runtime import descriptors, private
from attnx.backends.triton.runtime.plan import Buffer, Descriptor, Launch, Slot, is_record

logger = logging.getLogger("attnx.compile")

_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
_TENSOR_MEMORY_COLUMNS = 512  # on sm_100, which holds its products there
_MOST_THREADS = 8
_MOST_KERNELS = 512  # each holds its intermediate code; an older one comes back from Triton's disk cache
_THREAD_NAME = "attnx-compile"
_WIDE_INTEGERS = ("stride", "wide", "generator_seed", "generator_counter")  # how their names end
Path = tuple[int, ...]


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
            return "fp32" if is_float else "i64" if name.endswith(_WIDE_INTEGERS) else "i32"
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
    # Which product the compiler fuses with a sum depends on the kernel around it. A function could then hide
    # other pairs in the backward than in the forward, or give a score above its row's peak.
    may_fuse = not any(isinstance(x, Variant) and x.has_float_mod for x in launch.constants)
    options: dict[str, Any] = {"num_warps": tiles.warps, "enable_fp_fusion": may_fuse}
    if tiles.registers:
        options["maxnreg"] = tiles.registers
    if device.sm == 90 and triton.knobs.compilation.store_binary_only:
        triton.knobs.compilation.store_binary_only = False  # the PTX has to be checked
    for stages in range(tiles.stages, 0, -1):
        compiled = triton.compile(source, gpu_target(device), options := {**options, "num_stages": stages})
        if fits_on_chip(compiled, device):
            break
    if device.sm == 90 and descriptors.is_at_risk(ptx := compiled.asm["ptx"]):
        mended = private.store_in_cache(descriptors.with_32_bit_sums(ptx), "mended.ptx")
        return triton.compile(source, gpu_target(device), {**options, "ir_override": mended})
    return compiled


def _describe(launch: Launch) -> str:
    problem = launch.arguments[0]
    if not isinstance(problem, Problem):
        return launch.kernel.__name__
    query = problem.query.pointer
    return f"{launch.kernel.__name__} for {dtype_name(query.dtype)} at head size {query.shape[3]}"


class Compiler:
    """Compiles for one GPU in threads of its own, since most of that work lets go of Python's lock.

    A launch always waits for its own kernel, so no result depends on when another is ready.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._kernels: BoundedCache[Hashable, Future[Any]] = BoundedCache(_MOST_KERNELS)
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), _THREAD_NAME)
        private.omit_line_numbers(_THREAD_NAME)
        # Triton builds its driver, and a launcher for each signature, with the C compiler.
        self._driver = self._submit(private.build_driver)

    def start(self, launches: Sequence[Launch]) -> bool:
        """Begin to compile these launches' kernels. False if all had been begun before."""
        new = {key: launch for launch in launches if (key := kernel_key(launch)) not in self._kernels}
        for key, launch in new.items():
            self._future(key, launch)
        return bool(new)

    def wait_for(self, launch: Launch) -> Any:
        """The launch's compiled kernel."""
        future = self._future(key := kernel_key(launch), launch)
        if future.exception() is not None:  # such as a full disk, which may be cured by the next call
            self._kernels.pop(key, None)
        return future.result()

    def _future(self, key: Hashable, launch: Launch) -> Future[Any]:
        if (future := self._kernels.get(key)) is None:
            future = self._kernels.keep(key, self._submit(self._compile, launch))
        return future

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            return self._threads.submit(function, *arguments)
        except RuntimeError:  # once the main thread has ended, Python runs no pool, but other threads go on
            done: Future[Any] = Future()
            done.set_result(function(*arguments))
            return done

    def _compile(self, launch: Launch) -> Any:
        logger.info("compiling %s, unless Triton's cache has it", name := _describe(launch))
        start = time.perf_counter()
        compiled = compile_kernel(launch, self._device)
        if self._driver.exception() is None:  # or else loading the kernel reports it
            private.build_launcher(compiled)
        logger.info("%s is ready after %.1f s", name, time.perf_counter() - start)
        return compiled


def kernel_key(launch: Launch) -> Hashable:
    """All that a launch's kernel is compiled for."""
    signature = _Signature(launch)
    return id(launch.kernel), launch.tiles, launch.constants, *signature.types.values(), *signature.attributes
