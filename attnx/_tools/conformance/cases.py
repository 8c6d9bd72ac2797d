"""The conformance cases. Each backend is held to all that its declaration admits.

Most are bf16 with head size 64, since every further dtype, size and mix of features costs a compilation.
Each feature also occurs alone with L == S or bottom-right positions, which is all that some libraries take.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from attnx._core.call import FP8_DTYPES
from attnx._core.spec import dtype_name
from attnx._tools.conformance import functions
from attnx._tools.conformance.case import QKV, Blocks, Case, DerivativeKind, Layout

FP16, FP32 = torch.float16, torch.float32
_SMALL: dict[str, Any] = {"batch": 1, "q_len": 31}
_WIDE: dict[str, Any] = {"q_len": 30, "kv_len": 67}
_TALL: dict[str, Any] = {"q_len": 67, "kv_len": 30}
_GQA: dict[str, Any] = {"batch": 1, "heads": 4, "kv_heads": 2}
_AT_END: dict[str, Any] = {"is_causal": True, "q_offset": "bottom_right"}


def _learning(*names: str) -> tuple[str, ...]:
    return (*QKV, *names)


def _sizes() -> Iterator[Case]:
    yield Case("plain")
    yield Case("inference", gradients=())
    yield Case("whole-tiles", batch=1, heads=1, q_len=64, is_causal=True)
    yield Case("one-key", kv_len=1)
    yield Case("one-query-one-key", batch=1, heads=1, q_len=1, is_causal=True)
    yield Case("wide", batch=1, **_WIDE)
    yield Case("tall", batch=1, **_TALL)
    yield Case("gqa", is_causal=True, **_GQA)
    yield Case("mqa-in-parts", batch=1, heads=13, kv_heads=1, q_len=19, kv_len=11)
    yield Case("packed-mqa-in-parts", "packed", heads=13, kv_heads=1, q_lengths=(14, 5), spare=1)
    yield Case("mqa", heads=3, kv_heads=1, **_SMALL)
    yield Case("gqa-128", head_size=128, is_causal=True, **_GQA)
    for name in QKV:
        yield Case(f"only-d-{name}", gradients=(name,), **_SMALL)
    for size in (8, 16, 20, 32, 80, 96, 128, 256):
        yield Case(f"head-{size}", head_size=size, is_causal=size % 32 != 0, **_SMALL)
    yield Case("head-192-128", head_size=192, value_size=128, is_causal=True, **_SMALL)
    # Tiles of two widths share a buffer here, which ptxas can get wrong: see triton/runtime/descriptors.py.
    yield Case("float32-64-32", dtype=FP32, value_size=32, mask="B1LS", **_SMALL)
    yield Case("float32-96", dtype=FP32, head_size=96, **_SMALL)
    yield Case("head-32-64", head_size=32, value_size=64, **_SMALL)
    for dtype, size in ((FP16, 64), (FP16, 128), (FP32, 20), (FP32, 64), (FP32, 256), (torch.float64, 16)):
        yield Case(f"{dtype_name(dtype)}-{size}", dtype=dtype, head_size=size, is_causal=True, **_SMALL)
    decode = Case("decode", heads=4, kv_heads=1, q_len=1, kv_len=150, gradients=(), **_AT_END)
    yield decode
    yield replace(decode, name="decode-4-tokens", q_len=4)
    yield replace(decode, name="decode-window", q_len=3, window=(25, 0))
    yield replace(decode, name="decode-padding", mask="B11S", mask_kind="left")
    yield Case("one-query-backward", q_len=1, kv_len=70)


def _strides() -> Iterator[Case]:
    for layout in ("contiguous", "sliced", "odd", "misaligned", "columns"):
        yield Case(f"layout-{layout}", layout=layout, d_out_layout=layout, is_causal=True, **_SMALL)
    yield Case("layout-shared-kv", kv_layout="shared", **_SMALL)
    d_out_layout: Layout
    for d_out_layout in ("contiguous", "odd", "constant"):
        yield Case(f"d-out-{d_out_layout}", d_out_layout=d_out_layout, **_SMALL)


def _positions() -> Iterator[Case]:
    yield Case("causal", is_causal=True, batch=1, q_len=70)
    for name, lengths in (("wide", _WIDE), ("tall", _TALL)):
        yield Case(f"top-left-{name}", batch=1, is_causal=True, **lengths)
        yield Case(f"bottom-right-{name}", batch=1, **_AT_END, **lengths)
    yield Case("offset", batch=1, is_causal=True, q_offset=13, **_WIDE)
    yield Case("offset-negative", is_causal=True, q_offset=-19, **_SMALL)
    yield Case("offset-hides-all", is_causal=True, q_offset=-50, **_SMALL)
    yield Case("offset-tensor", batch=3, heads=1, is_causal=True, q_offset=(-17, 0, 45), **_WIDE)
    yield Case("window-causal", batch=1, q_len=70, is_causal=True, window=(35, 0))
    for window in ((0, 0), (3, 5), (17, None), (None, 11), (90, 90)):
        yield Case(f"window-{window[0]}-{window[1]}", batch=1, heads=1, q_len=59, window=window)
    yield Case("window-bottom-right", batch=1, window=(12, 3), q_offset="bottom_right", **_WIDE)
    yield Case("window-past-the-keys", batch=1, window=(10, 2), **_TALL)


def _options() -> Iterator[Case]:
    for size in (64, 128):
        base = Case("", head_size=size, is_causal=True, **_SMALL)
        yield replace(base, name=f"alibi-{size}", alibi="H")
        yield replace(base, name=f"dropout-{size}", dropout_p=0.25)
        yield replace(base, name=f"softcap-{size}", softcap=2.0, spread=1.5)
        yield replace(base, name=f"sinks-learned-{size}", sinks=True, gradients=_learning("sinks"))
    yield Case("alibi-per-batch", alibi="BH")
    yield Case("alibi-bottom-right", batch=1, alibi="H", q_offset="bottom_right", **_WIDE)
    yield Case("alibi-bottom-right-causal", batch=1, alibi="H", **_AT_END, **_WIDE)
    yield Case("alibi-top-left", batch=1, alibi="H", **_TALL)
    yield Case("alibi-learned", alibi="H", is_causal=True, gradients=_learning("alibi_slopes"))
    yield Case("alibi-learned-per-batch", alibi="BH", q_offset=5, gradients=_learning("alibi_slopes"))
    yield Case("alibi-dropout-16", head_size=16, is_causal=True, alibi="H", dropout_p=0.1)
    yield Case("dropout-gqa", dropout_p=0.5, q_len=20, kv_len=45, **_GQA)
    yield Case("dropout-all", dropout_p=1.0, **_SMALL)
    yield Case("softcap-inference", softcap=2.0, gradients=(), **_SMALL)
    yield Case("softcap-wide-cap", softcap=50.0, window=(20, 0), is_causal=True, **_GQA)
    yield Case("sinks", sinks=True, is_causal=True, q_offset=-12, **_SMALL)
    yield Case("only-d-sinks", sinks=True, gradients=("sinks",))
    yield Case("sinks-lse", sinks=True, return_lse=True, gradients=_learning("sinks"), **_AT_END, **_TALL)
    yield Case("lse", return_lse=True)
    yield Case("lse-inference", return_lse=True, gradients=(), is_causal=True, **_SMALL)
    yield Case("lse-inference-empty-rows", return_lse=True, gradients=(), batch=1, **_AT_END, **_TALL)
    yield Case("lse-empty-rows", return_lse=True, batch=1, **_AT_END, **_TALL)
    yield Case("lse-odd-gradient", return_lse=True, d_out_layout="columns", **_SMALL)
    yield Case("deterministic", deterministic=True, is_causal=True, **_GQA)
    for scale in (0.0, -0.2, 1.0):
        yield Case(f"scale-{scale}", scale=scale, is_causal=True, **_SMALL)


def _masks() -> Iterator[Case]:
    for kind in ("left", "right", "holes"):
        padded = Case(f"padding-{kind}", batch=3, heads=1, q_len=33, kv_len=70, mask="B11S", mask_kind=kind)
        yield padded
        yield replace(padded, name=f"padding-{kind}-nan", nan_padding=True, **_AT_END)
    yield Case("padding-shared", mask="111S", mask_kind="right")
    for shape in ("LS", "1HLS", "B1LS", "BHLS", "BH1S", "B1L1"):
        yield Case(f"mask-{shape}", mask=shape, q_len=19, kv_len=31)
    yield Case("mask-blocks", mask="B1LS", mask_kind="blocks", heads=1, q_len=70)
    yield Case("mask-causal-odd", mask="BHLS", is_causal=True, term_layout="odd", **_GQA)


def _biases() -> Iterator[Case]:
    sizes: dict[str, Any] = {"q_len": 19, "kv_len": 31}
    for shape in ("1HLS", "B1LS", "B11S", "BHLS", "LS", "BH1S", "1H1S", "BHL1", "1H11"):
        yield Case(f"bias-{shape}", bias=shape, gradients=_learning("bias"), **sizes)
    yield Case("bias-frozen", bias="1HLS")
    yield Case("only-d-bias", bias="1HLS", gradients=("bias",), **sizes)
    learned = Case("", bias="1HLS", gradients=_learning("bias"))
    yield replace(learned, name="bias-causal-gqa", is_causal=True, window=(20, 0), **_GQA)
    yield replace(learned, name="bias-float32-columns", term_dtype=FP32, term_layout="columns", **sizes)
    yield replace(learned, name="bias-expanded", bias="BHLS", term_layout="shared", **sizes)
    added = Case("", mask_kind="float", gradients=_learning("attn_mask"), **sizes)
    for shape in ("1HLS", "B1LS", "B11S", "BHLS"):
        yield replace(added, name=f"float-mask-{shape}", mask=shape)
    yield replace(added, name="float-mask-frozen", mask="B1LS", gradients=QKV)
    yield replace(
        added, name="float-mask-and-bias", mask="B11S", bias="1HLS", gradients=("attn_mask", "bias")
    )
    pair = replace(learned, rows=3, heads=1, head_size=32, q_len=35, bias="B1HLS")
    yield replace(pair, name="pair-bias", mask="BN11S", mask_kind="right")
    yield replace(pair, name="pair-bias-frozen", gradients=QKV)


def _aligned_biases() -> Iterator[Case]:
    """Biases whose rows hold whole vectors, which are read in another way, and on Hopper by other kernels."""
    base = Case("", batch=4, heads=1, q_len=19, kv_len=24, bias="1HLS", gradients=_learning("bias"))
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
    yield replace(added, name="aligned-float-mask", mask="1HLS", bias=None, gradients=_learning("attn_mask"))
    yield replace(added, name="aligned-float-key-mask", mask="B11S", gradients=_learning("attn_mask", "bias"))
    pair = replace(base, batch=2, rows=4, head_size=32, bias="B1HLS")
    yield replace(pair, name="aligned-pair-bias", mask="BN11S", mask_kind="right")


def _relative_biases() -> Iterator[Case]:
    learned = Case("", batch=1, q_len=59, gradients=_learning("relative_bias"))
    for reach in (0, 3, 14, 70):
        yield replace(learned, name=f"relative-{reach}", relative_reach=reach)
    learned = replace(learned, relative_reach=7)
    yield replace(learned, name="relative-frozen", gradients=QKV)
    yield replace(learned, name="only-d-relative", gradients=("relative_bias",))
    yield replace(learned, name="relative-bottom-right", **_GQA, **_AT_END, **_WIDE)
    yield replace(learned, name="relative-offset", q_offset=-21, **_WIDE)
    t5 = replace(learned, batch=2, q_len=41, scale=1.0, term_dtype=FP32, relative_reach=14)
    yield replace(t5, name="t5", mask="B11S", mask_kind="right", dropout_p=0.1)
    yield replace(t5, name="t5-float16-large-scores", dtype=FP16, spread=4.0)


def _mixes() -> Iterator[Case]:
    terms = ("relative_bias", "alibi_slopes", "sinks")
    options: dict[str, Any] = {
        "heads": 4, "kv_heads": 2, "is_causal": True, "window": (17, 0), "softcap": 5.0, "alibi": "BH",
        "sinks": True, "relative_reach": 6, "return_lse": True, "scale": 0.2,
    }  # fmt: skip
    dense = Case("everything", q_len=19, kv_len=31, q_offset=(12, 9), dropout_p=0.2, **options)
    dense = replace(dense, mask="B1LS", bias="1HLS", deterministic=True, gradients=_learning("bias", *terms))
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
    yield replace(packed, dropout_p=0.2, spare=3, gradients=_learning(*terms))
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
    yield Case("flash-mix", window=(20, 0), alibi="BH", dropout_p=0.2, **_GQA, **_AT_END, **_WIDE)


def _short() -> Iterator[Case]:
    """Cases whose keys fit one tile on a GPU too."""
    base = Case("", q_len=23, stretches=False)
    for keys in (16, 23, 49, 77):
        yield replace(base, name=f"short-{keys}", q_len=keys, is_causal=keys == 77, batch=1)
    yield replace(base, name="short-inference", gradients=(), return_lse=True)
    yield replace(base, name="short-gqa", is_causal=True, window=(9, 0), **_GQA)
    yield replace(base, name="short-many-queries", batch=1, heads=1, q_len=1030, kv_len=13)
    yield replace(base, name="short-few-queries", q_len=3, kv_len=100, **_AT_END)
    yield replace(base, name="short-offset", is_causal=True, q_offset=-5, head_size=32, value_size=64)
    yield replace(base, name="short-unseen", q_len=13, kv_len=43, is_causal=True, out_of_reach="nan")
    yield replace(base, name="short-padding-nan", mask="B11S", mask_kind="holes", nan_padding=True)
    yield replace(base, name="short-mask-dropout", mask="B1LS", q_len=32, dropout_p=0.25)
    yield replace(base, name="short-float32", dtype=FP32, head_size=20, dropout_p=0.25)
    yield replace(base, name="short-float16-96", dtype=FP16, head_size=96, q_len=60, batch=1)
    learned = replace(base, mask_kind="float", gradients=_learning("attn_mask"), head_size=32)
    yield replace(learned, name="short-float-mask-in-parts", mask="1HLS", batch=17, heads=1, q_len=7)
    for shape in ("BHLS", "B11S"):
        yield replace(learned, name=f"short-float-mask-{shape}", mask=shape)
    pair = replace(base, rows=3, head_size=32, bias="B1HLS", gradients=_learning("bias"))
    yield replace(pair, name="short-pair-bias", mask="BN11S", mask_kind="right")
    everything = next(_mixes())
    yield replace(everything, name="short-everything", stretches=False, q_offset=12)


def _long_terms() -> Iterator[Case]:
    """Calls so long, on a GPU, that a mask is scanned first and a term's ragged rows are copied."""
    base = Case("", batch=4, heads=1, q_len=19, kv_len=43, heads_on_gpu=160)
    for kind in ("left", "holes"):
        yield replace(base, name=f"long-padding-{kind}", mask="B11S", mask_kind=kind, nan_padding=True)
    yield replace(base, name="long-mask-blocks", mask="LS", mask_kind="blocks")
    yield replace(
        base, name="long-float-mask", mask="LS", mask_kind="float", gradients=_learning("attn_mask")
    )
    yield replace(
        base, name="long-bias", bias="1HLS", gradients=_learning("bias"), mask="B11S", mask_kind="right"
    )
    yield replace(base, name="long-few-queries", q_len=3, kv_len=71)
    yield replace(base, name="long-dropout", dropout_p=0.25)
    decode = replace(
        base, name="long-decode", q_len=1, kv_len=71, gradients=(), mask="B11S", mask_kind="left"
    )
    yield decode
    yield replace(decode, name="long-decode-float-mask", mask="BHLS", mask_kind="float", q_len=3)


