"""Switching a model over and back, saving it, and what is refused."""

import copy
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import attnx
from attnx._integrations.transformers import _setup
from tests.integrations.transformers.families import (
    ENCODER,
    IDS,
    LLAMA,
    T5,
    assert_same_step,
    batch,
    build,
    features,
    pair,
)

ROOT = Path(__file__).parents[3]
GPT_NEO = {**IDS, "hidden_size": 16, "num_layers": 1, "num_heads": 2, "attention_types": [[["global"], 1]]}


def test_the_name_works_when_transformers_is_imported_later(tmp_path):
    build("bloom").save_pretrained(tmp_path)
    script = f"""
import sys, torch, attnx
from attnx._integrations.transformers import register_name
register_name()
assert "transformers" not in sys.modules
from transformers import BloomForCausalLM
model = BloomForCausalLM.from_pretrained({str(tmp_path)!r}, attn_implementation="attnx")
attnx._routing.announcing.observers.append(lambda route: print(route.spec))
model(torch.tensor([[3, 4, 5]]))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("causal, alibi") == 2


@pytest.mark.parametrize("name", ["llama", "t5", "bloom", "falcon_alibi"])
def test_saved_files_are_unchanged(name, tmp_path):
    saved = []
    for folder, model in zip(("stock", "ours"), pair(name), strict=True):
        model(**batch(name))
        model.save_pretrained(tmp_path / folder)
        saved.append(
            {file: (tmp_path / folder / file).read_bytes() for file in os.listdir(tmp_path / folder)}
        )
    assert saved[0] == saved[1]
    assert "model.safetensors" in saved[1]


@pytest.mark.parametrize("name", ["t5", "umt5", "mpt", "falcon_alibi"])
def test_other_models_and_copies(name, calls):
    stock, ours = pair(name)
    stock(**batch(name))
    assert not calls
    assert_same_step(stock, pickle.loads(pickle.dumps(ours)), batch(name))
    assert calls


def test_a_pickled_model_whose_class_is_new_to_the_process(monkeypatch):
    _, ours = pair("bloom")
    saved = pickle.dumps(ours)
    assert b"register_name" in saved  # which makes the loader import attnx
    monkeypatch.setattr(_setup, "_adapted_models", set())
    for model_class in (type(ours), type(ours.transformer)):
        monkeypatch.setattr(model_class, "forward", model_class.forward.__wrapped__)
    loaded, ids = pickle.loads(saved), batch("bloom")["input_ids"][:, :8]
    assert vars(loaded).keys() == vars(ours).keys()
    packed = loaded(ids, position_ids=torch.arange(8)[None] % 4).logits
    torch.testing.assert_close(packed[:, 4:], loaded(ids[:, 4:]).logits)


def test_each_class_has_its_own_budget_of_compilations():
    """torch.compile counts them for each code object."""
    model = build("llama", "attnx")
    assert model.forward.__code__ is not model.model.forward.__code__


def test_a_backbone_that_is_built_after_post_init(calls):
    class Late(transformers.LlamaPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.post_init()
            self.model = transformers.LlamaModel(config)

    class Without(transformers.LlamaPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.post_init()

    Late(transformers.LlamaConfig(**LLAMA, attn_implementation="attnx")).model(**batch("llama"))
    assert len(calls) == 2
    with pytest.raises(attnx.InvalidInputError, match="reaches no attention layer"):
        Without(transformers.LlamaConfig(**LLAMA, attn_implementation="attnx"))


@pytest.mark.parametrize("name", ["llama", "bloom", "falcon_alibi"])
def test_switching_back(name, calls):
    stock, ours = pair(name)
    ours.config._attn_implementation = stock.config._attn_implementation
    assert_same_step(stock, ours, batch(name, "left"))
    assert not calls


def test_set_attn_implementation(calls):
    model = build("llama")
    model.set_attn_implementation("attnx")
    assert_same_step(build("llama"), model, batch("llama", "left"))
    assert len(calls) == 2


def test_a_wrapped_model(calls):
    wrapper = torch.nn.ModuleDict({"inner": build("t5")})
    assert attnx.enable(wrapper) is wrapper
    wrapper["inner"](**batch("t5"))
    assert len(calls) == 6


def test_each_part_of_a_composite_model(calls):
    text = {**IDS, **ENCODER, "eos_token_id": 3}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=ENCODER | {"image_size": 16, "patch_size": 4}
    )
    stock = transformers.CLIPModel(config).eval()
    inputs = batch("llama", "right") | batch("vit")
    ours = attnx.enable(copy.deepcopy(stock))
    torch.testing.assert_close(
        ours(**inputs).logits_per_text, stock(**inputs).logits_per_text, atol=1e-4, rtol=0
    )
    assert ["causal" in features([spec]) for spec in calls].count(True) == 2
    assert len(calls) == 4


def test_a_part_out_of_reach_keeps_its_attention(calls):
    parts = {"reached": build("llama"), "own": transformers.GPTNeoModel(transformers.GPTNeoConfig(**GPT_NEO))}
    attnx.enable(torch.nn.ModuleDict(parts))
    assert [part.config._attn_implementation for part in parts.values()] == ["attnx", "eager"]


def test_a_model_out_of_reach_is_an_error():
    model = transformers.GPTNeoModel(transformers.GPTNeoConfig(**GPT_NEO))
    with pytest.raises(attnx.InvalidInputError, match="no attention layer of GPTNeoModel"):
        attnx.enable(model)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "config",
    [
        transformers.OpenAIGPTConfig(vocab_size=8, n_embd=8, n_layer=1, n_head=2),
        transformers.GPTNeoConfig(**GPT_NEO),
    ],
    ids=["own attention", "table of classes"],
)
def test_the_name_is_an_error_for_a_model_out_of_reach(config):
    with pytest.raises(attnx.InvalidInputError, match="reaches no attention layer"):
        transformers.AutoModel.from_config(config, attn_implementation="attnx")


def settings(model):
    parts = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return [part.config._attn_implementation for part in parts]


def test_the_name_leaves_a_part_out_of_reach_as_enable_does():
    build_long_t5 = transformers.AutoModelForSeq2SeqLM.from_config
    enabled = attnx.enable(build_long_t5(transformers.LongT5Config(**T5)))
    named = build_long_t5(transformers.LongT5Config(**T5), attn_implementation="attnx")
    assert settings(named) == settings(enabled) == ["attnx", "eager", "attnx"]


def test_a_part_that_is_given_another_name_keeps_it():
    config = transformers.CLIPConfig(text_config=IDS | ENCODER, vision_config=ENCODER)
    names = {"": "attnx", "text_config": "attnx", "vision_config": "eager"}
    model = transformers.AutoModel.from_config(config, attn_implementation=names)
    assert settings(model) == ["attnx", "attnx", "eager"]


def test_sparse_attention_is_refused_before_any_forward():
    with torch.device("meta"):
        config = transformers.DeepseekV32Config(num_hidden_layers=1)
        model = transformers.DeepseekV32Model(config)
        with pytest.raises(attnx.InvalidInputError, match="no sparse attention"):
            attnx.enable(model)
        assert "attnx" not in settings(model)
        with pytest.raises(attnx.InvalidInputError, match="no sparse attention"):
            transformers.AutoModel.from_config(config, attn_implementation="attnx")


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "t5-small"])
def test_something_else_is_an_error(model):
    with pytest.raises(attnx.InvalidInputError, match="must be a transformers model"):
        attnx.enable(model)


def test_a_forward_bound_before_the_switch(calls):
    """accelerate keeps a layer's forward as _old_forward. Any other stand-in cannot be updated."""
    build("falcon_alibi", "attnx")
    model = build("falcon_alibi")
    layer = model.transformer.h[0].self_attention
    layer.forward = functools.partial(lambda layer, *a, **k: layer._old_forward(*a, **k), layer)
    with pytest.raises(attnx.InvalidInputError, match="has been replaced"):
        attnx.enable(model)
    layer._old_forward = lambda *a, **k: None
    with pytest.raises(attnx.InvalidInputError, match="has been replaced"):
        attnx.enable(model)
    layer._old_forward = type(layer).forward.__wrapped__.__get__(layer)
    assert_same_step(build("falcon_alibi"), attnx.enable(model), batch("falcon_alibi"))
    assert len(calls) == 2


