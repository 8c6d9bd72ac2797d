"""Stand-ins for a function's arguments, which write down what is done with them.

The function runs on them in every call. That takes a few microseconds for each operation, and nothing that
it reads can be stale.
"""

import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._core.mods import MOST_CAPTURES
from attnx._mods.graph import BOOL, FLOAT, INT32, INT64
from attnx._torch.private import OPERATOR_TYPES
from attnx._torch.tensors import in_memory
from attnx._torch.tracing import is_symbolic

MOST_ELEMENTS = 256  # of a vector, whose every element becomes nodes of its own

TYPE_OF = {
    torch.bool: BOOL,
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32), INT32),
    torch.int64: INT64,
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), FLOAT),
}
DTYPE_OF = {BOOL: torch.bool, INT32: torch.int32, INT64: torch.int64, FLOAT: torch.float32}
_RANK = {BOOL: 0, INT32: 1, INT64: 2, FLOAT: 3}
# torch.export may hand over Python's own operator for a tensor's.
_PYTHONS_OWN = {
    x: name for name, x in vars(operator).items() if name.startswith("__") and isinstance(x, type(len))
}
_FOREIGN_OPERATORS = {"approx.tanh": "tanh"}  # attn-gym's, which is also inside an autograd.Function


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.recorder.call(name, (self, *others), {})


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: self.recorder.call(name, (other, self), {})


