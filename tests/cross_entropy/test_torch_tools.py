"""cross_entropy under torch's transforms and tracers, and on tensors that have no memory of their own."""

import functools
import io
import math
import subprocess
import sys

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import attnx
from attnx._cross_entropy import passes

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


ours = functools.partial(attnx.cross_entropy, label_smoothing=0.1)
theirs = functools.partial(functional.cross_entropy, label_smoothing=0.1)


class Loss(torch.nn.Module):
    def forward(self, logits, labels):
        return ours(logits, labels, inplace_backward=True)


def batch(rows, classes, device="cpu"):
    """Logits, and labels that begin with the last class and then an ignored row."""
    labels = torch.tensor([classes - 1, -100, 0, 1, 2, 1][:rows], device=device)
    return torch.randn(rows, classes, device=device, requires_grad=True), labels


def assert_trains_like_torch(function, logits, labels):
    expected, found = theirs(logits, labels), function(logits, labels)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (expected, found)))


TRANSFORMS = {
    "grad": lambda f, x, y: func.grad_and_value(f)(x[0], y[0]),
    "vmap": lambda f, x, y: func.vmap(f)(x, y),
    "vmap of logits": lambda f, x, y: func.vmap(f, (1, None))(x, y[0, :2]),
    "vmap of labels": lambda f, x, y: func.vmap(f, (None, 0))(x[0], y, label_smoothing=0.0),
    "vmap of rows": lambda f, x, y: func.vmap(f)(x[0], y[0], reduction="none"),
    "vmap of grad": lambda f, x, y: func.vmap(func.grad(f))(x, y),
    "autograd of vmap": lambda f, x, y: torch.autograd.grad(func.vmap(f)(x, y).sum(), x),
    "jvp": lambda f, x, y: func.jvp(lambda z: f(z, y[0]), (x[0],), (x[1],)),
    "hessian": lambda f, x, y: func.hessian(f)(x[0], y[0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_give_what_torchs_do(transform, device):
    logits = torch.randn(2, 3, 5, device=device)
    logits[0, 0, :2] = 4  # two peaks
    labels = torch.tensor([[1, 4, -100], [0, 2, 3]], device=device)
    torch.testing.assert_close(*(transform(f, logits.requires_grad_(), labels) for f in (ours, theirs)))


def test_a_transform_keeps_the_eager_rules():
    logits, labels = batch(4, 6)
    logits = logits.detach().bfloat16()
    logits[1], logits[2, 3] = math.nan, -math.inf
    gradient, loss = func.grad_and_value(attnx.cross_entropy)(logits, labels, z_loss=0.1)
    expected = attnx.cross_entropy(logits.requires_grad_(), labels, z_loss=0.1)
    torch.testing.assert_close((loss, gradient), (expected, *torch.autograd.grad(expected, logits)))
    with pytest.raises(attnx.UnsupportedError, match="Pass backend=None"):
        func.grad(attnx.cross_entropy)(logits, labels, backend="triton")


def test_one_row_needs_no_batch_dimension():
    logits, labels = batch(1, 6)
    assert_trains_like_torch(ours, logits[0], labels[0])


def test_fx_records_one_node():
    traced = torch.fx.symbolic_trace(Loss())
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [attnx.cross_entropy]
    assert_trains_like_torch(traced, *batch(4, 6))


def by_jit(example):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    torch.jit.save(torch.jit.trace(Loss(), example), saved := io.BytesIO())
    return torch.jit.load(io.BytesIO(saved.getvalue()))


def by_export(example):
    rows, classes = torch.export.dims("rows", "classes")
    return torch.export.export(Loss(), example, dynamic_shapes=({0: rows, 1: classes}, {0: rows})).module()


def by_make_fx(example):
    return make_fx(Loss(), tracing_mode="symbolic")(*example)


@pytest.mark.parametrize(
    ("trace", "sizes"), [(by_jit, (1, 1)), (by_jit, (3, 3)), (by_export, (3, 3)), (by_make_fx, (2, 3))]
)
def test_a_trace_serves_other_sizes_and_labels(trace, sizes, device):
    traced, (logits, labels) = trace(batch(*sizes, device)), batch(6, 9, device)
    assert_trains_like_torch(traced, logits, labels)
    assert traced(logits, labels + 1).isnan()


@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_a_graph_can_be_transformed(transform):
    logits, labels = torch.randn(2, 3, 5), torch.tensor([[1, 4, -100]])
    graph = make_fx(Loss())(logits[0], labels[0])
    torch.testing.assert_close(*(TRANSFORMS[transform](f, logits, labels) for f in (graph, theirs)))


def test_a_saved_program_trains():
    example = batch(4, 6)
    torch.export.save(torch.export.export(Loss(), example), saved := io.BytesIO())
    assert_trains_like_torch(torch.export.load(io.BytesIO(saved.getvalue())).module(), *example)


SCHEMAS_SCRIPT = """
import torch, attnx
print(torch.ops.attnx.cross_entropy_statistics.default._schema)
print(torch.ops.attnx.cross_entropy_gradient.default._schema)
"""


def test_a_bare_import_defines_the_operators_that_saved_programs_name():
    assert subprocess.check_output([sys.executable, "-c", SCHEMAS_SCRIPT], text=True).splitlines() == [
        "attnx::cross_entropy_statistics(Tensor logits, Tensor labels, str? backend) -> Tensor",
        "attnx::cross_entropy_gradient(Tensor logits, Tensor labels, Tensor terms, str? backend) -> Tensor",
    ]


def zeros_without_memory(like):
    (zeros,) = torch.autograd.grad(like.sgn().sum(), like)
    assert zeros.data_ptr() == 0
    return zeros


def batched_gradients(loss, x):
    seeds = torch.tensor([1.0, -2.0], device=x.device)
    return torch.autograd.grad(loss, x, seeds, is_grads_batched=True)


def vmapped_gradients(loss, x):
    return func.vmap(lambda seed: torch.autograd.grad(loss, x, seed))(torch.arange(2.0, device=x.device))


# How the logits are made, and how the loss is differentiated.
WITHOUT_MEMORY = {
    "zero gradient": (torch.clone, lambda loss, x: torch.autograd.grad(loss.sgn(), x)),
    "batched gradients": (torch.clone, batched_gradients),
    "vmapped gradients": (torch.clone, vmapped_gradients),
    "zero logits": (zeros_without_memory, torch.autograd.grad),
    "negated view": (lambda x: torch._neg_view(x.clone()), torch.autograd.grad),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("inplace_backward", [False, True])
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("case", WITHOUT_MEMORY)
def test_the_passes_get_plain_memory(case, backend, inplace_backward, device, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
    choose = passes._implementation

    def checked(logits, backend):
        assert logits.data_ptr()  # or a kernel would end this process
        return choose(logits, backend)

    monkeypatch.setattr(passes, "_implementation", checked)
    (make, differentiate), (source, labels) = WITHOUT_MEMORY[case], batch(4, 8, device)
    logits = make(source).detach().requires_grad_()
    plain = torch.tensor(logits.tolist() if logits.data_ptr() else [[0.0] * 8] * 4, device=device)
    expected = theirs(plain.requires_grad_(), labels)
    loss = ours(logits, labels, backend=backend, inplace_backward=inplace_backward)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(differentiate(loss, logits), differentiate(expected, plain))
