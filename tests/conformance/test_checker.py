"""The check itself: it passes a flash kernel's roundings, and fails small faults of every kind."""

from dataclasses import replace

import pytest
import torch

from attnx._core.device import find_device, probe
from attnx._tools.conformance import CASES, MismatchError, build, check
from attnx._tools.conformance.inputs import lay_out
from attnx.backends.math import MathBackend, formula
from tests.calls import registered
from tests.conformance.plugins import RoundsLikeFlash
from tests.conformance.support import DEVICE, partial_build_limit

CPU = torch.device("cpu")
BY_NAME = {case.name: case for case in CASES}
attend = MathBackend().attend


def with_gradient_times(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


def with_gradient_plus(tensor, error):
    tensor = tensor.clone()
    tensor.register_hook(lambda gradient: gradient + error)
    return tensor


def with_wrong_gradients(call):
    return call.mods._replace(tensors=tuple(with_gradient_times(x, 1.1) for x in call.mods.tensors))


def changing(**changes):
    return lambda call: attend(call._replace(**{name: change(call) for name, change in changes.items()}))


def altering(out=lambda x: x, lse=lambda x: x):
    def faulty(call):
        results = attend(call)
        return out(results[0]), lse(results[1])

    return faulty


def keeping(share):
    return lambda call: formula(
        call, torch.float32, torch.rand(*call.query.shape[:3], call.key.shape[2]) < share
    )


FAULTS = {
    "one-nan": ("plain", "out", altering(lambda x: x.masked_fill(x == x.max(), torch.nan))),
    "wrong-dtype": ("plain", "must be torch.bfloat16", altering(lambda x: x.float())),
    "tangent-10%-off": ("tangent-gqa", "tangent of out", altering(lambda x: with_gradient_times(x, 1.1))),
    "per-sample-10%-off": (
        "vmap-bias-1HLS",
        "gradient of bias",
        changing(bias=lambda c: with_gradient_times(c.bias, 1.1)),
    ),
    "only-the-curvature": (
        "second-gqa",
        "double backward to key",
        changing(key=lambda c: c.key + (c.key - c.key.detach()) ** 2 / 10),
    ),
    "scale-5%-off": ("plain", "out", changing(scale=lambda c: c.scale * 1.05)),
    "float32-via-half": ("float32-64", "out", changing(key=lambda c: c.key.half().float())),
    "causal-off-by-one": ("causal", "out", changing(q_offset=lambda c: 1)),
    "window-off-by-one": ("window-causal", "out", changing(window=lambda c: (c.window[0] + 1, 0))),
    "empty-row-not-zero": ("offset-negative", "out", altering(lambda x: x + 1e-6)),
    "lse-in-base-2": ("lse", "lse", altering(lse=lambda x: x * 1.4427)),
    "lse-plus-infinity": ("lse-empty-rows", "lse", altering(lse=lambda x: x.nan_to_num(neginf=torch.inf))),
    "lse-detached": ("lse", "d_query", altering(lse=torch.Tensor.detach)),
    "unseen-key-learns": (
        "unseen-top-left",
        "d_key",
        changing(key=lambda c: with_gradient_plus(c.key, 1e-6)),
    ),
    "max-in-base-2": (
        "max-inference-128",
        "row_max",
        altering(lse=lambda x: x * torch.tensor([1.0, 1.4427])),
    ),
    "function-at-row-index": ("mask-mod-gap", "out", changing(q_offset=lambda c: 0)),
    **{
        f"d-{name}-10%-off": (case, f"d_{name}", changing(mods=with_wrong_gradients))
        for name, case in {
            "by_head": "score-by-head-and-query",
            "by_query": "score-by-head-and-query",
            "scalar": "score-by-key-and-scalar",
            "by_token": "score-read-twice-128",
            "table": "score-table-128",
        }.items()
    },
    "other-mask": ("dropout-64", "differ from math's mask", keeping(0.75)),
    "other-rate": ("dropout-64", "a rate of", keeping(0.6)),
    **{
        f"d-{field}-10%-off": (
            case,
            f"d_{field}",
            changing(**{field: lambda c, field=field: with_gradient_times(getattr(c, field), 1.1)}),
        )
        for field, case in {
            "query": "causal",
            "key": "causal",
            "value": "causal",
            "bias": "bias-B11S",
            "attn_mask": "float-mask-1HLS",
            "sinks": "sinks-learned-64",
            "alibi_slopes": "alibi-learned",
            "relative_bias": "relative-14",
        }.items()
    },
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_small_fault_is_caught(fault):
    case, message, faulty = FAULTS[fault]
    backend = type("Faulty", (MathBackend,), {"name": "faulty", "attend": staticmethod(faulty)})
    with registered(backend), pytest.raises(MismatchError, match=message):
        check(BY_NAME[case], "faulty", CPU)


def test_a_mismatch_gives_the_error_and_the_allowance():
    backend = type("Faulty", (MathBackend,), {"name": "faulty", "attend": staticmethod(altering(torch.neg))})
    with registered(backend), pytest.raises(MismatchError, match=r"out: error [\d.]+, allowed [\d.]+, at \["):
        check(BY_NAME["plain"], "faulty", CPU)


@pytest.mark.parametrize("name", ["causal", "relative-0", "bias-1H11", "alibi-learned", "only-d-sinks"])
def test_gradients_that_cancel_pass_with_a_flash_kernels_roundings(name):
    with registered(RoundsLikeFlash):
        for seed in range(5):
            comparisons = check(replace(BY_NAME[name], seed=seed), RoundsLikeFlash.name, CPU)
    assert any(comparison.error > 0 for comparison in comparisons if comparison.tensor != "out")


@pytest.mark.parametrize(
    ("layout", "strides"),
    [
        ("contiguous", (96, 32, 8, 1)),
        ("swapped", (96, 8, 24, 1)),
        ("sliced", (288, 96, 24, 1)),
        ("odd", (108, 36, 9, 1)),
        ("columns", (96, 32, 1, 4)),
        ("shared", (32, 0, 8, 1)),
        ("constant", (0, 0, 0, 0)),
    ],
)
def test_layouts(layout, strides):
    assert lay_out(torch.ones(2, 3, 4, 8), layout).stride() == strides


def test_the_backend_gets_the_layouts_of_the_case():
    seen = []

    def spy(call):
        out, lse = attend(call)
        out.register_hook(lambda d_out: seen.extend([call.query.data_ptr() % 4, d_out.data_ptr() % 4]))
        return out, lse

    with registered(type("Spy", (MathBackend,), {"name": "spy", "attend": staticmethod(spy)})):
        check(BY_NAME["layout-misaligned"], "spy", CPU)
    assert seen == [2, 2]


def test_a_case_needs_only_the_name_of_an_option_for_each_head():
    """alibi_slopes stands for a new one, since it can be [H] too."""
    case = replace(BY_NAME["dropout-64"], per_head=("alibi_slopes",))
    case = replace(case, gradients=case.term_names)
    assert case.variant != replace(case, per_head=()).variant
    assert [x.tensor for x in check(case, "chunked", CPU)] == ["out", "d_alibi_slopes"]


def test_the_freed_pages_are_those_wholly_behind_the_window():
    arguments = build(BY_NAME["unseen-wild-pages"], CPU).arguments
    (table,), key = arguments["block_table"], arguments["key"]
    assert [0 <= page < len(key) for page in table.tolist()] == [False] * 5 + [True] * 3
    is_finite = key[table[5:].long(), 0, :, 0].flatten().isfinite()
    assert (80 + is_finite.nonzero()).flatten().tolist() == list(range(88, 120))


def test_a_partial_build_refuses_what_it_lacks():
    limit = partial_build_limit("bfloat16:33-64,128")
    names = ("plain", "head-128", "head-32", "head-96", "float16-64")

    def refused_on(device):
        return [name for name in names if limit.covers(build(BY_NAME[name], CPU).spec("math", device))]

    assert refused_on(probe(DEVICE)) == ["head-32", "head-96", "float16-64"]
    assert refused_on(find_device("sm_90")) == []
