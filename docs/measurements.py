"""Reads what `python -m benchmarks.manual` has measured."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from attnx._tools.bench.results import PEERS, fastest, timed_entries
from attnx._tools.bench.workloads import SWAP_PREFIX
from benchmarks.manual import FOLDER

FEW_KEYS = 128
_PEER_NAMES = {
    "flex": "FlexAttention",
    "fa2": "flash-attn 2",
    "fa3": "FlashAttention-3",
    "fa4": "flash-attn-4",
    "sdpa": "SDPA",
    "sdpa-cudnn": "SDPA, cuDNN",
    "sdpa-flash": "SDPA, flash",
    "sdpa-efficient": "SDPA, efficient",
    "sdpa-math": "SDPA, math",
}


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def gpu(name: str) -> Any:
    return _read(FOLDER / "gpu" / f"{name}.json")


def cpu(name: str) -> Any:
    return _read(FOLDER / "cpu" / f"{name}.json")


def number(value: float | None) -> str:
    """Three digits, or all those before the point."""
    if value is None:
        return ""
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def ratio(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if value < 10 else f"{value:.0f}"


def peer_name(contestant: str) -> str:
    return _PEER_NAMES.get(contestant, contestant)


def layer_ratio(workload: str, which_pass: str = "step", peers: str = "all") -> float | None:
    """The fastest peer's time over that of the unforced call."""
    ratios = gpu("layers")["workloads"][workload]["ratios"]["unforced"][peers]
    return ratios and ratios[which_pass]


def fastest_peer(result: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name, entry = fastest(result, PEERS["all"])
    return peer_name(name), entry


def swap_ratios() -> dict[str, float]:
    entries = {name: timed_entries(x) for name, x in gpu("swap")["workloads"].items()}
    return {
        name.removeprefix(SWAP_PREFIX): x["sdpa"]["chain_us"] / x["attnx"]["chain_us"]
        for name, x in entries.items()
    }


def random_ratios() -> list[float]:
    return [x["ratio"] for x in gpu("random")["rows"]]


def longer_random_ratios() -> list[float]:
    """Without the calls on few keys, where attnx gains the most."""
    return [x["ratio"] for x in gpu("random")["rows"] if x["workload"]["kv_len"] > FEW_KEYS]


def many_sequences_ratios() -> dict[str, dict[str, list[float]]]:
    """Torch's time over attnx's, by sizes and call. The file holds the inverse."""
    return {
        sizes: {call: [1 / x for x in by_pass.values()] for call, by_pass in calls.items()}
        for sizes, calls in cpu("many-sequences").items()
    }


def pattern_ratios(peer: str, which_pass: str, contestants: Container[str]) -> list[float]:
    """The peer's time over that of each of these contestants, in the patterns that both ran."""
    return [
        entry["ratios"][peer][which_pass]
        for row in gpu("functions")["rows"].values()
        for name, entry in row.items()
        if name in contestants and entry.get("ratios", {}).get(peer)
    ]


def derivative_rows(workload: str) -> dict[str, dict[str, Any]]:
    """By contestant. attnx at ten times the length is "attnx, long"."""
    rows = [row for row in gpu("derivatives") if row["workload"] == workload]
    return {row["contestant"]: row for row in rows[:-1]} | {"attnx, long": rows[-1]}


def model_pairs() -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """DeBERTa's stock result and attnx's, by batch."""
    results = gpu("deberta")["results"]
    return {
        stock["workload"].removeprefix("deberta, ").replace(" x ", " × "): (stock, ours)
        for stock, ours in zip(results[::2], results[1::2], strict=True)
    }
