"""Compile the Triton kernels for cards that need not be present; report shared memory, registers and spills.

  python -m benchmarks.resources                  # every row of every tile table, on every architecture
  python -m benchmarks.resources gfx942 --only 'float16:*:plain'
  python -m benchmarks.resources --memory-only    # several times quicker, but sees no registers

The exit code is 1 if a kernel needs more shared memory, or tensor memory, than its card has.
"""

import argparse
import inspect
import sys
from dataclasses import replace
from fnmatch import fnmatch
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton

from attnx._core.call import OPERAND_FIELDS, Call, differentiable_tensors
from attnx._core.derivative import Derivative
from attnx._core.device import Device, find_device
from attnx._core.mods import Mods
from attnx._core.text import format_table
from attnx._mods.tracing import trace
from attnx.backends.kernel import Forward
from attnx.backends.triton.backend import HopperBackend, PortableBackend, ShortBackend
from attnx.backends.triton.host import derivatives, hopper_backward, hopper_forward
from attnx.backends.triton.host.ahead_of_time import Resources, resources_of, sample_call
from attnx.backends.triton.host.passes import Passes
from attnx.backends.triton.host.short_tiles import most_keys, rounded_up
from attnx.backends.triton.host.tiles import table_for
from attnx.backends.triton.runtime.compiler import compile_kernel, fits_on_chip, kernel_key
from attnx.backends.triton.runtime.plan import Launch

ARCHITECTURES = (
    *("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"),
    *("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"),
)


