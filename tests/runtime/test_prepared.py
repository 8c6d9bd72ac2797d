"""A prepared call reaches the same backend, in the same form, as one that is checked and routed in full."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attnx
from attnx._routing import announcing, registry, router
from attnx._runtime import checks, prepared, routes
from attnx.plugin import Limit
from tests.calls import CALLS, inputs
from tests.routing.conftest import own_registry  # noqa: F401
from tests.routing.support import add, route

pytestmark = pytest.mark.usefixtures("own_registry")

LENGTHS = (1, 2, 3, 4, 5, 8)  # few, so that they often equal each other, the batch or a head size


class Routed(Exception):
    pass


def outcome(function, arguments, options):
    """The backend, the description and the call that a backend would get, or else the error."""

    def stop(routed):
        fields = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else (type(x), x) for x in routed.call]
        raise Routed(routed.backend.name, routed.spec, fields)

    announcing.observers.append(stop)
    try:
        function(*arguments, **options)
    except (Routed, attnx.InvalidInputError, attnx.UnsupportedError, TypeError) as found:
        return type(found), found.args
    finally:
        announcing.observers.remove(stop)
    return "nothing to compute"


def random_call(draw):
    """Now and then a size does not fit."""

    def usually(size, *others):
        return size if draw.random() < 0.85 else draw.choice((*others, *LENGTHS))

    def floats(*shape):
        return torch.empty(shape)

    rows, keys, batch = *draw.choices(LENGTHS, k=2), draw.choice((1, 2, 3))
    options = {"is_causal": draw.random() < 0.7}
    if draw.random() < 0.3:
        options["alibi_slopes"] = floats(usually(draw.choice((1, batch))), 2)
    kind = draw.choice(("dense", "dense", "packed", "cached"))
    if kind == "dense":
        operands = floats(2, 2, rows, 4), floats(2, 2, keys, 4), floats(2, 2, usually(keys), 4)
        options["q_offset"] = usually(draw.choice((0, keys - rows)), 2**30, -1)
        if draw.random() < 0.4:
            options["attn_mask"] = floats(2, 1, usually(draw.choice((1, rows))), usually(keys, 1)).bool()
        return attnx.scaled_dot_product_attention, operands, options
    if kind == "packed":
        offsets = [torch.tensor([0] * usually(batch) + [tokens]) for tokens in (rows, keys)]
        operands = floats(rows, 2, 4), floats(keys, 2, 4), floats(usually(keys), 2, 4)
        return attnx.varlen_attention, (*operands, *offsets, usually(rows, -1, 2**29), keys), options
    if draw.random() < 0.5:
        options["block_table"] = torch.zeros(usually(batch), draw.choice(LENGTHS), dtype=torch.int32)
    cache = floats(3 if "block_table" in options else usually(batch), 2, keys, 4)
    lengths = torch.ones(usually(batch), dtype=torch.int64)
    return attnx.kvcache_attention, (floats(batch, 2, rows, 4), cache, cache, lengths), options


def test_a_known_kind_changes_no_check_and_no_route(monkeypatch):
    add("even", limits=(Limit("is odd", when=lambda spec: (spec.kv_len + spec.batch) % 2 == 1),))
    add("short", limits=(Limit("is long", when=lambda spec: spec.q_rows > 4 or spec.page_size == 2),))
    draw = random.Random(0)
    calls = [random_call(draw) for _ in range(2500)]
    new_lengths, find_route = [], prepared.PreparedCall.find_route
    monkeypatch.setattr(
        prepared.PreparedCall, "find_route", lambda *x: new_lengths.append(1) or find_route(*x)
    )
    found = [outcome(*call) for call in calls]
    assert len(new_lengths) > 300

    monkeypatch.setattr(prepared, "form_and_sizes", lambda *_: None)
    monkeypatch.setattr(router, "shortlist", router.Shortlist)
    registry.forget_choices()
    assert [outcome(*call) for call in calls] == found


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_growing_lengths_are_checked_and_described_once(call, is_compiled, monkeypatch):
    function = make_fx(lambda *x: call(*x), tracing_mode="symbolic")(*inputs(call)) if is_compiled else call
    function(*inputs(call))
    monkeypatch.delattr(checks, "check_scalars")
    monkeypatch.delattr(routes, "describe")
    monkeypatch.delattr(router, "candidates_for")
    for keys in range(9, 30):
        function(*inputs(call, keys - 3, keys))


def test_a_condition_that_reads_no_size_is_tested_once():
    tested = []
    add("picky", limits=(Limit("is wide", when=lambda spec: tested.append(1) or spec.head_size > 64),))
    attnx.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8)] * 3)
    tested.clear()
    for length in range(3, 9):
        attnx.scaled_dot_product_attention(*[torch.ones(1, 1, length, 8)] * 3)
    assert not tested


@pytest.mark.parametrize(
    "is_long",
    [
        lambda spec: spec._asdict()["kv_len"] > 8,
        lambda spec: spec._replace(scale=1.0).kv_len > 8,
        lambda spec: spec[7] > 8,
        lambda spec: "S=20" in str(spec),
    ],
)
def test_a_condition_may_read_a_size_in_any_way(is_long):
    add("short", limits=(Limit("is long", when=is_long),))
    assert [route(torch.ones(1, 1, length, 2)) for length in (4, 20)] == ["short", "math"]


def test_a_full_cache_of_sizes_starts_again(monkeypatch):
    monkeypatch.setattr(prepared, "MOST_SIZES", 4)
    for length in range(2, 9):
        route(torch.ones(1, 1, length, 2))
    assert [sizes[0][2] for _, sizes in prepared.by_sizes] == [6, 7, 8]
