"""Each document of a packed batch comes out as if alone, and its boundaries reach no other part."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import attnx
from tests.integrations.transformers.families import (
    ENCODER,
    LENGTH,
    LLAMA,
    VOCABULARY,
    assert_close,
    assert_same_step,
    batch,
    build,
    features,
    logits_and_gradients,
    pair,
)

LENGTHS = (7, 3, 9)


def collated(with_offsets=False, **options):
    documents = [{"input_ids": torch.randint(2, VOCABULARY, (length,))} for length in LENGTHS]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets, **options)
    return {name: value for name, value in collate(documents).items() if name != "labels"}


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
def test_positions_that_start_above_zero_under_a_mask_of_ones(name):
    inputs = collated(position_ids_start=2) | {"attention_mask": torch.ones(1, LENGTH)}
    assert_as_if_alone(*pair(name), inputs)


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


@pytest.mark.parametrize("positions", [[0, 1, 2, 2, 2, 3], [0, 1, 2, 7, 8, 9]], ids=["repeat", "gap"])
def test_positions_that_do_not_restart_are_no_boundaries(positions):
    inputs = {"input_ids": batch("llama")["input_ids"][:, :6], "position_ids": torch.tensor([positions])}
    assert_same_step(*pair("llama"), inputs)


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


@pytest.mark.parametrize("with_offsets", [False, True], ids=["positions", "offsets"])
def test_packed_sources_with_targets_are_refused(with_offsets):
    inputs = collated(with_offsets)
    with pytest.raises(attnx.InvalidInputError, match="which target belongs to which source"):
        build("t5", "attnx")(**inputs, decoder_input_ids=inputs["input_ids"])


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
