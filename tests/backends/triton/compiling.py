"""Runs benchmarks.resources in a second process, since Triton either interprets or compiles."""

import contextlib
import gc
import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def compiling_environment():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return environment | {"TRITON_DISABLE_LINE_INFO": "1"}  # which only takes time


def compiling_process():
    """One process serves many tests, because importing torch takes as long as several kernels."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _prepare, (compiling_environment(),))


def _prepare(environment):
    os.environ.clear()
    os.environ.update(environment)
    from tests import triton_caches

    triton_caches.install()


def report_resources(*arguments):
    """The command's exit code, and what it printed."""
    from benchmarks import resources

    gc.freeze()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return resources.main(list(arguments)), printed.getvalue()
