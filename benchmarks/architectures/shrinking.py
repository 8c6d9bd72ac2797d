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

DEPTH, VOCABULARY, FIRST_SPECIAL_TOKEN = 4, 384, 300
MOST_PARAMETERS = 40_000_000

_DEPTH = r"(num_|n_)?(hidden_|encoder_|decoder_|transformer_)?layers?|depth|num_blocks"
# Settings that some default configs leave empty, although the model needs them.
_NEEDED = {
    **{"vocab_size": VOCABULARY, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    **{"image_token_index": VOCABULARY - 1, "pad_token_id": 0, "vocabulary_map": {"<image>": VOCABULARY - 1}},
    **{"attn_layer_indices": [1], "prediction_length": 4, "num_key_value_heads": 2},
}
_HEADS_FIRST = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM")


class Recipe(NamedTuple):
    """How far to shrink. No one way suits every architecture, since settings depend on each other."""

    head_size: int = 16
    heads: int = 4
    key_heads: int = 2
    cuts_depth: bool = True
    keeps: str = ""  # a pattern for the names of settings that stay as they are

    def limit(self, name: str) -> int | None:
        """The most that a setting may be. The first pattern that fits its name counts."""
        width = self.head_size * self.heads
        limits = {
            self.keeps: None,
            r".*vocab(_size.*)?": VOCABULARY,
            r".*(key_value|kv|kv_n)_heads|num_query_groups": self.key_heads,
            r".*heads?": self.heads,
            r"qk_(rope|nope)_head_dim|rotary_dim": self.head_size // 2,
            r"mamba_head_?dim": 2 * self.head_size,
            r"mamba_d_ssm": 2 * width,
            r".*head_(dim|size)|d_kv|kv_channels|d_head|dim_head": self.head_size,
            r".*(experts_per_tok.*|top_?k(_experts)?|selected_experts)|moe_k": 2,
            r"n_groups?|topk_group|.*_n_groups|.*shared_experts|first_k_dense_replace|num_dense_layers": 1,
            r".*(_experts|expert_num)": 4,
            r"attn_layer_offset": 1,
            r"mm_tokens_per_image|upsample_groups": 4,
            r"image_size": 64,
            r"max_source_positions": 32,
            r"sliding_window(_size)?|local_attention": 6,
            r"attention_chunk_size": 64,
            r".*(lora_rank|d_state|state_size|chunk_size)": 16,
            r"num_kv_shared_layers|num_nextn_predict_layers": 0,
            r".*(hidden_size|intermediate_size|hidden_dim|embed_dim|ffn_dim|d_model|d_ff|n_embd).*": width,
            r".*(embedding_size|(embedding|projection|output|proj|mlp|emb)_dim|[nd]_inner)": width,
            r"dim|lru_width": width,
        }
        return next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None)


RECIPES = (
    Recipe(),
    Recipe(128, 2, 2, keeps=r".*head_(dim|size)|rotary_dim|rope_parameters"),  # the usual head size
    Recipe(64, 2, 2),
    Recipe(key_heads=4, cuts_depth=False, keeps=r".*vocab_size.*|image_size|.*chunk_size"),
    Recipe(keeps=r"(?!.*(intermediate|ffn|d_ff|vocab|expert|top_?k|group)).*"),
)


def architectures() -> list[str]:
    """Every model type for which transformers names a model class."""
    return sorted(name for name in CONFIG_MAPPING_NAMES if _class_names(name))


def _class_names(architecture: str) -> list[str]:
    """The architecture's model classes: first those with a language head, then the bare model and others."""
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _HEADS_FIRST] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in vars(modeling_auto) if re.fullmatch("MODEL_FOR_.*_NAMES", name)]
    found = (getattr(modeling_auto, table).get(architecture) for table in tables)
    return list(dict.fromkeys(name if isinstance(name, str) else name[0] for name in found if name))


def attempts(architecture: str) -> list[tuple[str, Recipe]]:
    """The model classes and recipes to try, best first."""
    first, *others = _class_names(architecture)
    return [(first, recipe) for recipe in RECIPES] + [(name, RECIPES[0]) for name in others[:1]]