def _packed() -> Iterator[Case]:
    base = Case("packed", "packed", q_lengths=(37, 1, 18))
    yield base
    yield replace(base, name="packed-gqa-128", head_size=128, is_causal=True, **_GQA)
    yield replace(base, name="packed-spare-rows", spare=11, is_causal=True)
    yield replace(base, name="packed-spare-rows-nan", spare=11, nan_padding=True)
    yield replace(base, name="packed-only-spare-rows", q_lengths=(0, 0), spare=3)
    yield replace(base, name="packed-sliced", layout="sliced", d_out_layout="contiguous")
    yield replace(base, name="packed-dropout", dropout_p=0.25, is_causal=True)
    uneven = replace(base, heads=1, q_lengths=(0, 0, 20, 35, 4, 0), kv_lengths=(0, 5, 45, 12, 0, 0))
    yield replace(uneven, name="packed-empty-sequences")
    yield replace(uneven, name="packed-uneven-causal", is_causal=True)
    yield replace(uneven, name="packed-window", window=(11, 2))
    yield replace(uneven, name="packed-alibi", alibi="BH", heads=2)
    yield replace(uneven, name="packed-lse", is_causal=True, return_lse=True, spare=5, heads=2)


def _cached() -> Iterator[Case]:
    base = Case(
        "", "cached", heads=4, kv_heads=2, q_len=1, kv_lengths=(70, 0, 1, 33), spare=5, is_causal=True
    )
    for tokens in (1, 4):
        yield replace(base, name=f"cache-{tokens}", q_len=tokens)
    yield replace(base, name="cache-full-contiguous", spare=0, layout="contiguous")
    yield replace(base, name="cache-long-128", head_size=128, kv_heads=1, kv_lengths=(301,))
    yield replace(base, name="cache-not-causal", q_len=4, is_causal=False)
    yield replace(base, name="cache-window", q_len=4, window=(20, 0))
    yield replace(base, name="cache-alibi", q_len=4, alibi="BH")
    yield replace(base, name="cache-sinks-lse", sinks=True, return_lse=True)
    for page_size in (1, 7, 16, 256):
        yield replace(base, name=f"paged-{page_size}", page_size=page_size, q_len=4 if page_size == 7 else 1)
    prefill = replace(base, heads=2, kv_heads=1, q_len=131, kv_lengths=(170,), stretches=False)
    yield replace(prefill, name="cache-prefill")
    yield replace(prefill, name="paged-prefill", page_size=16)


