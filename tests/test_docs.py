"""The manual against the code: its samples run, its commands parse and its links resolve."""

import ast
import importlib.util
import inspect
import logging
import re
import shlex
import sys
import textwrap
import types
from pathlib import Path
from typing import NamedTuple

import pytest

import attnx
from attnx._routing import registry, tuned
from attnx._tools.cli import build_parser
from benchmarks import manual
from docs import generate, measurements

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MOST_SAMPLES_NOT_RUN = 4

_FENCE = re.compile(
    r"^(?P<marker> *<!-- not run: .+ -->\n)? *```(?P<language>\w*)[^\n]*\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)
_VARIABLE = re.compile(r"\bATTNX_[A-Z_]*[A-Z]\b")


class Block(NamedTuple):
    code: str  # led by blank lines, so that a traceback gives the page's line numbers
    is_run: bool


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(page, *languages):
    text = read(page)
    return [
        Block("\n" * text.count("\n", 0, x.start("code")) + textwrap.dedent(x["code"]), not x["marker"])
        for x in _FENCE.finditer(text)
        if x["language"] in languages
    ]


def samples(page):
    return blocks(page, "python", "py", "python3")


def commands(page):
    lines = (line for x in blocks(page, "sh", "bash") for line in x.code.replace("\\\n", " ").splitlines())
    found = (re.match(r"(?:\w+=\S+ +)*(?:python -m )?attnx +([^|>&;]*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", _FENCE.sub("", read(page)))
    targets = re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r'(?:src|href)="([^"]+)"', prose)
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", _FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES)), ids=lambda page: page.name)


@pytest.fixture
def namespace(monkeypatch, tmp_path):
    """A module for one page's samples. What they register, patch, tune or write ends with the test."""
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("ATTNX_TUNING_FILE", raising=False)
    monkeypatch.setattr(tuned, "_table", tuned._LoadedFile())
    plug_ins, level = registry.plug_ins(), logging.getLogger("attnx").level
    yield vars(module)
    attnx.unpatch()
    logging.getLogger("attnx").setLevel(level)
    for backend in set(registry.plug_ins()) - set(plug_ins):
        registry.unregister_backend(backend.name)
    monkeypatch.undo()
    registry.forget_choices()


@pages_with(samples)
def test_samples_run(page, namespace):
    for sample in samples(page):
        program = compile(sample.code, str(page), "exec")
        if sample.is_run:
            if "import transformers" in sample.code and importlib.util.find_spec("transformers") is None:
                pytest.skip("the rest of the page needs transformers")
            exec(program, namespace)


def test_few_samples_are_not_run():
    excused = [page.name for page in PAGES for sample in samples(page) if not sample.is_run]
    assert len(excused) <= MOST_SAMPLES_NOT_RUN, excused


@pages_with(commands)
def test_commands_parse(page):
    parser = build_parser()
    for arguments in commands(page):
        try:
            parser.parse_args(arguments)
        except SystemExit as stop:  # --help and --version stop with 0
            if stop.code:
                pytest.fail(f"attnx {shlex.join(arguments)} is refused")


@pages_with(links)
def test_relative_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def variables(paths):
    return {name for path in paths for name in _VARIABLE.findall(read(path))}


def sources(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return [path for path in paths if path != Path(__file__)]


def test_the_manual_and_the_source_name_the_same_variables():
    in_source = variables(sources("attnx", "backends", "benchmarks", "examples", "scripts", "tests"))
    assert variables(PAGES) == in_source


def test_the_routing_page_lists_every_variable_and_command():
    page = read(ROOT / "docs/routing.md")
    assert set(re.findall(r"^\| `(ATTNX_\w+)` \|", page, re.MULTILINE)) == variables(
        sources("attnx", "backends")
    )
    assert set(re.findall(r"^\| `attnx (\w+)` \|", page, re.MULTILINE)) == {
        path.stem for path in ROOT.glob("attnx/_tools/cli/[a-z]*.py")
    }


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "varlen_attention", "kvcache_attention"])
def test_the_printed_signatures_are_the_real_ones(name):
    (printed,) = [x.code.strip() for x in blocks(ROOT / "docs/calls.md", "text") if f"{name}(" in x.code]
    real = inspect.signature(getattr(attnx, name))
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in real.parameters.values()])
    assert ast.unparse(ast.parse(f"def {printed}: ...")) == ast.unparse(ast.parse(f"def {name}{bare}: ..."))


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_what_is_generated_is_current(page):
    assert read(page) == generate.PAGES[page](), "run `python -m docs.generate`"


@pytest.mark.parametrize("kind", manual.COMMANDS)
def test_the_figures_come_from_the_present_commands(kind):
    ran = getattr(measurements, kind)("run")["benchmarks"]
    assert {name: x["command"] for name, x in ran.items()} == manual.COMMANDS[kind]
