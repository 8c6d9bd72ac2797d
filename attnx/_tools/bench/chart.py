"""The benchmark's results as a bar chart."""

from pathlib import Path
from typing import Any

from attnx._core.errors import InvalidInputError
from attnx._tools.bench.contestant import Side
from attnx._tools.bench.results import PASSES, PEERS, Json, fastest

# Colours that readers with any common colour blindness can tell apart.
_SERIES = (
    ("attnx", Side.UNFORCED, "#0b5cad"),
    ("attnx's own kernel", Side.OWN_KERNEL, "#7fbdea"),
    ("best of torch (SDPA, FlexAttention)", Side.TORCH, "#e69f00"),
    ("best installed flash-attn", Side.FLASH_ATTN, "#8c8c8c"),
)
_TITLES = {"forward": "Forward", "step": "Forward and backward"}
_GROUP_HEIGHT = 0.82


def draw_chart(report: Json, path: Path) -> None:
    """Draws each speed relative to the fastest peer's, since the workloads' rates differ a hundredfold."""
    from matplotlib.figure import Figure

    results = {name: x for name, x in report["workloads"].items() if any(fastest(x, (s,)) for s in Side)}
    series = [row for row in _SERIES if any(fastest(result, (row[1],)) for result in results.values())]
    if not series:
        raise InvalidInputError("There is nothing to draw: neither attnx nor a peer was timed.")
    figure = Figure(figsize=(11, 1.6 + (0.06 + 0.115 * len(series)) * len(results)), layout="constrained")
    panels = figure.subplots(1, len(PASSES), sharey=True, squeeze=False)[0]
    for panel, which in zip(panels, PASSES, strict=True):
        _draw_panel(panel, list(results.values()), series, which)
    labels = [name if fastest(x, PEERS["all"]) else f"{name} (no peer)" for name, x in results.items()]
    panels[0].set_yticks(range(len(results)), labels)
    panels[0].set_ylim(len(results) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Attention on {report['device']}, torch {report['versions']['torch']}")
    figure.savefig(path, dpi=130)


def _draw_panel(panel: Any, results: list[Json], series: list[tuple[str, Side, str]], which: str) -> None:
    field, height = f"{which}_ms", _GROUP_HEIGHT / len(series)
    for index, (label, side, colour) in enumerate(series):
        places, speeds, times = [], [], []
        for row, result in enumerate(results):
            if best := fastest(result, (side,), which):
                baseline = (
                    fastest(result, PEERS["all"], which) or fastest(result, (Side.UNFORCED,), which) or best
                )
                places.append(row + (index + 0.5) * height - _GROUP_HEIGHT / 2)
                speeds.append(baseline[1][field] / best[1][field])
                times.append(
                    f"{best[1][field]:.3g} ms" if best[1][field] < 100 else f"{best[1][field]:.0f} ms"
                )
        bars = panel.barh(places, speeds, height, color=colour, label=label)
        panel.bar_label(bars, times, padding=2, fontsize=7)
    panel.axvline(1, color="#c8c8c8", linewidth=0.8, zorder=0)
    panel.margins(x=0.12)
    panel.set_title(_TITLES[which])
    panel.set_xlabel("speed over the fastest peer's (longer is faster)")
    panel.spines[["top", "right"]].set_visible(False)
