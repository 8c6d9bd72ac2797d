"""Holds a backend's results and gradients to the formula in float64."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._tools.conformance import derivatives
from attnx._tools.conformance.case import Case
from attnx._tools.conformance.dropout import checked_mask
from attnx._tools.conformance.inputs import build, lay_out
from attnx._tools.conformance.problem import CaseProblem
from attnx._tools.conformance.tolerance import (
    Comparison,
    MismatchError,
    allowance,
    compare,
    rounding_step,
    row_peak,
)
from attnx.backends.math import formula

_SEED = 1234
_NOISE_DRAWS, _FURTHER_DRAWS = 4, 32


class _Pass(NamedTuple):
    """A forward pass in the public layout, with its graph."""

    problem: CaseProblem
    out: Tensor
    lse: Tensor | None
    row_max: Tensor | None = None

    def gradients(self, d_out: Tensor, d_lse: Tensor | None) -> dict[str, Tensor]:
        pairs = [(self.out, d_out.to(self.out))]
        if self.lse is not None and d_lse is not None and self.lse.requires_grad:
            pairs.append((self.lse, d_lse.to(self.lse)))
        outputs, d_outputs = zip(*pairs, strict=True)
        leaves = [self.problem.arguments[name] for name in self.problem.gradients]
        found = torch.autograd.grad(outputs, leaves, d_outputs, retain_graph=True, materialize_grads=True)
        return dict(zip(self.problem.gradients, found, strict=True))


def check(case: Case, backend: str | None, device: torch.device) -> list[Comparison]:
    """Run the case on the backend, or unforced with None. Raises MismatchError if a result is wrong."""
    return check_problem(build(case, device), backend)


@torch.enable_grad()
def check_problem(problem: CaseProblem, backend: str | None) -> list[Comparison]:
    """`check` for a call whose tensors are given. It reseeds torch's generators."""
    keep = checked_mask(problem, backend, _SEED) if problem.arguments.get("dropout_p") else None
    comparisons = list(
        (_compare_derivatives if problem.derivative else _compare_step)(problem, backend, keep)
    )
    if failures := [str(comparison) for comparison in comparisons if comparison.wrong]:
        raise MismatchError("\n".join(failures))
    return comparisons


def _compare_step(problem: CaseProblem, backend: str | None, keep: Tensor | None) -> Iterator[Comparison]:
    leaves = problem.with_leaves()
    torch.manual_seed(_SEED)
    actual = _Pass(leaves, *leaves.results(backend))
    copy = _for_reference(problem)
    exact, plain = (_by_formula(copy.with_leaves(dtype), keep) for dtype in (torch.float64, None))

    yield from _compare_outputs(actual, exact, plain)
    if problem.gradients:
        yield from _compare_gradients(actual, exact, plain)


def _compare_derivatives(
    problem: CaseProblem, backend: str | None, keep: Tensor | None
) -> Iterator[Comparison]:
    dtype, copy = problem.arguments["query"].dtype, _for_reference(problem)

    found = derivatives_on(problem, backend)
    exact, plain = (
        _derivatives(copy.with_leaves(x), lambda changed: _by_formula(changed, keep), dtype)
        for x in (torch.float64, None)
    )

    def errors(seed: int) -> dict[str, Tensor]:
        wide = copy.with_leaves(torch.float64)
        return _derivatives(wide, lambda x: _rounding_errors(_by_formula(x, keep), dtype, seed), dtype)

    def judge(name: str, noise: Tensor) -> Comparison:
        return _compare(
            name, found[name], exact[name], plain[name], allowance(exact[name], plain[name], noise)
        )

    yield from _judge_with_noise(judge, errors)


def _judge_with_noise(
    judge: Callable[[str, Tensor], Comparison], errors: Callable[[int], dict[str, Tensor]]
) -> list[Comparison]:
    """Judge each tensor by the largest of a few draws of its rounding `errors`, which take a seed."""

    def row_peaks(seeds: range) -> dict[str, Tensor]:
        draws = [{name: row_peak(x) for name, x in errors(seed).items()} for seed in seeds]
        return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}

    noise = {name: peaks.amax(0) for name, peaks in row_peaks(range(_NOISE_DRAWS)).items()}
    comparisons = [judge(name, x) for name, x in noise.items()]
    if not any(comparison.wrong for comparison in comparisons):
        return comparisons
    # In a sum of few terms, random signs can cancel in each of those draws. Many draws show the usual size.
    further = row_peaks(range(_NOISE_DRAWS, _NOISE_DRAWS + _FURTHER_DRAWS))
    return [judge(name, x.maximum(further[name].square().mean(0).sqrt())) for name, x in noise.items()]


def _rounding_errors(exact: _Pass, dtype: torch.dtype, seed: int) -> _Pass:
    """A pass whose derivatives are the errors that `_rounding_noise` describes, to any order."""
    assert exact.lse is not None
    generator = torch.Generator().manual_seed(seed)

    def errors(sizes: Tensor) -> Tensor:
        return _with_random_signs(sizes, generator) * rounding_step(dtype)

    lse = exact.lse.nan_to_num(neginf=0)
    moved = lse - lse.detach()
    by_row = (moved.T if exact.problem.is_packed else moved).unsqueeze(-1).expand_as(exact.out)
    out = errors(exact.out) + errors(by_row * exact.out.detach().square().mean(-1, keepdim=True).sqrt())
    return exact._replace(out=out, lse=errors(moved + 0.5))


def _with_random_signs(x: Tensor, generator: torch.Generator) -> Tensor:
    return x * (torch.randint(2, x.shape, generator=generator).to(x.device) * 2 - 1)


