"""The contract between the router and a backend."""

import abc
from typing import NamedTuple

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.capabilities import Capabilities, Reason
from attnx._core.derivative import RESULTS, Derivative, Named, by_autograd, by_name
from attnx._core.device import Device


class Installation(NamedTuple):
    """The state of the library behind a backend."""

    version: str | None = None
    problem: Reason | None = None  # set when it is missing or broken


class Backend(abc.ABC):
    """One way to compute attention. `attend` only ever sees calls that `capabilities` admits."""

    name: str  # "family.member", or a single word; lower case
    capabilities: Capabilities
    ranks_before: str | None = None  # for a plug-in: the backend it precedes; None puts it first

    def probe(self, device: Device) -> Installation:
        """Look for the library, importing it if need be. Called once for each device that it runs on."""
        return Installation(torch.__version__)

    @abc.abstractmethod
    def attend(self, call: Call) -> tuple[Tensor, Tensor | None]:
        """The output [B, H, L, Dv] and, if `call.return_lse`, the lse [B, H, L], both tracked by autograd."""

    def attend_untracked(self, call: Call, trains: bool) -> Named:
        """The results by name and, if derivatives may follow, all that `differentiate` likes to get back."""
        return by_name(RESULTS, self.attend(call))

    def differentiate(self, derivative: Derivative) -> Named:
        """What is wanted of a derivative whose features the backend declares. Autograd does not see it."""
        return by_autograd(self.attend, derivative)
