"""Checks of the arguments that all three public calls share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnx._core.call import Call
from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._core.options import OPTIONS, PER_HEAD_OPTIONS, Option
from attnx._core.scalars import MAX_LENGTH, default_scale
from attnx._torch.tracing import is_known
from attnx.backends.math import FLOAT_DTYPES

INTEGER_DTYPES = (torch.int32, torch.int64)
_SCALAR_CHECKS = tuple((name, option.check) for name, option in OPTIONS.items() if option.check)


def check_scalars(raw: Call) -> Call:
    """The call with its lengths and every argument that is no tensor checked, and defaults filled in.

    A graph's operator checks again when it runs, since a guard while tracing would narrow the lengths.
    """
    for side, length in (("queries", raw.query.shape[-2]), ("keys", raw.key_capacity)):
        if is_known(length > MAX_LENGTH):
            raise InvalidInputError(
                f"The call spans {length} {side}, but the limit is {MAX_LENGTH}. Check which dimension holds "
                "the length, or shorten the sequence."
            )
    checked = {name: check(name, getattr(raw, name)) for name, check in _SCALAR_CHECKS}
    if checked["scale"] is None:
        checked["scale"] = default_scale(raw.query.shape[-1])
    return raw._replace(**checked)


def without_idle_causality(call: Call) -> Call:
    """Drop is_causal from a dense decoding step, which sees every key, so that any kernel will do."""
    offset = call.q_offset
    if offset is None or isinstance(offset, Tensor) or call.cu_seqlens_q is not None:
        return call
    sees_all = is_known(call.query.shape[-2] == 1) and is_known(offset >= call.key.shape[-2] - 1)
    return call._replace(is_causal=False) if sees_all else call


def is_sharded(x: Any) -> bool:
    """Whether `x` is a DTensor, whose module is slow to import."""
    return isinstance(x, Tensor) and type(x) is not Tensor and hasattr(x, "device_mesh")


def check_unsharded(call: Call) -> None:
    for name, x in (
        *zip(Call._fields, call, strict=True),
        *(("A captured tensor", x) for x in call.captures.values()),
    ):
        if is_sharded(x):
            raise UnsupportedError(
                f"{name} is a DTensor, which only scaled_dot_product_attention takes, and only with a "
                "DTensor query. Pass .full_tensor() or, if each rank holds whole sequences, .to_local()."
            )


def check_tensor(name: str, tensor: Any, query: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    """Check that `tensor` is a plain tensor on the query's device, of one of `dtypes`."""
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
            f"{name} has dtype {tensor.dtype}, but must be {accepted}. {_dtype_remedy(name, tensor, dtypes)}"
        )


def _dtype_remedy(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> str:
    """The advice to give for a tensor of the wrong dtype.

    A plain cast between a mask of ones and an additive one would silently hide the wrong keys, or none.
    """
    if name not in ("attn_mask", "bias"):
        return "Cast it with .to()."
    if not tensor.is_floating_point():
        return "If 1 marks a visible key, as in a tokenizer's mask, pass its .bool() as attn_mask."
    if torch.float32 in dtypes:
        return "It is added to the scores: cast it with .float()."
    return "If it is added to the scores, with 0 for a visible key, pass `mask == 0`."


def check_operands(query: Any, key: Any, value: Any, other_key_dtypes: Sequence[torch.dtype] = ()) -> None:
    """Check that the dtypes, devices and head sizes of query, key and value agree."""
    check_tensor("query", query, query, FLOAT_DTYPES)
    check_tensor("key", key, query, (query.dtype, *other_key_dtypes))
    check_tensor("value", value, query, (key.dtype,))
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


def check_offsets(name: str, offsets: Any, query: Tensor) -> None:
    check_tensor(name, offsets, query, INTEGER_DTYPES)
    if offsets.dim() != 1 or is_known(offsets.shape[0] < 2):
        raise InvalidInputError(
            f"{name} has shape {list(offsets.shape)}, but must be [sequences + 1], as in [0, 3, 8]."
        )


def check_offset_pair(cu_seqlens_q: Any, cu_seqlens_k: Any, query: Tensor) -> None:
    check_offsets("cu_seqlens_q", cu_seqlens_q, query)
    check_offsets("cu_seqlens_k", cu_seqlens_k, query)
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise InvalidInputError(
            f"cu_seqlens_q has {cu_seqlens_q.shape[0]} offsets and cu_seqlens_k {cu_seqlens_k.shape[0]}, but "
            "both must have one more than there are sequences."
        )


def has_shape(tensor: Tensor, *accepted: Sequence[int]) -> bool:
    return any(tensor.dim() == len(shape) and tuple(tensor.shape) == tuple(shape) for shape in accepted)


def check_head_terms(call: Call, batch: Sequence[int], heads: int) -> None:
    """Check the options that hold a number or a row for each head."""
    for option in PER_HEAD_OPTIONS:
        if (tensor := getattr(call, option.name)) is not None:
            check_tensor(option.name, tensor, call.query, FLOAT_DTYPES)
            _check_per_head_shape(option, tensor, batch, heads)


def _check_per_head_shape(option: Option, tensor: Tensor, batch: Sequence[int], heads: int) -> None:
    if option.axes == "HR":
        if tensor.dim() == 2 and tensor.shape[0] == heads and tensor.shape[1] % 2 == 1:
            return
        accepted = f"[H, 2R + 1] with H = {heads}"
    elif option.axes == "BH":
        if has_shape(tensor, (heads,), (1, heads), (*batch, heads)):
            return
        accepted = f"[H] = {[heads]} or [B, H] = {[*batch, heads]}"
    elif has_shape(tensor, (heads,)):
        return
    else:
        accepted = f"[H] = {[heads]}"
    advice = option.advice.format(heads=heads)
    problem = f"{option.name} has shape {list(tensor.shape)}, but must be {accepted}."
    raise InvalidInputError(f"{problem} {advice}".rstrip())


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
