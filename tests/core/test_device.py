"""What is read of a card that is present."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from attnx._core import device
from attnx._core.device import find_device


def probed(monkeypatch, hip, **properties):
    card = SimpleNamespace(name="a card", multi_processor_count=100, **properties)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", hip)
    return device.probe.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("name", "family", "wave_size", "kib"),
    [
        ("gfx90a:sramecc+:xnack-", "CDNA2", 64, 64),
        ("gfx942:sramecc+:xnack-", "CDNA3", 64, 64),
        ("gfx950", "CDNA4", 64, 160),
        ("gfx1100", "RDNA3", 32, 64),
        ("gfx1201", "RDNA4", 32, 64),
    ],
)
def test_rocm_cards_go_by_their_gfx_name_not_their_capability(name, family, wave_size, kib, monkeypatch):
    card = probed(monkeypatch, "6.4", gcnArchName=name, major=9, minor=0, warp_size=wave_size)
    assert (card.kind, card.family, card.wave_size, card.shared_memory) == (
        "rocm",
        family,
        wave_size,
        kib * 1024,
    )
    assert (card.sm, card.matches(("sm_90", "cuda", "Hopper"))) == (0, False)
    assert replace(card, processors=0) == find_device(name)


def test_nvidia_cards_report_their_own_shared_memory(monkeypatch):
    card = probed(
        monkeypatch, None, gcnArchName="a card", major=12, minor=0, shared_memory_per_block_optin=1234
    )
    assert (card.kind, card.arch, card.sm, card.shared_memory) == ("cuda", "sm_120", 120, 1234)


def test_a_card_newer_than_attnx_is_still_a_gpu(monkeypatch):
    card = probed(monkeypatch, None, major=15, minor=0)
    assert (card.is_gpu, card.family) == (True, device.UNKNOWN_FAMILY)
