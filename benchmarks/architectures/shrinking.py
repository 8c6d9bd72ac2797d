"""Tiny random models, made from transformers' default configs."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

WIDTH, HEADS, DEPTH, VOCABULARY = 64, 4, 4, 384
FIRST_SPECIAL_TOKEN = 300
MOST_PARAMETERS = 60_000_000

_DEPTH = r"(num_|n_)?(hidden_|encoder_|decoder_|transformer_)?layers?|depth|num_blocks"
# The most that a setting may be, by its name. The first pattern that fits counts.
_LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r".*(key_value|kv)_heads|num_query_groups": HEADS // 2,
    r"(.*_)?n?_?heads?": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": WIDTH // HEADS // 2,
    r".*head_(dim|size)|d_kv|kv_channels|d_head|dim_head": WIDTH // HEADS,
    r".*(experts_per_tok.*|top_?k(_experts)?|selected_experts)": 2,
    r"n_groups?|topk_group|.*_n_groups|.*shared_experts": 1,
    r".*(_experts|expert_num)": 4,
    r"image_size": 64,
    r"max_source_positions": 32,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 6,
    r".*(lora_rank|d_state|state_size|chunk_size)": 16,
    r"(first_k_dense_replace|num_dense_layers)": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*(hidden_size|intermediate_size|hidden_dim|embed_dim|ffn_dim|d_model|d_ff|n_embd|_width).*": WIDTH,
    r".*(embedding_size|embedding_dim|projection_dim|output_dim|proj_dim|mlp_dim|n_inner|d_inner)|dim": WIDTH,
}
_HEADS_FIRST = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM")


class Recipe(NamedTuple):
    """How far to shrink. No one way suits every architecture, since settings depend on each other."""

    cuts_depth: bool = True
    keeps: str = ""  # a pattern for the names of settings that stay as they are
    groups_heads: bool = True


RECIPES = (
    Recipe(),
    Recipe(groups_heads=False, keeps=r".*vocab_size.*|.*head_(dim|size)|rotary_dim|.*chunk_size"),
    Recipe(cuts_depth=False, groups_heads=False),
    Recipe(keeps=r"(?!.*(intermediate|ffn|d_ff|vocab|expert|top_?k|group)).*"),
)


def architectures() -> list[str]:
    """Every model type for which transformers names a model class."""
    return sorted(name for name in CONFIG_MAPPING_NAMES if _class_names(name))


def _class_names(architecture: str) -> list[str]:
    """Those with a language head first, as users call them, and then the bare model."""
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _HEADS_FIRST] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in vars(modeling_auto) if re.fullmatch("MODEL_FOR_.*_NAMES", name)]
    found = (getattr(modeling_auto, table).get(architecture) for table in tables)
    return list(dict.fromkeys(name if isinstance(name, str) else name[0] for name in found if name))


def attempts(architecture: str) -> Iterator[tuple[str, Recipe]]:
    """The model classes and recipes to try, best first."""
    return itertools.product(_class_names(architecture)[:2], RECIPES)


def build(architecture: str, class_name: str, recipe: Recipe, attention: str) -> PreTrainedModel:
    """A model on the current default device, with no attention to its weights' values."""
    config_class = CONFIG_MAPPING[architecture]
    special_tokens = itertools.count(FIRST_SPECIAL_TOKEN)
    config = config_class(**_shrunk(config_class(), recipe, special_tokens))
    return getattr(transformers, class_name)._from_config(
        config, attn_implementation=attention, dtype=torch.float32
    )


def random_model(architecture: str, class_name: str, recipe: Recipe) -> PreTrainedModel:
    """An eager model whose weights are large enough for a fault in attention to reach the output."""
    torch.manual_seed(0)
    model = build(architecture, class_name, recipe, "eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if not weight.is_floating_point() or not weight.numel():
                continue
            if weight.dim() == 2 or (weight.dim() > 2 and weight[0].numel() > 1):
                weight.normal_(0, (weight.shape[-1] if "expert" in name else weight[0].numel()) ** -0.5)
            elif not weight.isfinite().all() or not 0.2 < weight.abs().max() < 100:
                weight.uniform_(0.2, 0.6)  # gates and layer scales start shut
    return model.eval()


def _shrunk(config: PreTrainedConfig, recipe: Recipe, special_tokens: Iterator[int]) -> dict[str, Any]:
    """The constructor's arguments for a small version of `config`."""
    settings = config.to_dict()
    depth = next((x for name, x in settings.items() if re.fullmatch(_DEPTH, name) and type(x) is int), 0)
    layers = _layers_to_keep(settings, depth) if recipe.cuts_depth else list(range(depth))
    keeps_vocabulary = bool(re.fullmatch(recipe.keeps, "vocab_size"))
    for name, value in settings.items():
        if isinstance(vars(config).get(name), PreTrainedConfig):
            settings[name] = _shrunk(vars(config)[name], recipe, special_tokens)
        elif re.fullmatch(_DEPTH, name) and type(value) is int:
            settings[name] = min(value, len(layers))
        elif re.search(r"(token_id|token_index|pad_index)$", name) and not keeps_vocabulary:
            is_too_large = any(x is not None and x >= FIRST_SPECIAL_TOKEN for x in tree_leaves(value))
            settings[name] = next(special_tokens) if is_too_large else value
        elif name == "rope_parameters" and value and not re.fullmatch(recipe.keeps, "head_dim"):
            settings[name] = _with_small_sections(value)
        elif isinstance(value, list) and len(value) == depth > DEPTH:
            settings[name] = [_limited(name, value[layer], recipe) for layer in layers]
        elif isinstance(value, list) and re.search("index|indices|layer", name) and len(layers) < depth:
            settings[name] = _renumbered(value, len(layers))
        else:
            settings[name] = _limited(name, value, recipe)
    if len(layers) < depth:
        settings = {name: x for name, x in settings.items() if name not in ("stage_names", "out_features")}
    return settings


def _layers_to_keep(settings: dict[str, Any], depth: int) -> list[int]:
    """The first layers, and the first of each kind."""
    kinds = next((x for name, x in settings.items() if name.endswith(("layer_types", "block_type"))), None)
    firsts = {kinds.index(kind) for kind in kinds} if kinds and len(kinds) == depth else set()
    others = [layer for layer in range(depth) if layer not in firsts]
    return sorted([*firsts, *others[: max(0, (DEPTH if len(firsts) != 1 else 2) - len(firsts))]])


def _renumbered(layers: list[Any], depth: int) -> list[Any]:
    if not all(type(layer) is int for layer in layers) or max(layers, default=0) < depth:
        return layers
    return list(range(depth))[-len(layers) :]


def _limited(name: str, value: Any, recipe: Recipe) -> Any:
    if type(value) is not int or re.fullmatch(recipe.keeps, name):
        return value
    if not recipe.groups_heads and re.search("(key_value|kv)_heads", name):
        return HEADS
    return min(value, next((x for pattern, x in _LIMITS.items() if re.fullmatch(pattern, name)), value))


def _with_small_sections(rope: dict[str, Any]) -> dict[str, Any]:
    """Multimodal rotary positions split half of a head among three axes."""
    half = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
    sections = [half // 3, half // 3, half - 2 * (half // 3)]
    return rope | {"mrope_section": sections} if "mrope_section" in rope else rope
