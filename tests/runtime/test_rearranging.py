"""Masks and biases that one batch dimension cannot express, such as Swin's [1, N, H, L, S]."""

import itertools

import pytest
import torch

import attnx
from attnx._api import dense

B, N, H, L, S, D = 3, 2, 4, 5, 6, 8


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture
def dispatched(monkeypatch):
    """The calls that take the general path to a backend."""
    calls, dispatch = [], dense.dispatch
    monkeypatch.setattr(dense, "dispatch", lambda call: calls.append(call) or dispatch(call))
    return calls


def assert_matches_expanded(query, key, value, **options):
    """Compare with the same call in which no term is shared."""
    scores = (*query.shape[:-1], S)
    terms = {name: options[name].expand(scores) for name in ("attn_mask", "bias") if name in options}
    leaves = [x for x in (query, key, value, *options.values()) if getattr(x, "requires_grad", False)]

    def results(**options):
        out, lse = attnx.scaled_dot_product_attention(
            query, key, value, enable_gqa=True, return_lse=True, **options
        )
        return out, lse, *torch.autograd.grad(out.sin().sum() + lse.sin().sum(), leaves)

    found = results(**options)
    assert found[0].is_contiguous()
    torch.testing.assert_close(found, results(**options | terms, backend="math"))


@pytest.mark.parametrize("bias_batch", [None, *itertools.product((1, B), (1, N))], ids=str)
@pytest.mark.parametrize("mask_heads", [1, H])
def test_swins_mask(bias_batch, mask_heads):
    terms = {"attn_mask": rand(1, N, mask_heads, L, S)}
    if bias_batch is not None:
        terms["bias"] = rand(*bias_batch, H, 1, S)
    assert_matches_expanded(rand(B, N, H, L, D), rand(B, N, 2, S, D), rand(B, N, 2, S, D), **terms)


@pytest.mark.parametrize("key", [(S, D), (N, 1, S, D), (B, 1, 2, S, D)], ids=str)
@pytest.mark.parametrize("mask", [(N, H, L, S), (N, 1, 1, S)], ids=str)
def test_operands_that_broadcast(key, mask):
    assert_matches_expanded(rand(B, N, H, L, D), rand(*key), rand(B, N, H, S, D), attn_mask=rand(*mask))


@pytest.mark.parametrize("slopes", [(H,), (1, H), (B, N, H)], ids=str)
@pytest.mark.parametrize("offsets", [(), (1,), (B, N)], ids=str)
def test_other_options_move_along(slopes, offsets):
    options = {"alibi_slopes": rand(*slopes), "q_offset": torch.randint(4, offsets), "is_causal": True}
    options |= {"sinks": rand(H), "relative_bias": rand(H, 5), "attn_mask": rand(1, N, H, L, S) > -1}
    assert_matches_expanded(rand(B, N, H, L, D), rand(B, N, 2, S, D), rand(B, N, 2, S, D), **options)


def test_every_sharing_of_three_batch_dimensions():
    batch = (2, 3, 4)
    operands = rand(*batch, 2, L, D), rand(*batch, 1, S, D), rand(*batch, 1, S, D)
    for mask, bias in itertools.product(itertools.product(*[(1, size) for size in batch]), repeat=2):
        assert_matches_expanded(*operands, attn_mask=rand(*mask, 2, L, S), bias=rand(*bias, 2, 1, S))


@pytest.mark.parametrize("mask_heads", [1, H])
def test_swins_mask_takes_one_call_and_no_copy(dispatched, mask_heads):
    x, mask = torch.randn(B, N, H, L, D), torch.randn(1, N, mask_heads, L, L)
    attnx.scaled_dot_product_attention(x, x, x, mask)
    (call,) = dispatched
    assert (call.attn_mask.data_ptr(), call.attn_mask.numel()) == (mask.data_ptr(), mask.numel())
    assert attnx.explain(x, x, x, mask).backend == ("sdpa.cpu" if mask_heads == H else "chunked")


