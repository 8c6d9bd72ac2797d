"""The default order, on cards that are only named."""

import itertools
from collections import defaultdict

import pytest
import torch

import attnx
from attnx._core.cache import BoundedCache
from attnx._core.call import Call
from attnx._core.device import find_device
from attnx._core.spec import describe, lengths_of
from attnx._routing import registry, router
from attnx._routing.decision import decide
from attnx.plugin import Installation

NO_BUILD = {"flash": None, "triton": "3.6.0"}


@pytest.fixture(autouse=True)
def _no_shapes_built(monkeypatch):
    monkeypatch.setattr(router, "_built_shapes", defaultdict(set))


def first_choice(device, shape, assume=(), keys=None, trains=True, **options):
    query, key = (
        torch.empty(*shape[:2], n, shape[3], dtype=torch.float16, device="meta", requires_grad=trains)
        for n in (shape[2], keys or shape[2])
    )
    return attnx.explain(query, key, key, device=device, assume=NO_BUILD | dict(assume), **options).backend


@pytest.mark.parametrize(
    ("shape", "options", "without_fa4", "with_fa4"),
    [
        ((2, 16, 8192, 128), {"is_causal": True}, "triton.hopper", "triton.hopper"),
        ((2, 16, 8192, 128), {}, "triton.hopper", "triton.hopper"),
        ((2, 16, 8192, 32), {}, "triton.hopper", "triton.hopper"),
        ((2, 16, 8192, 256), {}, "sdpa.cudnn", "sdpa.cudnn"),
        ((2, 16, 8192, 256), {"trains": False}, "triton.hopper", "triton.hopper"),
        ((2, 16, 8192, 128), {"deterministic": True}, "triton.hopper", "flash.fa4"),
        ((256, 16, 400, 128), {}, "sdpa.cudnn", "sdpa.cudnn"),
        ((1, 16, 8192, 512), {"is_causal": True}, "triton.hopper", "triton.hopper"),
        ((1, 1, 256, 512), {"trains": False}, "triton.hopper", "triton.hopper"),
        ((2, 4, 128, 512), {}, "sdpa.efficient", "sdpa.efficient"),
        ((2, 16, 8192, 128), {"window": (1023, 0)}, "triton.hopper", "triton.hopper"),
        ((16, 16, 1000, 128), {"is_causal": True}, "triton.hopper", "triton.hopper"),
        ((16, 16, 1000, 128), {"is_causal": True, "trains": False}, "sdpa.cudnn", "sdpa.cudnn"),
        ((126, 2, 481, 256), {"is_causal": True, "trains": False}, "sdpa.cudnn", "sdpa.cudnn"),
        ((4, 16, 1024, 128), {}, "sdpa.cudnn", "sdpa.cudnn"),
        ((2, 16, 1024, 128), {}, "triton.portable", "triton.portable"),
        ((2, 24, 2560, 32), {"is_causal": True}, "sdpa.cudnn", "sdpa.cudnn"),
        ((2, 24, 2560, 32), {"is_causal": True, "keys": 4000}, "triton.portable", "triton.portable"),
        ((2, 16, 4096, 64), {}, "triton.hopper", "triton.hopper"),
        ((2, 16, 4096, 64), {"softcap": 9.0}, "triton.hopper", "triton.hopper"),
        ((8, 12, 1024, 64), {"is_causal": True, "dropout_p": 0.1}, "triton.portable", "triton.portable"),
        ((16, 12, 1024, 64), {"is_causal": True, "dropout_p": 0.1}, "triton.hopper", "triton.hopper"),
        ((32, 8, 1, 128), {"keys": 8192, "trains": False}, "sdpa.cudnn", "sdpa.cudnn"),
        ((1, 8, 1, 128), {"keys": 100, "trains": False}, "triton.portable", "triton.portable"),
        ((64, 8, 1, 128), {"keys": 100, "trains": False}, "triton.short", "triton.short"),
        ((8, 10, 4096, 64), {"keys": 77}, "triton.short", "triton.short"),
        ((8, 10, 4096, 64), {"keys": 77, "trains": False}, "sdpa.cudnn", "sdpa.cudnn"),
        ((8, 10, 4096, 80), {"keys": 77}, "triton.short", "triton.short"),
        ((8, 10, 4096, 80), {"keys": 77, "dropout_p": 0.1}, "triton.portable", "triton.portable"),
        ((64, 12, 50, 128), {"keys": 357, "is_causal": True, "trains": False}, *["triton.portable"] * 2),
        ((8, 10, 128, 256), {}, "triton.portable", "triton.portable"),
    ],
)
def test_an_h100s_order_follows_options_head_size_and_length(shape, options, without_fa4, with_fa4):
    assert first_choice("sm_90", shape, **options) == without_fa4
    assert first_choice("sm_90", shape, {"flash.fa4": "4.0.0b43"}, **options) == with_fa4


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((8, 12, 2048, 64), "triton.hopper"),
        ((2, 12, 2048, 64), "triton.portable"),
        ((384, 4, 384, 32), "triton.hopper"),
        ((64, 4, 384, 32), "triton.portable"),
        ((8, 12, 2048, 128), "triton.portable"),
    ],
)
def test_a_learned_bias_takes_hoppers_kernels_if_it_is_large(shape, expected):
    bias = torch.empty(1, *shape[1:3], shape[2], dtype=torch.float16, device="meta", requires_grad=True)
    assert first_choice("sm_90", shape, bias=bias) == expected


