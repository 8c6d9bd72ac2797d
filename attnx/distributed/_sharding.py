"""Cuts any tensor along the sequence, and puts it together again."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attnx._core.errors import InvalidInputError
from attnx._core.scalars import is_integer
from attnx.distributed._agreement import agreement
from attnx.distributed._layout import Layout, LayoutName, check_choice
from attnx.distributed._transport import all_to_all, group_of


def shard(tensor: Tensor, mesh: DeviceMesh, *, dim: int, layout: LayoutName = "contiguous") -> Tensor:
    """This rank's slice of a tensor that every rank holds whole, such as tokens, positions or labels.

    It is a differentiable copy, made without communication. `dim` is the dimension of the sequence.
    """
    group = group_of(mesh)
    dim = _check_arguments(tensor, dim, layout)
    slices = Layout(layout, group.size())
    slices.check_whole(tensor.shape[dim])
    return slices.take(tensor, dim, group.rank())


@torch.compiler.disable
def unshard(tensor: Tensor, mesh: DeviceMesh, *, dim: int, layout: LayoutName = "contiguous") -> Tensor:
    """The whole tensor in its true order, from every rank's slice. All ranks must call it.

    In the backward, a slice receives the sum of all ranks' gradients for it.
    """
    group = group_of(mesh)
    slices = Layout(layout, group.size())
    with agreement(mesh) as facts:
        dim = _check_arguments(tensor, dim, layout)
        slices.check_slice("tensor", tensor.shape[dim])
        trains = tensor.requires_grad and torch.is_grad_enabled()
        facts.update(
            shape=list(tensor.shape), dtype=tensor.dtype, dim=dim, layout=layout, requires_grad=trains
        )
    return slices.join(all_to_all(tensor.expand(slices.ranks, *tensor.shape), group).unbind(), dim)


def _check_arguments(tensor: Any, dim: Any, layout: Any) -> int:
    """Check the arguments of `shard` or `unshard`, and return `dim` counted from the front."""
    check_choice("layout", layout, LayoutName)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a tensor, not {type(tensor).__name__}.")
    if not is_integer(dim) or not -tensor.dim() <= dim < tensor.dim():
        raise InvalidInputError(
            f"dim is {dim!r}, but the tensor has shape {list(tensor.shape)}. Name the sequence's dimension."
        )
    return int(dim) % tensor.dim()
