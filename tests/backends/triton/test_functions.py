"""The shortcuts that kernels take with score and mask functions: packed bits, and indices left untested."""

import random
from dataclasses import replace

import pytest
import torch

from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.device import find_device
from attnx._mods.graph import read_graph
from attnx._mods.tracing import trace
from attnx._tools.conformance import CASES
from tests.conformance.random_functions import CAPTURED, expression
from tests.conformance.support import OWN_KERNELS, case_parameters, check_with_fresh_plans

pytest.importorskip("triton")

from attnx.backends.triton.backend import HopperBackend
from attnx.backends.triton.host import walks
from attnx.backends.triton.host.ahead_of_time import sample_call
from attnx.backends.triton.host.index_ranges import loads_in_range, pair_loads
from attnx.backends.triton.host.passes import Passes
from attnx.backends.triton.runtime.compiler import kernel_key

CPU, META, H100 = torch.device("cpu"), torch.device("meta"), replace(find_device("sm_90"), processors=132)


@pytest.mark.parametrize(("other", "by_keys"), [(128, False), (64, False), (64, True)])
def test_the_bits_of_an_edge_tile_are_what_it_shows(other, by_keys, device):
    rows, keys = 70, 150
    query, key = (torch.zeros(1, 1, n, 16, dtype=torch.float16, device=device) for n in (rows, keys))
    mask = torch.rand(1, 1, rows, keys, device=device) < 0.7
    mods = trace(device, None, lambda b, h, i, j: (i + j) % 5 != 0, None)

    def plan_bits(planner, _trains):
        problem = walks.walk_with_bits(planner, 128, other, by_keys)[0].problem
        return problem.edge_bits, problem.lists.pointer, None

    call = Call(query, key, key, 1.0, mask, is_causal=True, q_offset=65, mods=mods)
    words, lists = (x.cpu() for x in Passes(plan_bits, None).forward(call, False)[:2])
    found, theirs = torch.zeros(256, 256, dtype=torch.bool), torch.arange(other)
    for own, (edges, _, *tiles) in enumerate(lists.tolist()):
        for place, tile in enumerate(tiles[:edges], 2):
            # A lane holds two neighbours of every eight.
            bits = words[own, place].view(128, 4)[:, theirs // 2 % 4] >> theirs // 8 * 2 + theirs % 2 & 1
            found[128 * own : 128 * own + 128, other * tile : other * tile + other] = bits
    i, j = torch.arange(rows)[:, None] + 65, torch.arange(keys)
    expected = mask[0, 0].cpu() & (j <= i) & ((i + j) % 5 != 0)
    assert torch.equal((found.T if by_keys else found)[:rows, :keys], expected)


def hopper_launches(length, mask_mod=None, **options):
    mods = mask_mod and trace(META, None, mask_mod, None)
    call, passes = (
        sample_call(torch.float16, 64, length, length, mods=mods, **options),
        HopperBackend().passes,
    )
    backward = passes.backward_plan(call, frozenset(OPERAND_FIELDS), H100)
    return passes.forward_plan(call, True, H100).launches + backward.launches


def test_one_hopper_kernel_for_each_pass_serves_every_mask():
    dense = torch.empty(1, 1, 4096, 4096, dtype=torch.bool, device=META)
    launches = hopper_launches(4096, attn_mask=dense)
    for mask_mod in (lambda b, h, i, j: i % 7 > j % 5, lambda b, h, i, j: (i / 3).sin() > j.cos()):
        launches += hopper_launches(4096, mask_mod)
    assert len({kernel_key(x) for x in launches if x.kernel.__name__.startswith("hopper")}) == 2


@pytest.mark.parametrize(("length", "has_bits"), [(2**14, True), (2**17, False)])
def test_the_bits_are_given_up_before_they_outgrow_the_inputs(length, has_bits):
    by_row = torch.empty(1, 1, length, 1, dtype=torch.bool, device=META).expand(-1, -1, -1, length)
    for launches in (
        hopper_launches(length, lambda b, h, i, j: i > j),
        hopper_launches(length, attn_mask=by_row),
    ):
        assert ("pack_edges" in [x.kernel.__name__ for x in launches]) == has_bits


def is_proven(index, size, rows=36, keys=36, offset=0):
    """Whether `index` is known to stay within a table of this size, with a batch and heads of 2."""
    table = torch.empty(size)
    mods = trace(CPU, lambda score, *places: score + table[index(*places)], None, None)
    if not pair_loads(read_graph(mods.graph)):
        return False
    return bool(loads_in_range(mods.graph, 2, 2, rows, keys, offset, size, *mods.integers))


def test_the_usual_indices_are_proven_exactly():
    def by_distance(b, h, q, kv):
        return q - kv + 35

    def swin(b, h, q, kv):
        return (q // 6 - kv // 6 + 5) * 11 + (q % 6 - kv % 6 + 5)

    assert [is_proven(by_distance, 71), is_proven(swin, 121)] == [True, True]
    assert [is_proven(by_distance, 70), is_proven(swin, 120)] == [False, False]
    assert [is_proven(by_distance, 99, offset=x) for x in (-1, 28, 29, None)] == [False, True, False, False]


def test_no_index_that_leaves_its_table_is_proven():
    rng, proven = random.Random(0), 0
    for _ in range(400):
        if CAPTURED.search(text := expression(rng, "i", 2)):
            continue
        offset = rng.randint(-9, 9)
        function = eval(f"lambda b, h, q, kv: {text}")
        b, h, row, kv = torch.meshgrid(*map(torch.arange, (2, 2, 13, 17)), indexing="ij")
        values = function(b.int(), h.int(), row.int() + offset, kv.int())
        low, high = int(values.min()), int(values.max())

        def holds(shift, size, function=function, offset=offset):
            return is_proven(lambda *places: function(*places) + shift, size, 13, 17, offset)

        assert not holds(-low - 1, 10**6), text
        assert not holds(1 - low, high - low + 1), text
        proven += holds(-low, high - low + 1)
    assert proven >= 15


def named(*names):
    return case_parameters([case for case in CASES if case.name in names])


@pytest.mark.gpu
@pytest.mark.skipif("triton.hopper" not in OWN_KERNELS, reason="needs a Hopper card")
@pytest.mark.parametrize(
    "case", named("mask-mod-documents", "blocks-and-functions", "long-mask-blocks-causal-128")
)
def test_the_hopper_kernels_are_right_without_the_bits(case, monkeypatch):
    monkeypatch.setattr(walks, "has_room_for_bits", lambda _: False)
    check_with_fresh_plans(case, "triton.hopper", monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [name for name in OWN_KERNELS if name != "triton.short"])
@pytest.mark.parametrize("case", named("score-table-128", "score-by-pair"))
def test_a_long_call_is_right_with_untested_indices(case, backend, monkeypatch):
    monkeypatch.setattr("attnx.backends.triton.host.planner._exceeds", lambda *_: True)
    check_with_fresh_plans(case, backend, monkeypatch)
