"""The table of options agrees with Call, and no option gets past a backend that does not list it."""

import inspect
from dataclasses import replace

import pytest
import torch

import attnx
from attnx._core.call import DIFFERENTIABLE_FIELDS, Call
from attnx._core.device import find_device
from attnx._core.options import GRADIENT_FEATURES, OPTIONS, Feature
from attnx._core.spec import describe
from attnx._core.structure import structure_of
from attnx._routing import registry
from tests.calls import Recorder, registered

# These change no backend's work, or no more than another field does.
WITHOUT_A_FEATURE = {"query", "key", "value", "scale", "max_seqlen_q", "max_seqlen_k", "forced"}
# spec.describe finds theirs from their shapes, or from the other fields.
WITH_DERIVED_FEATURES = {"attn_mask", "q_offset", "deterministic", "mods"}


def test_every_field_of_a_call_has_its_row():
    assert tuple(OPTIONS) == Call._fields
    assert tuple(GRADIENT_FEATURES) == DIFFERENTIABLE_FIELDS
    assert {name for name, x in OPTIONS.items() if not x.feature} == WITHOUT_A_FEATURE | WITH_DERIVED_FEATURES


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "varlen_attention", "kvcache_attention"])
def test_every_argument_reaches_its_field(name, monkeypatch):
    function = getattr(attnx, name)
    names = [
        x for x in inspect.signature(function).parameters if not x.endswith(("_mod", "block_mask", "_max"))
    ]
    marks = {x: torch.zeros(2, 2, 2) for x in names} | {"backend": "math"}  # tests/mods has the others

    class Reached(Exception):
        pass

    def stop(raw, enable_gqa=None):
        raise Reached(raw._asdict() | {"enable_gqa": enable_gqa, "backend": raw.forced})

    monkeypatch.setitem(function.__globals__, "eager_context", stop)
    with pytest.raises(Reached) as reached:
        function(**marks)
    assert [x for x in list(marks)[3:] if reached.value.args[0][x] is not marks[x]] == []


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.feature])
def test_an_option_is_refused_by_a_backend_that_does_not_list_it(name):
    x, option = torch.ones(1, 1, 1, 1), OPTIONS[name]
    setting = torch.ones([1] * len(option.axes)) if option.axes else (1, 1) if name == "window" else 1
    spec = describe(Call(x, x, x, 1.0, **{name: setting}), find_device("cpu"), frozenset())
    backend = Recorder()
    backend.capabilities = replace(backend.capabilities, features=frozenset(Feature) - {option.feature})
    with registered(backend):
        assert [x.problem for x in registry.refusals(backend, spec)] == [
            f"does not support {option.feature.meaning}"
        ]


def test_no_backend_but_math_takes_a_feature_without_naming_it():
    for backend in registry.backends().values():
        source = inspect.getsource(inspect.getmodule(type(backend)))
        assert ("set(Feature)" in source) == (backend.name == "math"), backend.name


def test_a_call_comes_apart_and_together():
    x, offsets = torch.ones(1, 1, 1, 1), torch.zeros(1)
    call = Call(x, x + 1, x + 2, 0.5, bias=x + 3, window=(1, None), q_offset=offsets)
    structure = structure_of(call)
    assert structure.tensor_names == ("query", "key", "value", "bias", "q_offset")
    assert not any(isinstance(x, torch.Tensor) for x in structure.others(call))
    joined = structure.join(structure.tensors(call), structure.others(call))
    assert type(joined) is Call
    assert all(a is b for a, b in zip(joined, call, strict=True))
