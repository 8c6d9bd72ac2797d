"""torch's elementwise functions on scalars, in the graph's operations.

Each has torch's arguments after the recorder, and torch's gradient at its corners.

Cast a caller's number before comparing a Value with it: see attnx._mods.dynamo for what goes wrong otherwise.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnx._mods.graph import BOOL, FLOAT, INT32
from attnx._mods.recorder import Recorder, Value

_HIGHEST_WRITTEN_OUT_POWER = 8
_PYTHON_TYPES = ((bool, torch.bool), (int, torch.int64), (float, torch.float64))


def _of_floats(operation: str) -> Callable[..., Value]:
    return lambda r, x: r.apply(operation, x, at_least=FLOAT)


def _of_numbers(operation: str) -> Callable[..., Value]:
    return lambda r, *scalars: r.apply(operation, *scalars, at_least=INT32)


def _comparison(operation: str, is_swapped: bool = False) -> Callable[..., Value]:
    def compare(r: Recorder, x: Any, other: Any) -> Value:
        return r.apply(operation, *((other, x) if is_swapped else (x, other)), at_least=INT32, gives=BOOL)

    return compare


def _bitwise(operation: str, at_least: str = BOOL) -> Callable[..., Value]:
    def combine(r: Recorder, *scalars: Any) -> Value:
        if r.common_kind(scalars) == FLOAT:
            r.refuse(
                f"applies the bitwise {operation!r} to a float",
                "Put each comparison in parentheses, as in (a < b) & (c < d).",
            )
        return r.apply(operation, *scalars, at_least=at_least)

    return combine


def _logical(operation: str) -> Callable[..., Value]:
    return lambda r, *scalars: r.node(operation, BOOL, *[r.cast(x, BOOL) for x in scalars])


def _on_bools_too(operation: str, on_bools: str) -> Callable[..., Value]:
    return lambda r, x, other: r.apply(on_bools if r.common_kind((x, other)) == BOOL else operation, x, other)


_plus, _times = _on_bools_too("add", "or"), _on_bools_too("mul", "and")
minimum, maximum = _on_bools_too("minimum", "and"), _on_bools_too("maximum", "or")


def _add(r: Recorder, x: Any, other: Any, *, alpha: Any = None) -> Value:
    return _plus(r, x, other if alpha is None else _times(r, other, alpha))


def _sub(r: Recorder, x: Any, other: Any, *, alpha: Any = None) -> Value:
    return r.apply("sub", x, other if alpha is None else _times(r, other, alpha), at_least=INT32)


def where(r: Recorder, condition: Any, input: Any, other: Any) -> Value:
    kind = r.common_kind((input, other))
    return r.node("where", kind, r.cast(condition, BOOL), r.cast(input, kind), r.cast(other, kind))


def _differ_in_sign(rest: Value, divisor: Value) -> Value:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def _floor_divide_floats(r: Recorder, x: Value, divisor: Value) -> Value:
    """As in torch, 1.0 // 0.1 is 9, although their quotient is rounded to 10."""
    rest = r.apply("fmod", x, divisor)
    quotient = _round(r, (x - rest) / divisor) - _differ_in_sign(rest, divisor)
    return where(r, divisor == 0, x / divisor, quotient)


def _floor_divide(r: Recorder, x: Any, other: Any) -> Value:
    kind, is_number = r.common_kind((x, other), INT32), not isinstance(other, Value | Tensor)
    if kind == FLOAT:
        return _floor_divide_floats(r, r.cast(x, kind).detach(), r.cast(other, kind).detach())
    if is_number and other == 0:
        r.refuse("divides an integer by 0", "Check the divisor.")
    is_quick = is_number and kind == INT32 and other > 0
    return r.apply("floor_divide_positive" if is_quick else "floor_divide", x, other, at_least=INT32)


def _truncating_divide(r: Recorder, x: Any, other: Any) -> Value:
    if r.common_kind((x, other)) == FLOAT:
        return _trunc(r, r.apply("div", x, other))
    floor = _floor_divide(r, x, other)
    return where(r, (floor < 0) & (floor * other != r.cast(x)), floor + 1, floor)


