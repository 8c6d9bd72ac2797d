"""The two ways in which tensors move between ranks, both on torch.distributed."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attnx._core.errors import InvalidInputError

# Waits for a transfer, and gives what came.
Arrival = Callable[[], Sequence[Tensor]]


def group_of(mesh: Any) -> dist.ProcessGroup:
    if not isinstance(mesh, DeviceMesh):
        raise InvalidInputError(
            f"mesh is a {type(mesh).__name__}, but must be a DeviceMesh. Make one with init_device_mesh, or "
            "from a process group with DeviceMesh.from_group."
        )
    if mesh.ndim != 1:
        raise InvalidInputError(
            f"mesh has {mesh.ndim} dimensions, but must have one. Pass the one that splits the sequence, as "
            "in mesh['cp']."
        )
    return mesh.get_group()


class Ring(Protocol):
    """One rank's place in a ring."""

    rank: int
    size: int

    def pass_on(self, tensors: Sequence[Tensor]) -> Arrival:
        """Start to send contiguous tensors to the next rank, and to receive their like from the previous."""


class GroupRing:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def pass_on(self, tensors: Sequence[Tensor]) -> Arrival:
        received = [torch.empty_like(tensor) for tensor in tensors]
        directions = ((dist.isend, tensors, 1), (dist.irecv, received, -1))
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=(self.rank + hop) % self.size)
            for operation, buffers, hop in directions
            for tensor in buffers
        ]
        requests = dist.batch_isend_irecv(operations)

        def arrival() -> Sequence[Tensor]:
            while requests:
                requests.pop().wait()
            operations.clear()  # held until now, so that no tensor is freed while it is being sent
            return received

        return arrival


def all_to_all(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Send `parts[r]` to rank r. Entry r of the result is what rank r sent here. Differentiable."""
    return _AllToAll.apply(parts, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_to_all(gradient, ctx.group), None
