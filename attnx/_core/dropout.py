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
from attnx._core.device import Device
from attnx._torch.private import current_device

_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1
_PHILOX_WORDS = 4  # that one step of its counter gives
# Up to this many elements for each processor, torch draws each in a thread of its own, on every card.
_ONE_FOR_EACH_THREAD = 1024
_KEYS_FIELD = Call._fields.index("dropout_keys")


def with_dropout_seeds(call: Call) -> Call:
    """The call with its dropout seeds drawn, if it has dropout and no seeds yet."""
    if call.dropout_p == 0 or call.dropout_keys is not None:
        return call
    batch, heads, length, _ = call.query.shape
    return with_seeds(call, draw_seeds((batch, heads, length + call.key.shape[2]), call.query.device))


def with_seeds(call: Call, seeds: Tensor) -> Call:
    # `_replace` takes several times as long.
    return tuple.__new__(Call, (*call[:_KEYS_FIELD], seeds, *call[_KEYS_FIELD + 1 :]))


def draw_seeds(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randint(_INT32_MIN, _INT32_MAX, shape, dtype=torch.int32, device=device).bitwise_or_(1)


def reserve_draw(seeds: Tensor, device: Device) -> tuple[int, int]:
    """Move torch's generator past a draw of these seeds, and return the Philox seed and counter for it.

    Where a kernel cannot draw what `draw_seeds` would, they are filled in here, and the counter is -1.
    """
    index = seeds.get_device()
    is_small = device.kind == "cuda" and seeds.numel() <= _ONE_FOR_EACH_THREAD * device.processors
    # A CUDA graph reads the generator's state from memory, anew for each replay.
    if not is_small or index != current_device() or torch.cuda.is_current_stream_capturing():
        seeds.random_(_INT32_MIN, _INT32_MAX).bitwise_or_(1)
        return 0, -1
    generator = torch.cuda.default_generators[index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + _PHILOX_WORDS)
    return seed - (seed >> 63 << 64), offset // _PHILOX_WORDS  # the seed as a signed integer


def keep_threshold(dropout_p: float) -> int:
    return min(_INT32_MIN + round(dropout_p * 2**32), _INT32_MAX)


def keep_scale(dropout_p: float) -> float:
    """What the kept entries are multiplied by."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def kept(row_seeds: Tensor, column_seeds: Tensor, dropout_p: float) -> Tensor:
    """The bool mask [..., rows, columns] of the entries that survive."""
    return row_seeds[..., :, None] * column_seeds[..., None, :] >= keep_threshold(dropout_p)
