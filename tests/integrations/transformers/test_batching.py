"""Continuous batching gives the tokens of plain generation, from the paged cache in place."""

import dataclasses
import gc
import importlib.util
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.generation.continuous_batching import continuous_api, model_runner

import attnx
from benchmarks import continuous_batching
from tests.integrations.transformers.families import (
    HYBRID,
    LLAMA,
    VOCABULARY,
    build,
    features,
    gemma4_pair,
    pair,
)

NEW_TOKENS = 7
SETTINGS = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
PAGE_SIZE = "page_size" if "page_size" in SETTINGS else "block_size"
# In transformers 5.17 all layers have one head size, and the attention function updates the cache.
IS_OLD = PAGE_SIZE == "block_size"
# No multiple of the page size, so that the ring wraps within a page.
WINDOW = {"sliding_window": 6}
EXPERTS = {"experts_implementation": "batched_mm"}  # which a CUDA graph can hold in float32
EAGER = {"use_cuda_graph": False}

pytestmark = pytest.mark.skipif(
    IS_OLD and not torch.cuda.is_available() and importlib.util.find_spec("psutil") is None,
    reason="transformers 5.17 needs psutil to size a cache on the CPU",
)


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    """transformers collects garbage around each generation, which takes longer than a tiny model does."""
    monkeypatch.setattr(continuous_api, "gc", SimpleNamespace(collect=lambda: gc.collect(0)))


def prompts(lengths=(19, 1, 9, 3)):
    return [torch.randint(2, VOCABULARY, (length,)).tolist() for length in lengths]


def batched(model, inputs, **settings):
    """Small batches and pages, so that prompts come in chunks and beside decoding sequences."""
    settings = {PAGE_SIZE: 4, "num_blocks": 64, "max_batch_tokens": 8, "return_logprobs": True} | settings
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    config = transformers.ContinuousBatchingConfig(**settings)
    return list(model.generate_batch(inputs, generation, config, progress_bar=False).values())


def assert_as_alone(stock, inputs, results):
    """Each token is the stock model's greedy choice for that request alone, with the same probability."""
    assert [result.error for result in results] == [None] * len(inputs)
    for prompt, result in zip(inputs, results, strict=True):
        assert len(result.generated_tokens) == NEW_TOKENS
        tokens = torch.tensor([prompt + result.generated_tokens[:-1]], device=stock.device)
        with torch.no_grad():
            best = stock(tokens).logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=2e-4)


def check(stock, ours, device, inputs=None, **settings):
    inputs = inputs or prompts()
    assert_as_alone(stock.to(device), inputs, batched(ours.to(device), inputs, **settings))


@pytest.fixture
def padded(monkeypatch):
    """Inputs are padded as for CUDA graphs, on a CPU too."""
    stock = model_runner.ModelRunner.__init__

    def init(runner, *args, **kwargs):
        stock(runner, *args, **kwargs)
        runner.pad_inputs = True

    monkeypatch.setattr(model_runner.ModelRunner, "__init__", init)
    return {"q_padding_interval_size": 8, "kv_padding_interval_size": 32, "max_batch_tokens": 16}


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("llama", {}, {"gqa"}),
        ("gpt2", {}, set()),
        ("mistral", WINDOW, {"window"}),
        ("gemma2", WINDOW, {"window", "softcap"}),
        ("gpt_oss", EXPERTS, {"window", "sinks"}),
    ],
    ids=["llama", "gpt2", "mistral", "gemma2", "gpt_oss"],
)
def test_the_same_tokens(name, changes, expected, device, calls):
    check(*pair(name, **changes), device)
    assert expected | {"paged", "packed_queries"} <= features(calls)
    assert not {"bool_mask", "bias", "key_padding"} & features(calls)


def test_by_name_and_as_before_afterwards(device):
    stock, ours = build("llama"), build("llama", "attnx")
    check(stock, ours, device, max_batch_tokens=64, max_blocks_per_request=0)
    assert ours.config._attn_implementation == "attnx"
    tokens = torch.tensor(prompts([5]), device=device)
    torch.testing.assert_close(ours(tokens).logits, stock(tokens).logits, atol=1e-4, rtol=0)


def test_a_model_on_sdpa_is_left_alone(device, calls):
    attnx.enable(build("llama"))
    check(build("llama"), build("llama", "paged|sdpa" if IS_OLD else "sdpa"), device)
    assert not calls


