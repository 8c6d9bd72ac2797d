"""The kernel that rotates and appends, against the plain torch path."""

import os
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attnx
from attnx.compat import _append
from attnx.compat import flash_attn as flash
from attnx.compat._cache import Cache, NewTokens, Step
from attnx.compat._rotary import Rotary
from attnx.compat._validity import Validity

pytest.importorskip("triton")
from attnx.compat import _append_kernel


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Has any device behave as a GPU does, and lists the kernel's runs."""
    runs, append = [], _append_kernel.append
    monkeypatch.setattr("attnx._runtime.indices.may_read", lambda _: False)
    if not torch.cuda.is_available():
        monkeypatch.setattr(_append, "_wants_kernel", lambda _: True)
    monkeypatch.setattr(_append_kernel, "append", lambda *given: runs.append(given) or append(*given))
    return runs


def compare(
    device, lengths, rows=None, table=None, padding=None, rotary=None,
    dtype=torch.float16, tokens=(2, 2), heads=(4, 2), sizes=(16, 16), positions=16, page_size=8,
):  # fmt: skip
    """Check that both paths agree for two sequences and 4 pages, and give which sequences are sound.

    `rotary` is the number of pairs and the two flags. Unused memory surrounds every axis of the caches.
    """

    def randn(*shape):
        return torch.randn(shape).to(device, dtype)

    def indices(x):  # strided, and 64 bits wide only if they must be
        if not isinstance(x, list):
            return x
        x = torch.tensor(x, device=device)
        return torch.stack([x, x], -1).to(torch.int32 if x.abs().max() < 2**31 else torch.int64)[..., 0]

    query = randn(2, heads[0], tokens[0], sizes[0]).transpose(1, 2)
    if rotary is not None:
        rotary = Rotary(*randn(2, positions, rotary[0]), *rotary[1:])
    new = NewTokens(*(randn(2, tokens[1], heads[1], size) for size in sizes), rotary)
    memory = [randn(6, page_size + 2, heads[1] + 2, size + 16) for size in sizes]
    pages = indices(table) if rows is None else indices(rows)[:, None]

    def run(is_kernel):
        copies, validity = [x.clone() for x in memory], Validity()
        keys, values = (x[1 : 3 if pages is None else 5, 1:-1, 1:-1, 8:-8] for x in copies)
        step = Step(query, Cache(keys, values, pages, rows is not None), indices(lengths), indices(padding))
        assert _append._suits_kernel(step, new)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_append, "_suits_kernel", lambda *_: is_kernel)
            step = _append.append(step, new, validity)
        found = [
            x.tolist() for x in (validity.mask, step.lengths, step.cache.table, step.padding) if x is not None
        ]
        return found, [step.query, *copies]

    (found, floats), (expected, expected_floats) = run(True), run(False)
    assert found == expected
    # A GPU may fuse a product with a sum, which changes nothing where the products are exact.
    tolerance = 1e-6 if dtype == torch.float32 and rotary and device.type == "cuda" else 0
    torch.testing.assert_close(floats, expected_floats, rtol=tolerance, atol=tolerance)
    return found[0]


SOUND = {
    "rows": {"lengths": [0, 6]},
    "one length": {"lengths": 1, "rotary": (8, True, True)},
    "batch index": {"lengths": [3, 5], "rows": [3, 0], "rotary": (8, False, True)},
    "left padding": {"lengths": [3, 5], "rows": [2, 1], "padding": [3, 0], "rotary": (3, False, False)},
    "across pages": {"lengths": [7, 14], "table": [[2, 0], [-1, 3]], "rotary": (3, True, True)},
    "more queries": {"lengths": [0, 7], "tokens": (3, 1), "rotary": (8, False, True)},
    "more keys": {"lengths": [0, 5], "tokens": (1, 3), "rotary": (8, True, False)},
    "odd sizes": {"lengths": [1, 2], "sizes": (11, 5), "heads": (3, 3), "rotary": (5, False, True)},
    "blocks of heads": {"lengths": [1, 2], "sizes": (192, 128), "heads": (10, 5), "rotary": (32, True, True)},
    "float32": {
        "lengths": [7, 0],
        "table": [[1, 0], [2, 9]],
        "rotary": (4, False, True),
        "dtype": torch.float32,
    },
    "pages of one": {"lengths": [1, 0], "table": [[9, 3, 1], [0, 2, 9]], "page_size": 1},
}


@pytest.mark.parametrize("case", SOUND.values(), ids=SOUND)
def test_the_kernel_does_what_torch_does(case, device):
    assert compare(device, **case) == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("case", SOUND.values(), ids=SOUND)
def test_bfloat16(case, device):
    assert compare(device, **case | {"dtype": torch.bfloat16}) == [True, True]


UNSOUND = {
    "no room": {"lengths": [7, 6]},
    "negative length": {"lengths": [-1, 0], "rotary": (8, True, True)},
    "length past 32 bits": {"lengths": [2**32 + 1, 1], "table": [[0], [1]]},
    "row": {"lengths": [1, 1], "rows": [4, 3]},
    "negative row": {"lengths": [1, 1], "rows": [-1, 1]},
    "row past 32 bits": {"lengths": [1, 1], "rows": [2**32, 1]},
    "padding": {"lengths": [1, 1], "padding": [2, 1]},
    "negative padding": {"lengths": [1, 1], "padding": [-1, 0]},
    "first page": {"lengths": [7, 7], "table": [[-1, 0], [1, 2]]},
    "second page": {"lengths": [7, 7], "table": [[0, 4], [1, 2]]},
    "page past 32 bits": {"lengths": [0, 0], "table": [[2**32], [1]]},
    "key's position": {"lengths": [3, 2], "positions": 4, "rotary": (8, True, False)},
    "query's position": {"lengths": [2, 1], "positions": 4, "tokens": (3, 1), "rotary": (8, False, True)},
}


