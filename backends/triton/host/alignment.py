"""Plans the copy of a mask or a bias whose rows the kernels could not load in vectors."""

from attnx.backends.triton.host.problem import as_bytes_if_bool, layout_name, term_strides
from attnx.backends.triton.kernels.alignment import align_rows
from attnx.backends.triton.kernels.arguments import TERM_VECTOR, AlignedTerm, Term
from attnx.backends.triton.runtime.plan import Buffer, LaunchPlan, Tiles

_TILES = Tiles(queries=16, keys=128, warps=4, stages=1)


def with_aligned_rows(plan: LaunchPlan, term: Buffer) -> Buffer:
    """A term, or a copy if only the length or the alignment of its rows keeps it from loading in vectors."""
    strides, (rows, keys) = term_strides(plan, term), term.shape[2:]
    if not plan.decide(_has_ragged_rows, *strides, term.misalignment, keys):
        return term
    parts = ("entries", "heads", "programs", "stride[0]", "stride[1]", "width")
    names = " ".join(f"aligned_{term}.{part}" for part in parts)
    entries, heads, programs, batch_stride, head_stride, width = plan.compute(
        names, _aligned_layout, *term.shape, *strides[:2]
    )
    stored = plan.allocate(f"aligned_{term}", (entries, heads, rows, width), term.dtype)
    source = Term(as_bytes_if_bool(term), strides[0], strides[1], strides[2], None, None)
    target = AlignedTerm(as_bytes_if_bool(stored), batch_stride, head_stride, width, None, None)
    plan.launch(align_rows, programs, _TILES, (source, target, heads, rows, keys), _TILES[:2])
    return stored._replace(shape=(*term.shape[:3], width), strides=(batch_stride, head_stride, width, 1))


def _has_ragged_rows(entry: int, head: int, row: int, column: int, misalignment: int, keys: int) -> bool:
    # Rows that overlap may take far less memory than their copy.
    return row >= keys and layout_name(entry, head, row, column, misalignment, False, keys) == "rows"


def _aligned_layout(
    entries: int, heads: int, rows: int, keys: int, entry_stride: int, head_stride: int
) -> tuple[int, ...]:
    """The entries and heads that the copy stores, the programs that write it, and its outer strides."""
    entries, heads = entries if entry_stride else 1, heads if head_stride else 1
    width = keys + -keys % TERM_VECTOR
    programs = entries * heads * -(-rows // _TILES.queries) * -(-keys // _TILES.keys)
    return (
        entries,
        heads,
        programs,
        entry_stride and heads * rows * width,
        head_stride and rows * width,
        width,
    )
