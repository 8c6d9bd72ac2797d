import sys
import threading
import types

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import attnx
from attnx._integrations import patch
from attnx._routing import announcing, registry
from attnx._tools.cli.run import Summary
from attnx.backends.math import MathBackend

torch_attention = torch._C._nn.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def routes():
    """The routes of the calls that reached attnx."""
    seen = []
    announcing.observers.append(seen.append)
    yield seen
    announcing.observers.remove(seen.append)
    attnx.unpatch()
    patch.left_to_torch.clear()


@pytest.fixture
def qkv():
    return torch.randn(2, 2, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)


def test_every_argument_arrives(qkv, routes):
    query, key, value = qkv[0].repeat(1, 2, 1, 1), *qkv[1:]
    calls = [{"attn_mask": torch.randn(3, 5), "scale": 0.7}, {"is_causal": True}, {"dropout_p": 1.0}]
    with attnx.patch():
        for options in calls:
            out = functional.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
            torch.testing.assert_close(out, torch_attention(query, key, value, enable_gqa=True, **options))
    assert len(routes) == len(calls)


def test_blocks_nest_and_restore(qkv, routes):
    with attnx.patch():
        with pytest.raises(KeyError), attnx.patch():
            raise KeyError
        kept = functional.scaled_dot_product_attention
        assert kept is not torch_attention
    assert functional.scaled_dot_product_attention is torch_attention
    assert torch.backends.mha.get_fastpath_enabled()
    kept(*qkv)
    assert not routes


def test_a_block_leaves_an_earlier_patch_in_force_in_every_thread(qkv, routes):
    attnx.patch()
    with attnx.patch():
        pass
    thread = threading.Thread(target=lambda: functional.scaled_dot_product_attention(*qkv))
    thread.start()
    thread.join()
    attnx.unpatch()
    functional.scaled_dot_product_attention(*qkv)
    assert len(routes) == 1


def test_aliases_are_rebound_on_request(qkv, routes, monkeypatch):
    model = types.ModuleType("model")
    model.attend = torch_attention
    monkeypatch.setitem(sys.modules, "model", model)
    with attnx.patch():
        assert model.attend is torch_attention
    with attnx.patch(aliases=True):
        model.attend(*qkv)
    assert len(routes) == 1
    assert model.attend is torch_attention


@pytest.mark.parametrize("is_training", [True, False])
def test_torchs_layers_are_reached(routes, is_training):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True).train(is_training)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.set_grad_enabled(is_training):
        expected = layer(x, src_key_padding_mask=padding)
        with attnx.patch():
            torch.testing.assert_close(layer(x, src_key_padding_mask=padding), expected)
    assert len(routes) == 1


def test_checkpointing_recomputes_through_attnx(qkv, routes):
    query = qkv[0].requires_grad_()
    expected = torch.autograd.grad(torch_attention(*qkv).sum(), query)
    with attnx.patch():
        out = checkpoint(functional.scaled_dot_product_attention, *qkv, use_reentrant=False)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), query), expected)
    assert len(routes) == 2


def test_causal_bias_is_right_through_an_earlier_alias_too(qkv):
    expected = torch_attention(*qkv, torch.ones(3, 5, dtype=torch.bool).tril(2))
    with attnx.patch():
        for attend in (functional.scaled_dot_product_attention, torch_attention):
            torch.testing.assert_close(attend(*qkv, causal_lower_right(3, 5)), expected)
    torch.testing.assert_close(torch_attention(*qkv, causal_lower_right(3, 5)), expected)


def test_a_subclass_keeps_its_own_rule(qkv, routes):
    class Sharded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return "its own" if function is torch_attention else NotImplemented

    with attnx.patch():
        assert functional.scaled_dot_product_attention(qkv[0].as_subclass(Sharded), *qkv[1:]) == "its own"
    assert not routes
    assert "a Sharded" in str(Summary(patch.left_to_torch))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(("layout", "calls"), [(torch.jagged, 1), (torch.strided, 0)])
def test_nested_tensors(routes, layout, calls):
    parts = [torch.randn(length, 2, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)
    x = x.contiguous() if layout == torch.strided else x  # as torch requires on a CPU
    with attnx.patch():
        out = functional.scaled_dot_product_attention(x, x, x)
    torch.testing.assert_close(out.unbind()[1], torch_attention(*[parts[1].transpose(0, 1)] * 3))
    assert len(routes) == calls


class Attention(torch.nn.Module):
    def forward(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


CAPTURES = {
    "script": lambda module, _: torch.jit.script(module),
    "trace": lambda module, inputs: torch.jit.trace(module, inputs),
    "fx": lambda module, _: torch.fx.symbolic_trace(module),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("capture", CAPTURES)
def test_captured_graphs_hold_torchs_operator(qkv, routes, capture):
    if capture in ("script", "trace") and not hasattr(torch.jit, capture):
        pytest.skip("this torch has no TorchScript")
    with attnx.patch():
        captured = CAPTURES[capture](Attention(), qkv)
    assert "scaled_dot_product_attention" in str(captured.graph)
    torch.testing.assert_close(captured(*qkv), torch_attention(*qkv, is_causal=True))


def test_compiled_code_follows_the_patch(qkv, routes):
    compiled = torch.compile(Attention(), backend="aot_eager", fullgraph=True)
    expected = compiled(*qkv)
    with attnx.patch():
        torch.testing.assert_close(compiled(*qkv), expected)
    compiled(*qkv)
    assert len(routes) == 1


def test_a_plug_in_that_calls_torch_does_not_recurse(qkv, routes):
    class Wrapping(MathBackend):
        name = "wrapping"

        def attend(self, call):
            return functional.scaled_dot_product_attention(*call[:3], scale=call.scale), None

    attnx.register_backend(Wrapping)
    try:
        with attnx.patch():
            torch.testing.assert_close(functional.scaled_dot_product_attention(*qkv), torch_attention(*qkv))
    finally:
        registry.unregister_backend("wrapping")
    assert [route.backend.name for route in routes] == ["wrapping"]