def build(architecture: str, class_name: str, recipe: Recipe, attention: str) -> PreTrainedModel:
    """A model with transformers' initial weights, on the default device."""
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
            elif not weight.isfinite().all() or not 0.01 < weight.abs().max() < 100:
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
        elif value is None and name in _NEEDED:
            settings[name] = _NEEDED[name]
        elif value is None and name == "head_dim":
            settings[name] = recipe.head_size
        elif name == "per_layer_config" and value:
            kept = ((layers.index(int(layer)), x) for layer, x in value.items() if int(layer) in layers)
            settings[name] = {layer: {k: _limited(k, v, recipe) for k, v in x.items()} for layer, x in kept}
        elif re.fullmatch(_DEPTH, name) and type(value) is int:
            settings[name] = min(value, len(layers))
        elif re.search(r"(token_id|token_index|pad_index)$", name) and not keeps_vocabulary:
            is_too_large = any(x is not None and x >= FIRST_SPECIAL_TOKEN for x in tree_leaves(value))
            settings[name] = next(special_tokens) if is_too_large else value
        elif name == "rope_parameters" and value and not re.fullmatch(recipe.keeps, name):
            settings[name] = _with_sections(value, recipe.head_size)
        elif isinstance(value, list) and len(value) == depth > DEPTH:
            settings[name] = [_limited(name, value[layer], recipe) for layer in layers]
        elif isinstance(value, list) and re.search("index|indices|layer", name) and len(layers) < depth:
            settings[name] = _renumbered(value, len(layers))
        else:
            settings[name] = _limited(name, value, recipe)
    _reconcile(settings, recipe)
    if len(layers) < depth:
        settings = {name: x for name, x in settings.items() if name not in ("stage_names", "out_features")}
    return settings


def _reconcile(settings: dict[str, Any], recipe: Recipe) -> None:
    """Correct, in place, the settings that follow from others."""
    if (
        set(settings.get("layer_types") or ()) in ({"linear_attention"}, {"mamba"})
        and "num_attention_heads" in settings
    ):
        settings["layer_types"][-1] = "full_attention"  # a hybrid whose default has none
    if "vision_output_dim" in settings and "intermediate_layers_indices" in settings:
        settings["vision_output_dim"] = settings["hidden_size"] * (
            1 + len(settings["intermediate_layers_indices"])
        )
    if "mamba_d_head" in settings:
        settings["mamba_d_head"] = "auto"
    if "qk_rope_head_dim" in settings and settings.get("head_dim") == recipe.head_size:
        settings["head_dim"] = settings["qk_rope_head_dim"]


def _layers_to_keep(settings: dict[str, Any], depth: int) -> list[int]:
    """The numbers of the layers that a tiny model keeps: the first few, and the first of each kind."""
    kinds = settings.get("layer_types") or settings.get("layers_block_type")
    firsts = {kinds.index(kind) for kind in kinds} if kinds and len(kinds) == depth else set()
    others = [layer for layer in range(depth) if layer not in firsts]
    return sorted([*firsts, *others[: max(0, (DEPTH if len(firsts) != 1 else 2) - len(firsts))]])


def _renumbered(layers: list[Any], depth: int) -> list[Any]:
    if not all(type(layer) is int for layer in layers) or max(layers, default=0) < depth:
        return layers
    return list(range(depth))[-min(len(layers), max(1, depth - 1)) :]


def _limited(name: str, value: Any, recipe: Recipe) -> Any:
    limit = recipe.limit(name) if type(value) is int else None
    return value if limit is None else min(value, limit)


def _with_sections(rope: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Rotary settings whose three multimodal axes share half of a head of this size."""
    half = int(head_size * rope.get("partial_rotary_factor", 1)) // 2
    sections = [half // 3, half // 3, half - 2 * (half // 3)]
    return rope | {"mrope_section": sections} if "mrope_section" in rope else rope
