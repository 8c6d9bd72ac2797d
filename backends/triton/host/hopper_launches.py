"""What the plans of the Hopper kernels share: descriptors for TMA, and queues of jobs."""

import torch

from attnx.backends.triton.hopper.jobs import Queue
from attnx.backends.triton.host import walks
from attnx.backends.triton.host.planner import Planner
from attnx.backends.triton.kernels.arguments import Problem, Variant
from attnx.backends.triton.runtime.plan import Buffer, Descriptor, Number

REGISTERS = 168  # for each thread at the launch: the whole register file


def buffer_width(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 32)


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


def job_queue(planner: Planner, order: object, spans: object, size: Number) -> tuple[Queue, Number]:
    """The queue of `size` jobs, and the number of programs that share them."""
    counter = planner.plan.allocate("counter", (1,), torch.int32, zeroed=True)
    return Queue(order, spans, counter, size), planner.plan.compute("resident", min, size, planner.processors)


def tile_queue(
    planner: Planner, own: int, other: int, by_keys: bool
) -> tuple[Problem, Variant, Queue, Number]:
    _, heads, rows, _ = (planner.call.key if by_keys else planner.call.query).shape
    order, size = planner.schedule(rows, own, heads)
    if walks.has_room_for_bits(planner):
        (problem, spans), variant = walks.walk_with_bits(planner, own, other, by_keys)
    else:
        (problem, spans), variant = walks.walk(planner, own, other, by_keys), planner.variant
    return problem, variant, *job_queue(planner, order, spans, size)
