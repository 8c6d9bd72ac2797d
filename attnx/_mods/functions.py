"""Every function that can be traced: the elementwise ones, indexing, and sums over short vectors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnx._mods import elementwise
from attnx._mods.graph import BOOL, FLOAT, INT32, INT64
from attnx._mods.recorder import Part, Recorder, Traced, Value, Vector
from attnx._torch.tracing import is_known

_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)


def _is_vector(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.numel() != 1
    return type(x) is Vector or type(x) is Part


def elements_of(r: Recorder, x: Any) -> Sequence[Any]:
    """The scalars of a vector, or a lone scalar."""
    if not _is_vector(x):
        return [x]
    return (Part(r, x, []) if isinstance(x, Tensor) else x).elements()


def _on_each_element(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(r: Recorder, *arguments: Any, **options: Any) -> Any:
        for x in arguments:
            if type(x) is not Value and type(x) is not int and _is_vector(x):
                break
        else:
            return function(r, *arguments, **options)
        columns = [elements_of(r, x) for x in arguments]
        size = max(len(column) for column in columns)
        if any(len(column) not in (1, size) for column in columns):
            r.refuse(f"combines vectors of {[len(x) for x in columns]} elements", "Make them equally long.")
        return Vector(r, [function(r, *[x[i % len(x)] for x in columns], **options) for i in range(size)])

    return call


def _reduction(combine: Callable[[Recorder, Any, Any], Value], kind: str | None = None) -> Callable[..., Any]:
    def reduce(r: Recorder, x: Any, dim: int | None = None, keepdim: bool = False) -> Value:
        result, *others = [r.cast(element, kind) for element in elements_of(r, x)]
        for other in others:
            result = combine(r, result, other)
        return result

    return reduce


_sum = _reduction(lambda r, x, y: r.apply("add", x, y, at_least=INT32))


def _extreme_of_vector(combine: Callable[[Recorder, Any, Any], Value]) -> Callable[..., Value]:
    """torch.amin or torch.amax, whose gradient is shared evenly among ties."""

    def reduce(r: Recorder, x: Any, dim: int | None = None, keepdim: bool = False) -> Value:
        elements = [r.cast(element) for element in elements_of(r, x)]
        extreme = _reduction(combine)(r, Vector(r, elements))
        if extreme.kind != FLOAT or len(elements) <= 2:
            return extreme
        extreme = extreme.detach()
        ties = [element == extreme for element in elements]
        zeros = [(x - extreme).where(is_tied, 0.0) for x, is_tied in zip(elements, ties, strict=True)]
        return (extreme + _sum(r, Vector(r, zeros)) / _sum(r, Vector(r, ties))).where(
            extreme.isfinite(), extreme
        )

    return reduce


def _extreme(name: str, combine: Callable[[Recorder, Any, Any], Value]) -> Callable[..., Any]:
    """torch.min or torch.max: of one vector, or of two tensors element by element."""

    def find(r: Recorder, x: Any, other: Any = None, *, dim: int | None = None) -> Any:
        if dim is not None or isinstance(other, int):
            r.refuse(f"calls {name} with a dimension or a number", f"Write .a{name}(-1) or .clamp().")
        if other is None:
            return _extreme_of_vector(combine)(r, x)
        return _on_each_element(combine)(r, x, other)

    return find


def _index(r: Recorder, tensor: Tensor, index: Any) -> Traced:
    indices = list(index) if isinstance(index, tuple | list) else [index]
    if any(x is Ellipsis or isinstance(x, slice) for x in indices):
        tensor, indices = _without_slices(tensor, indices)
    if len(indices) > tensor.dim() or is_known(tensor.numel() == 0):
        r.refuse(
            f"has {len(indices)} indices for a tensor of shape {list(tensor.shape)}",
            "Give it an element, and at most one index for each dimension.",
        )
    if any(_is_vector(x) for x in indices):
        return _on_each_element(lambda r, *own: _index(r, tensor, own))(r, *indices)
    for size, x in zip(tensor.shape, indices, strict=False):
        if (kind := r.kind_of(x)) not in (INT32, INT64):
            r.refuse(f"indexes a tensor with a {kind}", "Cast the index with .long(), or use torch.where.")
        if isinstance(x, int) and not -size <= x < size:
            r.refuse(f"has the index {x} for a dimension of size {size}", "Keep it within that size.")
    places = [r.cast(x) for x in indices]
    return r.load(tensor, places) if len(places) == tensor.dim() else Part(r, tensor, places)


def _without_slices(tensor: Tensor, indices: list[Any]) -> tuple[Tensor, list[Any]]:
    """A view whose sliced dimensions come last, and the indices for the others."""
    spelled_out: list[Any] = []
    for x in indices:
        spelled_out += [slice(None)] * (tensor.dim() + 1 - len(indices)) if x is Ellipsis else [x]
    view = tensor[tuple(x if isinstance(x, slice) else slice(None) for x in spelled_out)]
    axes = [axis for axis, x in enumerate(spelled_out) if not isinstance(x, slice)]
    return view.movedim(axes, list(range(len(axes)))), [spelled_out[axis] for axis in axes]


def _embedding(r: Recorder, index: Any, weight: Tensor, *arguments: Any, **options: Any) -> Traced:
    if any(x is not None and x is not False for name, x in options.items() if name != "norm_type"):
        r.refuse("calls an embedding with padding_idx or another option", "Index its weight instead.")
    return _index(r, weight, index)


def _squeeze(r: Recorder, x: Any, dim: int | None = None) -> Any:
    elements = elements_of(r, x)
    return elements[0] if len(elements) == 1 else x


def _unsqueeze(r: Recorder, x: Any, dim: int) -> Vector:
    if len(elements := elements_of(r, x)) > 1:
        r.refuse("calls unsqueeze on a vector, but the limit is one dimension", "Loop over its elements.")
    return Vector(r, [r.cast(elements[0])])


def _method_where(r: Recorder, *arguments: Any, **options: Any) -> Any:
    x, condition, *others = arguments
    return _on_each_element(elementwise.where)(r, condition, x, *others, **options)


def _cast(r: Recorder, x: Any, *targets: Any, **options: Any) -> Any:
    """Cast to the dtype among the arguments. A device or a flag changes nothing."""
    dtypes = [_dtype_meant_by(r, target) for target in (*targets, *options.values())]
    dtype = next((dtype for dtype in dtypes if dtype is not None), None)
    if isinstance(x, Tensor):
        return x.to(r.device, dtype)
    return _on_each_element(lambda r, element: r.cast(element, dtype))(r, x)


def _dtype_meant_by(r: Recorder, target: Any) -> Any:
    if isinstance(target, Tensor | Traced):
        return target.dtype
    if target is None or isinstance(target, torch.device | torch.memory_format | int):
        return None
    if isinstance(target, str) and not target.startswith("torch."):  # a device, and no "torch.LongTensor"
        return None
    return elementwise.dtype_from(r, target)


def _swapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda r, x, other: function(r, other, x)


def _all_functions() -> dict[str, Callable[..., Any]]:
    by_names: dict[str, Callable[..., Any]] = {
        **{names: _on_each_element(function) for names, function in elementwise.BY_NAMES.items()},
        "getitem": _index,
        "embedding": _embedding,
        "where_method": _method_where,
        "to type type_as": _cast,
        "unsqueeze": _unsqueeze,
        "squeeze": _squeeze,
        "stack": lambda r, scalars, dim=0: Vector(r, [r.cast(x) for x in scalars]),
        "sum": _sum,
        "mean": lambda r, x, dim=None, keepdim=False: _sum(r, x) / len(elements_of(r, x)),
        "dot matmul inner": lambda r, x, other: _sum(r, r.call("mul", (x, other), {})),
        "any": _reduction(elementwise.maximum, BOOL),
        "all": _reduction(elementwise.minimum, BOOL),
        "amin": _extreme_of_vector(elementwise.minimum),
        "amax": _extreme_of_vector(elementwise.maximum),
        "min": _extreme("min", elementwise.minimum),
        "max": _extreme("max", elementwise.maximum),
    }
    functions = {name: function for names, function in by_names.items() for name in names.split()}
    # With a real tensor on the left, torch hands over some operators under Python's names.
    functions |= {f"__{name}__": function for name, function in functions.items()}
    functions |= {f"__i{name}__": functions[name] for name in _OPERATORS}
    functions |= {f"__r{name}__": _swapped(functions[name]) for name in (*_OPERATORS, "div", "matmul")}
    return functions


FUNCTIONS = _all_functions()
