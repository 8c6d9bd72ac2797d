"""The wall time of a first training step, each in a new process with an empty Triton cache.

    python -m benchmarks.first_step [--only t5-stock t5-attnx causal-layer] [--json first.json]
    python -m benchmarks.first_step --toy       # tiny sizes, for a CPU

The clock starts after the imports, the model's construction and CUDA's start. The processes get that far side
by side, and then take their steps one at a time.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import attnx
from attnx._core.text import format_table
from attnx._tools.bench import WORKLOADS, make_inputs, results
from attnx._tools.bench.timing import synchronize, wall_ms
from attnx._tools.bench.workloads import layer
from attnx._tools.cli._flags import present_device
from benchmarks.routes import routes_taken

Row = dict[str, Any]

NAMES = ("t5-stock", "t5-attnx", "causal-layer")
_READY = "ready for the step"
_TIMEOUT_S = 120.0


def _step(name: str, device: torch.device, is_toy: bool) -> Callable[[], object]:
    if name == "causal-layer":
        x = make_inputs(layer("toy", 1, 2, 16, 128) if is_toy else WORKLOADS["causal-8k"], device)

        def train() -> None:
            out = attnx.scaled_dot_product_attention(x.query, x.key, x.value, is_causal=True)
            (out * x.d_out).sum().backward()  # given a gradient, torch would first import sympy

        return train
    # Not at the top: transformers may import Triton, which a lone layer has to wait for.
    from benchmarks.model_cases import CASES

    case = CASES["t5-512"].toy() if is_toy else CASES["t5-512"]
    model = case.model(device)
    return case.step(attnx.enable(model) if name == "t5-attnx" else model)


def _run_as_child(name: str, device: torch.device, is_toy: bool) -> None:
    """Gets ready, waits for a line of input, and prints the row as its last line."""
    step = _step(name, device, is_toy)
    synchronize(device)
    print(_READY, flush=True)
    if not sys.stdin.readline():
        return
    with routes_taken() as routes:
        first_ms = wall_ms(step, device)
    row = {"first_s": first_ms / 1e3, "second_s": wall_ms(step, device) / 1e3, "routes": routes}
    kernels = Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.llir")
    print(json.dumps(row | {"compiled": sorted(path.stem for path in kernels)}), flush=True)


@contextlib.contextmanager
def _child(name: str, flags: Sequence[str]) -> Iterator["subprocess.Popen[str]"]:
    command = [sys.executable, "-m", "benchmarks.first_step", "--child", name, *flags]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()


def _result(process: "subprocess.Popen[str]") -> Row:
    try:
        output, _ = process.communicate("go\n", _TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        return {"failed": f"was stopped after {_TIMEOUT_S:g} s"}
    if process.returncode:
        return {"failed": f"ended with exit code {process.returncode}"}
    return json.loads(output.splitlines()[-1])


def measure(names: Sequence[str], device: torch.device, is_toy: bool = False) -> Iterator[Row]:
    flags = ["--device", str(device), *["--toy"] * is_toy]
    with contextlib.ExitStack() as stack:
        children = {name: stack.enter_context(_child(name, flags)) for name in names}
        for process in children.values():
            for line in process.stdout or ():
                if line.strip() == _READY:
                    break
        for name, process in children.items():
            yield {"name": name} | _result(process)


def _cells(row: Row) -> list[str]:
    if "failed" in row:
        return [row["name"], "", "", "", row["failed"]]
    routes = ", ".join(f"{backend} ({calls})" for backend, calls in row["routes"].items())
    return [row["name"], f"{row['first_s']:.2f}", f"{row['second_s']:.3f}", str(len(row["compiled"])), routes]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description="Measure the first training step with an empty Triton cache."
    )
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--json", type=Path, help="write the results here, after each")
    parser.add_argument("--device", help="default: the best of this machine")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the script")
    parser.add_argument("--child", choices=NAMES, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    device = present_device(options.device)
    if device.type != "cuda" and not options.toy:
        parser.error("the full sizes need a GPU; pass --toy")
    if options.child:
        _run_as_child(options.child, device, options.toy)
        return 0

    header, rows = results.describe_machine(device), []
    for row in measure(options.only, device, options.toy):
        rows.append(row)
        if options.json:
            results.save(header | {"rows": rows}, options.json)
    titles = ["case", "first step, s", "second step, s", "Triton kernels", "routes (calls)"]
    print(header["device"], format_table(titles, [_cells(row) for row in rows]), sep="\n")
    return int(any("failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
