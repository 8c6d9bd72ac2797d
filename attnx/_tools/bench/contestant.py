"""What the benchmark needs of an implementation of attention."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnx._tools.bench.inputs import Inputs


class AxisOrder(NamedTuple):
    """Views from [B, H, L, D] to the order in which a function takes its tensors, and back."""

    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor]


HEADS_FIRST = AxisOrder(lambda x: x, lambda x: x)
TOKENS_FIRST = AxisOrder(lambda x: x.transpose(1, 2), lambda x: x.transpose(1, 2))
PACKED = AxisOrder(lambda x: x[0].transpose(0, 1), lambda x: x.transpose(0, 1)[None])


def as_leaf(tensor: Tensor, inputs: Inputs) -> Tensor:
    """The tensor as an autograd leaf, so that a timed step pays for attention alone."""
    return tensor.detach().requires_grad_(inputs.workload.trains)


class TimedPasses:
    """The two things that are timed. In a training workload `forward` is the first half of `step`."""

    def __init__(
        self,
        attend: Callable[..., Any],
        inputs: Inputs,
        layout: AxisOrder = HEADS_FIRST,
        learned: Iterable[Tensor | None] = (),
        keys: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Bind `attend` to the inputs. `keys`, if given, is the key and value to use, in its own layout."""
        key, value = keys or (layout.apply(inputs.key), layout.apply(inputs.value))
        operands = [as_leaf(x, inputs) for x in (layout.apply(inputs.query), key, value)]
        self.forward = functools.partial(attend, *operands)
        self.leaves = [x for x in (*operands, *learned) if x is not None and x.requires_grad]
        self.d_out = layout.apply(inputs.d_out)
        self._layout = layout

    def step(self) -> tuple[Tensor, ...]:
        """The output, then the gradients of query, key, value and whatever else is learned."""
        out = self.forward()
        return (out, *torch.autograd.grad(out, self.leaves, self.d_out)) if self.leaves else (out,)

    def output_and_query_gradient(self) -> list[Tensor]:
        """Run a step, and return the output and, in training, the query's gradient, both as [B, H, L, D]."""
        return [self._layout.undo(x.detach()) for x in self.step()[:2]]


class Side(str, enum.Enum):
    """The group that a contestant belongs to: one of the ways to run attnx, or a peer library."""

    UNFORCED = "unforced"
    WITHOUT_FLASH = "without_flash"  # where attnx would go if flash-attn were not installed
    OWN_KERNEL = "own_kernel"
    FORCED = "forced"
    TORCH = "torch"
    FLASH_ATTN = "flash_attn"


class CannotRun(Exception):
    """The contestant has no way to express the workload."""


def refuse(obstacles: dict[str, object]) -> None:
    """Raise CannotRun, naming the obstacles that are present."""
    if present := [name for name, is_present in obstacles.items() if is_present]:
        raise CannotRun(f"does not take {', '.join(present)}")


@dataclass(frozen=True)
class Contestant:
    name: str
    side: Side
    prepare: Callable[[Inputs], TimedPasses]  # builds whatever is constant, outside the timing
    route: str | None = None  # the attnx backend that runs it
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    quadratic_bytes: int = 0  # an estimate of what it needs for L x S tensors
    on_request: bool = False  # too slow to enter unless it is named
