"""attnx.report names what runs on attnx, what was left alone, and what is dense."""

import subprocess
import sys

import pytest
import torch
import transformers

import attnx
from attnx._integrations.transformers import _advice
from attnx._routing import announcing
from tests.integrations.transformers.families import BASE, IDS, LENGTH, batch, build


def rows(report):
    return [(x.name, x.layers, x.runs_on, x.dense) for x in report.parts]


def test_without_inputs():
    model = build("llama")
    assert rows(attnx.report(model)) == [("model.layers.*.self_attn", 2, 'left alone: set to "eager"', "")]
    report = attnx.report(attnx.enable(model))
    assert rows(report) == [("model.layers.*.self_attn", 2, "attnx", "")]
    assert str(report).startswith("2 of 2 attention layers run on attnx.\n")


@pytest.mark.parametrize("name", ["t5", "bloom", "deberta", "mpnet", "pix2struct", "switch"])
def test_structure_is_not_dense(name):
    model = build(name, "attnx")
    with attnx.use_backend("chunked"):
        report = attnx.report(model, **batch(name, "right"))
    assert {(x.runs_on, x.dense) for x in report.parts} == {("attnx: chunked", "")}
    assert {(x.runs_on, x.dense) for x in attnx.report(model).parts} == {("attnx", "")}


def test_a_part_that_is_left_alone():
    config = transformers.GPTNeoConfig(**IDS, **BASE, attention_types=[[["global"], 2]])
    parts = torch.nn.ModuleDict({"llama": build("llama"), "neo": transformers.GPTNeoModel(config)})
    report = attnx.report(attnx.enable(parts))
    assert rows(report)[1] == (
        "neo.h.*.attn.attention",
        2,
        "left alone: it has attention code of its own",
        "",
    )
    assert str(report).startswith("2 of 4 ")


def test_dense_masks_and_biases_have_their_shapes():
    model, mask = build("llama", "attnx"), torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool)
    bias = torch.zeros(1, 4, LENGTH, LENGTH)
    (part,) = attnx.report(model, batch("llama")["input_ids"], mask, position_bias=bias).parts
    assert part.dense == f"mask [2, 1, {LENGTH}, {LENGTH}], bias [1, 4, {LENGTH}, {LENGTH}]"


def test_layers_that_did_not_run_or_ran_their_own_code():
    decoder = build("t5", "attnx").decoder
    assert rows(attnx.report(decoder, torch.ones(1, 3, dtype=torch.long)))[1][2] == "attnx, but did not run"

    model, distances = build("deberta", "attnx"), torch.zeros(1, 3, 3)
    model.forward = lambda x: model.deberta.encoder(x, torch.ones(1, 3), relative_pos=distances)
    (part,) = attnx.report(model, torch.randn(1, 3, 32)).parts
    assert (part.is_on_attnx, part.runs_on) == (False, "left alone: it ran its own code for these inputs")


def test_a_compiled_model():
    model, inputs = torch.compile(build("llama", "attnx"), backend="eager"), batch("llama")
    with attnx.use_backend("chunked"):
        assert [x.runs_on for x in attnx.report(model, **inputs).parts] == ["attnx: chunked"]


def test_a_failed_call_leaves_no_hook():
    model, observers = build("llama", "attnx"), list(announcing.observers)
    with pytest.raises(attnx.InvalidInputError, match="output_attentions"):
        attnx.report(model, **batch("llama"), output_attentions=True)
    assert announcing.observers == observers
    assert not any(x._forward_pre_hooks for x in model.modules())


def test_another_kind_of_model_is_refused():
    with pytest.raises(attnx.InvalidInputError, match="must be a transformers model"):
        attnx.report(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("name", "saw_calls", "saw_dense_terms", "expected"),
    [
        ("t5", True, False, "structure of T5Attention"),
        ("deberta", False, False, "structure of DisentangledSelfAttention"),
        ("llama", False, False, "LlamaAttention made no call"),
        ("llama", True, True, "dense mask or bias"),
        ("llama", True, False, None),
    ],
)
def test_when_a_run_points_to_enable(name, saw_calls, saw_dense_terms, expected, monkeypatch):
    layers = _advice.BuiltLayers()
    with layers.hook:
        build(name, "attnx")
    assert not layers.advice(saw_calls, saw_dense_terms)
    monkeypatch.delitem(transformers.AttentionInterface._global_mapping, "attnx")
    advice = layers.advice(saw_calls, saw_dense_terms)
    assert expected in advice if expected else not advice


def test_a_run_ends_with_that_advice(tmp_path):
    script = "import transformers as t; t.T5EncoderModel(t.T5Config(vocab_size=8, d_model=8, num_layers=1))"
    (tmp_path / "train.py").write_text(script)
    command = [sys.executable, "-m", "attnx", "run", tmp_path / "train.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "attnx.enable(model)" in result.stderr.splitlines()[-1]
