"""Every argument of a call, described once.

The checks, the cache's keys, the features, folding, sharding and the operators all read this table.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from attnx._core import scalars


class Feature(str, enum.Enum):
    """Something that a call may need and a backend may offer. `meaning` says what, in the user's terms."""

    meaning: str

    def __new__(cls, value: str, meaning: str = "") -> "Feature":
        member = str.__new__(cls, value)
        member._value_ = value
        member.meaning = meaning
        return member

    def __str__(self) -> str:
        return self.value

    BACKWARD = "backward", "a backward pass"
    CAUSAL = "causal", "is_causal"
    WINDOW = "window", "a window"
    TOP_LEFT = "top_left", "positions counted from the top left (q_offset = 0) with L != S"
    BOTTOM_RIGHT = "bottom_right", "positions counted from the bottom right (q_offset = S - L) with L != S"
    Q_OFFSET = "q_offset", "a q_offset other than 0 or S - L, or one per batch entry"
    GQA = "gqa", "fewer key heads than query heads"
    VALUE_HEAD_SIZE = "value_head_size", "a different head size for value"
    DROPOUT = "dropout", "dropout"
    SOFTCAP = "softcap", "softcap"
    ALIBI = "alibi", "alibi_slopes"
    ALIBI_GRAD = "alibi_grad", "the gradient of alibi_slopes"
    SINKS = "sinks", "sinks"
    SINKS_GRAD = "sinks_grad", "the gradient of sinks"
    KEY_PADDING = "key_padding", "a bool attn_mask of shape [B, 1, 1, S]"
    BOOL_MASK = "bool_mask", "a bool attn_mask that varies by head or query"
    BIAS = "bias", "bias or a float attn_mask"
    BIAS_GRAD = "bias_grad", "the gradient of bias or of a float attn_mask"
    GROUPED_BIAS = "grouped_bias", "a bias or mask of a 5-D call that is shared along one batch dimension"
    RELATIVE_BIAS = "relative_bias", "relative_bias"
    RELATIVE_BIAS_GRAD = "relative_bias_grad", "the gradient of relative_bias"
    SCORE_MOD = "score_mod", "score_mod"
    SCORE_MOD_GRAD = "score_mod_grad", "the gradient of a tensor that score_mod reads"
    MASK_MOD = "mask_mod", "mask_mod"
    BLOCK_MASK = "block_mask", "block_mask"
    ROW_MAX = "row_max", "return_max"
    LSE = "lse", "return_lse"
    LSE_GRAD = "lse_grad", "a differentiable lse"
    DETERMINISTIC = "deterministic", "a bitwise repeatable backward"
    DROPOUT_KEYS = "dropout_keys", "a dropout mask drawn outside the kernel (torch.compile, ring attention)"
    PACKED = "packed", "packed sequences"
    KV_CACHE = "kv_cache", "a KV cache"
    PAGED = "paged", "a paged KV cache"
    PACKED_QUERIES = "packed_queries", "packed queries over a KV cache"
    FP8_CACHE = "fp8_cache", "a KV cache in fp8"
    VMAP = "vmap", "torch.func's vmap, grad or vjp"
    TANGENT = "tangent", "a tangent (torch.func.jvp or forward-mode AD)"
    SECOND_DERIVATIVE = "second_derivative", "a derivative of a gradient, or the gradient of a tangent"
    HIGHER_DERIVATIVES = "higher_derivatives", "a third derivative, or the tangent of a tangent"
    TRANSFORMS = "transforms", "every transform, batched gradients and torch.func.functionalize included"


# TRANSFORMS says that torch can transform and differentiate `attend` itself, which gives all of these.
TRANSFORM_FEATURES = frozenset(
    {Feature.VMAP, Feature.TANGENT, Feature.SECOND_DERIVATIVE, Feature.HIGHER_DERIVATIVES, Feature.TRANSFORMS}
)

# What a backend needs for each kind of derivative that `explain` and the conformance cases name.
DERIVATIVE_FEATURES = {
    "vmap": frozenset({Feature.VMAP}),
    "tangent": frozenset({Feature.TANGENT}),
    "second": frozenset({Feature.TANGENT, Feature.SECOND_DERIVATIVE}),
    "higher": frozenset({Feature.HIGHER_DERIVATIVES}),
}


