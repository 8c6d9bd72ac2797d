"""Times a layer in a chain of layers with one backward, so that the host's time counts as in a model.

A lone step wakes autograd's GPU thread and waits for it, which a model does once for all its layers.
"""

import gc
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from attnx._tools.bench.contestant import TimedPasses
from attnx._tools.bench.inputs import Inputs
from attnx._tools.bench.timing import wall_ms

Player = TypeVar("Player", bound=Hashable)

LAYERS = 12
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 200


def layer_inputs(inputs: Inputs) -> list[Inputs]:
    """Inputs for each layer. They share no memory, so no layer finds its own in a cache."""
    return [inputs, *(inputs.clone() for _ in range(LAYERS - 1))]


class Chain:
    """One contestant's independent layers."""

    def __init__(self, prepare: Callable[[Inputs], TimedPasses], inputs: Sequence[Inputs]) -> None:
        layers = [prepare(x) for x in inputs]
        self._forwards = [layer.forward for layer in layers]
        self._leaves = [leaf for layer in layers for leaf in layer.leaves]
        self._d_outs = [layer.d_out for layer in layers]
        self._device = inputs[0].device

    def run(self) -> Sequence[Tensor]:
        """Every forward, and in training one backward. Returns the gradients, or else the outputs."""
        with torch.set_grad_enabled(bool(self._leaves)):
            outs = [forward() for forward in self._forwards]
        return torch.autograd.grad(outs, self._leaves, self._d_outs) if self._leaves else outs

    def layer_us(self) -> float:
        """The wall time of one run, for each layer."""
        return wall_ms(self.run, self._device) * 1e3 / len(self._forwards)


def take_turns(
    players: Iterable[Player], layer_us: Callable[[Player], float | None], budget_ms: float
) -> dict[Player, list[float]]:
    """Each player's times, from rounds that last about `budget_ms` for each player.

    The order is reversed after each round, so that drift favours nobody. The first round fills torch's memory
    pool and does not count. A player for whom `layer_us` gives None has failed, and is left out.
    """
    times: dict[Player, list[float]] = {player: [] for player in players if layer_us(player) is not None}
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for rounds in range(_MOST_ROUNDS):
            spent_ms = sum(map(sum, times.values())) * LAYERS / 1e3
            if rounds >= _FEWEST_ROUNDS and spent_ms >= budget_ms * len(times):
                break
            for player in list(times)[:: 1 if rounds % 2 else -1]:
                if (sample := layer_us(player)) is None:
                    del times[player]
                else:
                    times[player].append(sample)
    finally:
        if was_collecting:
            gc.enable()
    return times
