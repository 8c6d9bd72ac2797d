"""torch.compile, torch.export, fake tensors and the operators behind them."""

import contextlib
import io
from dataclasses import replace

import pytest
import torch
import torch._inductor.config
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnx
from attnx import scaled_dot_product_attention as sdpa
from attnx._core.call import Call, Gradients
from attnx._runtime import ops, schemas
from attnx.backends.chunked import CHUNKED, ChunkedBackend
from attnx.backends.kernel import Forward
from attnx.backends.math import MathBackend
from attnx.plugin import Feature
from tests.calls import CALLS, HEADS, TRITON_ROUTES, dense, inputs, packed, paged, registered, results, routes


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # Probing for vector instructions and precompiling headers would take most of this file's time.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def compiling(may_compile):
    return torch.compiler.set_stance("default" if may_compile else "fail_on_recompile")


def assert_agrees(candidate, function, *arguments, **options):
    with attnx.use_backend("math"):
        expected = results(function, *arguments, **options)
    assert_close(results(candidate, *arguments, **options), expected, atol=2e-5, rtol=1e-4)


def head_options():
    shapes = {"relative_bias": (HEADS, 5), "alibi_slopes": (1, HEADS), "sinks": (HEADS,)}
    terms = {name: torch.rand(shape, requires_grad=True) for name, shape in shapes.items()}
    return terms | {"window": (3, None), "softcap": 5.0, "scale": 0.4, "return_lse": True}


@pytest.mark.parametrize("call", CALLS)
def test_one_graph_serves_every_length(call):
    function = compiled(call, dynamic=True)
    for step, lengths in enumerate(((6, 11), (9, 9), (13, 7), (3, 70))):
        with compiling(step == 0):
            assert_agrees(function, call, *inputs(call, *lengths, trains=True), **head_options())


def test_decoding_takes_one_more_graph_and_routes_by_its_real_lengths():
    function = compiled(dense, dynamic=True)
    with routes() as seen:
        for step, lengths in enumerate(((6, 11), (9, 9), (1, 12), (1, 13))):
            with compiling(step in (0, 2)):
                function(*inputs(dense, *lengths))
    assert seen == ["chunked", "sdpa.cpu", "sdpa.cpu", "sdpa.cpu"]


def test_masks_biases_and_offsets_in_five_dimensions():
    def attend(x, mask, bias, offsets):
        return sdpa(x, x, x, mask, is_causal=True, bias=bias, q_offset=offsets)

    x, bias = torch.randn(2, 3, 2, 5, 8, requires_grad=True), torch.randn(3, 1, 5, 5, requires_grad=True)
    arguments = x, torch.rand(2, 1, 1, 1, 5) > 0.3, bias, torch.randint(3, (2, 3))
    assert_agrees(compiled(attend), attend, *arguments)


def test_inductor_trains_at_any_length():
    def both(*tensors):
        return dense(*tensors[:3]), packed(*tensors[3:])

    function = compiled(both, "inductor", dynamic=True)
    for step, lengths in enumerate(((6, 11), (9, 9))):
        tensors = [x for call in (dense, packed) for x in inputs(call, *lengths, trains=True)]
        with compiling(step == 0):
            assert_agrees(function, both, *tensors)


def test_a_causal_bias():
    def attend(q, k, v, mask):
        return sdpa(q, k, v, mask, enable_gqa=True)

    function = compiled(attend, dynamic=True)
    for step, lengths in enumerate(((5, 7), (6, 11), (3, 9))):
        operands = inputs(dense, *lengths)
        with compiling(step == 0):
            assert_close(function(*operands, causal_lower_right(*lengths)), dense(*operands, backend="math"))


def test_forcing_inside_and_outside_the_compiled_function(monkeypatch):
    @compiled
    def twice(x):
        with attnx.use_backend("sdpa"):
            y = sdpa(x, x, x)
        return sdpa(y, y, y)

    x = torch.randn(1, 2, 4, 8)
    with routes() as seen:
        twice(x)
        with attnx.use_backend("chunked"):
            twice(x)
        twice(x)
        monkeypatch.setenv("ATTNX_BACKEND", "chunked")
        twice(x)
    assert seen == ["sdpa.cpu", "sdpa.cpu", "sdpa.cpu", "chunked"] * 2


@pytest.mark.parametrize("call", CALLS)
def test_autocast(call):
    q, k, v, *indices = inputs(call)
    with torch.autocast("cpu"):
        found = compiled(call)(q, k, v.bfloat16(), *indices)
    assert_close(found, call(q.bfloat16(), k.bfloat16(), v.bfloat16(), *indices), atol=0, rtol=0)


