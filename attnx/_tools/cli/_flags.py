"""Flags that several commands share."""

import argparse
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from attnx._core.device import default_torch_device, find_device
from attnx._core.errors import InvalidInputError
from attnx._core.scalars import Window

if TYPE_CHECKING:
    from attnx._tools.bench.workloads import Workload

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("fp64", "float64"), torch.float64),
}

# The flags of a call, by the field of Workload that each sets. None of them has a default of its own.
_OPTION_FIELDS = (
    "dtype", "trains", "is_causal", "window", "q_offset", "scale", "softcap", "dropout_p",
    "alibi", "sinks", "bias", "radius", "padding",
)  # fmt: skip


def integer_from(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least {least}")
        return int(text)

    return parse


def _shape(text: str) -> list[tuple[int, int]]:
    size = r"[1-9]\d*"
    if not re.fullmatch(rf"{size}(,{size}(/{size})?){{3}}", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not four sizes of at least 1, as in 2,16,4096,128 or 1,32/8,1/8192,128"
        )
    return [(int(part.split("/")[0]), int(part.split("/")[-1])) for part in text.split(",")]


def _window(text: str) -> Window:
    match = re.fullmatch(r"(\d+|none|),(\d+|none|)", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not two sides of at least 0, as in 1023,0 or 256,none")
    left, right = (int(side) if side.isdecimal() else None for side in match.groups())
    return left, right


def _assumption(text: str) -> tuple[str, str | None]:
    name, equals, version = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no version. Give flash.fa2=2.8.3, or flash=none")
    return name, None if version.lower() == "none" else version


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, mps, cuda:N, or a card that is not here: sm_80, gfx942...")
    parser.add_argument(
        "--assume",
        type=_assumption,
        action="append",
        default=[],
        metavar="BACKEND=VERSION",
        help="take a backend or family as installed in this version, or as missing ('none'); repeatable",
    )


def add_call_flags(parser: argparse.ArgumentParser, required: bool) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the call")
    add = group.add_argument
    add(
        "--shape",
        type=_shape,
        required=required,
        metavar="B,H[/Hkv],L[/S],D[/Dv]",
        help="batch, heads, length and head size; after a slash, the size for keys or values",
    )
    add("--dtype", choices=_DTYPES, help="default: bf16 on a GPU, else fp32")
    add("--forward-only", dest="trains", action="store_false", default=None, help="nothing requires grad")
    add("--causal", dest="is_causal", action="store_true", default=None, help="hide later keys")
    add("--window", type=_window, metavar="LEFT,RIGHT", help="inclusive; 'none' leaves a side open")
    add("--q-offset", type=int, metavar="N", help="the key position of query 0; S - L aligns bottom-right")
    add("--scale", type=float, metavar="X", help="default: 1 / sqrt(D)")
    add("--softcap", type=float, metavar="X", help="a bound on the scaled product")
    add("--dropout", dest="dropout_p", type=float, metavar="P", help="the dropout probability")
    add("--alibi", action="store_true", default=None, help="ALiBi's standard slopes")
    add("--sinks", action="store_true", default=None, help="learned sinks")
    add("--bias", action="store_true", default=None, help="a learned bias [1, H, L, S]")
    add("--relative-bias", dest="radius", type=integer_from(0), metavar="R", help="learned, [H, 2R + 1]")
    add("--padding", action="store_true", default=None, help="a bool mask [B, 1, 1, S]")
    return group


def described_workload(arguments: argparse.Namespace, on_gpu: bool) -> "Workload | None":
    """The call that the flags describe, if there is one."""
    from attnx._tools.bench.workloads import layer

    options = {name: value for name in _OPTION_FIELDS if (value := getattr(arguments, name)) is not None}
    if arguments.shape is None:
        if options:
            raise InvalidInputError(
                "The options of a call describe a shape of your own. Add --shape B,H,L,D."
            )
        return None
    options["dtype"] = _DTYPES[arguments.dtype or ("bf16" if on_gpu else "fp32")]
    (batch, _), *sizes = arguments.shape
    return layer("custom", batch, *sizes, **options)


def present_device(name: str | None) -> torch.device:
    if name is None:
        return default_torch_device()
    name = name.strip().lower()
    if not find_device(name).is_gpu and (name == "cpu" or torch.backends.mps.is_available()):
        return torch.device(name)
    if not name.startswith("cuda"):
        raise InvalidInputError(f"Cannot measure on {name!r}. Give a device of this machine: cpu or cuda:N.")
    return torch.device("cuda", torch.device(name).index or 0)
