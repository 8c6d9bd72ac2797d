"""Tiny random models of each family, and what to feed them."""

import copy
from typing import NamedTuple

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import attnx
from attnx.backends.chunked import ChunkedBackend

VOCABULARY, LENGTH, TARGET_LENGTH, WINDOW, PADDING = 50, 19, 11, 4, 5
LENGTHS = (7, 3, 9)  # of the documents in a packed row of LENGTH tokens
IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
# Large weights, so that attention is far from uniform and a wrong mask or bias shows.
BASE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
ENCODER = {**BASE, "intermediate_size": 32}
LLAMA = {**IDS, **ENCODER, "num_key_value_heads": 2, "head_dim": 8}
HYBRID = {**LLAMA, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
T5 = {
    **IDS,
    **{"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6},
}
DEEPSEEK = {
    **IDS,
    **ENCODER,
    **{"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2},
    **{"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8, "max_position_embeddings": 640},
    "rope_parameters": {
        **{"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 16},
        **{"mscale": 1.0, "mscale_all_dim": 1.0},
    },
}
WHISPER = {
    **IDS,
    **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    **{"encoder_attention_heads": 4, "decoder_attention_heads": 4, "num_mel_bins": 4, "init_std": 0.2},
    **{"max_source_positions": LENGTH, "decoder_start_token_id": 1, "begin_suppress_tokens": None},
}
DEBERTA = {
    **IDS,
    **ENCODER,
    **{"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False},
    **{
        "position_buckets": 6,
        "max_relative_positions": 8,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
    },
}
SWITCH = {**T5, "num_decoder_layers": 2, "num_experts": 2, "num_sparse_encoder_layers": 1}
PIX2STRUCT = {
    "text_config": {**IDS, **T5, "hidden_size": 32, "initializer_range": 0.2},
    "vision_config": {**BASE, "patch_embed_hidden_size": 6, "d_ff": 32, "d_kv": 8, "seq_len": 32},
}
SAM = {
    **BASE,
    **{"image_size": 20, "patch_size": 4, "window_size": 3, "global_attn_indexes": [1], "mlp_dim": 32},
    "output_channels": 8,
}
SIX_HEADS = {**IDS, **BASE, "hidden_size": 48, "num_attention_heads": 6}
FALCON = {**IDS, **BASE}


class Family(NamedTuple):
    model: str
    settings: dict
    features: set  # what must reach attnx as structure, besides padding
    reference: str = "eager"


FAMILIES = {
    "llama": Family("LlamaForCausalLM", LLAMA, {"causal", "gqa"}),
    "mistral": Family("MistralForCausalLM", {**LLAMA, "sliding_window": WINDOW}, {"window"}),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        {**HYBRID, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
        {"window", "softcap"},
    ),
    "gemma3": Family("Gemma3ForCausalLM", {**HYBRID, "query_pre_attn_scalar": 4}, {"window"}),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        {**HYBRID, "num_local_experts": 2, "num_experts_per_tok": 2},
        {"window", "sinks_grad"},
    ),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", DEEPSEEK, {"value_head_size"}),
    "gpt2": Family("GPT2LMHeadModel", {**IDS, **BASE, "scale_attn_by_inverse_layer_idx": True}, {"causal"}),
    "bloom": Family("BloomForCausalLM", SIX_HEADS, {"alibi"}),
    "mpt": Family("MptForCausalLM", {**SIX_HEADS, "attn_config": {"clip_qkv": 2.0}}, {"alibi"}),
    "falcon": Family("FalconForCausalLM", FALCON, {"causal", "gqa"}),
    "falcon_grouped": Family(
        "FalconForCausalLM", {**FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}, {"gqa"}
    ),
    # transformers 5.17's eager Falcon adds ALiBi twice.
    "falcon_alibi": Family(
        "FalconForCausalLM", {**FALCON, "alibi": True, "multi_query": False}, {"alibi"}, reference="sdpa"
    ),
    "bert": Family("BertForMaskedLM", {**IDS, **ENCODER}, set()),
    "modernbert": Family(
        "ModernBertForMaskedLM",
        {**IDS, **ENCODER, "local_attention": 2 * WINDOW, "cls_token_id": 1, "sep_token_id": 2},
        {"window"},
    ),
    "vit": Family("ViTForImageClassification", {**ENCODER, "image_size": 16, "patch_size": 4}, set()),
    "whisper": Family("WhisperForConditionalGeneration", WHISPER, {"causal"}),
    "t5": Family("T5ForConditionalGeneration", T5, {"relative_bias_grad"}),
    "mt5": Family("MT5ForConditionalGeneration", T5, {"relative_bias_grad"}),
    "umt5": Family("UMT5ForConditionalGeneration", T5, {"relative_bias_grad"}),
    "switch": Family("SwitchTransformersForConditionalGeneration", SWITCH, {"relative_bias_grad"}),
    "pix2struct": Family("Pix2StructForConditionalGeneration", PIX2STRUCT, {"relative_bias_grad"}),
    "mpnet": Family("MPNetForMaskedLM", {**IDS, **ENCODER}, {"relative_bias_grad"}),
    "deberta": Family("DebertaV2ForMaskedLM", DEBERTA, {"score_mod", "window"}),
}
TEXT_TO_TEXT = ("t5", "mt5", "umt5", "switch")


def build(name, implementation=None, **changes):
    """The same weights on every call, in eval mode."""
    family = FAMILIES[name]
    model_class = getattr(transformers, family.model)
    config = model_class.config_class(**copy.deepcopy(family.settings | changes))
    config._attn_implementation = implementation or family.reference
    torch.manual_seed(0)
    return model_class(config).eval()


def pair(name, **changes):
    """A stock model, and a copy on attnx."""
    stock = build(name, **changes)
    return stock, attnx.enable(copy.deepcopy(stock))


def gemma4_pair(**changes):
    """The same for Gemma 4, whose global layers have heads of 512 unless `global_head_dim` is given."""
    settings = HYBRID | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4} | changes
    torch.manual_seed(0)
    config = transformers.Gemma4TextConfig(**settings, attn_implementation="eager")
    stock = transformers.Gemma4ForCausalLM(config).eval()
    return stock, attnx.enable(copy.deepcopy(stock))


def batch(name, padding=None):
    """Model inputs for two sequences. The second is padded on the "left", the "right" or in the "middle"."""
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    inputs = {"input_ids": torch.randint(2, VOCABULARY, (2, LENGTH))}
    if padding is not None:
        start = {"left": 0, "middle": 3, "right": LENGTH - PADDING}[padding]
        inputs["attention_mask"] = torch.ones(2, LENGTH, dtype=torch.long)
        inputs["attention_mask"][1, start : start + PADDING] = 0
    if name == "whisper":
        features = {"input_features": torch.randn(2, 4, 2 * LENGTH)}
        return features | {f"decoder_{key}": value for key, value in inputs.items()}
    if name == "pix2struct":  # a patch starts with its row and its column
        patches = torch.cat([torch.randint(5, (2, LENGTH, 2)), torch.randn(2, LENGTH, 6)], 2)
        targets = {f"decoder_{key}": x for key, x in inputs.items()}
        return targets | {"flattened_patches": patches, "attention_mask": inputs.get("attention_mask")}
    if name in TEXT_TO_TEXT:
        inputs["decoder_input_ids"] = torch.randint(2, VOCABULARY, (2, TARGET_LENGTH))
    return inputs


def collated(with_offsets=False, lengths=LENGTHS, **options):
    """One row of packed documents, as a padding-free collator gives it."""
    documents = [{"input_ids": torch.randint(2, VOCABULARY, (length,))} for length in lengths]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets, **options)
    return {name: value for name, value in collate(documents).items() if name != "labels"}


def logits_and_gradients(model, inputs):
    """Of the real tokens alone: where a padded query sees no key, eager attention averages the values."""
    logits = model(**inputs).logits
    real = inputs.get("decoder_attention_mask" if "decoder_input_ids" in inputs else "attention_mask")
    if real is not None and real.dim() == 2:
        logits = logits[real.bool()]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits.device)
    model.zero_grad()
    (logits * weights).mean().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **gradients}


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        # The floor is for gradients that are zero but for rounding, such as a key projection's bias.
        assert (actual[name] - value).abs().max() <= 1e-4 * value.abs().max() + 1e-7, name


def assert_same_step(stock, ours, inputs):
    assert_close(logits_and_gradients(ours, inputs), logits_and_gradients(stock, inputs))


def features(calls):
    return {str(feature) for spec in calls for feature in spec.features}


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.update(x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def squares(model, inputs, length, monkeypatch):
    """The shapes with `length` twice that a forward makes, outside the backends.

    At these sizes a backend's one block is the whole square.
    """
    forward = ChunkedBackend.forward

    def unseen(*arguments, **options):
        with _disable_current_modes():
            return forward(*arguments, **options)

    with monkeypatch.context() as patch, attnx.use_backend("chunked"), Shapes() as shapes:
        patch.setattr(ChunkedBackend, "forward", unseen)
        model(**inputs)
    return [shape for shape in shapes.seen if shape.count(length) > 1]
