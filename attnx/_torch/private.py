"""Every private name of torch that attnx uses, but for the aten operators in the adapters.

A name that a release of torch lacks costs speed or one feature, and never the import or a result. Each has
either a fallback that errs on the safe side, or a stand-in that raises when it is used.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

# Whether this torch has each of the names that were looked for, by their paths below `torch`.
found: dict[str, bool] = {}


def _find(path: str, fallback: Any) -> Any:
    thing: Any = torch
    for name in path.split("."):
        thing = getattr(thing, name, None)
    found[path] = thing is not None
    return fallback if thing is None else thing


def _missing(path: str, feature: str) -> RuntimeError:
    return RuntimeError(
        f"attnx needs torch.{path} for {feature}, and torch {torch.__version__} has none. "
        "Upgrade attnx, or go back to an earlier torch."
    )


def _require(path: str, feature: str) -> Any:
    def refuse(*_: object) -> None:
        raise _missing(path, feature)

    return _find(path, refuse)


# Tracers and dispatch modes

count_dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 1)
_mode_at = _find("_C._get_dispatch_stack_at", None)
_mode_for = _find("_C._get_dispatch_mode", None)
_TRACERS = [_find(f"_C._TorchDispatchModeKey.{name}", None) for name in ("FAKE", "PROXY", "FUNCTIONAL")]
_CAN_SEE_MODES = all(found.values())
_without_dispatch_modes = _require("_C._DisableTorchDispatch", "FlopCounterMode")


# torch.jit.is_tracing is the same behind two Python calls.
is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)


def has_tracing_mode() -> bool:
    """Whether a tracer's dispatch mode is on. If torch cannot say, every call goes through the operators."""
    if not _CAN_SEE_MODES:
        return True
    return bool(count_dispatch_modes()) and any(_mode_for(key) is not None for key in _TRACERS)


def modes_from(module: str) -> list[Any]:
    """The active dispatch modes whose class that module defines."""
    modes = map(_mode_at, range(count_dispatch_modes())) if _CAN_SEE_MODES else ()
    return [mode for mode in modes if type(mode).__module__ == module]


def flop_counters() -> list[Any]:
    """Each active FlopCounterMode. Its `flop_registry` has a function for each operator that it counts."""
    counters = (getattr(mode, "counter", mode) for mode in modes_from("torch.utils.flop_counter"))
    return [x for x in counters if all(hasattr(x, name) for name in ("flop_registry", "mod_tracker"))]


@contextlib.contextmanager
def counted_as(operator: Any, flops: Callable[[], int]) -> Iterator[None]:
    """A block that the active FLOP counters see as one call of `operator`, and not as the operators in it."""
    counters = flop_counters()
    with _without_dispatch_modes() if counters else contextlib.nullcontext():
        for counter in counters:
            count = flops()
            for module in set(counter.mod_tracker.parents):
                counter.flop_counts[module][operator] += count
        yield


def constant_while_tracing(question: Function) -> Function:
    """Mark a function as torch.compiler.assume_constant_result does, without importing the compiler."""
    question._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return question


_set_strategy, _strategy, _action = _FRAME_STRATEGY = [
    _find(f"_C._dynamo.eval_frame.{name}", None)
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
]


def compiled_whole_or_not_at_all(function: Function) -> Function:
    """If torch.compile cannot trace a call as part of its caller, it leaves alone all that the call runs."""
    if None in _FRAME_STRATEGY:
        return cast(Function, lambda *arguments: torch.compiler.disable(function)(*arguments))
    _set_strategy(function.__code__, _strategy(_action.SKIP, _action.SKIP))
    return function


def has_recomputation_budget() -> bool:
    """Whether torch.compile is set to repeat operators in the backward to save memory. Yes, if in doubt."""
    config = sys.modules.get("torch._functorch.config")
    budget = getattr(config, "activation_memory_budget", 0)
    return budget < 1 or getattr(config, "aggressive_recomputation", True)


