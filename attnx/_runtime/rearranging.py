"""Rearranges the batch dimensions of a call whose mask or bias one batch dimension cannot express.

A backend's term varies along the first batch dimensions and is shared along the rest. Swin's mask
[1, N, H, L, S] is the other way round.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.options import OPTIONS, TERMS
from attnx._routing.forcing import AUTOMATIC, split_names
from attnx._routing.registry import family
from attnx._runtime.shapes import Shapes, expand_operand, needs_rearranging
from attnx._torch.tracing import is_known, is_tracing, is_under_transform
from attnx.backends.operands import without_broadcast

_TAKE_GROUPS = (AUTOMATIC, "triton", "chunked", "math")
_OTHER_TENSORS = tuple(
    name for name, x in OPTIONS.items() if x.axes and name not in (*OPERAND_FIELDS, *TERMS)
)


class Rearranged(NamedTuple):
    """A call that can be folded, and the way back for its results."""

    call: Call
    shapes: Shapes
    leading: tuple[int, ...]  # the user's dimensions before [L, Dv], in their new order
    places: list[int]  # where each of the user's batch dimensions went

    def restore(self, result: Tensor) -> Tensor:
        """A folded output or lse with the user's leading dimensions, and contiguous as torch's is."""
        result = result.reshape(*self.leading, *result.shape[2:])
        return result.permute(*self.places, *range(len(self.places), result.dim())).contiguous()


def rearrange(call: Call, shapes: Shapes) -> Rearranged:
    """The same attention as a call that `needs_rearranging`, in a form that does not."""
    rank = len(shapes.batch)
    terms = {name: _with_rank(x, rank + 3) for name in TERMS if (x := getattr(call, name)) is not None}
    if call.mods is not None:  # whose batch and head must keep their numbers
        expanded: dict[str, Any] = {name: x.expand(*shapes.batch, -1, -1, -1) for name, x in terms.items()}
        return Rearranged(call._replace(**expanded), shapes, shapes.leading, list(range(rank)))
    # Dropout's mask follows the new order, which must then depend on the shapes alone: a checkpoint's two
    # runs differ in what requires grad.
    if not (is_tracing() or is_under_transform(call) or call.dropout_p):
        # A copy would spell out what a term repeats. A graph or a derivative may need each entry, though.
        terms = {name: x if x.requires_grad else without_broadcast(x) for name, x in terms.items()}
    # More heads are the better form, since torch's kernels take no term that groups of entries share.
    joined = _into_heads(call, shapes, terms)
    if joined is not None and not needs_rearranging(*joined):
        return Rearranged(*joined, shapes.leading, list(range(rank)))
    return _reordered(call, shapes, _nested(terms, rank))


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())]


def _into_heads(call: Call, shapes: Shapes, terms: dict[str, Tensor]) -> tuple[Call, Shapes] | None:
    """The call with its last batch dimension among the heads, unless an option would have to be repeated."""
    *outer, inner, heads = shapes.leading
    if any(isinstance(getattr(call, name), Tensor) for name in _OTHER_TENSORS):
        return None
    for term in terms.values():
        is_shared = term.shape[-4] == 1 and term.shape[-3] == 1
        is_full = term.shape[-4] == inner and term.shape[-3] == heads
        if not is_shared and not (
            is_full and (call.dropout_p or (term.stride(-4) != 0 and term.stride(-3) != 0))
        ):
            return None
    operands = {
        name: expand_operand(getattr(call, name), shapes.batch, heads if name == "query" else shapes.kv_heads)
        for name in OPERAND_FIELDS
    }
    joined: dict[str, Any] = {name: x.flatten(-4, -3) for name, x in {**operands, **terms}.items()}
    return call._replace(**joined), Shapes((*outer, inner * heads), inner * shapes.kv_heads)


def _varying(term: Tensor, rank: int) -> list[int]:
    return [dim for dim in range(rank) if term.shape[dim] != 1]


def _nested(terms: dict[str, Tensor], rank: int) -> dict[str, Tensor]:
    """The terms, of which one varies wherever the other does. The smaller is expanded if that is not so."""
    if len(terms) < 2:
        return terms
    (small_name, small), (large_name, large) = terms.items()
    if is_known(_own_scores(large, small) < _own_scores(small, large)):
        small_name, small, large_name, large = large_name, large, small_name, small
    if all(dim in _varying(large, rank) for dim in _varying(small, rank)):
        return terms
    sizes = [large.shape[dim] if dim in _varying(large, rank) else -1 for dim in range(rank)]
    return {small_name: small.expand(*sizes, -1, -1, -1), large_name: large}


def _own_scores(term: Tensor, other: Tensor) -> int:
    """The product of the sizes [H, L, S] that only `term` has. A tracer could not cancel the common ones."""
    return math.prod([term.shape[dim] for dim in (-3, -2, -1) if other.shape[dim] == 1])


def _may_group(call: Call) -> bool:
    """Whether each backend that the call is forced to, if any, takes a term that groups of entries share."""
    return all(family(name) in _TAKE_GROUPS for name in split_names(call.forced))


def _reordered(call: Call, shapes: Shapes, terms: dict[str, Tensor]) -> Rearranged:
    """The call with the batch dimensions first along which the most terms vary."""
    rank = len(shapes.batch)
    varying = [dim for term in terms.values() for dim in _varying(term, rank)]
    order = sorted(range(rank), key=lambda dim: -varying.count(dim))
    moved: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        tensor, axis = terms.get(name, getattr(call, name)), option.axis("B")
        if axis is not None and isinstance(tensor, Tensor) and tensor.dim() >= -axis:
            tensor = _with_rank(tensor, rank - axis - 1)
            if name in TERMS and not _may_group(call):
                tensor = tensor.expand(*shapes.batch, -1, -1, -1)
            moved[name] = tensor.permute(*order, *range(rank, tensor.dim()))
    leading = (*[shapes.batch[dim] for dim in order], shapes.heads)
    places = [order.index(dim) for dim in range(rank)]
    return Rearranged(call._replace(**moved), Shapes(leading, shapes.kv_heads), leading, places)
