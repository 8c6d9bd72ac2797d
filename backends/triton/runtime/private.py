"""Every private or experimental name of Triton that the host's side uses, and the kernels' few.

They are looked up when they are first needed. If one is gone, the backend that needs it counts as unable to
load, with that name as its reason, and calls go to the next one.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton

from attnx._core import mods, scalars

# For each part of attnx, the names that it needs, as "module:attribute".
NEEDED = {
    "compiler": (
        "triton.compiler:ASTSource",
        "triton.compiler:ASTSource.hash",
        "triton.runtime.cache:get_cache_manager",
    ),
    "gluon": (
        "triton.experimental.gluon._runtime:GluonASTSource",
        "triton.experimental.gluon.language._core:builtin",
        "triton.experimental.gluon.language:NVMMASharedLayout",
        "triton.experimental.gluon.nvidia.hopper:TensorDescriptor",
        "triton.runtime.jit:mangle_type",
    ),
    "interpreter": (
        "triton.runtime.interpreter:_patch_lang",
        "triton.runtime.interpreter:_patch_lang_tensor",
        "triton.runtime.interpreter:InterpreterBuilder.create_splat",
        "triton.runtime.interpreter:TensorHandle",
        "triton.runtime.interpreter:interpreter_builder.options.sanitize_overflow",
    ),
}


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def missing_name(*parts: str) -> str | None:
    """The first name that these parts need and the installed Triton lacks."""
    return next((name for part in parts for name in NEEDED[part] if _find(name) is None), None)


def kernel_source(kernel: Any, types: Any, constants: Any, attributes: Any) -> Any:
    """What triton.compile takes for a kernel with a signature that we have worked out ourselves."""
    name = (
        "triton.experimental.gluon._runtime:GluonASTSource"
        if kernel.is_gluon()
        else "triton.compiler:ASTSource"
    )
    source = _find(name)(kernel, types, constants, attributes)
    # Triton's own key for its disk cache misses the records that a kernel uses. It also depends on which
    # kernels the process has hashed before, so that the next process would often compile them again.
    call = f"{kernel.src} {types} {constants} {attributes} {_loaded_code(kernel.fn.__module__)}"
    key = hashlib.sha256(call.encode() + _digest_of_kernel_files()).hexdigest()
    source.hash = functools.partial(str, key)
    return source


@functools.cache
def _loaded_code(module: str) -> str:
    """A digest of the Triton functions and constants that a module can reach, as they were imported.

    The files may have changed since then, and the old code must not be stored under their key.
    """
    digest = hashlib.sha256()
    for name, x in vars(importlib.import_module(module)).items():
        if isinstance(x, triton.language.constexpr):
            digest.update(f"{name} = {x}".encode())
        elif hasattr(x, "src") and (home := x.fn.__module__).startswith("attnx"):
            digest.update((x.src if home == module else _loaded_code(home)).encode())
    return digest.hexdigest()


@functools.cache
def _digest_of_kernel_files() -> bytes:
    """Of the kernels, and of all that they import."""
    package = Path(__file__).parents[1]
    paths = sorted([*package.glob("kernels/*.py"), *package.glob("hopper/*.py")])
    paths += map(Path, (__file__, mods.__file__, scalars.__file__))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def store_in_cache(text: str, name: str) -> str:
    """Write a file into Triton's cache, and return its path, which is the same for the same text."""
    key = hashlib.sha256(text.encode()).hexdigest()
    return _find("triton.runtime.cache:get_cache_manager")(key).put(text, name, binary=False)


class _OnlyInThreads:
    """A value for one of Triton's switches: on in threads of one name, and off in all others."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __bool__(self) -> bool:
        return threading.current_thread().name.startswith(self._prefix)


def omit_line_numbers(thread_prefix: str) -> None:
    """Have these threads compile without the line numbers for profilers, unless the user has chosen.

    They take a sixth of a large kernel's time to compile. Triton has only a switch for the whole process.
    """
    if "TRITON_DISABLE_LINE_INFO" not in os.environ:
        vars(triton.knobs.compilation).setdefault("disable_line_info", _OnlyInThreads(thread_prefix))


def build_driver() -> Any:
    """Triton's driver for the GPU, whose C part is compiled on first use."""
    return triton.runtime.driver.active


