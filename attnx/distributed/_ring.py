"""Ring attention: queries stay where they are, and keys and values visit every rank in turn."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._core.backend import Backend
from attnx._core.call import Call, Gradients, accumulator_dtype, empty_like_heads
from attnx._core.dropout import draw_seeds
from attnx._core.errors import UnsupportedError
from attnx._core.options import PER_HEAD_OPTIONS
from attnx._core.spec import needed_gradients
from attnx._core.structure import structure_of
from attnx._torch.tensors import in_memory
from attnx.backends.flash.sinks import share, sinks_gradient
from attnx.distributed._blocks import Block, blocks
from attnx.distributed._layout import Layout
from attnx.distributed._partial import Whole, choose_backend, run_backward, run_forward
from attnx.distributed._transport import Arrival, Ring


class RingPlan(NamedTuple):
    """One rank's work. At step s it holds the keys of the rank s places before it."""

    ring: Ring
    steps: list[list[tuple[Block, Backend]]]
    wanted: frozenset[str]  # of each block


def plan_ring(call: Call, ring: Ring, layout: Layout) -> tuple[Call, RingPlan]:
    """Route every block, so that a refusal comes before the first transfer. Communicates nothing."""
    dtype = accumulator_dtype(call.query.dtype)
    terms = {
        name: term.to(dtype) for name, *_ in PER_HEAD_OPTIONS if (term := getattr(call, name)) is not None
    }
    call = call._replace(**terms, dropout_keys=_own_dropout_seeds(call, layout, ring.rank))
    wanted, kv_payload = needed_gradients(call) - {"sinks"}, _kv_payload(call)
    steps = [
        [
            (block, choose_backend(_block_call(call, kv_payload, block), wanted))
            for block in blocks(call, layout, ring.rank, (ring.rank - step) % ring.size)
        ]
        for step in range(ring.size)
    ]
    return call, RingPlan(ring, steps, wanted)


def run_ring(call: Call, plan: RingPlan) -> Tensor:
    return _RingAttention.apply(call, plan, *structure_of(call).tensors(call))


def _own_dropout_seeds(call: Call, layout: Layout, rank: int) -> Tensor | None:
    """The dropout seeds of this rank's positions, or None without dropout.

    Each rank draws the seeds of the whole, unsplit call, and keeps its own. Generators in the same state thus
    give that call's mask, and in any state each position gets an independent seed.
    """
    if call.dropout_p == 0:
        return None
    lengths = [x.shape[2] * layout.ranks for x in (call.query, call.key)]
    seeds = draw_seeds((*call.query.shape[:2], sum(lengths)), call.query.device)
    return torch.cat([layout.take(side, 2, rank) for side in seeds.split(lengths, 2)], 2)


def _kv_payload(call: Call) -> dict[str, Tensor]:
    """The tensors that travel round the ring: key, value, and whatever else is indexed by key."""
    kv_payload = {"key": call.key, "value": call.value}
    if call.attn_mask is not None:
        kv_payload["attn_mask"] = call.attn_mask
    if call.dropout_keys is not None:
        kv_payload["dropout_keys"] = call.dropout_keys[:, :, call.query.shape[2] :]
    return kv_payload


def _circulate(call: Call, ring: Ring) -> Iterator[dict[str, Tensor]]:
    """Yield each step's kv_payload. The next is on its way while the caller works on this one."""
    kv_payload = {name: tensor.contiguous() for name, tensor in _kv_payload(call).items()}
    for _ in range(ring.size - 1):
        arrival = ring.pass_on(list(kv_payload.values()))
        yield kv_payload
        kv_payload = dict(zip(kv_payload, arrival(), strict=True))
    yield kv_payload


def _block_call(call: Call, kv_payload: dict[str, Tensor], block: Block) -> Call:
    mask, seeds = kv_payload.get("attn_mask"), call.dropout_keys
    if seeds is not None:
        seeds = torch.cat([seeds[:, :, block.rows], kv_payload["dropout_keys"][:, :, block.keys]], 2)
    return call._replace(
        query=call.query[:, :, block.rows],
        key=kv_payload["key"][:, :, block.keys],
        value=kv_payload["value"][:, :, block.keys],
        attn_mask=None if mask is None else mask[..., block.keys],
        dropout_keys=seeds,
        sinks=None,
        q_offset=block.q_offset,
        is_causal=block.is_causal,
        window=block.window,
        return_lse=True,
    )


