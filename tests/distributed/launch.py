"""Starts a group of gloo ranks on the loopback interface, and runs every check in it."""

import datetime
import multiprocessing
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.distributed.checks import CHECKS

COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=60)
GROUP_TIMEOUT_S = 300
PASSED = "passed"


def run_group(size, folder):
    """For each rank, a dict from a check's name to PASSED or a traceback."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # the ranks then share one import of torch
    processes = [context.Process(target=_run_rank, args=(rank, size, folder)) for rank in range(size)]
    deadline = time.monotonic() + GROUP_TIMEOUT_S
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        assert [process.exitcode for process in processes] == [0] * size, "a rank died or hung"
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(size)]


def _run_rank(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    mesh, outcomes = init_device_mesh("cpu", (size,)), {}
    for name, check in CHECKS.items():
        try:
            check(mesh)
            outcomes[name] = PASSED
        except BaseException:  # pytest's own failures are no Exceptions
            outcomes[name] = traceback.format_exc()
    torch.save(outcomes, folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
