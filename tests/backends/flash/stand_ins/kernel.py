"""The two passes that every stand-in runs, one sequence at a time."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

TILE = 128


@dataclass
class Kernel:
    """Operands are [B, L, H, D] or packed [tokens, H, D]. Positions count from the bottom right."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    left: int | None = None
    right: int | None = None
    softcap: float = 0.0
    slopes: Tensor | None = None
    adds_slope_times_key: bool = False
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    rng_state: Tensor | None = None
    cu_q: Tensor | None = None
    cu_k: Tensor | None = None
    max_q: int | None = None  # rows past these get no thread block
    max_k: int | None = None
    lengths: Tensor | None = None
    table: Tensor | None = None
    starts: Tensor | None = None  # of each cached sequence
    overreads: tuple[str, ...] = ()  # the packed operands whose last tile runs on into the next rows
    value_tile: int = 1  # values are loaded in whole tiles, whatever the length
    empty_row_lse: float = -torch.inf

    def __post_init__(self):
        check_rows(self.q, self.k, self.v)
        assert self.q.dtype in (torch.float16, torch.bfloat16)
        assert self.scale > 0
        assert self.q.shape[-2] % self.k.shape[-2] == 0
        assert self.k.shape[:-1] == self.v.shape[:-1]
        assert self.cu_q is not None or self.table is not None or len(self.k) == len(self.q)
        assert all(x.stride(-3) for x in (self.q, self.k, self.v))
        assert self.dropout_p < 1
        for indices in (self.cu_q, self.cu_k, self.lengths, self.starts, self.table):
            assert indices is None or (indices.dtype == torch.int32 and indices.is_contiguous())
        if self.slopes is not None:
            assert self.slopes.dtype == torch.float32
            assert self.slopes.stride(-1) == 1
            assert self.slopes.shape in (self.q.shape[-2:-1], (len(self.sequences()), self.q.shape[-2]))

    def sequences(self):
        """Each one's index into the queries, into the keys, and into the lse."""
        if self.cu_q is None:
            return [(b, b, b) for b in range(self.q.shape[0])]
        spans = [
            [slice(start, end if most is None else min(end, start + most)) for start, end in pairs]
            for pairs, most in (
                (itertools.pairwise(self.cu_q.tolist()), self.max_q),
                (itertools.pairwise(self.cu_k.tolist()), self.max_k),
            )
        ]
        return [(rows, keys, (slice(None), rows)) for rows, keys in zip(*spans, strict=True)]

    def lse_shape(self):
        return (*self.q.shape[:-3], self.q.shape[-2], self.q.shape[-3])

    def _keys(self, cache, index, tile=1):
        length = None if self.lengths is None else -(-int(self.lengths[index]) // tile) * tile
        if self.table is None:
            return cache[index][0 if self.starts is None else int(self.starts[index]) : length]
        pages = self.table[index, : -(-int(self.lengths[index]) // cache.shape[1])]
        return cache[pages.long()].flatten(0, 1)[:length]

    def _overread(self, name, operand, span):
        """What the rest of a packed sequence's last tile adds with a weight of 0: nothing, or NaN."""
        if self.cu_q is None or name not in self.overreads:
            return 0.0
        rest = operand[span.stop : span.stop + (span.start - span.stop) % TILE]
        return 0.0 if rest.isfinite().all() else torch.nan

    def _by_head(self, rows):
        return rows.float().transpose(0, 1).repeat_interleave(self.q.shape[-2] // rows.shape[1], dim=0)

    def _scores(self, b, q, k):
        """The scores [H, L, S], and which of them are visible."""
        scores = self._by_head(q) @ self._by_head(k).mT * self.scale
        if self.softcap:
            scores = self.softcap * (scores / self.softcap).tanh()
        distance = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        if self.slopes is not None:
            slopes = (self.slopes[b] if self.slopes.dim() == 2 else self.slopes)[:, None, None]
            scores = scores + slopes * (
                torch.arange(len(k)) if self.adds_slope_times_key else -distance.abs()
            )
        lowest = -torch.inf if self.left is None else -self.left
        return scores, (distance >= lowest) & (distance <= (torch.inf if self.right is None else self.right))

    def _dropout(self, b, weights):
        if not self.dropout_p:
            return 1.0
        draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(self.rng_state[0]) + b))
        return (draws >= self.dropout_p) / (1 - self.dropout_p)

    def forward(self, out=None):
        out = self.q.new_empty((*self.q.shape[:-1], self.v.shape[-1])) if out is None else out
        out.fill_(torch.nan)
        lse = torch.full(self.lse_shape(), torch.nan)
        for b, (rows, keys, lse_rows) in enumerate(self.sequences()):
            scores, visible = self._scores(b, self.q[rows], self._keys(self.k, keys))
            scores = scores.masked_fill(~visible, -torch.inf)
            total = scores.logsumexp(2)
            if self.sinks is not None:
                total = torch.logaddexp(total, self.sinks.float()[:, None])
            weights = torch.where(visible, (scores - total[..., None]).exp(), 0) * self._dropout(b, scores)
            values = self._by_head(self._keys(self.v, keys, self.value_tile))
            weights = torch.nn.functional.pad(weights, (0, values.shape[1] - weights.shape[2]))
            out[rows] = (weights @ values + self._overread("v", self.v, keys)).transpose(0, 1).to(out.dtype)
            lse[lse_rows] = total.masked_fill(total == -torch.inf, self.empty_row_lse)
        return out, lse

    @torch.enable_grad()
    def backward(self, out, lse, d_out, gradients, d_lse=None):
        """Fills `gradients`. Like the real one, it trusts `out` and `lse`. Returns the sinks' gradient."""
        check_rows(out, d_out, *gradients)
        assert out.shape == d_out.shape == (*self.q.shape[:-1], self.v.shape[-1])
        for per_row in (lse, lse if d_lse is None else d_lse):
            assert (per_row.shape, per_row.dtype) == (self.lse_shape(), torch.float32)
            assert per_row.is_contiguous()
        for gradient in gradients:
            assert all(gradient.stride())
            gradient.fill_(torch.nan)
        d_sinks = torch.zeros(self.q.shape[-2])
        for b, (rows, keys, lse_rows) in enumerate(self.sequences()):
            q, k, v = (
                x.detach().float().requires_grad_() for x in (self.q[rows], self.k[keys], self.v[keys])
            )
            total, d_rows = lse[lse_rows].detach(), self._by_head(d_out[rows])
            delta = (d_rows * self._by_head(out[rows].detach())).sum(2)
            delta = delta if d_lse is None else delta - d_lse[lse_rows]
            scores, visible = self._scores(b, q, k)
            weights = torch.where(visible, (scores.detach() - total[..., None]).exp(), 0)
            d_weights = d_rows @ self._by_head(v).mT * self._dropout(b, scores)
            loss = (weights * (d_weights + (d_weights.detach() - delta[..., None]) * scores)).sum()
            d_q, d_k, d_v = torch.autograd.grad(loss, (q, k, v))
            from_keys = self._overread("k", self.k, keys) + self._overread("v", self.v, keys)
            from_rows = self._overread("q", self.q, rows) + self._overread("d_out", d_out, rows)
            found = (d_q + from_keys, d_k + from_rows, d_v + from_rows)
            with torch.no_grad():
                for gradient, index, part in zip(gradients, (rows, keys, keys), found, strict=True):
                    gradient[index] = part.to(gradient.dtype)
            if self.sinks is not None:
                d_sinks -= ((self.sinks.float()[:, None] - total).exp() * delta).sum(1)
        return d_sinks


def check_rows(*tensors):
    for x in tensors:
        assert x.shape[-1] % 8 == 0
        assert x.shape[-1] <= 256
        assert x.stride(-1) == 1
        assert x.data_ptr() % 16 == 0
        assert all(stride % 8 == 0 for stride in x.stride()[:-1])
        assert x.dtype == tensors[0].dtype


def side(size):
    return None if size < 0 else size
