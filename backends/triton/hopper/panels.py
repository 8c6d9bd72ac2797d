"""Tiles in shared memory cut into panels of columns, so that a head of 96 costs 64 + 32 and not 128."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from attnx.backends.triton.hopper.pipeline import (
    GROUP_ROWS,
    allocate_tiles,
    load_async,
    matrix,
    operand_layout,
    product_layout,
)


@gluon.constexpr_function
def panels_in(size: int, width: int) -> int:
    return -(-size // width)


@gluon.constexpr_function
def columns_of(panel: int, size: int, width: int) -> int:
    """How many columns of a panel a product takes: a power of two that covers those in use."""
    return min(max(1 << (size - panel * width - 1).bit_length(), 16), width)


@gluon.jit
def allocate_panels(
    descriptor: tma.tensor_descriptor, SLOTS: gl.constexpr, SIZE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return allocate_tiles(descriptor, SLOTS * panels_in(SIZE, descriptor.block_shape[3]))


@gluon.jit
def load_tile(
    descriptor: tma.tensor_descriptor,
    position: gl.tuple,
    ready: gl.shared_memory_descriptor,
    tiles: gl.shared_memory_descriptor,
    slot: gl.tensor,
    SIZE: gl.constexpr,
) -> None:
    """Start to fill a slot with the tile at an entry, a head and a row."""
    COUNT: gl.constexpr = panels_in(SIZE, tiles.shape[4])
    for i in gl.static_range(COUNT):
        corner = [position[0], position[1], position[2], i * tiles.shape[4]]
        load_async(descriptor, corner, ready, tiles.index(slot * COUNT + i))


@gluon.jit
def whole_panels(tiles: gl.shared_memory_descriptor, slot: gl.tensor, SIZE: gl.constexpr) -> gl.tuple:
    COUNT: gl.constexpr = panels_in(SIZE, tiles.shape[4])
    panels = ()
    for i in gl.static_range(COUNT):
        panels += (matrix(tiles, slot * COUNT + i),)
    return panels


@gluon.jit
def panels_of(tiles: gl.shared_memory_descriptor, slot: gl.tensor, SIZE: gl.constexpr) -> gl.tuple:
    """The panels of a slot, with the last one cut down to the columns in use."""
    whole, panels = whole_panels(tiles, slot, SIZE), ()
    for i in gl.static_range(len(whole)):
        panels += (whole[i].slice(0, columns_of(i, SIZE, tiles.shape[4]), dim=1),)
    return panels


@gluon.jit
def rows_of_group(panels: gl.tuple, GROUP: gl.constexpr) -> gl.tuple:
    found = ()
    for i in gl.static_range(len(panels)):
        found += (panels[i].slice(GROUP * GROUP_ROWS, GROUP_ROWS),)
    return found


@gluon.jit
def in_registers(panels: gl.tuple, RESULT_COLUMNS: gl.constexpr) -> gl.tuple:
    """The panels as left operands that a product need not read from shared memory."""
    found = ()
    for i in gl.static_range(len(panels)):
        found += (panels[i].load(operand_layout(RESULT_COLUMNS)),)
    return found


@gluon.jit
def zero_sums(SIZE: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    sums = ()
    for i in gl.static_range(panels_in(SIZE, WIDTH)):
        sums += (
            gl.zeros(
                [GROUP_ROWS, columns_of(i, SIZE, WIDTH)],
                gl.float32,
                product_layout(columns_of(i, SIZE, WIDTH)),
            ),
        )
    return sums


@gluon.jit
def start_row_products(left: gl.tuple, right: gl.tuple) -> gl.tensor:
    """Begin the product of each of 64 rows with each row of `right`. Every panel counts as one under way."""
    ROWS: gl.constexpr = right[0].shape[0]
    product = gl.zeros([GROUP_ROWS, ROWS], gl.float32, product_layout(ROWS))
    for i in gl.static_range(len(right)):
        product = warpgroup_mma(left[i], right[i].permute((1, 0)), product, use_acc=i > 0, is_async=True)
    return product


@gluon.jit
def finish_sums(pending: gl.tuple, factors: gl.tensor, UNDER_WAY: gl.constexpr) -> gl.tuple:
    """Wait for `start_sums`, whose factors must stay in their registers until then."""
    pending += (factors,)
    return warpgroup_mma_wait(UNDER_WAY, deps=pending)[:-1]


@gluon.jit
def start_sums(sums: gl.tuple, factors: gl.tensor, panels: gl.tuple) -> gl.tuple:
    """Begin to add the product of `factors` and each panel to that panel's sum."""
    pending = ()
    for i in gl.static_range(len(panels)):
        left = gl.convert_layout(factors, operand_layout(panels[i].shape[1]), assert_trivial=True)
        pending += (warpgroup_mma(left, panels[i], sums[i], is_async=True),)
    return pending
