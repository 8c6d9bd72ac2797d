"""The conformance cases. Each backend is held to all that its declaration admits.

Most are bf16 with head size 64, since every further dtype, size and mix of features costs a compilation.
Each feature also occurs alone with L == S or bottom-right positions, which is all that some libraries take.
"""

from dataclasses import replace

from attnx._tools.conformance.case import Case, DerivativeKind
from attnx._tools.conformance.cases import dense, mixed, mods, sequences, terms

_GROUPS = (
    dense.sizes,
    dense.strides,
    dense.positions,
    dense.options,
    terms.masks,
    terms.biases,
    terms.aligned_biases,
    terms.relative_biases,
    mixed.mixes,
    mixed.short,
    terms.long_terms,
    sequences.packed,
    sequences.cached,
    sequences.serving,
    mixed.large_heads,
    mixed.out_of_reach,
    mods.score_functions,
    mods.mask_functions,
    mods.block_masks,
    mods.functions_in_sequences,
    dense.row_maxima,
)
_FIRST_ORDER = [case for group in _GROUPS for case in group()]
# fmt: off
_ALONG_A_DIRECTION = (
    "gqa", "float16-128", "float32-20", "float32-96", "bottom-right-tall", "window-3-5", "padding-holes-nan",
    "everything", "float-mask-B1LS", "packed-everything", "score-everything", "mask-mod-documents",
)
# fmt: on
# Each takes its case's gradients further. Per-sample gradients need only cover the ways to fold a call.
_FURTHER: dict[DerivativeKind, tuple[str, ...]] = {
    "vmap": ("gqa", "lse", "bias-1HLS", "t5", "packed", "score-by-key-and-scalar", "short-everything"),
    "tangent": _ALONG_A_DIRECTION,
    "second": _ALONG_A_DIRECTION,
}
CASES: tuple[Case, ...] = (
    *_FIRST_ORDER,
    *(
        replace(x, name=f"{kind}-{x.name}", derivative=kind)
        for kind, names in _FURTHER.items()
        for x in _FIRST_ORDER
        if x.name in names
    ),
)
