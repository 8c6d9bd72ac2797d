"""The attention modules of flash_attn.modules.mha that have no parameters."""

from typing import Any

import torch
from torch import Tensor

from attnx._api.sdpa import scaled_dot_product_attention
from attnx._core.errors import InvalidInputError
from attnx.compat import flash_attn as flash


class _Attention(torch.nn.Module):
    def __init__(
        self, causal: bool = False, softmax_scale: float | None = None, attention_dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.causal, self.softmax_scale = causal, softmax_scale
        self.drop = torch.nn.Dropout(attention_dropout)  # never called, but model code sets drop.p

    def _settings(self, causal: bool | None) -> dict[str, Any]:
        return {
            "dropout_p": self.drop.p if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "causal": self.causal if causal is None else causal,
        }

    def _attend_padded(
        self, q: Tensor, kv: Tensor, causal: bool | None, is_kept: Tensor | None, ends_at_last_kept: bool
    ) -> Tensor:
        settings = self._settings(causal)
        if is_kept is None:
            return flash.flash_attn_kvpacked_func(q, kv, **settings)
        if is_kept.dtype != torch.bool or is_kept.shape != kv.shape[:2]:
            raise InvalidInputError(
                f"key_padding_mask is {is_kept.dtype} {list(is_kept.shape)}, but must be bool [B, S] = "
                f"{list(kv.shape[:2])}, with True for the keys to keep."
            )
        is_causal = bool(settings["causal"])
        out: Any = scaled_dot_product_attention(
            q.transpose(1, 2),
            kv[:, :, 0].transpose(1, 2),
            kv[:, :, 1].transpose(1, 2),
            attn_mask=is_kept[:, None, None],
            dropout_p=settings["dropout_p"],
            is_causal=is_causal,
            scale=self.softmax_scale,
            enable_gqa=True,
            q_offset=is_kept.sum(1) - q.shape[1] if is_causal and ends_at_last_kept else 0,
        )
        return out.transpose(1, 2).contiguous()


class SelfAttention(_Attention):
    """Attention within qkv [B, L, 3, H, D], over the keys that `key_padding_mask` [B, L] keeps."""

    def forward(
        self, qkv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        return self._attend_padded(
            qkv[:, :, 0], qkv[:, :, 1:], causal, key_padding_mask, ends_at_last_kept=False
        )


class CrossAttention(_Attention):
    """Attention of q [B, L, H, D] over kv [B, S, 2, Hkv, D]. The last query sits at the last unpadded key."""

    def forward(
        self, q: Tensor, kv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        return self._attend_padded(q, kv, causal, key_padding_mask, ends_at_last_kept=True)


class _FlashAttention(_Attention):
    alibi_slopes: Tensor | None

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout)
        self.window_size, self.deterministic = window_size, deterministic
        self.register_buffer("alibi_slopes", alibi_slopes, persistent=False)

    def _settings(self, causal: bool | None) -> dict[str, Any]:
        return super()._settings(causal) | {
            "window_size": self.window_size,
            "alibi_slopes": None if self.alibi_slopes is None else self.alibi_slopes.float(),
            "deterministic": self.deterministic,
        }


class FlashSelfAttention(_FlashAttention):
    """Attention within qkv [B, L, 3, H, D], or [tokens, 3, H, D] with `cu_seqlens` and `max_seqlen`."""

    def forward(
        self, qkv: Tensor, causal: bool | None = None, cu_seqlens: Any = None, max_seqlen: Any = None
    ) -> Tensor:
        if cu_seqlens is None:
            return flash.flash_attn_qkvpacked_func(qkv, **self._settings(causal))
        _check_given(max_seqlen=max_seqlen)
        return flash.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, **self._settings(causal))


class FlashCrossAttention(_FlashAttention):
    """Attention of q [B, L, H, D] over kv [B, S, 2, Hkv, D], or of packed ones with offsets and lengths."""

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,  # before the window, unlike in FlashSelfAttention
        window_size: tuple[int, int] = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout, window_size, alibi_slopes, deterministic)

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Any = None,
        max_seqlen: Any = None,
        cu_seqlens_k: Any = None,
        max_seqlen_k: Any = None,
    ) -> Tensor:
        if cu_seqlens is None and cu_seqlens_k is None:
            return flash.flash_attn_kvpacked_func(q, kv, **self._settings(causal))
        _check_given(
            cu_seqlens=cu_seqlens, max_seqlen=max_seqlen, cu_seqlens_k=cu_seqlens_k, max_seqlen_k=max_seqlen_k
        )
        return flash.flash_attn_varlen_kvpacked_func(
            q, kv, cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k, **self._settings(causal)
        )


def _check_given(**arguments: object) -> None:
    if missing := [name for name, argument in arguments.items() if argument is None]:
        raise InvalidInputError(f"The sequences are packed, so {' and '.join(missing)} must be given too.")
