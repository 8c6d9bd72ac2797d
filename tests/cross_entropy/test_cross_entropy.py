import math
import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import attnx
from attnx._cross_entropy import blocks
from benchmarks import cross_entropy as benchmark

CLASSES = 4104  # two of the kernel's blocks, the second nearly empty


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 2 * CLASSES)
    return request.param


@pytest.fixture
def logits(device):
    return 3 * torch.randn(5, CLASSES, device=device)


@pytest.fixture
def labels(device):
    return torch.tensor([0, CLASSES - 1, -100, 4096, 7], device=device)


def formula(logits, labels, z_loss=0.0, reduction="mean", ignore_index=-100, label_smoothing=0.0):
    counts = labels != ignore_index
    losses = functional.cross_entropy(
        logits, labels.long(), reduction="none", ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    losses = losses + z_loss * logits.logsumexp(1).square() * counts
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]


def assert_right(logits, labels, backend, call=attnx.cross_entropy, inplace_backward=False, **options):
    exact_logits, logits = logits.detach().double().clone().requires_grad_(), logits.detach().requires_grad_()
    exact = formula(exact_logits, labels, **options)
    loss = call(logits, labels, backend=backend, inplace_backward=inplace_backward, **options)
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    torch.testing.assert_close(loss.double(), exact, rtol=2e-6, atol=2e-6)
    d_loss = 1000 * (1 + torch.rand_like(loss))  # lifts float16 gradients out of the subnormals
    (gradient,) = torch.autograd.grad(loss, logits, d_loss)
    (d_exact,) = torch.autograd.grad(exact, exact_logits, d_loss.double())
    rtol = max(torch.finfo(logits.dtype).eps, 1e-5)
    torch.testing.assert_close(gradient.double(), d_exact, rtol=rtol, atol=1e-6)
    return gradient


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none", "label_smoothing": 0.1, "z_loss": 0.01},
        {"reduction": "sum", "label_smoothing": 1},
    ],
    ids=str,
)
def test_matches_float64(logits, labels, backend, dtype, options):
    assert_right(logits.to(dtype), labels, backend, **options)


def test_float64_runs_on_torch_alone(logits, labels):
    assert_right(logits.double(), labels, None)
    with pytest.raises(attnx.UnsupportedError, match="float64"):
        attnx.cross_entropy(logits.double(), labels, backend="triton")


