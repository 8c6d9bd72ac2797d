"""DTensors that are sharded by batch or by heads, where each rank's share is an attention call of its own."""

from typing import Any

from torch import Tensor

from attnx._api.dense import attend_dense, check_dense
from attnx._core.call import Call
from attnx._core.errors import UnsupportedError
from attnx._core.options import OPTIONS
from attnx._runtime.checks import is_sharded

_REMEDY = (
    "Redistribute the tensors to whole sequences, sharded by batch or heads. For a sharded sequence, pass "
    "the slices to attnx.distributed.context_parallel_attention."
)


def attend_sharded(raw: Call, enable_gqa: bool) -> tuple[Tensor, Tensor | None]:
    """Run each rank's share. The other tensors are brought to the query's sharding, as are the results."""
    from torch.distributed.tensor import DTensor

    call, shapes = check_dense(raw, enable_gqa)
    query: Any = call.query
    _check_query(query, shapes.leading, call.dropout_p)
    shards: dict[str, Any] = {
        name: _local_shard(name, x, query)
        for name, x in zip(Call._fields, call, strict=True)
        if isinstance(x, Tensor)
    }
    out, lse = attend_dense(*check_dense(call._replace(**shards), enable_gqa))
    mesh, placements = query.device_mesh, query.placements
    return (
        DTensor.from_local(out, mesh, placements),
        None if lse is None else DTensor.from_local(lse, mesh, placements),
    )


def _check_query(query: Any, leading: tuple[int, ...], dropout_p: float) -> None:
    from torch.distributed.tensor import Replicate, Shard

    is_whole = query.dim() == 4 and tuple(query.shape[:2]) == leading
    if not is_whole or any(p not in (Replicate(), Shard(0), Shard(1)) for p in query.placements):
        raise UnsupportedError(
            f"query is a DTensor of shape {list(query.shape)} with placements {query.placements}, but must "
            f"be a full [B, H, L, D] that is replicated, or sharded by batch or heads. {_REMEDY}"
        )
    for axis, placement in enumerate(query.placements):
        if dropout_p and placement.is_replicate() and query.device_mesh.size(axis) > 1:
            raise UnsupportedError(
                f"query is a DTensor with placements {query.placements}, and each replica would draw its own "
                f"dropout mask. {_REMEDY}"
            )


def _local_shard(name: str, tensor: Any, query: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = query.device_mesh
    if not is_sharded(tensor) and not tensor.requires_grad:
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if not is_sharded(tensor) or tensor.device_mesh != mesh:
        raise UnsupportedError(
            f"{name} must be a DTensor on the query's mesh, or a plain tensor without a gradient. {_REMEDY}"
        )
    placements: list[Any] = []
    gradients: list[Any] = []
    sizes = list(tensor.shape)
    for mesh_axis, cut in enumerate(query.placements):
        axis, ranks = OPTIONS[name].axis("BH"[cut.dim]) if cut.is_shard() else None, mesh.size(mesh_axis)
        if axis is None or -axis > tensor.dim() or (tensor.shape[axis] == 1 and name != "query"):
            placements.append(Replicate())
            gradients.append(Partial() if cut.is_shard() else Replicate())
        elif sizes[axis] % ranks:
            raise UnsupportedError(
                f"{name} has shape {list(tensor.shape)}, and {ranks} ranks cannot share dimension "
                f"{tensor.dim() + axis} evenly. {_REMEDY}"
            )
        else:
            sizes[axis] //= ranks
            placements.append(Shard(tensor.dim() + axis))
            gradients.append(placements[-1])
    if tuple(placements) != tuple(tensor.placements):
        tensor = tensor.redistribute(mesh, placements)
    return tensor.to_local(grad_placements=gradients)
