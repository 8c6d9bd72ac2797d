"""The dropout mask that math, chunked and the Triton kernels share.

torch's generator draws one odd 32-bit key for each query row and each key column of each head. An entry is
kept if the product of its two keys, wrapped to a signed 32-bit integer, reaches a threshold. For a fixed
odd factor that product is a bijection, so the entries of any row or column are independent and uniform.

That costs a kernel one multiplication an entry, in any tile order, and holds no generator state: seeding,
checkpointing, vmap and CUDA graphs act on the draw as on any other torch.randint.
"""

import torch
from torch import Tensor

from attnx._core.call import Call

_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1
_KEYS_FIELD = Call._fields.index("dropout_keys")


def with_dropout_seeds(call: Call) -> Call:
    """The call with its dropout seeds drawn, if it has dropout and no seeds yet."""
    if call.dropout_p == 0 or call.dropout_keys is not None:
        return call
    batch, heads, length, _ = call.query.shape
    keys = draw_seeds((batch, heads, length + call.key.shape[2]), call.query.device)
    # `_replace` takes several times as long.
    return tuple.__new__(Call, (*call[:_KEYS_FIELD], keys, *call[_KEYS_FIELD + 1 :]))


def draw_seeds(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randint(_INT32_MIN, _INT32_MAX, shape, dtype=torch.int32, device=device).bitwise_or_(1)


def keep_threshold(dropout_p: float) -> int:
    return min(_INT32_MIN + round(dropout_p * 2**32), _INT32_MAX)


def keep_scale(dropout_p: float) -> float:
    """What the kept entries are multiplied by."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def kept(row_seeds: Tensor, column_seeds: Tensor, dropout_p: float) -> Tensor:
    """The bool mask [..., rows, columns] of the entries that survive."""
    return row_seeds[..., :, None] * column_seeds[..., None, :] >= keep_threshold(dropout_p)
