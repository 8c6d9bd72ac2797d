"""Which build takes which call, on cards and in versions that are only named."""

import pytest
import torch

import attnx
from attnx._core.options import Feature
from attnx._routing import registry

SLOPES = torch.empty(8, device="meta")
ALIBI = {"alibi_slopes": SLOPES, "is_causal": True}


def objections(backend, version, device, *, trains=True, shape=(2, 8, 256, 64), keys=None, **options):
    query = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=trains)
    key = torch.empty(keys or shape, dtype=torch.bfloat16, device="meta")
    decision = attnx.explain(
        query, key, key, enable_gqa=True, device=device, assume={backend: version}, backend=backend, **options
    )
    assert (decision.backend == backend) == (backend not in decision.rejected)
    return " ".join(map(str, decision.rejected.get(backend, [])))


@pytest.mark.parametrize("device", ["gfx90a", "gfx942", "gfx1100"])
@pytest.mark.parametrize("version", ["2.7.1", "2.7.4.post1", "2.7.4.post1+rocm6.3", "2.7.4+git1234abc"])
def test_alibi_never_trains_on_amd_triton_2_7(version, device):
    assert "backward ignores ALiBi" in objections("flash.amd_triton", version, device, **ALIBI)
    assert not objections("flash.amd_triton", version, device, trains=False, **ALIBI)
    assert not objections("flash.amd_triton", "2.8.0.post2", device, **ALIBI)


@pytest.mark.parametrize("device", ["gfx1030", "gfx1100", "gfx1151", "gfx1201"])
@pytest.mark.parametrize("version", ["2.7.4.post1", "2.8.3", "2.8.3.post2"])
def test_ck_is_not_offered_on_rdna(version, device):
    assert f"not on {device}" in objections("flash.ck", version, device)


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("sm_75", set()),
        ("sm_80", {"fa2"}),
        ("sm_89", {"fa2"}),
        ("sm_90", {"fa2", "fa3", "fa4"}),
        ("sm_100", {"fa2", "fa4"}),
        ("sm_120", {"fa2", "fa4"}),
        ("gfx908", set()),
        ("gfx90a", {"ck", "amd_triton"}),
        ("gfx950", {"ck", "amd_triton"}),
        ("gfx1201", {"amd_triton"}),
        ("gfx1170", set()),
        ("gfx1250", set()),
    ],
)
def test_the_builds_that_train_on_a_card(device, expected):
    query = torch.empty(2, 8, 256, 64, dtype=torch.float16, device="meta", requires_grad=True)
    assume = {"flash": "2.8.3", "flash.fa3": "3.0.0b1", "flash.fa4": "4.0.0b43"}
    fitting = attnx.explain(query, query, query, is_causal=True, device=device, assume=assume).fitting
    assert {name.removeprefix("flash.") for name in fitting if name.startswith("flash.")} == expected


HUGE = {"shape": (16, 32, 32768, 128)}  # 2^31 elements, though one batch entry has far fewer
WIDE_DROPOUT = {"shape": (2, 8, 256, 256), "dropout_p": 0.1}


@pytest.mark.parametrize(
    ("backend", "device", "refused", "taken", "options"),
    [
        ("flash.fa2", "sm_80", "2.6.3", "2.7.0.post2", {}),
        ("flash.fa2", "sm_120", "2.7.2.post1", "2.7.3+cu128torch2.7", {}),
        ("flash.fa2", "sm_90", "2.8.3+cu12torch2.8cxx11abiTRUE", "2.8.3.post2+cu13", HUGE),
        ("flash.fa2", "sm_90", "2.8.3.post1", "2.8.4", HUGE),
        ("flash.fa4", "sm_90", "4.0.0b5", "4.0.0b100", {}),
        ("flash.fa4", "sm_100", "4.0.0b42", "4.0.0", {}),
        ("flash.ck", "gfx950", "2.7.4.post1", "2.8.0.post2", {}),
        ("flash.amd_triton", "gfx942", "2.7.4.post1", "2.8.3", {"keys": (2, 2, 256, 64)}),
        ("flash.amd_triton", "gfx942", "2.7.4.post1", "2.8.3", {"shape": (1, 2, 1025, 64)}),
    ],
)
def test_versions_compare_rightly(backend, device, refused, taken, options):
    assert objections(backend, refused, device, **options)
    assert not objections(backend, taken, device, **options)


@pytest.mark.parametrize(
    ("backend", "device", "options", "words"),
    [
        ("flash.fa2", "sm_86", WIDE_DROPOUT, "launches no kernel"),
        ("flash.fa2", "sm_88", WIDE_DROPOUT, "launches no kernel"),
        ("flash.fa2", "sm_120", WIDE_DROPOUT, "launches no kernel"),
        ("flash.fa2", "sm_90", {"return_lse": True}, "gradient of the lse is dropped"),
        ("flash.fa2", "sm_90", {"softcap": 30.0, "dropout_p": 0.1}, "softcap with dropout"),
        ("flash.fa2", "sm_90", {"shape": (65536, 1, 4, 64)}, "65535"),
        ("flash.ck", "gfx942", {"softcap": 30.0}, "softcap is ignored"),
        ("flash.ck", "gfx942", {"shape": (1, 8, 65537, 64), **ALIBI}, "16 bits"),
        ("flash.ck", "gfx942", {"shape": (1, 1, 2049, 128), "deterministic": True}, "quadratic memory"),
        ("flash.ck", "gfx942", {"shape": (1, 1, 1025, 256), "deterministic": True}, "quadratic memory"),
        ("flash.ck", "gfx942", {"shape": (4, 32, 2048, 128), "deterministic": True}, "32 bits"),
        ("flash.ck", "gfx942", {"shape": (1, 32, 2**17, 128)}, "2 GiB"),
        ("flash.ck", "gfx942", {"shape": (1, 32, 2**18, 128), "trains": False}, "2 GiB"),
        ("flash.amd_triton", "gfx942", {"window": (8, 0)}, "window is ignored"),
        ("flash.amd_triton", "gfx942", {"dropout_p": 0.1}, "constant seed"),
        ("flash.amd_triton", "gfx942", HUGE, "overflow"),
        ("flash.fa3", "sm_90", {"deterministic": True}, "ignore the deterministic flag"),
    ],
)
def test_a_refusal_names_the_fault(backend, device, options, words):
    assert words in objections(backend, "2.8.3", device, **options)


@pytest.mark.parametrize("device", ["sm_80", "sm_90"])
def test_wide_heads_train_with_dropout_where_shared_memory_allows(device):
    assert not objections("flash.fa2", "2.8.3", device, **WIDE_DROPOUT)


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (1, 8, 2048, 128), "deterministic": True},
        {"shape": (16, 32, 2**16, 128)},
        {"shape": (1, 32, 2**17, 128), "trains": False},
    ],
)
def test_ck_takes_calls_just_within_its_limits(options):
    assert not objections("flash.ck", "2.8.3", "gfx942", **options)


@pytest.mark.parametrize("name", registry.members("flash"))
def test_no_build_declares_what_it_cannot_see(name):
    capabilities = registry.backends()[name].capabilities
    assert not capabilities.features & {Feature.KEY_PADDING, Feature.Q_OFFSET, Feature.DROPOUT_KEYS}
    assert all(fault.source.startswith("https://github.com/") for fault in capabilities.faults)
