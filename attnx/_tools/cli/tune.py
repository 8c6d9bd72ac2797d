"""Time the backends on a script's attention calls, or on one shape, and save the winners for later runs.

  attnx tune train.py --max-steps 3
  attnx tune --shape 2,32/8,4096,128 --causal

A script runs as under `attnx run`. The timing follows when it ends, or when Ctrl-C stops it. A shape is
timed as a training step unless --forward-only is given. The exit code is 1 if a backend failed its check or
no call was tuned. ATTNX_TUNING_FILE names the file; the default is attnx/tuning.json in the user's cache.
"""

import argparse
import contextlib
import json
import sys

import torch

import attnx
from attnx._tools.cli import run as script_runner
from attnx._tools.cli._flags import add_call_flags, check_measurable, described_workload, present_device

_COPIES = 2  # the trials hold the call, and its reference at no lower precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_flags(parser, required=False).add_argument(
        "--device", help="cpu, mps or cuda:N; default: the best of this machine"
    )
    parser.add_argument("--json", action="store_true", help="print JSON; a script's output goes to stderr")
    script_runner.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from attnx._tools.bench import make_inputs

    if bool(arguments.command) == bool(arguments.shape) or (arguments.command and arguments.device):
        raise attnx.InvalidInputError(
            "Give either a script, as in `attnx tune train.py`, or --shape B,H,L,D with its options."
        )
    # Looking for the GPU starts CUDA, after which a script could neither choose its cards nor fork.
    device = torch.device("cpu") if arguments.command else present_device(arguments.device)
    workload = described_workload(arguments, on_gpu=device.type == "cuda")
    if workload is not None:
        check_measurable(workload, device, _COPIES)
    with attnx.tune() as report, contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        if workload is None:
            _run_script(arguments)
        else:
            inputs = make_inputs(workload, device)
            attnx.scaled_dot_product_attention(
                inputs.query, inputs.key, inputs.value, **inputs.dense_options()
            )
            del inputs
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return int(bool(report.failures()) or not any(each.entry for each in report.outcomes))


def _run_script(arguments: argparse.Namespace) -> None:
    """Runs the script. One that fails ends the command with its own status, and nothing is timed."""
    try:
        if status := script_runner.run(arguments):
            sys.exit(status)
    except SystemExit as stop:
        if stop.code:
            raise
    except KeyboardInterrupt:
        print("\nattnx: timing the calls made so far. Ctrl-C again gives up.", file=sys.stderr)
    attnx.unpatch()  # a plug-in that calls torch's function must be timed on torch's
