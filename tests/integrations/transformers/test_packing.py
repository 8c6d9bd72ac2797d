"""Each document of a packed batch comes out as if alone, and its boundaries reach no other part."""

import copy
import functools
import inspect

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import attnx
from tests.integrations.transformers.families import (
    ENCODER,
    LENGTH,
    LENGTHS,
    LLAMA,
    VOCABULARY,
    assert_close,
    assert_same_step,
    batch,
    build,
    collated,
    features,
    logits_and_gradients,
    pair,
)


def assert_as_if_alone(stock, ours, inputs, **shared):
    alone = [stock(ids, **shared)[0] for ids in inputs["input_ids"].split(LENGTHS, dim=1)]
    assert_close({"out": ours(**inputs, **shared)[0]}, {"out": torch.cat(alone, dim=1)})


@pytest.mark.parametrize("with_offsets", [False, True], ids=["positions", "offsets"])
@pytest.mark.parametrize(
    "name", ["llama", "gpt_oss", "gpt2", "bert", "bloom", "mpt", "falcon", "falcon_alibi", "t5"]
)
def test_each_document_is_as_if_alone(name, with_offsets, calls):
    stock, ours = pair(name)
    if name == "t5":
        stock, ours = stock.encoder, ours.encoder
    assert_as_if_alone(stock, ours, collated(with_offsets))
    assert all("packed" in features([spec]) for spec in calls)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_positions_that_start_above_zero(name):
    assert_as_if_alone(*pair(name), collated(position_ids_start=2))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_positions_are_no_boundaries_under_a_mask_of_ones(name):
    assert_same_step(*pair(name), collated() | {"attention_mask": torch.ones(1, LENGTH)})


def test_padding_at_the_end_of_a_packed_row():
    stock, ours = pair("bert")
    ids, positions = batch("bert")["input_ids"][:1, :8], torch.tensor([[0, 1, 2, 0, 1, 0, 0, 0]])
    alone = [stock(part).logits for part in ids.split([3, 2, 1, 1, 1], dim=1)]
    assert_close({"out": ours(ids, position_ids=positions).logits}, {"out": torch.cat(alone, dim=1)})


def test_documents_in_a_static_cache():
    stock, ours = pair("llama")
    cache = transformers.StaticCache(ours.config, max_cache_len=LENGTH + 4)
    assert_as_if_alone(stock, ours, collated() | {"past_key_values": cache})


def test_a_forward_that_is_called_directly():
    """As PEFT does. MPT's head passes no keyword argument on."""
    stock, ours = pair("mpt")
    assert_as_if_alone(stock, ours.forward, collated(with_offsets=True))


@pytest.mark.parametrize("with_offsets", [False, True], ids=["positions", "offsets"])
def test_a_checkpoint_keeps_the_boundaries(with_offsets):
    model, inputs = build("gpt_oss", "attnx").train(), collated(with_offsets)
    expected = logits_and_gradients(model, inputs)
    model.gradient_checkpointing_enable()
    assert_close(logits_and_gradients(model, inputs), expected)


def test_a_full_graph_keeps_the_boundaries():
    torch.compiler.reset()
    stock, ours = pair("bloom", n_layer=1)
    assert_as_if_alone(stock, torch.compile(ours, fullgraph=True, backend="eager"), collated())


def test_positions_of_a_padded_batch_are_no_boundaries(calls):
    inputs = batch("llama", "left")
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_same_step(*pair("llama"), inputs)
    assert not {"packed", "bool_mask"} & features(calls)


@pytest.mark.parametrize(
    "positions",
    [[0, 1, 2, 2, 2, 3], [0, 1, 2, 7, 8, 9], [0] * 6, [2, 3, 4, 0, 0, 0], [0, 1, 1, 0, 1, 1]],
    ids=["repeat", "gap", "constant", "lower at the end", "grid"],
)
def test_positions_that_count_no_documents_are_no_boundaries(positions):
    inputs = {"input_ids": batch("llama")["input_ids"][:, :6], "position_ids": torch.tensor([positions])}
    assert_same_step(*pair("llama"), inputs)


def test_positions_leave_a_compiled_mask_linear():
    torch.compiler.reset()
    shapes = []

    def backend(graph, example):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        shapes.extend(x.shape[-2:] for x in values if isinstance(x, torch.Tensor))
        return graph

    model = torch.compile(build("llama", "attnx", num_hidden_layers=1), fullgraph=True, backend=backend)
    model(**batch("llama", "right"), position_ids=torch.arange(LENGTH)[None])
    assert (1, LENGTH) in shapes
    assert (LENGTH, LENGTH) not in shapes


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero")
        return function(*args, **kwargs or {})


