"""Runs every benchmark that the manual quotes, one after another, and keeps their JSON in a folder.

    python -m benchmarks.manual gpu    # into docs/results/gpu
    python -m benchmarks.manual cpu
    python -m docs.generate            # writes the manual's tables from those folders

run.json describes the machine and says how each benchmark ended. The exit code is 1 if one of them failed or
missed a target of its own; the others run all the same.
"""

import argparse
import datetime
import json
import os
import platform
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from attnx._tools.bench.results import describe_machine
from attnx.backends.flash.adapter import installed_version
from benchmarks.tables import save

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "results"

_PEERS = ("transformers", "fa3-fwd", "jvp-flash-attention")
# What follows `python -m`.
COMMANDS = {
    "gpu": {
        "layers": "attnx bench --only standard,untuned --skip '*:attnx/flash.*,*:attnx/sdpa.*' --budget 50",
        "swap": "attnx bench --only swap",
        "random": "benchmarks.random_calls --seed 7 --count 200 --budget 20",
        "functions": "benchmarks.flex --budget 40",
        "derivatives": "benchmarks.derivatives",
        "serving": "benchmarks.serving",
        "deterministic": "benchmarks.deterministic",
        "models": "benchmarks.models",
        "deberta": "benchmarks.models --only deberta",
        "batching": "benchmarks.continuous_batching --rounds 2",
        "cross-entropy": "benchmarks.cross_entropy",
        "ring": "benchmarks.ring",
        "first-step": "benchmarks.first_step",
        "host-time": "benchmarks.host_time --rounds 60",
    },
    "cpu": {
        "import-time": "benchmarks.import_time",
        "host-time": "benchmarks.host_time",
        "many-sequences": "benchmarks.many_sequences",
        **{
            f"memory-{name}": f"benchmarks.cpu_memory {name}"
            for name in ("step", "jvp", "jvp-backward", "penalty", "per-sample")
        },
    },
}


def describe_run(kind: str) -> dict[str, Any]:
    machine = describe_machine(torch.device("cuda", 0) if kind == "gpu" else torch.device("cpu"))
    machine["versions"] |= {name: found for name in _PEERS if (found := installed_version(name))}
    name = torch.cuda.get_device_name(0) if kind == "gpu" else f"{platform.machine()} CPU"
    return machine | {"name": name, "date": datetime.date.today().isoformat()}


def run_benchmark(command: str, path: Path, kind: str) -> dict[str, Any]:
    path.unlink(missing_ok=True)  # so that a failure leaves no figure of an earlier run
    hidden_gpus = {"CUDA_VISIBLE_DEVICES": ""} if kind == "cpu" else {}
    start = time.monotonic()
    process = subprocess.run(
        [sys.executable, "-m", *shlex.split(command), "--json", str(path)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | hidden_gpus,
        check=False,
    )
    return {"command": command, "exit_code": process.returncode, "seconds": round(time.monotonic() - start)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=COMMANDS)
    parser.add_argument("--folder", type=Path, help="default: docs/results/gpu or docs/results/cpu")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="repeat these, and keep the others' files")
    options = parser.parse_args(arguments)
    commands, folder = COMMANDS[options.kind], (options.folder or FOLDER / options.kind).resolve()
    if unknown := set(options.only or ()) - set(commands):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}; choose from {', '.join(commands)}")
    if options.kind == "gpu" and not torch.cuda.is_available():
        parser.error("this machine has no GPU; the set 'cpu' needs none")

    index, run = folder / "run.json", describe_run(options.kind) | {"benchmarks": {}}
    if options.only and index.exists():
        earlier = json.loads(index.read_bytes())
        if (earlier["name"], earlier["versions"]) != (run["name"], run["versions"]):
            parser.error(f"{folder} is from another machine or other versions; leave out --only")
        run["benchmarks"] = earlier["benchmarks"]
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.only or commands:
        print(f"\npython -m {commands[name]}", flush=True)
        run["benchmarks"][name] = run_benchmark(commands[name], folder / f"{name}.json", options.kind)
        save(run, index)
    return int(any(x["exit_code"] for x in run["benchmarks"].values()))


if __name__ == "__main__":
    sys.exit(main())