def build_launcher(compiled: Any) -> None:
    """Compile the C function that will launch this kernel into Triton's cache, without touching the GPU."""
    if (make := getattr(build_driver(), "launcher_cls", None)) is not None:
        make(compiled.src, compiled.metadata)


def never_unload(compiled: Any) -> None:
    """Later Tritons unload a kernel that Python has let go of, though a CUDA graph may still launch it."""
    if hasattr(compiled, "__del__") and type(compiled).__module__ != __name__:
        compiled.__class__ = _without_finalizer(type(compiled))  # type: ignore[arg-type]


@functools.cache
def _without_finalizer(base: type) -> type:
    return type(base.__name__, (base,), {"__del__": lambda _: None, "__module__": __name__})


def direct_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """The function behind `compiled[grid]`, and its arguments between the stream and the kernel's own.

    It saves several microseconds, and calls no profiler's hooks. None if this Triton has no such thing.
    """
    if not all(hasattr(compiled, name) for name in ("run", "function", "packed_metadata")):
        return None
    run, rest = compiled.run, (compiled.packed_metadata, None, None, None)
    is_known = triton.__version__.startswith("3.6.") and type(run).__name__ == "CudaLauncher"
    if is_known and not (run.global_scratch_size or run.profile_scratch_size):
        # In this release the launcher only adds scratch memory, before it calls its C function.
        return run.launch, (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *rest)
    return run, (compiled.function, *rest)


def has_launch_hooks() -> bool:
    """Whether a profiler wants to hear of each launch. A hook is a chain of functions, a function or None."""
    knobs = triton.knobs.runtime
    enter, leave = getattr(knobs, "launch_enter_hook", None), getattr(knobs, "launch_exit_hook", None)
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def _shared_layout(swizzle: int, dtype: torch.dtype) -> Any:
    return _find("triton.experimental.gluon.language:NVMMASharedLayout")(swizzle, 8 * dtype.itemsize, rank=4)


@functools.cache
def descriptor_type(block: tuple[int, ...], swizzle: int, dtype: torch.dtype) -> str:
    """How a kernel's signature spells a TMA descriptor."""
    x = torch.empty(block, dtype=dtype, device="meta")
    checked = _find("triton.experimental.gluon.nvidia.hopper:TensorDescriptor")
    return _find("triton.runtime.jit:mangle_type")(
        checked.from_tensor(x, list(block), _shared_layout(swizzle, dtype))
    )


@functools.cache
def descriptor_maker(block: tuple[int, ...], swizzle: int, dtype: torch.dtype) -> Callable[..., Any]:
    """A function from a tensor, a shape and strides to a TMA descriptor."""

    class Unchecked(_find("triton.experimental.gluon.nvidia.hopper:TensorDescriptor")):  # type: ignore[misc]
        def __post_init__(self) -> None:
            """Skip the checks, which take longer than a launch. A plan's conditions cover them."""

    return functools.partial(Unchecked, block_shape=list(block), layout=_shared_layout(swizzle, dtype))


def tma_add() -> Callable[..., None]:
    """Gluon's function that adds a block of shared memory to a tensor, through TMA."""
    if (public := _find("triton.experimental.gluon.language.nvidia.hopper:tma.async_atomic_add")) is not None:
        return public

    # Triton 3.6 has the operation, but no function for it.
    @_find("triton.experimental.gluon.language._core:builtin")
    def add_async(descriptor: Any, position: Any, source: Any, _semantic: Any = None) -> None:
        position = _semantic._convert_to_ir_values(position, require_i64=False)
        kind = _find("triton._C.libtriton:ir.DESCRIPTOR_REDUCE_KIND.ADD")
        _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, position, source.handle)

    return add_async


@contextlib.contextmanager
def mended_interpreter() -> Iterator[None]:
    """Work around four faults of Triton's interpreter, for the launches in the block."""
    from triton.runtime import interpreter

    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    builder, splat = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_splat
    scopes: dict[bool, Any] = {}
    options = interpreter.interpreter_builder.options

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
    # Triton tests each integer sum for overflow, which takes half the run, and then ignores the outcome.
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
    try:
        yield
    finally:
        interpreter._patch_lang_tensor, interpreter._patch_lang = patch_tensor, patch_language
        builder.create_splat, interpreter.interpreter_builder.options = splat, options
