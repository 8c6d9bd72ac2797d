"""Both forms of the operators' arguments carry every field, and the listed one compiles and exports."""

import io

import pytest
import torch
from torch.export import Dim

import attnx
from attnx._core.call import Call
from attnx._core.mods import Mods
from attnx._core.options import OPTIONS
from attnx._runtime import ops, schemas
from tests.calls import CALLS, dense, inputs
from tests.runtime.test_compile import Module, assert_agrees, compiled, compiling, head_options


def full_call(q_offset):
    tensors = {name: torch.zeros(1) for name, option in OPTIONS.items() if option.axes}
    numbers = {"scale": 0.5, "softcap": 3.0, "dropout_p": 0.25, "max_seqlen_q": 5, "max_seqlen_k": 6}
    flags = dict.fromkeys(("is_causal", "return_lse", "deterministic", "return_max"), True)
    tensors["mods"] = Mods(
        "score:float:;score_result:float:0", True, False, False, (torch.zeros(1),), (2, 3), (0.5,)
    )
    call = Call(**tensors | numbers | flags | {"q_offset": q_offset}, window=(7, None), forced="math")
    assert all(map(call.uses, Call._field_defaults)), "a new field needs a value here"
    return call


@pytest.mark.parametrize("q_offset", [3, None, torch.zeros(1)])
def test_every_field_crosses_the_listed_form_and_every_released_one_the_named(q_offset):
    call = full_call(q_offset)
    released = Call(*[getattr(call, name) for name in Call._fields[: Call._fields.index("forced") + 1]])
    assert schemas.fits_named(released)
    assert schemas.fits_named(call) == (Call._fields[-1] == "forced")
    for given, pack, unpack in (
        (released, schemas.pack_named, schemas.unpack_named),
        (call, schemas.pack_listed, schemas.unpack_listed),
    ):
        for before, after in zip(given, unpack(pack(given, 0)), strict=True):
            assert after is before or (type(after), after) == (type(before), before)


@pytest.mark.parametrize(
    ("description", "message"), [("2 query:tensor", "format 2"), ("1 novelty:tensor", "the option novelty")]
)
def test_a_program_of_a_later_release_is_refused(description, message):
    with pytest.raises(attnx.UnsupportedError, match=f"{message}.*Upgrade attnx"):
        ops.listed_attention([torch.zeros(1)], [], [], description, None, 0)


@pytest.fixture
def _sinks_are_new(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(schemas, "_LATER_FIELDS", ("sinks",))


@pytest.mark.usefixtures("_sinks_are_new")
@pytest.mark.parametrize("call", CALLS)
def test_one_graph_with_the_listed_form_serves_every_length(call):
    function = compiled(call, dynamic=True)
    for step, lengths in enumerate(((6, 11), (9, 9))):
        with compiling(step == 0):
            assert_agrees(function, call, *inputs(call, *lengths, trains=True), **head_options())


@pytest.mark.usefixtures("_sinks_are_new")
def test_the_listed_form_is_exported_and_trains():
    def attend(q, k, v, sinks):
        return dense(q, k, v, sinks=sinks, softcap=4.0)

    sinks, keys = torch.randn(4, requires_grad=True), {2: Dim("keys")}
    shapes = ({2: Dim("rows")}, keys, keys, None)
    program = torch.export.export(Module(attend), (*inputs(dense), sinks), dynamic_shapes=(shapes,))
    assert ops.listed_attention in [node.target for node in program.graph.nodes]
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for lengths in ((9, 4), (1, 6)):
        assert_agrees(loaded, attend, *inputs(dense, *lengths, trains=True), sinks)
