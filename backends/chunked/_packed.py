"""Both passes of a packed call. Long sequences run where they lie, and short ones as dense batches.

Within a CUDA graph's capture the host may not read the offsets. Every sequence is then filled up to
`max_seqlen` and runs in a batch, so a loose bound costs time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call, Gradients, empty_like_heads
from attnx._core.derivative import RESULTS
from attnx.backends import packing
from attnx.backends.chunked import _fused, _passes, _sequences
from attnx.backends.chunked._loads import zero_unless
from attnx.backends.chunked._slabs import Slab, sequences_per_tile
from attnx.backends.kernel import Forward
from attnx.backends.packing import is_capturing

# Making a batch and storing its results takes about as many steps as this many sequences do one by one.
FEWEST_IN_BATCH = 8
# torch's fused CPU kernel needs no copies and few steps, so only far shorter sequences gain from a batch.
_FEWEST_PER_TILE_IF_FUSED = 64
# A batch's copies of the operands and the output must share a core's cache with its scores.
_BATCHES_PER_TILE = 4


class _Plan(NamedTuple):
    bounds: Tensor  # as packing.sequence_bounds gives them
    in_place: list[Slab]
    batches: list[tuple[Tensor, int, int]]  # the sequences' numbers, and the lengths they are filled up to


def plan_sequences(call: Call) -> _Plan:
    bounds = packing.sequence_bounds(call)
    if is_capturing(bounds):
        q_len, kv_len = (max(longest, 1) for longest in packing.longest_lengths(call))
        size = (call.query.shape[2] + call.key_capacity) // (q_len + kv_len)  # no more tokens than the call's
        numbers = torch.arange(call.sequences, device=bounds.device)
        return _Plan(bounds, [], [(part, q_len, kv_len) for part in numbers.split(size)])

    # Waiting for the offsets costs a GPU less than the scores between sequences would.
    on_host, plan = bounds.cpu(), _Plan(bounds, [], [])
    alone: list[int] = []
    if call.sequences < FEWEST_IN_BATCH:
        alone += range(call.sequences)
    else:
        for sequences, q_len, kv_len in packing.length_classes(packing.sequence_lengths(on_host)):
            q_len, kv_len = max(q_len, 1), max(kv_len, 1)
            size = sequences_per_tile(call, q_len, kv_len)
            if len(sequences) < FEWEST_IN_BATCH or size < _fewest_per_tile(call, q_len, kv_len):
                alone += sequences.tolist()
            else:
                size = max(size // _BATCHES_PER_TILE, FEWEST_IN_BATCH)
                plan.batches.extend((part, q_len, kv_len) for part in sequences.to(bounds.device).split(size))
    row_bounds, key_bounds = on_host.tolist()
    plan.in_place.extend(_slab(call, sequence, row_bounds, key_bounds) for sequence in alone)
    return plan


def _fewest_per_tile(call: Call, q_len: int, kv_len: int) -> int:
    is_fused = _fused.takes(call, _slab(call, 0, [0, q_len], [0, kv_len]))
    return _FEWEST_PER_TILE_IF_FUSED if is_fused else _sequences.FEWEST_PER_TILE


def _slab(call: Call, sequence: int, row_bounds: list[int], key_bounds: list[int]) -> Slab:
    assert not isinstance(call.q_offset, Tensor)
    rows, keys = (slice(x[sequence], max(x[sequence : sequence + 2])) for x in (row_bounds, key_bounds))
    if call.cache_seqlens is not None:
        keys = slice(0, keys.stop - keys.start)
    offset = keys.stop - rows.stop if call.q_offset is None else keys.start - rows.start + call.q_offset
    return Slab(slice(0, 1), rows, keys, offset, slice(sequence, sequence + 1), first_key=keys.start)


def batches(call: Call, plan: _Plan) -> Iterator[packing.Unpacked]:
    for sequences, q_len, kv_len in plan.batches:
        yield packing.unpack(call, plan.bounds, sequences, q_len, kv_len, _gather)


def _gather(packed: Tensor, tokens: Tensor) -> Tensor:
    """Like packing.gather, but it copies no other token, and filler holds anything."""
    found = packed[0].transpose(0, 1).index_select(0, tokens.flatten().clamp(min=0))
    return found.unflatten(0, tokens.shape).transpose(1, 2)


def without_filler(batch: Tensor, tokens: Tensor) -> Tensor:
    """[sequences, H, n, ...] with zeros for filler."""
    is_token = (tokens >= 0)[:, None]
    return zero_unless(is_token if batch.dim() == 3 else is_token[..., None], batch)


def _store(packed: Tensor, tokens: Tensor, batch: Tensor) -> None:
    """Write a batch to its `tokens`, which hold zeros so far. Leaving filler out would wait for a GPU."""
    rows = without_filler(batch, tokens).transpose(1, 2).flatten(0, 1)
    packed[0].transpose(0, 1).index_add_(0, tokens.flatten().clamp(min=0), rows)


def _tokens_of(batch: packing.Unpacked, name: str) -> Tensor | None:
    return batch.rows if name in ("query", *RESULTS) else batch.keys if name in OPERAND_FIELDS else None


def batch_part(batch: packing.Unpacked, name: str, x: Tensor) -> Tensor:
    """The batch's part of a tensor that is shaped like the packed call's input or result of this name."""
    if (tokens := _tokens_of(batch, name)) is not None:
        return without_filler(_gather(x, tokens), tokens)
    return x[batch.sequences] if name == "alibi_slopes" and x.dim() == 2 else x


def add_batch(batch: packing.Unpacked, name: str, total: Tensor, part: Tensor) -> None:
    """The reverse of `batch_part`: add the batch's part to the packed call's tensor."""
    if (tokens := _tokens_of(batch, name)) is not None:
        _store(total, tokens, part)
    elif name == "alibi_slopes" and total.dim() == 2:
        total.index_copy_(0, batch.sequences, part)
    else:
        total.add_(part)


def is_spare(call: Call, plan: _Plan) -> Tensor:
    """Which rows lie past the last offset, and so see nothing but the sinks."""
    return torch.arange(call.query.shape[2], device=plan.bounds.device) >= plan.bounds[0, -1]


def forward(call: Call, needs_lse: bool) -> Forward:
    plan, out = plan_sequences(call), empty_like_heads(call.query, call.value.shape[3]).zero_()
    lse = _passes.empty_lse(call).zero_() if needs_lse else None
    _passes.write_results(call, plan.in_place, out, lse)
    for dense, rows, *_ in batches(call, plan):
        own = _passes.forward(dense, needs_lse)
        _store(out, rows, own.out)
        if lse is not None and own.lse is not None:
            _store(lse, rows, own.lse)
    if lse is not None:
        spare_lse = -torch.inf if call.sinks is None else call.sinks[:, None].to(lse.dtype)
        spare = is_spare(call, plan)
        if call.return_max:
            lse[..., 1].masked_fill_(spare, -torch.inf)
        own_lse = lse[..., 0] if call.return_max else lse
        own_lse.copy_(torch.where(spare, spare_lse, own_lse))
    return Forward(out, lse)


def backward(
    call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
) -> Gradients:
    plan, sums = plan_sequences(call), _passes.zero_gradients(call, wanted)
    _passes.write_gradients(call, plan.in_place, forward, d_out, d_lse, sums)
    for batch in batches(call, plan):
        dense = batch.call._replace(query=without_filler(batch.call.query, batch.rows))
        own_d_out = batch_part(batch, "out", d_out)
        own_d_lse = None if d_lse is None else batch_part(batch, "lse", d_lse)
        own = _passes.zero_gradients(dense, wanted)
        # Without an lse the passes repeat the softmax, and never read the output.
        _passes.write_gradients(
            dense, _sequences.whole_slabs(dense), Forward(forward.out, None), own_d_out, own_d_lse, own
        )
        for name in wanted:
            add_batch(batch, name, sums.named(name), own.named(name))
    if sums.sinks is not None and d_lse is not None:
        sums.sinks.add_(torch.where(is_spare(call, plan), d_lse, 0).sum((0, 2)))
    return _passes.rounded(call, sums)
