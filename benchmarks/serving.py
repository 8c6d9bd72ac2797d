"""Times large heads, MLA decoding, fp8 caches and mixed batches, each against its peer.

    python -m benchmarks.serving --json serving.json
    python -m benchmarks.serving --only 'mla*' --backend triton.portable
    python -m benchmarks.serving --toy    # on a CPU

MLA's peer is FlashAttention-3 (the wheel fa3-fwd), and a mixed batch's is flash-attn-4. A peer that is not
installed is left out. The difference between the two results is a norm, relative to that of the peer's.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import attnx
from attnx.backends.flash.adapter import installed_version
from benchmarks.matches import Match, Setup, Workloads, run_matches

_LATENT, _ROTARY = 512, 64


def large_heads(setup: Setup, heads: int, kv_heads: int, length: int, trains: bool) -> Match:
    """A causal step, whose result is the query's gradient, or else a forward that is not causal."""
    (length,) = setup.sized(length)
    tensors = [
        setup.heads_first(1, n, length, 512).requires_grad_(trains) for n in (heads, kv_heads, kv_heads)
    ]
    d_out = torch.randn_like(tensors[0])

    def run(attend: Callable[..., Tensor]) -> Tensor:
        out = attend(*tensors, is_causal=trains)
        return torch.autograd.grad(out, tensors, d_out)[0] if trains else out

    def sdpa(query: Tensor, *cache: Tensor, is_causal: bool) -> Tensor:
        # With enable_gqa, torch has only its math kernel at this head size.
        repeated = [x.repeat_interleave(heads // kv_heads, 1) if heads > kv_heads else x for x in cache]
        return torch.nn.functional.scaled_dot_product_attention(query, *repeated, is_causal=is_causal)

    ours = functools.partial(attnx.scaled_dot_product_attention, enable_gqa=True, backend=setup.backend)
    return Match(lambda: run(ours), "sdpa", lambda: run(sdpa))


def mla(
    setup: Setup, heads: int, batch: int = 64, keys: int = 4096, page: int = 0, ragged: bool = False
) -> Match:
    batch, keys = setup.sized(batch, keys)
    lengths = torch.linspace(keys, keys // 4 if ragged else keys, batch).int().tolist()
    query, counts = setup.heads_first(batch, heads, 1, _LATENT + _ROTARY), setup.integers(lengths)
    cache, table = setup.cache(lengths, 1, _LATENT + _ROTARY, page)
    inputs, scale = (query, cache, cache[..., :_LATENT], counts), 192**-0.5

    def ours() -> Tensor:
        return attnx.kvcache_attention(*inputs, block_table=table, scale=scale, backend=setup.backend)

    if setup.is_toy or not importlib.util.find_spec("fa3_fwd_interface"):
        return Match(ours, "fa3", None)
    from fa3_fwd_interface import flash_attn_with_kvcache

    # That wheel is built without pages.
    dense = cache.transpose(1, 2) if table is None else cache.transpose(1, 2)[table].flatten(1, 2)
    (qv, q), (v, k) = (x.split((_LATENT, _ROTARY), 3) for x in (query.transpose(1, 2), dense))
    options = {"qv": qv, "cache_seqlens": counts, "softmax_scale": scale, "causal": True}
    return Match(ours, "fa3", lambda: flash_attn_with_kvcache(q, k, v, **options).transpose(1, 2))


def fp8_decode(setup: Setup, batch: int = 32, keys: int = 8192, page: int = 0) -> Match:
    """The peer is our own kernel on the same cache in bf16."""
    batch, keys = setup.sized(batch, keys)
    query, counts = setup.heads_first(batch, 32, 1, 128), setup.integers([keys] * batch)
    (key, table), (value, _) = (setup.cache([keys] * batch, 8, 128, page) for _ in range(2))
    stored = [(x * 16).to(torch.float8_e4m3fn) for x in (key, value)]
    exact = [x.to(torch.bfloat16) / 16 for x in stored]
    attend = functools.partial(attnx.kvcache_attention, block_table=table, backend=setup.backend)
    return Match(
        lambda: attend(query, *stored, counts, k_scale=1 / 16, v_scale=1 / 16),
        "attnx, bf16",
        lambda: attend(query, *exact, counts),
    )


def mixed(setup: Setup, prefills: int = 4, tokens: int = 2048, decodes: int = 60, keys: int = 4096) -> Match:
    """Whole prompts beside decoding steps, with 32 heads of 128 in 8 groups, on pages of 16."""
    prefills, tokens, decodes, keys = setup.sized(prefills, tokens, decodes, keys)
    lengths = [tokens] * prefills + [keys] * decodes
    offsets = [0, *itertools.accumulate([tokens] * prefills + [1] * decodes)]
    query, counts = setup.randn(offsets[-1], 32, 128), setup.integers(lengths)
    (key, table), (value, _) = (setup.cache(lengths, 8, 128, 16) for _ in range(2))
    packing = {"cu_seqlens_q": setup.integers(offsets), "max_seqlen_q": tokens}

    def ours() -> Tensor:
        return attnx.kvcache_attention(
            query, key, value, counts, block_table=table, backend=setup.backend, **packing
        )

    if setup.is_toy or not installed_version("flash-attn-4"):
        return Match(ours, "fa4", None)
    from flash_attn.cute.interface import flash_attn_varlen_func

    inputs = query, key.transpose(1, 2), value.transpose(1, 2)
    options = {"seqused_k": counts, "page_table": table, "causal": True, **packing}
    return Match(ours, "fa4", lambda: flash_attn_varlen_func(*inputs, **options)[0])


WORKLOADS: Workloads = {
    "head-512": lambda setup: large_heads(setup, 16, 2, 8192, trains=True),
    "head-512-1k": lambda setup: large_heads(setup, 16, 2, 1024, trains=True),
    "vae-512": lambda setup: large_heads(setup, 1, 1, 16384, trains=False),
    "vae-512-4k": lambda setup: large_heads(setup, 1, 1, 4096, trains=False),
    "mla-16": lambda setup: mla(setup, 16),
    "mla-128": lambda setup: mla(setup, 128),
    "mla-128-pages-64": lambda setup: mla(setup, 128, page=64),
    "mla-16-pages-16-ragged": lambda setup: mla(setup, 16, 150, page=16, ragged=True),
    "mla-128-b2": lambda setup: mla(setup, 128, 2, 65536),
    "fp8-decode": fp8_decode,
    "fp8-decode-pages-16": lambda setup: fp8_decode(setup, page=16),
    "fp8-decode-b1": lambda setup: fp8_decode(setup, 1, 131072),
    "mixed": mixed,
    "mixed-1k": lambda setup: mixed(setup, keys=1024),
    "mixed-one-prefill": lambda setup: mixed(setup, 1, 512, 200, 2048),
    "prefills": lambda setup: mixed(setup, 2, 8192, 0),
}


def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    return run_matches(WORKLOADS, __doc__, arguments)


if __name__ == "__main__":
    main()
