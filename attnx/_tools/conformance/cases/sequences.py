"""Cases of packed sequences and of KV caches."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from attnx._core.call import FP8_DTYPES
from attnx._tools.conformance import functions
from attnx._tools.conformance.case import Case
from attnx._tools.conformance.cases.common import (
    GQA,
)


def packed() -> Iterator[Case]:
    base = Case("packed", "packed", q_lengths=(37, 1, 18))
    yield base
    yield replace(base, name="packed-gqa-128", head_size=128, is_causal=True, **GQA)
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


def cached() -> Iterator[Case]:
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


def serving() -> Iterator[Case]:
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