@pytest.mark.parametrize("case", UNSOUND.values(), ids=UNSOUND)
def test_a_sequence_with_a_bad_index_writes_nothing(case, device):
    assert compare(device, **case) == [False, True]


@pytest.mark.gpu
def test_a_bad_page_far_into_a_long_append(device):
    table = [[0] * 299 + [4], [4] + [1] * 299]
    assert compare(device, [0, 0], table=table, tokens=(1, 300), page_size=1) == [False, False]


@pytest.mark.gpu
def test_a_cache_of_more_elements_than_32_bits_count():
    cache = torch.zeros(2**15 + 1, 256, 4, 64, dtype=torch.float16, device="cuda")  # 4 GiB
    q, k, v = torch.randn(3, 1, 1, 2, 64).to(cache)
    table = torch.tensor([[2**15]], dtype=torch.int32, device="cuda")
    step = Step(q, Cache(cache[:, :, :2], cache[:, :, 2:], table), 5, None)
    _append_kernel.append(step, NewTokens(k, v, None))
    assert torch.equal(cache[-1, 5], torch.cat([k, v], 2)[0, 0])


def call_arguments(device):
    q, k, v = torch.randn(3, 2, 1, 2, 8, device=device)
    k_cache, v_cache = torch.randn(3, 4, 2, 2, 8, device=device).unbind(2)
    cos, sin = torch.randn(2, 4, 4, device=device)
    lengths = torch.tensor([3, 4], device=device)  # the second sequence has no room
    names = "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens"
    return dict(zip(names.split(), (q, k_cache, v_cache, k, v, cos, sin, lengths), strict=True))


def test_the_call_takes_one_launch_and_tells_torch_of_its_writes(device, launches, monkeypatch):
    def run():
        torch.manual_seed(0)
        arguments = call_arguments(device)
        caches = arguments["k_cache"], arguments["v_cache"] = [
            arguments[x].clone() for x in ("k_cache", "v_cache")
        ]
        rows, padding = torch.tensor([[2, 0], [1, 0]], device=device)
        out = flash.flash_attn_with_kvcache(**arguments, cache_batch_idx=rows, cache_leftpad=padding)
        assert all(x._version > 0 for x in caches)
        return out, caches

    found = run()
    assert found[0].isnan().flatten(1).all(1).tolist() == [False, True]
    monkeypatch.setattr(_append, "_wants_kernel", lambda _: False)
    torch.testing.assert_close(found, run(), equal_nan=True)
    assert len(launches) == 1


@pytest.mark.parametrize("is_inference", [False, True])
def test_interleaved_caches_suit_the_kernel(is_inference, device, launches):
    with torch.inference_mode(is_inference):
        flash.flash_attn_with_kvcache(**call_arguments(device))
    assert len(launches) == 1


UNSUITED = {
    "strided columns": lambda x: {"k": x["k"].mT.contiguous().mT},
    "float64 tables": lambda x: {"rotary_cos": x["rotary_cos"].double()},
    "lazily negated": lambda x: {"v": torch._neg_view(x["v"])},
    "values within the keys": lambda x: {"v_cache": x["k_cache"][..., :4], "v": x["v"][..., :4]},
    "a query within the cache": lambda x: {"q": x["k_cache"][:2, 3:]},
    "no new tokens": lambda x: {"k": x["k"][:, :0], "v": x["v"][:, :0]},
}


@pytest.mark.parametrize("change", UNSUITED.values(), ids=UNSUITED)
def test_what_the_kernel_cannot_take_goes_to_torch(change, device, launches):
    arguments = call_arguments(device)
    flash.flash_attn_with_kvcache(**arguments | change(arguments))
    assert not launches


def test_a_tracer_sees_the_writes(device, launches):
    graph = make_fx(lambda *x: flash.flash_attn_with_kvcache(*x))(*call_arguments(device).values())
    assert "index_put_" in graph.code
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "count"), [("triton", 1), ("math", 0)])
def test_forcing_another_backend_leaves_triton_out(backend, count, device, launches):
    with attnx.use_backend(backend):
        flash.flash_attn_with_kvcache(**call_arguments(device))
    assert len(launches) == count


COMPILE = """
import torch
from attnx._core.device import find_device
from attnx.backends.triton.runtime.compiler import compile_kernel
from attnx.compat._append_kernel import PLANS, plan_inputs
from attnx.compat._cache import Cache, NewTokens, Step
from attnx.compat._rotary import Rotary

x = torch.empty(4, 16, 8, 128, dtype=torch.bfloat16, device="meta")
table = x[:, 0, 0].int()
step = Step(x, Cache(x, x, table), table[:, 0], None)
inputs = plan_inputs(step, NewTokens(x, x, Rotary(x[0, 0, :, :64], x[0, 0, :, :64], False, True)))
for arch, code, wide_store in (("sm_90", "ptx", "st.global.v4"), ("gfx942", "amdgcn", "store_dwordx2")):
    card = find_device(arch)
    (launch,) = PLANS.plan(card, *inputs).launches
    assert wide_store in compile_kernel(launch, card).asm[code], arch
"""


@pytest.mark.slow
def test_it_compiles_with_wide_stores():
    subprocess.run([sys.executable, "-c", COMPILE], env={**os.environ, "TRITON_INTERPRET": "0"}, check=True)
