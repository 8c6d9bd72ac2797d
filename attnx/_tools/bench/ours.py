"""attnx as a contestant: unforced, and with each backend forced."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

import attnx
from attnx._routing import announcing, registry
from attnx._routing.decision import decide
from attnx._routing.forcing import AUTOMATIC, forced_by
from attnx._tools.bench.contestant import PACKED, Contestant, Side, TimedPasses
from attnx._tools.bench.inputs import Inputs

UNFORCED = "attnx"
WITHOUT_FLASH = "attnx-no-flash"

_MOST_SCORES_UNASKED = 2**27  # for an unfused backend on a CPU


def forced_name(backend: str) -> str:
    return f"attnx/{backend}"


def attnx_passes(inputs: Inputs, backend: str | None = None) -> TimedPasses:
    """The workload through whichever of attnx's three calls it needs."""
    workload = inputs.workload
    learned = (inputs.bias, inputs.relative_bias, inputs.sinks)
    options: dict[str, Any] = inputs.options() | {"backend": backend}
    if workload.documents is not None:
        offsets, longest = inputs.offsets, max(workload.key_counts())

        def packed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return attnx.varlen_attention(
                query, key, value, offsets, offsets, longest, longest, dropout_p=workload.dropout_p, **options
            )

        return TimedPasses(packed, inputs, PACKED, learned)
    if workload.page_size is not None:
        options |= {"cache_seqlens": inputs.key_counts, "block_table": inputs.block_table}
        return TimedPasses(functools.partial(attnx.kvcache_attention, **options), inputs)
    if workload.is_torch_call:
        options = inputs.torch_options() | ({"backend": backend} if backend else {})
    else:
        options |= inputs.dense_options()
    return TimedPasses(
        functools.partial(attnx.scaled_dot_product_attention, **options), inputs, learned=learned
    )


def unforced_passes(inputs: Inputs) -> TimedPasses:
    """The workload as a user calls it. It passes `backend` only to override ATTNX_BACKEND and the like."""
    return attnx_passes(inputs, AUTOMATIC if forced_by(None) else None)


class _Routed(Exception):
    """Raised to stop a call once it is routed, before its kernel runs."""


def _unforced_route(inputs: Inputs) -> announcing.RoutedCall:
    def stop(route: announcing.RoutedCall) -> None:
        raise _Routed(route)

    announcing.observers.append(stop)
    try:
        unforced_passes(inputs).forward()
    except _Routed as routed:
        return routed.args[0]
    finally:
        announcing.observers.remove(stop)
    raise attnx.InvalidInputError(f"The workload ({inputs.workload}) has nothing to compute.")


def attnx_contestants(inputs: Inputs) -> Iterator[Contestant]:
    route = _unforced_route(inputs)
    spec = route.spec
    scores = spec.q_rows * spec.heads * spec.kv_len

    def contestant(name: str, side: Side, backend: str, on_request: bool = False) -> Contestant:
        is_linear = registry.backends()[backend].capabilities.linear_memory
        prepare = (
            unforced_passes if side is Side.UNFORCED else functools.partial(attnx_passes, backend=backend)
        )
        needed = 0 if is_linear else 32 * scores
        return Contestant(name, side, prepare, backend, quadratic_bytes=needed, on_request=on_request)

    yield contestant(UNFORCED, Side.UNFORCED, route.backend.name)
    fitting = decide(spec, None).fitting
    others = [name for name in fitting if registry.family(name) != "flash"]
    if route.backend.name not in others:
        yield contestant(WITHOUT_FLASH, Side.WITHOUT_FLASH, others[0])
    for name in fitting:
        is_unfused = not registry.backends()[name].capabilities.fused
        is_slow = is_unfused and name != fitting[0] and (spec.device.is_gpu or scores > _MOST_SCORES_UNASKED)
        side = Side.OWN_KERNEL if registry.family(name) == "triton" else Side.FORCED
        yield contestant(forced_name(name), side, name, on_request=is_slow)
