"""Launches attnx's kernels with no reference beside them, for compute-sanitizer to watch.

python -m tests.hardware.launches 3 16    # the fourth of 16 shares; prints its cases and kernels
python -m tests.hardware.launches fault   # reads past a tensor's end on purpose
"""

import sys

import torch

import attnx
from attnx._tools.conformance import CASES, build
from attnx._tools.conformance.checking import derivatives_on
from attnx.backends.triton.runtime.launch import Launcher
from attnx.compat.flash_attn import flash_attn_with_kvcache
from tests.conformance.support import DEVICE, OWN_KERNELS


def run_case(case):
    problem = build(case, DEVICE).with_leaves()
    for backend in (name for name in OWN_KERNELS if not problem.refusals(name)):
        if case.derivative:
            derivatives_on(problem, backend)
            continue
        outputs = [x for x in problem.run(backend) if x is not None and x.requires_grad]
        if outputs:
            leaves = [problem.arguments[name] for name in problem.gradients]
            torch.autograd.grad(outputs, leaves, [torch.randn_like(x) for x in outputs], allow_unused=True)


def halves(*shape):
    return torch.randn(shape, dtype=torch.float16, device=DEVICE)


def run_cross_entropy():
    for classes in (7, 50257):
        logits, labels = halves(5, classes).requires_grad_(), [0, classes - 1, -100, 3, classes - 1]
        attnx.cross_entropy(logits, torch.tensor(labels, device=DEVICE), backend="triton").backward()


def run_append():
    """The second sequence fills its last page to the end."""
    lengths, table = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([5, 29], [[1, 0], [2, 3]]))
    flash_attn_with_kvcache(
        *(halves(2, 3, 6, 40), halves(4, 16, 3, 40), halves(4, 16, 3, 40)),
        *(halves(2, 3, 3, 40), halves(2, 3, 3, 40), halves(32, 16), halves(32, 16)),
        cache_seqlens=lengths,
        block_table=table,
        causal=True,
    )


def run_share(share, shares):
    load = Launcher.load

    def announced(launcher, launch):
        print("kernel", launch.kernel.__name__, flush=True)
        return load(launcher, launch)

    Launcher.load = announced
    variants = list(dict.fromkeys(case.variant for case in CASES))[share::shares]
    for case in (case for case in CASES if case.variant in variants):
        print("case", case.name, flush=True)
        run_case(case)
    if share == shares - 1:
        run_cross_entropy()
        run_append()


def run_fault():
    query, key = halves(1, 1, 300, 64), halves(1, 1, 300, 64)
    key.untyped_storage().resize_(key.nbytes - 64 * key.itemsize)
    attnx.scaled_dot_product_attention(query, key, query, backend="triton.portable")


if __name__ == "__main__":
    run_fault() if sys.argv[1] == "fault" else run_share(*map(int, sys.argv[1:]))
    torch.cuda.synchronize()
