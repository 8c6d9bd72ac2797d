"""The public call: checks it, has the ranks agree on it, and hands it to a strategy."""

from typing import Literal, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attnx._core.call import Call
from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._core.scalars import MAX_LENGTH, Window
from attnx._core.spec import has_nothing_to_compute, needed_gradients
from attnx._routing.forcing import BackendChoice, forced_by, forced_names
from attnx._runtime.checks import (
    cast_for_autocast,
    check_operands,
    check_scalars,
    check_tensor,
    has_shape,
    is_sharded,
)
from attnx._runtime.dispatch import dispatch
from attnx._runtime.shapes import check_shapes, fold
from attnx._torch.tensors import in_memory
from attnx.distributed._agreement import agreement
from attnx.distributed._layout import Layout, LayoutName, check_choice
from attnx.distributed._ring import plan_ring, run_ring
from attnx.distributed._transport import GroupRing, group_of
from attnx.distributed._ulysses import check_heads, run_ulysses

Strategy = Literal["ring", "ulysses"]


@torch.compiler.disable
def context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mesh: DeviceMesh,
    strategy: Strategy = "ring",
    layout: LayoutName = "contiguous",
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    relative_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: None = None,
    mask_mod: None = None,
    block_mask: None = None,
    deterministic: bool | None = None,
    backend: BackendChoice = None,
) -> Tensor:
    """This rank's slice [B, H, L, Dv] of the attention over a sequence that is split across `mesh`.

    Every rank must make the call, and run its backward. The options not listed here are those of
    scaled_dot_product_attention, and count positions in the whole sequence.

    The gradients of `relative_bias`, `alibi_slopes` and `sinks` are this rank's share, which add up over the
    mesh like those of any weight. Let DDP or FSDP reduce them with the rest.

    Args:
        query: [B, H, L, D], this rank's slice as `shard` cuts it.
        key: [B, Hkv, S, D], where Hkv divides H.
        value: [B, Hkv, S, Dv].
        mesh: a one-dimensional DeviceMesh.
        strategy: "ring" passes keys and values around. "ulysses" gives each rank H / ranks of the heads.
        layout: the one given to `shard`. "zigzag" balances a causal ring.
        attn_mask: bool [B, 1, 1, S] for this rank's keys; False is padding.

    Raises:
        InvalidInputError: on every rank, if one rank's arguments are bad or the ranks' calls differ.
        UnsupportedError: on every rank, if no forced backend can run one rank's work, or for a score
            function, a mask function or a block mask.
    """
    group = group_of(mesh)
    slices, plan = Layout(layout, group.size()), None
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    with agreement(mesh) as facts:
        if not (score_mod is None and mask_mod is None and block_mask is None):
            raise UnsupportedError(
                "Context parallelism takes no score_mod, mask_mod or block_mask. Use is_causal, window, "
                "relative_bias and the other options, which count positions in the whole sequence."
            )
        check_choice("strategy", strategy, Strategy)
        check_choice("layout", layout, LayoutName)
        query, key, value = cast_for_autocast(query, key, value)
        raw = Call(
            query,
            key,
            value,
            cast(float, scale),
            attn_mask=attn_mask,
            relative_bias=relative_bias,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            is_causal=is_causal,
            window=window,
            softcap=softcap,
            dropout_p=dropout_p,
            deterministic=deterministic,
            forced=forced_by(backend),
        )
        call = _checked(raw, slices, mesh.device_type)
        facts.update(_facts(call), strategy=strategy, layout=layout)
        is_local = slices.ranks == 1 or has_nothing_to_compute(call)
        if strategy == "ulysses":
            check_heads(call.query.shape[1], slices.ranks)
        elif not is_local:
            call, plan = plan_ring(call, GroupRing(group), slices)
    if is_local:
        return dispatch(call)[0]
    return run_ulysses(call, group, slices) if plan is None else run_ring(call, plan)


def _checked(raw: Call, layout: Layout, device_type: str) -> Call:
    check_operands(raw.query, raw.key, raw.value)
    for name, tensor in (("query", raw.query), ("key", raw.key), ("value", raw.value)):
        _check_slice(name, tensor, layout)
    if raw.query.device.type != device_type:
        raise InvalidInputError(
            f"query is on {raw.query.device}, but the mesh is of {device_type} devices. Move it there."
        )
    if raw.attn_mask is not None:
        check_tensor("attn_mask", raw.attn_mask, raw.query, (torch.bool,))
        expected = [raw.query.shape[0], 1, 1, raw.key.shape[2]]
        if not has_shape(raw.attn_mask, expected, [1, *expected[1:]]):
            raise InvalidInputError(
                f"attn_mask has shape {list(raw.attn_mask.shape)}, but must be [B, 1, 1, S] = {expected}: "
                "the padding of this rank's keys. Cut it with attnx.distributed.shard(mask, mesh, dim=3)."
            )
    call = check_scalars(Call._make(map(in_memory, raw)))
    return fold(call, check_shapes(call, enable_gqa=True))


def _check_slice(name: str, tensor: Tensor, layout: Layout) -> None:
    if is_sharded(tensor):
        raise InvalidInputError(
            f"{name} is a DTensor, but must be this rank's slice. Pass {name}.to_local()."
        )
    if tensor.dim() != 4:
        raise InvalidInputError(
            f"{name} has shape {list(tensor.shape)}, but must be [batch, heads, length, head size]."
        )
    layout.check_slice(name, tensor.shape[2])
    if tensor.shape[2] * layout.ranks > MAX_LENGTH:
        raise InvalidInputError(
            f"{name} has length {tensor.shape[2]} on each of {layout.ranks} ranks, but kernels count "
            f"positions up to {MAX_LENGTH}. Shorten the sequence."
        )


def _facts(call: Call) -> dict[str, object]:
    """What all ranks must agree on."""
    fields = call._asdict()
    del fields["forced"]
    return {
        **{name: list(x.shape) if isinstance(x, Tensor) else x for name, x in fields.items()},
        "backend": forced_names(call.forced),
        "dtype": call.query.dtype,
        "what requires grad": sorted(needed_gradients(call)),
    }
