"""Allocates a plan's buffers and launches its kernels, on a GPU or in Triton's interpreter."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from attnx._core.device import Device, probe
from attnx._torch.private import count_dispatch_modes, current_device, current_stream, empty_on_current_gpu
from attnx.backends.triton.runtime import private
from attnx.backends.triton.runtime.compiler import Compiler
from attnx.backends.triton.runtime.plan import Launch


class Launcher:
    """Runs kernels on one GPU."""

    takes_addresses = True  # a kernel's arguments may be plain tuples, with integers for tensors

    def __init__(self, device: Device, index: int | None = None) -> None:
        self.device = device
        self.index = index

    @functools.cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self.device)

    def allocator(self, like: Tensor) -> Callable[..., Tensor]:
        """A function from a shape, strides and a dtype to a new tensor, as `like` would make it.

        It skips torch's dispatcher where nothing could tell.
        """
        is_plain = type(like) is Tensor and like.is_cuda and not count_dispatch_modes()
        if is_plain and empty_on_current_gpu is not None and current_device() == self.index:
            return empty_on_current_gpu
        return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)

    def null_pointer(self, dtype: torch.dtype) -> Any:
        return (
            0
            if self.takes_addresses
            else torch.empty(1, dtype=dtype, device="cpu" if self.index is None else self.index)
        )

    def start_compiling(self, launches: Sequence[Launch]) -> bool:
        """Begin to compile what `load` will wait for. False if there is nothing new."""
        return self._compiler.start(launches)

    def pointer_to(self, dtype: torch.dtype) -> Callable[[Tensor], Any]:
        """The function that makes a kernel's pointer to `dtype` from a tensor."""
        if self.takes_addresses:
            return Tensor.data_ptr
        return lambda x: x if x.dtype == dtype else x.view(dtype)

    def load(self, launch: Launch) -> Callable[..., None]:
        """The launch as a function of the number of programs and the run-time arguments."""
        compiled, constants, index = self._compiler.wait_for(launch), launch.constants, self.index
        with torch.cuda.device(index):
            compiled[1, 1, 1]  # loads the kernel onto the current device
        private.never_unload(compiled)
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

    def start_compiling(self, launches: Sequence[Launch]) -> bool:
        return False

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
