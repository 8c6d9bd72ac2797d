"""Packed queries, fp8 caches and shared caches in `kvcache_attention`, against its plain form."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import attnx
from attnx import InvalidInputError, kvcache_attention
from attnx._core.call import FP8_DTYPES
from benchmarks import serving as benchmark
from tests.conformance.support import OWN_KERNELS

E4M3 = torch.float8_e4m3fn
KERNELS = [name for name in OWN_KERNELS if name == "triton.portable"]
BACKENDS = ["math", "chunked", *KERNELS]

pytestmark = pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning")


def offsets(lengths, device=None):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device)


@pytest.mark.parametrize("backend", ["math", "chunked"])
@pytest.mark.parametrize("sequences", [3, 40])  # many short ones run as batches
@pytest.mark.parametrize("dtype", [torch.float16, E4M3], ids=str)
def test_packed_queries_give_what_each_sequence_does_alone(dtype, sequences, backend):
    new, lengths = torch.randint(4, (sequences,)).tolist(), torch.randint(3, 9, (sequences,))
    keys, values = torch.randn(2, sequences * 2, 2, 4, 16).to(dtype)
    query, table = torch.randn(sum(new), 4, 16).half(), torch.randperm(sequences * 2).view(-1, 2)
    slopes, options = torch.rand(sequences, 4), {"window": (4, 0), "return_lse": True}
    if dtype is E4M3:
        options |= {"k_scale": torch.tensor([0.5, 2.0]), "v_scale": 3}
    out, lse = kvcache_attention(
        query, keys, values, lengths, block_table=table, cu_seqlens_q=offsets(new), alibi_slopes=slopes,
        backend=backend, **options,
    )  # fmt: skip
    for i, parts in enumerate(zip(query.split(new), out.split(new), lse.split(new, 1), strict=True)):
        own = {"block_table": table[i, None], "alibi_slopes": slopes[i], "backend": "math"}
        alone = kvcache_attention(
            parts[0].transpose(0, 1)[None], keys, values, lengths[i, None], **own, **options
        )
        assert_close((parts[1].transpose(0, 1), parts[2]), (alone[0][0], alone[1][0]), atol=4e-3, rtol=2e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=str)
def test_every_fp8_value_is_read_exactly(dtype, backend, device):
    values = torch.arange(256, dtype=torch.uint8, device=device).view(dtype).view(4, 1, 1, 64)
    query, lengths = torch.zeros(4, 1, 1, 64, device=device).half(), torch.ones(4, device=device).int()
    out = kvcache_attention(query, query.to(dtype), values, lengths, backend=backend)
    assert_close(out, values.half(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [2.0**-20, 2.0**20])
def test_a_query_beyond_float16s_range_meets_an_fp8_cache(size, backend, device):
    query, lengths = torch.randn(1, 2, 1, 64, device=device).bfloat16(), torch.tensor([20], device=device)
    keys, values = torch.randn(2, 1, 1, 20, 64, device=device).to(E4M3)
    out = kvcache_attention(query * size, keys, values, lengths, k_scale=1 / size, backend=backend)
    expected = kvcache_attention(query.float(), keys.float(), values.float(), lengths, backend="math")
    assert_close(out.float(), expected, atol=4e-3, rtol=8e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_values_that_are_the_keys_first_columns_are_read_from_the_keys(backend, device):
    query, lengths = torch.randn(1, 2, 1, 48, device=device).half(), torch.tensor([20], device=device)
    keys, others = torch.randn(2, 1, 1, 20, 48, device=device).half()
    # The first call leaves a plan, and the others have its sizes and strides.
    for values in (keys[..., :32], keys[..., 16:], others[..., :32]):
        expected = kvcache_attention(query, keys, values.contiguous(), lengths, backend="math")
        assert_close(
            kvcache_attention(query, keys, values, lengths, backend=backend), expected, atol=2e-3, rtol=0
        )


# Each is a backend, with tokens, heads, a head size and a page size that reach one of its kernels.
READERS = [(name, 6, 2, 16, 4) for name in ("chunked", *KERNELS)]
READERS += [("triton.hopper", 300, 40, size, 16) for size in (64, 320) if "triton.hopper" in OWN_KERNELS]


@pytest.mark.parametrize(("backend", "tokens", "heads", "size", "page"), READERS)
@pytest.mark.parametrize("bad", [[-(2**31), 2**31 - 1, 3], [5, 2, -1], [0, 900, 901]], ids=str)
def test_unchecked_offsets_lengths_and_pages_reach_nothing_outside_the_tensors(
    bad, backend, tokens, heads, size, page, device, monkeypatch
):
    def between_nans(*shape):
        x = torch.full((3, *shape), torch.nan, dtype=torch.half, device=device)
        return x[1].normal_()

    monkeypatch.setattr("attnx._runtime.indices.may_read", lambda _: False)  # as on a GPU
    bad = torch.tensor(bad, dtype=torch.int32, device=device)
    query, (keys, values) = between_nans(tokens, heads, size), (between_nans(3, 1, page, size) for _ in "kv")
    options = {"block_table": bad.repeat(2, 1), "is_causal": False, "backend": backend}
    kvcache_attention(query, keys, values, bad[1:], cu_seqlens_q=bad, **options)  # leaves some rows unwritten
    good = offsets([tokens - 1, 1], device)
    out = kvcache_attention(query, keys, values, bad[1:], cu_seqlens_q=good, **options)
    assert out.isfinite().all()


@pytest.mark.parametrize("backend", KERNELS)
def test_large_heads_give_nan_gradients_to_a_sequence_past_its_stated_bound(backend, device, monkeypatch):
    monkeypatch.setattr("attnx._runtime.indices.may_read", lambda _: False)  # as on a GPU
    long = 300 if device.type == "cuda" else 20
    leaves = [torch.randn(n, 1, 264, device=device).half().requires_grad_() for n in (4, 3 + long, 3 + long)]
    packing = offsets([3, 1], device), offsets([3, long], device), 3, 3
    for gradient in torch.autograd.grad(
        attnx.varlen_attention(*leaves, *packing, backend=backend).sum(), leaves
    ):
        assert gradient[:3].isfinite().all()
        assert gradient[3:].isnan().all()


def arguments(**changes):
    keys = torch.zeros(2, 3, 8, 16).to(E4M3)
    given = {"query": torch.zeros(5, 6, 16).half(), "key_cache": keys, "value_cache": keys}
    return given | {"cache_seqlens": torch.tensor([8, 4]), "cu_seqlens_q": offsets([4, 1])} | changes


HALF_CACHES = dict.fromkeys(("key_cache", "value_cache"), torch.zeros(2, 3, 8, 16).half())
BAD = {
    r"k_scale has shape \[6\], but must be \[\] or \[Hkv\] = \[3\]": {"k_scale": torch.ones(6)},
    r"v_scale has shape \[2, 3\]": {"v_scale": torch.ones(2, 3)},
    "k_scale has dtype torch.float16, but must be torch.float32": {"k_scale": torch.ones(3).half()},
    "v_scale is nan, but must be finite": {"v_scale": torch.nan},
    "k_scale is given, but the cache has dtype torch.float16": {"k_scale": 1.0, **HALF_CACHES},
    "over an fp8 cache it must be torch.float16 or": {"query": torch.zeros(5, 6, 16)},
    "value has dtype torch.float16, but must be torch.float8_e4m3fn": {
        "value_cache": HALF_CACHES["key_cache"]
    },
    r"with cu_seqlens_q it must be \[tokens, H, D\]": {"query": torch.zeros(2, 6, 1, 16).half()},
    "for B = 3 sequences": {"cu_seqlens_q": offsets([3, 1, 1])},
    r"cache_seqlens has shape \[1\]": {"cache_seqlens": torch.tensor([8])},
    "must start at 0, never fall, and end within the 5 tokens": {"cu_seqlens_q": offsets([4, 2])},
    "max_seqlen_q is 3, but a sequence has 4 tokens": {"max_seqlen_q": 3},
    "max_seqlen_q is 4, but needs cu_seqlens_q": {"max_seqlen_q": 4, "cu_seqlens_q": None},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_even_after_a_good_call(message):
    kvcache_attention(**arguments())
    with pytest.raises(InvalidInputError, match=message):
        kvcache_attention(**arguments(**BAD[message]))


@pytest.mark.parametrize("backend", ["triton.portable", "triton.hopper"])
def test_the_kernels_refuse_more_packed_rows_than_they_can_count(backend):
    def objections(tokens):
        query = torch.empty(tokens, 256, 16, dtype=torch.half, device="meta")
        cache, indices = query.new_empty(2, 2, 64, 16), query.new_empty(3, dtype=torch.int32)
        options = {"cu_seqlens_q": indices, "device": "sm_90", "assume": {"triton": "3.6.0"}}
        return attnx.explain(query, cache, cache, indices[:2], **options).rejected.get(backend)

    assert objections(2**23) is None
    assert "not 8388609 times 256/2; split the batch" in str(objections(2**23 + 1)[0])


def test_a_call_of_one_sequence_does_not_vouch_for_more_offsets():
    keys = torch.zeros(1, 3, 8, 16).to(E4M3)
    one = {"key_cache": keys, "value_cache": keys, "cache_seqlens": torch.tensor([8])}
    kvcache_attention(**arguments(**one, cu_seqlens_q=offsets([5])))
    with pytest.raises(InvalidInputError, match="for B = 2 sequences"):
        kvcache_attention(**arguments(**one))


@pytest.mark.parametrize("k_scale", [0.5, torch.tensor([0.5, 1, 2])], ids=["number", "tensor"])
def test_compiled_and_mapped_calls_give_the_eager_result(k_scale):
    keys, queries = torch.randn(2, 3, 8, 16).to(E4M3), torch.randn(2, 5, 6, 16).half()
    given = arguments(key_cache=keys, value_cache=keys, k_scale=k_scale, v_scale=torch.tensor(3.0))

    def attend(query):
        return kvcache_attention(**given | {"query": query})

    expected = torch.stack([attend(x) for x in queries])
    assert_close(torch.compile(attend, backend="aot_eager", fullgraph=True)(queries[0]), expected[0])
    assert_close(torch.func.vmap(attend)(queries), expected)


def test_a_learned_scale_gives_the_result_no_gradient():
    for learns in (False, False, True, True):
        assert not kvcache_attention(**arguments(k_scale=torch.ones(3, requires_grad=learns))).requires_grad


def test_the_benchmark_holds_each_result_to_its_peers():
    rows = benchmark.main(["--toy", "--only", "*-1k", "mla-16", "fp8-decode-pages-16"])
    assert [row["peer"] for row in rows] == ["sdpa", "fa3", "attnx, bf16", "fa4"]
    assert all(rows[i]["difference"] < 0.01 for i in (0, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=str)
def test_an_fp8_cache_of_128k_keys_is_as_accurate_as_a_half_one_and_is_not_copied(dtype):
    query, lengths = torch.randn(1, 8, 1, 128, device="cuda").bfloat16(), torch.tensor([2**17], device="cuda")
    keys, values = (torch.randn(2, 1, 2, 2**17, 128, device="cuda") + 0.5).to(dtype)
    keys[:, :, 0] = query[:, ::4, 0].to(dtype)  # a sink, which leaves the other keys tiny weights
    exact = kvcache_attention(query.double(), keys.double(), values.double(), lengths, backend="math")
    half = kvcache_attention(query, keys.bfloat16(), values.bfloat16(), lengths, backend="triton")
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), attnx.kvcache_attention(query, keys, values, lengths)
    assert torch.cuda.max_memory_allocated() - before < keys.nbytes / 8
    assert (found - exact).norm() < 1.5 * (half - exact).norm()
