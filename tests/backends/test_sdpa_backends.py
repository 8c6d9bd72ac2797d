"""The adapters of torch's kernels. Without a GPU, stand-ins hold them to the operators' demands."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import attnx
from attnx._core.call import Call
from attnx._core.device import find_device
from attnx._routing import registry
from attnx._tools.conformance import Case, build
from attnx.backends.chunked import ChunkedBackend
from attnx.backends.math import MathBackend
from attnx.backends.sdpa import _base
from tests.conformance.support import assert_right_or_refused

GPU_KERNELS = ["sdpa.cudnn", "sdpa.flash", "sdpa.efficient"]
SEED, OFFSET = torch.tensor(11), torch.tensor(12)


def formula(query, key, value, scale, is_causal, mask=None, q_offset=0):
    assert scale > 0
    for x in (query, key, value):
        assert x.stride(3) == 1
        assert x.shape[3] % 8 == x.data_ptr() % 16 == 0
        assert x.stride(2) > 0
        assert all(stride * x.itemsize % 16 == 0 for stride in x.stride()[:3])
    if mask is not None:
        assert (mask.shape, mask.dtype) == ((*query.shape[:3], key.shape[2]), query.dtype)
        assert [stride % 8 for stride in mask.stride()] == [0, 0, 0, 1]
    return MathBackend().attend(Call(query, key, value, scale, mask, is_causal=is_causal, q_offset=q_offset))


def stored_like(query, out):
    """cuDNN and torch's flash kernel order the output's axes in memory like the query's."""
    if out.shape != query.shape:
        assert 0 not in query.stride()  # torch 2.11 would make that axis the innermost
        return out
    return torch.empty_like(query).copy_(out)


def formula_gradients(d_out, operands, *options):
    """By hand, since autograd does not record inside a dispatch mode."""
    query, key, value = operands
    scale, is_causal, mask, q_offset = options
    out, lse = formula(*operands, *options)
    group = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    weights = (query @ key.mT * scale + (0 if mask is None else mask) - lse[..., None]).exp().nan_to_num(0)
    if is_causal:
        weights = weights.tril(q_offset)
    d_scores = weights * (d_out @ value.mT - (d_out * out).sum(3, keepdim=True)) * scale
    per_head = (d_scores.mT @ query, weights.mT @ d_out)
    return d_scores @ key, *(x.unflatten(1, (-1, group)).sum(2) for x in per_head)


