"""What each rank of a real group runs. Asserting after the last collective keeps the ranks in step."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnx
from attnx.distributed import context_parallel_attention, shard, unshard
from benchmarks.ring import RESULTS, training_step
from examples import context_parallel
from tests.distributed.problems import (
    HEADS,
    LENGTH,
    OPTIONS,
    assert_within_rounding,
    keywords,
    make,
    single_call,
)

STRATEGIES, LAYOUTS = ("ring", "ulysses"), ("contiguous", "zigzag")
CHECKS = {}
assert_exact = partial(assert_close, rtol=1e-9, atol=1e-9)


def check(*axes):
    """Registers a function of the mesh, once for each combination of its further arguments."""

    def register(function):
        for values in itertools.product(*axes):
            name = "-".join([function.__name__, *values])
            CHECKS[name] = lambda mesh, values=values: function(mesh, *values)
        return function

    return register


def own_slice(call, mesh, layout):
    query, key, value = (shard(x, mesh, dim=2, layout=layout) for x in call[:3])
    mask = None if call.attn_mask is None else shard(call.attn_mask, mesh, dim=-1, layout=layout)
    return call._replace(query=query, key=key, value=value, attn_mask=mask)


def step_on_ranks(mesh, strategy, layout, problem, attend=context_parallel_attention):
    """The output and the gradients of the whole sequence."""
    call, d_out = problem
    local = own_slice(call, mesh, layout)
    torch.manual_seed(0)
    out = attend(*local[:3], mesh=mesh, strategy=strategy, layout=layout, **keywords(local))
    found = training_step(local, out, shard(d_out, mesh, dim=2, layout=layout))
    for name in sorted(found):
        if name in RESULTS:
            found[name] = unshard(found[name], mesh, dim=2, layout=layout)
        else:
            dist.all_reduce(found[name], group=mesh.get_group())
    return found


def compare(mesh, strategy, layout, options, attend=context_parallel_attention):
    problem = make(device=mesh.device_type, **options)
    assert_exact(step_on_ranks(mesh, strategy, layout, problem, attend), single_call(*problem))


@check(STRATEGIES, LAYOUTS, OPTIONS)
def matches_a_single_call(mesh, strategy, layout, name):
    compare(mesh, strategy, layout, OPTIONS[name])


@check(STRATEGIES, ("plain", "gqa", "causal-padding", "causal-window", "sinks", "dropout"))
def in_bfloat16(mesh, strategy, name):
    """On a GPU this reaches the kernels, which take no float64."""
    length = 2048 if mesh.device_type == "cuda" else LENGTH
    problem = make(torch.bfloat16, mesh.device_type, length=length, head_size=64, **OPTIONS[name])
    assert_within_rounding(step_on_ranks(mesh, strategy, "zigzag", problem).get, problem)


@check(STRATEGIES)
def one_token_a_rank(mesh, strategy):
    compare(mesh, strategy, "contiguous", {"length": mesh.size(), "is_causal": True})


@check(STRATEGIES)
def under_checkpointing(mesh, strategy):
    attend = partial(checkpoint, context_parallel_attention, use_reentrant=False)
    compare(mesh, strategy, "zigzag", OPTIONS["everything"], attend)


@check(STRATEGIES)
def inside_a_compiled_function(mesh, strategy):
    attend = torch.compile(
        lambda q, *kv, **options: context_parallel_attention(q * 1, *kv, **options), backend="eager"
    )
    compare(mesh, strategy, "zigzag", OPTIONS["causal"], attend)


@check(STRATEGIES)
def on_part_of_a_larger_mesh(mesh, strategy):
    # With 2 ranks this is a mesh of one. With 4, the ranks of a mesh are not neighbours.
    grid = init_device_mesh(mesh.device_type, (mesh.size() // 2, 2), mesh_dim_names=("cp", "dp"))
    compare(grid["cp"], strategy, "zigzag", OPTIONS["everything"])
    with pytest.raises(attnx.InvalidInputError, match=r"2 dimensions.*mesh\['cp'\]"):
        shard(torch.zeros(8), grid, dim=0)


@check(STRATEGIES)
def inference_under_autocast(mesh, strategy):
    call, _ = make(torch.float32, mesh.device_type, is_causal=True)
    with torch.no_grad(), torch.autocast(mesh.device_type, torch.bfloat16):
        local = own_slice(call, mesh, "contiguous")
        out = context_parallel_attention(*local[:3], mesh=mesh, strategy=strategy, is_causal=True)
        expected = attnx.scaled_dot_product_attention(*call[:3], is_causal=True)
    assert out.dtype == torch.bfloat16
    assert_close(out, shard(expected, mesh, dim=2), rtol=2**-7, atol=2**-7)


@check(STRATEGIES)
def an_empty_batch(mesh, strategy):
    x = torch.zeros(0, HEADS, 6, 16, device=mesh.device_type, requires_grad=True)
    out = context_parallel_attention(x, x, x, mesh=mesh, strategy=strategy)
    assert out.shape == torch.autograd.grad(out.sum(), x)[0].shape == x.shape


@check(STRATEGIES, ("equal-seeds", "different-seeds"))
def dropout_masks_are_independent(mesh, strategy, seeds):
    torch.manual_seed(0 if seeds == "equal-seeds" else mesh.get_local_rank())
    zeros = torch.zeros(1, HEADS, 128 // mesh.size(), 8, device=mesh.device_type)
    value = shard(torch.eye(128).to(zeros).expand(1, HEADS, -1, -1), mesh, dim=2).requires_grad_()
    out = context_parallel_attention(zeros, zeros, value, mesh=mesh, strategy=strategy, dropout_p=0.5)
    (d_value,) = torch.autograd.grad(out, value, value.detach())
    weights, d_value = unshard(out.detach(), mesh, dim=2), unshard(d_value, mesh, dim=2)
    assert_close(d_value, weights.mT)  # the backward saw the forward's mask
    tiles = (weights > 0).view(HEADS, 4, 32, 4, 32).transpose(2, 3).reshape(-1, 1024).float().cpu()
    correlations = torch.corrcoef(tiles) - torch.eye(len(tiles))
    assert abs(tiles.mean() - 0.5) < 0.01
    assert correlations.abs().max() < 5 / 1024**0.5


@check(LAYOUTS)
def shard_and_unshard(mesh, layout):
    rank, size = mesh.get_local_rank(), mesh.size()
    positions = torch.arange(2 * size, device=mesh.device_type)
    weights = torch.randn(3, 4 * size, generator=torch.Generator().manual_seed(0)).to(mesh.device_type)
    wholes = [positions, positions % 3 == 0, weights, weights.bfloat16()]
    again = [unshard(shard(x, mesh, dim=-1, layout=layout), mesh, dim=-1, layout=layout) for x in wholes]
    part = shard(weights, mesh, dim=1, layout=layout).requires_grad_()
    (gradient,) = torch.autograd.grad(unshard(part, mesh, dim=1, layout=layout), part, weights * (rank + 1))
    own = [rank, 2 * size - 1 - rank] if layout == "zigzag" else [2 * rank, 2 * rank + 1]
    assert shard(positions, mesh, dim=0, layout=layout).tolist() == own
    assert_close(again, wholes, rtol=0, atol=0)
    assert_close(gradient, part.detach() * sum(range(size + 1)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(16, 48)
        self.table, self.sinks = nn.Parameter(torch.randn(HEADS, 11)), nn.Parameter(torch.randn(HEADS))

    def forward(self, x, attend):
        out = attend(
            *self.projection(x).chunk(3, 3), is_causal=True, relative_bias=self.table, sinks=self.sinks
        )
        return out.square().mean()


@check(STRATEGIES, ("ddp", "fsdp"))
def shared_parameters(mesh, strategy, wrapper):
    torch.manual_seed(0)
    layer, x = (x.to(mesh.device_type, torch.float64) for x in (Layer(), torch.randn(2, HEADS, LENGTH, 16)))
    alone = copy.deepcopy(layer)
    model = nn.parallel.DistributedDataParallel(layer) if wrapper == "ddp" else fully_shard(layer, mesh=mesh)
    attend = partial(context_parallel_attention, mesh=mesh, strategy=strategy, layout="zigzag")
    model(shard(x, mesh, dim=2, layout="zigzag"), attend).backward()
    found = [p.grad if wrapper == "ddp" else p.grad.full_tensor() for p in layer.parameters()]
    alone(x, attnx.scaled_dot_product_attention).backward()
    assert_exact(found, [p.grad for p in alone.parameters()])


@check(STRATEGIES)
def the_module_takes_a_mesh(mesh, strategy):
    call, d_out = make(device=mesh.device_type, kv_heads=2, padding=True, sinks=True, learns=RESULTS)
    local = own_slice(call, mesh, "zigzag")
    module = partial(attnx.nn.DotProductAttention, layout="sbhd", is_causal=True, alibi=True, dropout_p=0.2)

    def step(attention, call, d_out):
        torch.manual_seed(0)
        operands = (x.permute(2, 0, 1, 3) for x in call[:3])
        out = attention(*operands, attn_mask=call.attn_mask, sinks=call.sinks)
        return training_step(call, out.permute(1, 2, 0, 3), d_out)

    cut = partial(shard, mesh=mesh, dim=2, layout="zigzag")
    found = step(module(mesh=mesh, strategy=strategy, sequence_layout="zigzag"), local, cut(d_out))
    assert_exact(found, {name: cut(x) for name, x in step(module(), call, d_out).items()})


@check()
def the_example_learns_alike_with_both_strategies(mesh):
    ring, ulysses = (list(context_parallel.train(mesh, strategy, 32, 20)) for strategy in STRATEGIES)
    assert ring == pytest.approx(ulysses, abs=1e-3 if mesh.device_type == "cpu" else 3e-2)  # bf16 on a GPU
    assert ring[-1] < 0.9 * ring[0]


def operands(length=4, heads=HEADS, **options):
    return dict.fromkeys(("query", "key", "value"), torch.zeros(1, heads, length, 8, **options))


def on_mesh(mesh, **arguments):
    """A call's arguments, with the mesh and with the CPU's tensors on its device."""
    moved = {name: x.to(mesh.device_type) for name, x in arguments.items() if getattr(x, "is_cpu", False)}
    return {**arguments, **moved, "mesh": mesh}


# What only the last rank passes, and what every rank must then say.
BAD_ON_ONE_RANK = {
    "length": (operands(length=2), r"query is \[1, 4, 4, 8\] on rank 0 and \[1, 4, 2, 8\] on rank"),
    "odd-length": (operands(length=3), "length 3, but a zigzag slice is two equal chunks"),
    "dtype": (operands(dtype=torch.float64), "dtype is torch.float32 on rank 0"),
    "requires-grad": (operands(requires_grad=True), "what requires grad is"),
    "device": (operands(device="meta"), "the mesh is of (cpu|cuda) devices"),
    "causal": ({"is_causal": True}, "is_causal is False on rank 0 and True"),
    "lone-mask": ({"attn_mask": torch.ones(1, 1, 1, 4, dtype=torch.bool)}, "attn_mask is None on rank 0"),
    "square-mask": ({"attn_mask": torch.ones(4, 4, dtype=torch.bool)}, r"must be \[B, 1, 1, S\]"),
    "float-mask": ({"attn_mask": torch.ones(1, 1, 1, 4)}, "must be torch.bool"),
    "dimensions": ({"query": torch.zeros(4, 4, 8)}, r"must be \[batch, heads, length, head size\]"),
    "groups": ({**operands(heads=3), "query": torch.zeros(1, 4, 4, 8)}, "no multiple of the 3 heads"),
    "sinks": ({"sinks": torch.zeros(2)}, "one logit per query head"),
    "strategy": ({"strategy": "tree"}, "must be 'ring' or 'ulysses'"),
    "layout": ({"layout": "striped"}, "must be 'contiguous' or 'zigzag'"),
    "backend": ({"backend": "nothing"}, "Unknown backend"),
}


@check(STRATEGIES, BAD_ON_ONE_RANK)
def one_bad_rank_stops_all(mesh, strategy, name):
    arguments = on_mesh(mesh, **operands(), strategy=strategy, layout="zigzag")
    context_parallel_attention(**arguments)  # a call that went well must not excuse the next from the check
    (bad, message), is_last = BAD_ON_ONE_RANK[name], mesh.get_local_rank() == mesh.size() - 1
    with pytest.raises(attnx.InvalidInputError, match=message):
        context_parallel_attention(**arguments | (on_mesh(mesh, **bad) if is_last else {}))


@check()
def only_ulysses_needs_heads_that_divide(mesh):
    compare(mesh, "ring", "contiguous", {"heads": 3})
    with pytest.raises(
        attnx.InvalidInputError, match=f"3 heads.*multiple of the {mesh.size()} ranks.*'ring'"
    ):
        context_parallel_attention(**on_mesh(mesh, **operands(heads=3)), strategy="ulysses")


@check()
def a_backend_that_refuses_some_ranks_stops_all(mesh):
    # Rank 0 needs only its diagonal, which this window does not cut.
    backend = "sdpa.cpu" if mesh.device_type == "cpu" else "sdpa.efficient"
    with pytest.raises(attnx.UnsupportedError, match=f"{backend}: does not support a window"):
        context_parallel_attention(
            **on_mesh(mesh, **operands()), is_causal=True, window=(5, 0), backend=backend
        )


@check()
def bad_sharding(mesh):
    with pytest.raises(attnx.InvalidInputError, match="disagree: shape is"):
        unshard(torch.zeros(2 + mesh.get_local_rank(), device=mesh.device_type), mesh, dim=0)
    with pytest.raises(attnx.InvalidInputError, match=f"Pad it to {4 * mesh.size()}"):
        shard(torch.zeros(3 * mesh.size()), mesh, dim=0, layout="zigzag")
    with pytest.raises(attnx.InvalidInputError, match="dim is 1"):
        shard(torch.zeros(8), mesh, dim=1)
    with pytest.raises(attnx.InvalidInputError, match="must be a DeviceMesh"):
        shard(torch.zeros(8), mesh.get_group(), dim=0)
    spread = DTensor.from_local(torch.zeros(1, HEADS, 4, 8), mesh, [Shard(2)])
    with pytest.raises(attnx.InvalidInputError, match="to_local"):
        context_parallel_attention(spread, spread, spread, mesh=mesh)


@check()
def second_derivatives_are_right_or_refused(mesh):
    call, _ = make(device=mesh.device_type, is_causal=True, learns=("query",))
    local = own_slice(call, mesh, "contiguous")

    def second(out, query):
        (first,) = torch.autograd.grad(out.square().sum(), query, create_graph=True)
        return torch.autograd.grad(first.square().sum(), query)[0]

    attend = partial(context_parallel_attention, *local[:3], mesh=mesh, is_causal=True)
    found = second(attend(strategy="ulysses"), local.query)
    with pytest.raises(attnx.UnsupportedError, match="ulysses"):
        second(attend(strategy="ring"), local.query)
    expected = second(attnx.scaled_dot_product_attention(*call[:3], is_causal=True), call.query)
    assert_exact(found, shard(expected, mesh, dim=2))
