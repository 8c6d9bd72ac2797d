"""Bad arguments get an error that names the value and the remedy, before any backend runs."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attnx
from attnx._routing import announcing

NAN, INF = float("nan"), float("inf")
zeros = torch.zeros


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def operands(q, kv, names=("query", "key", "value")):
    return dict(zip(names, (zeros(q), zeros(kv), zeros(kv)), strict=True))


CACHES = ("query", "key_cache", "value_cache")
GOOD = {
    "dense": (attnx.scaled_dot_product_attention, operands((2, 4, 3, 8), (2, 4, 5, 8))),
    "packed": (
        attnx.varlen_attention,
        operands((6, 4, 8), (7, 2, 8))
        | {"cu_seqlens_q": integers(0, 2, 6), "cu_seqlens_k": integers(0, 3, 7)}
        | {"max_seqlen_q": 4, "max_seqlen_k": 4},
    ),
    "cached": (
        attnx.kvcache_attention,
        operands((2, 4, 1, 8), (2, 2, 5, 8), CACHES) | {"cache_seqlens": integers(5, 2)},
    ),
    "paged": (
        attnx.kvcache_attention,
        operands((2, 4, 1, 8), (3, 2, 4, 8), CACHES)
        | {"cache_seqlens": integers(5, 2), "block_table": integers([0, 1], [2, -1])},
    ),
}


def assert_refused(kind, changes, message, error=attnx.InvalidInputError):
    """The good call goes first, so that a cached route gets its chance to let the bad one through."""
    function, good = GOOD[kind]
    function(**good)
    ran = []
    announcing.observers.append(ran.append)
    try:
        with pytest.raises(error, match=message):
            function(**good | changes)
    finally:
        announcing.observers.remove(ran.append)
    assert not ran


def named(rows):
    return [pytest.param(*row, id=f"{'-'.join(row[-2])}-{index}") for index, row in enumerate(rows)]


def test_the_error_is_what_both_torch_and_python_would_raise():
    assert issubclass(attnx.InvalidInputError, ValueError)
    assert issubclass(attnx.InvalidInputError, RuntimeError)


BAD_OPTIONS = [
    ({"window": (-1, 0)}, r"window is \(-1, 0\).*Pass None, not -1"),
    ({"window": 4}, r"window is 4.*\(left, right\)"),
    ({"window": (1, 2, 3)}, "window is"),
    ({"window": (1.0, 0)}, "window is"),
    ({"window": (True, 0)}, "window is"),
    ({"softcap": 0}, "softcap is 0.*above 0.*None"),
    ({"softcap": -1.0}, "softcap is -1.0"),
    ({"softcap": NAN}, "softcap is nan"),
    ({"softcap": INF}, "softcap is inf"),
    ({"softcap": 1e39}, r"softcap is 1e\+39.*to 1e\+30.*None"),
    ({"softcap": 1e-46}, "softcap is 1e-46.*from 1e-30"),
    ({"scale": NAN}, "scale is nan.*finite"),
    ({"scale": -INF}, "scale is -inf"),
    ({"alibi_slopes": zeros(3)}, r"shape \[3\].*\[H\] = \[4\].*\[B, H\] = \[2, 4\]"),
    ({"alibi_slopes": zeros(4, 1, 1)}, r"alibi_slopes has shape \[4, 1, 1\]"),
    ({"alibi_slopes": zeros(3, 4)}, r"alibi_slopes has shape \[3, 4\]"),
    ({"alibi_slopes": integers(1, 2, 3, 4)}, "alibi_slopes has dtype torch.int32"),
    ({"alibi_slopes": zeros(4, device="meta")}, "alibi_slopes is on meta, but query is on cpu"),
    ({"sinks": zeros(2)}, r"sinks has shape \[2\].*\[4\]"),
    ({"sinks": zeros(1, 4)}, "sinks has shape"),
    ({"relative_bias": zeros(4, 6)}, r"shape \[4, 6\].*\[H, 2R \+ 1\]"),
    ({"relative_bias": zeros(31, 4)}, "t5_relative_bias"),
    ({"relative_bias": zeros(4, 0)}, "relative_bias has shape"),
    ({"backend": "cudnnn"}, "Unknown backend 'cudnnn'.*chunked.*math"),
    ({"backend": "math,nothing"}, "Unknown backend 'nothing'"),
    ({"backend": 3}, "backend is 3"),
    ({"backend": []}, r"backend is \[\]"),
    ({"query": zeros(8)}, r"query has shape \[8\]"),
]


@pytest.mark.parametrize("kind", ["dense", "packed", "cached"])
@pytest.mark.parametrize(("changes", "message"), named(BAD_OPTIONS))
def test_options_of_every_call(kind, changes, message):
    assert_refused(kind, changes, message)


WRONG_TYPES = [
    ({"query": [[1.0]]}, "query must be a tensor, not list"),
    ({"alibi_slopes": [0.5] * 4}, "alibi_slopes must be a tensor"),
    ({"sinks": 0.0}, "sinks must be a tensor"),
    ({"scale": "auto"}, "scale must be a number"),
    ({"scale": torch.tensor(1.0, requires_grad=True)}, "scale must be a number"),
    ({"softcap": zeros(4)}, "softcap must be a number"),
    ({"is_causal": "yes"}, "is_causal must be a bool"),
    ({"return_lse": 0}, "return_lse must be a bool"),
    ({"deterministic": 0}, "deterministic must be a bool"),
]


@pytest.mark.parametrize("kind", ["dense", "packed", "cached"])
@pytest.mark.parametrize(("changes", "message"), named(WRONG_TYPES))
def test_wrong_types(kind, changes, message):
    assert_refused(kind, changes, message, TypeError)


def endless(*shape):
    """A tensor of any shape that takes no memory."""
    return zeros(()).expand(shape)


TOO_LONG = 2**28 + 1
LONG_KEYS, LONG_TOKENS = endless(2, 4, TOO_LONG, 8), endless(TOO_LONG, 2, 8)
PAST_THE_LAST_POSITION = [
    ("dense", {"query": LONG_KEYS}, f"{TOO_LONG} queries"),
    ("dense", {"key": LONG_KEYS, "value": LONG_KEYS}, f"{TOO_LONG} keys"),
    ("packed", {"query": LONG_TOKENS}, f"{TOO_LONG} queries"),
    ("packed", {"key": LONG_TOKENS, "value": LONG_TOKENS}, f"{TOO_LONG} keys"),
    ("packed", {"max_seqlen_q": TOO_LONG}, f"max_seqlen_q is {TOO_LONG}"),
    ("cached", {"key_cache": LONG_KEYS, "value_cache": LONG_KEYS}, f"{TOO_LONG} keys"),
    ("paged", {"block_table": integers(0).expand(2, 2**26 + 1)}, f"{2**28 + 4} keys"),
]


@pytest.mark.parametrize(("kind", "changes", "message"), named(PAST_THE_LAST_POSITION))
def test_lengths_past_the_last_position(kind, changes, message):
    assert_refused(kind, changes, f"{message}.*{2**28}")


def test_the_last_position_is_admitted():
    x = zeros(1, 1, 2**28, 8, device="meta")
    assert attnx.explain(x, x, x, device="cpu").backend == "sdpa.cpu"


def test_a_traced_length_is_checked_when_it_is_known():
    def attend(x):
        return attnx.scaled_dot_product_attention(x, x, x)

    graph = make_fx(attend, tracing_mode="symbolic")(endless(2, 4, 5, 8))
    with pytest.raises(attnx.InvalidInputError, match=f"{TOO_LONG} queries"):
        graph(LONG_KEYS)


@pytest.mark.parametrize("backend", ["chunked", "math"])
def test_the_extreme_softcaps_are_right(backend):
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    q[:, :, 0] = 0  # a product of 0, which an overflowing quotient would turn into NaN

    def attend(**options):
        return attnx.scaled_dot_product_attention(q, k, v, backend=backend, **options)

    torch.testing.assert_close(attend(softcap=1e30), attend())
    torch.testing.assert_close(attend(softcap=1e-30), attend(scale=0))


BAD_TENSORS = [
    ("dense", {"key": zeros(2, 4, 5, 8).half()}, "key has dtype torch.float16, but must be torch.float32"),
    ("dense", {"value": zeros(2, 4, 5, 8, device="meta")}, r"value is on meta.*\.to\(query.device\)"),
    ("dense", {"key": zeros(2, 4, 5, 8).to_sparse()}, "key is sparse"),
    ("dense", {"key": zeros(2, 4, 5, 7)}, "head size 8 and key 7"),
    ("dense", {"value": zeros(2, 4, 6, 8)}, "key has length 5 and value 6"),
    ("dense", operands((2, 4, 3, 8), (2, 2, 5, 8)), "enable_gqa=True"),
    ("dense", operands((2, 4, 3, 8), (2, 3, 5, 8)) | {"enable_gqa": True}, "4 heads.*no multiple of the 3"),
    ("dense", operands((2, 4, 3, 8), (3, 4, 5, 8)), "is 3 against 2"),
    ("dense", {"attn_mask": zeros(2, 5)}, r"\[2, 5\].*\[2, 4, 3, 5\].*\[:, None, None, :\]"),
    ("dense", {"attn_mask": zeros(3, 5).long()}, "attn_mask has dtype torch.int64.*torch.bool"),
    ("dense", {"bias": zeros(4, 5, 3)}, r"bias has shape \[4, 5, 3\].*\[1, H, L, S\]"),
    ("dense", {"bias": zeros(3, 5).bool()}, "bias has dtype torch.bool"),
    ("dense", {"dropout_p": 1.1}, r"dropout_p is 1.1.*\[0, 1\]"),
    ("dense", {"q_offset": 0.0}, "q_offset is 0.0"),
    ("dense", {"q_offset": None}, "q_offset is None"),
    ("dense", {"q_offset": False}, "q_offset is False"),
    ("dense", {"q_offset": 2**31}, "q_offset is 2147483648.*within"),
    ("dense", {"q_offset": zeros(2)}, "q_offset has dtype torch.float32"),
    ("dense", {"q_offset": integers(0, 0, 0)}, r"q_offset has shape \[3\].*\[2\]"),
    ("packed", {"query": zeros(1, 6, 4, 8)}, r"\[query tokens, H, D\]"),
    ("packed", {"value": zeros(8, 2, 8)}, "shapes"),
    ("packed", operands((6, 4, 8), (7, 3, 8)), "no multiple of the 3"),
    ("packed", {"dropout_p": -0.5}, "dropout_p is -0.5"),
    ("packed", {"cu_seqlens_q": torch.tensor([0.0, 2, 6])}, "cu_seqlens_q has dtype torch.float32"),
    ("packed", {"cu_seqlens_q": integers(0)}, r"\[sequences \+ 1\]"),
    ("packed", {"cu_seqlens_k": integers(0, 3, 5, 7)}, "3 offsets and cu_seqlens_k 4"),
    ("packed", {"cu_seqlens_q": integers(1, 2, 6)}, "must start at 0"),
    ("packed", {"cu_seqlens_q": integers(0, 4, 3)}, "never fall"),
    ("packed", {"cu_seqlens_k": integers(0, 4, 8)}, "within the 7 tokens"),
    ("packed", {"max_seqlen_q": 3}, "max_seqlen_q is 3, but a sequence has 4"),
    ("packed", {"max_seqlen_k": torch.tensor(4)}, "max_seqlen_k.*Python integer"),
    ("cached", {"query": zeros(2, 4, 8)}, r"\[B, H, L, D\]"),
    ("cached", {"query": zeros(3, 4, 1, 8)}, "shapes"),
    ("cached", {"value_cache": zeros(2, 2, 6, 8)}, "shapes"),
    ("cached", {"cache_seqlens": integers(5)}, r"cache_seqlens has shape \[1\].*\[2\]"),
    ("cached", {"cache_seqlens": zeros(2)}, "cache_seqlens has dtype"),
    ("cached", {"cache_seqlens": integers(6, 2)}, r"holds 6.*\[0, 5\]"),
    ("cached", {"cache_seqlens": integers(5, -1)}, "holds -1"),
    ("cached", {"cache_seqlens": torch.tensor([2**32 + 1, 2])}, "holds 4294967297"),
    ("paged", {"cache_seqlens": integers(9, 2)}, r"holds 9.*\[0, 8\]"),
    ("paged", {"cache_seqlens": integers(5, 5)}, "names page -1"),
    ("paged", {"block_table": integers([0, 3], [2, 0])}, "names page 3.*0 to 2"),
    ("paged", {"block_table": integers([0, 1])}, r"block_table has shape \[1, 2\]"),
    ("paged", {"block_table": zeros(2, 2)}, "block_table has dtype"),
]


@pytest.mark.parametrize(("kind", "changes", "message"), named(BAD_TENSORS))
def test_tensors(kind, changes, message):
    assert_refused(kind, changes, message)


def test_a_cached_window_does_not_admit_its_look_alikes():
    function, good = GOOD["dense"]
    function(**good, window=(1, 0))
    for window in ((1.0, 0), (True, False)):
        assert_refused("dense", {"window": window}, "window is")


def test_an_unknown_backend_is_an_error_with_nothing_to_compute():
    assert_refused("dense", {"query": zeros(2, 4, 0, 8), "backend": "nothing"}, "Unknown backend")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("packed", {"cu_seqlens_k": integers(0, 4, 8)}),
        ("cached", {"cache_seqlens": integers(6, 2)}),
        ("paged", {"block_table": integers([0, 3], [2, 0])}),
    ],
)
def test_values_on_a_gpu_are_checked_on_request(kind, changes, monkeypatch):
    monkeypatch.setenv("ATTNX_CHECK", "1")
    function, good = GOOD[kind]
    arguments = {name: x.cuda() if torch.is_tensor(x) else x for name, x in (good | changes).items()}
    with pytest.raises(attnx.InvalidInputError, match=next(iter(changes))):
        function(**arguments)