@pytest.mark.parametrize(
    "name", ["llama", "vit", "whisper", "t5", "umt5", "bloom", "mpt", "falcon", "deberta", "mpnet"]
)
def test_output_attentions_is_refused(name):
    with pytest.raises(attnx.InvalidInputError, match="output_attentions"):
        pair(name)[1](**batch(name), output_attentions=True)
    model = build(name, "eager")
    model.config.output_attentions = True
    if name.endswith("t5"):  # each stack has a copy of the config
        model.encoder.config.output_attentions = True
    with pytest.raises(attnx.InvalidInputError, match="output_attentions"):
        attnx.enable(model)(**batch(name))


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_a_head_mask_is_refused(name):
    with pytest.raises(attnx.InvalidInputError, match="head_mask"):
        pair(name)[1](**batch(name), head_mask=torch.ones(4))


@pytest.mark.parametrize(
    ("family", "feature"),
    [("Pop2Piano", "relative_bias_grad"), ("LongT5", "relative_bias_grad"), ("Udop", "bias_grad")],
)
def test_a_relative_of_t5_passes_its_bias(family, feature, calls):
    settings = T5 | {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 20}
    config = getattr(transformers, f"{family}Config")(**settings, local_radius=3, attn_implementation="eager")
    stock, inputs = (
        getattr(transformers, f"{family}ForConditionalGeneration")(config).eval(),
        batch("t5", "right"),
    )
    if family == "Udop":
        inputs["bbox"] = torch.rand(*inputs["input_ids"].shape, 4)
    assert_same_step(stock, attnx.enable(copy.deepcopy(stock)), inputs)
    assert features(calls) & {"relative_bias_grad", "bias_grad"} == {feature}
