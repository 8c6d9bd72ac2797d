"""Zeroes the rows that no query may see. TMA copied whatever they held, and no weight cancels a NaN.

Warpgroups that share a buffer all write the same values, so they need not wait for each other.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from attnx.backends.triton.hopper.jobs import Job
from attnx.backends.triton.hopper.pipeline import indices, publish, row_layout
from attnx.backends.triton.hopper.ptx import bitwise_and
from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.geometry import Sequence
from attnx.backends.triton.kernels.scores import usable_keys

_AT_ONCE = gl.constexpr(2048)  # elements; more would spill


@gluon.jit
def scrub(rows: gl.shared_memory_descriptor, usable: gl.tensor) -> None:
    values = rows.load(usable.type.layout)
    if rows.dtype == gl.float32:
        rows.store(gl.where(usable, values, 0.0))
    else:
        rows.store(bitwise_and(values, gl.where(usable, -1, 0).to(gl.int16)))


@gluon.jit
def scrub_last_rows(panels: gl.tuple, kept: gl.tensor) -> None:
    for j in gl.static_range(len(panels)):
        _scrub_outside(panels[j], 0, kept)
    publish()


@gluon.jit
def _scrub_outside(panel: gl.shared_memory_descriptor, start: gl.tensor, end: gl.tensor) -> None:
    ROWS: gl.constexpr = panel.shape[0]
    PART: gl.constexpr = min(_AT_ONCE // panel.shape[1], ROWS)
    for first in gl.static_range(0, ROWS, PART):
        if (first < start) | (first + PART > end):
            rows = first + indices(PART, 0, row_layout(panel.shape[1]))
            scrub(panel.slice(first, PART), (rows >= start) & (rows < end))


@gluon.jit
def _scrub_by_mask(
    P: Problem, V: gl.constexpr, seq: Sequence, panel: gl.shared_memory_descriptor, first: gl.tensor
) -> None:
    PART: gl.constexpr = min(_AT_ONCE // panel.shape[1], panel.shape[0])
    rows, usable = indices(PART, 0, row_layout(panel.shape[1])), ()
    for i in gl.static_range(panel.shape[0] // PART):  # all the loads first, so that they overlap
        usable += (usable_keys(P, V, seq, first + i * PART, rows),)
    for i in gl.static_range(len(usable)):
        scrub(panel.slice(i * PART, PART), usable[i])


@gluon.jit
def scrub_keys(
    P: Problem, V: gl.constexpr, job: Job, seq: Sequence, panels: gl.tuple, first: gl.tensor
) -> None:
    """Scrub panels of keys or values, which start at key `first`, if they need it."""
    if V.may_hold_garbage:  # noqa: SIM102  (one test is made at compile time, the other at run time)
        if (first < job.usable.start) | (first + panels[0].shape[0] > job.usable.end):
            for j in gl.static_range(len(panels)):
                if V.mask_layout == "padding" and job.usable.has_others != 0:
                    _scrub_by_mask(P, V, seq, panels[j], first)
                else:
                    _scrub_outside(panels[j], job.usable.start - first, job.usable.end - first)
            publish()
