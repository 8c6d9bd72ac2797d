import math
import statistics

import pytest
import torch

import attnx
from attnx._routing import announcing
from examples import mean_flow, train_transformer


@pytest.fixture
def routes():
    seen = set()
    announcing.observers.append(lambda route: seen.add((route.backend.name, route.spec.dtype)))
    yield seen
    announcing.observers.pop()


def assert_learns_as_on_math(losses, settings, tolerance):
    with attnx.use_backend("math"):
        expected = train_transformer.train(*settings)
    assert all(map(math.isfinite, losses))
    # Without attention no model can beat guessing.
    assert statistics.fmean(losses[-5:]) < 0.8 * math.log(train_transformer.VOCABULARY)
    assert losses == pytest.approx(expected, abs=tolerance)


def test_the_loss_falls_on_a_cpu(routes):
    settings = (8, 16, 40, torch.device("cpu"))
    losses = train_transformer.train(*settings)
    assert routes == {("chunked", torch.float32)}
    assert_learns_as_on_math(losses, settings, tolerance=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "head_size"), [(2, 64), (8, 16)])
def test_the_loss_falls_through_a_triton_kernel_in_bf16(heads, head_size, routes, device):
    settings = (heads, head_size, 40, device)
    losses = train_transformer.train(*settings)
    assert {(name.partition(".")[0], dtype) for name, dtype in routes} == {("triton", torch.bfloat16)}
    assert_learns_as_on_math(losses, settings, tolerance=0.03)


def test_the_script_shows_the_route_and_both_curves(capsys, caplog):
    with caplog.at_level("INFO", "attnx"):
        train_transformer.main(["--heads", "3", "--steps", "2", "--compare"])
    assert "-> math (forced to math)" in caplog.messages[-1]
    assert "causal, dropout, alibi" in caplog.messages[0]
    assert "the two losses differ by" in capsys.readouterr().out


def test_mean_flow_learns_as_on_math(device, routes):
    losses = mean_flow.train(40, device)
    assert "math" not in {name for name, _ in routes}
    with attnx.use_backend("math"):
        assert losses == pytest.approx(mean_flow.train(40, device), rel=0.01)
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])  # most of this loss is the noise's own
