"""Functions under torch.compile, torch.export, torch.func, checkpoints and CUDA graphs."""

import io
import operator

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnx
from attnx.compat.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention
from tests.mods.formula import assert_same_step, attention, operands
from tests.mods.test_bad_input import StraightThrough
from tests.runtime.test_compile import Module, _fresh_compiler  # noqa: F401  (a fixture)


def functions(table, gate, documents, width):
    def score_mod(score, b, h, q_idx, kv_idx):
        bias = table[h, (q_idx - kv_idx) // width] + gate * (kv_idx % 3).float()
        return torch.where(q_idx > 2, torch.tanh(score), torch.nn.functional.gelu(score)) + bias / 2.5

    def in_document(b, h, q_idx, kv_idx):
        return documents[b][q_idx] == documents[b, kv_idx]

    return {"score_mod": score_mod, "mask_mod": and_masks(in_document, lambda b, h, i, j: i + width >= j)}


def captures(keys=11):
    learned = torch.randn(2, 8, requires_grad=True), torch.randn((), requires_grad=True)
    return *learned, torch.arange(keys).expand(2, -1) // 5


def attend(q, k, v, table, gate, documents, width=3):
    return attnx.scaled_dot_product_attention(q, k, v, **functions(table, gate, documents, width))


def check(function, rows=9, keys=11, *width):
    qkv, read = operands(rows, keys), captures(keys)
    expected = attention(*qkv, **functions(*read, *width or (3,)))
    assert_same_step(function(*qkv, *read, *width), expected, [*qkv, *read[:2]], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_other_lengths_tensors_and_numbers(backend):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=backend)
    check(compiled, 9, 11, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, 7, 13, 4)


def with_every_operator(number):
    names = ["eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "floordiv", "mod"]

    def score_mod(score, b, h, q_idx, kv_idx):
        place = kv_idx + 1
        for apply in (getattr(operator, name) for name in names):
            score += (apply(place, number) + 2 * apply(number, place)).sin()
        return score + (kv_idx / 2).clamp(max=number) + torch.fmod(number + q_idx, number)

    return score_mod


@pytest.mark.parametrize("kind", [int, float, torch.tensor])
def test_a_number_that_varies_meets_every_operator_in_one_graph(kind):
    qkv = [x.detach() for x in operands()]
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    for number in (3, 4, 5):
        score_mod = with_every_operator(kind(number))
        with torch.compiler.set_stance("fail_on_recompile" if number == 5 else "default"):
            torch.testing.assert_close(compiled(*qkv, score_mod), flex_attention(*qkv, score_mod))


def by_length(q, k, v):
    length = k.shape[2]
    return attnx.scaled_dot_product_attention(
        *(q, k, v),
        score_mod=lambda s, b, h, i, j: s * length**-0.25 + j / length,
        mask_mod=lambda b, h, i, j: (j == length - 1) | ((i - j).abs() <= length // 4),
    )


@pytest.mark.parametrize("tool", ["inductor", "strict export", "export"])
def test_a_function_reads_a_length_that_varies(tool):
    example, keys = tuple(x.detach() for x in operands()), {2: torch.export.Dim("keys", min=4, max=99)}
    if tool == "inductor":
        traced = torch.compile(by_length, fullgraph=True, dynamic=True)
    else:
        options = {"dynamic_shapes": ((None, keys, keys),), "strict": "strict" in tool}
        traced = torch.export.export(Module(by_length), example, **options).module()
    for qkv in (example, [x.detach() for x in operands(keys=20)]):
        torch.testing.assert_close(traced(*qkv), by_length(*qkv))


def test_a_function_that_breaks_the_graph_still_compares_with_each_number():
    def up_to(last):
        def mask_mod(b, h, q_idx, kv_idx):
            torch._dynamo.graph_break()
            return torch.logical_or(kv_idx == last, kv_idx < 2)

        return mask_mod

    qkv, compiled = operands(), torch.compile(attnx.scaled_dot_product_attention, backend="eager")
    for last in (3, 4, 5):
        torch.testing.assert_close(compiled(*qkv, mask_mod=up_to(last)), attention(*qkv, None, up_to(last)))


@pytest.mark.parametrize("learns", ["query", "table"])
def test_an_autograd_function_is_refused_when_compiled_too(learns):
    qkv, table = [x.detach() for x in operands()], torch.randn(11, requires_grad=learns == "table")
    qkv[0].requires_grad_(learns == "query")
    with pytest.raises(attnx.InvalidInputError, match=r"autograd\.Function"):
        torch.compile(flex_attention, backend="eager")(
            *qkv, lambda s, b, h, i, j: StraightThrough.apply(s + table[j])
        )


def test_a_change_in_place_is_not_lost_when_compiled():
    def score_mod(score, *_):
        score.mul_(2)
        return score

    with pytest.raises(attnx.InvalidInputError, match="calls mul_"):
        torch.compile(flex_attention, backend="eager")(*operands(), score_mod)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torch_jit_traces_a_learned_table():
    qkv, read = operands(), captures()
    check(torch.jit.trace(attend, (*qkv, *read)))


def test_the_compat_function_compiles_with_a_block_mask():
    qkv, (table, *read) = operands(), captures()
    score_mod, mask_mod = functions(table, *read, 3).values()
    block_mask = torch.compile(create_block_mask)(mask_mod, 2, None, 9, 11, "cpu", 4)
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    request = AuxRequest(lse=True, max_scores=True)
    out, found = compiled(*qkv, score_mod, block_mask, return_aux=request)
    torch.testing.assert_close(found, flex_attention(*qkv, score_mod, block_mask, return_aux=request)[1])
    assert_same_step(out, attention(*qkv, score_mod, mask_mod), [*qkv, table], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_trains(strict):
    example = [x.detach() for x in (*operands(), *captures())]
    torch.export.save(
        torch.export.export(Module(attend), tuple(example), strict=strict), file := io.BytesIO()
    )
    check(torch.export.load(io.BytesIO(file.getvalue())).module())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint(use_reentrant):
    qkv, read = operands(), captures()
    expected = torch.autograd.grad(attend(*qkv, *read).sum(), [*qkv, *read[:2]])
    checkpoint(attend, *qkv, *read, use_reentrant=use_reentrant).sum().backward()
    torch.testing.assert_close([x.grad for x in (*qkv, *read[:2])], list(expected))


def test_second_derivatives_and_tangents_reach_a_captured_tensor():
    qkv, (table, gate, documents) = operands(3, 4, size=4, dtype=torch.float64), captures(4)
    learned = [x.detach().double().requires_grad_() for x in (table, gate)]
    fixed = [x.detach() for x in qkv]
    assert torch.autograd.gradgradcheck(lambda *x: attend(*qkv, *x, documents), learned, fast_mode=True)
    assert torch.autograd.gradcheck(
        lambda *x: attend(*fixed, *x, documents), learned, check_forward_ad=True, fast_mode=True
    )


def test_vmap_over_a_captured_tensor():
    qkv, (_, gate, documents), tables = operands(), captures(), torch.randn(3, 2, 8)
    found = torch.vmap(lambda table: attend(*qkv, table, gate, documents))(tables)
    torch.testing.assert_close(found, torch.stack([attend(*qkv, x, gate, documents) for x in tables]))


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_captured_tensors_anew():
    qkv = operands(300, 300, size=64, device="cuda", dtype=torch.float16)
    table, gate, documents = (x.detach().cuda().contiguous() for x in captures(300))
    leaves = [*qkv, table.requires_grad_(), gate.requires_grad_()]

    def step():
        out = attend(*leaves, documents)
        return out.detach(), *torch.autograd.grad(out.float().square().sum(), leaves)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    documents //= 40
    table.detach().normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step(), atol=1e-2, rtol=1e-2)
