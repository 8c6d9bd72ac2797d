import copy

import pytest
import torch

import attnx
from attnx.nn import DotProductAttention

OPTIONS = {"is_causal": True, "window": (3, 0), "softcap": 2.0}
FROM_BHSD = {"bhsd": (0, 1, 2, 3), "bshd": (0, 2, 1, 3), "sbhd": (2, 0, 1, 3)}


@pytest.fixture
def qkv():
    """Six heads on three, and another head size for value."""
    return [torch.randn(shape, requires_grad=True) for shape in ((2, 6, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4))]


def formula(*qkv, **options):
    return attnx.scaled_dot_product_attention(*qkv, enable_gqa=True, backend="math", **options)


@pytest.mark.parametrize("layout", FROM_BHSD)
def test_dense_layouts(qkv, layout):
    module = DotProductAttention(softmax_scale=0.6, layout=layout, alibi=True, **OPTIONS)
    terms = {
        "attn_mask": torch.rand(2, 1, 1, 7) > 0.2,
        "bias": torch.randn(6, 5, 7),
        "relative_bias": torch.randn(6, 5),
        "sinks": torch.randn(6),
        "q_offset": 2,
    }
    out = module(*(x.permute(FROM_BHSD[layout]) for x in qkv), **terms)
    expected = formula(*qkv, scale=0.6, alibi_slopes=attnx.alibi_slopes(6), **OPTIONS, **terms)
    expected, d_out = expected.permute(FROM_BHSD[layout]), torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        torch.autograd.grad(out, qkv, d_out), torch.autograd.grad(expected, qkv, d_out)
    )
    assert layout == "bhsd" or out.is_contiguous()


def test_packed_layout(qkv):
    packed = [x.transpose(1, 2).flatten(0, 1) for x in qkv]
    offsets = {"cu_seqlens_q": torch.tensor([0, 5, 10]), "cu_seqlens_k": torch.tensor([0, 7, 14])}
    module = DotProductAttention(layout="thd", alibi=True, **OPTIONS)
    expected = formula(*qkv, alibi_slopes=attnx.alibi_slopes(6), q_offset=2, **OPTIONS)
    out = module(*packed, **offsets, max_seqlen_q=5, max_seqlen_k=7)
    torch.testing.assert_close(out, expected.transpose(1, 2).flatten(0, 1))


def test_compiles_whole(qkv):
    module = DotProductAttention(layout="bshd", alibi=True, **OPTIONS)
    operands = [x.transpose(1, 2) for x in qkv]
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*operands), module(*operands))


def test_dropout_follows_the_mode(qkv):
    module = DotProductAttention(dropout_p=1.0)
    assert not module(*qkv).any()
    torch.testing.assert_close(module.eval()(*qkv), formula(*qkv))


def test_slopes_survive_casts_meta_and_inference_mode():
    x = torch.randn(1, 11, 40, 8, requires_grad=True)
    with torch.device("meta"):
        module = DotProductAttention(alibi=True)
    module = copy.deepcopy(module).to_empty(device="cpu").bfloat16()
    with torch.inference_mode():
        module(x, x, x)
    out = module(x, x, x)
    out.sum().backward()
    torch.testing.assert_close(out, formula(x, x, x, alibi_slopes=attnx.alibi_slopes(11)))
    assert not module.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm_factor": 8.0}, "softmax_scale = 1 / norm_factor = 0.125"),
        ({"softmax_scale": torch.inf}, "softmax_scale is inf"),
        ({"layout": "bsh"}, "layout is 'bsh'"),
        ({"dropout_p": 2}, "dropout_p is 2"),
        ({"window": (-1, 0)}, "window is"),
        ({"strategy": "ulysses"}, "need a mesh"),
        ({"mesh": object(), "layout": "thd"}, "no packed"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(attnx.InvalidInputError, match=message):
        DotProductAttention(**options)


@pytest.mark.parametrize(
    ("options", "rank", "arguments", "message"),
    [
        ({}, 3, {}, "has 4 dimensions"),
        ({}, 4, {"max_seqlen_q": 2}, "need layout='thd'"),
        ({"layout": "thd"}, 3, {"max_seqlen_q": 2}, "needs cu_seqlens_q"),
        ({"alibi": True}, 4, {"alibi_slopes": torch.ones(2)}, "only one"),
        ({"mesh": object()}, 4, {"q_offset": 1}, "no bias or q_offset"),
        ({"backend": "nothing"}, 4, {}, "Unknown backend"),
    ],
)
def test_bad_calls(options, rank, arguments, message):
    x = torch.zeros([2] * rank)
    with pytest.raises(attnx.InvalidInputError, match=message):
        DotProductAttention(**options)(x, x, x, **arguments)


@pytest.mark.parametrize("flag", ["is_causal", "alibi", "deterministic"])
def test_a_flag_is_a_bool(flag):
    with pytest.raises(TypeError, match=f"{flag} must be a bool"):
        DotProductAttention(**{flag: "False"})
