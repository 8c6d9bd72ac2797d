"""Cases with a score function, a mask function or a block mask."""

from collections.abc import Iterator
from dataclasses import replace

from attnx._tools.conformance import functions
from attnx._tools.conformance.case import Blocks, Case
from attnx._tools.conformance.cases.common import (
    AT_END,
    FP32,
    learning,
    learning_all,
)


def score_functions() -> Iterator[Case]:
    base = Case("", batch=1, q_len=29, kv_len=35)
    two_entries, large = replace(base, batch=2, heads=1, heads_on_gpu=2), replace(base, head_size=128)
    cases = (
        replace(base, name="score-by-head-and-query", score_mod=functions.gated, kv_heads=1, **AT_END),
        replace(two_entries, name="score-by-key-and-scalar", score_mod=functions.keyed, term_dtype=FP32),
        replace(large, name="score-read-twice-128", score_mod=functions.forgetting, is_causal=True),
        replace(two_entries, name="score-by-distance", score_mod=functions.distant, q_offset=(-12, 17)),
        replace(two_entries, name="score-by-pair", score_mod=functions.paired, is_causal=True),
        replace(large, name="score-table-128", score_mod=functions.on_a_grid, q_offset=-10),
        replace(base, name="score-deterministic", score_mod=functions.every_way, deterministic=True, heads=1),
        replace(
            base, name="score-nan-where-hidden", score_mod=functions.undefined_where_hidden,
            mask_mod=functions.every_third_hidden, is_causal=True, heads=1,
        ),
        Case(
            "score-everything", batch=1, kv_heads=1, q_len=19, kv_len=32, score_mod=functions.bent,
            bias="1HLS", relative_reach=6, alibi="H", softcap=5.0, dropout_p=0.2, sinks=True, q_offset=12,
            is_causal=True, return_lse=True,
        ),
        Case(
            "short-functions", q_len=23, batch=1, head_size=32, score_mod=functions.bucketed,
            mask_mod=functions.striped, return_max=True, stretches=False,
        ),
    )  # fmt: skip
    return map(learning_all, cases)


def mask_functions() -> Iterator[Case]:
    """On a GPU these have hidden, partial and full tiles of 128, and lengths that are no multiple of it."""
    yield Case("mask-mod-documents", heads=1, q_len=53, mask_mod=functions.same_document, is_causal=True)
    yield Case(
        "mask-mod-stripes-128", heads=1, heads_on_gpu=2, kv_heads=1, head_size=128, q_len=31, kv_len=61,
        mask_mod=functions.striped,
    )  # fmt: skip
    gap = Case("", batch=1, heads=1, q_len=33, kv_len=75, mask_mod=functions.with_a_gap)
    yield replace(gap, name="mask-mod-gap", q_offset="bottom_right")
    yield replace(gap, name="mask-mod-gap-offsets", batch=2, q_len=19, q_offset=(-10, 50), is_causal=True)
    # A dense mask is summed up in lists of tiles too, if the call is long.
    yield Case(
        "long-mask-blocks-causal-128", heads=1, heads_on_gpu=320, kv_heads=1, head_size=128,
        q_len=19, kv_len=43, mask="B1LS", mask_kind="blocks", **AT_END,
    )  # fmt: skip


def block_masks() -> Iterator[Case]:
    gap, listed = Blocks(functions.with_a_gap), Blocks(functions.every_third_hidden, "lists", "BH")
    odd = listed._replace(size=(11, 7), size_on_gpu=(100, 72))
    base = Case("", batch=1, heads=1, heads_on_gpu=4, q_len=37, kv_len=53, blocks=listed)
    yield replace(
        base, name="blocks-created-128", blocks=gap, head_size=128, q_len=59, kv_len=59, is_causal=True
    )
    yield replace(base, name="blocks-listed-gqa", heads=2, kv_heads=1)
    yield replace(base, name="blocks-odd", blocks=odd, batch=2, **AT_END)
    yield replace(
        base, name="blocks-no-full-lists-128", head_size=128, heads=2, kv_heads=1, q_len=29,
        blocks=listed._replace(source="partial_lists", shape="11", size=(32, 16), size_on_gpu=(256, 64)),
    )  # fmt: skip
    yield replace(
        base, name="blocks-padding-nan", batch=2, q_len=29, blocks=gap, mask="B11S", mask_kind="holes",
        nan_padding=True,
    )  # fmt: skip
    yield replace(
        base, name="blocks-and-functions", blocks=listed, mask_mod=functions.striped, mask="B1LS",
        score_mod=functions.distant, q_offset=10, gradients=learning("by_distance"),
    )  # fmt: skip
    yield replace(base, name="short-blocks", q_len=19, kv_len=41, head_size=32, stretches=False)
    decode = replace(base, heads=4, kv_heads=2, q_len=3, kv_len=101, gradients=(), **AT_END)
    yield replace(decode, name="blocks-decode", batch=2, blocks=listed._replace(shape="B1"))
    yield replace(decode, name="blocks-decode-per-head", q_len=1)


def functions_in_sequences() -> Iterator[Case]:
    packed = Case(
        "packed-functions",
        "packed",
        heads=1,
        heads_on_gpu=2,
        q_lengths=(21, 0, 18),
        kv_lengths=(35, 3, 11),
        spare=3,
    )
    yield learning_all(replace(packed, score_mod=functions.every_way, mask_mod=functions.striped))
    yield learning_all(replace(packed, name="packed-score-read-twice", score_mod=functions.forgetting))
    tree = Case(
        "", "cached", kv_heads=1, q_len=7, kv_lengths=(70, 7, 33), spare=5, mask_mod=functions.in_the_tree
    )
    yield replace(tree, name="cache-tree")
    yield replace(tree, name="paged-tree-score", page_size=16, score_mod=functions.every_way)
