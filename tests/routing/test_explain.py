"""What `explain` answers, and with which assumptions."""

import json

import pytest
import torch

import attnx
from attnx._core.capabilities import Fault
from attnx.plugin import Feature, Limit
from tests.routing.support import X, add, route

pytestmark = pytest.mark.usefixtures("own_registry")


def test_explain_runs_nothing_and_gives_every_verdict():
    backend = add("fits")
    add(
        "picky",
        limits=(Limit("length {spec.q_len} is even", "add a token", when=lambda s: s.q_len % 2 == 0),),
    )
    decision = attnx.explain(*[X.to("meta")] * 3, None, 0.0, True, device="cpu")
    assert (decision.backend, decision.fitting, backend.calls) == ("fits", ["fits", "math"], [])
    assert list(map(str, decision.rejected["picky"])) == ["length 4 is even; add a token"]
    assert ["picky", "rejected", "length", "4", "is", "even"] in map(str.split, str(decision).splitlines())
    assert json.loads(json.dumps(decision.to_dict()))["rejected"]["picky"][0]["remedy"] == "add a token"


def test_explain_follows_the_call_into_its_special_cases():
    add("half", dtypes=(torch.bfloat16,))
    add("packer", before="math", dtypes=(torch.float32,), without=[Feature.BIAS])
    with torch.autocast("cpu"):
        assert route() == "half"
    assert route(torch.nested.nested_tensor([X[0, 0], X[0, 0, :2]], layout=torch.jagged)) == "packer"
    assert attnx.explain(X[:, :, :0], X, X, backend="half").backend == "math"
    assert attnx.explain(*[X.expand(2, 3, 2, 4, 8)] * 3, bias=torch.zeros(3, 1, 4, 4)).backend == "math"
    with pytest.raises(attnx.InvalidInputError, match="softcap is 0"):
        attnx.explain(X, X, X, softcap=0)


@pytest.mark.parametrize(
    ("derivative", "feature"),
    [
        ("vmap", "vmap"),
        ("tangent", "tangent"),
        (" Second", "second_derivative"),
        ("higher", "higher_derivatives"),
    ],
)
def test_explain_answers_for_a_derivative(derivative, feature):
    add("able")
    add("unable", before="able", without=[Feature(feature), Feature.TRANSFORMS])
    decision = attnx.explain(X, X, X, derivative=derivative)
    assert (attnx.explain(X, X, X).backend, decision.backend) == ("unable", "able")
    assert Feature(feature).meaning in decision.rejected["unable"][0].problem
    with pytest.raises(attnx.InvalidInputError, match=r"'third'.*'higher'"):
        attnx.explain(X, X, X, derivative="third")


@pytest.mark.parametrize(
    ("device", "version", "expected"),
    [
        ("gfx942", "2.7.4.post1+rocm6", "math"),
        ("gfx942", "2.7.0b1", "math"),
        ("gfx942", "2.8.0", "lib.amd"),
        ("gfx1100", "2.7.4", "lib.amd"),
        ("gfx1100", None, "math"),
        ("sm_90", "2.8.0", "math"),
    ],
)
def test_assumed_versions_meet_the_known_faults(device, version, expected):
    fault = Fault(
        "is wrong", features={Feature.CAUSAL}, devices=("CDNA*",), versions="==2.7.*", source="a link"
    )
    cured = Fault("was wrong", source="a link", cure="the adapter pads")
    add("lib.amd", devices=("rocm",), faults=(fault, cured))
    assert attnx.explain(X, X, X, is_causal=True, device=device, assume={"LIB": version}).backend == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assume": {"nothing": "1.0"}}, "Unknown backend 'nothing'"),
        ({"assume": {"math": "new"}}, "version 'new'"),
        ({"assume": {"math": 2.8}}, "version 2.8"),
        ({"assume": ["math"]}, r"assume is \['math'\]"),
        ({"device": "gfx9999"}, "Unknown device 'gfx9999'"),
        ({"device": "cuda:99"}, "Name an architecture"),
    ],
)
def test_bad_questions(options, message):
    with pytest.raises(attnx.InvalidInputError, match=message):
        attnx.explain(X, X, X, **options)
