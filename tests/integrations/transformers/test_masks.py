"""Packing, masks that attnx has no option for, and masks that the model computes with."""

import copy
from types import SimpleNamespace

import pytest
import torch
from transformers import AttentionInterface
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.models.llama.modeling_llama import LlamaAttention

import attnx
from attnx._integrations.transformers import _attend
from attnx._integrations.transformers._mask import Mask
from tests.integrations.transformers.families import (
    LENGTH,
    WINDOW,
    assert_close,
    assert_same_step,
    batch,
    build,
    collated,
    features,
    logits_and_gradients,
    pair,
)

PACKED_ROWS = [(7, 1, 11), (13, 6)]  # the lengths of each row's documents


@pytest.fixture
def _fresh_compiler():
    """Every model's forward starts in the same decorator, whose recompilations would add up."""
    torch.compiler.reset()


def packed_batch():
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in PACKED_ROWS])
    return batch("llama") | {"position_ids": positions, "use_cache": False}


@pytest.mark.parametrize("name", ["llama", "gemma2", "deepseek_v3"])
def test_packing_from_positions(name, calls):
    assert_same_step(*pair(name), packed_batch())
    assert all("packed" in features([spec]) and (spec.batch, spec.q_len) == (5, 13) for spec in calls)
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["mistral", "gpt_oss", "falcon", "falcon_alibi"])
def test_packed_documents_run_as_if_alone_however_the_model_builds_its_mask(name):
    stock, ours = pair(name)
    inputs = packed_batch()
    # Some releases of transformers let these models' documents see each other, so stock gets them one by one.
    whole_forward = stock.forward

    def one_by_one(input_ids, **_):
        documents = input_ids.flatten().split([length for row in PACKED_ROWS for length in row])
        logits = torch.cat([whole_forward(document[None]).logits[0] for document in documents])
        return SimpleNamespace(logits=logits.unflatten(0, input_ids.shape))

    stock.forward = one_by_one
    assert_same_step(stock, ours, inputs)


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_mask_that_treats_all_queries_alike_suits_any_number_of_them(is_padded):
    query, key, value = torch.randn(2, 4, 13, 8), torch.randn(2, 4, 17, 8), torch.randn(2, 4, 17, 8)
    allowed = (torch.arange(17) < 11).expand(2, 1, 1, 17) if is_padded else None
    mask = Mask(torch.Size((2, 1, 17, 17)), query.dtype, query.device, allowed=allowed)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed)
    torch.testing.assert_close(_attend.attend(query, key, value, mask, {}).transpose(1, 2), expected)
    mask.is_causal = True
    with pytest.raises(attnx.InvalidInputError, match="does not broadcast"):
        _attend.attend(query, key, value, mask, {})


@pytest.mark.parametrize("mask", [None, "ones", "4-D"])
def test_a_collators_boundaries_hold_where_transformers_would_not_detect_packing(mask, calls):
    stock, ours = pair("llama")
    inputs = collated(with_offsets=True)
    expected = stock(**inputs, use_cache=False).logits
    masks = {"ones": torch.ones(1, LENGTH), "4-D": torch.full((1, 1, LENGTH, LENGTH), -torch.inf).triu(1)}
    actual = ours(**inputs, attention_mask=masks.get(mask), use_cache=True).logits
    assert_close({"logits": actual}, {"logits": expected})
    assert ("packed" in features(calls)) == (mask != "4-D")


def test_a_collators_boundaries_are_refused_after_a_cache():
    model = build("llama", "attnx")
    inputs = collated(with_offsets=True)
    cache = model(inputs["input_ids"]).past_key_values
    with pytest.raises(attnx.InvalidInputError, match="19 queries and 38 keys"):
        model(**inputs, past_key_values=cache)


def test_a_mask_of_ones_is_no_mask(calls):
    build("llama", "attnx")(**batch("llama"), attention_mask=torch.ones(2, LENGTH))
    assert features(calls) == {"causal", "gqa", "backward"}


def test_a_window_that_hides_nothing_is_no_window(calls):
    for width, is_window in ((LENGTH, False), (LENGTH - 1, True)):
        assert_same_step(*pair("mistral", sliding_window=width), batch("mistral"))
        assert ("window" in features(calls)) == is_window


def test_the_output_is_not_copied(monkeypatch):
    results = []

    def attention(*arguments, **options):
        results.append(attnx.scaled_dot_product_attention(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(_attend, "scaled_dot_product_attention", attention)
    model = build("llama", "attnx")
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, args: results.append(args[0]))
    model(**batch("llama"), use_cache=False)
    assert results[0].data_ptr() == results[1].data_ptr()


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "mpt"])
def test_the_callers_own_4d_mask(name):
    hidden = (torch.rand(2, 1, LENGTH, LENGTH) < 0.5) & ~torch.eye(LENGTH, dtype=torch.bool)
    mask = hidden * torch.finfo(torch.float32).min
    stock, ours = pair(name)
    if name == "t5":
        stock, ours = stock.encoder, ours.encoder
    tokens = batch(name)["input_ids"]
    assert_close(
        {"out": ours(tokens, attention_mask=mask)[0]}, {"out": stock(tokens, attention_mask=mask)[0]}
    )


