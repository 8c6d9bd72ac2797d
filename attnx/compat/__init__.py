"""Other libraries' interfaces, on attnx."""

from attnx.compat import flash_attn

__all__ = ["flash_attn"]
