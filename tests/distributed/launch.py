"""Starts a group of ranks on the loopback interface, and runs every check in it."""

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


def run_group(size, backend, folder):
    """For each rank, a dict from a check's name to PASSED or a traceback."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # the ranks then share one import of torch
    processes = [
        context.Process(target=_run_rank, args=(rank, size, backend, folder)) for rank in range(size)
    ]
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


def _join_group(rank, size, backend, folder):
    loopback, device = "lo0" if sys.platform == "darwin" else "lo", "cuda" if "nccl" in backend else "cpu"
    os.environ |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.cuda.init()  # or the mesh would choose the device anew
        if torch.cuda.device_count() < size:  # NCCL lets ranks share a card only as separate hosts
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    return init_device_mesh(device, (size,))


def _run_rank(rank, size, backend, folder):
    torch.set_num_threads(1)
    mesh, outcomes = _join_group(rank, size, backend, folder), {}
    for name, check in CHECKS.items():
        try:
            check(mesh)
            outcomes[name] = PASSED
        except BaseException:  # pytest's own failures are no Exceptions
            outcomes[name] = traceback.format_exc()
    torch.save(outcomes, folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
