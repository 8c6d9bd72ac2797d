"""A repeated call takes a shortcut, which gives what the full path would and serves no other call."""

import gc
import inspect
import weakref
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnx
from attnx._api import sdpa
from attnx._routing import registry
from attnx._runtime import shortcuts
from attnx._tools.conformance import CASES, build
from attnx.compat.flex_attention import create_block_mask, noop_mask
from tests.conformance.support import BACKENDS, DEVICE, OWN_KERNELS, case_parameters, skip_if_refused

attend = attnx.scaled_dot_product_attention
WARM_UP = 3  # the second call makes the shortcut, and the third one's backward is the first to be bound
HALF = torch.float16 if DEVICE.type == "cuda" else torch.float32


@pytest.fixture(autouse=True)
def _nothing_kept():
    registry.forget_choices()


@pytest.fixture
def full_calls(monkeypatch):
    """The calls that took no shortcut."""
    calls, eager_context = [], sdpa.eager_context
    monkeypatch.setattr(sdpa, "eager_context", lambda *x: calls.append(1) or eager_context(*x))
    return calls


def operands(trains=False, dtype=HALF, length=9):
    return [torch.randn(2, 2, length, 40, device=DEVICE, dtype=dtype, requires_grad=trains) for _ in range(3)]


def step(tensors, d_out, **options):
    torch.manual_seed(1)
    out = attend(*tensors, **options)
    return out, *torch.autograd.grad(out, tensors, d_out)


def warm_up(function):
    for _ in range(WARM_UP):
        function()


_NAMED = (
    *("plain", "inference", "gqa", "head-20", "layout-odd", "d-out-constant", "only-d-key", "top-left-wide"),
    *("dropout-gqa", "sinks-learned-64", "lse", "mask-LS", "bias-LS", "pair-bias", "t5", "decode-padding"),
    *("alibi-learned", "short-everything"),
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", case_parameters([case for case in CASES if case.name in _NAMED]))
def test_a_shortcut_gives_the_bits_of_the_full_path(case, backend, full_calls):
    if DEVICE.type == "cpu":  # the interpreter takes no shortcut in bfloat16, and is slow
        case = replace(case, dtype=torch.float32, q_len=min(case.q_len, 7), kv_len=9)
    problem = build(replace(case, deterministic=backend in OWN_KERNELS), DEVICE)
    skip_if_refused(problem, backend)

    def run():
        torch.manual_seed(1)
        leaves = problem.with_leaves()
        results = [x for x in leaves.run(backend) if x is not None]
        learned = [leaves.arguments[name] for name in case.gradients]
        d_results = [torch.randn_like(x) for x in results]
        if case.d_out_layout == "constant":
            d_results = [x.new_ones(()).expand_as(x) for x in results]
        return *results, *(torch.autograd.grad(results, learned, d_results) if learned else ())

    expected, *_, found = (run() for _ in range(WARM_UP + 1))
    is_repeatable = backend in OWN_KERNELS or DEVICE.type == "cpu"
    torch.testing.assert_close(
        found, expected, **dict.fromkeys(("rtol", "atol"), 0 if is_repeatable else 0.02)
    )
    assert [x.stride() for x in found] == [x.stride() for x in expected]
    assert len(full_calls) == 2


def test_every_argument_tells_calls_apart(full_calls):
    def floats(*shape):
        return torch.randn(shape, device=DEVICE, dtype=HALF)

    given = dict(zip(("query", "key", "value"), operands(), strict=True))
    others = {
        "query": floats(2, 2, 8, 40), "key": floats(1, 2, 9, 40), "value": floats(2, 2, 9, 8),
        "attn_mask": floats(9, 9), "dropout_p": 0.5, "is_causal": True, "scale": 1.0, "enable_gqa": True,
        "bias": floats(9, 9), "relative_bias": floats(2, 3), "alibi_slopes": floats(2), "window": (1, 1),
        "softcap": 1.0, "sinks": floats(2), "q_offset": 1, "return_lse": True, "deterministic": True,
        "backend": "math", "score_mod": lambda score, *_: score, "mask_mod": noop_mask, "return_max": True,
        "block_mask": create_block_mask(noop_mask, None, None, 9, 9, DEVICE),
    }  # fmt: skip
    assert set(others) == set(inspect.signature(attend).parameters)
    with attnx.use_backend("chunked"):
        warm_up(lambda: attend(**given))
        assert len(full_calls) == 2
        for name, other in others.items():
            full_calls.clear()
            attend(**given | {name: other})
            assert full_calls, name


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
        lambda x: x._neg_view(),
        lambda x: x.clone().requires_grad_(),
        lambda x: x[:1].expand_as(x),
    ],
    ids=["strides", "alignment", "lazy sign", "gradient", "expanded"],
)
@pytest.mark.parametrize("backend", [None, *OWN_KERNELS])
def test_another_tensor_of_the_same_shape_is_not_mistaken(change, backend, full_calls):
    query, key, value = operands(dtype=torch.float16)
    warm_up(lambda: attend(query, key, value, backend=backend))
    found = attend(query, key, value := change(value), backend=backend)
    assert (len(full_calls), found.requires_grad) == (3, value.requires_grad)
    torch.testing.assert_close(found, attend(query, key, value, backend="math"), rtol=0, atol=4e-3)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"is_causal": True}, {"is_causal": 1}),
        ({"enable_gqa": False}, {"enable_gqa": 0}),
        ({"window": (1, 0)}, {"window": (1.0, 0)}),
        ({"q_offset": 1}, {"q_offset": 1.0}),
    ],
)
def test_an_equal_value_of_a_wrong_type_is_still_refused(good, bad):
    tensors = operands()
    warm_up(lambda: attend(*tensors, **good))
    with pytest.raises((attnx.InvalidInputError, TypeError)):
        attend(*tensors, **bad)


