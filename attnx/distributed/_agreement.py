"""Turns one rank's bad call into an error on every rank, before any of them waits for a transfer."""

import contextlib
import json
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from attnx._core.errors import InvalidInputError, UnsupportedError
from attnx.distributed._transport import group_of

_NOTE_BYTES = 1024
_ERRORS = {error.__name__: error for error in (InvalidInputError, UnsupportedError, TypeError)}


@contextlib.contextmanager
def agreement(mesh: DeviceMesh) -> Iterator[dict[str, object]]:
    """A block that all ranks leave together, or in which all raise.

    It yields a dict for the block to fill with the facts that must be equal on every rank. Nothing is cached:
    a rank that knew its own call from before could not know that another's had changed.
    """
    group, facts = group_of(mesh), dict[str, object]()
    try:
        yield facts
    except Exception as error:
        _exchange(f"{type(error).__name__}\n{error}", group, mesh.device_type)
        raise
    notes = _exchange("\n" + json.dumps([str(fact) for fact in facts.values()]), group, mesh.device_type)
    for rank, note in enumerate(notes):
        kind, _, message = note.partition("\n")
        if kind:
            raise _ERRORS.get(kind, RuntimeError)(f"On rank {rank} of the mesh: {message}")
    for rank, note in enumerate(notes):
        if note != notes[0]:
            raise InvalidInputError(_difference(list(facts), notes[0], note, rank))


def _exchange(note: str, group: dist.ProcessGroup, device_type: str) -> list[str]:
    """Every rank's note, or just this one if all are alike."""
    # Reading the notes from a GPU waits for it, which a group with a CPU backend can avoid.
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else device_type
    padded = bytearray(note.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES))
    own = torch.frombuffer(padded, dtype=torch.uint8).to(device)
    gathered = own.new_empty((group.size(), _NOTE_BYTES))
    dist.all_gather(list(gathered), own, group=group)
    if (gathered == own).all():
        return [note]
    return [bytes(row).decode(errors="ignore").rstrip() for row in gathered.tolist()]


def _difference(names: list[str], first: str, other: str, rank: int) -> str:
    triples = zip(names, json.loads(first), json.loads(other), strict=False)
    found = [f"{name} is {a} on rank 0 and {b} on rank {rank}" for name, a, b in triples if a != b]
    return (
        f"The ranks of the mesh disagree: {'; '.join(found)}. All must make the same call on slices of one "
        "shape. Pad the sequence to a length that they divide, hide the padding with attn_mask, and cut both "
        "with attnx.distributed.shard."
    )