def script_as(function: Callable[..., Any], operator: str) -> None:
    """Have TorchScript, if torch still has it, compile calls of `function` to that operator."""
    register = getattr(getattr(torch.jit, "_builtins", None), "_register_builtin", None)
    if register is not None:
        register(function, operator)


# Operators

_OPERATORS = "torch.compile, torch.export and other tracers"
below_autograd: Callable[[], AbstractContextManager[None]] = _require(
    "_C._AutoDispatchBelowAutograd", _OPERATORS
)
_exclude_key = _require("_C._SetExcludeDispatchKeyGuard", "the backward of a compiled plug-in")
_AFTER_AUTOGRAD = _find("_C._after_autograd_keyset", None)


def keys_after_autograd(keys: torch.DispatchKeySet) -> torch.DispatchKeySet:
    if _AFTER_AUTOGRAD is None:
        raise _missing("_C._after_autograd_keyset", _OPERATORS)
    return keys & _AFTER_AUTOGRAD


def autograd_in_operator() -> AbstractContextManager[None]:
    """A block in which autograd works again, although the dispatcher has switched it off for a kernel."""
    return _exclude_key(torch.DispatchKey.AutogradFunctionality, False)


# Transforms. If these go unseen, torch itself raises at the first kernel.

is_transforming: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: False)
is_transformed: Callable[[Tensor], bool] = _find(
    "_C._functorch.is_functorch_wrapped_tensor", lambda _: is_transforming()
)
is_batched_gradient: Callable[[Tensor], bool] = _find(
    "_C._functorch.is_legacy_batchedtensor", lambda _: False
)
_find("autograd.forward_ad._current_level", None)
_interpreters = _find("_C._functorch.get_interpreter_stack", None)
_unwrapped = _find("_C._functorch.get_unwrapped", None)
_switch_forward_ad = _find("autograd.forward_ad._set_fwd_grad_enabled", None)
_pop_transform, _push_transform, _wrap = _TRANSFORM_STACK = [
    _find(f"_C._functorch.{name}", None)
    for name in ("pop_dynamic_layer_stack", "push_dynamic_layer_stack", "_wrap_for_grad")
]


def active_transforms() -> list[str]:
    """torch's names of the active transforms, such as "Vmap". "Unknown" if attnx cannot take them off."""
    if None in (_interpreters, _unwrapped, _switch_forward_ad):
        return ["Unknown"]
    return [interpreter.key().name for interpreter in _interpreters() or ()]


def requires_grad_within(x: Tensor) -> bool:
    """Whether `x` requires grad, or a tensor that a transform has wrapped into it."""
    return x.requires_grad or (
        is_transformed(x) and (_unwrapped is None or requires_grad_within(_unwrapped(x)))
    )


def outside_lone_jvp(function: Callable[..., dict[str, Tensor]], *groups: Iterable[Any]) -> dict[str, Tensor]:
    """`function(*groups)`, unseen by torch.func.jvp if no other transform is on. A group holds tensors."""
    if None in _TRANSFORM_STACK or active_transforms() != ["Jvp"]:
        return function(*groups)
    level, transform = _interpreters()[0].level(), _pop_transform()
    try:
        plain = [[_unwrapped(x) if x is not None and is_transformed(x) else x for x in xs] for xs in groups]
        results = function(*plain)
    finally:
        _push_transform(transform)
    return {name: _wrap(x, level) for name, x in results.items()}


def forward_ad_on() -> AbstractContextManager[Any]:
    return contextlib.nullcontext() if _switch_forward_ad is None else _switch_forward_ad(True)


def may_have_tangents() -> bool:
    """Whether any thread is inside forward_ad.dual_level()."""
    return getattr(forward_ad, "_current_level", 0) >= 0


# Autograd

