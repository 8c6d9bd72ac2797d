"""Holds a backend's result for a whole call, of any size, to `chunked` at a higher precision."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnx._core.backend import Backend
from attnx._core.call import DIFFERENTIABLE_FIELDS, OPERAND_FIELDS, Call, accumulator_dtype, empty_like_heads
from attnx._core.dropout import with_dropout_seeds
from attnx._core.options import Feature
from attnx._tools.bench.reference import WrongResult
from attnx.backends.chunked import CHUNKED
from attnx.backends.operands import without_broadcast

Results = dict[str, Tensor]

_ROUNDING_STEPS = 6
_LEAST_TOLERANCE = 1e-4
# A term's gradient may be a few long sums, whose parts largely cancel.
_TERM_SLACK = 4
# One wrong row stands out in a block of so many, and the rounding errors of the others even out.
_BLOCK_ROWS = 32
_SMALLEST_BLOCK = 0.25  # a block counts as at least this share of a typical one
_NEGLIGIBLE = 1e-6
_PLAIN_MULTIPLE = 4


class TrainingStep:
    """A call's forward and, for the `wanted` fields, its backward from fixed gradients of the outputs."""

    def __init__(self, backend: Backend, call: Call, wanted: frozenset[str], seeds: list[Tensor]) -> None:
        self._leaves = {name: getattr(call, name).detach().requires_grad_() for name in sorted(wanted)}
        self._backend, self._call, self._seeds = backend, call._replace(**self._leaves), seeds

    def __call__(self) -> Results:
        out, lse = self._backend.attend(self._call)
        results = {"output": out} if lse is None or not self._call.return_lse else {"output": out, "lse": lse}
        if self._leaves:
            outputs = list(results.values())[: len(self._seeds)]
            gradients = torch.autograd.grad(outputs, list(self._leaves.values()), self._seeds)
            results |= {f"gradient of {name}": x for name, x in zip(self._leaves, gradients, strict=True)}
        return {name: x.detach() for name, x in results.items()}


def draw_output_gradients(call: Call, has_lse_gradient: bool, generator: torch.Generator) -> list[Tensor]:
    """Gradients for the output and, if it is differentiable, the lse."""
    seeds = [empty_like_heads(call.query, call.value.shape[3])]
    if has_lse_gradient:
        seeds.append(call.query.new_empty(call.query.shape[:3], dtype=accumulator_dtype(call.query.dtype)))
    return [seed.normal_(generator=generator) for seed in seeds]


class Reference:
    def __init__(self, call: Call, wanted: frozenset[str], seeds: list[Tensor]) -> None:
        self._call, self._wanted, self._seeds = call, wanted, seeds
        self._keyed = with_dropout_seeds(call)
        self._expected = self._precisely(self._keyed)
        self._undropped: Results | None = None
        self._plain_errors = self._errors_of_float32() if call.query.dtype == torch.float32 else {}

    def _errors_of_float32(self) -> dict[str, float]:
        """How far `chunked` is off in float32, for each result.

        Large scores, such as ALiBi's for distant keys, cost every float32 backend some digits.
        """
        plain = TrainingStep(CHUNKED, self._keyed, self._wanted, self._seeds)()
        return {name: _worst_error(x, self._expected[name]) for name, x in plain.items() if name != "lse"}

    def _precisely(self, call: Call) -> Results:
        is_wide = call.query.dtype.itemsize >= 4 and call.query.device.type != "mps"
        dtype = torch.float64 if is_wide else torch.float32
        query, key, value = (without_broadcast(x).to(dtype).expand(x.shape) for x in call[:3])
        precise = call._replace(query=query, key=key, value=value)
        return TrainingStep(CHUNKED, precise, self._wanted, [seed.to(dtype) for seed in self._seeds])()

    def check(self, backend: Backend) -> None:
        """Raises WrongResult unless the backend's output, lse and gradients are right."""
        if not self._call.dropout_p or Feature.DROPOUT_KEYS in backend.capabilities.features:
            self._compare(TrainingStep(backend, self._keyed, self._wanted, self._seeds)(), self._expected)
            return
        # This library draws a mask of its own. Any fair one moves the results about as far as ours does.
        plain = self._call._replace(dropout_p=0.0)
        self._undropped = self._undropped or self._precisely(plain)
        self._compare(TrainingStep(backend, plain, self._wanted, self._seeds)(), self._undropped)
        found, undropped = TrainingStep(backend, self._call, self._wanted, self._seeds)(), self._undropped
        p, rows = self._call.dropout_p, math.prod(plain.query.shape[:3])
        slack = 1.25 + 3 / math.sqrt(rows * p * (1 - p) or 1)
        for name in found.keys() & {"output", *(f"gradient of {operand}" for operand in OPERAND_FIELDS)}:
            moved, fair = (float((x[name] - undropped[name]).norm()) for x in (found, self._expected))
            rounding = _tolerance(plain.query) * _typical(undropped[name]) * math.sqrt(found[name].numel())
            if fair and not fair / slack - rounding <= moved <= fair * slack + rounding:
                raise WrongResult(f"dropout moves the {name} by {moved:.3g}, and a fair mask by {fair:.3g}")

    def _compare(self, results: Results, expected_results: Results) -> None:
        for name, expected in expected_results.items():
            found, limit = results.get(name), _tolerance(self._call.query)
            if found is None or found.shape != expected.shape:
                raise WrongResult(f"the {name} is missing, or has another shape than {list(expected.shape)}")
            if name == "lse":
                if not torch.allclose(found.to(expected.dtype), expected, _LEAST_TOLERANCE, limit):
                    raise WrongResult(f"the lse is off by more than {limit:.2g}")
                continue
            if name.removeprefix("gradient of ") in DIFFERENTIABLE_FIELDS[3:]:
                limit = _TERM_SLACK * max(limit, _tolerance(found))
            limit = max(limit, _PLAIN_MULTIPLE * self._plain_errors.get(name, 0))
            if not (error := _worst_error(found, expected)) <= limit:
                raise WrongResult(f"the {name} is off by {error:.2g} of its size; the limit is {limit:.2g}")


def _tolerance(x: Tensor) -> float:
    is_tf32 = x.is_cuda and x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(_ROUNDING_STEPS * torch.finfo(torch.float16 if is_tf32 else x.dtype).eps, _LEAST_TOLERANCE)


def _worst_error(found: Tensor, expected: Tensor) -> float:
    """The largest error of a block of rows, relative to that block's size."""
    expected = expected.to(accumulator_dtype(expected.dtype))
    errors, sizes = _block_norms(found - expected), _block_norms(expected)
    floor = _SMALLEST_BLOCK * _typical(expected) * math.sqrt(expected.numel() / sizes.numel())
    return float((errors / sizes.clamp(min=floor)).max())


def _typical(x: Tensor) -> float:
    """The size of an element, or 1 if all are zero, as in the gradient of queries that see one key each."""
    size = float(x.norm()) / math.sqrt(x.numel())
    return 1.0 if size < _NEGLIGIBLE else size


def _block_norms(x: Tensor) -> Tensor:
    rows = torch.linalg.vector_norm(torch.atleast_2d(x), dim=-1)
    blocks = pad(rows, (0, -rows.shape[-1] % _BLOCK_ROWS)).unflatten(-1, (-1, _BLOCK_ROWS))
    return torch.linalg.vector_norm(blocks, dim=-1)