def _sample_functions() -> Mods:
    """A score function that learns a table, a mask function, and a block mask."""
    table, documents = torch.empty(4, 64, device="meta"), torch.empty(1024, dtype=torch.int64, device="meta")
    counts, indices = (documents.new_empty(shape) for shape in ((1, 1, 8), (1, 1, 8, 8)))
    # A stand-in, since importing torch's BlockMask takes seconds.
    blocks = SimpleNamespace(kv_num_blocks=counts, kv_indices=indices, full_kv_num_blocks=None)
    blocks.BLOCK_SIZE, blocks.mask_mod = (128, 128), lambda b, h, i, j: i >= j
    return trace(
        table.device,
        lambda score, b, h, i, j: score * table[h, (i - j) // 7],
        lambda b, h, i, j: documents[i] == documents[j],
        blocks,
    )


def _sample_gate() -> Mods:
    """A score function whose learned tensor is read by query and by key, but not by pair."""
    gate = torch.empty(2, 4, 1024, device="meta")
    return trace(gate.device, lambda score, b, h, i, j: score + gate[b, h, i] - gate[b, h, j], None, None)


# A dense float32 bias beside a mask takes the most shared memory.
_TERMS = {"bias": (1, 4, 1024, 1024), "attn_mask": (2, 1, 1024, 1024)}
_OPTIONS = {"relative_bias": (4, 257), "alibi_slopes": (4,), "sinks": (4,), "softcap": 9.0, "dropout_p": 0.1}
_WIDEST_VALUES = 512
_OFFSETS = torch.empty(3, dtype=torch.int32, device="meta")
LOADS: dict[str, dict[str, Any]] = {
    "plain": {},
    "biased": _TERMS,
    "everything": _TERMS | _OPTIONS,
    "packed": {"cu_seqlens_q": _OFFSETS, "cu_seqlens_k": _OFFSETS, "q_offset": None, "is_causal": True},
    "functions": {"mods": _sample_functions(), "deterministic": True},
    "gate": {"mods": _sample_gate()},
    "derivatives": _TERMS | _OPTIONS,
    "serving": {},
}


def rows_of(device: Device) -> list[str]:
    """The dtype and the largest head size of each row of the card's table, as in "float16:128"."""
    rows = (f"{'float32' if kind == 'float' else 'float16'}:{size}" for kind, size in table_for(device))
    return list(dict.fromkeys(rows))


def _short_sizes(device: Device, dtype: str, size: int, load: str) -> set[int]:
    """The head sizes at which a case compiles the short kernels, which round them up to a power of two."""
    if load == "packed" or size != rounded_up(size):
        return set()
    # A smaller head may take more keys.
    smallest = min(int(row.partition(":")[2]) for row in rows_of(device) if row.startswith(dtype))
    keys, more_keys = (most_keys(device, dtype == "float16", width) for width in (size, 32))
    return {size, 32} if load == "biased" and size == smallest and more_keys > keys else {size}


def _short_launches(device: Device, dtype: torch.dtype, size: int, options: dict[str, Any]) -> list[Launch]:
    """The largest kernels for short calls: the forward, and the backward with each of its loops."""
    passes, keys = ShortBackend().passes, most_keys(device, dtype.itemsize == 2, size)
    wanted = frozenset((*OPERAND_FIELDS, *options.keys() & {"bias"}))
    launches = []
    for rows in (keys, 1024):
        terms = {name: (*options[name][:2], rows, keys) for name in options.keys() & _TERMS}
        call = sample_call(dtype, size, rows, keys, **options | terms)
        launches += passes.backward_plan(call, wanted, device).launches
    launches += passes.forward_plan(call, True, device).launches
    return [launch for launch in launches if launch.kernel.__name__.startswith(("short", "add_parts"))]


def _derivative_launches(device: Device, call: Call) -> list[Launch]:
    """The kernels of a second derivative in which every input has a tangent and wants a gradient."""
    if call.query.shape[3] > 128:
        return []
    inputs, lse = differentiable_tensors(call), torch.empty(call.query.shape[:3], device="meta")
    derivative = Derivative(call, frozenset((*inputs, "out")), (inputs,), {"out": call.query})
    return derivatives.plan_for(
        derivative, Forward(call.query, lse, torch.stack([lse, lse])), device
    ).launches


def _serving_launches(device: Device, dtype: torch.dtype, size: int) -> list[Launch]:
    """Packed prefill and decoding on a paged fp8 cache, and decoding where the keys hold the values."""
    if dtype.itemsize != 2:
        return []
    pages = torch.empty(64, 1, 16, size, dtype=dtype, device="meta")
    stored, scale = pages.to(torch.float8_e4m3fn), torch.empty(1, device="meta")
    paged = {"q_offset": None, "cache_seqlens": _OFFSETS[:2], "block_table": _OFFSETS.new_empty(2, 64)}
    calls = [sample_call(dtype, size, 1, **paged)._replace(key=pages, value=pages[..., :_WIDEST_VALUES])]
    for tokens in (2, 1024):
        call = sample_call(dtype, size, tokens, **paged, cu_seqlens_q=_OFFSETS, k_scale=scale, v_scale=0.5)
        values = stored[..., :_WIDEST_VALUES].clone()
        calls.append(call._replace(query=call.query[:1], key=stored, value=values))
    passes = PortableBackend().passes
    launches = [launch for call in calls for launch in passes.forward_plan(call, False, device).launches]
    if device.sm == 90 and size in (rounded_up(size), 576):
        prefill = calls[0]._replace(query=calls[-1].query, cu_seqlens_q=_OFFSETS, max_seqlen_q=1024)
        launches += (
            HopperBackend().passes.forward_plan(prefill, False, replace(device, processors=4)).launches
        )
    return launches


def launches_of(device: Device, case: str) -> list[Launch]:
    """Every launch of a case such as "float16:128:plain"."""
    name, size, load = case.split(":")
    dtype, options = getattr(torch, name), LOADS[load]
    if load == "derivatives":
        return _derivative_launches(device, sample_call(dtype, int(size), **options))
    if load == "serving":
        return _serving_launches(device, dtype, int(size))
    captures = ["capture0"] if "mods" in options else []
    learned = [name for name in ("bias", "relative_bias") if name in options] + captures

    def backward(passes: Passes, call: Call, learned: list[str]) -> list[Launch]:
        return passes.backward_plan(call, frozenset((*OPERAND_FIELDS, *learned)), device).launches

    portable, call = PortableBackend().passes, sample_call(dtype, min(int(size), _WIDEST_VALUES), **options)
    launches = portable.forward_plan(call._replace(dropout_keys=None), True, device).launches
    launches += backward(portable, call, learned)
    decoding = sample_call(dtype, int(size), queries=1, keys=4096)
    decoding = decoding._replace(value=decoding.value[..., :_WIDEST_VALUES])
    launches += portable.forward_plan(
        decoding, False, replace(device, processors=64)
    ).launches  # with a merge
    if int(size) > 256:  # which only one other kernel takes
        if device.sm == 90 and name != "float32":
            call = call._replace(bias=None, attn_mask=None)
            launches += HopperBackend().passes.forward_plan(call, True, device).launches
        return launches
    if int(size) != rounded_up(int(size)) and (name == "float32" or int(size) != 192):
        # These are slow to compile, and with the same tiles the next row's need more memory.
        larger = {(x.kernel, x.tiles) for x in launches_of(device, f"{name}:{rounded_up(int(size))}:{load}")}
        return [
            x for x in launches if (x.kernel, x.tiles) not in larger or x.kernel.__name__ == "key_gradients"
        ]
    for width in _short_sizes(device, name, int(size), load):
        launches += _short_launches(device, dtype, width, options)
    if device.sm != 90 or name == "float32":
        return launches
    device = replace(device, processors=1)  # for which every call is long
    passes = Passes(hopper_forward.plan_own_forward, hopper_backward.HopperBackward)
    call = sample_call(dtype, int(size), **{name: x for name, x in options.items() if name not in _TERMS})
    own = passes.forward_plan(call, True, device).launches
    if int(size) <= 64 and load == "plain":  # a long sequence gets a third warpgroup
        own += passes.forward_plan(sample_call(dtype, int(size), 4096, 4096), True, device).launches
    if int(size) <= 64 and "bias" in options:
        options = options | {"attn_mask": (2, 1, 1, 1024)}  # a mask beside a streamed bias must be of keys
        own += backward(passes, sample_call(dtype, int(size), **options), learned)
        if size == "64" and load == "biased":  # a sum over a tile's rows takes shared memory too
            own += backward(passes, sample_call(dtype, 64, **options, mods=_sample_gate()), ["capture0"])
        in_16_bits = options | {"bias": call.query.new_empty(options["bias"])}  # as the forward needs it
        own += passes.forward_plan(sample_call(dtype, int(size), **in_16_bits), True, device).launches
    else:
        own += backward(passes, call._replace(value=call.value[..., :128]), captures)
    return launches + [launch for launch in own if launch.kernel.is_gluon()]


_PASS_AFTER_ALLOCATION = {
    "cuda": "nvidia.passes.ttnvgpuir.add_proxy_fence_insertion",
    "rocm": "amd.passes.ttgpuir.add_to_llvmir",
}


class _MemoryKnownError(Exception):
    """Holds the bytes of shared memory and the columns of tensor memory that Triton has allocated."""


def memory_of(launch: Launch, device: Device) -> Resources:
    """Like `resources_of`, but Triton stops once it has allocated the memory. Registers and spills are -1."""
    compile_fully, next_pass = triton.compile, "triton._C.libtriton." + _PASS_AFTER_ALLOCATION[device.kind]

    def stop(earlier_passes: Any, *_: Any) -> None:
        """Stands in for the function that adds the next pass, which is not given the module."""
        module = inspect.currentframe().f_back.f_locals["mod"]
        earlier_passes.run(module, "allocate")
        raise _MemoryKnownError(*map(module.get_int_attr, ("ttg.shared", "ttg.tensor_memory_size")))

    def lower(source: Any, target: Any, options: dict[str, Any]) -> Any:
        try:
            return compile_fully(source, target, options)  # which ends only if the kernel is in the cache
        except _MemoryKnownError as known:
            metadata = SimpleNamespace(shared=known.args[0], tmem_size=known.args[1], **options)
            return SimpleNamespace(metadata=metadata, asm={"ptx": ""})

    with mock.patch(next_pass, stop), mock.patch("triton.compile", lower):
        lowered = compile_kernel(launch, device)
    tiles, fits = launch.tiles._replace(stages=lowered.metadata.num_stages), fits_on_chip(lowered, device)
    return Resources(launch.kernel.__name__, tiles, fits, lowered.metadata.shared, -1, -1)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="DTYPE:SIZE:LOAD", help="patterns")
    parser.add_argument("--memory-only", action="store_true", help="stop once the memory is known")
    chosen, excesses = parser.parse_args(arguments), 0
    measure = memory_of if chosen.memory_only else resources_of
    for device in map(find_device, chosen.architectures):
        cases = dict.fromkeys(f"{row}:{load}" for row in rows_of(device) for load in LOADS)
        lines, known = [], {}
        for case in (case for case in cases if any(fnmatch(case, pattern) for pattern in chosen.only)):
            launches = {kernel_key(launch): launch for launch in launches_of(device, case)}
            known |= {key: measure(launch, device) for key, launch in launches.items() if key not in known}
            for used in dict.fromkeys(map(known.get, launches)):
                excesses += not used.fits
                memory = f"{used.shared_memory / 1024:.0f}" + ("" if used.fits else " TOO MUCH")
                registers = ("", "") if chosen.memory_only else (used.registers, used.spilled)
                cells = (case, used.kernel, used.tiles[:4], memory, *registers)
                lines.append(list(map(str, cells)))
        header = ["case", "kernel", "queries, keys, warps, stages", "KiB", "registers", "spilled"]
        print(
            f"{device.arch}, {device.shared_memory // 1024} KiB\n{format_table(header, lines)}\n", flush=True
        )
    return int(excesses > 0)


if __name__ == "__main__":
    sys.exit(main())