def _serving() -> Iterator[Case]:
    mixed = Case(
        "", "cached", heads=4, kv_heads=2, q_lengths=(1, 0, 21, 1), kv_lengths=(70, 9, 33, 1), spare=2,
        is_causal=True,
    )  # fmt: skip
    yield replace(mixed, name="mixed", return_lse=True, heads_on_gpu=42)
    yield replace(mixed, name="mixed-decoding", q_lengths=(1, 1), kv_lengths=(150, 3), return_lse=True)
    paged = replace(mixed, page_size=16, kv_heads=1, q_lengths=(43, 1), kv_lengths=(50, 61), heads_on_gpu=24)
    yield replace(paged, name="mixed-paged")
    yield replace(paged, name="mixed-wild-pages", window=(13, 0), out_of_reach="nan", wild_pages=True)
    yield replace(
        mixed, name="mixed-everything", heads=2, kv_heads=1, is_causal=False, alibi="BH", sinks=True,
        softcap=5.0, return_lse=True, score_mod=functions.every_way, mask_mod=functions.striped,
        heads_on_gpu=48,
    )  # fmt: skip
    e4m3, e5m2 = FP8_DTYPES
    fp8 = Case("", "cached", heads=4, kv_heads=2, q_len=1, kv_lengths=(150, 0, 33), spare=5, is_causal=True)
    yield replace(fp8, name="fp8-e4m3", cache_dtype=e4m3, cache_scales="K", head_size=128, return_lse=True)
    fp8 = replace(fp8, dtype=torch.float16, kv_lengths=(40, 19))
    yield replace(
        fp8, name="fp8-e5m2-paged", cache_dtype=e5m2, cache_scales="number", page_size=16, softcap=5.0
    )
    yield replace(fp8, name="fp8-prefill-40", cache_dtype=e4m3, head_size=40, q_len=17)
    yield replace(paged, name="fp8-mixed", dtype=torch.float16, cache_dtype=e4m3, cache_scales="scalar")
    mla = replace(fp8, kv_heads=1, head_size=576, value_size=512, values_in_keys=True, scale=0.07)
    yield replace(mla, name="mla", kv_lengths=(90, 19))
    yield replace(mla, name="mla-paged", page_size=16, q_len=2, heads=16)
    yield replace(mla, name="mla-fp8-prefill", cache_dtype=e4m3, heads=1, q_len=17, kv_lengths=(30,))
    yield replace(mla, name="mla-96-40", head_size=96, value_size=40)


