"""DeBERTa, MPNet and SAM, which compute their attention and its learned bias themselves."""

import copy
import pickle

import pytest
import torch
import transformers

import attnx
from tests.integrations.transformers.families import (
    LENGTH,
    SAM,
    assert_close,
    assert_same_step,
    batch,
    build,
    features,
    logits_and_gradients,
    pair,
    squares,
)

DEBERTAS = {
    "v2": {"conv_kernel_size": 3, "share_att_key": False, "position_biased_input": True},
    "no-buckets": {"position_buckets": -1, "max_relative_positions": 5},
    "odd-buckets": {"position_buckets": 7, "max_relative_positions": 7},
    "all-near": {"position_buckets": 16, "max_relative_positions": 32},
    "by-query": {"pos_att_type": ["c2p"], "share_att_key": False},
    "by-key": {"pos_att_type": ["p2c"]},
    "no-terms": {"pos_att_type": None},
    "absolute": {"relative_attention": False},
}


@pytest.mark.parametrize("changes", DEBERTAS.values(), ids=DEBERTAS)
def test_debertas_settings(changes, calls):
    assert_same_step(*pair("deberta", **changes), batch("deberta", "middle"))
    assert calls
    assert not {"bias", "bool_mask"} & features(calls)


def test_deberta_v3s_buckets_beyond_their_reach(calls):
    stock, ours = pair("deberta", position_buckets=256, max_relative_positions=512, num_hidden_layers=1)
    assert_same_step(stock, ours, {"input_ids": torch.randint(2, 50, (1, 600))})
    assert len(calls) == 3


def test_deberta_on_our_kernels(device):
    pytest.importorskip("triton")
    stock, ours = (x.to(device) for x in pair("deberta", num_hidden_layers=1, num_attention_heads=2))
    with attnx.use_backend("triton.portable"):
        assert_same_step(stock, ours, {name: x.to(device) for name, x in batch("deberta", "right").items()})


@pytest.mark.parametrize("mask", ["padding", "empty-row", "pairs", "keys"])
def test_debertas_padded_queries_match_too(mask):
    """A loss for question answering takes its softmax over every position."""
    inputs = batch("deberta", "right")
    if mask == "empty-row":
        inputs["attention_mask"][0] = 0
    pairs = inputs["attention_mask"][:, :, None] * (torch.rand(2, LENGTH, LENGTH) < 0.5)
    masks = {"pairs": pairs, "keys": inputs["attention_mask"][:, None, None]}
    hidden = torch.randn(2, LENGTH, 32)

    def step(model):
        x = hidden.clone().requires_grad_()
        out = model.deberta.encoder(x, masks.get(mask, inputs["attention_mask"]))[0]
        return {"out": out, "gradient": torch.autograd.grad(out.sin().sum(), x)[0]}

    stock, ours = pair("deberta")
    assert_close(step(ours), step(stock))


def test_deberta_with_the_callers_own_distances(calls):
    arguments = torch.randn(2, LENGTH, 32), batch("deberta", "right")["attention_mask"]
    distances = torch.randint(-4, 5, (1, LENGTH, LENGTH))
    found, expected = (x.deberta.encoder(*arguments, relative_pos=distances)[0] for x in pair("deberta"))
    torch.testing.assert_close(found, expected)
    assert not calls


def test_deberta_trains_after_inference():
    stock, ours = pair("deberta", max_relative_positions=9)
    with torch.inference_mode():
        ours(**batch("deberta"))
    assert_same_step(stock, ours, batch("deberta"))


def test_debertas_gradients_for_each_sample():
    def gradients(model):
        def loss(x, mask):
            return model.deberta.encoder(x[None], mask[None])[0].sin().sum()

        return {
            "x": torch.func.vmap(torch.func.grad(loss))(hidden, batch("deberta", "right")["attention_mask"])
        }

    hidden, (stock, ours) = torch.randn(2, LENGTH, 32), pair("deberta", max_relative_positions=10)
    assert_close(gradients(ours), gradients(stock))


def test_an_exported_deberta_takes_lengths_on_both_sides_of_its_reach():
    stock, ours = (x.deberta for x in pair("deberta", num_hidden_layers=1))
    tokens, shapes = batch("deberta")["input_ids"], ({1: torch.export.Dim("length", min=2, max=100)},)
    program = torch.export.export(ours, (tokens[:, :12].clone(),), dynamic_shapes=shapes).module()
    for x in (tokens[:, :4].clone(), tokens):
        assert_close({"out": program(x)[0]}, {"out": stock(x)[0]})


@pytest.mark.parametrize(
    ("name", "path", "method"),
    [
        ("deberta", "deberta.encoder.layer.0.attention.self", "disentangled_attention_bias"),
        ("mpnet", "mpnet.encoder", "relative_position_bucket"),
        ("t5", "encoder.block.0.layer.0.SelfAttention", "_relative_position_bucket"),
    ],
)
def test_a_method_of_the_users_is_not_skipped(name, path, method):
    models = pair(name)
    for part in (model.get_submodule(path) for model in models):
        setattr(part, method, halved(getattr(part, method)))
    assert_same_step(*models, batch(name, "right"))


