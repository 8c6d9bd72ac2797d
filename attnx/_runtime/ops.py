"""The operators that stand for any backend in a traced graph, and their autograd.

They are pure, and route when they run, so one graph serves every length and machine. There is a forward and a
backward operator for each of the two forms in `schemas`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnx._core import flops
from attnx._core.call import Call, gradients_from
from attnx._core.dropout import draw_seeds
from attnx._core.spec import needed_gradients
from attnx._core.structure import structure_of
from attnx._runtime import operator_kernels, schemas
from attnx._runtime.schemas import gradient_bits, gradient_names
from attnx._torch import private
from attnx._torch.tensors import is_opaque
from attnx._torch.tracing import has_tangent, is_exporting, is_tracing
from attnx.backends.derivatives import needs_transforms, tracked_gradients

# torch.library.custom_op would add more to the import, and imports the compiler at its first call.
_library = torch.library.Library("attnx", "DEF")
# The outputs' strides follow the inputs'.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_BACKWARD_ARGUMENTS = "Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, Tensor stats"
# The dispatch keys of a call on plain tensors, which no mode or subclass has to see.
_PLAIN_KEYS = {
    torch.DispatchKeySet(device).add(autograd).raw_repr()
    for device, autograd in (
        (torch.DispatchKey.CPU, torch.DispatchKey.AutogradCPU),
        (torch.DispatchKey.CUDA, torch.DispatchKey.AutogradCUDA),
    )
}


class _OperatorPair:
    """Defines a forward and a backward operator that take a call in one form."""

    def __init__(
        self,
        name: str,
        arguments: str,
        pack: Callable[[Call, int], tuple[Any, ...]],
        unpack: Callable[[Sequence[Any]], Call],
    ) -> None:
        self.pack, self._unpack = pack, unpack
        _library.define(f"{name}({arguments}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
        _library.define(f"{name}_backward({_BACKWARD_ARGUMENTS}, {arguments}) -> Tensor[]", tags=_TAGS)
        self.forward = getattr(torch.ops.attnx, name).default
        self.backward = getattr(torch.ops.attnx, f"{name}_backward").default
        _library.impl(name, self._with_autograd, "Autograd", with_keyset=True)
        _library.impl(
            name, lambda *x: operator_kernels.run_forward(*self._read(x)), "CompositeExplicitAutograd"
        )
        _library.impl(name, lambda *x: operator_kernels.fake_forward(*self._read(x)), "Meta")
        _library.impl(
            f"{name}_backward",
            lambda *x: operator_kernels.run_backward(*self._read(x[5:]), *x[:5]),
            "CompositeExplicitAutograd",
        )
        _library.impl(
            f"{name}_backward", lambda *x: operator_kernels.fake_backward(*self._read(x[5:])), "Meta"
        )

    def _read(self, arguments: Sequence[Any]) -> tuple[Call, frozenset[str]]:
        return self._unpack(arguments), gradient_names(arguments[-1])

    def _with_autograd(self, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        """Track the forward. torch's register_autograd could not tell it which gradients will be needed."""
        call, wanted = self._read(arguments)
        needed = needed_gradients(call) if call.cache_seqlens is None else frozenset()
        # A tangent would be dropped without a word, and _Tracked refuses it.
        if needed or has_tangent(call):
            structure = structure_of(call)
            rest = self, keys, structure, structure.others(call), wanted | needed
            return _Tracked.apply(rest, *structure.tensors(call))
        if keys.raw_repr() in _PLAIN_KEYS:
            return operator_kernels.run_forward(call, wanted)  # spares a second trip through the dispatcher
        return self.below_autograd(keys, arguments)

    def below_autograd(self, keys: torch.DispatchKeySet, arguments: Sequence[Any]) -> Any:
        self.teach_flop_counters()
        with private.below_autograd():
            return self.forward.redispatch(private.keys_after_autograd(keys), *arguments)

    def teach_flop_counters(self) -> None:
        """Give each active counter our formulas. Registering them at the import would import Triton."""
        for counter in private.flop_counters():
            formulas = counter.flop_registry
            formulas.setdefault(self.forward.overloadpacket, self._count_forward)
            formulas.setdefault(self.backward.overloadpacket, self._count_backward)

    def _count_forward(self, *arguments: Any, **_: Any) -> int:
        return flops.forward_flops(self._unpack(arguments))

    def _count_backward(self, *arguments: Any, **_: Any) -> int:
        return flops.backward_flops(self._unpack(arguments[5:]))


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pair, keys, structure, others, wanted = ctx.rest = rest
        call = structure.join(tensors, others)
        out, lse, stats = pair.below_autograd(keys, pair.pack(call, gradient_bits(wanted)))
        ctx.save_for_backward(out, lse, stats, *tensors)
        ctx.mark_non_differentiable(stats, *(() if call.return_lse else (lse,)))
        ctx.set_materialize_grads(False)
        return out, lse, stats

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        pair, _keys, structure, others, wanted = ctx.rest
        out, lse, stats, *tensors = ctx.saved_tensors
        call = structure.join(tensors, others)
        if d_out is None:
            d_out = torch.zeros_like(out)
        if needs_transforms(d_out, d_lse):
            is_plain = not (is_tracing() or any(map(is_opaque, tensors)))
            gradients = tracked_gradients(
                operator_kernels.checked(call) if is_plain else call, d_out, d_lse, wanted
            )
        else:
            found = pair.backward(d_out, d_lse, out, lse, stats, *pair.pack(call, gradient_bits(wanted)))
            gradients = gradients_from(dict(zip(operator_kernels.in_order(wanted), found, strict=True)))
        return None, *[gradients.named(name) for name in structure.tensor_names]


_NAMED = _OperatorPair("attention", schemas.NAMED, schemas.pack_named, schemas.unpack_named)
_LISTED = _OperatorPair("listed_attention", schemas.LISTED, schemas.pack_listed, schemas.unpack_listed)
attention, attention_backward = _NAMED.forward, _NAMED.backward
listed_attention, listed_attention_backward = _LISTED.forward, _LISTED.backward

# Inductor turns randint into seeds, which a checkpoint no longer covers, and leaves this alone. The argument
# gives the shape, and is itself random so that the draws of two calls are not merged into one.
_library.define("redraw_keys(Tensor keys) -> Tensor", tags=(*_TAGS, torch.Tag.nondeterministic_seeded))
_library.impl("redraw_keys", lambda keys: draw_seeds(keys.shape, keys.device), "CompositeExplicitAutograd")
_library.impl("redraw_keys", lambda keys: keys.new_empty(keys.shape), "Meta")
redraw_keys = torch.ops.attnx.redraw_keys.default


def attend(call: Call) -> tuple[Tensor, Tensor | None]:
    """Run a call as one operator. Autograd fills in the gradients, so an exported graph trains and infers."""
    # Inductor passes no symbolic bool, so the flag gets a guard, unless there can be no second graph.
    if not is_exporting():
        call = call._replace(is_causal=True if call.is_causal else False)  # noqa: SIM210  (bool() keeps it)
    if not torch.compiler.is_dynamo_compiling():  # in inference mode, no autograd kernel would do this
        _NAMED.teach_flop_counters()
        _LISTED.teach_flop_counters()
    if schemas.fits_named(call):
        out, lse, _ = attention(*schemas.pack_named(call, 0))
    else:
        out, lse, _ = listed_attention(*schemas.pack_listed(call, 0))
    return out, lse if call.return_lse else None
