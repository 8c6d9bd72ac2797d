"""The chain of layers, and the calls that it gives to torch and to attnx alike."""

import gc
from dataclasses import replace

import pytest
import torch

import attnx
from attnx._tools.bench import chain, make_inputs, results
from attnx._tools.bench.ours import unforced_passes
from attnx._tools.bench.runner import run_jobs
from attnx._tools.bench.selection import Lineup
from attnx._tools.bench.torch_peers import sdpa_passes
from attnx._tools.bench.worker import Assignment
from attnx._tools.bench.workloads import SETS, MaskForm, layer, masked


def small(**options):
    return layer("swap-small", 3, 2, (5, 9), 8, dtype=torch.float32, **options)


@pytest.mark.parametrize("workload", SETS["swap"], ids=lambda w: w.name)
def test_torch_and_attnx_get_the_very_same_arguments(workload):
    inputs = make_inputs(workload, "meta")
    ours, theirs = unforced_passes(inputs).forward, sdpa_passes(inputs).forward
    assert ours.func is attnx.scaled_dot_product_attention
    assert theirs.func is torch.nn.functional.scaled_dot_product_attention
    assert ours.keywords.keys() == theirs.keywords.keys()
    assert all(ours.keywords[name] is value for name, value in theirs.keywords.items())
    assert all(x.transpose(1, 2).is_contiguous() for x in (*ours.args, *theirs.args))


def test_the_unforced_call_overrides_a_forced_backend():
    with attnx.use_backend("math"):
        assert unforced_passes(make_inputs(small(), "cpu")).forward.keywords["backend"] == "auto"


@pytest.mark.parametrize(
    ("form", "shape", "dtype"),
    [
        (MaskForm.KEY_BOOL, (3, 1, 1, 9), torch.bool),
        (MaskForm.KEY_FLOAT, (3, 1, 1, 9), torch.float32),
        (MaskForm.DENSE_BOOL, (3, 1, 5, 9), torch.bool),
        (MaskForm.DENSE_FLOAT, (3, 1, 5, 9), torch.float32),
        (MaskForm.BIAS, (1, 2, 5, 9), torch.float32),
    ],
)
def test_each_form_of_mask(form, shape, dtype):
    mask = make_inputs(small(**masked(form)), "cpu").attn_mask
    assert (mask.shape, mask.dtype, mask.requires_grad) == (shape, dtype, form is MaskForm.BIAS)
    assert mask.is_contiguous()


def test_a_dense_mask_holds_the_causality():
    inputs = make_inputs(small(**masked(MaskForm.DENSE_BOOL), is_causal=True, q_offset=4), "cpu")
    options = inputs.torch_options()
    assert not options["is_causal"]
    assert options["attn_mask"].equal(inputs.padding & (torch.arange(9) <= torch.arange(5)[:, None] + 4))


@pytest.mark.parametrize("prepare", [unforced_passes, sdpa_passes])
def test_the_layers_share_nothing_but_one_backward(prepare, monkeypatch):
    layers = chain.layer_inputs(make_inputs(small(**masked(MaskForm.BIAS)), "cpu"))
    assert len({x.data_ptr() for y in layers for x in (y.query, y.key, y.value, y.d_out, y.bias)}) == 12 * 5
    assert {x.query.stride() for x in layers} == {layers[0].query.stride()}
    alone, backwards, grad = prepare(layers[0]).step()[1:], [], torch.autograd.grad

    def counted(outputs, *arguments, **options):
        backwards.append(outputs)
        return grad(outputs, *arguments, **options)

    monkeypatch.setattr(torch.autograd, "grad", counted)
    torch.testing.assert_close(chain.Chain(prepare, layers).run(), alone * 12)
    assert len(backwards[0]) == 12


def test_a_forward_only_chain_has_no_gradients():
    layers = chain.layer_inputs(make_inputs(small(**masked(MaskForm.BIAS), trains=False), "cpu"))
    assert [out.requires_grad for out in chain.Chain(unforced_passes, layers).run()] == [False] * 12


def test_players_alternate_and_one_that_fails_is_left_out():
    order = []

    def layer_us(player):
        order.append(player)
        return None if player == "c" and order.count("c") == 2 else float(len(order))

    times = chain.take_turns("abc", layer_us, budget_ms=0)
    assert "".join(order) == "abc cba ab ba ab ba".replace(" ", "")
    assert times == {"a": [6, 7, 10, 11, 14], "b": [5, 8, 9, 12, 13]}
    assert gc.isenabled()
    assert len(chain.take_turns("a", lambda _: 1000.0, budget_ms=120)["a"]) == 10


def test_the_benchmark_chains_a_swap_but_no_other_forward_only_workload():
    swap = small(trains=False)
    jobs = [
        Assignment(w, torch.device("cpu"), Lineup(["attnx", "sdpa"]), budget_ms=1)
        for w in (swap, replace(swap, name="other"))
    ]
    entries = [results.timed_entries(result).values() for _, result in run_jobs(jobs, 2, timeout_s=60)]
    assert [["chain_us" in entry for entry in row] for row in entries] == [[True, True], [False, False]]
