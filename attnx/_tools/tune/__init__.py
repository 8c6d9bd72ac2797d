"""Times the backends on the user's own calls, and saves the order that later runs follow."""

import contextlib
import gc
import sys
import warnings
from collections.abc import Iterator

import torch
from tqdm import tqdm

from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx._routing import registry, tuned, tuning_file
from attnx._routing.tuning_file import Setup
from attnx._tools.bench.timing import free_memory
from attnx._tools.tune.recording import Recording
from attnx._tools.tune.report import Finding, Report
from attnx._tools.tune.trial import try_backends
from attnx._torch.private import checkpoint_state_type
from attnx._torch.tracing import is_tracing


@contextlib.contextmanager
def tune() -> Iterator[Report]:
    """Note the attention calls made in the block, then time the backends on each and save the winners.

        with attnx.tune() as report:
            model(batch).loss.backward()
        print(report)

    The block runs as it would without this. The timing comes at its end, unless it raises, and uses tensors
    of its own. A backend counts only if its result agrees with the formula at a higher precision. Forced
    calls are left out. The file is the one that ATTNX_TUNING_FILE names, or else lies in the user's cache.

    Raises:
        InvalidInputError: the tuning file is switched off, damaged, too new, or cannot be written.
        UnsupportedError: a graph is being traced or captured.
    """
    _refuse_graphs()
    if (path := tuning_file.location()) is None:
        raise InvalidInputError(f"{tuning_file.VARIABLE} is 'off'. Unset it, or give it a file's path.")
    tuning_file.add(path, [])  # what would prevent saving shows before any work is done
    report = Report(path)
    with Recording() as recording:
        yield report
    _refuse_graphs()
    # Around a graph break, torch.compile would trace the trials too.
    finish = torch.compiler.disable(_finish) if "torch._dynamo" in sys.modules else _finish
    finish(recording, report)
    if failures := report.failures():
        warnings.warn("\n  ".join(["attnx.tune found faults:", *failures]), RuntimeWarning, stacklevel=3)


def _refuse_graphs() -> None:
    if is_tracing() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        raise UnsupportedError(
            "attnx.tune cannot time while a graph is traced or captured. Put its block around a call of the "
            "compiled function, or around the warm-up before the capture."
        )


def _finish(recording: Recording, report: Report) -> None:
    report.forced_calls = recording.forced_calls
    if not recording.samples:
        return
    gc.collect()
    is_mid_step = _has_open_checkpoint()
    try:
        for sample in tqdm(recording.samples.values(), "attnx tune", unit="call", leave=False, disable=None):
            # Any library's checkpoint may run a call again, and another backend's dropout mask would
            # silently spoil its gradients.
            is_deferred = is_mid_step or sample.spec.dropout_p > 0
            report.outcomes.append(Finding(sample.spec, *try_backends(sample), is_deferred))
    finally:
        free_memory()
    tuning_file.add(report.path, _as_setups(report.outcomes))
    tuned.follow(report.path, _as_setups([each for each in report.outcomes if not each.is_deferred]))


def _has_open_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint has yet to hand one run's saved tensors to the other's backward."""
    state = checkpoint_state_type()
    return state is None or any(type(found) is state for found in gc.get_objects())


def _as_setups(outcomes: list[Finding]) -> list[Setup]:
    return [
        Setup(
            device=tuned.device_name(each.spec.device),
            versions=tuned.versions(each.spec.device, registry.backends().values()),
            calls={tuned.kind_of(each.spec): each.entry},
        )
        for each in outcomes
        if each.entry is not None
    ]