def test_values_and_names_are_checked_when_the_graph_runs():
    *operands, lengths, table = inputs(paged)
    with pytest.raises(attnx.InvalidInputError, match=f"cache_seqlens holds {2**32 + 8}"):
        compiled(paged)(*operands, lengths + 2**32, table)
    with pytest.raises(attnx.InvalidInputError, match="Unknown backend 'nothing'"):
        compiled(dense)(*operands, backend="nothing")
    shifted = compiled(lambda x, offset: sdpa(x, x, x, is_causal=True, q_offset=offset), dynamic=True)
    shifted(operands[0], 3)
    with pytest.raises(attnx.InvalidInputError, match=f"q_offset is {2**31}"):
        shifted(operands[0], 2**31)


def assert_backward_sees_the_mask(function, device="cpu", dtype=torch.float32, size=16):
    """With the identity for v, the output is the matrix of weights, and dv follows from it."""
    q, k, d_out = torch.randn(3, 1, 1, size, size, device=device, dtype=dtype)
    v = torch.eye(size, device=device, dtype=dtype)[None, None].clone().requires_grad_()
    out = function(q, k, v)
    out.backward(d_out)
    assert 0.35 < (out == 0).float().mean() < 0.65
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    assert_close(v.grad, out.detach().mT @ d_out, atol=tolerance, rtol=tolerance)
    return out.detach() == 0


@pytest.mark.parametrize(("backend", "budget"), [(None, 1), (None, 0), (None, 0.1), ("math", 0)])
def test_the_backward_sees_the_forwards_dropout_mask(backend, budget):
    """pytorch/pytorch#190758"""
    function = compiled(lambda *operands: sdpa(*operands, dropout_p=0.5, backend=backend))
    with torch._functorch.config.patch(activation_memory_budget=budget):
        first, second = (assert_backward_sees_the_mask(function) for _ in range(2))
    assert not torch.equal(first, second)


def test_inductor_repeats_each_mask_under_a_budget_of_nothing():
    def attend(*operands):
        return [sdpa(*operands, dropout_p=0.5) for _ in range(2)]

    def first_of_two(*operands):
        first, second = compiled(attend, "inductor")(*operands)
        assert not torch.equal(first, second)
        return first

    with torch._functorch.config.patch(activation_memory_budget=0):
        first, second = (assert_backward_sees_the_mask(first_of_two) for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="too old")
def test_dropout_within_a_regions_budget():
    def attend(*operands):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return sdpa(*operands, dropout_p=0.5)

    assert_backward_sees_the_mask(compiled(attend))


def test_dropout_in_a_compiled_checkpoint():
    def attend(*operands):
        return checkpoint(sdpa, *operands, None, 0.5, use_reentrant=False)

    assert_backward_sees_the_mask(compiled(attend))


def test_two_calls_draw_two_masks():
    x = torch.randn(1, 2, 8, 8, requires_grad=True)
    assert not torch.equal(*compiled(lambda x: [sdpa(x, x, x, dropout_p=0.5) for _ in range(2)])(x))


class PlugIn(MathBackend):
    name = "plug_in"
    capabilities = replace(MathBackend.capabilities, features=frozenset(Feature) - {Feature.DROPOUT_KEYS})


def test_a_plug_in_trains_but_may_not_draw_its_own_mask():
    operands = inputs(dense, trains=True)
    with registered(PlugIn()), routes() as seen:
        assert_agrees(compiled(dense), dense, *operands, **head_options())
        with pytest.raises(attnx.UnsupportedError, match=r"plug_in: .*dropout mask drawn outside"):
            compiled(dense)(*operands, dropout_p=0.5, backend="plug_in")
    assert seen == ["math", "plug_in"]


def test_a_forced_list_falls_through_to_math():
    with routes() as seen:
        assert_agrees(compiled(dense), dense, *inputs(dense, trains=True), backend="sdpa.cpu,math")
    assert seen == ["math"] * 2


class Untidy(ChunkedBackend):
    """Returns other strides than promised and one tensor twice, and needs its own stats."""

    name = "untidy"

    def forward(self, call, trains):
        out, lse, *_ = CHUNKED.forward(call, True)
        return Forward(out.mT.contiguous().mT, lse, torch.ones(2, *lse.shape))

    def backward(self, call, forward, d_out, d_lse, wanted):
        assert forward.stats.all()
        found = CHUNKED.backward(call, forward, d_out, d_lse, wanted)
        return Gradients(found.query.mT.contiguous().mT, *found[1:4], found.attn_mask, *found[5:])


def test_a_route_that_changes_between_the_passes_does_not_split_them():
    operands = inputs(dense, trains=True)
    out = compiled(dense)(*operands)
    with registered(Untidy()):
        found = torch.autograd.grad(out.sum(), operands)
    assert_close(found, torch.autograd.grad(dense(*operands, backend="math").sum(), operands))


def test_transforms_go_to_math():
    def per_sample(x, backend=None):
        return torch.vmap(torch.func.grad(lambda x: sdpa(x, x, x, backend=backend).square().sum()))(x)

    x = torch.randn(3, 2, 4, 8)
    assert_close(compiled(per_sample)(x), per_sample(x))
    with pytest.raises(Exception, match="only math runs a traced"):
        compiled(per_sample)(x, "chunked")


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


