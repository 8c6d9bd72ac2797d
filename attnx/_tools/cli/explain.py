"""Show which backend would run a call, and why the others would not. Nothing is run.

  attnx explain --shape 2,32/8,4096,128 --causal --alibi --dropout 0.1
  attnx explain --shape 1,12,2048,64 --relative-bias 128 --device gfx90a --assume flash.ck=2.8.3

The call is a training step unless --forward-only is given. The exit code is 1 if no backend that --backend
or ATTNX_BACKEND allows can run it.
"""

import argparse
import json
from typing import TYPE_CHECKING, Any

import torch

import attnx
from attnx._core.device import find_device
from attnx._core.options import DERIVATIVE_FEATURES
from attnx._tools.cli._flags import add_call_flags, add_machine_flags, described_workload, word

if TYPE_CHECKING:
    from attnx._tools.bench.inputs import Inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_call_flags(parser, required=True).add_argument
    add("--mask", type=word, choices=("bool", "float"), help="an attn_mask [B, 1, L, S]")
    add("--learned-slopes", action="store_true", help="alibi_slopes require grad")
    add("--frozen", action="store_true", help="bias, relative bias and sinks do not require grad")
    add("--offset-per-entry", action="store_true", help="q_offset is a tensor [B]")
    add("--return-lse", action="store_true", help="also return the log of the softmax's sum")
    add("--deterministic", action="store_true", help="a bitwise repeatable backward")
    add("--derivative", type=word, choices=DERIVATIVE_FEATURES, help="ask where that goes, not the call")
    add("--backend", metavar="NAMES", help="force a family, a backend, or several, as in flash,triton")
    add_machine_flags(parser)
    parser.add_argument(
        "--json", action="store_true", help="print JSON, with each reason's remedy and source"
    )


def run(arguments: argparse.Namespace) -> int:
    from attnx._tools.bench.inputs import make_inputs

    device = find_device(arguments.device)
    workload = described_workload(arguments, on_gpu=device.is_gpu)
    assert workload is not None  # --shape is required
    inputs = make_inputs(workload, "meta")
    options = _options(inputs, arguments)
    decision = attnx.explain(
        inputs.query, inputs.key, inputs.value, **options, device=device, assume=dict(arguments.assume)
    )
    print(json.dumps(decision.to_dict(), indent=2) if arguments.json else decision)
    return int(decision.backend is None)


def _options(inputs: "Inputs", arguments: argparse.Namespace) -> dict[str, Any]:
    w, options = inputs.workload, inputs.dense_options()
    options |= {
        name: getattr(arguments, name) for name in ("return_lse", "deterministic", "backend", "derivative")
    }
    if arguments.mask and w.padding:
        raise attnx.InvalidInputError("--mask and --padding both set attn_mask. Give one of them.")
    if arguments.offset_per_entry and w.q_offset:
        raise attnx.InvalidInputError(
            "--offset-per-entry and --q-offset both set q_offset. Give one of them."
        )
    if arguments.mask:
        dtype = torch.bool if arguments.mask == "bool" else w.dtype
        options["attn_mask"] = inputs.query.new_empty(w.batch, 1, w.q_len, w.kv_len, dtype=dtype)
    if arguments.offset_per_entry:
        options["q_offset"] = inputs.key_counts
    if arguments.learned_slopes:
        options["alibi_slopes"] = torch.empty(w.heads, device="meta", requires_grad=w.trains)
    if arguments.frozen:
        terms = ("bias", "relative_bias", "sinks")
        options |= {name: options[name].detach() for name in terms if options[name] is not None}
    return options