LAYOUTS = {
    "padded rows": lambda x: functional.pad(x, (0, 8), value=math.nan)[:, :CLASSES],
    "unaligned rows": lambda x: functional.pad(x, (1, 2), value=math.nan)[:, 1:-2],
    "transposed": lambda x: x.T.contiguous().T,
    "one row for all": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("inplace_backward", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(logits, labels, backend, layout, inplace_backward):
    labels = labels.int().repeat_interleave(2)[::2]
    assert_right(LAYOUTS[layout](logits), labels, backend, inplace_backward=inplace_backward)


def test_a_class_can_be_the_ignored_label(logits, labels, backend):
    assert_right(logits, labels.clamp(min=0), backend, ignore_index=0)


def test_ruled_out_classes_and_huge_logits(logits, labels, backend):
    logits[1, :4096] = -math.inf
    logits[0] += 1e6
    logits[3] = torch.finfo(torch.float32).min / 2**20
    logits[4, 7] = -math.inf
    assert_right(logits, labels, backend, reduction="none")


class NoSubnormals(TorchDispatchMode):
    """Fails at an operator that makes a subnormal number, or that asks exp for one."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            is_small = result.abs() < torch.finfo(result.dtype).tiny
            assert not (is_small if "exp_" in str(operator) else is_small & (result != 0)).any(), operator
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("weight", [1e-7, -0.5, 0, 65536])
def test_a_confident_row_makes_no_subnormal_number_and_keeps_the_normal_ones(dtype, weight):
    tiny = torch.finfo(dtype).tiny
    logits = torch.linspace(0, 1.3 * math.log(tiny), 400, dtype=dtype)[None]
    logits[0, -1] = -math.inf
    labels, terms = torch.tensor([1]), torch.tensor([[0, weight, 0, 0]], dtype=dtype)
    statistics, gradient = torch.zeros_like(terms), torch.zeros_like(logits)
    with NoSubnormals():
        blocks.write_statistics(logits, labels, statistics)
        blocks.write_gradient(logits, labels, terms, gradient)
    torch.testing.assert_close(statistics[:, 1], logits.logsumexp(1))
    torch.testing.assert_close(gradient, weight * logits.exp(), rtol=1e-6, atol=5 * tiny * max(1, weight))
    assert gradient[0, -1] == 0


def test_ignored_rows_may_hold_anything(logits, labels, backend):
    expected = formula(logits, labels)
    logits[2] = math.nan
    loss = attnx.cross_entropy(logits.requires_grad_(), labels, backend=backend)
    torch.testing.assert_close(loss, expected)
    assert not torch.autograd.grad(loss, logits)[0][2].any()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_broken_logit_shows_in_the_loss(logits, labels, backend, poison):
    logits[0, 9] = poison
    assert attnx.cross_entropy(logits, labels, backend=backend).isnan()


@pytest.mark.parametrize("rows", [0, 5])
def test_no_counted_row_gives_what_torch_does(logits, labels, backend, rows):
    logits, labels = logits[:rows].requires_grad_(), labels[:rows].fill_(-100)
    loss = attnx.cross_entropy(logits, labels, backend=backend)
    assert loss.isnan()
    assert not torch.autograd.grad(loss, logits)[0].any()
    assert attnx.cross_entropy(logits, labels, reduction="sum", backend=backend) == 0


@pytest.mark.parametrize("label", [-1, CLASSES, 2**32])
def test_a_label_out_of_range_is_an_error_or_nan(logits, labels, backend, label, monkeypatch):
    labels[1] = label
    monkeypatch.setenv("ATTNX_CHECK", "1")
    with pytest.raises(attnx.InvalidInputError, match=f"target holds {label}"):
        attnx.cross_entropy(logits, labels, backend=backend)
    monkeypatch.setattr("attnx._runtime.indices.may_read", lambda _: False)
    losses = attnx.cross_entropy(logits.requires_grad_(), labels, reduction="none", backend=backend)
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    assert losses.isnan().tolist() == gradient.isnan().all(1).tolist() == [False, True, False, False, False]


def test_in_place_backward_reuses_the_logits(logits, labels, backend):
    assert assert_right(logits, labels, backend, inplace_backward=True).data_ptr() == logits.data_ptr()


def test_in_place_backward_never_spoils_another_gradient(logits, labels, backend):
    def capped(x):
        return attnx.cross_entropy(x.tanh(), labels, inplace_backward=True, backend=backend)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        capped(logits.requires_grad_()).backward()
    gradient = torch.autograd.grad(checkpoint(capped, logits, use_reentrant=False), logits)
    torch.testing.assert_close(gradient, torch.autograd.grad(formula(logits.tanh(), labels), logits))


def test_second_derivatives_are_refused(logits, labels):
    with pytest.raises(attnx.UnsupportedError, match="second derivative"):
        torch.autograd.grad(attnx.cross_entropy(logits.requires_grad_(), labels), logits, create_graph=True)


def test_compiles_whole(logits, labels, backend):
    compiled = torch.compile(attnx.cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (5, 3):
        options = {"inplace_backward": True, "label_smoothing": 0.1, "z_loss": 0.01}
        assert_right(logits[:rows].clone(), labels[:rows].clone(), backend, compiled, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.zeros(2, 3, 3), "target": torch.zeros(2, 3).long()}, "flatten"),
        ({"input": torch.zeros(2, 0)}, "C > 0"),
        ({"target": torch.zeros(3).long()}, r"target \[3\]"),
        ({"target": torch.zeros(2, 3)}, "class probabilities"),
        ({"target": torch.zeros(2, device="meta").long()}, "target is on meta"),
        ({"input": torch.zeros(2, 3).to_sparse()}, "sparse or nested"),
        ({"reduction": "avg"}, "reduction is 'avg'"),
        ({"backend": "flash"}, "backend is 'flash'"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        ({"z_loss": math.nan}, "z_loss is nan"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(attnx.InvalidInputError, match=message):
        attnx.cross_entropy(**{"input": torch.zeros(2, 3), "target": torch.zeros(2).long(), **change})


def test_the_benchmark_tells_right_from_wrong(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "BUDGET_MS", 1)
    flags = ["--rows", "40", "--classes", str(CLASSES)]
    assert benchmark.main(flags) == 0
    assert "attnx, in place" in capsys.readouterr().out
    right = attnx.cross_entropy
    monkeypatch.setattr(attnx, "cross_entropy", lambda *a, **options: right(*a, z_loss=1e-4, **options))
    assert benchmark.main(flags) == 1


COMPILE_FOR_HOPPER = """
import re, torch
from attnx._cross_entropy import kernels
from attnx._core.device import find_device
from attnx.backends.triton.host.ahead_of_time import resources_of
from attnx.backends.triton.runtime.compiler import compile_kernel

card = find_device("sm_90")
logits = torch.empty(65536, 50304, dtype=torch.bfloat16, device="meta")
tensors = logits, logits[:, 0].long(), logits[:, :4].float(), logits
for count in (3, 4):
    (launch,) = kernels.PLANS.plan(card, "abcd"[:count], (), tensors[:count]).launches
    code = compile_kernel(launch, card).asm["ptx"]
    print(resources_of(launch, card).spilled, len(re.findall(r"(?:ld|st)\\.global\\.v4\\.b32", code)))
"""


def test_hopper_moves_logits_16_bytes_at_a_time():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-c", COMPILE_FOR_HOPPER], env=environment, text=True)
    assert output.splitlines() == ["0 4", "0 8"]


@pytest.mark.gpu
@pytest.mark.parametrize("inplace_backward", [False, True])
def test_more_logits_than_32_bits_count(inplace_backward):
    classes = 50304
    rows = 2**31 // classes + 2 * benchmark.SAMPLED_ROWS  # 4 GiB, and as much for the gradient
    logits = torch.empty(rows, classes, dtype=torch.bfloat16, device="cuda").normal_(std=3).requires_grad_()
    labels = torch.randint(classes, (rows,), device="cuda")
    loss_error, gradient_error = benchmark.sampled_errors(logits, labels, inplace_backward=inplace_backward)
    del logits
    torch.cuda.empty_cache()
    assert loss_error <= benchmark.LOSS_TOLERANCE
    assert gradient_error <= torch.finfo(torch.bfloat16).eps
