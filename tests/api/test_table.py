import json

import pytest
import torch

import attnx
from attnx._core.backend import Installation
from attnx._core.capabilities import Capabilities, Fault, Limit
from attnx._core.options import Feature
from attnx._routing import registry
from attnx.backends.math import MathBackend


class Declared(MathBackend):
    name = "declared"
    capabilities = Capabilities(
        devices=("cpu", "rocm"),
        dtypes=(torch.float16, torch.bfloat16, torch.float32),
        features=frozenset(Feature) - {Feature.PACKED},
        max_head_size=128,
        limits=(
            Limit("no softcap with dropout", features={Feature.SOFTCAP, Feature.DROPOUT}),
            Limit("no backward with sinks", features={Feature.SINKS, Feature.BACKWARD}),
            Limit("pages of {spec.page_size} are odd", features={Feature.PAGED}, when=lambda spec: True),
            Limit("batch {spec.batch:d} is too large", when=lambda spec: spec.batch > 9),
            Limit("no lse in fp16", features={Feature.LSE}, dtypes=(torch.float16,)),
            Limit("no fp32 on RDNA", dtypes=(torch.float32,), devices=("RDNA*",)),
        ),
        faults=(
            Fault("ignores ALiBi", features={Feature.ALIBI}, versions="<2", source="a test"),
            Fault("wrong window", features={Feature.WINDOW}, source="a test", cure="the adapter widens it"),
            Fault("computes nothing", versions="==0.1", source="a test"),
        ),
    )

    def probe(self, device):
        return Installation("2.0")


@pytest.fixture
def declared():
    attnx.register_backend(Declared)
    yield lambda device="cpu", **assume: attnx.feature_table(device, assume=assume).to_dict()["declared"]
    registry.unregister_backend("declared")


def test_features_are_true_false_or_the_limits_that_apply(declared):
    column = declared()
    assert column["causal"] is column["window"] is column["alibi"] is True
    assert column["packed"] is column["sinks_grad"] is False
    assert column["sinks"] == "no backward with sinks"
    assert column["softcap"] == column["dropout"] == "no softcap with dropout"
    assert column["paged"] == "pages of <page_size> are odd"
    assert column["lse"] == "no lse in fp16"
    assert column["limits"] == ["batch <batch> is too large"]
    assert (column["available"], column["version"], column["max_head_size"]) == (True, "2.0", 128)


def test_the_version_and_the_device_decide_which_limits_hold(declared):
    old = declared(declared="1.5")
    assert old["alibi"] is old["alibi_grad"] is False
    missing = declared(declared=None)
    assert (missing["available"], missing["alibi"]) == (False, "ignores ALiBi (versions <2)")
    useless = declared(declared="0.1")
    assert (useless["available"], useless["problem"], useless["causal"]) == (False, "computes nothing", False)
    assert declared("gfx942")["dtypes"] == ["float16", "bfloat16", "float32"]
    assert declared("gfx1100")["dtypes"] == ["float16", "bfloat16"]
    assert declared("sm_80")["problem"] == "runs on cpu, rocm, not on sm_80"


def test_footnotes_and_backends_for_other_devices(declared):
    table = attnx.feature_table("cpu")
    header, _, *rows = (
        line.strip("| ").split(" | ") for line in table.to_markdown().split("\n\n")[1].split("\n")
    )
    cell = next(row for row in rows if row[0] == "softcap")[1 + header.index("declared")]
    assert f"\n{cell.removeprefix('yes ')}. no softcap with dropout\n" in table.to_markdown()
    assert f"{cell.removeprefix('yes ')}. no softcap with dropout\n" in str(table)
    assert "declared" in str(attnx.feature_table("sm_80")).partition("For other devices:")[2]


@pytest.mark.parametrize("device", ["cpu", "sm_90", "gfx942"])
def test_every_backend_fits_in_100_columns(device):
    table = attnx.feature_table(device, assume={"flash": "4.0.0b43", "triton": "3.6.0"})
    assert max(map(len, str(table).splitlines())) <= 100
    columns = json.loads(json.dumps(table.to_dict()))
    assert list(columns) == list(registry.backends())
    assert all(name.rpartition(".")[2] in str(table) for name in columns)
    assert all(columns["math"][feature.value] is True for feature in Feature)
