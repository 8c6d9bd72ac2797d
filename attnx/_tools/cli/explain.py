"""Show which backend would run a call, and why the others would not. Nothing is run.

  attnx explain --shape 2,32/8,4096,128 --causal --alibi --dropout 0.1
  attnx explain --shape 1,12,2048,64 --relative-bias 128 --device gfx90a --assume flash.ck=2.8.3
  attnx explain --shape 8,32/8,4096,128 --packed --causal
  attnx explain --shape 64,32/8,1/8192,128 --page-size 16 --cache-dtype fp8

The call is a training step unless it reads a cache or --forward-only is given. The exit code is 1 if no
backend that --backend or ATTNX_BACKEND allows can run it.
"""

import argparse
import json
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import attnx
from attnx._core.device import find_device
from attnx._core.options import DERIVATIVE_FEATURES
from attnx._tools.cli._flags import (
    CACHE_DTYPES,
    add_call_flags,
    add_machine_flags,
    described_workload,
    dtype_word,
    integer_from,
    word,
)

if TYPE_CHECKING:
    from attnx._tools.bench.inputs import Inputs

# The flags that only a dense call takes, by where argparse stores them.
_DENSE_FLAGS = ("mask", "padding", "bias", "q_offset", "offset_per_entry")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_call_flags(parser, required=True).add_argument
    add(
        "--no-causal",
        dest="is_causal",
        action="store_false",
        default=None,
        help="a cached call is causal without it",
    )
    add("--mask", type=word, choices=("bool", "float"), help="an attn_mask [B, 1, L, S]")
    add("--learned-slopes", action="store_true", help="alibi_slopes require grad")
    add("--frozen", action="store_true", help="bias, relative bias and sinks do not require grad")
    add("--offset-per-entry", action="store_true", help="q_offset is a tensor [B]")
    add("--return-lse", action="store_true", help="also return the log of the softmax's sum")
    add("--deterministic", action="store_true", help="a bitwise repeatable backward")
    add("--derivative", type=word, choices=DERIVATIVE_FEATURES, help="ask where that goes, not the call")
    add("--backend", metavar="NAMES", help="force a family, a backend, or several, as in flash,triton")
    add = parser.add_argument_group("packed and cached calls, of B sequences").add_argument
    add("--packed", action="store_true", help="varlen_attention or, with a cache, packed queries")
    add("--cache", action="store_true", help="kvcache_attention, with room for S keys in each sequence")
    add("--page-size", type=integer_from(1), metavar="N", help="a paged cache; implies --cache")
    add(
        "--cache-dtype",
        type=dtype_word,
        choices=CACHE_DTYPES,
        metavar="NAME",
        help="fp8 (which is e4m3) or e5m2; default: the query's; implies --cache",
    )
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
    if arguments.cache or arguments.page_size or arguments.cache_dtype:
        call = _cached_call(inputs, arguments)
    else:
        call = _packed_call(inputs, arguments) if arguments.packed else _dense_call(inputs, arguments)
    call |= _shared_options(inputs, arguments)
    decision = attnx.explain(**call, device=device, assume=dict(arguments.assume))
    print(json.dumps(decision.to_dict(), indent=2) if arguments.json else decision)
    return int(decision.backend is None)


def _dense_call(inputs: "Inputs", arguments: argparse.Namespace) -> dict[str, Any]:
    w, options = inputs.workload, inputs.dense_options()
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
    if arguments.frozen and inputs.bias is not None:
        options["bias"] = inputs.bias.detach()
    return options | {"query": inputs.query, "key": inputs.key, "value": inputs.value}


def _packed_call(inputs: "Inputs", arguments: argparse.Namespace) -> dict[str, Any]:
    _refuse_dense_flags(arguments, "packed")
    w = inputs.workload
    return {
        "query": _rows(inputs.query),
        "key": _rows(inputs.key),
        "value": _rows(inputs.value),
        "cu_seqlens_q": inputs.offsets,
        "cu_seqlens_k": inputs.offsets,
        "max_seqlen_q": w.q_len,
        "max_seqlen_k": w.kv_len,
        "dropout_p": w.dropout_p,
    }


def _cached_call(inputs: "Inputs", arguments: argparse.Namespace) -> dict[str, Any]:
    _refuse_dense_flags(arguments, "cached")
    w, page_size = inputs.workload, arguments.page_size
    if w.dropout_p:
        raise attnx.InvalidInputError("A cached call is for inference, and takes no --dropout. Leave it out.")
    dtype = CACHE_DTYPES[arguments.cache_dtype] if arguments.cache_dtype else w.dtype
    if dtype != w.dtype and (dtype.itemsize, w.dtype.itemsize) != (1, 2):
        raise attnx.InvalidInputError(
            f"--cache-dtype {arguments.cache_dtype} does not go with --dtype {arguments.dtype}. A cache has "
            "the query's dtype or, under bf16 or fp16, an fp8 one."
        )
    pages = math.ceil(w.kv_len / page_size) if page_size else 1
    shape = (w.batch * pages, w.kv_heads, page_size or w.kv_len)
    call: dict[str, Any] = {
        "query": inputs.query,
        "key": inputs.key.new_empty(*shape, w.head_size, dtype=dtype),
        "value": inputs.value.new_empty(*shape, w.value_size, dtype=dtype),
        "cache_seqlens": inputs.key_counts,
        "block_table": inputs.key_counts.new_empty(w.batch, pages) if page_size else None,
    }
    if arguments.packed:
        call |= {"query": _rows(inputs.query), "cu_seqlens_q": inputs.offsets, "max_seqlen_q": w.q_len}
    return call


def _rows(tensor: Tensor) -> Tensor:
    """[B, H, L, D] as [tokens, H, D]."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _refuse_dense_flags(arguments: argparse.Namespace, kind: str) -> None:
    for name in _DENSE_FLAGS:
        if (given := getattr(arguments, name)) is not None and given is not False:
            raise attnx.InvalidInputError(
                f"A {kind} call takes no --{name.replace('_', '-')}, which is for dense calls. Leave it out."
            )


def _shared_options(inputs: "Inputs", arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords that all three calls take."""
    w, options = inputs.workload, inputs.options()
    options |= {
        name: getattr(arguments, name) for name in ("return_lse", "deterministic", "backend", "derivative")
    }
    if arguments.is_causal is None:
        del options["is_causal"]  # each function has its own default
    if arguments.learned_slopes:
        options["alibi_slopes"] = torch.empty(w.heads, device="meta", requires_grad=w.trains)
    if arguments.frozen:
        terms = ("relative_bias", "sinks")
        options |= {name: options[name].detach() for name in terms if options[name] is not None}
    return options
