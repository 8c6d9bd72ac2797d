"""Plans and runs tangents and second derivatives.

A second derivative is the tangent of the backward. So it runs the backward's own kernels, given a direction.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.derivative import RESULTS, Derivative, Named
from attnx._core.device import Device
from attnx._core.structure import Structure
from attnx.backends.kernel import Forward
from attnx.backends.triton.host import passes
from attnx.backends.triton.host.backward import Backward
from attnx.backends.triton.host.forward import Outputs, as_results
from attnx.backends.triton.host.planner import Planner
from attnx.backends.triton.host.problem import as_operand, state_direction
from attnx.backends.triton.host.tiles import derivative_tiles
from attnx.backends.triton.host.walks import walk
from attnx.backends.triton.kernels.directions import Along
from attnx.backends.triton.kernels.tangent import output_tangents
from attnx.backends.triton.runtime.launch import launcher_for
from attnx.backends.triton.runtime.plan import Buffer, LaunchPlan
from attnx.backends.triton.runtime.runner import PlanCache

_DIRECTION = "direction_"  # leads the name of an input's tangent


def differentiate(derivative: Derivative, forward: Forward) -> Named:
    """What is wanted of a derivative with one direction. `forward` is that of any long kernel."""
    call, launcher = derivative.call, launcher_for(derivative.call.query.device)
    if passes.needs_widening(call, launcher):
        wide = derivative.with_each(lambda _, x: passes.widened(x))._replace(
            call=Call._make(map(passes.widened, call))
        )
        return derivative.rounded(differentiate(wide, forward._replace(out=passes.widened(forward.out))))
    inputs = _inputs(derivative, forward)
    found = dict(
        zip(sorted(derivative.wanted), plans.bind_remembering(launcher, *inputs)(*inputs[2]), strict=True)
    )
    if call.return_max and "lse" in found:  # the largest score has no derivative
        found["lse"] = torch.nn.functional.pad(found["lse"].unsqueeze(3), (0, 1))
    return found


def plan_for(derivative: Derivative, forward: Forward, device: Device) -> LaunchPlan:
    """The plan that `differentiate` would run on a card, which need not be present. Meta tensors will do."""
    return plans.plan(device, *_inputs(derivative, forward))


def _inputs(derivative: Derivative, forward: Forward) -> tuple[Any, ...]:
    call, (direction,), cotangents = derivative.call, derivative.directions, derivative.cotangents
    given: dict[str, Tensor | None] = {"out": forward.out, "lse": forward.lse, "stats": forward.stats}
    if derivative.wanted_inputs:
        given["d_out"] = cotangents["out"] if "out" in cotangents else torch.zeros_like(forward.out)
        given["d_lse"] = cotangents.get("lse")
    saved = {
        name: x[..., 0] if call.return_max and name.endswith("lse") else x
        for name, x in given.items()
        if x is not None
    }
    saved |= {_DIRECTION + name: direction[name] for name in sorted(direction)}
    settings = derivative.wanted, *saved
    return passes.pass_inputs(call._replace(return_max=False), settings, tuple(saved.values()), tuple(saved))


def _write(
    plan: LaunchPlan,
    device: Device,
    structure: Structure,
    precision: str,
    wanted: frozenset[str],
    *names: str,
) -> None:
    call, others = passes.planned_call(plan, structure)
    planner, saved = Planner(plan, call, device, precision), dict(zip(names, others, strict=True))
    planner.tiles = derivative_tiles(device, planner.variant)
    forward, d_out, d_lse = passes.read_saved(planner, saved)
    assert forward is not None
    direction = {name.removeprefix(_DIRECTION): x for name, x in saved.items() if name.startswith(_DIRECTION)}
    for name, size in zip(OPERAND_FIELDS, planner.operand_sizes, strict=True):
        if name in direction:
            direction[name] = as_operand(plan, direction[name], size)
    terms = {"has_bias_tangent": "bias" in direction, "has_mask_tangent": "attn_mask" in direction}
    planner.variant = replace(planner.variant, has_direction=True, **terms)  # type: ignore[arg-type]
    along, found = _plan_tangents(planner, direction, forward, d_out, "out" in wanted)
    if inputs := wanted.difference(RESULTS):
        gradients = Backward(planner, along).gradients(forward, d_out, d_lse, inputs)
        found |= passes.like_inputs(planner, gradients, inputs)
    plan.results = tuple(found[name] for name in sorted(wanted))


def _plan_tangents(
    planner: Planner, direction: dict[str, Buffer], forward: Outputs, d_out: Buffer | None, wants_out: bool
) -> tuple[Along, dict[str, Buffer]]:
    plan, query, tiles = planner.plan, planner.call.query, planner.tiles.forward
    lse = planner.floats("lse_tangent", *query.shape[:3])
    delta = None if d_out is None else planner.floats("delta_tangent", *query.shape[:3])
    out = planner.like_heads("out_tangent", query, planner.variant.value_size) if wants_out else None
    along = Along(state_direction(plan, planner.problem, direction), lse, delta)
    order, programs = planner.schedule(planner.problem.q_rows, tiles.queries, planner.problem.heads)
    problem, spans = walk(planner, tiles.queries, tiles.keys)
    operands = [None if x is None else planner.operand(x) for x in (out, d_out)]
    arguments = (problem, order, spans, along, as_results(planner, forward), *operands)
    repeats = plan.allocate("repeats", (programs,), torch.int32)
    for is_repeat in (0, 1):
        given = (*arguments, repeats, is_repeat)
        planner.launch(output_tangents, programs, tiles, given, tiles.queries, tiles.keys)
    return along, {"lse": lse} | (
        {} if out is None else {"out": passes.unpadded(plan, out, planner.value_size)}
    )


plans = PlanCache(_write)