def test_no_layer_waits_for_the_device(monkeypatch):
    monkeypatch.setattr("attnx._integrations.transformers._attend.varlen_attention", lambda q, *_, **__: q)
    counts = []
    for layers in (1, 3):
        model, inputs = build("llama", "attnx", num_hidden_layers=layers), collated()
        with HostReads() as reads:
            model(**inputs)
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]


def t5gemma():
    part = LLAMA | {"sliding_window": 4}
    config = transformers.T5GemmaConfig(encoder=part, decoder=part, vocab_size=VOCABULARY)
    config._attn_implementation = "eager"
    stock = transformers.T5GemmaForConditionalGeneration(config).eval()
    return stock, attnx.enable(copy.deepcopy(stock))


@pytest.mark.parametrize("name", ["t5", "mt5", "umt5", "t5gemma"])
def test_offsets_that_divide_both_sources_and_targets(name):
    stock, ours = t5gemma() if name == "t5gemma" else pair(name)
    inputs, targets = collated(with_offsets=True), collated()["input_ids"]
    pairs = zip(inputs["input_ids"].split(LENGTHS, dim=1), targets.split(LENGTHS, dim=1), strict=True)
    alone = [stock(source, decoder_input_ids=target).logits for source, target in pairs]
    assert_close({"out": ours(**inputs, decoder_input_ids=targets).logits}, {"out": torch.cat(alone, dim=1)})


@pytest.mark.parametrize(
    "changes",
    [
        {"cu_seq_lens_q": None},
        {"cu_seq_lens_k": torch.tensor([0, 1, 2, LENGTH], dtype=torch.int32)},
        {"decoder_input_ids": torch.ones(1, 5, dtype=torch.long)},
        {"decoder_input_ids": None, "labels": torch.ones(1, LENGTH, dtype=torch.long)},
        {"decoder_attention_mask": torch.zeros(1, 1, LENGTH, LENGTH)},
    ],
    ids=["positions", "other key offsets", "other length", "labels shifted across documents", "4-D mask"],
)
def test_other_packed_sources_with_targets_are_refused(changes):
    inputs = collated(with_offsets=True)
    with pytest.raises(attnx.InvalidInputError, match="which target belongs to which source"):
        build("t5", "attnx")(**inputs | {"decoder_input_ids": inputs["input_ids"]} | changes)


class TwoTexts(transformers.LlamaForCausalLM):
    def forward(self, input_ids, second, **kwargs):
        return self.model(input_ids, **kwargs)[0], self.model(**second)[0]


@pytest.mark.parametrize("with_offsets", [False, True], ids=["positions", "offsets"])
@pytest.mark.parametrize("lengths", [(LENGTH,), (2, LENGTH - 2), (2, 4)], ids=str)
def test_a_second_text_has_its_own_boundaries(lengths, with_offsets):
    stock = TwoTexts(transformers.LlamaConfig(**LLAMA))
    first, second = collated(with_offsets), collated(with_offsets, lengths)
    parts = second["input_ids"].split(lengths, dim=1)
    if len(lengths) == 1:
        second = {"input_ids": second["input_ids"]}
    out = attnx.enable(copy.deepcopy(stock))(**first, second=second)[1]
    assert_close({"out": out}, {"out": torch.cat([stock.model(x)[0] for x in parts], dim=1)})


def test_a_subclass_that_cuts_the_text_and_its_positions():
    class Shifted(transformers.LlamaModel):
        def forward(self, input_ids, position_ids):
            return super().forward(input_ids[:, :-1], position_ids=position_ids[:, :-1], use_cache=False)

    stock = Shifted(transformers.LlamaConfig(**LLAMA))
    ours, inputs = attnx.enable(copy.deepcopy(stock)), collated()
    assert_close({"out": ours(**inputs)[0]}, {"out": stock(**inputs)[0]})


def test_a_subclass_that_passes_on_only_the_text():
    class Bare(transformers.LlamaForCausalLM):
        def forward(self, input_ids, *, is_causal=True, **kwargs):
            return self.model(input_ids[:], is_causal=is_causal)

    stock = Bare(transformers.LlamaConfig(**LLAMA))
    assert_as_if_alone(stock, attnx.enable(copy.deepcopy(stock)), collated(with_offsets=True))


