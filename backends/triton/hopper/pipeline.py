"""How a loading warp and the computing warpgroups of one program hand buffers and work to each other."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma

from attnx.backends.triton.kernels.backward import split_record
from attnx.backends.triton.kernels.softmax import RowStats
from attnx.backends.triton.runtime.private import tma_add

GROUP_ROWS = gl.constexpr(64)  # what one warpgroup's matrix instruction covers
LISTED_ROWS = GROUP_ROWS * 2  # that a program holds if it has lists of tiles, or mixes heads
# The forward holds queries and keys in panels this wide, so that a head of 192 costs three and not four.
PANEL = gl.constexpr(64)

# Triton 3.7 and later renamed these.
sync_warpgroup = getattr(gl, "barrier", None) or gl.thread_barrier
load_async = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
add_async = tma_add()


class BufferRing(NamedTuple):
    """Barriers for buffers that are filled in turn. The n-th filling, ever, goes to slot n % slots."""

    ready: Any
    free: Any


@gluon.jit
def barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    found = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(SLOTS):
        mbarrier.init(found.index(i), count=ARRIVALS)
    return found


@gluon.jit
def make_ring(SLOTS: gl.constexpr, READERS: gl.constexpr) -> BufferRing:
    return BufferRing(barriers(SLOTS, 1), barriers(SLOTS, READERS))


@gluon.jit
def slot_of(ring: BufferRing, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.ready.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring: BufferRing, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.ready.shape[0] & 1).to(gl.int32)


@gluon.jit
def acquire(ring: BufferRing, count: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Wait until the slot is free, and return the barrier on which its BYTES are to arrive."""
    mbarrier.wait(ring.free.index(slot_of(ring, count)), _lap(ring, count) ^ 1)
    ready = ring.ready.index(slot_of(ring, count))
    if BYTES > 0:
        mbarrier.expect(ready, BYTES)
    return ready


@gluon.jit
def await_slot(ring: BufferRing, count: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.ready.index(slot_of(ring, count)), _lap(ring, count))
    return slot_of(ring, count)


@gluon.jit
def release(ring: BufferRing, count: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(slot_of(ring, count)))


@gluon.jit
def publish() -> None:
    """Let products and TMA read what the warpgroup has stored in shared memory."""
    fence_async_shared()
    sync_warpgroup()


@gluon.jit
def allocate_tiles(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return allocate_like(descriptor, COUNT, descriptor.block_shape[2], descriptor.block_shape[3])


@gluon.jit
def allocate_like(
    descriptor: tma.tensor_descriptor, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Tiles that may each take several of the descriptor's blocks."""
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, 1, 1, ROWS, COLUMNS], descriptor.layout)


@gluon.jit
def matrix(tiles: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(index).reshape([tiles.shape[3], tiles.shape[4]])


@gluon.constexpr_function
def product_layout(columns: int) -> gl.constexpr:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(result_columns: int) -> gl.constexpr:
    return gl.DotOperandLayout(0, product_layout(result_columns), 2)


@gluon.constexpr_function
def lane_layout() -> gl.constexpr:
    """The layout [64, 4] of one value in each of the four lanes that share a row of a product."""
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [64, 4])


@gluon.constexpr_function
def sector_layout(columns: int) -> gl.constexpr:
    """A layout in which a tile is stored in whole memory sectors.

    It differs from a product's layout by one exchange between neighbouring lanes.
    """
    registers = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, int(columns).bit_length() - 1))]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, int(columns)])


@gluon.jit
def indices(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0 to SIZE along one axis of a two-dimensional layout."""
    return gl.expand_dims(gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)


@gluon.constexpr_function
def _record_layout(transposed: bool) -> gl.constexpr:
    """A layout that gives each thread the whole records of its queries.

    The queries are its rows of a product or, if `transposed`, its columns.
    """
    if transposed:
        registers, lanes, warps = (1, 8, 16, 32), (2, 4, 0, 0, 0), (0, 0)
    else:
        registers, lanes, warps = (8,), (0, 0, 1, 2, 4), (16, 32)
    bases = [[[row, 0] for row in rows] for rows in (registers, lanes, warps)]
    return gl.DistributedLinearLayout([[0, 1], [0, 2], *bases[0]], bases[1], bases[2], [], [64, 4])


@gluon.jit
def read_stats(records: gl.shared_memory_descriptor, TRANSPOSED: gl.constexpr) -> RowStats:
    """The records of 64 queries, in the layout of their product with 64 keys."""
    AXIS: gl.constexpr = 0 if TRANSPOSED else 1
    LAYOUT: gl.constexpr = gl.SliceLayout(AXIS, product_layout(GROUP_ROWS))
    vectors, stats = split_record(records.load(_record_layout(TRANSPOSED))), ()
    for i in gl.static_range(4):
        stats += (gl.expand_dims(gl.convert_layout(vectors[i], LAYOUT, assert_trivial=True), AXIS),)
    return RowStats(*stats)


@gluon.jit
def by_lane(x: gl.tensor) -> gl.tensor:
    """A product as [rows, columns / 8, lanes, 2]. Axes 1 and 3 lie within a thread."""
    return x.reshape([x.shape[0], x.shape[1] // 8, 4, 2])


@gluon.jit
def store_product(
    start: gl.tensor, row_stride: gl.tensor, rows_left: gl.tensor, product: gl.tensor, width: gl.tensor
) -> None:
    rows = indices(GROUP_ROWS, 0, sector_layout(product.shape[1]))
    store_in_rows(start + rows * row_stride.to(gl.int32), rows < rows_left, product, width)


@gluon.jit
def store_in_rows(pointers: gl.tensor, valid: gl.tensor, product: gl.tensor, width: gl.tensor) -> None:
    """Store a product's first columns, through pointers [64, 1] in its `sector_layout`."""
    LAYOUT: gl.constexpr = sector_layout(product.shape[1])
    values = gl.convert_layout(product.to(pointers.dtype.element_ty), LAYOUT)
    columns = indices(product.shape[1], 1, LAYOUT)
    gl.store(pointers + columns, values, mask=valid & (columns < width))


@gluon.constexpr_function
def row_layout(columns: int) -> gl.constexpr:
    """A layout in which each thread has 16 bytes of a row."""
    lanes = max(int(columns) // 8, 1)
    return gl.BlockedLayout([1, min(int(columns), 8)], [32 // lanes, lanes], [4, 1], [1, 0])
