"""What the adapters of torch's fused kernels share."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnx._core.backend import Installation
from attnx._core.call import Call, Gradients
from attnx._core.capabilities import Limit, Reason
from attnx._core.device import Device, probe
from attnx._core.options import Feature
from attnx.backends.fast_paths import sets_only
from attnx.backends.kernel import Forward, KernelBackend
from attnx.backends.operands import HEAD_MULTIPLE, padded, unpadded, with_positive_scale, with_vector_rows
from attnx.backends.sdpa._derivative import backward_guard, saves_as_is, with_guarded_backward

HALF_DTYPES = (torch.float16, torch.bfloat16)
AMPERE_ONWARD = ("sm_8?", "sm_90", "sm_1[012]?")
AOTRITON_CARDS = ("gfx90a", "gfx942", "gfx950", "RDNA3", "RDNA3.5", "RDNA4")
SEQUENCE_MAJOR = (0, 2, 1, 3)
# Other threads see these switches too, so the probe turns none of them off.
_ALL_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
]

# All that torch's own derivative knows of a call.
_is_simple = sets_only("is_causal", "q_offset", "deterministic")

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
    """Why torch declines a kernel on an AMD card, if it does. That varies with its build and environment."""
    cards = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    card = next((card for card in cards if probe(card) == device), None)
    if device.kind != "rocm" or card is None:
        return None
    # torch also declines what the user has switched off for the moment, and this answer is kept for good.
    with torch.cuda.device(card), sdpa_kernel(_ALL_KERNELS):
        sample = torch.empty(1, 1, 16, 64, dtype=torch.float16, device=card)
        if can_use(SDPAParams(sample, sample, sample, None, 0.0, False, False)):
            return None
    return Reason(
        f"torch declines this kernel on {device.arch}",
        "set TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1 if torch counts the card as experimental",
    )


class GpuKernel(TorchKernel):
    """The base of torch's GPU kernels.

    It hands their operators aligned tensors, head sizes that are multiples of 8, and a positive scale.
    """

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
        if not (self.has_derivative and _is_simple(call) and saves_as_is()):
            return super().attend(call)
        call, trains = without_unseen_keys(call), _trains(call)
        if not _suits_operator(call, trains):
            return super().attend(call)
        out = self.run_forward(call, trains).out
        return (with_guarded_backward(out, call) if trains else out), None

    def bind(self, call: Call) -> Callable[..., Tensor]:
        general, trains = super().bind(call), _trains(call)
        if not (_is_simple(call) and without_unseen_keys(call) is call and _suits_operator(call, trains)):
            return general
        if (trains and not self.has_derivative) or (operator := self.bare_operator(call, trains)) is None:
            return general
        if not trains:
            return operator
        unsaved, guard = (call.q_offset, call.forced), None

        def attend(*tensors: Tensor) -> Tensor:
            nonlocal guard
            if not saves_as_is():
                return general(*tensors)
            out: Any = operator(*tensors)
            guard = guard or backward_guard(out, unsaved)
            out.grad_fn.register_prehook(guard)
            return out

        return attend

    def bare_operator(self, call: Call, trains: bool) -> Callable[..., Tensor] | None:
        """The output of `run_forward` as a function of query, key and value, if they need no preparation."""
        return None

    def forward(self, call: Call, trains: bool) -> Forward:
        fitted = _fitted(without_unseen_keys(call))
        result = self.run_forward(fitted, trains or call.return_lse)
        return result if fitted is call else result._replace(out=unpadded(result.out, call.value.shape[3]))

    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        assert forward.lse is not None
        out = forward.out
        if out.shape[3] % HEAD_MULTIPLE:
            out, d_out = padded(out), padded(d_out)
        fitted = _fitted(without_unseen_keys(call))
        gradients = self.run_backward(fitted, out, forward.lse, d_out, forward.extras)
        d_query, d_key, d_value = (
            unpadded(d_x, x.shape[3]) for d_x, x in zip(gradients, call[:3], strict=True)
        )
        return for_all_keys(call, with_positive_scale(d_query, call.scale)[0], d_key, d_value)


def _trains(call: Call) -> bool:
    return torch.is_grad_enabled() and (
        call.query.requires_grad or call.key.requires_grad or call.value.requires_grad
    )


def _suits_operator(call: Call, trains: bool) -> bool:
    """Whether a simple call can go to the operator as it is, and to torch's own derivative."""
    # The output is stored like the query. Given equal strides or one of 0, torch's order may not be ours.
    return _fitted(call) is call and not (trains and len({0, *call.query.stride()}) < 5)


def _fitted(call: Call) -> Call:
    """The call as a GPU's operators need it. It is the same object if nothing had to change."""
    query, scale = with_positive_scale(call.query, call.scale)
    query, key, value = with_vector_rows(query), with_vector_rows(call.key), with_vector_rows(call.value)
    if query is call.query and key is call.key and value is call.value:
        return call
    return call._replace(query=query, key=key, value=value, scale=scale)


def without_unseen_keys(call: Call) -> Call:
    """The call without the keys that follow the last query of a top-left causal call.

    Kernels multiply whole tiles, so a NaN there would reach the result despite its zero weight.
    """
    if not call.is_causal or call.q_offset != 0 or call.key.shape[2] <= (rows := call.query.shape[2]):
        return call
    mask, bias = (None if term is None else term[..., :rows] for term in (call.attn_mask, call.bias))
    return call._replace(key=call.key[:, :, :rows], value=call.value[:, :, :rows], attn_mask=mask, bias=bias)


def for_all_keys(call: Call, d_query: Tensor, d_key: Tensor, d_value: Tensor) -> Gradients:
    """The gradients of `call`, given those of `without_unseen_keys(call)`: the other keys get zeros."""
    if unseen := call.key.shape[2] - d_key.shape[2]:
        d_key, d_value = (torch.nn.functional.pad(d_x, (0, 0, 0, unseen)) for d_x in (d_key, d_value))
    return Gradients(d_query, d_key, d_value)


def unused_random_state(like: Tensor, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
    """The seed and offset that a backward operator takes even without dropout."""
    state = like.new_empty((), dtype=dtype)
    return state, state
