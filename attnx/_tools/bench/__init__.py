"""The benchmark. To time one workload by hand, as when tuning tiles:

inputs = make_inputs(WORKLOADS["causal-8k"], "cuda")
passes = attnx_passes(inputs, backend="triton")
median_ms(passes.forward, inputs.device), median_ms(passes.step, inputs.device)
"""

from attnx._tools.bench.inputs import make_inputs
from attnx._tools.bench.ours import attnx_passes
from attnx._tools.bench.timing import median_ms
from attnx._tools.bench.workloads import WORKLOADS, Workload

__all__ = ["WORKLOADS", "Workload", "attnx_passes", "make_inputs", "median_ms"]
