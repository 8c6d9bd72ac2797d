"""A graph that was recorded on one example gives the untraced result on other sizes and values."""

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

from tests.integrations.transformers.families import VOCABULARY, assert_close, build, pair

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")


class Positional(torch.nn.Module):
    """A model as a function of tensors."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model.requires_grad_(False), names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)), use_cache=False).logits


def jit(module, example):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.trace(module, example, check_trace=False)


def export(module, example):
    shapes = tuple(dict.fromkeys(range(1, x.dim()), torch.export.Dim.AUTO) for x in example)
    return torch.export.export(module, example, dynamic_shapes=(shapes,)).module()


def symbolic(module, example):
    return make_fx(module, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*example)


def real(module, example):
    return make_fx(module)(*example)


def tokens(length):
    return torch.randint(2, VOCABULARY, (2, length))


def assert_replays(record, models, names, example, other):
    stock, ours = (Positional(model, *names) for model in models)
    assert_close({"logits": record(ours, example)(*other)}, {"logits": stock(*other)})


@pytest.mark.parametrize("record", [jit, export, symbolic])
def test_a_window_that_hid_nothing_in_the_example(record):
    models = pair("mistral", sliding_window=8, num_hidden_layers=1)
    example, other = ((tokens(n), torch.ones(2, n)) for n in (5, 20))
    assert_replays(record, models, ["input_ids", "attention_mask"], example, other)


@pytest.mark.parametrize("record", [jit, real])
@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_mask_that_was_all_ones_in_the_example(name, record):
    """For Bloom the gap also moves the ALiBi positions."""
    gap = torch.ones(2, 9)
    gap[1, 3:6] = 0
    example, other = (tokens(9), torch.ones(2, 9)), (tokens(9), gap)
    assert_replays(record, pair(name, num_hidden_layers=1), ["input_ids", "attention_mask"], example, other)


@pytest.mark.parametrize("record", [jit, export])
def test_t5_at_other_lengths(record):
    models = pair("t5", num_layers=1)
    example, other = (tokens(4), tokens(4 if record is jit else 3)), (tokens(15), tokens(9))
    assert_replays(record, models, ["input_ids", "decoder_input_ids"], example, other)


@pytest.mark.parametrize("record", [jit, export])
def test_positions_that_did_not_restart_in_the_example(record):
    stock, ours = pair("bloom", n_layer=1)
    graph = record(Positional(ours, "input_ids", "position_ids"), (tokens(5), torch.arange(5)[None]))
    ids = tokens(12)
    alone = torch.cat([stock(part).logits for part in ids.split(8, dim=1)], dim=1)
    assert_close({"logits": graph(ids, torch.arange(12)[None] % 8)}, {"logits": alone})


def test_offsets_of_other_documents():
    stock, ours = pair("llama", num_hidden_layers=1)
    graph = jit(Positional(ours, "input_ids", "cu_seq_lens_q"), (tokens(4)[:1], torch.tensor([0, 2, 4])))
    ids = tokens(16)[:1]
    alone = torch.cat([stock(part).logits for part in ids.split(7, dim=1)], dim=1)
    assert_close({"logits": graph(ids, torch.tensor([0, 7, 14, 16]))}, {"logits": alone})


@pytest.mark.parametrize(("traced", "run"), [((1, 1), (6, 6)), ((5, 5), (1, 6)), ((1, 4), (3, 6))])
def test_a_causal_layer_without_a_mask(traced, run):
    attention = transformers.AttentionInterface()[build("llama", "attnx").config._attn_implementation]

    def layer(query, key):
        return attention(torch.nn.Module(), query, key, key, None, is_causal=True)[0]

    example, other = (tuple(torch.randn(1, 2, n, 8) for n in lengths) for lengths in (traced, run))
    torch.testing.assert_close(jit(layer, example)(*other), layer(*other))
