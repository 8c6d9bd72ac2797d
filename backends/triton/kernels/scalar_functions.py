"""The operations of a score or mask function that Triton lacks, or defines otherwise than torch."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_NAN = tl.constexpr(0x7FC00000)  # its bits


@triton.jit
def tanh(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.has_ptx and V.is_half:  # good to 2^-11, the rounding of a half-precision score
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = precise_tanh(x)
    return result


@triton.jit
def precise_tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    large = (1 - decay) / (1 + decay)
    square = x * x  # near 0 that quotient cancels, and the series does not
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, tl.where(x < 0, -large, large))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1 + x
    near_zero = tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))
    return tl.where(x < 1, near_zero, tl.log(rounded))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1)


@triton.jit
def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    size = tl.exp2(exponent * tl.log2(tl.abs(x)))
    is_even = tl.floor(exponent * 0.5) * 2 == exponent
    nan = tl.cast(_NAN, tl.int32).to(tl.float32, bitcast=True)
    of_negative = tl.where(is_even, size, tl.where(tl.floor(exponent) == exponent, -size, nan))
    return tl.where((exponent == 0) | (x == 1), 1.0, tl.where(x < 0, of_negative, size))


@triton.jit
def precise_power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return power(x.to(tl.float64), exponent.to(tl.float64)).to(tl.float32)


@triton.jit
def fmod(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Exact for quotients under 2^29. Triton's own % rounds the quotient, so that 1.0 % 0.1 is negative."""
    size, step = tl.abs(x).to(tl.float64), tl.abs(divisor).to(tl.float64)
    rest = tl.where(size < step, size, size - tl.floor(size / step) * step).to(tl.float32)
    return tl.where(x < 0, -rest, rest)


@triton.jit
def floor_divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    divisor = tl.where(divisor == 0, 1, divisor)
    quotient = x // divisor  # towards 0
    return quotient - ((quotient * divisor != x) & ((x ^ divisor) < 0)).to(x.dtype)


@triton.jit
def floor_divide_positive(x: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Divide an int32 by the number for which the host's `reciprocal` gave the other two."""
    sign = x >> 31  # flipping all bits mirrors the negative numbers so that their floors match
    doubled, factor = tl.broadcast(((x ^ sign) << 1).to(tl.uint32), multiplier.to(tl.uint32))
    return (tl.umulhi(doubled, factor) >> shift.to(tl.uint32)).to(tl.int32) ^ sign


@triton.jit
def shift_left(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    return tl.where((bits >= 0) & (bits < WIDTH), x << (bits & (WIDTH - 1)), 0)


@triton.jit
def shift_right(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    return x >> tl.where((bits >= 0) & (bits < WIDTH), bits, WIDTH - 1)


@triton.jit
def within(index: tl.tensor, size: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """The place that an index reads: counted from the end if negative, and the last if out of range."""
    UNSIGNED: tl.constexpr = tl.uint64 if WIDE or index.dtype == tl.int64 else tl.uint32
    index, size = index.to(tl.int64) if WIDE else index, size.to(tl.int64) if WIDE else size
    # Taken as unsigned, a negative index is the larger of the two, and any other the smaller.
    place = tl.minimum(index.to(UNSIGNED), (index + size).to(UNSIGNED))
    return tl.minimum(place, (size - 1).to(UNSIGNED)).to(tl.int64 if WIDE else tl.int32)


@triton.jit
def at_most(place: tl.tensor, last: tl.tensor) -> tl.tensor:
    """The place, or `last` if it lies beyond that or is negative."""
    return tl.minimum(place.to(tl.uint32), last.to(tl.uint32))


@triton.jit
def gather(pointers: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Like tl.load, but in the layout of whatever uses the result, with no trip through shared memory."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    if not V.has_ptx or len(pointers.shape) == 0:
        values = tl.load(pointers)
    else:
        address = pointers.to(tl.int64)
        if BITS == 64:
            bits = tl.inline_asm_elementwise(
                "ld.global.nc.b64 $0, [$1];", "=l,l", [address], tl.int64, True, 1
            )
        elif BITS == 32:
            bits = tl.inline_asm_elementwise(
                "ld.global.nc.b32 $0, [$1];", "=r,l", [address], tl.int32, True, 1
            )
        elif BITS == 16:
            bits = tl.inline_asm_elementwise(
                "ld.global.nc.u16 $0, [$1];", "=r,l", [address], tl.int32, True, 1
            )
            bits = bits.to(tl.int16)
        else:
            bits = tl.inline_asm_elementwise(
                "ld.global.nc.u8 $0, [$1];", "=r,l", [address], tl.int32, True, 1
            )
            bits = bits.to(tl.int8)
        values = bits.to(DTYPE, bitcast=True)
    return values
