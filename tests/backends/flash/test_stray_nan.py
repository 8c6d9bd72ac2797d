"""A NaN reaches no result from a key that no query sees, nor from another sequence."""

from dataclasses import replace

import pytest
import torch

from attnx._tools.conformance import Case, build
from tests.backends.flash.builds import BUILDS, admit_despite_faults, running
from tests.conformance.support import skip_if_refused

CPU = torch.device("cpu")
_DENSE = Case("", q_len=5, kv_len=67, stretches=False)
_PACKED = Case("", "packed", q_lengths=(20, 35, 0, 9), kv_lengths=(12, 45, 4, 3), spare=7, stretches=False)
_SELF = replace(_PACKED, kv_lengths=())
_CACHE = Case("", "cached", q_len=2, kv_lengths=(70, 70), spare=5, is_causal=True, stretches=False)

# Each case, and the rows of key and value that lie out of every query's reach.
UNSEEN = {
    "behind-window": (replace(_DENSE, window=(9, 2), q_offset="bottom_right"), range(53)),
    "after-causal": (replace(_DENSE, is_causal=True), range(5, 67)),
    "after-window": (replace(_DENSE, window=(2, 3)), range(8, 67)),
    "packed": (_PACKED, range(57, 61)),
    "packed-spare": (_SELF, range(64, 71)),
    "packed-window": (replace(_PACKED, window=(3, 0)), [*range(12, 19), *range(57, 61), *range(64, 71)]),
    "cache-window": (replace(_CACHE, window=(9, 0)), range(59)),
}


def results(problem, backend, d_out=None):
    """The output, then the gradients."""
    problem = problem.with_leaves()
    out, _ = problem.run(backend)
    if not problem.gradients:
        return [out]
    d_out = torch.ones_like(out) if d_out is None else d_out
    return [out, *torch.autograd.grad(out, [problem.arguments[name] for name in problem.gradients], d_out)]


def with_nan(problem, names, rows):
    dim, rows = 0 if problem.is_packed else 2, torch.tensor(rows, device=problem.device)
    return problem.changed(**{x: problem.arguments[x].index_fill(dim, rows, torch.nan) for x in names})


def assert_same(found, expected):
    # A real backward sums in a varying order.
    torch.testing.assert_close(
        found, expected, atol=2e-2 if expected.is_cuda else 0, rtol=2e-2 * expected.is_cuda
    )


@pytest.mark.parametrize("name", UNSEEN)
def test_what_no_query_sees_changes_nothing(any_build, name):
    (backend, device), (case, rows) = any_build, UNSEEN[name]
    clean = build(case, device)
    skip_if_refused(clean, backend)
    spoilt = results(with_nan(clean, ("key", "value"), rows), backend)
    for found, expected in zip(spoilt, results(clean, backend), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("operand", ["query", "key", "value", "d_out"])
def test_nan_stays_in_its_packed_sequence(any_build, operand):
    backend, device = any_build
    clean = build(_SELF, device)
    skip_if_refused(clean, backend)
    own, d_out = slice(20, 55), torch.ones_like(clean.arguments["query"])
    if operand == "d_out":
        d_out[21] = torch.nan
    spoilt = results(with_nan(clean, {operand} - {"d_out"}, [21]), backend, d_out)
    for found, expected in zip(spoilt, results(clean, backend), strict=True):
        assert_same(found[: own.start], expected[: own.start])
        assert_same(found[own.stop :], expected[own.stop :])
    # It must still show there, or a loss scaler would miss an overflow.
    out, d_query, d_key, d_value = (x[own].isnan().any() for x in spoilt)
    assert out == (operand != "d_out")
    assert d_query & d_key
    assert d_value or operand != "d_out"


@pytest.mark.parametrize(("key", "page_size"), [("cuda", 256), ("fa3", 16), ("fa4", 16), ("fa4", None)])
def test_a_refused_window_over_a_cache_would_have_read_behind_it(key, page_size, tmp_path, monkeypatch):
    problem = build(replace(_CACHE, window=(9, 0), page_size=page_size), CPU)
    with running(BUILDS[key], tmp_path):
        admit_despite_faults(problem, BUILDS[key].backend, monkeypatch)
        assert results(problem, BUILDS[key].backend)[0].isfinite().all()
        first = 0 if page_size is None else problem.arguments["block_table"][0, 0]
        problem.arguments["value"][first, :, 0] = torch.nan
        assert results(problem, BUILDS[key].backend)[0].isnan().any()


@pytest.mark.parametrize(
    ("key", "case"),
    [
        *((key, replace(_SELF, window=(3, 0))) for key in ("cuda", "ck", "fa3", "fa4")),
        *((key, UNSEEN["behind-window"][0]) for key in ("cuda", "ck", "fa3", "fa4")),
        ("cuda", UNSEEN["cache-window"][0]),
        ("cuda", replace(_CACHE, page_size=256)),
        ("fa3", replace(_CACHE, page_size=16)),
        ("fa4", _CACHE),
        ("fa4", replace(_CACHE, window=(73, 0))),
    ],
)
def test_ordinary_calls_stay_with_the_build(key, case, tmp_path):
    with running(BUILDS[key], tmp_path):
        assert not build(case, CPU).refusals(BUILDS[key].backend)