# Forward-mode AD is off within an autograd.Function's forward, and in inference mode.
is_outside_function: Callable[[], bool] = _find("_C._is_fwd_grad_enabled", lambda: False)
backward_pass_number: Callable[[], int] = _require("_C._current_graph_task_id", "use_backend")
running_node: Callable[[], Any] = _find("_C._current_autograd_node", None)
CAN_HOOK_DERIVATIVES = running_node is not None and found["_C._current_graph_task_id"]
_top_hooks, _pop_hooks, _push_hooks = _HOOK_STACK = [
    _find(f"_C._autograd._{verb}_saved_tensors_default_hooks", None) for verb in ("top", "pop", "push")
]


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that serves torch.func, for tensors that it has not wrapped."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def has_saved_tensor_hooks() -> bool:
    """Whether hooks would pack what a forward saves. Yes, if in doubt."""
    return _top_hooks is None or _top_hooks(True) is not None


def saved_tensor_hooks() -> list[tuple[Any, Any]] | None:
    """Every pair of a pack and an unpack hook, innermost first. None if torch does not show them."""
    if None in _HOOK_STACK:
        return None
    hooks = []
    try:  # torch shows the innermost pair alone, so the stack is taken down and put back
        while (innermost := _top_hooks(True)) is not None:
            _pop_hooks()
            hooks.append(innermost)
    finally:
        for pair in reversed(hooks):
            _push_hooks(*pair)
    return hooks


def saved_by(node: Any, name: str) -> Any:
    """What one of torch's own autograd nodes has kept of an argument or a result."""
    if not hasattr(node, f"_saved_{name}"):
        raise _missing(f"{node.name()}._saved_{name}", "second derivatives after torch's kernels")
    return getattr(node, f"_saved_{name}")


def checkpoint_state_type() -> type | None:
    """The class in which a non-reentrant checkpoint keeps its state."""
    from torch.utils import checkpoint

    return getattr(checkpoint, "_CheckpointFrame", None)


# Tensors and devices

_is_any_autocast_on = _find("_C._is_any_autocast_enabled", lambda: True)


def may_autocast(x: object) -> bool:
    """A quick first test of whether autocast is on for this tensor's device."""
    # torch's combined probe leaves out MPS, among others.
    return _is_any_autocast_on() or not (type(x) is Tensor and (x.is_cuda or x.is_cpu))


is_zero_tensor: Callable[[Tensor], bool] = _find(
    "Tensor._is_zerotensor", lambda x: not x.is_meta and not x.data_ptr()
)
# Builds without CUDA have neither of these.
current_stream: Callable[[Any], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# Takes a shape, strides and a dtype, and skips the dispatcher, as the code that torch.compile writes does.
empty_on_current_gpu: Callable[..., Tensor] | None = _find("_C._dynamo.guards._empty_strided_cuda", None)
_precision_of = _find("_C._get_fp32_precision_getter", None)
# torch's setting for float32 matrix products. Its public attribute takes several times as long to read.
float32_precision: Callable[[], str] = (
    functools.partial(_precision_of, "cuda", "matmul")
    if _precision_of is not None
    else lambda: torch.backends.cuda.matmul.fp32_precision
)
# torch.compile's test of whether a tensor is like an example, in type, dtype, device, sizes, strides,
# requires_grad and dispatch keys. Those keys include the thread's, which every tracer and transform changes.
TensorGuards: Any = _find("_C._dynamo.guards.TensorGuards", None)


# Takes a class, a function and nested containers, and gives them with the function applied to each instance.
map_instances: Callable[..., Any] = _require("utils._pytree.tree_map_only", "models that compute with a mask")


class JaggedFacts(NamedTuple):
    ragged_axis: int
    shortest: int | None  # None where only the device knows
    longest: int | None


def jagged_facts(x: Any) -> JaggedFacts:
    if not hasattr(x, "_ragged_idx"):
        raise _missing("nested.NestedTensor._ragged_idx", "jagged tensors")
    bounds = getattr(x, "_maybe_min_seqlen", None), getattr(x, "_maybe_max_seqlen", None)
    return JaggedFacts(x._ragged_idx, *bounds)


# torch's own attention

torch_attention: Callable[..., Tensor] = _find(
    "_C._nn.scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention
)
# Takes torch_attention's arguments, and gives the number of the SDPBackend that it would use.
torch_attention_choice: Callable[..., int] | None = _find("_fused_sdp_choice", None)


# What torch.ops holds.
OPERATOR_TYPES = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))
