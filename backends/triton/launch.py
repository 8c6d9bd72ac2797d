"""Compiles and launches kernels.

Triton's own launcher compiles anew whenever an integer becomes 1 or a multiple of 16, which lengths do all
the time. Here the signature follows from the arguments' types alone, which also makes a launch cheaper.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from attnx._core.device import Device
from attnx.backends.triton.problem import TERM_VECTOR, AlignedTerm, Operand
from attnx.backends.triton.tiles import Tiles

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
Launch = Callable[..., None]


class _Signature:
    """The types, constants and alignments of a kernel's arguments, in the form that ASTSource takes."""

    def __init__(self, names: list[str], arguments: tuple[Any, ...], constants: tuple[Any, ...]) -> None:
        self.constants: dict[Path, Any] = {(len(arguments) + i,): value for i, value in enumerate(constants)}
        self.attributes: dict[Path, Any] = {}
        self.types = dict.fromkeys(names, "constexpr")
        for i, value in enumerate(arguments):
            self.types[names[i]] = self._type(names[i], value, (i,))

    def _type(self, name: str, value: Any, path: Path) -> Any:
        if value is None:
            self.constants[path] = None
            return "constexpr"
        if isinstance(value, Tensor):
            return "*" + _TYPE_NAMES[value.dtype]
        if isinstance(value, float):
            return "fp32"
        if isinstance(value, int):
            return "i64" if name.endswith("stride") else "i32"
        if not isinstance(value, tuple):
            return triton.runtime.jit.mangle_type(value)  # a tensor descriptor
        if isinstance(value, Operand | AlignedTerm):
            vector = 16 // value.pointer.element_size() if isinstance(value, Operand) else TERM_VECTOR
            for i, multiple in enumerate((16, vector, vector, vector)):
                self.attributes[(*path, i)] = [["tt.divisibility", multiple]]
        fields = value._fields  # type: ignore[attr-defined]
        types = [self._type(field, value[i], (*path, i)) for i, field in enumerate(fields)]
        return collections.namedtuple(type(value).__name__, fields)(*types)


def gpu_target(device: Device) -> GPUTarget:
    if device.kind == "rocm":
        return GPUTarget("hip", device.arch, device.wave_size)
    return GPUTarget("cuda", device.sm, 32)


def fits_on_chip(compiled: Any, device: Device) -> bool:
    columns = getattr(compiled.metadata, "tmem_size", None) or 0
    return compiled.metadata.shared <= device.shared_memory and columns <= _TENSOR_MEMORY_COLUMNS


def compile_kernel(
    kernel: Any, device: Device, tiles: Tiles, arguments: tuple[Any, ...], constants: tuple[Any, ...]
) -> Any:
    """Compile for `device`, which need not be present, with as many of the stages as its memory holds."""
    signature = _Signature(kernel.arg_names, arguments, constants)
    source_type = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source_type  # type: ignore[no-redef]
    source = source_type(kernel, signature.types, signature.constants, signature.attributes)
    options: dict[str, Any] = {"num_warps": tiles.warps, "enable_fp_fusion": True}
    if tiles.registers:
        options["maxnreg"] = tiles.registers
    for stages in range(tiles.stages, 0, -1):
        compiled = triton.compile(source, gpu_target(device), {**options, "num_stages": stages})
        if fits_on_chip(compiled, device):
            break
    return compiled


class Launcher:
    """Runs kernels on one GPU. A kernel's parameters are its run-time arguments, then its constants."""

    takes_addresses = True  # a prepared launch also runs on plain tuples, with integers for tensors

    def __init__(self, device: Device, index: int | None = None) -> None:
        self.device = device
        self.index = index
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, kernel: Any, programs: int, tiles: Tiles, arguments: tuple[Any, ...], constants: tuple[Any, ...]
    ) -> None:
        self.prepare(kernel, programs, tiles, arguments, constants)(*arguments)

    def prepare(
        self, kernel: Any, programs: int, tiles: Tiles, arguments: tuple[Any, ...], constants: tuple[Any, ...]
    ) -> Launch:
        """The launch, as a function of these arguments or of others with the same types."""
        # Each tensor's dtype and each Term's layout follow from the constants, which include the Variant.
        types = [tuple(map(type, x)) if isinstance(x, tuple) else type(x) for x in arguments]
        key = (id(kernel), tiles, constants, *types)
        compiled, index = self._compiled.get(key), self.index
        if compiled is None:
            compiled = compile_kernel(kernel, self.device, tiles, arguments, constants)
            with torch.cuda.device(index):
                compiled[1, 1, 1]  # loads the kernel onto the current device
            self._compiled[key] = compiled
        run = compiled[programs, 1, 1]

        def launch(*arguments: Any) -> None:
            stream = torch._C._cuda_getCurrentRawStream(index)  # type: ignore[arg-type]
            if torch._C._cuda_getDevice() == index:
                run(*arguments, *constants, stream=stream)
            else:
                with torch.cuda.device(index):
                    run(*arguments, *constants, stream=stream)

        return launch


class Interpreter(Launcher):
    """Runs kernels in Triton's interpreter."""

    takes_addresses = False
    _one_at_a_time = threading.Lock()  # the interpreter patches triton.language while it runs

    def prepare(
        self, kernel: Any, programs: int, tiles: Tiles, arguments: tuple[Any, ...], constants: tuple[Any, ...]
    ) -> Launch:
        import numpy

        def launch(*arguments: Any) -> None:
            with self._one_at_a_time, numpy.errstate(all="ignore"), _mended_interpreter():
                kernel[(programs,)](*arguments, *constants)

        return launch


@contextlib.contextmanager
def _mended_interpreter() -> Iterator[None]:
    from triton.runtime import interpreter

    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    builder, splat = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_splat
    scopes: dict[bool, Any] = {}

    def with_scalar_indices(tensor: Any, scope: Any) -> None:
        # Triton 3.6 calls int() on one-element arrays, which numpy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def once_a_launch(function: Any) -> Any:
        # Triton patches the language anew for each nested call, which takes most of the run.
        is_ours = function.__module__.startswith("attnx")
        if is_ours not in scopes:
            scopes[is_ours] = patch_language(function)
        return scopes[is_ours]

    def keeping_bools(self: Any, shape: Any, scalar: Any) -> Any:
        # A comparison's result is labelled with its operands' type, and Triton 3.9 takes no integer mask.
        is_bool = scalar.data.dtype == bool
        return splat(
            self, shape, interpreter.TensorHandle(scalar.data, triton.language.int1) if is_bool else scalar
        )

    interpreter._patch_lang_tensor, interpreter._patch_lang = with_scalar_indices, once_a_launch
    builder.create_splat = keeping_bools
    try:
        yield
    finally:
        interpreter._patch_lang_tensor, interpreter._patch_lang = patch_tensor, patch_language
        builder.create_splat = splat