def _forward(call: Call, plan: RingPlan) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """The output, the lse, and what each block's backward needs of its forward: an lse and stats."""
    dtype, size = accumulator_dtype(call.query.dtype), call.value.shape[3]
    out = torch.zeros_like(empty_like_heads(call.query, size), dtype=dtype)
    lse = out.new_full(out.shape[:3], -torch.inf)
    if call.sinks is not None:
        lse.copy_(call.sinks[:, None])
    kept: list[Tensor | None] = []
    for kv_payload, step in zip(_circulate(call, plan.ring), plan.steps, strict=True):
        for block, backend in step:
            part = run_forward(backend, _block_call(call, kv_payload, block), bool(plan.wanted))
            assert part.lse is not None
            _merge(out[:, :, block.rows], lse[:, :, block.rows], part.out, part.lse)
            kept += (part.lse, part.stats) if plan.wanted and part.stats is not None else (None, None)
    return out.to(call.query.dtype), lse, kept


def _merge(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    merged = torch.logaddexp(lse, part_lse)
    out.mul_(share(lse, merged)[..., None]).addcmul_(part_out, share(part_lse, merged)[..., None])
    lse.copy_(merged)


def _backward(call: Call, plan: RingPlan, whole: Whole, kept: Iterator[Tensor | None]) -> dict[str, Tensor]:
    """The wanted gradients of this rank's tensors, from a second trip round the ring.

    The sums for key and value follow them one step behind, and take one more step to get home.
    """
    dtype = whole.lse.dtype
    travelling = sorted(plan.wanted & {"key", "value"})
    sums = {name: torch.zeros_like(getattr(call, name), dtype=dtype) for name in plan.wanted - {*travelling}}
    sums |= {name: whole.lse.new_zeros(getattr(call, name).shape) for name in travelling}
    arrival: Arrival | None = None
    for kv_payload, step in zip(_circulate(call, plan.ring), plan.steps, strict=True):
        parts = []
        for block, backend in step:
            rows = Whole._make(x[:, :, block.rows] for x in whole)
            block_call = _block_call(call, kv_payload, block)
            parts.append(
                (block, run_backward(backend, block_call, next(kept), next(kept), rows, plan.wanted))
            )
        if arrival is not None:
            sums.update(zip(travelling, arrival(), strict=True))
        while parts:
            _add(sums, *parts.pop())
        if travelling:
            arrival = plan.ring.pass_on([sums[name] for name in travelling])
    if arrival is not None:
        sums.update(zip(travelling, arrival(), strict=True))
    return {name: total.to(getattr(call, name).dtype) for name, total in sums.items()}


def _add(sums: dict[str, Tensor], block: Block, gradients: Gradients) -> None:
    spans = {"query": block.rows, "key": block.keys, "value": block.keys}
    for name, total in sums.items():
        (total[:, :, spans[name]] if name in spans else total).add_(getattr(gradients, name))


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, plan: RingPlan, *tensors: Tensor) -> Tensor:
        structure = structure_of(call)
        ctx.structure, ctx.others, ctx.plan = structure, structure.others(call), plan
        out, lse, kept = _forward(structure.join([x.detach() for x in tensors], ctx.others), plan)
        # Every tensor goes through save_for_backward, so that checkpointing can free it.
        ctx.save_for_backward(*tensors, out, lse, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("The ring's backward cannot be differentiated. Pass strategy='ulysses'.")
        saved, names = ctx.saved_tensors, ctx.structure.tensor_names
        call = ctx.structure.join([x.detach() for x in saved[: len(names)]], ctx.others)
        out, lse, *kept = saved[len(names) :]
        whole = Whole(out, lse, in_memory(d_out))
        gradients = _backward(call, ctx.plan, whole, iter(kept)) if ctx.plan.wanted else {}
        if call.sinks is not None and ctx.needs_input_grad[2 + names.index("sinks")]:
            gradients["sinks"] = sinks_gradient(call.sinks, *whole, None)
        return None, None, *map(gradients.get, names)
