"""chunked against the formula, with tiles so small that every call crosses many of their edges."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import attnx
from attnx._core.call import DIFFERENTIABLE_FIELDS, Call
from attnx._core.dropout import with_dropout_seeds
from attnx._tools.conformance import CASES, check
from attnx.backends.chunked import CHUNKED, _fused, _packed, _positions, _sequences, _slabs
from attnx.backends.math import MathBackend

B, H, L, S = 4, 4, 13, 18


@pytest.fixture(params=["small tiles", "one tile", "values unread"])
def tiling(request, monkeypatch):
    if request.param != "one tile":
        monkeypatch.setattr(_slabs, "CPU_TILE_SIZE", 200 if request.param == "small tiles" else 1300)
        monkeypatch.setattr(_slabs, "CPU_TILE_ROWS", (4, 5))
        monkeypatch.setattr(_slabs, "SMALL_TILE_SIZE", 1)
        monkeypatch.setattr(_positions, "SMALL_TILE_SIZE", 1)
    if request.param == "values unread":  # the path of a GPU that is capturing a graph
        monkeypatch.setattr(_slabs, "reads_freely", lambda x: False)
        monkeypatch.setattr(_packed, "is_capturing", lambda x: True)


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def make_call(batch=B, rows=L, keys=S, **options):
    operands = rand(batch, H, rows, 6), rand(batch, 2, keys, 6), rand(batch, 2, keys, 3)
    return with_dropout_seeds(Call(*operands, 0.4, return_lse=True, **options))


def position_terms(sequences):
    return {"relative_bias": rand(H, 7), "alibi_slopes": rand(sequences, H), "sinks": rand(H)}


def results(backend, call):
    if call.cache_seqlens is not None:
        return backend.attend(call)
    fields = {name: getattr(call, name) for name in DIFFERENTIABLE_FIELDS}
    leaves = {
        n: x.detach().requires_grad_() for n, x in fields.items() if x is not None and x.is_floating_point()
    }
    outputs = backend.attend(call._replace(**leaves))[: 1 + call.return_lse]
    weights = [torch.arange(x.numel()).view(x.shape).sin().to(x) for x in outputs]
    return *outputs, *torch.autograd.grad(outputs, list(leaves.values()), weights)


def assert_matches_formula(call):
    torch.testing.assert_close(results(CHUNKED, call), results(MathBackend(), call), rtol=1e-9, atol=1e-9)


def with_rows(value):
    return rand(1, 1, L, S).index_fill(2, torch.tensor([0, 7]), value)


DENSE = {
    "plain": dict,
    "causal, rows without keys": lambda: {"is_causal": True, "q_offset": -7},
    "window past the last key": lambda: {"window": (2, 1), "q_offset": 12, **position_terms(B)},
    "window of one key": lambda: {"window": (0, 0), "relative_bias": rand(H, 1)},
    "wide relative bias": lambda: {"relative_bias": rand(H, 61), "alibi_slopes": rand(H)},
    "narrow relative bias": lambda: {"relative_bias": rand(H, 3), "q_offset": 3},
    "offset per entry": lambda: {"q_offset": ints(-20, 0, 5, 40), "window": (6, 2), **position_terms(B)},
    "banded mask": lambda: {"attn_mask": torch.ones(1, 1, L, S).triu(3).tril(6).bool(), **position_terms(B)},
    "mask of rows": lambda: {"attn_mask": rand(B, 1, L, 1) > 0, "bias": rand(1, H, 1, 1)},
    "grouped terms": lambda: {"attn_mask": rand(2, 1, 1, S) > 0, "bias": rand(2, H, L, S)},
    "hidden rows": lambda: {"attn_mask": with_rows(-torch.inf)},
    "lowest rows": lambda: {"attn_mask": with_rows(torch.finfo(torch.float64).min)},
    "everything": lambda: {
        "attn_mask": rand(B, H, L, S) > -1,
        "bias": rand(B, 1, L, S),
        "is_causal": True,
        "window": (9, None),
        "q_offset": 5,
        "softcap": 1.5,
        "dropout_p": 0.3,
        **position_terms(B),
    },
}


@pytest.mark.parametrize("case", DENSE)
def test_dense(tiling, case):
    assert_matches_formula(make_call(**DENSE[case]()))


def test_nan_in_padding_has_no_effect(tiling):
    visible = torch.arange(S) < ints(0, 3, 11, S)[:, None, None, None]
    call = make_call(attn_mask=visible)
    for x in (call.key, call.value):
        x.masked_fill_(~visible.transpose(2, 3), torch.nan)
    assert_matches_formula(call)


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "dropout_p": 0.2}, {"window": (2, 1)}])
def test_packed(tiling, options):
    offsets = {"cu_seqlens_q": ints(0, 0, 2, 3, 10, 11), "cu_seqlens_k": ints(0, 2, 2, 9, 13, 16)}
    offsets |= {"max_seqlen_q": 7, "max_seqlen_k": 8}
    assert_matches_formula(make_call(1, q_offset=None, **offsets, **options, **position_terms(5)))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("scale", [0.4, -0.4, 300.0])
@pytest.mark.parametrize("return_lse", [False, True])
def test_packed_sequences_on_the_fused_kernel(monkeypatch, is_causal, scale, return_lse):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    offsets = {"cu_seqlens_q": ints(0, 3, 23, 40), "cu_seqlens_k": ints(0, 5, 25, 50)}
    call = make_call(1, 41, 52, q_offset=None, is_causal=is_causal, **offsets)
    assert_matches_formula(call._replace(value=rand(1, 2, 52, 6), scale=scale, return_lse=return_lse))


@pytest.mark.parametrize("q_offset", [None, 0])
def test_packed_sequences_keep_their_nan_to_themselves(tiling, q_offset):
    offsets = {"cu_seqlens_q": ints(0, 3, 3, 9, 11), "cu_seqlens_k": ints(0, 7, 9, 14, 17)}
    options = {"is_causal": True, "window": (1, 0), "alibi_slopes": rand(4, H)}
    call = make_call(1, q_offset=q_offset, max_seqlen_q=6, max_seqlen_k=7, **offsets, **options)
    out, lse, d_query, d_key, d_value, d_slopes = results(MathBackend(), call)
    call.query[:, :, 3:9] = call.query[:, :, 11:] = torch.nan
    for x in (call.key, call.value):
        x[:, :, 7:14] = x[:, :, 17:] = torch.nan
        x[:, :, slice(3) if q_offset is None else slice(3, 7)] = torch.nan  # out of the first one's reach
    rows, keys = [0, 1, 2, 9, 10, 11, 12], [*range(9), *range(14, S)]
    for backend in (CHUNKED, MathBackend()):
        *found, slopes = results(backend, call)
        for x, expected, kept in zip(
            found, (out, lse, d_query, d_key, d_value), (rows, rows, rows, keys, keys), strict=True
        ):
            torch.testing.assert_close(x[:, :, kept], expected[:, :, kept])
        torch.testing.assert_close(slopes[[0, 1, 3]], d_slopes[[0, 1, 3]])


@pytest.mark.parametrize("name", [x.name for x in CASES if x.out_of_reach and x.head_size == 64])
def test_keys_out_of_reach_when_no_value_is_read(name, monkeypatch):
    monkeypatch.setattr(_slabs, "reads_freely", lambda x: False)
    monkeypatch.setattr(_packed, "is_capturing", lambda x: True)
    check(next(case for case in CASES if case.name == name), "chunked", torch.device("cpu"))


def test_the_fused_kernel_takes_no_option_that_it_does_not_name():
    call = Call(*torch.randn(3, 1, 1, 16, 8), 0.3)
    (slab,) = _sequences.whole_slabs(call)
    taken = {name for name in Call._field_defaults if _fused.takes(call._replace(**{name: 1}), slab)}
    layouts = {"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "cache_seqlens", "block_table"}
    scales = {"k_scale", "v_scale"}  # which loading a slab applies
    assert taken - {"forced"} == {"is_causal", "q_offset", "return_lse", "deterministic", *layouts, *scales}


def paged_call(lengths, table, **options):
    call = make_call(
        rows=3, q_offset=None, is_causal=True, cache_seqlens=lengths, block_table=table, **options
    )
    return call._replace(key=rand(7, 2, 5, 6), value=rand(7, 2, 5, 3))


@pytest.mark.parametrize("window", [None, (3, 0)])
def test_paged(tiling, window):
    table = torch.randint(7, (B, 4), dtype=torch.int32)
    assert_matches_formula(paged_call(ints(0, 2, 11, 20), table, window=window, **position_terms(B)))


def test_wild_indices_stay_in_bounds(tiling):
    wild = ints(5, -3, 2**31 - 1, -(2**31))
    packed = make_call(1, q_offset=None, cu_seqlens_q=wild, cu_seqlens_k=wild.flip(0), **position_terms(3))
    packed = packed._replace(max_seqlen_q=L, max_seqlen_k=S)
    paged = paged_call(wild, wild.repeat(B, 1), **position_terms(B))
    for call in (packed, paged, paged._replace(window=(2, 0)), make_call(q_offset=wild, **position_terms(B))):
        assert all(x.isfinite().all() for x in results(CHUNKED, call))


def test_autocast_does_not_lower_the_precision():
    call = Call(*torch.randn(3, 1, 2, 9, 8), 0.3, return_lse=True)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = results(CHUNKED, call)
    torch.testing.assert_close(under_autocast, results(CHUNKED, call), rtol=0, atol=0)


class ProductFlops(TorchDispatchMode):
    """Counts the products that really run. torch's own counter is told the formula's count instead."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"is_causal": True}, 0.6),
        ({"window": (31, 0)}, 0.2),
        ({"attn_mask": torch.arange(1024).view(1, 1, 1, -1) < 256}, 0.25),
    ],
)
def test_hidden_keys_cost_no_products(options, share):
    def flops(**options):
        with ProductFlops() as counter:
            CHUNKED.attend(Call(*torch.randn(3, 1, 1, 1024, 4), 1.0, softcap=9.0, **options))
        return counter.total

    assert 0 < flops(**options) <= share * flops()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_no_tensor_outgrows_a_tile():
    call = Call(*torch.randn(3, 1, 2, 2048, 4), 1.0, relative_bias=torch.randn(2, 65), return_lse=True)
    with LargestTensor() as largest:
        results(CHUNKED, call)
    assert 2048 < largest.size <= _slabs.CPU_TILE_SIZE