@pytest.mark.parametrize(("call", "strict"), [(dense, False), (dense, True), (packed, False), (paged, False)])
def test_an_exported_program_takes_any_length_and_trains(call, strict):
    rows, keys = Dim("rows"), Dim("keys")
    axis = 0 if call is packed else 2
    example = inputs(call)
    shapes = ({axis: rows}, {axis: keys}, {axis: keys}, None, None)[: len(example)]
    program = torch.export.export(Module(call), example, dynamic_shapes=(shapes,), strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for lengths in ((9, 9), (11, 4), (1, 6)):
        assert_agrees(loaded, call, *inputs(call, *lengths, trains=True))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_follows_a_flag_and_a_window_that_depend_on_lengths(strict):
    def attend(q, k, v):
        rows, keys = q.shape[2], k.shape[2]
        return sdpa(q, k, v, is_causal=rows > 1, window=(keys // 2, None), enable_gqa=True)

    shapes = ({2: Dim("rows")}, *[{2: Dim("keys")}] * 2)
    program = torch.export.export(
        Module(attend), inputs(dense), dynamic_shapes=(shapes,), strict=strict
    ).module()
    for lengths in ((1, 6), (9, 4), (0, 3)):
        assert_agrees(program, attend, *inputs(dense, *lengths, trains=True))


@pytest.mark.parametrize("mode", ["real", "symbolic"])
@pytest.mark.parametrize("call", CALLS)
def test_make_fx_records_the_operator(call, mode):
    call(*inputs(call))  # a cached route must not hide the call from the tracer
    graph = make_fx(lambda *arguments: call(*arguments), tracing_mode=mode)(*inputs(call))
    assert ops.attention in [node.target for node in graph.graph.nodes]
    assert_agrees(graph, call, *inputs(call))


@pytest.mark.parametrize("call", CALLS)
def test_fake_tensors_give_the_real_shapes(call):
    arguments = inputs(call, trains=True)
    real = results(call, *arguments, return_lse=True)
    with FakeTensorMode() as mode:
        fake = results(call, *map(mode.from_tensor, arguments), return_lse=True)
    assert [(x.shape, x.dtype) for x in fake] == [(x.shape, x.dtype) for x in real]


def operator_arguments(kind):
    q, k, v, *indices = inputs(paged if kind == "paged" else dense, trains=kind != "paged")
    mask, bias = (torch.randn(1, 1, 5, 7, requires_grad=True) for _ in range(2))
    keys = torch.randint(2**31 - 1, (2, HEADS, 12), dtype=torch.int32) | 1
    options = {
        "plain": {},
        "untidy": {
            "attn_mask": mask,
            "bias": bias,
            "dropout_p": 0.3,
            "dropout_keys": keys,
            "return_lse": True,
        },
        "paged": dict(zip(("cache_seqlens", "block_table"), indices, strict=False), q_offset=None),
    }
    return schemas.pack_named(Call(q, k, v, 0.3, is_causal=True, **options[kind]), 0)


@pytest.mark.parametrize("kind", ["plain", "untidy", "paged"])
def test_opcheck(kind):
    arguments = operator_arguments(kind)
    with registered(Untidy()) if kind == "untidy" else contextlib.nullcontext():
        verdicts = list(torch.library.opcheck(ops.attention, arguments).values())
        if kind != "paged":
            gradients = 0b11111 if kind == "untidy" else 0b111
            plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in (*arguments[:-1], gradients)]
            out, lse, stats = ops.attention(*plain)
            d_lse = torch.randn_like(lse) if kind == "untidy" else None
            backward = (torch.randn_like(out), d_lse, out, lse, stats, *plain)
            verdicts += torch.library.opcheck(ops.attention_backward, backward).values()
    assert set(verdicts) == {"SUCCESS"}


def test_opcheck_of_the_draw():
    verdicts = torch.library.opcheck(ops.redraw_keys, (torch.ones(2, 3, 4, dtype=torch.int32),))
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, TRITON_ROUTES[1]])
@pytest.mark.parametrize("call", CALLS)
def test_reduce_overhead_replays_with_new_inputs(call, backend):
    function = compiled(call, "inductor", mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for step in range(4):
        arguments = inputs(
            call, 64, 128, size=64, trains=call is not paged, device="cuda", dtype=torch.bfloat16
        )
        if call is paged:
            arguments[3].sub_(step)
        torch.compiler.cudagraph_mark_step_begin()
        found = [x.detach().clone() for x in results(function, *arguments, backend=backend)]
        assert_close(found, results(call, *arguments), atol=0.03, rtol=0.03)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "budget"), [("reduce-overhead", 1), ("default", 0)])
def test_inductor_draws_a_new_mask_at_each_step(mode, budget):
    function = compiled(lambda *operands: sdpa(*operands, dropout_p=0.5), "inductor", mode=mode)
    masks = []
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            masks.append(assert_backward_sees_the_mask(function, "cuda", torch.bfloat16, 64))
    assert len(torch.stack(masks).unique(dim=0)) == 4
