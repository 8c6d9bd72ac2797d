"""Registering a backend, and probing its library."""

import pytest
import torch

import attnx
from attnx._routing import registry
from attnx.plugin import Feature, Installation
from tests.calls import Recorder, routes
from tests.routing.support import X, add, route

pytestmark = pytest.mark.usefixtures("own_registry")


def test_a_plug_in_goes_first_or_where_it_asks_and_cached_routes_give_way():
    assert route() == "math"
    add("kin.one")
    assert route() == "kin.one"
    add("late", before="math")
    add("early", before="kin")
    assert attnx.explain(X, X, X).fitting == ["early", "kin.one", "late", "math"]


def test_a_plug_in_that_takes_transforms_gets_every_derivative():
    add("own", features={Feature.BACKWARD, Feature.TRANSFORMS})
    with routes() as seen:
        torch.func.hessian(lambda x: attnx.scaled_dot_product_attention(x, x, x).square().sum())(X)
    assert set(seen) == {"own"}


@pytest.mark.parametrize(
    ("name", "before", "message"),
    [
        ("math", None, "taken"),
        ("kin", None, "taken"),
        ("auto", None, "taken"),
        ("Upper", None, "lower case"),
        ("a,b", None, "lower case"),
        ("math.mine", None, "'math' is a backend"),
        ("fine", "nothing", "Unknown backend 'nothing'"),
    ],
)
def test_bad_plug_ins(name, before, message):
    add("kin.one")
    with pytest.raises(attnx.InvalidInputError, match=message):
        add(name, before=before)
    assert list(registry.backends()) == ["math", "kin.one"]


def test_only_backends_can_be_registered():
    with pytest.raises(attnx.InvalidInputError, match="is not a backend"):
        attnx.register_backend(attnx.scaled_dot_product_attention)


def test_entry_points_are_loaded_and_a_broken_one_is_skipped(tmp_path, monkeypatch):
    package = tmp_path / "my_kernels-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: my-kernels\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        f"[attnx.backends]\nbroken = no_such_module:Backend\nworking = {Recorder.__module__}:Recorder\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_is_loaded", False)
    with pytest.warns(UserWarning, match="skipped the plug-in no_such_module:Backend"):
        assert route() == "recorder"


def test_a_broken_library_is_skipped_with_its_error():
    """Dao-AILab/flash-attention#867"""

    def probe(device):
        raise ImportError("undefined symbol: _ZN3c104cuda")

    add("broken", probe=probe)
    assert route() == "math"
    assert "undefined symbol" in attnx.explain(X, X, X).rejected["broken"][0].problem


def test_a_library_is_probed_once_and_only_for_a_call_that_it_could_take():
    probed = []
    add("lazy", probe=lambda device: probed.append(device) or Installation("1.0"), without=[Feature.SOFTCAP])
    attnx.scaled_dot_product_attention(X, X, X, softcap=1.0)
    assert not probed
    assert route() == route(is_causal=True) == "lazy"
    assert len(probed) == 1
