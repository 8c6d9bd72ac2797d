"""`explain` for packed and cached calls, against what the calls themselves do."""

import pytest
import torch

import attnx
from attnx import InvalidInputError, explain, kvcache_attention, varlen_attention
from attnx._core.call import FP8_DTYPES
from attnx._routing import announcing

pytestmark = pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning")

OFFSETS = torch.tensor([0, 2, 6])


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def packed(**changes):
    operands = learned(6, 4, 16), learned(9, 2, 16), learned(9, 2, 16)
    offsets = {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": torch.tensor([0, 4, 9])}
    return varlen_attention, operands, offsets | {"max_seqlen_q": 4, "max_seqlen_k": 5} | changes


def cached(fp8=None, **changes):
    query = learned(6, 4, 16) if "cu_seqlens_q" in changes else learned(2, 4, 3, 16)
    cache = learned(2, 2, 8, 16)
    if fp8 is not None:
        query, cache = query.half(), cache.detach().to(fp8)
    return kvcache_attention, (query, cache, cache), {"cache_seqlens": torch.tensor([5, 8])} | changes


def to_meta(x):
    return x.to("meta") if isinstance(x, torch.Tensor) else x


@pytest.fixture
def routed(monkeypatch):
    """The backend and the description of each call that runs."""
    found = []
    monkeypatch.setattr(
        announcing, "observers", [lambda call: found.append((call.backend.name, str(call.spec)))]
    )
    return found


CALLS = {
    "packed": packed(),
    "packed with options": packed(is_causal=True, dropout_p=0.1, sinks=learned(4), return_lse=True),
    "packed and deterministic": packed(deterministic=True, window=(2, 0), alibi_slopes=torch.rand(2, 4)),
    "packed with a function": packed(score_mod=lambda score, b, h, i, j: score + i - j),
    "packed and forced": packed(backend="math"),
    "cached": cached(),
    "cached with options": cached(is_causal=False, softcap=5.0, relative_bias=learned(4, 3), return_lse=True),
    "cached with a function": cached(mask_mod=lambda b, h, i, j: i != j),
    "cached and forced": cached(backend=["flash", "math"]),
    "paged": cached(block_table=torch.tensor([[1, 0], [0, 1]])),
    "packed queries": cached(cu_seqlens_q=OFFSETS),
    "bounded packed queries": cached(cu_seqlens_q=OFFSETS, max_seqlen_q=4),
    "e4m3": cached(FP8_DTYPES[0], k_scale=learned(2), v_scale=0.5),
    "e5m2": cached(FP8_DTYPES[1], cu_seqlens_q=OFFSETS, block_table=torch.tensor([[1], [0]])),
}


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("name", CALLS)
def test_the_answer_is_the_route_of_the_call(name, grad_mode, routed):
    function, operands, options = CALLS[name]
    with grad_mode():
        decision = explain(*operands, **options)
        on_meta = {name: to_meta(x) for name, x in options.items()}
        assert explain(*map(to_meta, operands), **on_meta, device="cpu") == decision
        assert not routed
        for _ in range(2):  # the second may find its route prepared
            function(*operands, **options)
    assert routed == [(decision.backend, decision.call)] * 2
    may_train = grad_mode is torch.enable_grad or "dropout_p" in options  # dropout is routed as in training
    assert ("backward" in decision.call) == (function is varlen_attention and may_train)


@pytest.mark.parametrize("call", [packed(), cached()], ids=["packed", "cached"])
def test_autocast_and_use_backend_count(call, routed):
    function, operands, options = call
    with torch.autocast("cpu", torch.bfloat16), attnx.use_backend("math"):
        decision = explain(*operands, **options)
        function(*operands, **options)
    assert routed == [(decision.backend, decision.call)]
    assert (decision.backend, decision.call.split()[1]) == ("math", "bfloat16")


@pytest.mark.parametrize(
    ("name", "count"), [("packed", 1), ("packed", 2), ("packed", 4), ("cached", 1), ("packed queries", 1)]
)
def test_offsets_and_lengths_may_be_given_by_position(name, count):
    _, operands, options = CALLS[name]
    ordered, named = list(options.values())[:count], dict(list(options.items())[count:])
    assert explain(*operands, *ordered, **named) == explain(*operands, **options)


@pytest.mark.parametrize(
    "call",
    [
        packed(cu_seqlens_k=torch.tensor([0, 9])),
        packed(cu_seqlens_q=[0, 2, 6]),
        packed(max_seqlen_k=4),
        packed(sinks=torch.zeros(3)),
        packed(backend="flush"),
        (varlen_attention, cached()[1], packed()[2]),
        cached(cache_seqlens=None),
        cached(cache_seqlens=torch.tensor([5, 9])),
        cached(block_table=torch.tensor([[0], [2]])),
        cached(max_seqlen_q=3),
        cached(k_scale=2.0),
        cached(FP8_DTYPES[0], v_scale=torch.ones(3)),
    ],
)
def test_bad_input_gets_the_functions_own_error(call):
    function, operands, options = call
    with pytest.raises((InvalidInputError, TypeError)) as real:
        function(*operands, **options)
    with pytest.raises(real.type) as explained:
        explain(*operands, **options)
    assert str(explained.value) == str(real.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_seqlens_q": OFFSETS}, "varlen_attention: missing .* 'cu_seqlens_k'"),
        ({"block_table": OFFSETS}, "kvcache_attention: missing .* 'cache_seqlens'"),
        (cached(dropout_p=0.1)[2], "kvcache_attention: .* 'dropout_p'"),
        (packed(enable_gqa=True)[2], "varlen_attention: .* 'enable_gqa'"),
    ],
)
def test_a_missing_or_foreign_argument_names_the_function(options, message):
    with pytest.raises(TypeError, match=message):
        explain(*cached()[1], **options)


def test_a_table_without_pages_needs_no_kernel():
    _, operands, options = cached(cache_seqlens=torch.zeros(2).int(), block_table=torch.zeros(2, 0).int())
    assert explain(*operands, **options).fitting == ["math"]


def test_a_cached_call_has_vmap_but_no_derivative(routed):
    _, (query, *caches), options = cached()
    decision = explain(query, *caches, **options, derivative="vmap")
    torch.vmap(lambda x: kvcache_attention(x, *caches, **options))(query[None])
    assert routed == [(decision.backend, decision.call)]
    with pytest.raises(InvalidInputError, match="no gradient and no tangent"):
        explain(query, *caches, **options, derivative="tangent")
    assert "tangent" in explain(*packed()[1], **packed()[2], derivative="tangent").call
