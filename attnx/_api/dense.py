"""The general path of scaled_dot_product_attention: from the user's arguments to a backend's, and back."""

from typing import Any

from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.errors import InvalidInputError
from attnx._core.scalars import check_flag
from attnx._runtime import checks
from attnx._runtime.dispatch import dispatch
from attnx._runtime.rearranging import rearrange
from attnx._runtime.shapes import Shapes, check_shapes, fold, needs_rearranging, unfold
from attnx._torch.tracing import is_known


def check_dense(raw: Call, enable_gqa: Any) -> tuple[Call, Shapes]:
    """Check a call whose fields hold whatever the user passed."""
    checks.check_operands(raw.query, raw.key, raw.value)
    if raw.q_offset is None:
        raise InvalidInputError("q_offset is None, but must be an integer or a tensor [B]. The default is 0.")
    call = checks.check_scalars(raw)
    if is_causal_bias(call.attn_mask):
        call = _without_causal_bias(call, call.attn_mask)
    shapes = check_shapes(call, check_flag("enable_gqa", enable_gqa))
    return checks.without_idle_causality(call), shapes


def is_causal_bias(mask: Any) -> bool:
    # By name, since importing torch.nn.attention.bias imports all of torch.compile.
    return mask is not None and type(mask) is not Tensor and type(mask).__name__ == "CausalBias"


def _without_causal_bias(call: Call, mask: Any) -> Call:
    lengths = (call.query.shape[-2], call.key.shape[-2])
    if call.is_causal or isinstance(call.q_offset, Tensor) or call.q_offset != 0:
        raise InvalidInputError(
            "A CausalBias sets is_causal and q_offset itself. Pass it, or them, not both."
        )
    is_lower_right = mask.variant.name == "LOWER_RIGHT"
    if is_lower_right and (mask.seq_len_q, mask.seq_len_kv) != lengths:
        raise InvalidInputError(
            f"The CausalBias is for lengths {(mask.seq_len_q, mask.seq_len_kv)}, but the call has {lengths}. "
            f"Pass causal_lower_right{lengths}."
        )
    return call._replace(
        attn_mask=None, is_causal=True, q_offset=lengths[1] - lengths[0] if is_lower_right else 0
    )


def attend_dense(call: Call, shapes: Shapes) -> tuple[Tensor, Tensor | None]:
    """Run a checked call of any rank."""
    if is_known(call.key.shape[-2] == 0):
        call, shapes = _without_keys(call, shapes)
    if any(is_known(size == 0) for size in shapes.batch):
        call = call._replace(attn_mask=_emptied(call.attn_mask, shapes), bias=_emptied(call.bias, shapes))
    elif needs_rearranging(call, shapes):
        moved = rearrange(call, shapes)
        out, lse = dispatch(fold(moved.call, moved.shapes))
        return moved.restore(out), moved.restore(lse) if call.return_lse and lse is not None else None
    out, lse = dispatch(fold(call, shapes))
    return unfold(out, shapes), unfold(lse, shapes) if call.return_lse and lse is not None else None


def _emptied(term: Tensor | None, shapes: Shapes) -> Tensor | None:
    return term if term is None or term.dim() < 4 else term.expand(*shapes.batch, *term.shape[-3:])


def _without_keys(call: Call, shapes: Shapes) -> tuple[Call, Shapes]:
    """Give keys of length 0 the query's leading dimensions, since torch does not broadcast against them."""
    if any(isinstance(option, Tensor) for option in call[len(OPERAND_FIELDS) :]):
        return call, shapes
    leading = tuple(call.query.shape[:-2])
    key, value = (x.reshape(*leading, *x.shape[-2:]) for x in (call.key, call.value))
    return call._replace(key=key, value=value), Shapes(leading, leading[-1] if leading else 1)