@pytest.mark.parametrize(("name", "changes"), [("llama", {}), ("gpt_oss", EXPERTS)], ids=["llama", "gpt_oss"])
def test_padded_steps(name, changes, padded, device):
    check(*pair(name, **changes), device, prompts((19, 1, 9)), **padded)


def test_the_defaults_are_those_of_flash_attention(device):
    def settings(model):
        return model.init_continuous_batching(transformers.GenerationConfig()).continuous_batching_config

    model = build("llama", "attnx")
    assert settings(model).max_blocks_per_request > 0
    assert not any(settings(model).cuda_graph_booleans)
    on_device = settings(model.to(device))
    assert all(on_device.cuda_graph_booleans) == on_device.use_async_batching == (device.type == "cuda")


def test_a_shared_prefix(device):
    stock, ours = pair("llama")
    tokens = []
    ours.register_forward_pre_hook(lambda _, a, k: tokens.append(k["input_ids"].numel()), with_kwargs=True)
    prefix, *ends = prompts((32, 3, 5, 1))
    check(stock, ours, device, [prefix + end for end in ends], **EAGER)
    assert sum(tokens) < 3 * len(prefix)


def test_requests_that_outgrow_the_block_table_and_the_cache(device):
    check(*pair("llama"), device, prompts((9, 7, 8, 6)), max_blocks_per_request=3, num_blocks=10)


class Watch(TorchDispatchMode):
    """Notes each operator that reads a tensor on the host, or gathers from the cache."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        gathers = name in ("index_select", "index", "gather") and args[0].is_floating_point()
        if name in ("_local_scalar_dense", "nonzero", "equal", "lift_fresh") or gathers:
            self.found.append(name)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_around_the_kernels_nothing_waits_or_gathers(name, monkeypatch, device):
    def kernel(query, *operands, return_lse=False, **options):
        return (query, query[..., 0].T) if return_lse else query

    def forward(*args, **kwargs):
        if "write_index" not in kwargs:  # transformers' probe of the keys' shapes
            return stock(*args, **kwargs)
        watched.append(kwargs)
        with Watch(found):
            return stock(*args, **kwargs)

    for call in ("kvcache_attention", "varlen_attention"):
        monkeypatch.setattr(f"attnx._integrations.transformers._step.{call}", kernel)
    model, found, watched = build(name, "attnx").to(device), [], []
    stock, model.model.forward = model.model.forward, forward
    assert [result.error for result in batched(model, prompts(), **EAGER)] == [None] * 4
    assert watched
    assert not found


@pytest.mark.skipif(not IS_OLD, reason="transformers cannot size the cache of such a model")
def test_layers_that_share_keys(device):
    layers = {"num_hidden_layers": 4, "layer_types": HYBRID["layer_types"] * 2, "num_kv_shared_layers": 2}
    check(*gemma4_pair(global_head_dim=8, **layers), device)


@pytest.mark.skipif(IS_OLD, reason="transformers has no cache for latents")
def test_latents(device):
    check(*pair("deepseek_v3"), device)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bloom", {}, "does not use transformers' attention interface"),
        ("t5", {}, "has an encoder"),
        ("llama", {"is_causal": False}, "is not causal"),
    ],
)
def test_models_that_are_refused(name, changes, message):
    with pytest.raises(attnx.InvalidInputError, match=message):
        batched(build(name, "attnx", **changes), prompts())


def test_a_layer_that_attends_over_other_values_than_it_caches(device):
    config = transformers.DiffLlamaConfig(**HYBRID | {"sliding_window": None, "layer_types": None})
    model = attnx.enable(transformers.DiffLlamaForCausalLM(config)).to(device)
    (result,) = batched(model, prompts([3]), **EAGER)
    assert "model.generate" in result.error


def test_a_layer_that_computes_with_the_mask(device):
    model = attnx.enable(transformers.DogeForCausalLM(transformers.DogeConfig(**LLAMA))).to(device)
    (result,) = batched(model, prompts([3]), **EAGER)
    assert "computes with the mask" in result.error


def test_a_window_that_the_cache_does_not_have(device):
    model = build("gemma2", "attnx").to(device)
    model.model.layers[1].self_attn.sliding_window = 3
    (result,) = batched(model, prompts([3]), **EAGER)
    assert "sliding window of 3" in result.error


def test_the_benchmark(tmp_path, calls):
    assert continuous_batching.main(f"--toy --rounds 1 --json {tmp_path}/results.json".split()) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {row["attention"] for row in rows if row["tokens_per_s"] > 0} == {"sdpa", "attnx"}
    assert "paged" in features(calls)
