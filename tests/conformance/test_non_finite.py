"""NaN and inf show in the rows that they belong to, and in no other sequence."""

from dataclasses import replace

import pytest
import torch

from attnx._core.call import DIFFERENTIABLE_FIELDS
from attnx._tools.conformance import Case, build
from attnx._tools.conformance.case import QKV
from attnx._tools.conformance.tolerance import rounding_step
from tests.conformance.support import DEVICE, OWN_KERNELS, PRESENT, case_parameters, skip_if_refused

pytestmark = [
    pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, in Triton's interpreter
    pytest.mark.parametrize("backend", PRESENT),
]

ON_GPU = DEVICE.type == "cuda"
SPOILED = 1  # the middle one of three sequences

# No length is a multiple of a tile, stretched or not.
DENSE = Case("dense", batch=3, heads=1, q_len=19)
PACKED = Case("packed", "packed", heads=1, q_lengths=(19, 21, 11), spare=3)
CACHED = Case("cached", "cached", kv_heads=1, q_len=1, kv_lengths=(19, 37, 11), is_causal=True, gradients=())
LEARNED_SLOPES = {"alibi": "BH", "gradients": (*QKV, "alibi_slopes")}
NEIGHBOURS = [
    DENSE,
    PACKED,
    CACHED,
    replace(PACKED, name="packed-causal-128", is_causal=True, head_size=128, kv_lengths=(27, 13, 11)),
    replace(PACKED, name="packed-slopes", return_lse=True, **LEARNED_SLOPES),
    replace(CACHED, name="paged-128", page_size=16, q_len=4, head_size=128),
    replace(DENSE, name="dense-causal-128", is_causal=True, head_size=128, heads=4, kv_heads=2),
    replace(DENSE, name="dense-slopes", **LEARNED_SLOPES),
    replace(PACKED, name="packed-128", head_size=128, heads=4, kv_heads=2),
    replace(PACKED, name="packed-causal", is_causal=True),
]
INTERPRETED = ("cached", "packed-slopes")


def own_part(problem, name):
    """The index of the spoiled sequence in the tensor of this name, or in its gradient."""
    arguments = problem.arguments
    is_key = name in ("key", "value")
    if problem.is_packed and name != "alibi_slopes":
        tokens = slice(
            *arguments["cu_seqlens_k" if is_key else "cu_seqlens_q"][SPOILED : SPOILED + 2].tolist()
        )
        return (slice(None), tokens) if name == "lse" else tokens
    if is_key and "block_table" in arguments:
        pages = -(-int(arguments["cache_seqlens"][SPOILED]) // arguments["key"].shape[2])
        return arguments["block_table"][SPOILED, :pages].long()
    return SPOILED


def results(problem, backend, spoiled=(), number=None):
    """The output, the lse and the gradients by name, with `number` in one sequence's `spoiled` tensors."""

    def spoil(name, x):
        x = x.clone()
        if name in spoiled:
            x[own_part(problem, name)] = number
        return x

    leaves = problem.changed(**{name: spoil(name, problem.arguments[name]) for name in QKV}).with_leaves()
    found = {name: x for name, x in zip(("out", "lse"), leaves.run(backend), strict=True) if x is not None}
    if problem.gradients:
        d_outputs = [
            spoil(name, torch.arange(x.numel(), device=DEVICE).view(x.shape).sin().to(x.dtype))
            for name, x in found.items()
        ]
        inputs = [leaves.arguments[name] for name in problem.gradients]
        found |= zip(
            problem.gradients, torch.autograd.grad([*found.values()], inputs, d_outputs), strict=True
        )
    return {name: x.detach().clone() for name, x in found.items()}


@pytest.mark.parametrize("case", case_parameters(NEIGHBOURS))
def test_one_sequence_does_not_spoil_another(case, backend):
    is_interpreted = not ON_GPU and backend in OWN_KERNELS
    if is_interpreted and case.name not in INTERPRETED:
        pytest.skip("Triton's interpreter is too slow for every case")
    problem = build(case, DEVICE)
    skip_if_refused(problem, backend)
    clean = results(problem, backend)
    trials = [((*QKV, "out", "lse"), torch.nan)]
    if not is_interpreted:
        sources = (*QKV, "out") if problem.gradients else QKV
        trials += [((name,), number) for name in sources for number in (torch.nan, torch.inf)]
    for spoiled, number in trials:
        found = results(problem, backend, spoiled, number)
        assert not all(x[own_part(problem, name)].isfinite().all() for name, x in found.items())
        for name, x in found.items():
            x[own_part(problem, name)] = clean[name][own_part(problem, name)]
            # A GPU adds some gradients in no fixed order.
            step = 2 * rounding_step(case.dtype) * float(clean[name].nan_to_num(neginf=0).abs().max())
            torch.testing.assert_close(
                x, clean[name], rtol=0, atol=step, msg=f"{number} in {spoiled} has changed {name}"
            )


SQUARE = Case("", batch=1, heads=1, q_len=16, kv_len=32, gradients=(), stretches=False)
OVERFLOWS = [
    replace(SQUARE, name="query"),
    replace(SQUARE, name="query-float16", dtype=torch.float16),
    replace(SQUARE, name="query-float32-lse", dtype=torch.float32, return_lse=True),
    replace(SQUARE, name="product"),
    replace(SQUARE, name="bias", bias="1HLS"),
    replace(SQUARE, name="attn_mask", mask="B1LS", mask_kind="float"),
]


@pytest.mark.parametrize("case", case_parameters(OVERFLOWS))
def test_a_score_that_overflows_gives_nan_in_its_row(case, backend):
    problem, source, row = build(case, DEVICE), case.name.partition("-")[0], 5
    skip_if_refused(problem, backend)
    for number in (torch.inf, torch.nan) if source in DIFFERENTIABLE_FIELDS else (3e38,):
        if source == "product":
            problem.arguments["key"][..., 3, 2] = 64
        problem.arguments.get(source, problem.arguments["query"])[..., row, 2] = number
        out, lse = (x if x is None else x[0, 0].cpu() for x in problem.run(backend))
        is_overflowed = torch.arange(case.q_len) == row
        assert torch.equal(out.isnan(), is_overflowed[:, None].expand(out.shape))
        assert lse is None or torch.equal(~lse.isfinite(), is_overflowed)