class StandIns(TorchDispatchMode):
    """The GPU operators on CPU tensors. Arguments are bound by torch's own schemas, and recorded."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__.removeprefix("_scaled_dot_product")
        if "attention" not in name or "for_cpu" in name:
            return func(*args, **kwargs or {})
        schema = func._schema.arguments
        bound = {a.name: a.default_value for a in schema} | (kwargs or {})
        bound |= {a.name: x for a, x in zip(schema, args, strict=False)}
        self.calls.append(bound)
        return getattr(self, name)(**bound)

    def _cudnn_attention(self, query, key, value, scale, is_causal, compute_log_sumexp, **_):
        out, lse = formula(query, key, value, scale, is_causal)
        lse = lse[..., None] if compute_log_sumexp else None
        return stored_like(query, out), lse, None, None, 0, 0, SEED, OFFSET, None

    def _cudnn_attention_backward(self, grad_out, query, key, value, out, logsumexp, scale, is_causal, **_):
        assert grad_out.stride() == out.stride()
        torch.testing.assert_close(logsumexp, formula(query, key, value, scale, is_causal)[1][..., None])
        return formula_gradients(grad_out, (query, key, value), scale, is_causal, None, 0)

    def _flash_attention(self, query, key, value, scale, is_causal, **_):
        out, lse = formula(query, key, value, scale, is_causal, None, key.shape[2] - query.shape[2])
        return stored_like(query, out), lse, None, None, query.shape[2], key.shape[2], SEED, OFFSET, None

    def _flash_attention_backward(self, grad_out, query, key, value, logsumexp, scale, is_causal, **rest):
        assert logsumexp.is_contiguous()
        assert (rest["max_q"], rest["max_k"]) == (query.shape[2], key.shape[2])
        offset = key.shape[2] - query.shape[2]
        return formula_gradients(grad_out, (query, key, value), scale, is_causal, None, offset)

    def _efficient_attention(self, query, key, value, attn_bias, scale, is_causal, compute_log_sumexp, **_):
        assert key.shape[1] == value.shape[1] == query.shape[1]
        assert compute_log_sumexp or key.stride(1) or value.stride(1)  # or it takes its faulty shortcut
        out, lse = formula(query, key, value, scale, is_causal, attn_bias)
        lse = torch.nn.functional.pad(lse.nan_to_num(neginf=0), (0, -lse.shape[2] % 32), value=torch.inf)
        return out, lse if compute_log_sumexp else lse[..., :0], SEED, OFFSET

    def _efficient_attention_backward(self, grad_out_, query, key, value, bias, out, logsumexp, **rest):
        assert out.is_contiguous()
        assert logsumexp.shape[2] % 32 == 0
        assert logsumexp[..., query.shape[1] :].isposinf().all()
        d_out, *operands = (x.transpose(1, 2) for x in (grad_out_, query, key, value))
        gradients = formula_gradients(d_out, operands, rest["scale"], rest["custom_mask_type"] == 1, bias, 0)
        return *(x.transpose(1, 2) for x in gradients), None


def step(name, call, d_out=None):
    """The output and the three gradients from a backend, whatever the device."""
    leaves = [x.detach().requires_grad_() for x in call[:3]]
    out, _ = registry.backends()[name].attend(Call(*leaves, *call[3:]))
    if d_out is None:
        d_out = torch.arange(out.shape[3], dtype=out.dtype).cos().expand(out.shape)
    return out, *torch.autograd.grad(out, leaves, d_out)


def assert_matches_formula(name, call, d_out=None):
    with StandIns() if name in GPU_KERNELS else torch.enable_grad():
        found = step(name, call, d_out)
    torch.testing.assert_close(found, step("math", call, d_out), rtol=1e-4, atol=1e-4)


LAYOUTS = {
    "contiguous": lambda heads: torch.randn(2, heads, 9, 8),
    "transposed": lambda heads: torch.randn(2, 9, heads, 8).transpose(1, 2),
    "odd head size": lambda heads: torch.randn(2, heads, 9, 5),
    "misaligned": lambda heads: torch.randn(2, heads, 9, 12)[..., 1:9],
    "strided": lambda heads: torch.randn(2, heads, 8, 9).mT,
    "expanded": lambda heads: torch.randn(1, 1, 9, 8).expand(2, heads, 9, 8),
    "one row expanded": lambda heads: torch.randn(2, heads, 1, 8).expand(2, heads, 9, 8),
}


@pytest.mark.parametrize("name", [*GPU_KERNELS, "sdpa.cpu"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scale", [0.3, 0.0, -0.3])
def test_any_layout_and_scale(name, layout, scale):
    assert_matches_formula(name, Call(*map(LAYOUTS[layout], (4, 2, 2)), scale, is_causal=True))


@pytest.mark.parametrize("name", GPU_KERNELS)
@pytest.mark.parametrize("rows", [1, 16])
def test_transposed_views_are_not_copied(name, rows):
    kv_heads = 4 if name == "sdpa.efficient" else 2
    query, d_out = torch.randn(2, 3, rows, 4, 8).transpose(2, 3)
    key, value = torch.randn(3, 16, 2, kv_heads, 8).permute(2, 0, 3, 1, 4)
    with StandIns() as kernels:
        step(name, Call(query, key, value, 0.3), d_out)
    for arguments in kernels.calls:
        passed = [arguments[field].data_ptr() for field in ("query", "key", "value")]
        assert passed == [x.data_ptr() for x in (query, key, value)]
    assert arguments.get("grad_out", arguments.get("grad_out_")).data_ptr() == d_out.data_ptr()


SHARED = {"heads": (3, 1), "batch": (1, 4), "both": (1, 1)}


def expanded(shared, length, size=8, **like):
    return torch.randn(*SHARED[shared], length, size, **like).expand(3, 4, length, size)


def stored_elements(x):
    return x.untyped_storage().nbytes() // x.itemsize


@pytest.mark.parametrize("name", GPU_KERNELS)
@pytest.mark.parametrize("shared", SHARED)
@pytest.mark.parametrize(("heads", "size"), [(4, 8), (8, 8), (4, 5)])
def test_what_is_shared_reaches_the_operators_shared(name, shared, heads, size):
    query = expanded(shared, 5, size) if heads == 4 else torch.randn(3, heads, 5, size)
    call = Call(query, expanded(shared, 9, size), expanded(shared, 9, size), 0.3)
    assert_matches_formula(name, call)
    with StandIns() as kernels:
        step(name, call)
        registry.backends()[name].attend(call)
    repeats = heads // 4 if (name, shared) == ("sdpa.efficient", "batch") else 1  # it has no GQA
    for arguments in kernels.calls:
        for field, x in zip(("query", "key", "value"), call, strict=False):
            assert stored_elements(arguments[field]) <= stored_elements(x) // size * 8 * repeats


def test_cudnn_takes_an_expanded_query_beside_another_value_size():
    with StandIns():
        call = Call(expanded("both", 5, 16), expanded("both", 9, 16), expanded("both", 9), 0.3)
        found = registry.backends()["sdpa.cudnn"].attend(call)[0]
    torch.testing.assert_close(found, MathBackend().attend(call)[0])


@pytest.mark.parametrize("name", ["sdpa.cpu", "chunked"])
@pytest.mark.parametrize("shared", SHARED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shared_keys_are_not_copied_out_on_a_cpu(name, shared, dtype):
    key = expanded(shared, 2048, 64, dtype=dtype)
    with LargestStorage() as largest:
        attnx.scaled_dot_product_attention(expanded(shared, 1, 64, dtype=dtype), key, key, backend=name)
    assert largest.size <= key.numel() // 3


class LargestStorage(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, stored_elements(result))
        return result


EXPANDED_CALLS = [
    Case("training", heads=4, q_len=19, is_causal=True),
    Case("gqa", heads=4, kv_heads=2, q_len=19),
    Case("decoding", heads=6, q_len=1, kv_len=33, gradients=()),
    Case("value-size", q_len=19, value_size=32),
]


@pytest.mark.parametrize("name", [*(pytest.param(x, marks=pytest.mark.gpu) for x in GPU_KERNELS), "sdpa.cpu"])
@pytest.mark.parametrize("shared", [(0,), (1,), (0, 1)], ids=["batch", "heads", "both"])
@pytest.mark.parametrize("case", EXPANDED_CALLS, ids=lambda case: case.name)
def test_the_real_kernels_are_right_on_expanded_operands(name, shared, case):
    problem = build(case, torch.device("cpu" if name == "sdpa.cpu" else "cuda"))
    first = tuple(slice(1 if dim in shared else None) for dim in range(2))
    for fields in (("key", "value"), ("query",), ("query", "key", "value")):
        views = {x: problem.arguments[x][first].expand(problem.arguments[x].shape) for x in fields}
        assert_right_or_refused(problem.changed(**views), name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_KERNELS)
@pytest.mark.parametrize("shared", SHARED)
def test_shared_keys_are_not_copied_out_on_a_gpu(name, shared):
    like = {"dtype": torch.bfloat16, "device": "cuda"}
    query, key = torch.randn(3, 4, 2, 128, **like), expanded(shared, 2**16, 128, **like)
    if name not in attnx.explain(query, key, key).fitting:
        pytest.skip(f"{name} does not run here")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attnx.scaled_dot_product_attention(query, key, key, backend=name)
    assert torch.cuda.max_memory_allocated() - before < key.numel() * key.itemsize / 4


@pytest.mark.parametrize("name", ["sdpa.cudnn", "sdpa.efficient", "sdpa.cpu"])
@pytest.mark.parametrize("size", [8, 5])
def test_keys_after_the_last_causal_query_never_reach_the_kernel(name, size):
    call = Call(torch.randn(2, 4, 5, size), *torch.randn(2, 2, 2, 9, size), 0.3, is_causal=True)
    call.key[:, :, 5:] = call.value[:, :, 5:] = torch.nan
    assert_matches_formula(name, call)
    with StandIns() if name in GPU_KERNELS else torch.no_grad():
        out = registry.backends()[name].forward(call, False).out  # as a compiled graph calls it
    torch.testing.assert_close(out, MathBackend().attend(call)[0])


def test_torchs_own_derivative_serves_no_call_with_another_option():
    call = Call(*(torch.randn(2, 3, 9, 8, requires_grad=True) for _ in range(3)), 0.3, softcap=5.0)
    with StandIns():
        out, _ = registry.backends()["sdpa.cudnn"].attend(call)
    assert not out.grad_fn.name().startswith("ScaledDotProduct")


def weighted_sum(out, leaves):
    return torch.autograd.grad(out, leaves, out.detach().mT.contiguous().mT, retain_graph=True)


def second_order(out, leaves):
    first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), leaves, retain_graph=True)


def batched(out, leaves):
    d_outs = torch.stack([out.detach(), out.detach().cos()])
    return torch.autograd.grad(out, leaves, d_outs, is_grads_batched=True, retain_graph=True)


@pytest.mark.parametrize(("name", "q_offset"), [("sdpa.cudnn", 0), ("sdpa.flash", 4)])
@pytest.mark.parametrize("differentiate", [weighted_sum, second_order, batched])
@pytest.mark.parametrize("learned", [(0, 1, 2), (1,)])
def test_torchs_own_derivative_serves_every_kind_of_backward(name, q_offset, differentiate, learned, device):
    like = {"device": device, "dtype": torch.bfloat16 if device.type == "cuda" else torch.float32}
    operands = [torch.randn(2, 2, n, 16, **like, requires_grad=i in learned) for i, n in enumerate((5, 9, 9))]
    call, leaves = Call(*operands, 0.3, is_causal=True, q_offset=q_offset), [operands[i] for i in learned]
    exact = MathBackend().attend(call)[0]
    with StandIns() if device.type == "cpu" else torch.enable_grad():
        out = registry.backends()[name].attend(call)[0]
        assert out.grad_fn.name().startswith("ScaledDotProduct")
        found = differentiate(out, leaves) + weighted_sum(out, leaves)
    for x, expected in zip(found, differentiate(exact, leaves) + weighted_sum(exact, leaves), strict=True):
        assert (x - expected).norm() < 8 * torch.finfo(x.dtype).eps * expected.norm()


def test_a_backward_that_raised_leaves_nothing_behind(monkeypatch):
    leaves = [torch.randn(2, 3, 9, 8, requires_grad=True) for _ in range(3)]
    call = Call(*leaves, 0.3)
    with StandIns():
        out = registry.backends()["sdpa.cudnn"].attend(call)[0]
        with monkeypatch.context() as patch:
            patch.setattr(StandIns, "_cudnn_attention_backward", None)
            with pytest.raises(TypeError):
                second_order(out, leaves)
        found = weighted_sum(out, leaves)
    torch.testing.assert_close(found, weighted_sum(MathBackend().attend(call)[0], leaves))


def test_one_cudnn_plan_meets_one_layout_when_the_querys_strides_tie():
    query = torch.randn(12, 2, 8).unfold(0, 9, 1).transpose(2, 3)
    call = Call(query, *torch.randn(2, 4, 2, 9, 8), 0.3)
    with StandIns() as kernels:
        step("sdpa.cudnn", call)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
            step("sdpa.cudnn", call)
    assert kernels.calls[1]["grad_out"].stride() == kernels.calls[3]["grad_out"].stride()


def test_a_saved_tensor_hook_may_change_strides():
    call = Call(*map(LAYOUTS["transposed"], (2, 2, 2)), 0.3)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert_matches_formula("sdpa.cudnn", call)


@pytest.mark.parametrize("name", ["sdpa.flash", "sdpa.efficient"])
def test_the_backward_gets_the_forwards_random_state(name):
    with StandIns() as kernels:
        step(name, Call(*torch.randn(3, 1, 2, 9, 8), 0.3, dropout_p=0.25))
    forward, backward = kernels.calls
    assert forward["dropout_p"] == backward["dropout_p"] == 0.25
    assert (backward["philox_seed"], backward["philox_offset"]) == (SEED, OFFSET)


@pytest.mark.parametrize("name", ["sdpa.efficient", "sdpa.cpu"])
@pytest.mark.parametrize("shape", [(2, 1, 1, 43), (1, 1, 5, 43), (2, 4, 5, 1), (1, 4, 1, 43)])
def test_bool_masks(name, shape):
    call = Call(torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 2, 43, 8), 0.3, torch.rand(shape) > 0.5)
    if call.has_key_padding:
        call.attn_mask[0] = False
        for x in (call.key, call.value):
            x.masked_fill_(~call.attn_mask.mT, torch.nan)
    assert_matches_formula(name, call)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("has_gradient", [True, False])
def test_cpu_row_of_huge_mask_values(fill, has_gradient):
    mask, d_out = torch.zeros(1, 1, 20, 20), torch.randn(1, 2, 20, 8)
    mask[:, :, 3] = fill
    d_out[:, :, 3] *= has_gradient
    assert_matches_formula("sdpa.cpu", Call(*torch.randn(3, 1, 2, 20, 8), 0.3, mask), d_out)


def test_cpu_sums_long_half_gradients_in_float32():
    rows = 2**17  # each adds a half to the gradient of either value
    query, key = (torch.zeros(1, 1, length, 8, dtype=torch.bfloat16) for length in (rows, 2))
    *_, d_value = step("sdpa.cpu", Call(query, key, key, 1.0), torch.ones_like(query))
    assert d_value.unique().tolist() == [rows / 2]


def test_cpu_float32_mask_beside_float64():
    operands = torch.randn(3, 1, 2, 20, 8, dtype=torch.float64)
    assert_matches_formula("sdpa.cpu", Call(*operands, 0.3, torch.randn(1, 1, 20, 20)))


@pytest.mark.parametrize("is_causal", [False, True])
def test_cpu_lse_tells_an_empty_row_from_an_lse_of_zero(is_causal):
    mask = torch.tensor([[True, False, False], [False, False, True], [False, False, False]])
    zeros = torch.zeros(1, 1, 3, 8)
    _, lse = attnx.scaled_dot_product_attention(
        zeros, zeros, zeros, mask, is_causal=is_causal, return_lse=True, backend="sdpa.cpu"
    )
    assert lse.flatten().tolist() == [0, -torch.inf if is_causal else 0, -torch.inf]


@pytest.mark.parametrize("keys", [3, 15, 16, 40])
def test_cpu_does_not_hide_a_nan_query(keys):
    query, key = torch.randn(1, 1, 2, 8), torch.randn(1, 1, keys, 8)
    query[0, 0, 0, 0] = torch.nan
    out = attnx.scaled_dot_product_attention(query, key, key, backend="sdpa.cpu")
    assert out.isnan().all(3).flatten().tolist() == [True, False]


@pytest.mark.parametrize("name", ["sdpa.cpu", "chunked"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_does_not_hide_a_nan_score_among_scores_of_minus_infinity(name, dtype):
    query, key = torch.ones(1, 1, 16, 8, dtype=dtype), -torch.ones(1, 1, 35, 8, dtype=dtype)
    query[0, 0, 2, 0], key[0, 0, 34, 0] = torch.inf, 0
    out = attnx.scaled_dot_product_attention(query, key, key, backend=name)
    assert out.isnan().all(3).flatten().tolist() == [row == 2 for row in range(16)]


def test_cpu_keeps_its_kernel_for_an_lse_that_is_truly_zero(monkeypatch):
    monkeypatch.setattr(ChunkedBackend, "forward", None)
    query, value = torch.zeros(1, 4, 20, 8), torch.randn(1, 2, 20, 8)
    _, lse = registry.backends()["sdpa.cpu"].attend(Call(query, value, value, 0.3, is_causal=True))
    assert not lse[:, :, 0].any()


def test_cpu_overflow_behind_a_bool_mask_has_no_effect():
    call = Call(*torch.rand(3, 1, 2, 20, 8), 0.3, torch.ones(1, 1, 20, 20, dtype=torch.bool).tril())
    call.key[:, :, 10, 0] = torch.inf
    out, _ = registry.backends()["sdpa.cpu"].attend(call)
    assert out[:, :, :10].isfinite().all()
    torch.testing.assert_close(out, MathBackend().attend(call)[0], equal_nan=True)


def fitting(device, shape, keys, trains=False, value_size=None, dtype=torch.bfloat16, **options):
    batch, heads, _, size = shape
    shapes = shape, (batch, heads, keys, size), (batch, heads, keys, value_size or size)
    operands = (torch.empty(s, dtype=dtype, device="meta", requires_grad=trains) for s in shapes)
    names = attnx.explain(*operands, device=device, **options).fitting
    return {name.removeprefix("sdpa.") for name in names if name.startswith("sdpa.")}


def meta_mask(dtype):
    return torch.empty(256, 256, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("device", "shape", "keys", "options", "expected"),
    [
        ("sm_90", (2, 4, 256, 64), 256, {"trains": True, "scale": -1.0}, {"cudnn", "flash", "efficient"}),
        ("sm_90", (2, 4, 256, 192), 256, {"trains": True, "value_size": 128}, {"cudnn", "efficient"}),
        ("sm_90", (2, 4, 256, 64), 256, {"attn_mask": meta_mask(torch.bool)}, {"efficient"}),
        ("sm_90", (2, 4, 256, 64), 256, {"attn_mask": meta_mask(torch.bfloat16)}, set()),
        ("sm_90", (2, 4, 256, 64), 256, {"dropout_p": 0.1}, {"flash", "efficient"}),
        ("sm_90", (2, 4, 256, 64), 256, {"trains": True, "deterministic": True}, {"efficient"}),
        ("sm_90", (2, 4, 192, 64), 192, {"trains": True}, {"flash", "efficient"}),
        ("sm_90", (2, 4, 1, 64), 256, {"trains": True}, {"flash", "efficient"}),
        ("sm_90", (2, 4, 1, 64), 256, {}, {"cudnn", "flash", "efficient"}),
        ("sm_100", (2, 4, 1, 64), 256, {}, {"flash", "efficient"}),
        ("sm_90", (65537, 1, 4, 64), 4, {}, set()),
        ("sm_90", (1, 64, 2**18, 128), 256, {"trains": True}, set()),
        ("sm_86", (2, 4, 256, 200), 256, {"trains": True}, {"efficient"}),
        ("sm_75", (2, 4, 256, 64), 256, {}, set()),
        ("gfx942", (2, 4, 256, 64), 256, {}, {"flash", "efficient"}),
        ("gfx942", (2, 4, 256, 64), 256, {"return_lse": True}, set()),
        ("gfx942", (2, 4, 256, 64), 256, {"dtype": torch.float32}, set()),
        ("gfx1100", (2, 4, 256, 64), 256, {"dtype": torch.float32}, {"efficient"}),
        ("gfx942", (2, 4, 256, 64), 128, {"is_causal": True}, set()),
        ("gfx942", (2, 4, 256, 64), 512, {"is_causal": True}, {"efficient"}),
        ("gfx942", (2, 4, 256, 64), 256, {"trains": True, "dropout_p": 0.1}, {"flash"}),
    ],
)
def test_routing_avoids_the_faults(device, shape, keys, options, expected):
    assert fitting(device, shape, keys, **options) == expected


@pytest.mark.parametrize("is_served", [True, False])
def test_the_rocm_probe_ignores_torchs_switches_and_leaves_them(is_served, monkeypatch):
    card, switches = find_device("gfx942"), torch.backends.cuda
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "empty", lambda *shape, dtype, device: torch.zeros(shape, dtype=dtype))
    monkeypatch.setattr(_base, "probe", lambda _: card)
    for is_on in (switches.flash_sdp_enabled, switches.mem_efficient_sdp_enabled):
        with sdpa_kernel(SDPBackend.MATH):
            problem = _base.rocm_problem(card, lambda _, is_on=is_on: is_on() and is_served)
            assert (problem is None, is_on()) == (is_served, False)


def test_a_missing_operator_is_reported(monkeypatch):
    backend = registry.backends()["sdpa.cpu"]
    monkeypatch.setattr(backend, "operators", ("_gone",))
    assert "aten::_gone" in backend.probe(find_device("cpu")).problem.problem


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="cuDNN is NVIDIA's")
def test_cudnn_plans_serve_any_gradient_strides_beside_torchs_own():
    call = Call(*torch.randn(3, 2, 256, 3, 64, dtype=torch.bfloat16, device="cuda").transpose(2, 3), 0.125)
    d_out = torch.randn(2, 3, 256, 64, dtype=torch.bfloat16, device="cuda")
    leaves = [x.detach().requires_grad_() for x in call[:3]]
    torch.nn.functional.scaled_dot_product_attention(*leaves).backward(d_out)
    expected = step("math", call, d_out)
    for gradient in (d_out, torch.empty_like(call.query).copy_(d_out)):
        torch.testing.assert_close(step("sdpa.cudnn", call, gradient), expected, rtol=0.02, atol=0.02)
