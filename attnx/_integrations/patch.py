"""Sends torch.nn.functional.scaled_dot_product_attention through attnx, for the whole process."""

import collections
import contextlib
import sys
import threading
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import CausalBias

from attnx._api import sdpa
from attnx._api.jagged import takes_jagged
from attnx._core.scalars import check_flag
from attnx._integrations.torch_layout import as_torch_returns
from attnx._runtime.checks import cast_for_autocast
from attnx._torch import private
from attnx._torch.tracing import is_exporting, is_tracing

_NAME = "scaled_dot_product_attention"
# On any other device torch may have a fused kernel, where attnx has plain PyTorch alone.
_KNOWN_DEVICES = ("cpu", "cuda", "mps", "meta")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, CausalBias, type(None))

# How many eager calls were handed back to torch, by reason.
left_to_torch: collections.Counter[str] = collections.Counter()

_is_patched = False
_holders: set["_Patch"] = set()
_undo = contextlib.ExitStack()
_lock = threading.RLock()


class _Thread(threading.local):
    is_in_attnx = False


_thread = _Thread()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What attnx.patch() puts in the place of torch's function. After unpatch() it is torch's again."""
    arguments: tuple[Any, ...] = (query, key, value, attn_mask, dropout_p, is_causal)
    if not _is_patched or _thread.is_in_attnx or _needs_torch(query, key, value, attn_mask):
        return private.torch_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
    if private.may_autocast(query):  # torch chooses its kernel, and so the strides, after the cast
        arguments = (*cast_for_autocast(*arguments[:4]), dropout_p, is_causal)
    if torch.compiler.is_dynamo_compiling():
        out = sdpa.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
    else:
        _thread.is_in_attnx = True  # a plug-in backend may call torch's function
        try:
            out = sdpa.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
        finally:
            _thread.is_in_attnx = False
    return as_torch_returns(out, arguments, enable_gqa)


# TorchScript cannot compile the function above, so it gets torch's operator.
private.script_as(scaled_dot_product_attention, f"aten::{_NAME}")


def _needs_torch(*tensors: Any) -> bool:
    if is_exporting() or torch.jit.is_tracing():
        return _leave_to_torch("an exported or traced graph must run without attnx")
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES and type(tensor).__name__ != "NestedTensor":
            return _leave_to_torch(f"a {type(tensor).__name__} may have its own rule for attention")
    query = tensors[0]
    if query is None:
        return False
    if query.is_nested and not takes_jagged(*tensors):
        return _leave_to_torch("attnx takes nested tensors that are jagged in their length or their heads")
    if not query.is_cuda and query.device.type not in _KNOWN_DEVICES:
        return _leave_to_torch(f"attnx has no fused kernel for {query.device.type} devices")
    return False


def _leave_to_torch(reason: str) -> bool:
    if not is_tracing():
        left_to_torch[reason] += 1
    return True


class _Patch:
    """The context manager that patch() returns. When the last one exits, the patch is undone."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        with _lock:
            _holders.discard(self)
            if not _holders:
                unpatch()


def patch(*, aliases: bool = False) -> contextlib.AbstractContextManager[None]:
    """Route every call of torch's scaled_dot_product_attention, in every thread, from now on.

    `with attnx.patch():` undoes it at the end of the block, unless an earlier patch is still in force.
    Keep the backward of checkpointed layers inside the block, since it runs their forward again.

    Args:
        aliases: also rebind what modules have already imported with `from torch.nn.functional import ...`.
    """
    global _is_patched
    check_flag("aliases", aliases)
    with _lock:
        if not _is_patched:
            _replace(functional, _NAME, scaled_dot_product_attention)
            _mend_causal_bias()
            # That path runs nn.MultiheadAttention and the encoder layers in C++, out of the patch's reach.
            _undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            _is_patched = True
        if aliases:
            _rebind_aliases()
        _holders.add(holder := _Patch())
    return holder


def unpatch() -> None:
    """Undo every patch(). Does nothing if there is none."""
    global _is_patched
    with _lock:
        _is_patched = False
        _holders.clear()
        _undo.close()


def _replace(owner: object, name: str, replacement: object) -> None:
    previous = vars(owner)[name]

    def restore() -> None:
        if vars(owner).get(name) is replacement:  # otherwise another library has patched it since
            setattr(owner, name, previous)

    setattr(owner, name, replacement)
    _undo.callback(restore)


def _mend_causal_bias() -> None:
    """Make CausalBias recognise torch's original function too, which would otherwise read its unset data."""
    original = vars(CausalBias)["__torch_function__"].__func__

    def torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is private.torch_attention:
            function = functional.scaled_dot_product_attention
        return original(cls, function, types, args, kwargs)

    _replace(CausalBias, "__torch_function__", classmethod(torch_function))


def _rebind_aliases() -> None:
    for module_name, module in sys.modules.copy().items():
        if module_name.partition(".")[0] not in ("torch", "attnx") and isinstance(module, ModuleType):
            for name, found in vars(module).copy().items():
                if found is private.torch_attention:
                    _replace(module, name, scaled_dot_product_attention)
