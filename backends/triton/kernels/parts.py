"""Adds up the float32 sums of programs that each took a part of one loop."""

import triton
import triton.language as tl


@triton.jit
def add_parts(
    sums: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.tensor,
    PARTS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """The kernel. Each part lies in memory as the result does, without gaps."""
    elements = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    total = tl.zeros([PARTS, ELEMENTS], tl.float32)
    for first in tl.range(0, parts, PARTS, loop_unroll_factor=2):
        part = first + tl.arange(0, PARTS)[:, None]
        valid = (part < parts) & (elements < part_stride)[None, :]
        total += tl.load(sums + part.to(tl.int64) * part_stride + elements[None, :], mask=valid, other=0)
    tl.store(result + elements, tl.sum(total, 0), mask=elements < part_stride)