def _large_heads() -> Iterator[Case]:
    base = Case("", batch=1, kv_heads=1, q_len=19, head_size=512, is_causal=True)
    yield replace(base, name="large-512")
    narrow = replace(base, head_size=264, value_size=72, heads=1)
    yield replace(
        narrow, name="large-bands", q_len=45, kv_len=70, window=(20, 0), out_of_reach="nan", **_AT_END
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
    yield _learning_all(
        replace(
            base, name="large-everything", dtype=torch.float16, heads=1, head_size=448, bias="1HLS",
            sinks=True, dropout_p=0.2, softcap=5.0, relative_reach=4, alibi="H",
        )
    )  # fmt: skip


def _out_of_reach() -> Iterator[Case]:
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


def _learning_all(case: Case) -> Case:
    return replace(case, gradients=_learning(*case.term_names))


def _score_functions() -> Iterator[Case]:
    base = Case("", batch=1, q_len=29, kv_len=35)
    two_entries, large = replace(base, batch=2, heads=1, heads_on_gpu=2), replace(base, head_size=128)
    cases = (
        replace(base, name="score-by-head-and-query", score_mod=functions.gated, kv_heads=1, **_AT_END),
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
    return map(_learning_all, cases)


def _mask_functions() -> Iterator[Case]:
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
        q_len=19, kv_len=43, mask="B1LS", mask_kind="blocks", **_AT_END,
    )  # fmt: skip


def _block_masks() -> Iterator[Case]:
    gap, listed = Blocks(functions.with_a_gap), Blocks(functions.every_third_hidden, "lists", "BH")
    odd = listed._replace(size=(11, 7), size_on_gpu=(100, 72))
    base = Case("", batch=1, heads=1, heads_on_gpu=4, q_len=37, kv_len=53, blocks=listed)
    yield replace(
        base, name="blocks-created-128", blocks=gap, head_size=128, q_len=59, kv_len=59, is_causal=True
    )
    yield replace(base, name="blocks-listed-gqa", heads=2, kv_heads=1)
    yield replace(base, name="blocks-odd", blocks=odd, batch=2, **_AT_END)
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
        score_mod=functions.distant, q_offset=10, gradients=_learning("by_distance"),
    )  # fmt: skip
    yield replace(base, name="short-blocks", q_len=19, kv_len=41, head_size=32, stretches=False)
    decode = replace(base, heads=4, kv_heads=2, q_len=3, kv_len=101, gradients=(), **_AT_END)
    yield replace(decode, name="blocks-decode", batch=2, blocks=listed._replace(shape="B1"))
    yield replace(decode, name="blocks-decode-per-head", q_len=1)


