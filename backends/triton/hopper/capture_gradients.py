"""The gradients of captured tensors within the Hopper backward, for indices that do not vary by pair."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from attnx.backends.triton.hopper.pipeline import GROUP_ROWS
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.capture_gradients import find_reads, shares_of
from attnx.backends.triton.kernels.geometry import Sequence
from attnx.backends.triton.kernels.scores import Head, Tile, Trail


@gluon.jit
def add_capture_gradients(
    sums: gl.tuple,
    d_scores: gl.tensor,
    trail: Trail,
    P: Problem,
    V: gl.constexpr,
    seq: Sequence,
    head: Head,
    tile: Tile,
) -> None:
    """Add to memory the shares of a tile of 64 keys by 64 queries."""
    reads = find_reads(trail.unmodified, P, V, seq, head, tile)
    for i in gl.static_range(len(reads)):
        shares = shares_of(d_scores, reads[i])
        if len(reads[i][0].shape) == 0:
            shares, places = gl.sum(gl.sum(shares, 1), 0), reads[i][0]
        else:
            if reads[i][0].shape[1] == 1:
                shares, count = gl.sum(shares, 1), seq.k_len - tile.first_column
            else:  # a thread has 16 of the queries, and should add only one
                shares = gl.convert_layout(gl.sum(shares, 0), gl.BlockedLayout([1], [32], [4], [0]))
                count = seq.q_len - tile.first_row
            line = gl.arange(0, GROUP_ROWS, shares.type.layout)
            shares = gl.where(line < count, shares, 0.0)  # a NaN past the end would reach the next sequence
            lines = Tile(tile.first_row, line, tile.first_column, line)
            places = find_reads(shares, P, V, seq, head, lines)[i][0]  # again, in the layout of the sums
        gl.atomic_add(sums[i].floats + places, shares, mask=shares != 0, sem="relaxed")
