"""Checks of the arguments that all three public calls share."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import MAX_LENGTH, MAX_OFFSET, Call, Window
from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._torch.tracing import is_known
from attnx.backends.math import FLOAT_DTYPES

INTEGER_DTYPES = (torch.int32, torch.int64)
# No distance between a query and a key reaches this, so a wider window hides nothing more.
_WIDEST_WINDOW = 2**30
# Backends multiply and divide by the cap in float32, where one far outside this range gives NaN.
_SMALLEST_SOFTCAP, _LARGEST_SOFTCAP = 1e-30, 1e30


def check_flag(name: str, flag: Any) -> bool:
    """A symbolic flag such as `L > 1` stays so: an exported program would not notice it change."""
    if not isinstance(flag, bool | torch.SymBool):
        raise TypeError(f"{name} must be a bool, not {flag!r}.")
    return flag  # type: ignore[return-value]


def check_number(name: str, number: Any) -> float:
    if isinstance(number, Tensor) and number.dim() == 0 and not number.requires_grad:
        return float(number)
    if not isinstance(number, float | int | torch.SymFloat | numbers.Real):
        raise TypeError(f"{name} must be a number, not {number!r}.")
    return float(number)


def check_scale(scale: Any, head_size: int) -> float:
    if scale is None:
        return 1 / math.sqrt(max(operator.index(head_size), 1))
    checked = check_number("scale", scale)
    if not -math.inf < checked < math.inf:
        raise InvalidInputError(f"scale is {scale}, but must be finite. Pass None for 1/sqrt(head size).")
    return checked


def check_dropout(dropout_p: Any) -> float:
    checked = check_number("dropout_p", dropout_p)
    if not 0 <= checked <= 1:
        raise InvalidInputError(f"dropout_p is {dropout_p}, but must lie in [0, 1]. Pass 0 for no dropout.")
    return checked


def check_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    checked = check_number("softcap", softcap)
    if not _SMALLEST_SOFTCAP <= checked <= _LARGEST_SOFTCAP:
        raise InvalidInputError(
            f"softcap is {softcap}, but must be above 0, from {_SMALLEST_SOFTCAP} to {_LARGEST_SOFTCAP}. "
            "Pass None for no cap."
        )
    return checked


def is_integer(number: Any) -> bool:
    return isinstance(number, int | torch.SymInt | numbers.Integral) and not isinstance(number, bool)


def as_integer(number: Any) -> int:
    """NumPy's integers as Python's. A symbolic one stays so."""
    return number if isinstance(number, int | torch.SymInt) else int(number)  # type: ignore[return-value]


def check_window(window: Any) -> Window | None:
    if window is None:
        return None
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not is_pair or not all(
        side is None or (is_integer(side) and not is_known(side < 0)) for side in window
    ):
        raise InvalidInputError(
            f"window is {window!r}, but must be (left, right), each an integer of at least 0. Pass None, not "
            "-1, for an open side. The last W tokens, the query's own included, are (W - 1, 0)."
        )
    left, right = (None if side is None else _window_side(side) for side in window)
    return None if left is None and right is None else (left, right)


def _window_side(side: Any) -> int:
    return _WIDEST_WINDOW if is_known(side > _WIDEST_WINDOW) else as_integer(side)


def check_offset(q_offset: Any) -> int | Tensor:
    if isinstance(q_offset, Tensor):
        return q_offset
    if not is_integer(q_offset) or is_known(q_offset < -MAX_OFFSET) or is_known(q_offset > MAX_OFFSET):
        raise InvalidInputError(
            f"q_offset is {q_offset!r}, but must be an integer within ±{MAX_OFFSET}, or a tensor [B]."
        )
    return as_integer(q_offset)


def check_longest(side: str, longest: Any) -> int:
    if not is_integer(longest) or is_known(longest < 0) or is_known(longest > MAX_LENGTH):
        raise InvalidInputError(
            f"max_seqlen_{side} is {longest!r}, but must be a Python integer from 0 to {MAX_LENGTH}. It need "
            "not be exact: the number of tokens will do."
        )
    return as_integer(longest)


def check_lengths(call: Call) -> None:
    for side, length in (("queries", call.query.shape[-2]), ("keys", call.key_capacity)):
        if is_known(length > MAX_LENGTH):
            raise InvalidInputError(
                f"The call spans {length} {side}, but the limit is {MAX_LENGTH}. Check which dimension holds "
                "the length, or split the call."
            )


def with_known_sizes(call: Call) -> Call:
    """Finish the checks that tracing left open, where a guard would have narrowed the graph's lengths."""
    check_lengths(call)
    if call.cu_seqlens_q is not None:
        check_longest("q", call.max_seqlen_q)
        check_longest("k", call.max_seqlen_k)
    if call.q_offset is not None:
        check_offset(call.q_offset)
    if call.window is not None:
        call = call._replace(window=check_window(call.window))
    return without_idle_causality(call)


