"""What the plans of the Hopper kernels share: descriptors for TMA, and queues of jobs."""

import torch

from attnx.backends.triton.hopper.jobs import Queue
from attnx.backends.triton.hopper.pipeline import GROUP_ROWS
from attnx.backends.triton.host import walks
from attnx.backends.triton.host.planner import Planner
from attnx.backends.triton.kernels.arguments import Problem, Variant
from attnx.backends.triton.runtime.plan import Buffer, Descriptor, Number


def launch_registers(groups: int) -> int:
    """For each thread, if the warpgroups and the loading warp's share the whole register file."""
    return 512 // (groups + 1) // 8 * 8


def buffer_width(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 32)


def panel_width(size: int) -> int:
    """The width of the panels that hold a head: its whole buffer, unless a quarter would be unused."""
    return min(buffer_width(size), 64) if 4 * size <= 3 * buffer_width(size) else buffer_width(size)


def widest(variant: Variant) -> int:
    return max(variant.head_size, variant.value_size)


def suits_tma(planner: Planner, *buffers: Buffer) -> bool:
    return planner.plan.decide(_has_no_zero, *[stride for x in buffers for stride in planner.operand(x)[1:]])


def _has_no_zero(*strides: int) -> bool:
    return 0 not in strides


def runs_costly_mod(planner: Planner) -> bool:
    variant = planner.variant
    return variant.has_costly_mod and not (variant.score_mod is None and walks.has_room_for_bits(planner))


def descriptor(planner: Planner, x: Buffer, rows: int, columns: int, swizzle: int = 128) -> Descriptor:
    """Describe `x` to TMA, which reads zeros beyond its edges and writes nothing there."""
    spelled_out = x._replace(strides=planner.plan.strides_of(x))
    return Descriptor(spelled_out, (1, 1, rows, columns), min(swizzle, columns * x.dtype.itemsize))


def aligned_term(planner: Planner) -> Buffer | None:
    name = planner.variant.aligned_term
    return None if name is None else getattr(planner.call, name)


def term_descriptor(planner: Planner, keys: int) -> Descriptor | None:
    """For the aligned term, in blocks of 64 queries."""
    if (term := aligned_term(planner)) is None:
        return None
    names = " ".join(f"{term}.tma_{part}[{i}]" for part in ("shape", "stride") for i in range(2))
    (_, _, rows, columns), strides = term.shape, planner.plan.strides_of(term)
    entries, heads, *outer = planner.plan.compute(names, _without_broadcast, *term.shape[:2], *strides[:3])
    described = term._replace(shape=(entries, heads, rows, columns), strides=(*outer, *strides[2:]))
    return Descriptor(described, (1, 1, GROUP_ROWS.value, keys), 128)


def _without_broadcast(
    entries: int, heads: int, batch_stride: int, head_stride: int, row_stride: int
) -> tuple[int, ...]:
    """A term's outer sizes and strides. TMA takes no stride of 0, so such a dimension gets a size of 1."""
    entries, heads = entries if batch_stride else 1, heads if head_stride else 1
    return (
        entries,
        heads,
        batch_stride if entries > 1 else row_stride,
        head_stride if heads > 1 else row_stride,
    )


def job_queue(planner: Planner, order: object, spans: object, size: Number) -> tuple[Queue, Number]:
    """The queue of `size` jobs, and the number of programs that share them."""
    counter = planner.plan.allocate("counter", (1,), torch.int32, zeroed=True)
    return Queue(order, spans, counter, size), planner.plan.compute("resident", min, size, planner.processors)


def tile_queue(
    planner: Planner, own: int, other: int, heads: Number, by_keys: bool
) -> tuple[Problem, Variant, Queue, Number]:
    rows = (planner.call.key if by_keys else planner.call.query).shape[2]
    order, size = planner.schedule(rows, own, heads, folds=by_keys)
    if walks.has_room_for_bits(planner):
        (problem, spans), variant = walks.walk_with_bits(planner, own, other, by_keys)
    else:
        (problem, spans), variant = walks.walk(planner, own, other, by_keys), planner.variant
    return problem, variant, *job_queue(planner, order, spans, size)