def causal_mask(model, padding, **options):
    return create_causal_mask(model.config, torch.empty(2, LENGTH, 1), padding, None, **options)


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"or_mask_function": lambda b, h, q, k: k < 8}, "mask_mod"),
        ({"and_mask_function": lambda b, h, q, k: (q - k + h) % 3 == 0}, "mask_mod"),
        ({"block_sequence_ids": (torch.arange(LENGTH) // 5).expand(2, -1)}, "mask_mod"),
        ({"or_mask_function": lambda b, h, q, k: torch.atan2(q + 0.0, k + 0.0) > 0.5}, "bool_mask"),
    ],
    ids=["or", "and", "blocks", "untraceable"],
)
def test_an_unknown_pattern(options, feature, calls):
    inputs = batch("llama", "right")

    def logits(model):
        mask = causal_mask(model, inputs["attention_mask"], **options)
        return {"logits": model(inputs["input_ids"], attention_mask=mask).logits[:, :14]}

    stock, ours = pair("llama")
    assert_close(logits(ours), logits(stock))
    assert features(calls) & {"mask_mod", "bool_mask"} == {feature}


def test_a_pattern_as_a_tensor_and_on_another_device():
    padding, options = (
        batch("llama", "right")["attention_mask"],
        {"or_mask_function": lambda b, h, q, k: k < b + 4},
    )
    expected, mask = (causal_mask(model, padding, **options) for model in pair("llama"))
    assert torch.equal(mask.visible(), expected == 0)
    moved = mask.to("meta")
    assert (moved.function, moved.allowed.shape) == (None, expected.shape)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.ones(1) + mask,
        lambda mask: mask == 0,
        lambda mask: mask[:, :, 2:],
        lambda mask: torch.cat([mask, mask], dim=3),
        lambda mask: mask.exp(),
        lambda mask: ~mask.to(torch.bool),
    ],
)
def test_model_code_sees_the_eager_mask(use):
    padding = batch("llama", "left")["attention_mask"]
    stock, ours = pair("llama")
    assert torch.equal(use(causal_mask(ours, padding)), use(causal_mask(stock, padding)))


def test_a_layer_that_tests_for_a_tensor_gets_one(calls):
    class HidesTheThirdKey(LlamaAttention):
        def forward(self, attention_mask, **kwargs):
            if isinstance(attention_mask, torch.Tensor):
                attention_mask = attention_mask.index_fill(3, torch.tensor([2]), -torch.inf)
            return super().forward(attention_mask=attention_mask, **kwargs)

    stock = build("llama")
    stock.model.layers[0].self_attn.__class__ = HidesTheThirdKey
    assert_same_step(stock, attnx.enable(copy.deepcopy(stock)), batch("llama", "right"))

    calls.clear()
    build("llama", "attnx")(**batch("llama", "right"))
    assert "key_padding" in features(calls), "another model of the class got a tensor too"


def test_a_sink_for_each_query():
    attention = AttentionInterface()[build("llama", "attnx").config._attn_implementation]
    query, key, value = torch.randn(3, 2, 4, 6, 8).unbind()
    sinks = torch.randn(2, 4, 6, 1, requires_grad=True)
    weights = torch.cat([query @ key.mT, sinks], dim=3).softmax(3)[..., :-1]
    expected = (weights @ value).transpose(1, 2)
    actual, _ = attention(torch.nn.Module(), query, key, value, None, scaling=1.0, sinks=sinks)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), sinks) for out in (actual, expected))
    )


def test_a_write_to_the_mask_counts():
    tokens = batch("llama")["input_ids"]

    def logits(model):
        mask = causal_mask(model, None)
        mask[:, :, 5:, 2] = torch.finfo(torch.float32).min
        return {"logits": model(tokens, attention_mask=mask).logits}

    stock, ours = pair("llama")
    assert_close(logits(ours), logits(stock))


@pytest.mark.parametrize("name", ["mistral", "modernbert", "bloom", "mpt", "falcon_alibi", "t5"])
@pytest.mark.usefixtures("_fresh_compiler")
def test_a_full_graph(name):
    stock, ours = pair(name)
    inputs = batch(name, "left") | {"use_cache": False}
    ours.compile(fullgraph=True, backend="eager")
    assert_close(logits_and_gradients(ours, inputs), logits_and_gradients(stock, inputs))


@pytest.mark.usefixtures("_fresh_compiler")
def test_a_window_stays_structure_in_a_full_graph():
    model = build("mistral", "attnx")
    arguments = (model.config, torch.empty(2, LENGTH, 1), None, None)
    mask = torch.compile(create_sliding_window_causal_mask, fullgraph=True, backend="eager")(*arguments)
    assert (mask.is_causal, mask.window, mask.allowed) == (True, (WINDOW - 1, None), None)


@pytest.mark.usefixtures("_fresh_compiler")
def test_generation_over_a_static_cache_in_a_full_graph():
    """What generate() does on a GPU. The mask is made outside the graph, and is one of its inputs."""
    stock, ours = pair("llama")
    inputs = batch("llama", "left") | {"max_new_tokens": 5}
    ours.compile(fullgraph=True, backend="eager")
    assert torch.equal(ours.generate(**inputs, cache_implementation="static"), stock.generate(**inputs))


@pytest.mark.usefixtures("_fresh_compiler")
def test_packing_in_a_full_graph():
    stock, ours = pair("llama")
    ours.compile(fullgraph=True, backend="eager")
    assert_same_step(stock, ours, packed_batch())
