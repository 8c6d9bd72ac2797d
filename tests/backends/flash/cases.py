"""Cases for the paths that only the flash adapters have."""

from dataclasses import replace

import torch

from attnx._tools.conformance import Case

_SINKS = {"sinks": True, "gradients": ("query", "key", "value", "sinks")}
_LSE = {"return_lse": True, "gradients": ()}
_AT_END = {"is_causal": True, "q_offset": "bottom_right"}
_UNEVEN = Case("", "packed", q_lengths=(20, 0, 35), kv_lengths=(6, 5, 12), spare=7, is_causal=True)
_CACHE = Case("", "cached", heads=4, kv_heads=2, q_len=3, kv_lengths=(70, 0, 2), spare=5, is_causal=True)

EDGE_CASES = (
    Case("top-left-window-wide", q_len=20, kv_len=67, window=(5, 3)),
    Case("top-left-window-tall-sinks", q_len=67, kv_len=20, window=(5, 3), return_lse=True, **_SINKS),
    Case("window-past-the-keys-far", q_len=67, kv_len=10, window=(None, 20), q_offset="bottom_right"),
    Case("empty-rows-lse", q_len=67, kv_len=30, **_AT_END, **_LSE),
    Case("alibi-causal-lse", alibi="BH", q_len=30, kv_len=67, **_AT_END, **_LSE),
    Case("alibi-causal-sinks-empty-rows", alibi="H", q_len=67, kv_len=30, **_AT_END, **_SINKS),
    Case("alibi-one-query-lse", alibi="H", q_len=1, kv_len=30, **_AT_END, **_LSE),
    Case("odd-terms", alibi="BH", term_layout="columns", heads=1),
    Case("sinks-float64", term_dtype=torch.float64, **_SINKS),
    Case("dropout-sinks", dropout_p=0.25, **_SINKS),
    Case("gqa-192-128", batch=1, heads=2, kv_heads=1, head_size=192, value_size=128),
    replace(_UNEVEN, name="packed-alibi-causal-lse", alibi="H", **_LSE),
    replace(_UNEVEN, name="packed-sinks", **_SINKS),
    replace(_UNEVEN, name="packed-sinks-lse", return_lse=True, **_SINKS),
    replace(_UNEVEN, name="packed-wide-right-side", is_causal=False, window=(3, 14)),
    replace(_UNEVEN, name="packed-open-right-side", is_causal=False, window=(3, None)),
    replace(_UNEVEN, name="packed-one-query-gqa", q_lengths=(1, 0, 1), kv_heads=1),
    replace(_UNEVEN, name="packed-no-queries", q_lengths=(0, 0, 0)),
    replace(_UNEVEN, name="packed-many-spare-rows", spare=200),
    replace(_UNEVEN, name="packed-keys-without-queries", is_causal=False),
    replace(_UNEVEN, name="packed-repeatable-without-keys", kv_lengths=(6, 5, 0), deterministic=True),
    replace(_UNEVEN, name="packed-window-more-keys", kv_lengths=(6, 5, 90), window=(3, 0)),
    replace(_UNEVEN, name="packed-shared-heads", kv_layout="shared"),
    Case("window-cuts-keys-alibi-lse", q_len=1, kv_len=67, window=(9, 0), alibi="H", **_AT_END, **_LSE),
    Case("window-cuts-keys-sinks", q_len=20, kv_len=67, window=(9, 0), **_AT_END, **_SINKS),
    Case("repeatable-long", batch=1, heads=1, q_len=3, kv_len=2049, deterministic=True, stretches=False),
    replace(_CACHE, name="cache-window-alibi-lse", window=(9, 0), alibi="H", return_lse=True),
    replace(_CACHE, name="cache-alibi-lse", alibi="H", return_lse=True),
    replace(_CACHE, name="paged-128", page_size=128),
)

_LONG = Case("", heads=4, kv_heads=2, q_len=1, gradients=(), stretches=False)
_LONG_CACHE = replace(_LONG, call="cached", kv_lengths=(8000, 1500, 0), spare=192, is_causal=True)

SPLIT_CASES = (
    replace(_LONG, name="split-dense", batch=1, kv_len=8192, layout="contiguous"),
    replace(_LONG_CACHE, name="split-cache", sinks=True, return_lse=True),
    replace(_LONG_CACHE, name="split-paged", page_size=16),
)
