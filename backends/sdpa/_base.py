"""What the adapters of torch's fused kernels share."""

import abc
from collections.abc import Callable

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams

from attnx._core.backend import Installation
from attnx._core.call import Call, Gradients
from attnx._core.capabilities import Limit, Reason
from attnx._core.device import Device, probe
from attnx._core.options import Feature
from attnx.backends.kernel import Forward, KernelBackend
from attnx.backends.operands import padded, unpadded, with_positive_scale
from attnx.backends.sdpa._derivative import saves_as_is, with_guarded_backward

HALF_DTYPES = (torch.float16, torch.bfloat16)
AMPERE_ONWARD = ("sm_8?", "sm_90", "sm_1[012]?")
AOTRITON_CARDS = ("gfx90a", "gfx942", "gfx950", "RDNA3", "RDNA3.5", "RDNA4")
SEQUENCE_MAJOR = (0, 2, 1, 3)

TOTAL_DROPOUT = Limit("takes a dropout_p below 1", when=lambda spec: spec.dropout_p == 1)
AOTRITON_LSE = Limit(
    "on ROCm the base of its lse depends on the card and the build", features={Feature.LSE}, devices=("rocm",)
)


class TorchKernel(KernelBackend):
    """A pair of torch's private operators, which skip the checks and the choice of its public function."""

    operators: tuple[str, ...]

    def probe(self, device: Device) -> Installation:
        missing = [name for name in self.operators if not hasattr(torch.ops.aten, name)]
        if missing:
            problem = Reason(f"torch {torch.__version__} has no aten::{missing[0]}", "upgrade attnx")
            return Installation(torch.__version__, problem)
        # A card that is only named is answered from the declaration.
        return Installation(torch.__version__, self.build_problem(device) if device.processors else None)

    def build_problem(self, device: Device) -> Reason | None:
        """What this build of torch lacks for a card that is present."""
        return None


def rocm_problem(device: Device, can_use: Callable[[SDPAParams], bool]) -> Reason | None:
    """Ask torch, since the cards that AOTriton serves vary with the build and the environment."""
    cards = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    card = next((card for card in cards if probe(card) == device), None)
    if device.kind != "rocm" or card is None:
        return None
    with torch.cuda.device(card):
        sample = torch.empty(1, 1, 16, 64, dtype=torch.float16, device=card)
        if can_use(SDPAParams(sample, sample, sample, None, 0.0, False, False)):
            return None
    return Reason(
        f"torch declines this kernel on {device.arch}",
        "set TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1 if torch counts the card as experimental",
    )


class GpuKernel(TorchKernel):
    """Hands its operators aligned tensors, head sizes that are multiples of 8, and a positive scale."""

    # Whether torch's own derivative may serve a simple call. It needs a third of the host time of ours.
    has_derivative = False

    @abc.abstractmethod
    def run_forward(self, call: Call, needs_lse: bool) -> Forward: ...

    @abc.abstractmethod
    def run_backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, random_state: tuple[Tensor | None, ...]
    ) -> tuple[Tensor, ...]:
        """The gradients of query, key and value. `random_state` is empty without dropout."""

    def attend(self, call: Call) -> tuple[Tensor, Tensor | None]:
        is_simple = self.has_derivative and not call.return_lse and not call.dropout_p
        if not is_simple or not saves_as_is() or _fitted(call) is not call:
            return super().attend(call)
        trains = torch.is_grad_enabled() and (
            call.query.requires_grad or call.key.requires_grad or call.value.requires_grad
        )
        if trains and len(set(call.query.stride())) < 4:  # torch may break the tie otherwise than we do
            return super().attend(call)
        out = self.run_forward(call, trains).out
        return (with_guarded_backward(out, call) if trains else out), None

    def forward(self, call: Call, trains: bool) -> Forward:
        fitted = _fitted(call)
        result = self.run_forward(fitted, trains or call.return_lse)
        return result if fitted is call else result._replace(out=unpadded(result.out, call.value.shape[3]))

    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        assert forward.lse is not None
        out = forward.out
        if out.shape[3] % 8:
            out, d_out = padded(out), padded(d_out)
        gradients = self.run_backward(_fitted(call), out, forward.lse, d_out, forward.extras)
        d_query, d_key, d_value = (
            unpadded(d_x, x.shape[3]) for d_x, x in zip(gradients, call[:3], strict=True)
        )
        return Gradients(with_positive_scale(d_query, call.scale)[0], d_key, d_value)


def _fitted(call: Call) -> Call:
    query, scale = with_positive_scale(call.query, call.scale)
    query, key, value = padded(query), padded(call.key), padded(call.value)
    if query is call.query and key is call.key and value is call.value:
        return call
    return call._replace(query=query, key=key, value=value, scale=scale)


def unused_random_state(like: Tensor, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
    """The seed and offset that a backward operator takes even without dropout."""
    state = like.new_empty((), dtype=dtype)
    return state, state