@pytest.mark.parametrize(("small", "large"), [("attn_mask", "bias"), ("bias", "attn_mask")])
def test_the_smaller_of_two_conflicting_terms_is_expanded(dispatched, small, large):
    x, terms = torch.randn(B, N, H, L, D), {small: torch.randn(B, 1, 1, 1, L), large: torch.randn(N, 1, L, L)}
    attnx.scaled_dot_product_attention(x, x, x, **terms)
    (call,) = dispatched
    assert getattr(call, small).shape == (B * N, 1, 1, L)
    assert getattr(call, large).shape == (N, 1, L, L)


def test_what_a_term_repeats_is_not_copied(dispatched):
    x = torch.randn(B, N, H, L, D)
    mask, bias = (torch.randn(*batch, 1, 1, L).expand(*batch, H, L, L) for batch in ((B, 1), (1, N)))
    out = attnx.scaled_dot_product_attention(x, x, x, mask, bias=bias)
    assert [term.shape[1:] for term in (dispatched[0].attn_mask, dispatched[0].bias)] == [(1, 1, L)] * 2
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(x, x, x, mask + bias))


def test_an_expanded_leaf_gets_a_gradient_for_each_entry():
    mask = rand(1, N, 1, 1, S).detach().expand(1, N, H, L, S).requires_grad_()
    assert_matches_expanded(rand(B, N, H, L, D), rand(B, N, H, S, D), rand(B, N, H, S, D), attn_mask=mask)


class Swin(torch.nn.Module):
    def forward(self, x, mask, bias):
        return attnx.scaled_dot_product_attention(x, x, x, mask, bias=bias)


@pytest.mark.parametrize("form", ["heads", "reordered", "conflict"])
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_one_graph_serves_every_batch_size(form, tracer):
    def inputs(batch):
        mask = rand(1, N, H if form == "heads" else 1, L, L)
        bias = {"heads": rand(L, L), "reordered": rand(H, L, L), "conflict": rand(batch, 1, 1, 1, L)}[form]
        return rand(batch, N, H, L, D), mask, bias

    if tracer == "compile":
        torch.compiler.reset()
        traced = torch.compile(Swin(), backend="aot_eager", fullgraph=True, dynamic=True)
        traced(*inputs(7))
    else:
        batch = {0: torch.export.Dim("batch", min=2)}
        shapes = (batch, None, batch if form == "conflict" else None)
        traced = torch.export.export(Swin(), inputs(7), dynamic_shapes=shapes).module()
    for given in map(inputs, (3, 9)):
        with torch.compiler.set_stance("fail_on_recompile"):
            found, expected = traced(*given), Swin()(*given)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), given) for x in (found, expected)))


@pytest.mark.parametrize("shape", [(H, L, S), (N, 1, 1, S), (N, H, L, S)])
def test_a_reentrant_checkpoint_drops_the_same_weights_in_both_runs(shape):
    query, key, value, table = rand(B, N, H, L, D), rand(B, N, H, S, D), rand(B, N, H, S, D), rand(*shape)

    def layer(*operands):
        return attnx.scaled_dot_product_attention(*operands, (table * 1).expand(1, N, H, L, S), dropout_p=0.5)

    total = torch.utils.checkpoint.checkpoint(layer, query, key, value, use_reentrant=True).sum()
    total.backward()
    torch.testing.assert_close((value.grad * value).sum(), total)  # the output is linear in the value


def test_a_backend_that_takes_no_groups_can_still_be_forced():
    mask = torch.randn(1, N, 1, L, S, dtype=torch.float64)
    operands = rand(B, N, H, L, D), rand(B, N, H, S, D), rand(B, N, H, S, D)
    found = attnx.scaled_dot_product_attention(*operands, mask, backend="sdpa")
    torch.testing.assert_close(found, torch.nn.functional.scaled_dot_product_attention(*operands, mask))
