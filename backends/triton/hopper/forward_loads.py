"""How the Hopper forwards bring keys, values and queries of mixed heads into shared memory."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, tma

from attnx.backends.triton.hopper.panels import panels_in
from attnx.backends.triton.hopper.pipeline import (
    PANEL,
    BufferRing,
    acquire,
    copy_async,
    indices,
    load_async,
    matrix,
    row_layout,
    slot_of,
    sync_warpgroup,
)
from attnx.backends.triton.hopper.rows import Rows, rows_in
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.geometry import Sequence, key_entry, page_at
from attnx.backends.triton.kernels.panels import row_pointers

_MOST_UNROLLED = gl.constexpr(16)  # loads; the addresses of more would spill


@gluon.jit
def find_blocks(
    P: Problem,
    V: gl.constexpr,
    seq: Sequence,
    head: gl.tensor,
    first: gl.tensor,
    KEYS: gl.constexpr,
    ROWS: gl.constexpr,
) -> gl.tuple:
    """The entry, head and row of each block of a tile of keys. A block lies within one page."""
    blocks = ()
    for i in gl.static_range(KEYS // ROWS):
        key = first + i * ROWS
        if P.block_table is None:
            blocks += ((key_entry(P, seq).to(gl.int32), head, seq.k_start + key),)
        else:
            blocks += ((page_at(P, V, seq, key, key < seq.k_len), head, key % V.page_size),)
    return blocks


@gluon.jit
def _load_panel(
    descriptor: tma.tensor_descriptor,
    blocks: gl.tuple,
    column: gl.tensor,
    ready: gl.shared_memory_descriptor,
    panel: gl.shared_memory_descriptor,
) -> None:
    ROWS: gl.constexpr = descriptor.block_shape[2]
    COLUMNS: gl.constexpr = descriptor.block_shape[3]
    WIDTH: gl.constexpr = panel.shape[3]
    for i in gl.static_range(len(blocks)):
        entry, head, row = blocks[i]
        for j in gl.static_range(0, WIDTH, COLUMNS):
            target = panel if len(blocks) == 1 else panel.slice(i * ROWS, ROWS, 2).slice(j, COLUMNS, 3)
            load_async(descriptor, [entry, head, row, column + j], ready, target)


@gluon.jit
def load_panels(
    descriptor: tma.tensor_descriptor,
    blocks: gl.tuple,
    panels: gl.shared_memory_descriptor,
    ring: BufferRing,
    step: gl.tensor,
    OTHER_BYTES: gl.constexpr = 0,
) -> gl.shared_memory_descriptor:
    """Fill the ring's next slot with a tile, and return its barrier, which awaits OTHER_BYTES too."""
    COUNT: gl.constexpr = panels.shape[0] // ring.ready.shape[0]
    BLOCKS: gl.constexpr = COUNT * len(blocks) * panels.shape[4] // descriptor.block_shape[3]
    ready = acquire(ring, step, BLOCKS * descriptor.block_type.nbytes + OTHER_BYTES)
    start = slot_of(ring, step) * COUNT
    if BLOCKS <= _MOST_UNROLLED:
        for i in gl.static_range(COUNT):
            _load_panel(descriptor, blocks, i * panels.shape[4], ready, panels.index(start + i))
    else:
        # This is COUNT too, but LLVM would unroll a loop whose length it knows.
        for i in range(gl.cdiv(descriptor.shape[3], panels.shape[4])):
            _load_panel(descriptor, blocks, i * panels.shape[4], ready, panels.index(start + i))
    return ready


@gluon.jit
def fetch_queries(P: Problem, V: gl.constexpr, rows: Rows, panels: gl.shared_memory_descriptor) -> None:
    """A warpgroup copies its own queries. TMA could not mix the heads of a group of any size."""
    heads, tokens, valid = rows_in(P, V, rows, row_layout(PANEL))
    pointers = row_pointers(P.query, rows.seq.entry, heads, rows.seq.q_start + rows.first, tokens)
    for i in gl.static_range(panels_in(V.head_size, PANEL)):
        columns = i * PANEL + indices(PANEL, 1, row_layout(PANEL))
        copy_async(
            matrix(panels, rows.slot * panels_in(V.head_size, PANEL) + i),
            pointers + columns,
            valid & (columns < V.head_size),
        )
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warpgroup()
