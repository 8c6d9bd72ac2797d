"""Cases with a mask, a bias or a relative bias."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from attnx._tools.conformance.case import QKV, Case
from attnx._tools.conformance.cases.common import AT_END, FP16, FP32, GQA, WIDE, learning


def masks() -> Iterator[Case]:
    for kind in ("left", "right", "holes"):
        padded = Case(f"padding-{kind}", batch=3, heads=1, q_len=33, kv_len=70, mask="B11S", mask_kind=kind)
        yield padded
        yield replace(padded, name=f"padding-{kind}-nan", nan_padding=True, **AT_END)
    yield Case("padding-shared", mask="111S", mask_kind="right")
    for shape in ("LS", "1HLS", "B1LS", "BHLS", "BH1S", "B1L1"):
        yield Case(f"mask-{shape}", mask=shape, q_len=19, kv_len=31)
    yield Case("mask-blocks", mask="B1LS", mask_kind="blocks", heads=1, q_len=70)
    yield Case("mask-causal-odd", mask="BHLS", is_causal=True, term_layout="odd", **GQA)


def biases() -> Iterator[Case]:
    sizes: dict[str, Any] = {"q_len": 19, "kv_len": 31}
    for shape in ("1HLS", "B1LS", "B11S", "BHLS", "LS", "BH1S", "1H1S", "BHL1", "1H11"):
        yield Case(f"bias-{shape}", bias=shape, gradients=learning("bias"), **sizes)
    yield Case("bias-frozen", bias="1HLS")
    yield Case("only-d-bias", bias="1HLS", gradients=("bias",), **sizes)
    learned = Case("", bias="1HLS", gradients=learning("bias"))
    yield replace(learned, name="bias-causal-gqa", is_causal=True, window=(20, 0), **GQA)
    yield replace(learned, name="bias-float32-columns", term_dtype=FP32, term_layout="columns", **sizes)
    yield replace(learned, name="bias-expanded", bias="BHLS", term_layout="shared", **sizes)
    added = Case("", mask_kind="float", gradients=learning("attn_mask"), **sizes)
    for shape in ("1HLS", "B1LS", "B11S", "BHLS"):
        yield replace(added, name=f"float-mask-{shape}", mask=shape)
    yield replace(added, name="float-mask-frozen", mask="B1LS", gradients=QKV)
    yield replace(
        added, name="float-mask-and-bias", mask="B11S", bias="1HLS", gradients=("attn_mask", "bias")
    )
    pair = replace(learned, rows=3, heads=1, head_size=32, q_len=35, bias="B1HLS")
    yield replace(pair, name="pair-bias", mask="BN11S", mask_kind="right")
    yield replace(pair, name="pair-bias-frozen", gradients=QKV)


def aligned_biases() -> Iterator[Case]:
    """Biases whose rows hold whole vectors, which are read in another way, and on Hopper by other kernels."""
    base = Case("", batch=4, heads=1, q_len=19, kv_len=24, bias="1HLS", gradients=learning("bias"))
    yield replace(base, name="aligned-1HLS", heads=2)
    yield replace(base, name="aligned-B1LS", bias="B1LS", batch=2, heads=4, kv_heads=2)
    yield replace(base, name="aligned-expanded", bias="BHLS", batch=1, heads=2, term_layout="shared")
    yield replace(base, name="aligned-in-parts", bias="LS", batch=17, q_len=3, kv_len=16)
    yield replace(
        base, name="aligned-window", q_len=40, kv_len=40, is_causal=True, window=(11, 0), q_offset=-12
    )
    yield replace(base, name="aligned-deterministic", deterministic=True, term_layout="sliced")
    yield replace(base, name="aligned-only-d-bias", gradients=("bias",))
    yield replace(base, name="aligned-float32", term_dtype=FP32)
    yield replace(base, name="aligned-float16-large-scores", dtype=FP16, scale=1.0, spread=4.0)
    for kind in ("left", "holes"):
        yield replace(base, name=f"aligned-padding-{kind}", mask="B11S", mask_kind=kind, nan_padding=True)
    added = replace(base, mask_kind="float")
    yield replace(added, name="aligned-float-mask", mask="1HLS", bias=None, gradients=learning("attn_mask"))
    yield replace(added, name="aligned-float-key-mask", mask="B11S", gradients=learning("attn_mask", "bias"))
    pair = replace(base, batch=2, rows=4, head_size=32, bias="B1HLS")
    yield replace(pair, name="aligned-pair-bias", mask="BN11S", mask_kind="right")


def relative_biases() -> Iterator[Case]:
    learned = Case("", batch=1, q_len=59, gradients=learning("relative_bias"))
    for reach in (0, 3, 14, 70):
        yield replace(learned, name=f"relative-{reach}", relative_reach=reach)
    learned = replace(learned, relative_reach=7)
    yield replace(learned, name="relative-frozen", gradients=QKV)
    yield replace(learned, name="only-d-relative", gradients=("relative_bias",))
    yield replace(learned, name="relative-bottom-right", **GQA, **AT_END, **WIDE)
    yield replace(learned, name="relative-offset", q_offset=-21, **WIDE)
    t5 = replace(learned, batch=2, q_len=41, scale=1.0, term_dtype=FP32, relative_reach=14)
    yield replace(t5, name="t5", mask="B11S", mask_kind="right", dropout_p=0.1)
    yield replace(t5, name="t5-float16-large-scores", dtype=FP16, spread=4.0)


def long_terms() -> Iterator[Case]:
    """Calls so long, on a GPU, that a mask is scanned first and a term's ragged rows are copied."""
    base = Case("", batch=4, heads=1, q_len=19, kv_len=43, heads_on_gpu=160)
    for kind in ("left", "holes"):
        yield replace(base, name=f"long-padding-{kind}", mask="B11S", mask_kind=kind, nan_padding=True)
    yield replace(base, name="long-mask-blocks", mask="LS", mask_kind="blocks")
    yield replace(base, name="long-float-mask", mask="LS", mask_kind="float", gradients=learning("attn_mask"))
    yield replace(
        base, name="long-bias", bias="1HLS", gradients=learning("bias"), mask="B11S", mask_kind="right"
    )
    yield replace(base, name="long-few-queries", q_len=3, kv_len=71)
    yield replace(base, name="long-dropout", dropout_p=0.25)
    decode = replace(
        base, name="long-decode", q_len=1, kv_len=71, gradients=(), mask="B11S", mask_kind="left"
    )
    yield decode
    yield replace(decode, name="long-decode-float-mask", mask="BHLS", mask_kind="float", q_len=3)