def _functions_in_sequences() -> Iterator[Case]:
    packed = Case(
        "packed-functions",
        "packed",
        heads=1,
        heads_on_gpu=2,
        q_lengths=(21, 0, 18),
        kv_lengths=(35, 3, 11),
        spare=3,
    )
    yield _learning_all(replace(packed, score_mod=functions.every_way, mask_mod=functions.striped))
    yield _learning_all(replace(packed, name="packed-score-read-twice", score_mod=functions.forgetting))
    tree = Case(
        "", "cached", kv_heads=1, q_len=7, kv_lengths=(70, 7, 33), spare=5, mask_mod=functions.in_the_tree
    )
    yield replace(tree, name="cache-tree")
    yield replace(tree, name="paged-tree-score", page_size=16, score_mod=functions.every_way)


def _row_maxima() -> Iterator[Case]:
    base = Case("", batch=1, return_max=True, **_AT_END)
    yield _learning_all(
        replace(base, name="max-sinks-empty-rows", q_len=35, kv_len=19, sinks=True, return_lse=True)
    )
    yield replace(base, name="max-inference-128", head_size=128, q_len=35, scale=-0.1, gradients=())
    yield replace(base, name="max-decode", heads=4, kv_heads=1, q_len=3, kv_len=150, sinks=True, gradients=())


_GROUPS = (
    _sizes,
    _strides,
    _positions,
    _options,
    _masks,
    _biases,
    _aligned_biases,
    _relative_biases,
    _mixes,
    _short,
    _long_terms,
    _packed,
    _cached,
    _serving,
    _large_heads,
    _out_of_reach,
    _score_functions,
    _mask_functions,
    _block_masks,
    _functions_in_sequences,
    _row_maxima,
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
