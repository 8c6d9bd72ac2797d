"""flash_attn.layers.rotary and flash_attn.ops.triton.rotary, in plain torch."""

from typing import Any

import torch
from torch import Tensor

from attnx._core.errors import InvalidInputError
from attnx.compat._rotary import rotated_columns
from attnx.compat._stand_in.rotation import Angles, edited, find_angles


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotate the first 2n columns of x [B, L, H, D] by tables [positions, n]; backwards if `conjugate`.

    With `cu_seqlens`, x is [tokens, H, D]. Each sequence's positions start at `seqlen_offsets`, an integer
    or [B]. A pair is two neighbouring columns if `interleaved`, or else columns i and i + n.
    """
    angles = find_angles(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    if conjugate:
        angles = Angles(angles.cos, -angles.sin)
    if inplace:
        return edited(x, lambda target: angles.rotate_(target, interleaved))
    return angles.rotate_(x.clone(), interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, within [B, L, 3, H, D], or [B, L, H + 2 Hkv, D] with H as `num_heads_q`."""
    queries, keys = _query_and_key_heads(qkv, num_heads_q)
    key_tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    query_angles = find_angles(qkv[:, :, queries], cos, sin, seqlen_offsets)
    is_shared = cos_k is None and sin_k is None
    key_angles = query_angles if is_shared else find_angles(qkv[:, :, keys], *key_tables, seqlen_offsets)

    def rotate(target: Tensor) -> None:
        query_angles.rotate_(target[:, :, queries], interleaved)
        key_angles.rotate_(target[:, :, keys], interleaved)

    return edited(qkv, rotate)


def _query_and_key_heads(qkv: Tensor, heads: int | None) -> tuple[int | slice, int | slice]:
    if qkv.dim() == 5 and qkv.shape[2] == 3 and heads in (None, qkv.shape[3]):
        return 0, 1
    if qkv.dim() == 4 and heads is not None and 0 < heads < qkv.shape[2] and (qkv.shape[2] - heads) % 2 == 0:
        return slice(heads), slice(heads, (qkv.shape[2] + heads) // 2)
    raise InvalidInputError(
        f"qkv has shape {list(qkv.shape)} and num_heads_q is {heads}, but it must be [B, L, 3, H, D], or "
        "[B, L, H + 2 * Hkv, D] with H as num_heads_q."
    )


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate k in place, within [B, L, 2, Hkv, D]."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise InvalidInputError(f"kv has shape {list(kv.shape)}, but must be [B, L, 2, Hkv, D].")
    angles = find_angles(kv[:, :, 0], cos, sin, seqlen_offsets)
    return edited(kv, lambda target: angles.rotate_(target[:, :, 0], interleaved))


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate x [B, L, H, D] by each token's own angles, [L, n] or [B, L, n], in the promoted dtype."""
    columns = 2 * cos.shape[-1]
    if columns > x.shape[-1]:
        raise InvalidInputError(f"cos has {cos.shape[-1]} columns, but x has only {x.shape[-1] // 2} pairs.")
    dtype = torch.promote_types(x.dtype, cos.dtype)
    rotated = rotated_columns(x.to(dtype), cos.unsqueeze(-2), sin.unsqueeze(-2), interleaved)
    return torch.cat([rotated.to(dtype), x[..., columns:]], -1)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """x with every pair of columns turned by a right angle."""
    zeros = x.new_zeros(x.shape[-1] // 2)
    return rotated_columns(x, zeros, zeros + 1, interleaved).to(x.dtype)


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` columns of queries and keys. A `scale_base` adds the decay of XPos.

    The private names are flash-attn's, because published subclasses read and override them.
    """

    inv_freq: Tensor
    scale: Tensor | None
    pos_idx_in_fp32 = True  # for a module that flash-attn 2.8 pickled, which has no such attribute

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        """See that the tables have at least `seqlen` positions, on this device and in this dtype."""
        old = self._cos_cached
        if old is not None and seqlen <= self._seq_len_cached and (old.device, old.dtype) == (device, dtype):
            return
        self._seq_len_cached = seqlen
        with torch.inference_mode(False):  # tables made while generating must serve for training too
            frequencies = self.inv_freq
            if self.pos_idx_in_fp32 and frequencies.dtype != torch.float32:  # rounded by a cast of the model
                frequencies = self._compute_inv_freq(device)
            positions = torch.arange(seqlen, device=device)[:, None]
            angles = positions.to(frequencies.dtype) * frequencies.to(device)
            cos, sin = angles.cos(), angles.sin()
            if self.scale is not None and self.scale_base is not None:
                decay = self.scale.to(device, torch.float32) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype), (sin / decay).to(dtype)
                cos, sin = cos * decay, sin * decay
            self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotate in place and return qkv, as `apply_rotary_emb_qkv_` takes it, or q and kv [B, L, 2, Hkv, D].

        Offsets in a tensor are not read on the host, so `max_seqlen` must then say how far they reach.
        """
        if max_seqlen is None and isinstance(seqlen_offset, Tensor):
            max_seqlen = max(self._seq_len_cached, qkv.shape[1])
        reach: Any = qkv.shape[1] + seqlen_offset if max_seqlen is None else max_seqlen
        self._update_cos_sin_cache(reach, device=qkv.device, dtype=qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        key_tables: Any = () if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        options: dict[str, Any] = {"interleaved": self.interleaved, "seqlen_offsets": seqlen_offset}
        if kv is None:
            options["num_heads_q"] = num_heads_q
            return apply_rotary_emb_qkv_(qkv, *tables, *key_tables, **options)
        q = apply_rotary_emb(qkv, *tables, inplace=True, **options)
        return q, apply_rotary_emb_kv_(kv, *(key_tables or tables), **options)