class Option(NamedTuple):
    """One field of `Call`, whose default means that the option is not in use.

    `axes` names a tensor's last dimensions: B the batch, H the heads, L the queries, S the keys, T both in
    turn, D the head size, R an odd number of distances, N the offsets of packed sequences, P pages and
    K the key heads.
    """

    name: str
    feature: Feature | None  # that a call needs when it sets this; None leaves that to `spec.describe`
    axes: str = ""  # empty for what is never a tensor
    gradient: Feature | None = None  # that a call needs when this requires grad; None if it never does
    check: Callable[[str, Any], Any] | None = None  # of a value that is no tensor
    reads_positions: bool = False  # whether q_offset changes its effect
    advice: str = ""  # ends the error about a per-head tensor of the wrong shape

    @property
    def is_per_head(self) -> bool:
        """Whether it holds a number or a row for each query head, which all tokens share."""
        return self.axes in ("H", "BH", "HR")

    def axis(self, letter: str) -> int | None:
        """Where the dimension with this letter lies, counted from the last, or None if there is none."""
        return self.axes.index(letter) - len(self.axes) if letter in self.axes else None


_TABLE = (
    Option("query", None, "BHLD", Feature.BACKWARD),
    Option("key", None, "BHSD", Feature.BACKWARD),
    Option("value", None, "BHSD", Feature.BACKWARD),
    Option("scale", None, check=scalars.check_scale),
    Option("attn_mask", None, "BHLS", Feature.BIAS_GRAD),
    Option("bias", Feature.BIAS, "BHLS", Feature.BIAS_GRAD),
    Option(
        "relative_bias",
        Feature.RELATIVE_BIAS,
        "HR",
        Feature.RELATIVE_BIAS_GRAD,
        reads_positions=True,
        advice="It has one value for each distance from -R to R. attnx.t5_relative_bias makes T5's.",
    ),
    Option(
        "alibi_slopes",
        Feature.ALIBI,
        "BH",
        Feature.ALIBI_GRAD,
        reads_positions=True,
        advice="attnx.alibi_slopes({heads}) gives the standard ones.",
    ),
    Option("sinks", Feature.SINKS, "H", Feature.SINKS_GRAD, advice="It has one logit per query head."),
    Option("is_causal", Feature.CAUSAL, check=scalars.check_flag, reads_positions=True),
    Option("window", Feature.WINDOW, check=scalars.check_window, reads_positions=True),
    Option("q_offset", None, "B", check=scalars.check_offset),
    Option("softcap", Feature.SOFTCAP, check=scalars.check_softcap),
    Option("dropout_p", Feature.DROPOUT, check=scalars.check_dropout),
    Option("return_lse", Feature.LSE, check=scalars.check_flag),
    Option("deterministic", None, check=scalars.check_flag),
    Option("dropout_keys", Feature.DROPOUT_KEYS, "BHT"),
    Option("cu_seqlens_q", Feature.PACKED, "N"),
    Option("cu_seqlens_k", Feature.PACKED, "N"),
    Option("max_seqlen_q", None, check=scalars.check_longest),
    Option("max_seqlen_k", None, check=scalars.check_longest),
    Option("cache_seqlens", Feature.KV_CACHE, "B"),
    Option("block_table", Feature.PAGED, "BP"),
    Option("forced", None),
    Option("mods", None, reads_positions=True),
    Option("return_max", Feature.ROW_MAX, check=scalars.check_flag),
    Option("k_scale", Feature.FP8_CACHE, "K", check=scalars.check_cache_scale),
    Option("v_scale", Feature.FP8_CACHE, "K", check=scalars.check_cache_scale),
)

OPTIONS = {option.name: option for option in _TABLE}
PER_HEAD_OPTIONS = tuple(option for option in _TABLE if option.is_per_head)
TERMS = tuple(option.name for option in _TABLE if option.axes == "BHLS")
POSITION_FIELDS = tuple(option.name for option in _TABLE if option.reads_positions)
GRADIENT_FEATURES = {option.name: option.gradient for option in _TABLE if option.gradient}

# A call that has the key always has these too.
IMPLIED_FEATURES: dict[Feature, frozenset[Feature]] = {
    **{x.gradient: frozenset({x.feature, Feature.BACKWARD}) for x in _TABLE if x.feature and x.gradient},
    Feature.LSE_GRAD: frozenset({Feature.LSE, Feature.BACKWARD}),
    Feature.SCORE_MOD_GRAD: frozenset({Feature.SCORE_MOD, Feature.BACKWARD}),
    Feature.BLOCK_MASK: frozenset({Feature.MASK_MOD}),
    Feature.ROW_MAX: frozenset({Feature.LSE}),
    Feature.DETERMINISTIC: frozenset({Feature.BACKWARD}),
    Feature.DROPOUT_KEYS: frozenset({Feature.DROPOUT}),
    Feature.PAGED: frozenset({Feature.KV_CACHE}),
    Feature.PACKED_QUERIES: frozenset({Feature.PACKED, Feature.KV_CACHE}),
    Feature.FP8_CACHE: frozenset({Feature.KV_CACHE}),
}
