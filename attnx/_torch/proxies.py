"""Lets torch.fx.symbolic_trace record a public function as one node, as it does torch's own."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch.fx import Proxy

Function = TypeVar("Function", bound=Callable[..., Any])


def fx_leaf(function: Function) -> Function:
    """Have a recorded graph's code call `function` by its public name, so that saved graphs load."""
    function.__module__ = "attnx"
    return function


def has_proxy(*arguments: object) -> bool:
    return any(isinstance(x, Proxy) for x in arguments)


def record_call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Add a call of `function` to the graph of the proxies among `arguments`, which go by their names."""
    parameters = inspect.signature(function).parameters
    given = {name: arguments[name] for name, x in parameters.items() if arguments[name] is not x.default}
    proxy = next(x for x in given.values() if isinstance(x, Proxy))
    return proxy.tracer.create_proxy("call_function", function, (), given)
