"""Attention as a module."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnx._api import positions
from attnx._api.sdpa import scaled_dot_product_attention
from attnx._api.varlen import varlen_attention
from attnx._core import scalars
from attnx._core.errors import InvalidInputError
from attnx._core.scalars import Window
from attnx._routing.forcing import BackendChoice
from attnx._runtime import checks
from attnx._torch.private import is_transforming
from attnx._torch.tracing import is_recorded
from attnx.backends.math import FLOAT_DTYPES

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["DotProductAttention"]

_LAYOUTS = ("bhsd", "bshd", "sbhd", "thd")


class DotProductAttention(torch.nn.Module):
    """Attention over projected queries, keys and values. It has no parameters and saves no state.

    Head counts and head sizes come from the tensors: key and value may have fewer heads than query, and value
    another head size. Options not described here mean what they do in `scaled_dot_product_attention`.

    Args:
        softmax_scale: multiplies q.k; 1 / sqrt(query's head size) by default.
        dropout_p: applies in training mode alone.
        layout: the dimensions of inputs and output: batch, heads, sequence, head size, or packed tokens.
        alibi: use the standard slopes for the query's number of heads.
        mesh: the ranks over which the sequence is split. Each passes its own slice.
        strategy: with a mesh, "ring" or "ulysses".
        sequence_layout: with a mesh, "contiguous" or "zigzag", as given to `attnx.distributed.shard`.
        norm_factor: refused, since libraries disagree on whether it divides. Use `softmax_scale`.
    """

    def __init__(
        self,
        *,
        softmax_scale: float | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        layout: str = "bhsd",
        alibi: bool = False,
        window: Window | None = None,
        softcap: float | None = None,
        deterministic: bool | None = None,
        backend: BackendChoice = None,
        mesh: "DeviceMesh | None" = None,
        strategy: str = "ring",
        sequence_layout: str = "contiguous",
        norm_factor: float | None = None,
    ) -> None:
        super().__init__()
        if norm_factor is not None:
            quotient = f" = {1 / norm_factor:g}" if norm_factor else ""
            raise InvalidInputError(
                f"norm_factor is {norm_factor}, but attnx takes a multiplier. If the scores were divided "
                f"by it, pass softmax_scale = 1 / norm_factor{quotient}."
            )
        if layout not in _LAYOUTS:
            raise InvalidInputError(f"layout is {layout!r}, but must be one of {_LAYOUTS}.")
        if mesh is None and (strategy, sequence_layout) != ("ring", "contiguous"):
            raise InvalidInputError(
                f"strategy={strategy!r} and sequence_layout={sequence_layout!r} need a mesh. Pass mesh=."
            )
        if mesh is not None and layout == "thd":
            raise InvalidInputError(
                "A mesh takes no packed sequences. Give each sequence a batch entry of its own, in the "
                "layout bhsd, bshd or sbhd, and hide its padding with an attn_mask [B, 1, 1, S]."
            )
        self.softmax_scale = scalars.check_scale("softmax_scale", softmax_scale)
        self.dropout_p = scalars.check_dropout("dropout_p", dropout_p)
        self.is_causal = scalars.check_flag("is_causal", is_causal)
        self.layout = layout
        self.alibi = scalars.check_flag("alibi", alibi)
        self.window = scalars.check_window("window", window)
        self.softcap = scalars.check_softcap("softcap", softcap)
        self.deterministic = (
            None if deterministic is None else scalars.check_flag("deterministic", deterministic)
        )
        self.backend = backend
        self.mesh = mesh
        self.strategy = strategy
        self.sequence_layout = sequence_layout

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        relative_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        q_offset: int | Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
    ) -> Tensor:
        """The output in the module's layout. `attn_mask` and `bias` broadcast to [B, H, L, S] in any layout.

        Positions count from the top left unless `q_offset` is given. The layout thd takes the last four
        arguments of this method instead, and puts each sequence's last query at its last key.
        """
        self._check_ranks(query, key, value)
        options: dict[str, Any] = self._options(query, alibi_slopes) | {
            "relative_bias": relative_bias,
            "sinks": sinks,
        }
        dense = _given(attn_mask=attn_mask, bias=bias, q_offset=q_offset)
        packed = _given(
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_k=max_seqlen_k,
        )
        if self.layout == "thd":
            if dense or len(packed) != 4:
                raise InvalidInputError(
                    f"The call has {[*dense, *packed]}. The layout thd needs cu_seqlens_q, cu_seqlens_k, "
                    "max_seqlen_q and max_seqlen_k, and takes no attn_mask, bias or q_offset."
                )
            return varlen_attention(query, key, value, return_lse=False, **packed, **options).contiguous()
        if packed:
            raise InvalidInputError(
                f"The call has {[*packed]}, which need layout='thd', not {self.layout!r}."
            )
        operands = [x.permute([self.layout.index(dim) for dim in "bhsd"]) for x in (query, key, value)]
        out = self._attend(operands, options | dense)
        return (
            out if self.layout == "bhsd" else out.permute(["bhsd".index(d) for d in self.layout]).contiguous()
        )

    def _attend(self, operands: list[Tensor], options: dict[str, Any]) -> Tensor:
        query, key, value = operands
        if self.mesh is None:
            return scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
        if "bias" in options or "q_offset" in options:
            raise InvalidInputError(
                "With a mesh, positions follow from the ranks, and there is no bias or q_offset. Use "
                "relative_bias, ALiBi or a key padding mask."
            )
        from attnx.distributed import context_parallel_attention

        return context_parallel_attention(
            query, key, value, mesh=self.mesh, strategy=self.strategy, layout=self.sequence_layout, **options
        )

    def _check_ranks(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            checks.check_tensor(name, tensor, query, FLOAT_DTYPES)
        if not query.dim() == key.dim() == value.dim() == len(self.layout):
            raise InvalidInputError(
                f"query, key and value have shapes {[list(x.shape) for x in (query, key, value)]}, but the "
                f"layout {self.layout} has {len(self.layout)} dimensions. Split merged heads with "
                ".unflatten(-1, (heads, -1)), and give the module the layout that results: [B, L, H * D] "
                "becomes bshd."
            )

    def _options(self, query: Tensor, slopes: Tensor | None) -> dict[str, Any]:
        if self.alibi:
            if slopes is not None:
                raise InvalidInputError("The module has alibi=True and the call alibi_slopes. Give only one.")
            heads = query.shape[self.layout.index("h")]
            is_traced = is_recorded() or is_transforming()
            slopes = (
                positions.alibi_slopes(heads, device=query.device)
                if is_traced
                else _slopes(heads, query.device)
            )
        return {
            "scale": self.softmax_scale,
            "dropout_p": self.dropout_p if self.training else 0.0,
            "is_causal": self.is_causal,
            "alibi_slopes": slopes,
            "window": self.window,
            "softcap": self.softcap,
            "deterministic": self.deterministic,
            "backend": self.backend,
        }

    def extra_repr(self) -> str:
        names = ["layout", "softmax_scale", "dropout_p", "is_causal", "alibi", "window", "softcap", "backend"]
        names += ["deterministic"] if self.mesh is None else ["deterministic", "strategy", "sequence_layout"]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name))


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: argument for name, argument in arguments.items() if argument is not None}


@functools.cache
def _slopes(heads: int, device: torch.device) -> Tensor:
    """The standard ALiBi slopes, made once.

    They are not a buffer, which .bfloat16() would round and .to_empty() erase.
    """
    with torch.inference_mode(False):  # a later call may train
        return positions.alibi_slopes(heads, device=device)
