"""Moves packed sequences into a dense batch, and the results back, without reading an offset on the host.

No product then joins two sequences. Hiding the scores between them would not do: 0 times NaN is NaN.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.mods import Unpacking
from attnx.backends.caches import first_keys

# Filling a sequence up to this length costs less than another class of lengths would.
_SHORTEST_CLASS = 4


class Unpacked(NamedTuple):
    """Some sequences of a packed call, filled up with zeros to one length. Filler is token -1."""

    call: Call  # dense, with a batch entry for each sequence
    rows: Tensor  # [sequences, L], the packed token in each place
    keys: Tensor  # [sequences, S]
    sequences: Tensor  # their numbers


def is_capturing(x: Tensor) -> bool:
    """Whether work on `x` goes into a CUDA graph, in which case the host may not read its values."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def longest_lengths(call: Call) -> tuple[int, int]:
    """Upper bounds on a sequence's queries and keys, known without its offsets."""
    keys = call.key_capacity
    return (
        torch.sym_min(call.max_seqlen_q, call.query.shape[2]),
        keys if call.cu_seqlens_k is None else torch.sym_min(call.max_seqlen_k, keys),
    )


def sequence_bounds(call: Call) -> Tensor:
    """[2, sequences + 1], the queries' and the keys' offsets: within the tokens, whatever they hold.

    A cache's keys count as if its sequences lay end to end.
    """
    assert call.cu_seqlens_q is not None
    if call.cache_seqlens is not None:
        keys = torch.nn.functional.pad(call.cache_seqlens.clamp(0, call.key_capacity).cumsum(0), (1, 0))
    else:
        assert call.cu_seqlens_k is not None
        keys = call.cu_seqlens_k.long().clamp(0, call.key.shape[2])
    return torch.stack([call.cu_seqlens_q.long().clamp(0, call.query.shape[2]), keys])


def sequence_lengths(bounds: Tensor) -> Tensor:
    """[2, sequences], the number of queries and of keys in each."""
    return bounds.diff().clamp(min=0)


def length_classes(lengths: Tensor) -> Iterator[tuple[Tensor, int, int]]:
    """The numbers of the sequences whose `lengths` round up to the same powers of two, and their longest.

    Filling up to those at most doubles a length, and the classes are few however many the sequences are.
    """
    _, exponents = torch.frexp(lengths.clamp(min=_SHORTEST_CLASS).double() - 1)
    classes, order = (exponents[0] * 64 + exponents[1]).sort(stable=True)
    for sequences in order.split(classes.unique_consecutive(return_counts=True)[1].tolist()):
        q_len, kv_len = lengths[:, sequences].amax(1).tolist()
        yield sequences, q_len, kv_len


def unpack(
    call: Call,
    bounds: Tensor,
    sequences: Tensor,
    q_len: int,
    kv_len: int,
    gather: Callable[[Tensor, Tensor], Tensor],
) -> Unpacked:
    """The sequences with these numbers as a dense call of `q_len` queries and `kv_len` keys.

    `gather` takes the tokens [sequences, n] of a tensor [1, H, all tokens, ...] as [sequences, H, n, ...].
    """
    starts = bounds[:, sequences]
    lengths = (bounds[:, sequences + 1] - starts).clamp(min=0)
    q_lengths, k_lengths = lengths[0], lengths[1]
    rows, keys = _tokens(starts[0], q_lengths, q_len), _tokens(starts[1], k_lengths, kv_len)
    offsets = k_lengths - q_lengths if call.q_offset is None else torch.zeros_like(q_lengths) + call.q_offset

    # Filler queries follow the real ones, and must not see a key that those cannot.
    in_use = (keys >= 0) & (q_lengths[:, None] > 0)
    if (right := call.reach[1]) is not None:
        in_use = in_use & (torch.arange(kv_len, device=keys.device) < (offsets + q_lengths + right)[:, None])

    slopes, seeds = call.alibi_slopes, call.dropout_keys
    if seeds is not None:
        seeds = gather(seeds, torch.cat([rows, keys + call.query.shape[2]], dim=1))
    key, value = (
        gather(x, keys) if call.cache_seqlens is None else first_keys(call, x, sequences, kv_len)
        for x in (call.key, call.value)
    )
    dense = call._replace(
        query=gather(call.query, rows),
        key=key,
        value=value,
        attn_mask=in_use[:, None, None, :],
        alibi_slopes=slopes[sequences] if slopes is not None and slopes.dim() == 2 else slopes,
        q_offset=offsets,
        dropout_keys=seeds,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        cache_seqlens=None,
        block_table=None,
        mods=None if call.mods is None else call.mods._replace(unpacking=Unpacking(sequences, q_lengths)),
    )
    return Unpacked(dense, rows, keys, sequences)


def _tokens(starts: Tensor, lengths: Tensor, size: int) -> Tensor:
    places = torch.arange(size, device=starts.device)
    return torch.where(places < lengths[:, None], starts[:, None] + places, -1)


def gather(packed: Tensor, tokens: Tensor) -> Tensor:
    """The `tokens` for `unpack`, with zeros for filler, in a way that every tracer and transform follows."""
    found = _after_filler(packed).index_select(2, tokens.flatten() + 1)
    return found.squeeze(0).unflatten(1, tokens.shape).transpose(0, 1)


def scatter(packed: Tensor, tokens: Tensor, batch: Tensor) -> Tensor:
    """The reverse of `gather`: a copy of `packed` whose `tokens` are taken from `batch`."""
    rows = batch.transpose(0, 1).flatten(1, 2).unsqueeze(0)
    return _after_filler(packed).index_copy(2, tokens.flatten() + 1, rows)[:, :, 1:]


def _after_filler(packed: Tensor) -> Tensor:
    """The tensor with one token of zeros in front, which all filler reads and writes."""
    return torch.cat([packed.new_zeros((*packed.shape[:2], 1, *packed.shape[3:])), packed], dim=2)
