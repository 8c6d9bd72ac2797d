"""How much memory a device has, and whether a workload's tensors fit into it."""

import os

import torch
from torch import Tensor

from attnx._core.errors import InvalidInputError
from attnx._tools.bench.inputs import Inputs

GIB = 2**30


def total_bytes(device: torch.device) -> int | None:
    """The GPU's memory, or else the host's. None on a system that does not tell."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None


def check_fits(inputs: Inputs, device: torch.device, copies: int = 1) -> None:
    """Refuses inputs, given as meta tensors, if so many copies of a step's tensors exceed the memory.

    Waiting for an allocation to fail is not enough: a host grants more than it has, then kills the process.
    """
    tensors = [x for x in vars(inputs).values() if isinstance(x, Tensor)]
    gradients = [x for x in tensors if x.requires_grad]
    needed = copies * sum(x.nbytes for x in (*tensors, *gradients, inputs.d_out))  # the last for the output
    if (total := total_bytes(device)) is not None and needed > total:
        raise InvalidInputError(
            f"The call ({inputs.workload}) needs at least {needed / GIB:,.1f} GiB, but {device} has "
            f"{total / GIB:,.1f} GiB. Give a smaller --shape."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. On a CPU and on MPS, torch raises a plain RuntimeError for that."""
    signs = ("DefaultCPUAllocator", "MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(x in str(error) for x in signs)