def derivatives_on(problem: CaseProblem, backend: str | None) -> dict[str, Tensor]:
    """What the backend gives for the problem's `derivative`."""

    def run(changed: CaseProblem) -> _Pass:
        torch.manual_seed(_SEED)
        return _Pass(changed, *changed.results(backend))

    return _derivatives(problem, run, problem.arguments["query"].dtype)


def _derivatives(
    problem: CaseProblem, run: Callable[[CaseProblem], _Pass], dtype: torch.dtype
) -> dict[str, Tensor]:
    """The problem's derivatives along random directions, whose values `dtype` can hold."""
    assert problem.derivative is not None
    generator = torch.Generator().manual_seed(_SEED)

    def attend(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        _, out, lse, _ = run(problem.changed(**inputs))
        return (
            {"out": out, "lse": lse}
            if lse is not None and problem.arguments.get("return_lse")
            else {"out": out}
        )

    inputs = {name: problem.arguments[name].detach() for name in problem.gradients}
    return derivatives.take(
        problem.derivative,
        attend,
        inputs,
        lambda like: torch.randn(like.shape, generator=generator).to(dtype).to(like),
    )


def _for_reference(problem: CaseProblem) -> CaseProblem:
    """The problem on contiguous copies, so that the reference rests on no library's handling of strides."""
    # MPS has no float64.
    device = torch.device("cpu") if problem.device.type == "mps" else problem.device
    tensors = {name: x for name, x in problem.arguments.items() if isinstance(x, Tensor)}
    copies: dict[str, Any] = {name: x.to(device).contiguous() for name, x in tensors.items()}
    if (block_mask := problem.arguments.get("block_mask")) is not None:
        copies["block_mask"] = block_mask.to(device)
    return problem.changed(**copies)


def _by_formula(problem: CaseProblem, keep: Tensor | None) -> _Pass:
    query = problem.arguments["query"]
    out, lse = formula(problem.as_call(), query.dtype, None if keep is None else keep.to(query.device))
    if problem.is_packed:
        return _Pass(problem, out[0].transpose(0, 1), lse[0])
    out, lse = (x.unflatten(0, query.shape[:-3]) for x in (out, lse))
    return (
        _Pass(problem, out, *lse.unbind(-1))
        if problem.arguments.get("return_max")
        else _Pass(problem, out, lse)
    )


def _compare(name: str, actual: Tensor | None, exact: Tensor, plain: Tensor, allowed: Tensor) -> Comparison:
    if actual is None or (actual.shape, actual.dtype) != (plain.shape, plain.dtype):
        found = None if actual is None else f"{actual.dtype} {list(actual.shape)}"
        raise MismatchError(f"{name}: is {found}, but must be {plain.dtype} {list(plain.shape)}")
    return compare(name, *(torch.atleast_1d(x.detach().to(exact.device)) for x in (actual, exact, allowed)))


def _compare_outputs(actual: _Pass, exact: _Pass, plain: _Pass) -> Iterator[Comparison]:
    # A row with nothing visible is zero exactly.
    allowed = allowance(exact.out, plain.out, 0.0) * (row_peak(exact.out) > 0)
    yield _compare("out", actual.out, exact.out, plain.out, allowed)
    if actual.problem.arguments.get("return_lse") and exact.lse is not None and plain.lse is not None:
        # A relative error of the softmax's sum is an absolute one of its logarithm.
        allowed = allowance(exact.lse, plain.lse, rounding_step(plain.out.dtype) / 2, by_row=False)
        yield _compare("lse", actual.lse, exact.lse, plain.lse, allowed)
    if exact.row_max is not None and plain.row_max is not None:
        allowed = allowance(exact.row_max, plain.row_max, rounding_step(plain.out.dtype) / 2, by_row=False)
        yield _compare("row_max", actual.row_max, exact.row_max, plain.row_max, allowed)


def _compare_gradients(actual: _Pass, exact: _Pass, plain: _Pass) -> Iterator[Comparison]:
    generator = torch.Generator().manual_seed(_SEED)

    def random_like(like: Tensor) -> Tensor:
        return lay_out(torch.randn(like.shape, generator=generator).to(like), actual.problem.d_out_layout)

    d_out = random_like(plain.out)
    d_lse = None if actual.lse is None or plain.lse is None else random_like(plain.lse)
    found, expected, baseline = (run.gradients(d_out, d_lse) for run in (actual, exact, plain))

    def judge(name: str, noise: Tensor) -> Comparison:
        allowed = allowance(expected[name], baseline[name], noise)
        if name in ("key", "value"):  # where a case has put NaN or inf, no query looks: zero exactly
            allowed = allowed * exact.problem.arguments[name].isfinite()
        return _compare(f"d_{name}", found[name], expected[name], baseline[name], allowed)

    yield from _judge_with_noise(judge, lambda _: _rounding_noise(exact, d_out, d_lse, generator))


def _rounding_noise(
    exact: _Pass, d_out: Tensor, d_lse: Tensor | None, generator: torch.Generator
) -> dict[str, Tensor]:
    """One draw of how far each gradient moves when the terms summed into them are rounded.

    A gradient whose terms cancel says nothing of their size. A flash-style backward also takes each row's
    sum(d_out * out) from the rounded output, and an error there acts just like a gradient of the lse. So
    errors of one rounding step and random signs go back through the exact formula, from both outputs.
    """

    def errors(sizes: Tensor) -> Tensor:
        return rounding_step(d_out.dtype) * _with_random_signs(sizes, generator)

    row_sums = d_out.double().norm(dim=-1) * exact.out.detach().square().mean(-1).sqrt()
    row_sums = row_sums.T if exact.problem.is_packed else row_sums
    if d_lse is not None:
        row_sums = row_sums + d_lse.abs()
    return exact.gradients(errors(d_out.double()), errors(row_sums))
