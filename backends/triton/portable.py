"""The backend `triton.portable`: every option, on NVIDIA and AMD cards."""

import functools
import importlib.util
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnx._core.backend import Installation
from attnx._core.call import Call, Gradients
from attnx._core.capabilities import Capabilities, Limit, Reason
from attnx._core.device import Device, probe
from attnx._core.options import Feature
from attnx.backends.kernel import Forward, KernelBackend
from attnx.backends.operands import VECTOR_BYTES, unpadded
from attnx.backends.triton.problem import MAX_ROW_STRIDE

if TYPE_CHECKING:
    from attnx.backends.triton.launch import Launcher
    from attnx.backends.triton.planning import Plan
    from attnx.backends.triton.replay import Replayer

_HEAD_MULTIPLE = 8


class PortableBackend(KernelBackend):
    name = "triton.portable"
    capabilities = Capabilities(
        devices=("sm_75", "sm_8?", "sm_9?", "sm_1??", "CDNA[234]", "RDNA[34]*", "cpu"),
        dtypes=(torch.float16, torch.bfloat16, torch.float32),
        features=frozenset(Feature) - {Feature.TRANSFORMS},
        max_head_size=256,
        limits=(
            Limit("needs Triton 3.6 or later", "upgrade torch, which brings Triton", versions="<3.6"),
            Limit("sm_75 has no bfloat16", "use float16", dtypes=(torch.bfloat16,), devices=("sm_75",)),
            Limit(
                "sm_75 has room for head sizes up to 128, not {spec.head_size} and {spec.value_size}",
                devices=("sm_75",),
                when=lambda spec: max(spec.head_size, spec.value_size) > 128,
            ),
        ),
    )

    def probe(self, device: Device) -> Installation:
        if importlib.util.find_spec("triton") is None:
            return Installation(
                problem=Reason("Triton is not installed", "install a GPU build of torch for Linux")
            )
        import triton

        if device.kind == "cpu" and not triton.knobs.runtime.interpret:
            problem = Reason(
                "runs on a CPU only in Triton's interpreter", "set TRITON_INTERPRET=1 before starting"
            )
            return Installation(triton.__version__, problem)
        return Installation(triton.__version__)

    def forward(self, call: Call, trains: bool) -> Forward:
        return self._forward_pass(launcher_for(call.query.device), _precision_flag(call), trains, *call)

    def backward(
        self, call: Call, forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        launcher, flag = launcher_for(call.query.device), _precision_flag(call)
        return self._backward_pass(launcher, flag, wanted, d_out, d_lse, *forward[:3], *call)

    @functools.cached_property
    def _forward_pass(self) -> "Replayer[Forward]":
        from attnx.backends.triton.replay import Replayer

        return Replayer(self._forward)

    @functools.cached_property
    def _backward_pass(self) -> "Replayer[Gradients]":
        from attnx.backends.triton.replay import Replayer

        return Replayer(self._backward)

    def _forward(self, launcher: "Launcher", _flag: str | None, trains: bool, *fields: Any) -> Forward:
        call = Call(*fields)
        plan = _plan(call, launcher)
        result = self.run_forward(plan, trains)
        if plan.call is call:
            return result
        return result._replace(out=unpadded(result.out, call.value.shape[3]).to(call.query.dtype))

    def _backward(
        self, launcher: "Launcher", _flag: str | None, wanted: frozenset[str], *tensors_and_fields: Any
    ) -> Gradients:
        d_out, d_lse, out, lse, stats, *fields = tensors_and_fields
        call = Call(*fields)
        plan = _plan(call, launcher)
        dtype = plan.variant.dtype
        forward = Forward(_as_operand(out, dtype), lse, stats)
        d_lse = None if d_lse is None else d_lse.contiguous()
        gradients = self.run_backward(plan, forward, _as_operand(d_out, dtype), d_lse, wanted)
        if plan.call is call:
            return gradients
        given = {name: getattr(call, name) for name in wanted}
        return Gradients(
            **{n: unpadded(getattr(gradients, n), x.shape[-1]).to(x.dtype) for n, x in given.items()}
        )

    def run_forward(self, plan: "Plan", trains: bool) -> Forward:
        from attnx.backends.triton.forward import run_forward

        return run_forward(plan, trains)

    def run_backward(
        self, plan: "Plan", forward: Forward, d_out: Tensor, d_lse: Tensor | None, wanted: frozenset[str]
    ) -> Gradients:
        from attnx.backends.triton.backward import Backward

        return Backward(plan).run(forward, d_out, d_lse, wanted)


@functools.cache
def launcher_for(device: torch.device) -> "Launcher":
    import triton

    from attnx.backends.triton.launch import Interpreter, Launcher

    if triton.knobs.runtime.interpret:
        return Interpreter(probe(torch.device("cpu")))
    return Launcher(probe(device), device.index)


def _precision_flag(call: Call) -> str | None:
    """The one setting that a pass reads, which must therefore keep its tapes apart."""
    return torch.backends.cuda.matmul.fp32_precision if call.query.dtype == torch.float32 else None


def _plan(call: Call, launcher: "Launcher") -> "Plan":
    from attnx.backends.triton.planning import Plan

    if launcher.device.kind == "cpu":  # the interpreter's bfloat16 arithmetic is silently wrong
        tensors = {
            n: x for n, x in call._asdict().items() if isinstance(x, Tensor) and x.dtype == torch.bfloat16
        }
        call = call._replace(**{name: x.float() for name, x in tensors.items()})  # type: ignore[arg-type]
    return Plan(_with_operands(call), launcher)


def _with_operands(call: Call) -> Call:
    dtype = call.query.dtype
    query, key, value = (
        _as_operand(call.query, dtype),
        _as_operand(call.key, dtype),
        _as_operand(call.value, dtype),
    )
    if query is call.query and key is call.key and value is call.value:
        return call
    return call._replace(query=query, key=key, value=value)


def _as_operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x`, or a copy if the kernels could not load its rows in whole vectors. Broadcasts are kept."""
    if x.dtype != dtype:
        x = x.to(dtype)
    batch, head, row, column = x.stride()
    size = x.shape[3]
    is_aligned = not ((batch | head | row) * x.itemsize | x.data_ptr()) % VECTOR_BYTES
    if column == 1 and is_aligned and not size % _HEAD_MULTIPLE and row <= MAX_ROW_STRIDE:
        return x
    copy = x.new_zeros((*x.shape[:3], size + -size % _HEAD_MULTIPLE))
    copy[..., :size] = x
    return copy