def halved(method):
    return lambda *args, **kwargs: (x := method(*args, **kwargs)).div(2).to(x.dtype)


@pytest.mark.parametrize("name", ["deberta", "mpnet"])
def test_a_layer_that_is_added_later(name):
    stock, ours = pair(name)
    ours.base_model.encoder.layer[1] = copy.deepcopy(stock.base_model.encoder.layer[1])
    assert_same_step(stock, ours, batch(name, "right"))
    assert str(attnx.report(ours)).startswith("1 of 2 ")


def test_the_encoders_methods_give_other_callers_their_usual_results():
    hidden, mask = torch.randn(2, LENGTH, 32), torch.ones(2, LENGTH)
    stock, ours = (x.deberta.encoder for x in pair("deberta"))
    assert torch.equal(ours.get_attention_mask(mask), stock.get_attention_mask(mask))
    assert torch.equal(ours.get_rel_pos(hidden), stock.get_rel_pos(hidden))


@pytest.mark.parametrize("name", ["deberta", "mpnet"])
def test_in_one_compiled_graph(name):
    stock, ours = pair(name, num_hidden_layers=1)
    ours.compile(backend="eager", fullgraph=True)
    assert_same_step(stock, ours, batch(name, "right"))


def test_deberta_checkpoints_with_dropout(calls):
    model, results = build("deberta", "attnx", attention_probs_dropout_prob=0.3).train(), []
    for _ in range(2):
        torch.manual_seed(2)
        results.append(logits_and_gradients(model, batch("deberta", "right")))
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(*results)
    assert [spec.dropout_p for spec in calls] == [0.3] * 18  # three calls in two layers, three times


def test_mpnet_beyond_its_last_bucket():
    assert_same_step(*pair("mpnet", num_hidden_layers=1), {"input_ids": torch.randint(2, 50, (1, 150))})


@pytest.mark.parametrize("name", ["deberta", "mpnet"])
def test_a_copy_is_on_attnx_and_switches_back_alone(name, calls):
    ours, inputs = build(name, "attnx"), batch(name, "right")
    twin = pickle.loads(pickle.dumps(ours))
    expected = logits_and_gradients(twin, inputs)
    count = len(calls)
    twin.set_attn_implementation("eager")
    assert_close(logits_and_gradients(twin, inputs), expected)
    assert len(calls) == count > 0
    ours(**inputs)
    assert len(calls) == 2 * count


def sam_encoder(family, implementation, **changes):
    config = getattr(transformers, f"{family}VisionConfig")(
        **SAM | changes, attn_implementation=implementation
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}VisionModel")(config).eval()
    for name, parameter in model.named_parameters():
        if "rel_pos" in name:  # they start as zeros
            torch.nn.init.normal_(parameter)
    return model


def image_step(model):
    images = torch.randn(2, 3, 20, 20, generator=torch.Generator().manual_seed(1))
    out = model(images).last_hidden_state
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(out.sin().mean(), list(parameters.values()))
    return {"out": out, **dict(zip(parameters, gradients, strict=True))}


@pytest.mark.parametrize("use_rel_pos", [True, False])
@pytest.mark.parametrize("implementation", ["eager", "sdpa", "attnx"])
@pytest.mark.parametrize("family", ["Sam", "SamHQ"])
def test_sams_encoder(family, implementation, use_rel_pos, calls):
    stock, ours = (sam_encoder(family, x, use_rel_pos=use_rel_pos) for x in ("eager", implementation))
    assert_close(image_step(ours if implementation == "attnx" else attnx.enable(ours)), image_step(stock))
    assert [(spec.q_len, spec.features & {"bias"}) for spec in calls] == [(9, set()), (25, set())]


def test_a_subclass_of_sams_attention_keeps_its_own_bias(calls):
    stock = sam_encoder("Sam", "eager")
    layer = stock.vision_encoder.layers[1].attn
    methods = {"get_decomposed_rel_pos": halved(type(layer).get_decomposed_rel_pos)}
    layer.__class__ = type("Halved", (type(layer),), methods)
    assert_close(image_step(attnx.enable(copy.deepcopy(stock))), image_step(stock))
    assert len(calls) == 1


def test_sams_layer_on_an_oblong_image():
    stock = sam_encoder("Sam", "eager")
    image = torch.randn(2, 4, 7, 32)
    found, expected = (x.vision_encoder.layers[1](image) for x in (attnx.enable(copy.deepcopy(stock)), stock))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_sam_makes_no_square_tensor_and_checkpoints(monkeypatch):
    stock, ours = sam_encoder("Sam", "eager"), sam_encoder("Sam", "attnx")
    inputs = {"pixel_values": torch.randn(1, 3, 20, 20)}
    assert squares(stock, inputs, 25, monkeypatch)
    assert not squares(ours, inputs, 25, monkeypatch)
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(image_step(ours), image_step(stock))
    with pytest.raises(attnx.InvalidInputError, match="output_attentions"):
        ours(**inputs, output_attentions=True)