@pytest.mark.gpu
def test_a_captured_graph_reads_the_current_offsets():
    query, key, value = torch.randn(3, 40, H, 16, device="cuda")
    offsets, slopes = ints(0, 10, 40).cuda(), torch.rand(2, H, device="cuda")

    def attend(backend):
        return attnx.varlen_attention(
            query, key, value, offsets, offsets, 40, 40, is_causal=True, alibi_slopes=slopes, backend=backend
        )

    attend("chunked")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend("chunked")
    offsets.copy_(ints(0, 25, 33))
    graph.replay()
    torch.testing.assert_close(out, attend("math"), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_a_captured_backward_keeps_sequences_apart():
    leaves = [torch.randn(40, H, 16, device="cuda") for _ in range(3)]
    for x in leaves:
        x[:10] = torch.nan
        x.requires_grad_()
    offsets = ints(0, 10, 25, 40).cuda()

    def step(backend):
        out = attnx.varlen_attention(*leaves, offsets, offsets, 15, 15, is_causal=True, backend=backend)
        return [x[10:] for x in (out.detach(), *torch.autograd.grad(out, leaves, out.detach()))]

    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step("chunked")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = step("chunked")
    graph.replay()
    torch.testing.assert_close(found, step("math"), rtol=1e-4, atol=1e-4)