class Traced:
    """What a traced function takes for a tensor."""

    recorder: "Recorder"
    kind: str
    shape: torch.Size
    __array_ufunc__ = None  # so that a NumPy number leaves an operator to us
    __hash__ = object.__hash__

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("truediv"), _reflected("truediv")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __divmod__, __rdivmod__ = _operator("divmod"), _reflected("divmod")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __xor__, __rxor__ = _operator("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _operator("lshift"), _reflected("lshift")
    __rshift__, __rrshift__ = _operator("rshift"), _reflected("rshift")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __pos__ = _operator("neg"), _operator("pos")
    __abs__, __invert__ = _operator("abs"), _operator("invert")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        recorder = recorder_among([*arguments, *options.values()])
        assert recorder is not None
        if isinstance(function, OPERATOR_TYPES):
            return recorder.call_operator(str(function), arguments, options)
        name = "where_method" if function is Tensor.where else _PYTHONS_OWN.get(function)
        return recorder.call(name or function.__name__, arguments, options)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        name = "where_method" if name == "where" else name  # whose condition comes second
        return lambda *arguments, **options: self.recorder.call(name, (self, *arguments), options)

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    @property
    def dtype(self) -> torch.dtype:
        return self.recorder.float_dtype if self.kind == FLOAT else DTYPE_OF[self.kind]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __bool__(self) -> NoReturn:
        self.recorder.refuse(
            "branches on a tensor's value, as `if`, `and`, `or`, `not`, `min`, `max` and `a < b < c` do",
            "Write torch.where(condition, a, b), &, |, ~, torch.minimum or torch.maximum.",
        )

    def __index__(self) -> NoReturn:
        self.recorder.refuse(
            "takes a tensor as a Python number, as int(), .item(), `math` and indexing a list do",
            "Use torch's functions and .float() or .int(), and make a list or an array a tensor first.",
        )

    __int__ = __float__ = item = __index__


def recorder_among(arguments: Sequence[Any]) -> "Recorder | None":
    for x in arguments:
        if isinstance(x, Traced):
            return x.recorder
        if isinstance(x, tuple | list) and (found := recorder_among(x)) is not None:
            return found
    return None


class Value(Traced):
    """A scalar: the node at `place`."""

    shape = torch.Size()

    def __init__(self, recorder: "Recorder", place: int, kind: str) -> None:
        self.recorder, self.place, self.kind = recorder, place, kind


class Vector(Traced):
    """A few scalars along one dimension."""

    def __init__(self, recorder: "Recorder", scalars: Sequence[Value]) -> None:
        self.recorder, self.scalars = recorder, scalars
        self.kind, self.shape = recorder.common_kind(scalars), torch.Size([len(scalars)])

    def elements(self) -> Sequence[Value]:
        return self.scalars

    def __getitem__(self, index: Any) -> Traced:
        if isinstance(index, slice):
            return Vector(self.recorder, self.scalars[index])
        if not isinstance(index, int):
            self.recorder.refuse(
                "indexes a vector that it has computed, but not with a Python int or a slice",
                "Index first and compute after, as in x[i, h] * 2 for (x[i] * 2)[h].",
            )
        return self.scalars[index]


class Part(Traced):
    """A captured tensor of which only the first dimensions have been indexed."""

    def __init__(self, recorder: "Recorder", tensor: Tensor, indices: Sequence[Value]) -> None:
        self.recorder, self.tensor, self.indices = recorder, tensor, indices
        self.kind, self.shape = recorder.kind_of(tensor), tensor.shape[len(indices) :]

    def elements(self) -> Sequence[Value]:
        recorder = self.recorder
        if len(self.shape) != 1 or not 0 < self.shape[0] <= MOST_ELEMENTS:
            recorder.refuse(
                f"computes with a tensor of shape {list(self.shape)}, but the limit is one dimension of "
                f"{MOST_ELEMENTS} elements",
                "The function sees one pair at a time, so index the tensor down to that, as in x[h, q_idx].",
            )
        return [
            recorder.load(self.tensor, [*self.indices, recorder.constant(i)]) for i in range(self.shape[0])
        ]

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        if len(self.shape) == 1 and type(index) is int and index >= self.shape[0]:
            raise IndexError(index)  # ends an unpacking
        return self.recorder.call("getitem", (self.tensor, (*self.indices, *indices)), {})


class Recorder:
    """The graph so far, and the tensors and numbers that it reads.

    `functions` are those of torch that can be traced, by name. Each takes the recorder first.
    """

    most_nodes = 4096

    def __init__(
        self,
        device: torch.device,
        functions: Mapping[str, Callable[..., Any]],
        float_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.device, self._functions, self.float_dtype = device, functions, float_dtype
        self.subject = ""  # the argument that is being traced
        self.words: list[str] = []
        self.tensors: list[Tensor] = []
        self.integers: list[Any] = []
        self.floats: list[float] = []
        self._known: dict[str, Value] = {}
        self._given: list[Tensor] = []
        self._first_own = 0
        self.passes_gradients = False

    def begin(self, subject: str) -> None:
        """Start on a function. Only what a score function reads gets a gradient."""
        self.subject, self._first_own = subject, len(self.tensors)
        self.passes_gradients = subject == "score_mod" and torch.is_grad_enabled()

    def refuse(self, problem: str, remedy: str) -> NoReturn:
        raise InvalidInputError(f"{self.subject} {problem}. {remedy}")

    def call(self, name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if (function := self._functions.get(name)) is None:
            self.refuse(
                f"calls {name}, which attnx cannot trace",
                "Write it with elementwise operations that return a new tensor, or compute it beforehand "
                "into a tensor, and index that.",
            )
        if self.passes_gradients and not torch.is_grad_enabled():
            self.refuse(
                f"calls {name} under torch.no_grad or in an autograd.Function, whose backward is lost",
                "Write it with plain operations, and .detach() what should pass no gradient.",
            )
        return function(self, *arguments, **options)

    def call_operator(self, qualified: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Call one of torch.ops, such as "aten.exp.default"."""
        space, name = qualified.split(".")[:2]
        if (known := _FOREIGN_OPERATORS.get(f"{space}.{name}")) is not None:
            return self._functions[known](self, *arguments)
        return self.call(name if space == "aten" else qualified, arguments, options)

    def node(self, operation: str, kind: str, *arguments: Any) -> Value:
        listed = ",".join([str(x.place if type(x) is Value else x) for x in arguments])
        if (known := self._known.get(word := f"{operation}:{kind}:{listed}")) is not None:
            return known
        if len(self.words) >= self.most_nodes:
            raise UnsupportedError(
                f"{self.subject} takes more than {self.most_nodes} operations. Compute a part of it "
                "beforehand into a tensor, and index that."
            )
        self._known[word] = value = Value(self, len(self.words), kind)
        self.words.append(word)
        return value

    def constant(self, number: bool | float) -> Value:
        """A number that is part of the graph."""
        if isinstance(number, float):
            return self.node("constant", FLOAT, number)
        return self.node("constant", BOOL if isinstance(number, bool) else INT32, int(number))

    def number(self, number: Any, kind: str) -> Value:
        """A Python number, which kernels get when they run."""
        if kind == BOOL:
            return self.constant(bool(number))
        if kind == FLOAT and is_symbolic(number):  # an operator's floats would fix its value in the graph
            if (own := self.kind_of(number)) != FLOAT:
                return self.node("cast", kind, self.number(number, own))
            return self.load(torch.ones((), dtype=self.float_dtype, device=self.device) * number, [])
        if kind == FLOAT:
            self.floats.append(float(number))
            return self.node("real", kind, len(self.floats) - 1)
        self.integers.append(
            number if type(number) is int or isinstance(number, torch.SymInt) else int(number)
        )
        return self.node("integer", kind, len(self.integers) - 1)

    def kind_of(self, x: Any) -> str:
        """The narrowest type that holds a scalar."""
        if type(x) is Value:
            return x.kind
        if type(x) is int and -(2**31) <= x < 2**31:  # the usual case, ahead of the slower tests
            return INT32
        if isinstance(x, Tensor):
            return self._kind_of_dtype(x.dtype)
        if isinstance(x, bool | torch.SymBool):
            return BOOL
        if isinstance(x, float | torch.SymFloat):
            return FLOAT
        if not isinstance(x, int | torch.SymInt):
            if not isinstance(x, numbers.Real):  # which NumPy's numbers are
                shown = type(x).__name__ if isinstance(x, Traced) else repr(x)
                self.refuse(f"has {shown} where a scalar belongs", "Use a number, or a tensor of one.")
            return self.kind_of(int(x)) if isinstance(x, numbers.Integral) else FLOAT
        if -(2**31) <= x < 2**31:
            return INT32
        if not -(2**63) <= x < 2**63:
            self.refuse(f"uses the integer {x}, which does not fit 64 bits", "Make it a float.")
        return INT64

    def _kind_of_dtype(self, dtype: torch.dtype) -> str:
        if dtype not in TYPE_OF:
            self.refuse(f"uses {dtype}", "Cast to bool, a signed integer, or a float of at least 16 bits.")
        return TYPE_OF[dtype]

    def common_kind(self, scalars: Sequence[Any], at_least: str = BOOL) -> str:
        for x in scalars:
            if _RANK[kind := self.kind_of(x)] > _RANK[at_least]:
                at_least = kind
        return at_least

    def cast(self, x: Any, kind: str | torch.dtype | None = None) -> Value:
        """Any scalar as a node, of this type or else of its own."""
        if isinstance(kind, torch.dtype):
            kind = self._kind_of_dtype(kind)
        if type(x) is not Value:
            own = self.kind_of(x)
            if type(x) is int or not isinstance(x, Tensor):
                x = self.number(x, kind if kind and _RANK[kind] > _RANK[own] else own)
            elif x.device != self.device and x.is_cpu and x.dim() == 0:  # torch takes this as a number
                is_read_now = not (x.requires_grad or is_dynamo_compiling())
                x = self.number(x.item(), own) if is_read_now else self.load(x.to(self.device), [])
            else:
                x = self.load(x, [self.constant(0)] * x.dim())
        elif x.recorder is not self:
            self.refuse("uses an argument that it was given in an earlier call", "Keep none of them.")
        return x if kind is None or x.kind == kind else self.node("cast", kind, x)

    def apply(self, operation: str, *scalars: Any, at_least: str = BOOL, gives: str | None = None) -> Value:
        """An operation on scalars, which are first brought to one type."""
        kind = self.common_kind(scalars, at_least)
        return self.node(operation, gives or kind, *[self.cast(x, kind) for x in scalars])

    def capture(self, tensor: Tensor) -> int:
        """The tensor's place among the captured ones."""
        for place in range(self._first_own, len(self._given)):
            if self._given[place] is tensor:
                return place
        if tensor.device != self.device:
            self.refuse(
                f"reads a {list(tensor.shape)} tensor on {tensor.device}, but query is on {self.device}",
                "Move it with .to(query.device).",
            )
        if tensor.layout != torch.strided or tensor.is_nested:
            self.refuse("reads a sparse or nested tensor", "Make it dense.")
        if len(self.tensors) == MOST_CAPTURES:
            self.refuse(f"reads more than {MOST_CAPTURES} tensors", "Stack some, and index the stack.")
        self._given.append(tensor)
        if tensor.requires_grad and self.subject != "score_mod":
            tensor = tensor.detach()
        self.tensors.append(tensor if is_dynamo_compiling() else in_memory(tensor))
        return len(self.tensors) - 1

    def load(self, tensor: Tensor, indices: Sequence[Value]) -> Value:
        return self.node("load", self._kind_of_dtype(tensor.dtype), self.capture(tensor), *indices)
