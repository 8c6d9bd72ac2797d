"""Cases that cut across the options: all at once, few keys, large heads, and keys out of reach."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from attnx._tools.conformance.case import Case
from attnx._tools.conformance.cases.common import AT_END, FP16, FP32, GQA, WIDE, learning, learning_all


def mixes() -> Iterator[Case]:
    terms = ("relative_bias", "alibi_slopes", "sinks")
    options: dict[str, Any] = {
        "heads": 4, "kv_heads": 2, "is_causal": True, "window": (17, 0), "softcap": 5.0, "alibi": "BH",
        "sinks": True, "relative_reach": 6, "return_lse": True, "scale": 0.2,
    }  # fmt: skip
    dense = Case("everything", q_len=19, kv_len=31, q_offset=(12, 9), dropout_p=0.2, **options)
    dense = replace(dense, mask="B1LS", bias="1HLS", deterministic=True, gradients=learning("bias", *terms))
    yield dense
    yield replace(dense, name="everything-float32", dtype=FP32, head_size=24, value_size=40)
    yield replace(dense, name="everything-float32-wide", dtype=FP32, head_size=184, value_size=136)
    yield replace(
        dense,
        name="aligned-everything",
        kv_len=32,
        q_offset=12,
        mask="B11S",
        mask_kind="left",
        deterministic=False,
    )
    packed = Case("packed-everything", "packed", q_lengths=(19, 0, 5), kv_lengths=(40, 3, 2), **options)
    yield replace(packed, dropout_p=0.2, spare=3, gradients=learning(*terms))
    cached = Case("cache-everything", "cached", q_len=3, kv_lengths=(70, 2), **options)
    yield cached
    yield replace(
        cached, name="paged-everything-float32", dtype=FP32, page_size=7, head_size=24, value_size=40
    )
    yield replace(
        cached,
        name="paged-float32-wide",
        page_size=16,
        q_len=19,
        kv_lengths=(70, 22),
        dtype=FP32,
        head_size=256,
        value_size=72,
    )
    yield Case("flash-mix", window=(20, 0), alibi="BH", dropout_p=0.2, **GQA, **AT_END, **WIDE)


def short() -> Iterator[Case]:
    """Cases whose keys fit one tile on a GPU too."""
    base = Case("", q_len=23, stretches=False)
    for keys in (16, 23, 49, 77):
        yield replace(base, name=f"short-{keys}", q_len=keys, is_causal=keys == 77, batch=1)
    yield replace(base, name="short-inference", gradients=(), return_lse=True)
    yield replace(base, name="short-gqa", is_causal=True, window=(9, 0), **GQA)
    yield replace(base, name="short-many-queries", batch=1, heads=1, q_len=1030, kv_len=13)
    yield replace(base, name="short-few-queries", q_len=3, kv_len=100, **AT_END)
    yield replace(base, name="short-offset", is_causal=True, q_offset=-5, head_size=32, value_size=64)
    yield replace(base, name="short-unseen", q_len=13, kv_len=43, is_causal=True, out_of_reach="nan")
    yield replace(base, name="short-padding-nan", mask="B11S", mask_kind="holes", nan_padding=True)
    yield replace(base, name="short-mask-dropout", mask="B1LS", q_len=32, dropout_p=0.25)
    yield replace(base, name="short-float32", dtype=FP32, head_size=20, dropout_p=0.25)
    yield replace(base, name="short-float16-96", dtype=FP16, head_size=96, q_len=60, batch=1)
    learned = replace(base, mask_kind="float", gradients=learning("attn_mask"), head_size=32)
    yield replace(learned, name="short-float-mask-in-parts", mask="1HLS", batch=17, heads=1, q_len=7)
    for shape in ("BHLS", "B11S"):
        yield replace(learned, name=f"short-float-mask-{shape}", mask=shape)
    pair = replace(base, rows=3, head_size=32, bias="B1HLS", gradients=learning("bias"))
    yield replace(pair, name="short-pair-bias", mask="BN11S", mask_kind="right")
    everything = next(mixes())
    yield replace(everything, name="short-everything", stretches=False, q_offset=12)
    yield replace(everything, name="short-everything-few-keys", stretches=False, q_len=23, kv_len=13)


def large_heads() -> Iterator[Case]:
    base = Case("", batch=1, kv_heads=1, q_len=19, head_size=512, is_causal=True)
    yield replace(base, name="large-512")
    narrow = replace(base, head_size=264, value_size=72, heads=1)
    yield replace(
        narrow, name="large-bands", q_len=45, kv_len=70, window=(20, 0), out_of_reach="nan", **AT_END
    )
    yield replace(
        narrow,
        name="large-padding",
        batch=3,
        is_causal=False,
        mask="B11S",
        mask_kind="left",
        nan_padding=True,
        dropout_p=0.2,
        alibi="H",
    )
    yield replace(
        narrow,
        name="large-packed",
        call="packed",
        heads=2,
        q_lengths=(21, 0, 3),
        kv_lengths=(35, 3, 11),
        spare=50,
    )
    yield replace(base, name="large-320-float32", dtype=torch.float32, heads=1, head_size=320, value_size=72)
    yield replace(base, name="large-576-inference", heads=1, head_size=576, value_size=512, gradients=())
    yield learning_all(
        replace(
            base, name="large-everything", dtype=torch.float16, heads=1, head_size=448, bias="1HLS",
            sinks=True, dropout_p=0.2, softcap=5.0, relative_reach=4, alibi="H",
        )
    )  # fmt: skip


def out_of_reach() -> Iterator[Case]:
    """Cases with NaN or inf in the keys and values that no query can reach, which must have no effect."""
    dense = Case("", batch=1, heads=1, q_len=13, kv_len=43, is_causal=True, out_of_reach="nan")
    yield replace(dense, name="unseen-top-left")
    yield replace(
        dense, name="unseen-top-left-inf-128", out_of_reach="inf", head_size=128, heads=2, kv_heads=1
    )
    yield replace(
        dense, name="unseen-top-left-padding", batch=2, mask="B11S", mask_kind="left", nan_padding=True
    )
    yield replace(dense, name="unseen-offset", q_offset=13, window=(10, 0))
    yield replace(dense, name="unseen-offset-tensor", batch=3, q_offset=(-17, 13, 37), window=(10, 0))
    yield replace(dense, name="unseen-window-right", is_causal=False, window=(None, 3), out_of_reach="inf")
    at_end = replace(dense, q_offset="bottom_right", window=(14, 0))
    yield replace(at_end, name="unseen-window")
    yield replace(at_end, name="unseen-window-128", head_size=128)
    yield replace(at_end, name="unseen-window-decode", q_len=1, heads=4, kv_heads=1, gradients=())
    packed = Case("", "packed", heads=1, q_lengths=(19, 0, 1), kv_lengths=(45, 5, 23), out_of_reach="nan")
    yield replace(packed, name="unseen-packed", is_causal=True, window=(11, 0))
    cached = Case(
        "", "cached", kv_heads=1, kv_lengths=(70, 33), is_causal=True, window=(13, 0), out_of_reach="nan"
    )
    for tokens in (1, 19):
        yield replace(cached, name=f"unseen-cache-{tokens}", q_len=tokens)
    yield replace(cached, name="unseen-paged-19", q_len=19, page_size=16, out_of_reach="inf")
    # As a server leaves a cache whose early pages it has freed.
    freed = replace(cached, q_len=1, kv_lengths=(120,), window=(31, 0), page_size=16, stretches=False)
    yield replace(freed, name="unseen-freed-pages")
    yield replace(freed, name="unseen-wild-pages", wild_pages=True)
    yield replace(
        freed, name="unseen-wild-pages-256", wild_pages=True, page_size=256, q_len=4, kv_lengths=(330,)
    )
