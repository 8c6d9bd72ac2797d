"""The name under which transformers knows attnx."""

NAME = "attnx"


def is_set_to_attnx(config: object) -> bool:
    return getattr(config, "_attn_implementation", None) == NAME
