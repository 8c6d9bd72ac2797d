"""Which backend takes a call, what is remembered of that, and when it counts as a slow path."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import attnx
from attnx._core import device
from attnx._core.options import TRANSFORM_FEATURES
from attnx._routing import router
from attnx._runtime import prepared
from attnx.backends.chunked import ChunkedBackend
from attnx.plugin import Feature
from tests.calls import routes
from tests.routing import support
from tests.routing.support import X, add, route

pytestmark = pytest.mark.usefixtures("own_registry")


def test_the_backward_is_checked_at_the_forward():
    add("inference", without=[Feature.BACKWARD])
    add("frozen", without=[Feature.BIAS_GRAD, Feature.DETERMINISTIC])
    learned = X.clone().requires_grad_()
    assert route(learned, bias=torch.zeros(4, 4)) == "frozen"
    assert route(bias=torch.zeros(4, 4, requires_grad=True)) == "math"
    assert route(learned, deterministic=True) == "math"
    with torch.no_grad():
        assert route(learned, backend="inference") == "inference"
    with pytest.raises(attnx.UnsupportedError, match="a backward pass"):
        route(learned, backend="inference")


def test_determinism_follows_torch():
    add("loose", without=[Feature.DETERMINISTIC])
    learned = X.clone().requires_grad_()
    assert route(learned) == "loose"
    torch._C._set_deterministic_algorithms(True)  # the public switch imports all of Inductor
    try:
        assert (route(learned), route(learned, deterministic=False)) == ("math", "loose")
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_forward_mode_changes_the_route_of_dual_tensors_alone():
    add("plain", without=TRANSFORM_FEATURES)
    with forward_ad.dual_level(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(route).result() == route() == "plain"
        # The forward and its tangent are each routed.
        assert route(forward_ad.make_dual(X, X), passes=2) == "math"
        assert route(sinks=forward_ad.make_dual(torch.ones(2), torch.ones(2)), passes=2) == "math"


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 30, "scale": 1, "dropout_p": 0},
        {"window": (None, None)},
        {"window": (2**40, 0)},
        {"window": [1, 0]},
        {"is_causal": True, "q_offset": 3},
    ],
)
def test_a_cached_call_reaches_the_backend_just_as_the_first_did(options):
    backend = add("recorder")
    route(X[:, :, :1], **options)
    first, second = ([(type(x), x) for x in call[3:]] for call in backend.calls)
    assert first == second


def test_the_caches_of_routes_are_bounded(monkeypatch):
    caches = (prepared.by_form, prepared.by_kind, router._routes, router._shortlists)
    for cache in caches:
        monkeypatch.setattr(cache, "limit", 4)
    for size in range(1, 10):
        route(torch.ones(1, size, size, 2), scale=size)
    assert list(map(len, caches)) == [4] * len(caches)


def test_a_backend_that_builds_for_each_shape_gets_only_so_many():
    add("steady")
    add("builder", builds_per_shape=True)
    queries = [torch.ones(1, 1, length, 2) for length in range(2, router.MAX_SHAPE_BUILDS + 4)]
    assert [route(query) for query in queries] == ["builder"] * router.MAX_SHAPE_BUILDS + ["steady"] * 2
    assert route(queries[0]) == route(queries[-1], backend="builder") == "builder"


def test_a_growing_cache_leaves_builds_for_other_calls():
    add("steady")
    add("builder", builds_per_shape=True)
    token = torch.ones(1, 1, 1, 2)
    with routes() as seen:
        for length in range(1, router.MAX_SHAPE_BUILDS + 2):
            attnx.scaled_dot_product_attention(token, *torch.ones(2, 1, 1, length, 2))
    assert seen[-2:] == ["builder", "steady"]
    assert route(torch.ones(1, 1, 5, 2)) == "builder"


def test_decisions_are_logged_once(caplog):
    with caplog.at_level(logging.INFO, "attnx"):
        route(is_causal=True)
    assert len(caplog.messages) == 1
    assert "L=4 S=4 D=8, causal -> math" in caplog.messages[0]


@pytest.mark.usefixtures("seeming_gpu")
def test_a_slow_path_warns_once_at_the_callers_line():
    add("fast", without=[Feature.SOFTCAP])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        route()
        route(softcap=1.0, backend="math")
        assert not caught
        route(softcap=1.0)
        route(X[:, :, :2], softcap=2.0)
    assert [(each.category, each.filename) for each in caught] == [(attnx.SlowPathWarning, support.__file__)]
    assert "quadratic" in str(caught[0].message)
    assert "fast: does not support softcap" in str(caught[0].message)


@pytest.mark.usefixtures("seeming_gpu")
def test_strict_mode_refuses_a_slow_path_even_after_it_was_cached(monkeypatch):
    add("slow", fused=False)
    with pytest.warns(attnx.SlowPathWarning, match="much slower"):
        route()
    monkeypatch.setenv("ATTNX_STRICT", "1")
    with pytest.raises(attnx.UnsupportedError, match=r"ATTNX_STRICT.*falls back to slow"):
        route()
    assert route(backend="slow") == "slow"
    monkeypatch.setenv("ATTNX_STRICT", "0")
    assert route() == "slow"


def test_a_cpu_has_no_slow_path(monkeypatch):
    monkeypatch.setenv("ATTNX_STRICT", "1")
    assert route() == "math"


def test_a_device_that_attnx_does_not_know_has_slow_paths(monkeypatch):
    monkeypatch.setattr("attnx._runtime.routes.probe", lambda _: device.Device("xpu", "xpu"))
    add("slow", fused=False)
    with pytest.warns(attnx.SlowPathWarning, match="Call torch's own function"):
        route()


def second_derivative(is_traced, **options):
    def attend(x):
        return attnx.scaled_dot_product_attention(x, x, x, **options)

    x = X.clone().requires_grad_()
    out = (make_fx(attend)(x) if is_traced else attend)(x)
    (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with routes() as seen:
        torch.autograd.grad(first.square().sum(), x)
    return seen


@pytest.mark.usefixtures("seeming_gpu")
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_second_derivative_obeys_forcing_and_strict_mode(is_traced, monkeypatch):
    kernel = ChunkedBackend()
    features = kernel.capabilities.features - {Feature.SECOND_DERIVATIVE}
    kernel.name, kernel.capabilities = "kernel", replace(kernel.capabilities, fused=True, features=features)
    attnx.register_backend(kernel)
    with pytest.raises(attnx.UnsupportedError, match=r"(?s)forced to kernel.*derivative of a gradient"):
        second_derivative(is_traced, backend="kernel")
    with pytest.warns(attnx.SlowPathWarning, match="quadratic"):
        assert second_derivative(is_traced) == ["math"]
    monkeypatch.setenv("ATTNX_STRICT", "1")
    with pytest.raises(attnx.UnsupportedError, match="ATTNX_STRICT"):
        second_derivative(is_traced)
    assert second_derivative(is_traced, backend="kernel,math") == ["math"]
