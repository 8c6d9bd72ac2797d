"""Activation checkpointing: the recomputation takes the route and the dropout mask of the first run."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnx
from attnx import scaled_dot_product_attention as sdpa
from attnx import use_backend
from attnx.backends.math import MathBackend
from attnx.plugin import Feature
from tests.calls import TRITON_ROUTES, inputs, packed, registered, routes


@pytest.fixture(params=[True, False], ids=["reentrant", "hooks"])
def reentrant(request):
    return request.param


@pytest.fixture
def x():
    return torch.randn(1, 2, 6, 8, requires_grad=True)


def attend(x, **options):
    return sdpa(x, x, x, **options).sin()


class OwnDropout(MathBackend):
    """Draws another mask than attnx's from the same seed, as an outside library does."""

    def __init__(self, name, *without):
        self.name = name
        features = frozenset(Feature) - {Feature.DROPOUT_KEYS, *without}
        self.capabilities = replace(MathBackend.capabilities, features=features)

    def attend(self, call):
        torch.rand(len(self.name))
        return super().attend(call)


def recomputed(out, threaded=False):
    """The routes that the backward takes. On a GPU autograd runs it in a thread of its own."""
    with routes() as seen, ThreadPoolExecutor(1) as pool:
        pool.submit(out.sum().backward).result() if threaded else out.sum().backward()
    return seen


@pytest.mark.parametrize("threaded", [False, True])
def test_each_checkpoint_keeps_its_block_after_it_has_ended(x, reentrant, threaded):
    for backend in ("math", "chunked", None):
        with use_backend(backend) if backend else contextlib.nullcontext():
            x = checkpoint(attend, x, use_reentrant=reentrant)
    assert recomputed(x, threaded) == ["sdpa.cpu", "chunked", "math"]


@pytest.mark.parametrize(("outer", "expected"), [(None, "sdpa.cpu"), ("chunked", "chunked")])
def test_a_block_inside_the_function_does_not_spread(x, reentrant, outer, expected):
    def layer(x):
        with use_backend("math"):
            x = attend(x)
        return attend(x)

    with use_backend(outer) if outer else contextlib.nullcontext():
        out = checkpoint(layer, x, use_reentrant=reentrant)
    assert recomputed(out) == ["math", expected]


def test_a_block_around_the_backward_does_not_reach_the_recomputation(x, reentrant):
    out = checkpoint(attend, x, use_reentrant=reentrant)
    with use_backend("chunked"):
        out = checkpoint(attend, out, use_reentrant=reentrant)
    with use_backend("math"):
        assert recomputed(out) == ["chunked", "sdpa.cpu"]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("inner", [True, False])
def test_nested_checkpoints_and_other_hooks(x, reentrant, inner):
    def layer(x):
        with torch.autograd.graph.save_on_cpu():
            x = attend(x)
        return checkpoint(attend, x.cos(), use_reentrant=inner).cos()

    with use_backend("chunked"):
        out = checkpoint(layer, x, use_reentrant=reentrant)
    assert recomputed(out) == ["chunked"] * 3


def test_a_compiled_function_in_a_checkpoint(x, reentrant):
    torch.compiler.reset()
    with use_backend("chunked"):
        out = checkpoint(
            torch.compile(attend, fullgraph=True, backend="aot_eager"), x, use_reentrant=reentrant
        )
    assert recomputed(out) == ["chunked"]


def test_both_runs_skip_a_backend_that_cannot_train(x, reentrant):
    with registered(OwnDropout("inference", Feature.BACKWARD)), routes() as seen:
        with torch.no_grad():
            attend(x)
        checkpoint(lambda x: attend(x.cos()), x, use_reentrant=reentrant).sum().backward()
    assert seen == ["inference", "sdpa.cpu", "sdpa.cpu"]


def assert_same_as_unsaved(layer, x, reentrant, backend=None, **tolerances):
    found = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = None
        with use_backend(backend) if backend else contextlib.nullcontext():
            out = run(x)
        out.sum().backward()
        found.append((out, x.grad))
    assert_close(*found, **tolerances)


@pytest.mark.parametrize("backend", [None, "frozen", "frozen,chunked", "chunked"])
@pytest.mark.parametrize("term", [None, "bias", "alibi_slopes"])
def test_dropout_with_a_term_whose_gradient_the_first_run_cannot_foresee(x, reentrant, backend, term):
    def layer(x):
        terms = {"bias": x[..., :6].cos(), "alibi_slopes": x[0, :, 0, 0].cos()}
        return attend(x.cos(), dropout_p=0.5, **{term: terms[term]} if term else {})

    with registered(OwnDropout("frozen", Feature.BIAS_GRAD, Feature.ALIBI_GRAD)):
        if term and backend == "frozen":
            with pytest.raises(attnx.UnsupportedError, match="the gradient of"), use_backend(backend):
                checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
        else:
            assert_same_as_unsaved(layer, x, reentrant, backend)


def test_packed_dropout(reentrant):
    query, *others = inputs(packed, trains=True)
    with registered(OwnDropout("own")):
        assert_same_as_unsaved(lambda q: packed(q, *others, dropout_p=0.5), query, reentrant, "chunked")


@pytest.mark.parametrize(
    ("saved", "runs"), [(torch.ops.attnx.attention.default, 0), (torch.ops.aten.bmm.default, 1)]
)
def test_a_selective_policy_sees_one_operator(x, saved, runs):
    def contexts():
        return create_selective_checkpoint_contexts([saved])

    out = checkpoint(attend, x, use_reentrant=False, context_fn=contexts, softcap=3.0)
    assert recomputed(out) == ["chunked"] * runs
    assert_close(x.grad, torch.autograd.grad(attend(x, softcap=3.0, backend="math").sum(), x)[0])


def test_a_checkpoint_of_unknown_form_is_reported(x, reentrant, monkeypatch):
    for name in ("_REENTRANT", "_NON_REENTRANT"):
        monkeypatch.setattr(f"attnx._torch.checkpoint.{name}", "renamed")
    with use_backend("chunked"):
        with pytest.warns(RuntimeWarning, match="Pass backend='chunked'"):
            checkpoint(attend, x, use_reentrant=reentrant)
        with pytest.raises(attnx.UnsupportedError, match="another dropout mask"):
            checkpoint(lambda x: attend(x, dropout_p=0.5), x, use_reentrant=reentrant)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "sdpa.flash", *TRITON_ROUTES])
def test_dropout_on_autograds_gpu_thread(reentrant, backend):
    x = torch.randn(1, 2, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with routes() as seen:
        assert_same_as_unsaved(
            lambda x: attend(x, dropout_p=0.5), x, reentrant, backend, atol=0.03, rtol=0.03
        )
    assert seen == seen[:1] * 3
