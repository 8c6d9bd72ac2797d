"""Run an unchanged script under attnx.patch(), then show where its attention calls went and why.

attnx run train.py --epochs 3
attnx run -m package.train --epochs 3
attnx run --flash-attn train.py
torchrun --nproc-per-node 8 -m attnx run train.py
"""

import argparse
import atexit
import collections
import importlib.util
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Mapping

from attnx._core.errors import InvalidInputError
from attnx._core.options import Feature
from attnx._core.text import format_table
from attnx._integrations.transformers._advice import BuiltLayers
from attnx._routing import announcing, registry
from attnx._routing.announcing import RoutedCall
from attnx._routing.ranking import default_order
from attnx._routing.router import Route

_REMEDY = "Give a script's path, or -m and a module's name, with no `python` before it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in python -m"
    )
    parser.add_argument(
        "--flash-attn", action="store_true", help="make `import flash_attn` give attnx's implementation"
    )
    # One argument for both, since argparse would drop a "--" that followed a positional of its own.
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="a script and its arguments"
    )


def run(arguments: argparse.Namespace) -> int:
    from attnx._integrations import patch

    # A leading "--" ends attnx's own options. Any later one is the script's.
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise InvalidInputError("There is nothing to run. Name a script, as in `attnx run train.py`.")
    script, sys.argv = command[0], list(command)
    sys.path[0] = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(script))
    if not (_has_package(script) if arguments.is_module else os.path.exists(script)):
        raise InvalidInputError(f"{script!r} was not found. {_REMEDY}")

    if arguments.flash_attn:
        from attnx.compat._stand_in.workers import provide_with_workers

        provide_with_workers()
    summary = Summary(patch.left_to_torch)
    announcing.observers.append(summary.record)
    # The patch stays and the summary waits, since the script's threads may outlive its last line.
    atexit.register(summary.show)
    patch.patch(aliases=True)
    try:
        if arguments.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        if isinstance(error, ImportError | OSError) and not _has_started(error):
            atexit.unregister(summary.show)
            raise InvalidInputError(f"{script!r} cannot be run ({error}). {_REMEDY}") from error
        # The script's own error keeps its traceback, even if attnx raised it.
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _has_started(error: Exception) -> bool:
    """Whether the error came through any code but this module's and runpy's."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return not modules <= {__name__, "runpy"}


def _has_package(module: str) -> bool:
    """Whether the module's top-level package exists. Looking further would import it ahead of the patch."""
    package = module.partition(".")[0]
    return bool(package and (package in sys.modules or importlib.util.find_spec(package)))


class Summary:
    """Counts calls by kind. Batch size and lengths are no part of a kind, so the table stays short."""

    def __init__(self, left_to_torch: Mapping[str, int]) -> None:
        self._left_to_torch = left_to_torch
        self._counts: collections.Counter[tuple[object, ...]] = collections.Counter()
        self._largest: dict[tuple[object, ...], Route] = {}
        self._lock = threading.Lock()
        self._layers = BuiltLayers()

    def record(self, routed: RoutedCall) -> None:
        route = Route(routed.backend, routed.spec, routed.why)  # without the call's tensors
        spec = route.spec
        heads = (spec.heads, spec.kv_heads, spec.head_size, spec.value_size)
        kind = (route.backend.name, route.why, spec.device.arch, spec.dtype, spec.features, heads)
        with self._lock:
            self._counts[kind] += 1
            self._largest[kind] = max(self._largest.get(kind, route), route, key=_size)

    def show(self) -> None:
        print(f"\n{self}", file=sys.stderr)
        self._layers.hook.remove()
        features = {feature for route in self._largest.values() for feature in route.spec.features}
        is_dense = not features.isdisjoint((Feature.BOOL_MASK, Feature.BIAS))
        if advice := self._layers.advice(bool(self._counts or self._left_to_torch), is_dense):
            print(advice, file=sys.stderr)

    def __str__(self) -> str:
        routes = [(count, self._largest[kind]) for kind, count in self._counts.most_common()]
        rows = [[str(count), route.backend.name, str(route.spec), _why(route)] for count, route in routes]
        rows += [[str(count), "torch", "", reason] for reason, count in self._left_to_torch.items()]
        if not rows:
            return (
                "attnx saw no attention call. It does not see other processes, hand-written attention, or "
                "nn.MultiheadAttention without need_weights=False."
            )
        return f"attnx: attention calls\n{format_table(['calls', 'backend', 'largest call', 'why'], rows)}"


def _size(route: Route) -> int:
    return route.spec.q_rows * route.spec.kv_len


def _why(route: Route) -> str:
    """The grounds for the order, and the objection of each backend that would have come first."""
    order, why = default_order(route.spec)
    lines = [route.why]
    if route.why == why:
        for name in order[: order.index(route.backend.name)]:
            backend = registry.backends()[name]
            if not backend.capabilities.device_refusal(route.spec.device):
                lines += [f"not {name}: {r.problem}" for r in registry.refusals(backend, route.spec)[:1]]
    return "\n".join(lines)
