"""The default order of preference among backends, fastest first."""

from collections.abc import Callable
from typing import NamedTuple

from attnx import _registry
from attnx._spec import CallSpec, Feature


class Order(NamedTuple):
    """Backends that lead on some devices, for some calls."""

    devices: tuple[str, ...]
    when: Callable[[CallSpec], bool]
    why: str
    leaders: tuple[str, ...]


def _always(spec: CallSpec) -> bool:
    return True


def _has_dropout(spec: CallSpec) -> bool:
    return Feature.DROPOUT in spec.features


# Every row that matches adds its leaders, in turn; the first gives the explanation.
_ORDERS = (
    Order(("cuda",), _has_dropout, "our kernels draw dropout most cheaply", ("triton",)),
    Order(
        ("sm_90",),
        _always,
        "the order measured on an H100",
        ("flash.fa4", "flash.fa3", "sdpa.cudnn", "triton"),
    ),
    Order(("cuda", "rocm"), _always, "fused kernels first", ("flash", "sdpa.flash", "triton", "sdpa")),
    Order(("*",), _always, "fused kernels first", ("sdpa", "chunked", "math")),
)


def default_order(spec: CallSpec) -> tuple[list[str], str]:
    """Every backend's name, best first, and the grounds for that order."""
    rows = [row for row in _ORDERS if spec.device.matches(row.devices) and row.when(spec)]
    plug_ins = _registry.plug_ins()
    built_in = [name for name, backend in _registry.backends().items() if backend not in plug_ins]
    leaders = [
        name
        for row in rows
        for leader in row.leaders
        for name in built_in
        if leader in (name, _registry.family(name))
    ]
    order = list(dict.fromkeys(leaders + built_in))
    for plug_in in plug_ins:
        followers = _registry.members(plug_in.ranks_before) if plug_in.ranks_before else order
        order.insert(min(order.index(name) for name in followers if name in order), plug_in.name)
    return order, rows[0].why
