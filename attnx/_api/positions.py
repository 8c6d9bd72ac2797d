"""The standard position biases, in the form that the attention calls take."""

import math
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import accumulator_dtype
from attnx._core.errors import InvalidInputError
from attnx._core.scalars import check_flag, is_integer


def is_traced_size(size: object) -> bool:
    """Whether `size` stands for a size that may differ when a graph runs, and so must not become an int.

    Under torch.jit.trace such a size is an integer tensor of no dimensions. torch.compile shows its own as
    ints, and compiles again when one that was read changes.
    """
    if isinstance(size, Tensor):
        return torch.jit.is_tracing() and size.dim() == 0 and size.dtype == torch.int64
    return isinstance(size, torch.SymInt) and not torch.compiler.is_dynamo_compiling()


def alibi_slopes(heads: int, *, device: torch.device | str | None = None) -> Tensor:
    """ALiBi's slopes for any number of heads, as a float32 [heads] tensor.

    A power of two n gets 2^(-8/n), 2^(-16/n)... Further heads take every other slope of the series for 2n.
    """
    if is_traced_size(heads):
        return _traced_slopes(heads, device)
    if not is_integer(heads) or heads < 1:
        raise InvalidInputError(f"heads is {heads!r}, but must be an integer of at least 1.")
    base = 1 << (int(heads).bit_length() - 1)
    steps = [*range(1, base + 1), *(extra + 0.5 for extra in range(heads - base))]
    return torch.tensor([2 ** (-8 * step / base) for step in steps], dtype=torch.float32, device=device)


def _traced_slopes(heads: int, device: torch.device | str | None) -> Tensor:
    """`alibi_slopes` in tensor operations alone."""
    head = torch.arange(heads, dtype=torch.float32, device=device) + 1
    base = (head[-1] + 0.5).log2().floor().exp2()  # the half keeps a power of two clear of rounding
    return (-8 * torch.where(head <= base, head, head - base - 0.5) / base).exp2()


def t5_relative_bias(table: Tensor, *, bidirectional: bool = True, max_distance: int = 128) -> Tensor:
    """Turn T5's bucket table into a `relative_bias`, differentiably.

    Args:
        table: [buckets, H], the weight of T5's `relative_attention_bias` embedding.
        bidirectional: True for the encoder, False for the decoder.
        max_distance: T5's `relative_attention_max_distance`, from which on all distances share a bucket.

    Returns:
        [H, 2 * max_distance + 1], in float32 at least, so that the gradient reaches the table summed in it.
    """
    if not isinstance(table, Tensor) or table.dim() != 2 or not table.is_floating_point():
        found = f"{table.dtype} {list(table.shape)}" if isinstance(table, Tensor) else type(table).__name__
        raise InvalidInputError(
            f"table is {found}, but must be a float [buckets, H]: the embedding's .weight."
        )
    per_side = table.shape[0] // 2 if check_flag("bidirectional", bidirectional) else table.shape[0]
    is_size = is_integer(max_distance) or is_traced_size(max_distance)
    if per_side < 2 or not is_size or max_distance <= per_side // 2:
        raise InvalidInputError(
            f"The table has {table.shape[0]} buckets and max_distance is {max_distance!r}. Each direction "
            f"needs at least 2 buckets, and max_distance must be an integer above {per_side // 2}. "
            "Pass the model's own relative_attention_max_distance."
        )
    distance = torch.arange(-max_distance, max_distance + 1, device=table.device)
    span = distance.abs() if bidirectional else (-distance).clamp(min=0)
    exact = per_side // 2
    # In float32 and in this order, since T5's bucket edges depend on the rounding.
    log_span = torch.log(span.clamp(min=exact).float() / exact)
    coarse = log_span / _log_ratio(max_distance, exact) * (per_side - exact)
    bucket = torch.where(span < exact, span, (exact + coarse.long()).clamp(max=per_side - 1))
    if bidirectional:
        bucket = bucket + per_side * (distance > 0)
    # A masked sum rather than indexing, whose backward adds with atomics and so is not repeatable.
    is_in_bucket = bucket == torch.arange(table.shape[0], device=table.device)[:, None]
    return torch.where(is_in_bucket, table.to(accumulator_dtype(table.dtype)).T[:, :, None], 0).sum(1)


def _log_ratio(*sizes: Any) -> float | Tensor:
    """The log of the first size over the second, in float64."""
    if any(is_traced_size(size) for size in sizes):
        above, below = (torch.ones((), dtype=torch.float64, device="cpu") * size for size in sizes)
        return (above / below).log()
    return math.log(sizes[0] / sizes[1])
