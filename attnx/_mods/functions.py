"""Every function that can be traced: the elementwise ones, indexing, and sums over short vectors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from attnx._mods import elementwise
from attnx._mods.graph import BOOL, INT32, INT64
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


def _extreme(name: str, combine: Callable[[Recorder, Any, Any], Value]) -> Callable[..., Any]:
    """torch.min or torch.max: of one vector, or of two tensors element by element."""

    def find(r: Recorder, x: Any, other: Any = None, *, dim: int | None = None) -> Any:
        if dim is not None or isinstance(other, int):
            r.refuse(f"calls {name} with a dimension or a number", f"Write .a{name}(-1) or .clamp().")
        return _reduction(combine)(r, x) if other is None else _on_each_element(combine)(r, x, other)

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


def _method_where(r: Recorder, *arguments: Any, **options: Any) -> Any:
    x, condition, *others = arguments
    return _on_each_element(elementwise.where)(r, condition, x, *others, **options)


def _cast(r: Recorder, x: Any, *targets: Any, **options: Any) -> Any:
    return _on_each_element(lambda r, element: elementwise.cast(r, element, *targets, **options))(r, x)


def _all_functions() -> dict[str, Callable[..., Any]]:
    by_names: dict[str, Callable[..., Any]] = {
        **{names: _on_each_element(function) for names, function in elementwise.BY_NAMES.items()},
        "getitem": _index,
        "embedding": _embedding,
        "where_method": _method_where,
        "to type type_as": _cast,
        "unsqueeze": lambda r, x, dim: x if _is_vector(x) else Vector(r, [r.cast(x)]),
        "squeeze": _squeeze,
        "stack": lambda r, scalars, dim=0: Vector(r, [r.cast(x) for x in scalars]),
        "sum": _sum,
        "mean": lambda r, x, dim=None: _sum(r, x) / len(elements_of(r, x)),
        "dot matmul inner": lambda r, x, other: _sum(r, r.call("mul", (x, other), {})),
        "any": _reduction(elementwise.maximum, BOOL),
        "all": _reduction(elementwise.minimum, BOOL),
        "amin": _reduction(elementwise.minimum),
        "amax": _reduction(elementwise.maximum),
        "min": _extreme("min", elementwise.minimum),
        "max": _extreme("max", elementwise.maximum),
    }
    functions = {name: function for names, function in by_names.items() for name in names.split()}
    # With a real tensor on the left, torch hands over some operators under Python's names.
    functions |= {f"__{name}__": function for name, function in functions.items()}
    return functions | {f"__i{name}__": functions[name] for name in _OPERATORS}


FUNCTIONS = _all_functions()
