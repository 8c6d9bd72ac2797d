"""Real weights generate the same tokens. Opt-in, as they download 500 MB: ATTNX_TEST_PRETRAINED=1."""

import os

import pytest
import torch
import transformers

import attnx
from tests.integrations.transformers.families import features

pytestmark = pytest.mark.skipif(
    os.environ.get("ATTNX_TEST_PRETRAINED") != "1", reason="set ATTNX_TEST_PRETRAINED=1 to download models"
)

# The last is longer than the 128 positions that T5's bias tells apart.
PROMPTS = [
    "translate English to German: The house is wonderful.",
    "The capital of France is",
    "summarize: " + "The river rose overnight, and the town moved its market to the hill. " * 10,
]


@pytest.mark.parametrize(
    ("name", "auto", "side"),
    [
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, "right"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, "left"),
    ],
    ids=["t5-small", "SmolLM2"],
)
def test_the_same_tokens(name, auto, side, calls):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        stock = auto.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 16, "do_sample": False}
    expected = stock.generate(**inputs, **options)
    del stock
    ours = auto.from_pretrained(name, dtype=torch.float32, attn_implementation="attnx")
    for cache in ("dynamic", "static"):
        assert torch.equal(ours.generate(**inputs, **options, cache_implementation=cache), expected)
    assert calls


def test_the_same_tokens_in_continuous_batching(device, calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # The prefix keeps transformers 5.17 from switching to flash attention.
    sdpa = "paged|sdpa" if transformers.__version__.startswith("5.17.") else "sdpa"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation=sdpa
        ).to(device)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")

    def generated():
        generation = transformers.GenerationConfig(max_new_tokens=16, do_sample=False, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
        results = model.generate_batch(tokenizer(PROMPTS).input_ids, generation, batching, progress_bar=False)
        return [result.generated_tokens for result in results.values()]

    expected = generated()
    assert [len(tokens) for tokens in expected] == [16] * len(PROMPTS)
    assert not calls
    attnx.enable(model)
    assert generated() == expected
    assert {"paged", "packed_queries"} <= features(calls)
