"""Writes the manual's generated parts: python -m docs.generate

features.md and faults.md come from the backends' declarations. In any page, the text between
`<!-- figures: NAME -->` and `<!-- end -->` comes from the measurements in docs/results.
"""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import attnx
from attnx._core.backend import Backend
from attnx._core.capabilities import Fault
from attnx._core.options import Feature
from attnx._core.spec import dtype_name
from attnx._core.text import format_markdown
from attnx._routing import registry
from attnx.backends.flash.advice import FLASH_2_VERSION
from attnx.backends.flash.fa4 import OLDEST_VERSION
from docs.figures import FIGURES
from docs.headline import headline

FOLDER = Path(__file__).parent
_NOTICE = "<!-- Generated from the registry by `python -m docs.generate`. Do not edit. -->"
_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
_DEVICES = ("sm_90", "sm_80", "gfx942", "gfx1100", "cpu")
# Every version is assumed, so that the pages are the same whatever is installed.
_TORCH_VERSION = "2.11.0"
_VERSIONS = {"flash": FLASH_2_VERSION, "flash.fa3": "3.0.0", "flash.fa4": OLDEST_VERSION, "triton": "3.6.0"}


def _built_in() -> list[Backend]:
    return [backend for backend in registry.backends().values() if backend not in registry.plug_ins()]


def features_page() -> str:
    names = [backend.name for backend in _built_in()]
    assume = {**dict.fromkeys(map(registry.family, names), _TORCH_VERSION), **_VERSIONS}
    parts = [
        _NOTICE,
        "# Features by backend",
        "What each backend declares, with every library taken as installed in the version shown. A number\n"
        "refers to a limit under its table. `attnx table` prints the same for your machine, and\n"
        "`attnx table --device sm_120` for another card. [builds.md](builds.md) says how each\n"
        "flash-attn build is tested.",
        format_markdown(["Feature", "A call that has"], [[x.value, x.meaning] for x in Feature]),
    ]
    for device in _DEVICES:
        table = attnx.feature_table(device, assume=assume)
        table = replace(table, _columns={name: table._columns[name] for name in names})
        parts += [f"## {device}", table.to_markdown()]
    return "\n\n".join(parts) + "\n"


def _fault_row(fault: Fault) -> list[str]:
    calls = [*sorted(feature.value for feature in fault.features), *map(dtype_name, fault.dtypes)]
    return [
        fault.problem,
        f"`{fault.versions}`" if fault.versions else "all",
        ", ".join(f"`{pattern}`" for pattern in fault.devices) or "all",
        ("some" if fault.when else "all") + (f" with {', '.join(calls)}" if calls else ""),
        f"Cured: {fault.cure}" if fault.cure else "Routed around",
        f"[source]({fault.source})" if fault.source.startswith("https://") else fault.source,
    ]


def faults_page() -> str:
    parts = [
        _NOTICE,
        "# Known faults of outside libraries",
        "Wrong results and crashes that attnx keeps from you. Either the adapter cures the fault, or the\n"
        "backend refuses the calls that could meet it and another one runs them. A library whose version\n"
        "cannot be read is held to the faults of every version. `attnx doctor` lists those that apply to\n"
        "your machine.",
    ]
    header = ["Fault", "Versions", "Cards", "Calls", "In attnx", "Source"]
    for backend in _built_in():
        if rows := [_fault_row(fault) for fault in backend.capabilities.faults]:
            parts += [f"## {backend.name}", format_markdown(header, rows)]
    return "\n\n".join(parts) + "\n"


def with_figures(page: Path) -> str:
    figures = FIGURES | {"headline": headline}
    return _PLACE.sub(lambda x: f"{x[1]}\n{figures[x[2]]()}\n\n", page.read_text(encoding="utf-8"))


def _has_figures(page: Path) -> bool:
    return bool(_PLACE.search(page.read_text(encoding="utf-8")))


PAGES = {FOLDER / "features.md": features_page, FOLDER / "faults.md": faults_page} | {
    page: partial(with_figures, page)
    for page in filter(_has_figures, [FOLDER.parent / "README.md", *sorted(FOLDER.glob("*.md"))])
}

if __name__ == "__main__":
    for page, text in PAGES.items():
        page.write_text(text(), encoding="utf-8")