def test_forcing_is_obeyed_after_a_shortcut(monkeypatch):
    tensors = operands()
    warm_up(lambda: attend(*tensors, softcap=2.0))
    with attnx.use_backend("sdpa"), pytest.raises(attnx.UnsupportedError):
        attend(*tensors, softcap=2.0)
    monkeypatch.setenv("ATTNX_BACKEND", "sdpa")
    with pytest.raises(attnx.UnsupportedError):
        attend(*tensors, softcap=2.0)


@pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning")
@pytest.mark.parametrize("first", [name for name in BACKENDS if name.startswith(("triton", "sdpa"))])
def test_torchs_tools_still_see_a_call_that_has_a_shortcut(first):
    tensors, backend = operands(True, torch.float16), f"{first},math"
    d_out = torch.randn_like(tensors[0])

    def results(backend):
        warm_up(lambda: step(tensors, d_out, backend=backend))
        query, key, value = tensors
        with FlopCounterMode(display=False) as counter:
            step(tensors, d_out, backend=backend)
        with forward_ad.dual_level():
            dual = attend(forward_ad.make_dual(query, d_out), key, value, backend=backend)
            tangent = forward_ad.unpack_dual(dual).tangent
        batched = torch.vmap(lambda x: attend(x, key, value, backend=backend))(torch.stack([query, -query]))
        (first,) = torch.autograd.grad(attend(*tensors, backend=backend), query, d_out, create_graph=True)
        assert counter.get_total_flops() > 0
        return tangent, batched, *torch.autograd.grad(first, key, d_out)

    torch.testing.assert_close(results(backend), results("math"), rtol=0, atol=0.02)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", OWN_KERNELS)
def test_a_checkpoint_drops_the_same_weights_whichever_run_has_the_shortcut(backend, reentrant):
    tensors, options = (
        operands(True, torch.float16),
        {"dropout_p": 0.5, "backend": backend, "deterministic": True},
    )
    d_out = torch.randn_like(tensors[0])
    expected = step(tensors, d_out, **options)[1:]
    registry.forget_choices()
    for _ in range(WARM_UP):
        torch.manual_seed(1)
        checkpoint(lambda *x: attend(*x, **options), *tensors, use_reentrant=reentrant).backward(d_out)
        torch.testing.assert_close(tuple(x.grad for x in tensors), expected, rtol=0, atol=0)
        for x in tensors:
            x.grad = None


@pytest.mark.parametrize("backend", [None, *OWN_KERNELS])
def test_a_bound_backward_follows_the_layout_of_each_gradient(backend):
    tensors = operands(True, torch.float16)
    d_out = torch.randn_like(tensors[0])
    warm_up(lambda: step(tensors, d_out, backend=backend))
    for other in (d_out.transpose(1, 2).contiguous().transpose(1, 2), d_out[:1].expand_as(d_out), d_out):
        found, expected = step(tensors, other, backend=backend), step(tensors, other, backend="math")
        torch.testing.assert_close(found, expected, rtol=0, atol=0.01)


@pytest.mark.gpu
def test_a_shortcut_follows_torchs_flag_for_tf32(monkeypatch):
    tensors = operands(dtype=torch.float32)
    warm_up(lambda: attend(*tensors, backend="triton"))
    exact = attend(*tensors, backend="triton")
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < (attend(*tensors, backend="triton") - exact).abs().max() < 1e-2


@pytest.mark.parametrize("backend", [None, *OWN_KERNELS])
def test_a_shortcut_keeps_no_tensor(backend):
    storages = []
    for _ in range(WARM_UP + 1):
        tensors = operands(True, torch.float16)
        results = step(tensors, torch.ones_like(tensors[0]), backend=backend)
        storages += [weakref.ref(x.untyped_storage()) for x in (*tensors, *results)]
        del tensors, results
    if DEVICE.type == "cpu":
        gc.collect()  # Triton's interpreter leaves cycles
    # Autograd's GPU thread lets go of a backward's results only a moment after it has handed them over.
    torch.ones((), device=DEVICE, requires_grad=True).exp().backward()
    assert shortcuts.by_key
    assert [storage() is None for storage in storages] == [True] * len(storages)


def test_shortcuts_stay_bounded(monkeypatch):
    monkeypatch.setattr(shortcuts, "MOST_KEYS", 4)
    for length in range(1, 20):
        tensors = operands(length=length)
        attend(*tensors, backend="chunked"), attend(*tensors, backend="chunked")
        assert 0 < len(shortcuts.by_key) <= 4
