"""The dropout mask that math, chunked and the Triton kernels share.

torch's generator draws one odd 32-bit seed for each row and each column of each head's scores. A call holds
them as `dropout_keys`. An entry is kept if the product of its two seeds, wrapped to a signed 32-bit integer,
reaches a threshold. For a fixed odd factor that product is a bijection, so the entries of any row or column
are independent and uniform.

That costs a kernel one multiplication an entry, in any tile order, and holds no generator state: seeding,
checkpointing, vmap and CUDA graphs act on the draw as on any other torch.randint.
"""

import functools
import threading

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._torch.private import current_device

_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1
_PHILOX_WORDS = 4  # that one step of its counter gives
_BLOCK = 256  # threads, in torch's random kernels
_MOST_IN_ONE_DRAW = 2**28  # torch cuts up a tensor of 2^31 bytes
_reserving = threading.Lock()
_SEEDS_FIELD = Call._fields.index("dropout_keys")


def with_dropout_seeds(call: Call) -> Call:
    """The call with its dropout seeds drawn, if it has dropout and no seeds yet."""
    if call.dropout_p == 0 or call.dropout_keys is not None:
        return call
    batch, heads, length, _ = call.query.shape
    return with_seeds(call, draw_seeds((batch, heads, length + call.key.shape[2]), call.query.device))


def with_seeds(call: Call, seeds: Tensor) -> Call:
    # `_replace` takes several times as long.
    return tuple.__new__(Call, (*call[:_SEEDS_FIELD], seeds, *call[_SEEDS_FIELD + 1 :]))


def draw_seeds(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randint(_INT32_MIN, _INT32_MAX, shape, dtype=torch.int32, device=device).bitwise_or_(1)


def reserve_draw(seeds: Tensor) -> tuple[int, int, int]:
    """Move torch's generator past a draw of these seeds, for a kernel to make instead.

    Returns Philox's seed and counter, and the number of threads that torch would draw in. Where a kernel
    cannot match `draw_seeds`, the seeds are filled in here, and there are no threads.
    """
    index, count = seeds.get_device(), seeds.numel()
    is_known = seeds.is_cuda and torch.version.hip is None and count <= _MOST_IN_ONE_DRAW
    # A CUDA graph reads the generator's state from memory, anew for each replay.
    if not is_known or index != current_device() or torch.cuda.is_current_stream_capturing():
        seeds.random_(_INT32_MIN, _INT32_MAX).bitwise_or_(1)
        return 0, 0, 0
    generator = torch.cuda.default_generators[index]
    threads = min(count + -count % _BLOCK, _resident_threads(index))
    with _reserving:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + -(-count // (2 * threads)) * _PHILOX_WORDS)
    return seed - (seed >> 63 << 64), offset // _PHILOX_WORDS, threads  # the seed as a signed integer


@functools.cache
def _resident_threads(index: int) -> int:
    card = torch.cuda.get_device_properties(index)
    return card.multi_processor_count * (card.max_threads_per_multi_processor // _BLOCK * _BLOCK)


def keep_threshold(dropout_p: float) -> int:
    return min(_INT32_MIN + round(dropout_p * 2**32), _INT32_MAX)


def keep_scale(dropout_p: float) -> float:
    """What the kept entries are multiplied by."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def kept(row_seeds: Tensor, column_seeds: Tensor, dropout_p: float) -> Tensor:
    """The bool mask [..., rows, columns] of the entries that survive."""
    return row_seeds[..., :, None] * column_seeds[..., None, :] >= keep_threshold(dropout_p)