def test_a_keyword_only_parameter():
    class Strict(transformers.LlamaForCausalLM):
        def forward(self, input_ids, *, is_causal=True):
            return self.model(input_ids, is_causal=is_causal)[0]

    stock, inputs = Strict(transformers.LlamaConfig(**LLAMA)), batch("llama") | {"is_causal": False}
    assert_close({"out": attnx.enable(copy.deepcopy(stock))(**inputs)}, {"out": stock(**inputs)})


def doubled(model, *args, **kwargs):
    return (2 * inspect.unwrap(type(model).forward)(model, *args, **kwargs)[0],)


@pytest.mark.parametrize("attribute", ["forward", "_old_forward"])
def test_an_instances_own_forward_is_kept_and_gets_the_boundaries(attribute):
    stock = build("bloom").transformer
    if attribute == "_old_forward":  # as under accelerate's hooks
        stock.forward = functools.partial(lambda model, *a, **k: model._old_forward(*a, **k), stock)
    setattr(stock, attribute, functools.partial(doubled, stock))
    ours = copy.deepcopy(attnx.enable(copy.deepcopy(stock)))
    assert_as_if_alone(stock, ours, collated(with_offsets=True))


def test_boundaries_that_no_mask_takes_are_refused():
    class Prefixed(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **kwargs):
            return self.model(torch.cat([input_ids[:, :2], input_ids], dim=1))

    with pytest.raises(attnx.InvalidInputError, match="would see each other"):
        attnx.enable(Prefixed(transformers.LlamaConfig(**LLAMA)))(**collated(with_offsets=True))


def test_chunks_that_are_counted_from_the_rows_start_are_refused():
    config = transformers.Llama4TextConfig(**LLAMA, intermediate_size_mlp=32, attention_chunk_size=4)
    with pytest.raises(attnx.InvalidInputError, match="chunks of 4"):
        attnx.enable(transformers.Llama4TextModel(config))(**collated(with_offsets=True))


@pytest.mark.parametrize("keys", [LENGTH, 5], ids=["equal lengths", "other lengths"])
def test_cross_attention_sees_all_its_keys(keys):
    stock, ours = pair("gpt2", add_cross_attention=True)
    states = {
        "encoder_hidden_states": torch.randn(1, keys, 32),
        "encoder_attention_mask": torch.ones(1, keys),
    }
    assert_as_if_alone(stock, ours, collated(with_offsets=True), **states)


def test_an_audio_encoder_of_the_texts_length_is_not_packed():
    stock, ours = pair("whisper")
    inputs = collated(with_offsets=True)
    audio, ids = batch("whisper")["input_features"][:1], inputs.pop("input_ids")
    alone = [stock(audio, decoder_input_ids=part).logits for part in ids.split(LENGTHS, dim=1)]
    packed = ours(audio, decoder_input_ids=ids, decoder_position_ids=inputs.pop("position_ids"), **inputs)
    assert_close({"logits": packed.logits}, {"logits": torch.cat(alone, dim=1)})


def llava():
    vision = transformers.SiglipVisionConfig(**ENCODER, image_size=16, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**LLAMA),
        image_token_index=1,
        vision_feature_select_strategy="full",
    )
    torch.manual_seed(0)
    return transformers.LlavaForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    "options",
    [{"cu_seq_lens_q": torch.tensor([0, LENGTH])}, {"is_causal": True}],
    ids=lambda x: next(iter(x)),
)
def test_a_vision_tower_takes_none_of_the_texts_options(options):
    stock = llava()
    inputs = {"input_ids": torch.tensor([[5] + [1] * 16 + [6, 7]]), "pixel_values": torch.randn(1, 3, 16, 16)}
    ours = attnx.enable(copy.deepcopy(stock))
    assert_close({"logits": ours(**inputs, **options).logits}, {"logits": stock(**inputs).logits})


def test_a_text_model_on_another_attention_is_left_to_it():
    model = attnx.enable(llava())
    model.config.text_config._attn_implementation = "sdpa"
    inputs = collated(with_offsets=True) | {"use_cache": False}
    assert_close({"logits": model(**inputs).logits}, {"logits": llava()(**inputs).logits})


def test_a_layer_that_is_given_boundaries_of_its_own_honours_them():
    attention = transformers.AttentionInterface()[build("llama", "attnx").config._attn_implementation]
    x, offsets = torch.randn(1, 2, LENGTH, 8), collated(with_offsets=True)["cu_seq_lens_q"]
    packed, _ = attention(torch.nn.Module(), x, x, x, None, cu_seq_lens_q=offsets)
    alone = [torch.nn.functional.scaled_dot_product_attention(y, y, y) for y in x.split(LENGTHS, dim=2)]
    torch.testing.assert_close(packed, torch.cat(alone, dim=2).transpose(1, 2))
