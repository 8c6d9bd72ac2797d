"""An aligned dense bias or float mask, which TMA streams in blocks of 64 queries by 64 keys or more."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from attnx.backends.triton.kernels.arguments import Problem
from attnx.backends.triton.kernels.geometry import Sequence, term_entry


@gluon.jit
def term_plane(P: Problem, V: gl.constexpr, seq: Sequence, head: gl.tensor) -> gl.tuple:
    """The term's own entry and head. Where it broadcasts, its descriptor has size 1."""
    term = P.bias if V.aligned_term == "bias" else P.mask
    entry = gl.where(term.batch_stride != 0, term_entry(term, seq).to(gl.int32), 0)
    return entry, gl.where(term.head_stride != 0, head, 0)
