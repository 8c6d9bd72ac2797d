"""attnx verify, with plug-in backends that are wrong, crash or hang."""

import argparse
import json
import multiprocessing

import pytest

import attnx
from attnx._routing import registry
from attnx._tools.cli import verify
from attnx._tools.conformance import isolation
from attnx.backends.math import MathBackend
from attnx.plugin import Installation, Reason
from tests.calls import registered
from tests.conformance import plugins


class Missing(MathBackend):
    name = "missing"

    def probe(self, device):
        return Installation(problem=Reason("its library is not installed"))


def run(capfd, *words, cases=()):
    parser = argparse.ArgumentParser()
    verify.add_arguments(parser)
    status = verify.run(parser.parse_args(["--device", "cpu", *words, *(f"--case={case}" for case in cases)]))
    return status, capfd.readouterr().out


def statuses(output, backend):
    return {each["case"]: each["status"] for each in json.loads(output)["backends"][backend]["outcomes"]}


def test_a_right_backend_passes(capfd):
    status, output = run(capfd, "--backend", "math", "--json", cases=["plain", "alibi-64"])
    report = json.loads(output)
    assert (status, report["passed"]) == (0, True)
    assert statuses(output, "math") == {"plain": "passed", "alibi-64": "passed"}
    assert report["environment"]["attnx"] == attnx.__version__


def test_alibi_ignored_in_the_backward_is_caught(capfd):
    words = ("--plugin", f"{plugins.__name__}:AlibiForwardOnly", "--backend", "alibi_forward_only")
    try:
        status, output = run(capfd, *words, cases=["softcap-64", "alibi-64"])
    finally:
        registry.unregister_backend("alibi_forward_only")
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    assert status == 1
    assert (rows["alibi"], rows["softcap"]) == (["FAIL", "1/1"], ["ok", "1"])
    assert "d_query: error" in output
    assert "out: error" not in output


def test_a_crash_or_an_error_costs_one_case(capfd):
    with registered(plugins.Unstable):
        cases = ["plain", "causal", "softcap-inference", "lse"]
        status, output = run(capfd, "--backend", "unstable", "--json", cases=cases)
    assert status == 1
    assert list(statuses(output, "unstable").values()) == ["passed", "crashed", "error", "passed"]


def test_a_hang_is_ended_and_the_report_still_comes(capfd, monkeypatch):
    monkeypatch.setattr(isolation, "MAX_LOST_PROCESSES", 1)
    with registered(plugins.Hanging):
        status, output = run(capfd, "--backend", "hanging", "--json", "--timeout=2", cases=["causal", "lse"])
    assert status == 1
    assert statuses(output, "hanging") == {"causal": "hung", "lse": "not run"}
    assert not multiprocessing.active_children()


def test_a_backend_that_was_asked_for_must_run(capfd):
    with registered(Missing):
        status, output = run(capfd, "--backend", "missing")
    assert status == 1
    assert "missing is absent: its library is not installed" in output
    assert "no case ran on missing" in output


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--backend=nothing", "Unknown backend 'nothing'"),
        ("--case=nothing", "No case is named like 'nothing'"),
        ("--device=gfx942", "a device of this machine"),
        ("--device=tpu", "Unknown device"),
        ("--timeout=0", "above 0"),
        ("--plugin=no_such_module:Backend", "cannot be loaded"),
    ],
)
def test_bad_options(capfd, word, message):
    with pytest.raises(attnx.InvalidInputError, match=message):
        run(capfd, word)