@pytest.mark.parametrize(
    ("kv_heads", "rows", "expected"),
    [(16, 1, "triton.short"), (8, 1, "triton.portable"), (1, 1, "triton.portable"), (1, 17, "triton.short")],
)
def test_a_large_group_that_decodes_on_few_keys_reads_them_once(kv_heads, rows, expected):
    query, key = (
        torch.empty(100, *sizes, 64, dtype=torch.float16, device="meta")
        for sizes in ((32, rows), (kv_heads, 60))
    )
    assert (
        attnx.explain(query, key, key, enable_gqa=True, device="sm_90", assume=NO_BUILD).backend == expected
    )


def test_a_causal_call_is_as_long_as_the_keys_that_it_sees():
    prefill = {"shape": (1, 32, 128, 128), "keys": 48000, "trains": False, "is_causal": True, "softcap": 9.0}
    assert first_choice("sm_90", **prefill, q_offset=48000 - 128) == "triton.hopper"
    assert first_choice("sm_90", **prefill) == "triton.portable"


def test_the_order_on_cdna_counts_the_backward():
    call = ("gfx942", (2, 16, 4096, 128), {"flash.ck": "2.8.3"})
    assert first_choice(*call, trains=False) == "flash.ck"
    assert first_choice(*call, trains=True) == "sdpa.flash"


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("sm_75", "sdpa.efficient"),
        ("sm_80", "flash.fa2"),
        ("sm_89", "flash.fa2"),
        ("sm_100", "sdpa.cudnn"),
        ("sm_120", "flash.fa2"),
        ("gfx1100", "sdpa.flash"),
    ],
)
def test_other_cards(device, expected):
    assert first_choice(device, (2, 16, 4096, 128), {"flash.fa2": "2.8.3"}) == expected


@pytest.mark.parametrize("step", [1, -1])
def test_a_backends_assumed_version_beats_its_familys(step):
    assume = dict([("flash.fa4", "4.0.0b43"), ("flash", None)][::step])
    offers = attnx.feature_table("sm_90", assume=assume).to_dict()
    assert (offers["flash.fa4"]["available"], offers["flash.fa2"]["available"]) == (True, False)


def test_a_shortlist_follows_an_h100s_order_through_every_length(monkeypatch):
    monkeypatch.setattr(registry, "_probe", lambda *_: Installation("3.6.0"))
    monkeypatch.setattr(router, "_shortlists", BoundedCache(8))
    chosen = set()
    operands = frozenset({"query", "key", "value"})
    table = torch.empty(16, 33, device="meta")
    kinds = [
        *itertools.product([{}, {"softcap": 9.0}, {"is_causal": True}], [frozenset(), operands]),
        ({"relative_bias": table}, operands | {"relative_bias"}),
    ]
    for options, gradients in kinds:
        for length in (
            1,
            2,
            8,
            9,
            16,
            17,
            65,
            128,
            129,
            *range(64, 9000, 190),
        ) * 2:  # the second time, cuDNN's builds are spent
            x = torch.empty(2, 16, length, 64, dtype=torch.float16, device="meta")
            call = Call(x, x, x, 0.1, **options)
            spec = describe(call, find_device("sm_90"), gradients)
            expected = decide(spec, None).backend
            assert router.shortlist(spec, None).find_for(call).backend.name == expected
            chosen.add(expected)
    assert len(router._shortlists) == len(kinds)
    assert len(chosen) >= 4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "cu_seqlens_q": torch.zeros(3),
            "cu_seqlens_k": torch.zeros(3),
            "max_seqlen_q": 2,
            "max_seqlen_k": 4,
        },
        {"cache_seqlens": torch.zeros(3), "block_table": torch.zeros(3, 11)},
    ],
    ids=["dense", "packed", "paged"],
)
def test_the_lengths_that_choose_a_class_are_those_of_the_description(options):
    query, key = torch.empty(3, 2, 5, 8), torch.empty(3, 2, 7, 8)
    call = Call(query, key, key, 0.1, **options)
    spec = describe(call, find_device("sm_90"), frozenset())
    assert lengths_of(call) == (spec.q_rows, spec.q_len, spec.kv_len)


@pytest.mark.parametrize(("card", "triton"), [("sm_110", "3.6.0"), ("gfx1250", "3.6.0"), ("sm_101", "3.8.0")])
def test_a_card_that_its_triton_cannot_compile_for_goes_elsewhere(card, triton):
    assert first_choice(card, (2, 4, 512, 64), {"triton": triton}, softcap=9.0) == "chunked"
    other = "3.6.0" if triton != "3.6.0" else "3.9.0"
    assert first_choice(card, (2, 4, 512, 64), {"triton": other}, softcap=9.0) == "triton.portable"


def test_explain_says_when_a_call_takes_a_slow_path():
    x = torch.empty(8, 16, 1, 576, dtype=torch.float64, device="meta")
    slow, forced, on_cpu = (
        attnx.explain(x, x, x, softcap=9.0, **options)
        for options in ({"device": "sm_90"}, {"device": "sm_90", "backend": "chunked"}, {"device": "cpu"})
    )
    assert [(x.backend, x.is_slow_path) for x in (slow, forced, on_cpu)] == [
        ("chunked", i == 0) for i in range(3)
    ]
    assert slow.why.startswith("a slow path")


def test_long_calls_avoid_the_portable_kernels_on_a_triton_that_hoppers_do_not_admit():
    shape, newer = (2, 16, 8192, 128), {"triton.hopper": "3.10.0"}
    assert first_choice("sm_90", shape, newer) == "sdpa.cudnn"
    assert first_choice("sm_90", shape, newer | {"flash.fa4": "4.0.0b43"}) == "flash.fa4"
