"""Says which attention layers of a model run on attnx, and which of them are given an L x S tensor."""

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from attnx._core.text import format_table
from attnx._integrations.transformers import _bytecode
from attnx._integrations.transformers._adapters import adapted, calls_attnx
from attnx._integrations.transformers._divert import is_taken_over
from attnx._integrations.transformers._model_call import needs_tensor_masks
from attnx._integrations.transformers._name import NAME
from attnx._integrations.transformers._setup import require_model
from attnx._routing import announcing

_ATTENTION_CLASS = re.compile(r"(Attention|Attn)\d*$")
_OWN_CODE = "it has attention code of its own"


class Part(NamedTuple):
    """Attention layers that differ only in their numbers."""

    name: str  # as in "encoder.layer.*.attention"
    layer_class: str
    layers: int
    is_on_attnx: bool
    runs_on: str  # the backends that its calls took, or why it is left alone
    dense: str  # its masks and biases that vary with both query and key, or "" for none


@dataclass(frozen=True)
class Report:
    """The parts of a model. Prints as a table."""

    parts: tuple[Part, ...]
    has_run: bool

    def __str__(self) -> str:
        none = "-" if self.has_run else "?"
        rows = [[x.name, x.layer_class, str(x.layers), x.runs_on, x.dense or none] for x in self.parts]
        reached = sum(x.layers for x in self.parts if x.is_on_attnx)
        lines = [
            f"{reached} of {sum(x.layers for x in self.parts)} attention layers run on attnx.",
            format_table(["part", "class", "layers", "runs on", "dense mask or bias"], rows),
        ]
        if not self.has_run:
            lines.append("Pass the model's inputs too, to see the backends and every dense tensor.")
        return "\n".join(lines)

    __repr__ = __str__


class _Seen(NamedTuple):
    """What one layer's calls were like."""

    backends: dict[str, None]
    dense: dict[str, None]


def make_report(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    require_model(model)
    layers, has_run = list(_attention_layers(model, "", [])), bool(args or kwargs)
    seen: dict[nn.Module, _Seen] = {}
    if has_run:
        watching = _watching([layer for _, layer, _ in layers], seen)
        trains = model.training and torch.is_grad_enabled()
        with watching, torch.set_grad_enabled(trains), torch.compiler.set_stance("force_eager"):
            model(*args, **kwargs)
    groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, layer, around in layers:
        obstacle = _obstacle(layer, around)
        if layer in seen and seen[layer].backends:
            state = True, f"attnx: {', '.join(seen[layer].backends)}", ", ".join(seen[layer].dense)
        elif obstacle or layer in seen:
            state = False, f"left alone: {obstacle or 'it ran its own code for these inputs'}", ""
        else:
            state = True, "attnx, but did not run" if has_run else "attnx", _expected_dense(layer, around)
        groups[(re.sub(r"\b\d+\b", "*", name), type(layer).__name__, *state)].append(name)
    parts = (
        Part(pattern if len(names) > 1 else names[0], layer_class, len(names), *state)
        for (pattern, layer_class, *state), names in groups.items()
    )
    return Report(tuple(parts), has_run)


def _attention_layers(
    module: nn.Module, name: str, around: list[nn.Module]
) -> Iterator[tuple[str, nn.Module, list[nn.Module]]]:
    """The innermost attention layers, each with its name and the modules around it."""
    inner = [
        found
        for part, child in module.named_children()
        for found in _attention_layers(child, f"{name}.{part}".lstrip("."), [*around, module])
    ]
    if calls_attnx(type(module)) or (not inner and _ATTENTION_CLASS.search(type(module).__name__)):
        yield name, module, around
    yield from inner


def _obstacle(layer: nn.Module, around: list[nn.Module]) -> str:
    configs = (getattr(x, "config", None) for x in (layer, *reversed(around)))
    setting = next((x._attn_implementation for x in configs if hasattr(x, "_attn_implementation")), None)  # type: ignore[union-attr]
    if setting is None or not calls_attnx(type(layer)):
        return _OWN_CODE
    if setting != NAME:
        return f'set to "{setting}"'
    return _OWN_CODE if is_taken_over(layer) is False else ""


def _expected_dense(layer: nn.Module, around: list[nn.Module]) -> str:
    """What the code shows, without running it."""
    has_bias = adapted.keys().isdisjoint(type(layer).__mro__) and _bytecode.passes_keyword(
        type(layer), "position_bias"
    )
    kinds = {"mask": any(map(needs_tensor_masks, around)), "bias": has_bias}
    return ", ".join(f"any {kind}" for kind, is_dense in kinds.items() if is_dense)


@contextlib.contextmanager
def _watching(layers: list[nn.Module], seen: dict[nn.Module, _Seen]) -> Iterator[None]:
    """Enter each layer that runs in `seen`, with the attnx calls that it makes in this thread."""
    running: list[nn.Module] = []
    thread = threading.get_ident()

    def enter(layer: nn.Module, *unused: Any) -> None:
        running.append(layer)
        seen.setdefault(layer, _Seen({}, {}))

    def leave(*unused: Any) -> None:
        running.pop()

    def record(routed: announcing.RoutedCall) -> None:
        if not running or threading.get_ident() != thread:
            return
        found = seen[running[-1]]
        found.backends[routed.backend.name] = None
        for kind, x in (("mask", routed.call.attn_mask), ("bias", routed.call.bias)):
            if x is not None and x.shape[2] > 1 and x.shape[3] > 1 and x.stride(2):
                found.dense[f"{kind} {list(x.shape)}"] = None

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(enter))
            stack.enter_context(layer.register_forward_hook(leave))
        announcing.observers.append(record)
        stack.callback(announcing.observers.remove, record)
        yield
