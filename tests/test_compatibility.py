"""What release 0.1 offered keeps working. The files in tests/data were written by it, and never change."""

import argparse
import ast
import importlib
import inspect
import json
import operator
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import attnx
from attnx._tools.cli import build_parser
from attnx.plugin import Feature
from tests.calls import results

DATA = Path(__file__).parent / "data"
RELEASED = json.loads((DATA / "interface-v0.1.json").read_text(encoding="utf-8"))


def parameters(signature):
    """Each one's name and default, for those that may be given by position and for the others."""
    found = ast.parse(f"def f{signature}: ...").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults
    return [
        [(x.arg, default and ast.unparse(default)) for x, default in zip(*pair, strict=True)]
        for pair in ((found.args, defaults), (found.kwonlyargs, found.kw_defaults))
    ]


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_signature_has_only_gained_optional_arguments(name):
    module, path = name.split(":")
    present = inspect.signature(
        operator.attrgetter(path)(importlib.import_module(module))
    ).parameters.values()
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in present])
    (old_ordered, old_named), (ordered, named) = map(parameters, (RELEASED["signatures"][name], bare))
    assert ordered[: len(old_ordered)] == old_ordered
    assert set(old_named) <= set(named)
    assert all(default for _, default in {*ordered, *named} - {*old_ordered, *old_named})


def test_features_and_flags_remain():
    assert RELEASED["features"].items() <= {feature.name: feature.value for feature in Feature}.items()
    commands = next(x for x in build_parser()._actions if isinstance(x, argparse._SubParsersAction)).choices
    for command, flags in RELEASED["flags"].items():
        assert set(flags.split()) <= commands[command]._option_string_actions.keys()


@pytest.mark.parametrize("schema", RELEASED["operators"], ids=lambda schema: schema.partition("(")[0])
def test_an_operators_schema_is_unchanged(schema):
    name = schema.partition("(")[0].removeprefix("attnx::")
    assert str(getattr(torch.ops.attnx, name).default._schema) == schema


def exported_function(q, k, v, bias, mask, table, slopes, sinks, offsets, lengths, pages, labels):
    """What tests/data/exported-v1.pt2 was exported from, with 5 queries and 7 keys as dynamic lengths."""
    dense, lse = attnx.scaled_dot_product_attention(
        q, k, v, mask, is_causal=q.shape[2] > 1, enable_gqa=True, bias=bias, relative_bias=table,
        alibi_slopes=slopes, sinks=sinks, window=(4, None), softcap=5.0, scale=0.3,
        q_offset=k.shape[2] - q.shape[2], return_lse=True,
    )  # fmt: skip
    rows = [x[0].transpose(0, 1) for x in (k, k, v)]
    packed = attnx.varlen_attention(*rows, offsets, offsets, k.shape[2], k.shape[2], is_causal=True)
    cached = attnx.kvcache_attention(q, k, v, lengths, block_table=pages)
    dropped = attnx.scaled_dot_product_attention(k, k, v, dropout_p=0.25, q_offset=lengths, is_causal=True)
    return dense, lse, packed, cached, dropped, attnx.cross_entropy(q.sum((1, 2)), labels)


@pytest.mark.parametrize(("rows", "keys"), [(5, 7), (9, 12)])
def test_an_exported_program_gives_the_same_results_and_trains(rows, keys):
    shapes = (2, 4, rows, 8), (2, 2, keys, 8), (2, 2, keys, 8), (rows, keys), (4, 5), (4,), (4,)
    floats = [torch.randn(shape, requires_grad=True) for shape in shapes]
    indices = map(torch.tensor, ([0, 3, keys], [9, 6], [[1, 0], [0, 1]], [1, 2]))
    arguments = (*floats[:4], torch.rand(2, 1, 1, keys) > 0.2, *floats[4:], *indices)

    def run(function):
        def trained(*arguments):
            torch.manual_seed(1)
            dense, lse, packed, cached, dropped, loss = function(*arguments)
            untrained.append((cached, loss.detach()))
            return dense, lse, packed, dropped

        return results(trained, *arguments)

    untrained = []
    found = run(torch.export.load(DATA / "exported-v1.pt2").module())
    with attnx.use_backend("math"):
        assert_close(found, run(exported_function), atol=2e-5, rtol=1e-4)
    assert_close(*untrained)


def test_an_exported_program_loads_after_a_bare_import():
    script = f"import attnx, torch; torch.export.load({str(DATA / 'exported-v1.pt2')!r})"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=DATA.parents[1])
