"""Checks and times the backends that fit one recorded call."""

import contextlib
import statistics
from collections.abc import Iterator

import torch

from attnx._core.backend import Backend
from attnx._core.options import Feature
from attnx._core.spec import CallSpec
from attnx._routing import registry, tuned
from attnx._routing.ranking import default_order
from attnx._routing.tuning_file import Entry
from attnx._tools.bench.memory import is_out_of_memory
from attnx._tools.bench.reference import WrongResult
from attnx._tools.bench.timing import samples_ms, synchronize
from attnx._tools.tune.recording import Sample
from attnx._tools.tune.reference import Reference, TrainingStep, draw_output_gradients

# The backends take turns, so that a drift of the clock rate falls on all alike.
_ROUNDS = 3
_ROUND_MS = 30.0
# A rival's time must be below this share of the default's, or the difference may be noise.
_MARGIN = 0.97


def try_backends(sample: Sample) -> tuple[str, Entry | None]:
    """The default backend, and what the trial found: None if memory ran out, which would have skewed it."""
    contenders = _contenders(sample.spec)
    try:
        with _undisturbing(sample.device):
            return contenders[0].name, _run(sample, contenders)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return contenders[0].name, None


def _contenders(spec: CallSpec) -> list[Backend]:
    """The backends to time: the default, then its rivals.

    A rival must have linear memory, which is worth more than speed. On a GPU it must be fused, or cannot win.
    """
    backends = (registry.backends()[name] for name in default_order(spec)[0])
    default, *others = (backend for backend in backends if registry.fits(backend, spec))
    rivals = (
        b for b in others if b.capabilities.linear_memory and (b.capabilities.fused or not spec.device.is_gpu)
    )
    return [default, *rivals]


@contextlib.contextmanager
def _undisturbing(device: torch.device) -> Iterator[None]:
    """Sets the modes that a trial needs, and puts back the generator that dropout draws from."""
    is_cpu = device.type == "cpu"
    with (
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
        torch.random.fork_rng([] if is_cpu else [device], device_type="cuda" if is_cpu else device.type),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def _run(sample: Sample, contenders: list[Backend]) -> Entry:
    generator = torch.Generator(sample.device).manual_seed(0)
    call = sample.make_call(generator)
    seeds = draw_output_gradients(call, Feature.LSE_GRAD in sample.spec.features, generator)
    failed = _failures(Reference(call, sample.wanted, seeds), contenders, sample.device)
    steps = {b.name: TrainingStep(b, call, sample.wanted, seeds) for b in contenders if b.name not in failed}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(_ROUNDS):
        for name, step in steps.items():
            samples[name] += samples_ms(step, sample.device, _ROUND_MS)
    times = {name: statistics.median(found) for name, found in samples.items()}
    order = sorted(times, key=lambda name: times[name] * (_MARGIN if name == contenders[0].name else 1))
    milliseconds = {name: float(f"{times[name]:.4g}") for name in order}
    return Entry(order=order, failed=failed, shape=tuned.shape_of(sample.spec), milliseconds=milliseconds)


def _failures(reference: Reference, contenders: list[Backend], device: torch.device) -> dict[str, str]:
    failed = {}
    for backend in contenders:
        try:
            reference.check(backend)
        except WrongResult as error:
            failed[backend.name] = str(error)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            synchronize(device)  # raises again if the device is lost, which is no fault of the next backend
            failed[backend.name] = f"raised {type(error).__name__}: {error}".partition("\n")[0]
    return failed
