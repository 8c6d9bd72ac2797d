"""Cases of dense calls without a mask or a bias: sizes, strides, positions and the other options."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from attnx._core.spec import dtype_name
from attnx._tools.conformance.case import QKV, Case, Layout
from attnx._tools.conformance.cases.common import (
    AT_END,
    FP16,
    FP32,
    GQA,
    SMALL,
    TALL,
    WIDE,
    learning,
    learning_all,
)


def sizes() -> Iterator[Case]:
    yield Case("plain")
    yield Case("inference", gradients=())
    yield Case("whole-tiles", batch=1, heads=1, q_len=64, is_causal=True)
    yield Case("one-key", kv_len=1)
    yield Case("one-query-one-key", batch=1, heads=1, q_len=1, is_causal=True)
    yield Case("wide", batch=1, **WIDE)
    yield Case("tall", batch=1, **TALL)
    yield Case("gqa", is_causal=True, **GQA)
    yield Case("mqa-in-parts", batch=1, heads=13, kv_heads=1, q_len=19, kv_len=11)
    yield Case("packed-mqa-in-parts", "packed", heads=13, kv_heads=1, q_lengths=(14, 5), spare=1)
    yield Case("mqa", heads=3, kv_heads=1, **SMALL)
    yield Case("gqa-128", head_size=128, is_causal=True, **GQA)
    for name in QKV:
        yield Case(f"only-d-{name}", gradients=(name,), **SMALL)
    for size in (8, 16, 20, 32, 80, 96, 128, 256):
        yield Case(f"head-{size}", head_size=size, is_causal=size % 32 != 0, **SMALL)
    yield Case("head-192-128", head_size=192, value_size=128, is_causal=True, **SMALL)
    # Tiles of two widths share a buffer here, which ptxas can get wrong: see triton/runtime/descriptors.py.
    yield Case("float32-64-32", dtype=FP32, value_size=32, mask="B1LS", **SMALL)
    yield Case("float32-96", dtype=FP32, head_size=96, **SMALL)
    yield Case("head-32-64", head_size=32, value_size=64, **SMALL)
    for dtype, size in ((FP16, 64), (FP16, 128), (FP32, 20), (FP32, 64), (FP32, 256), (torch.float64, 16)):
        yield Case(f"{dtype_name(dtype)}-{size}", dtype=dtype, head_size=size, is_causal=True, **SMALL)
    decode = Case("decode", heads=4, kv_heads=1, q_len=1, kv_len=150, gradients=(), **AT_END)
    yield decode
    yield replace(decode, name="decode-4-tokens", q_len=4)
    yield replace(decode, name="decode-window", q_len=3, window=(25, 0))
    yield replace(decode, name="decode-padding", mask="B11S", mask_kind="left")
    yield Case("one-query-backward", q_len=1, kv_len=70)


def strides() -> Iterator[Case]:
    for layout in ("contiguous", "sliced", "odd", "misaligned", "columns"):
        yield Case(f"layout-{layout}", layout=layout, d_out_layout=layout, is_causal=True, **SMALL)
    yield Case("layout-shared-kv", kv_layout="shared", **SMALL)
    d_out_layout: Layout
    for d_out_layout in ("contiguous", "odd", "constant"):
        yield Case(f"d-out-{d_out_layout}", d_out_layout=d_out_layout, **SMALL)


def positions() -> Iterator[Case]:
    yield Case("causal", is_causal=True, batch=1, q_len=70)
    for name, lengths in (("wide", WIDE), ("tall", TALL)):
        yield Case(f"top-left-{name}", batch=1, is_causal=True, **lengths)
        yield Case(f"bottom-right-{name}", batch=1, **AT_END, **lengths)
    yield Case("offset", batch=1, is_causal=True, q_offset=13, **WIDE)
    yield Case("offset-negative", is_causal=True, q_offset=-19, **SMALL)
    yield Case("offset-hides-all", is_causal=True, q_offset=-50, **SMALL)
    yield Case("offset-tensor", batch=3, heads=1, is_causal=True, q_offset=(-17, 0, 45), **WIDE)
    yield Case("window-causal", batch=1, q_len=70, is_causal=True, window=(35, 0))
    for window in ((0, 0), (3, 5), (17, None), (None, 11), (90, 90)):
        yield Case(f"window-{window[0]}-{window[1]}", batch=1, heads=1, q_len=59, window=window)
    yield Case("window-bottom-right", batch=1, window=(12, 3), q_offset="bottom_right", **WIDE)
    yield Case("window-past-the-keys", batch=1, window=(10, 2), **TALL)


def options() -> Iterator[Case]:
    for size in (64, 128):
        base = Case("", head_size=size, is_causal=True, **SMALL)
        yield replace(base, name=f"alibi-{size}", alibi="H")
        yield replace(base, name=f"dropout-{size}", dropout_p=0.25)
        yield replace(base, name=f"softcap-{size}", softcap=2.0, spread=1.5)
        yield replace(base, name=f"sinks-learned-{size}", sinks=True, gradients=learning("sinks"))
    yield Case("alibi-per-batch", alibi="BH")
    yield Case("alibi-bottom-right", batch=1, alibi="H", q_offset="bottom_right", **WIDE)
    yield Case("alibi-bottom-right-causal", batch=1, alibi="H", **AT_END, **WIDE)
    yield Case("alibi-top-left", batch=1, alibi="H", **TALL)
    yield Case("alibi-learned", alibi="H", is_causal=True, gradients=learning("alibi_slopes"))
    yield Case("alibi-learned-per-batch", alibi="BH", q_offset=5, gradients=learning("alibi_slopes"))
    yield Case("alibi-dropout-16", head_size=16, is_causal=True, alibi="H", dropout_p=0.1)
    yield Case("dropout-gqa", dropout_p=0.5, q_len=20, kv_len=45, **GQA)
    yield Case("dropout-all", dropout_p=1.0, **SMALL)
    yield Case("softcap-inference", softcap=2.0, gradients=(), **SMALL)
    yield Case("softcap-wide-cap", softcap=50.0, window=(20, 0), is_causal=True, **GQA)
    yield Case("sinks", sinks=True, is_causal=True, q_offset=-12, **SMALL)
    yield Case("only-d-sinks", sinks=True, gradients=("sinks",))
    yield Case("sinks-lse", sinks=True, return_lse=True, gradients=learning("sinks"), **AT_END, **TALL)
    yield Case("lse", return_lse=True)
    yield Case("lse-inference", return_lse=True, gradients=(), is_causal=True, **SMALL)
    yield Case("lse-inference-empty-rows", return_lse=True, gradients=(), batch=1, **AT_END, **TALL)
    yield Case("lse-empty-rows", return_lse=True, batch=1, **AT_END, **TALL)
    yield Case("lse-odd-gradient", return_lse=True, d_out_layout="columns", **SMALL)
    yield Case("deterministic", deterministic=True, is_causal=True, **GQA)
    for scale in (0.0, -0.2, 1.0):
        yield Case(f"scale-{scale}", scale=scale, is_causal=True, **SMALL)


def row_maxima() -> Iterator[Case]:
    base = Case("", batch=1, return_max=True, **AT_END)
    yield learning_all(
        replace(base, name="max-sinks-empty-rows", q_len=35, kv_len=19, sinks=True, return_lse=True)
    )
    yield replace(base, name="max-inference-128", head_size=128, q_len=35, scale=-0.1, gradients=())
    yield replace(base, name="max-decode", heads=4, kv_heads=1, q_len=3, kv_len=150, sinks=True, gradients=())