def without_idle_causality(call: Call) -> Call:
    """A dense decoding step sees every key, so any kernel will do."""
    offset = call.q_offset
    if offset is None or isinstance(offset, Tensor) or call.cu_seqlens_q is not None:
        return call
    sees_all = is_known(call.query.shape[-2] == 1) and is_known(offset >= call.key.shape[-2] - 1)
    return call._replace(is_causal=False) if sees_all else call


def is_sharded(x: Any) -> bool:
    """Whether `x` is a DTensor, whose module is slow to import."""
    return isinstance(x, Tensor) and type(x) is not Tensor and hasattr(x, "device_mesh")


def check_unsharded(call: Call) -> None:
    for name, x in zip(Call._fields, call, strict=True):
        if is_sharded(x):
            raise UnsupportedError(
                f"{name} is a DTensor, which only scaled_dot_product_attention takes, and only with a "
                "DTensor query. Pass each rank's shard, from .to_local()."
            )


def check_tensor(name: str, tensor: Any, query: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    """`tensor` is a plain tensor on the query's device, of one of `dtypes`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidInputError(f"{name} is sparse or nested, but must be a dense tensor here.")
    if tensor.device != query.device:
        raise InvalidInputError(
            f"{name} is on {tensor.device}, but query is on {query.device}. Move it with .to(query.device)."
        )
    if tensor.dtype not in dtypes:
        accepted = " or ".join([str(dtype) for dtype in dict.fromkeys(dtypes)])
        raise InvalidInputError(
            f"{name} has dtype {tensor.dtype}, but must be {accepted}. Cast it with .to()."
        )


def check_operands(query: Any, key: Any, value: Any) -> None:
    """Dtypes, devices and head sizes agree, and there is a value for each key."""
    check_tensor("query", query, query, FLOAT_DTYPES)
    check_tensor("key", key, query, (query.dtype,))
    check_tensor("value", value, query, (query.dtype,))
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() < 2:
            raise InvalidInputError(
                f"{name} has shape {list(tensor.shape)}, but needs at least two dimensions."
            )
    if key.shape[-1] != query.shape[-1]:
        raise InvalidInputError(
            f"query has head size {query.shape[-1]} and key {key.shape[-1]}, but they must be equal. "
            "Only value may have another."
        )


def check_head_groups(heads: int, kv_heads: int) -> None:
    if kv_heads != heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise InvalidInputError(
            f"query has {heads} heads, which is no multiple of the {kv_heads} heads of key or value. "
            "Check which dimension holds the heads."
        )


def has_shape(tensor: Tensor, *accepted: Sequence[int]) -> bool:
    return any(tensor.dim() == len(shape) and tuple(tensor.shape) == tuple(shape) for shape in accepted)


def check_head_terms(call: Call, batch: Sequence[int], heads: int) -> None:
    """The options that hold a value or a row for each head."""
    if (table := call.relative_bias) is not None:
        check_tensor("relative_bias", table, call.query, FLOAT_DTYPES)
        if table.dim() != 2 or table.shape[0] != heads or table.shape[1] % 2 == 0:
            raise InvalidInputError(
                f"relative_bias has shape {list(table.shape)}, but must be [H, 2R + 1] with H = {heads}: one "
                "value for each distance from -R to R. attnx.t5_relative_bias makes one from T5's table."
            )
    if (slopes := call.alibi_slopes) is not None:
        check_tensor("alibi_slopes", slopes, call.query, FLOAT_DTYPES)
        if not has_shape(slopes, (heads,), (1, heads), (*batch, heads)):
            raise InvalidInputError(
                f"alibi_slopes has shape {list(slopes.shape)}, but must be [H] = {[heads]} or "
                f"[B, H] = {[*batch, heads]}. attnx.alibi_slopes({heads}) gives the standard ones."
            )
    if (sinks := call.sinks) is not None:
        check_tensor("sinks", sinks, call.query, FLOAT_DTYPES)
        if not has_shape(sinks, (heads,)):
            raise InvalidInputError(
                f"sinks has shape {list(sinks.shape)}, but must be [H] = {[heads]}: one logit per query head."
            )


def with_sequence_terms(call: Call) -> Call:
    """A packed or cached call with its per-head options checked, and slopes [1, H] taken as [H]."""
    check_head_terms(call, (call.sequences,), call.query.shape[1])
    return with_shared_slopes(call)


def with_shared_slopes(call: Call) -> Call:
    slopes = call.alibi_slopes
    is_shared = slopes is not None and slopes.dim() == 2 and slopes.shape[0] == 1
    return call._replace(alibi_slopes=slopes[0]) if slopes is not None and is_shared else call


def cast_for_autocast(query: Any, *others: Any) -> tuple[Any, ...]:
    """The tensors as torch's own attention receives them under autocast, which leaves float64 alone."""
    tensors = (query, *others)
    kind = query.device.type if isinstance(query, Tensor) else "meta"
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(
        [
            x.to(dtype) if isinstance(x, Tensor) and x.dtype != dtype and x.dtype in FLOAT_DTYPES[:3] else x
            for x in tensors
        ]
    )
