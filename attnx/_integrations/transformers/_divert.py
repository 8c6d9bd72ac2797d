"""Replaces methods of transformers' classes, for the models that are on attnx alone."""

import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import transformers

from attnx._integrations.transformers._name import is_set_to_attnx

Test = Callable[[Any], bool]

_STOCK_FOLDER = os.path.dirname(transformers.__file__) + os.sep
_thread = threading.local()
_takes_over: dict[type, Test] = {}  # for each class of `take_over`, whether it does so for a layer


def is_on_attnx(layer: Any, kwargs: Any = None) -> bool:
    """Whether the layer's config is set to attnx."""
    return is_set_to_attnx(getattr(layer, "config", None))


def divert(
    layer_class: Any,
    ours: Callable[..., Any],
    applies: Callable[[Any, Any], bool] = is_on_attnx,
    method: str = "forward",
) -> None:
    """Replace a method with one that runs `ours` where `applies(self, kwargs)`, and else the stock code.

    `ours` may return NotImplemented, which leaves that call to the stock code too.
    """
    stock = getattr(layer_class, method)

    @functools.wraps(stock)
    def diverted(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = ours(self, *args, **kwargs) if applies(self, kwargs) else NotImplemented
        return stock(self, *args, **kwargs) if result is NotImplemented else result

    setattr(layer_class, method, diverted)


def _is_stock(method: Any) -> bool:
    """By its file, since a wrapper may have copied its name and module."""
    return hasattr(method, "__code__") and method.__code__.co_filename.startswith(_STOCK_FOLDER)


def keeps_stock(layer_class: Any, *names: str) -> Test:
    """A test of whether a layer still has transformers' own methods of these names.

    An adapter that does their work itself would silently drop what a user has put in their place.
    """
    are_stock = all(_is_stock(getattr(layer_class, name)) for name in names)
    return _keeps(layer_class, names) if are_stock else lambda layer: False


def _keeps(layer_class: Any, names: tuple[str, ...]) -> Test:
    """A test of whether a layer's methods of these names are the ones that the class has now."""
    methods = {name: getattr(layer_class, name) for name in names}
    return lambda layer: all(getattr(type(layer), x) is methods[x] and x not in layer.__dict__ for x in names)


def _forward_attribute(module: Any) -> str:
    """The name under which an instance would hold a forward of its own. accelerate's hooks move it."""
    return "_old_forward" if "_old_forward" in module.__dict__ else "forward"


def rebind_forward(module: Any) -> str | None:
    """Point an instance's forward at its class's, if it bound that before it was adapted.

    Returns the attribute's name if the instance holds some other forward.
    """
    name = _forward_attribute(module)
    if name not in vars(module):
        return None
    held = vars(module)[name]
    method: Callable[..., Any] | None = type(module).forward
    while method is not None:
        if getattr(held, "__func__", None) is method and held.__self__ is module:
            vars(module)[name] = type(module).forward.__get__(module)
            return None
        method = getattr(method, "__wrapped__", None)
    return name


def take_over(layer_class: Any, ours: Callable[..., Any], *skipped: str) -> None:
    """Run `ours` as the forward of layers on attnx, unless that or a `skipped` method is a user's."""
    has_stock_forward, keeps_methods = _is_stock(layer_class.forward), keeps_stock(layer_class, *skipped)

    def applies(layer: Any, kwargs: Any = None) -> bool:
        return has_stock_forward and is_on_attnx(layer) and keeps_methods(layer)

    divert(layer_class, ours, applies)
    diverted = layer_class.forward

    def is_sure(layer: Any) -> bool:
        held = layer.__dict__.get(_forward_attribute(layer))
        forward = type(layer).forward if held is None else getattr(held, "__func__", None)
        return forward is diverted and applies(layer)

    _takes_over[layer_class] = is_sure


def is_taken_over(layer: Any) -> bool | None:
    """Whether a call of the layer goes straight to an adapter's forward. None if its class has none."""
    tests = [_takes_over[base] for base in type(layer).__mro__ if base in _takes_over]
    return tests[0](layer) if tests else None


def divert_in_forward(encoder: Any, path: tuple[str, str], methods: Mapping[str, Callable[..., Any]]) -> None:
    """Divert the methods with which an encoder prepares masks or biases, in forms that only adapters read.

    So they are diverted only within its forward, and only if the attention at `path` in each of its layers
    has been taken over.
    """
    stock = encoder.forward
    are_stock = all(_is_stock(getattr(encoder, name)) for name in ("forward", *methods))
    for name, ours in methods.items():
        divert(encoder, ours, lambda self, kwargs: getattr(_thread, "encoder", None) is self, name)
    keeps_methods = _keeps(encoder, tuple(methods))

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (are_stock and is_on_attnx(self) and keeps_methods(self)):
            return stock(self, *args, **kwargs)
        layers = [getattr(getattr(x, path[0], None), path[1], None) for x in self.layer]
        _thread.encoder = self if all(is_taken_over(x) for x in layers) else None
        try:
            return stock(self, *args, **kwargs)
        finally:
            _thread.encoder = None

    encoder.forward = forward
