"""The tuning script reaches the tiles of every kernel."""

from dataclasses import replace

import pytest

from attnx._core.device import find_device
from attnx.backends.triton.runtime.compiler import kernel_key
from benchmarks.tile_tables import TABLES
from benchmarks.tune_tiles import Trial, applies, timed_launches

H100 = replace(find_device("sm_90"), processors=132)


@pytest.mark.parametrize("table", TABLES)
def test_a_tables_candidates_change_its_kernel(table):
    name = next(x for x in ("bias-grad", "decode", "head-512", "length-77") if applies(x, table, H100))
    trials = [Trial(name, table, changes) for changes in TABLES[table].candidates[:3]]
    assert len({kernel_key(timed_launches(trial, H100)[0]) for trial in trials}) > 1
