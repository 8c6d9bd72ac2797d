"""Reads an fp8 cache. It becomes float16 under any 16-bit query, since that is the quickest conversion."""

import triton
import triton.language as tl

from attnx.backends.triton.kernels.arguments import CacheScale


@triton.jit
def from_fp8(stored: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The exact values of some bytes."""
    if V.fp8_format == "e5m2":
        found = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif V.converts_e4m3:
        found = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = stored.to(tl.uint16)
        magnitude = tl.where(bits & 0x7F == 0x7F, 0x7FFF, (bits & 0x7F) << 7)  # all ones are NaN
        # The exponents' biases differ by 8.
        found = ((bits & 0x80) << 8 | magnitude).to(tl.uint16).to(tl.float16, bitcast=True) * 256
    return found if V.is_half else found.to(tl.float32)


@triton.jit
def scale_of(scale: CacheScale, head: tl.tensor) -> tl.tensor:
    return scale.number if scale.pointer is None else tl.load(scale.pointer + head * scale.head_stride)


@triton.jit
def in_float16(queries: tl.tuple) -> tl.tuple:
    """Rows of queries moved into float16's range by a power of two, and the factor [rows, 1] to undo it."""
    peak = tl.full([queries[0].shape[0]], 2.0**-100, tl.float32)
    for i in tl.static_range(len(queries)):
        peak = tl.maximum(peak, tl.max(tl.abs(queries[i].to(tl.float32)), 1))
    exponent = peak.to(tl.int32, bitcast=True)[:, None] & 0x7F800000
    # The peak lands between 2^14 and 2^15. A division would not be exact on a GPU.
    factor = (exponent - (14 << 23)).to(tl.float32, bitcast=True)
    inverse, moved = (0x7F000000 - (exponent - (14 << 23))).to(tl.float32, bitcast=True), ()
    for i in tl.static_range(len(queries)):
        moved += ((queries[i].to(tl.float32) * inverse).to(tl.float16),)
    return moved, factor