def _divide(r: Recorder, x: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return r.apply("div", x, other, at_least=FLOAT)
    if rounding_mode not in ("floor", "trunc"):
        r.refuse(f"divides with rounding_mode={rounding_mode!r}", "Use None, 'floor' or 'trunc'.")
    return (_floor_divide if rounding_mode == "floor" else _truncating_divide)(r, x, other)


def _remainder(r: Recorder, x: Any, other: Any) -> Value:
    if r.common_kind((x, other)) != FLOAT:
        return x - _floor_divide(r, x, other) * other
    other = r.cast(other, FLOAT)
    rest = r.apply("fmod", x, other)
    return where(r, _differ_in_sign(rest, other), rest + other, rest)


def _fmod(r: Recorder, x: Any, other: Any) -> Value:
    if r.common_kind((x, other)) == FLOAT:
        return r.apply("fmod", x, other)
    return x - _truncating_divide(r, x, other) * other


def _floor(r: Recorder, x: Value) -> Value:
    return r.node("floor", FLOAT, x) if x.kind == FLOAT else x


def _ceil(r: Recorder, x: Value) -> Value:
    return -_floor(r, -x)


def _trunc(r: Recorder, x: Value) -> Value:
    return where(r, x < 0, _ceil(r, x), _floor(r, x))


def _round(r: Recorder, x: Value) -> Value:
    """To the nearest integer, and from halfway to the even one."""
    below = _floor(r, x)
    is_odd = _floor(r, below * 0.5) * 2 != below
    return where(r, (x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


def _sign(r: Recorder, x: Value) -> Value:
    return r.cast(r.apply("sub", x > 0, x < 0, at_least=INT32), x.kind)


def _pow(r: Recorder, x: Any, exponent: Any) -> Value:
    kind = r.common_kind((x, exponent), INT32)
    is_number = isinstance(exponent, int | float)
    if is_number and abs(exponent) == 0.5:  # exact for a square, as in torch
        root = r.cast(x, FLOAT).sqrt()
        return root if exponent > 0 else 1.0 / root
    if is_number and 0 <= exponent <= _HIGHEST_WRITTEN_OUT_POWER and exponent == int(exponent):
        x = r.cast(x, kind)
        result = x if exponent else r.cast(r.constant(1), kind)
        for _ in range(int(exponent) - 1):
            result = result * x
        return result
    if kind == FLOAT:
        return r.apply("pow", x, exponent)
    if not (isinstance(x, int) and x == 2):
        r.refuse(
            f"raises an integer to a power that is no number from 0 to {_HIGHEST_WRITTEN_OUT_POWER}",
            "Make the base a float, as in 3.0 ** h.",
        )
    return r.cast(r.constant(1), kind) << exponent


def _clamp(r: Recorder, x: Any, min: Any = None, max: Any = None) -> Value:
    x = r.cast(x, r.common_kind([y for y in (x, min, max) if y is not None]))
    if min is not None:
        min = r.cast(min, x.kind)
        x = where(r, x < min, min, x) if x.kind == FLOAT else maximum(r, x, min)
    if max is not None:
        max = r.cast(max, x.kind)
        x = where(r, x > max, max, x) if x.kind == FLOAT else minimum(r, x, max)
    return x


def _gelu(r: Recorder, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _softplus(r: Recorder, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    is_linear = x * beta > r.cast(threshold, FLOAT)
    return where(r, is_linear, x, where(r, is_linear, 0.0, x * beta).exp().log1p() / beta)


def _leaky_relu(r: Recorder, x: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return where(r, x > 0, x, x * negative_slope)


def _elu(r: Recorder, x: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    return where(r, x > 0, x, where(r, x > 0, 0.0, x).expm1() * alpha)


def dtype_from(r: Recorder, given: Any) -> torch.dtype:
    for python_type, dtype in _PYTHON_TYPES:
        if given is python_type:
            return dtype
    if not isinstance(given, torch.dtype):
        r.refuse(f"casts to {given!r}", "Name a dtype, such as torch.int64.")
    return given


def _full_like(r: Recorder, x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    return r.cast(fill_value, x.dtype if dtype is None else dtype_from(r, dtype))


def _new_full(r: Recorder, x: Any, size: Any, fill_value: Any, **options: Any) -> Value:
    if tuple(size) not in ((), (1,)):
        r.refuse(f"makes a tensor of shape {list(size)}", "Make a scalar, with the size ().")
    return _full_like(r, x, fill_value, **options)


def _cast_to(dtype: torch.dtype) -> Callable[..., Value]:
    return lambda r, x: r.cast(x, dtype)


_FLOAT_OPERATIONS = ("sqrt", "exp", "exp2", "log", "log2", "log1p", "expm1", "sin", "cos", "tanh", "erf")
_CASTS = ("bool", "int", "long", "float", "double", "half", "bfloat16")

# The key holds every name under which the function arrives.
BY_NAMES: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub subtract": _sub,
    "mul multiply": _times,
    "div divide truediv true_divide": _divide,
    "floordiv floor_divide": _floor_divide,
    "mod remainder": _remainder,
    "divmod": lambda r, x, other: (_floor_divide(r, x, other), _remainder(r, x, other)),
    "fmod": _fmod,
    "pow": _pow,
    "square": lambda r, x: x * x,
    "reciprocal": lambda r, x: 1.0 / x,
    "rsqrt": lambda r, x: 1.0 / x.sqrt(),
    "neg negative": _of_numbers("neg"),
    "abs absolute": _of_numbers("abs"),
    "sign sgn": _sign,
    "minimum": minimum,
    "maximum": maximum,
    "clamp clip": _clamp,
    "clamp_min": lambda r, x, min: _clamp(r, x, min),
    "clamp_max": lambda r, x, max: _clamp(r, x, None, max),
    "floor": _floor,
    "ceil": _ceil,
    "trunc": _trunc,
    "round": _round,
    **{name: _of_floats(name) for name in _FLOAT_OPERATIONS},
    "sigmoid special_expit": _of_floats("sigmoid"),
    "log10": lambda r, x: x.log() / math.log(10),
    "relu": lambda r, x, inplace=False: where(r, x <= 0, 0, x),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda r, x, inplace=False: x * x.sigmoid(),
    "softplus": _softplus,
    "log_sigmoid logsigmoid": lambda r, x: -_softplus(r, -x),
    "lt less": _comparison("lt"),
    "le less_equal": _comparison("le"),
    "gt greater": _comparison("lt", is_swapped=True),
    "ge greater_equal": _comparison("le", is_swapped=True),
    "eq": _comparison("eq"),
    "ne not_equal": _comparison("ne"),
    "isnan": lambda r, x: r.apply("ne", x, x, at_least=INT32, gives=BOOL),
    "isinf": lambda r, x: abs(x) == math.inf,
    "isfinite": lambda r, x: abs(x) < math.inf,
    **{f"{name} bitwise_{name}": _bitwise(name) for name in ("and", "or", "xor")},
    "invert bitwise_not": _bitwise("not"),
    "lshift bitwise_left_shift": _bitwise("shift_left", INT32),
    "rshift bitwise_right_shift": _bitwise("shift_right", INT32),
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    "where": where,
    "masked_fill": lambda r, x, mask, value: where(r, mask, r.cast(value, r.kind_of(x)), x),
    "detach": lambda r, x: r.node("detach", x.kind, x),
    "pos positive clone contiguous": lambda r, x: x,
    **{name: _cast_to(getattr(torch, name)) for name in _CASTS},
    "full_like": _full_like,
    "zeros_like": lambda r, x, **options: _full_like(r, x, False, **options),
    "ones_like": lambda r, x, **options: _full_like(r, x, True, **options),
    "new_full": _new_full,
    "new_zeros": lambda r, x, size, **options: _new_full(r, x, size, False, **options),
    "new_ones": lambda r, x, size, **options: _new_full(r, x, size, True, **options),
    "new_tensor": _full_like,
}
