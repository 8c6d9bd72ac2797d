"""The shape of the package: its layers, what is installed, what the import loads and what is public."""

import ast
import functools
import graphlib
import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attnx

ROOT = Path(__file__).parent.parent
FOLDERS = {"attnx": "attnx", "attnx.backends": "backends"}

# Lowest first. Each is a folder of attnx/, but for the few public modules beside them.
LAYERS = (
    "_torch",
    "_core plugin",
    "_mods",
    "_routing",  # loads the backends by name, when it first needs them
    "backends",
    "_runtime",
    "_api _cross_entropy",
    "_integrations compat distributed nn",
    "__init__",
    "_tools __main__",
)

PUBLIC = {
    "attnx": "InvalidInputError SlowPathWarning UnsupportedError alibi_slopes cross_entropy enable explain "
    "feature_table kvcache_attention patch register_backend report scaled_dot_product_attention "
    "t5_relative_bias tune unpatch use_backend varlen_attention",
    "attnx.compat": "flash_attn provide_flash_attn",
    "attnx.compat.flash_attn": "flash_attn_func flash_attn_kvpacked_func flash_attn_qkvpacked_func "
    "flash_attn_varlen_func flash_attn_varlen_kvpacked_func flash_attn_varlen_qkvpacked_func "
    "flash_attn_with_kvcache",
    "attnx.compat.flex_attention": "AuxOutput AuxRequest BlockMask and_masks create_block_mask create_mask "
    "flex_attention noop_mask or_masks",
    "attnx.distributed": "context_parallel_attention shard unshard",
    "attnx.nn": "DotProductAttention",
    "attnx.plugin": "Backend Call Capabilities Feature Installation Limit Reason",
}


def find_modules():
    found = {}
    for package, folder in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            name = ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
            found[name.removesuffix(".__init__")] = path
    return found


MODULES = find_modules()


def layer_of(module):
    folder = module.partition(".")[2].partition(".")[0] or "__init__"
    levels = [level for level, names in enumerate(LAYERS) if folder in names.split()]
    assert levels, f"attnx.{folder} has no place in LAYERS"
    return levels[0]


def imported_by(module):
    """The modules of attnx that `module` imports, inside its functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            assert node.module.partition(".")[0] != "backends", f"{module} must import from attnx.backends"
            if node.module == "attnx":
                yield "attnx"
            elif node.module in MODULES:
                children = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (child if child in MODULES else node.module for child in children)


@functools.cache
def dependencies():
    """What each module imports. attnx/__init__.py gathers the public names from every layer."""
    return {module: set(imported_by(module)) for module in MODULES if module != "attnx"}


def test_imports_run_one_way():
    pairs = [(module, other) for module, others in dependencies().items() for other in others]
    assert [pair for pair in pairs if layer_of(pair[0]) < layer_of(pair[1])] == []


def test_every_line_of_the_slow_list_names_a_test():
    for line in (ROOT / "tests/slow.txt").read_text().split():
        file, _, name = line.partition("::")
        assert f"def {name.partition('.')[0] or 'test_'}" in (ROOT / "tests" / file).read_text(), line


def test_imports_form_no_circle():
    graphlib.TopologicalSorter(dependencies()).prepare()  # raises CycleError, which lists the circle


def test_the_router_and_the_attention_calls_import_no_backend_but_the_formula():
    shared = {f"attnx.backends.{name}" for name in ("derivatives", "kernel", "math", "operands")}
    users = [x for x in dependencies() if x.startswith(("attnx._routing", "attnx._runtime", "attnx._api"))]
    assert {x for user in users for x in dependencies()[user] if x.startswith("attnx.backends")} <= shared


@pytest.fixture
def setuptools_table():
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")  # as pytest does
    return toml.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]


def test_the_package_list_is_the_tree(setuptools_table):
    folders = {name if path.stem == "__init__" else name.rpartition(".")[0] for name, path in MODULES.items()}
    assert sorted(setuptools_table["packages"]) == sorted(folders)
    assert folders <= MODULES.keys(), "each folder needs an __init__.py"


def test_backends_are_installed_only_inside_attnx(setuptools_table):
    assert setuptools_table["package-dir"] == FOLDERS
    assert {name.partition(".")[0] for name in setuptools_table["packages"]} == {"attnx"}
    assert "py-modules" not in setuptools_table


def test_a_checkout_without_symbolic_links_imports(tmp_path):
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("backends"))
    (tmp_path / "attnx/backends").write_text("../backends")  # as git writes the link
    script = "import attnx.backends.chunked as family; print(family.__file__)"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert Path(found.strip()).resolve() == (tmp_path / "backends/chunked/__init__.py").resolve()


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\btorch(\.\w+)*\._(?!_|scaled_dot|efficient_att)|forward_ad\._", "attnx._torch.private"),
        (r"\btriton(\.\w+)*\._(?!_)|triton\.(runtime|compiler)\b", "attnx.backends.triton.runtime.private"),
    ],
)
def test_private_names_of_torch_and_triton_stand_in_one_module_each(pattern, home):
    def has_one(module):
        source = re.sub(
            r"attnx(\.\w+)+|\"torch\._dynamo\"|knobs\.runtime", "", MODULES[module].read_text("utf-8")
        )
        return re.search(pattern, source) is not None

    assert list(filter(has_one, MODULES)) == [home]


def decorated(module, decorator):
    """The module's functions that have such a decorator, as syntax trees."""
    functions = [
        x for x in ast.parse(MODULES[module].read_text("utf-8")).body if isinstance(x, ast.FunctionDef)
    ]
    return [x for x in functions if any(decorator in ast.unparse(y) for y in x.decorator_list)]


def test_no_triton_function_names_any():
    """Triton reads annotations too, and refuses typing.Any before Python 3.11, where it is no class."""
    functions = [
        x for name in MODULES for kind in (".jit", ".constexpr_function") for x in decorated(name, kind)
    ]
    assert len(functions) > 100
    assert [x.name for x in functions if any(getattr(y, "id", "") == "Any" for y in ast.walk(x))] == []


# Attempts are recorded too, so that the test means the same where a package is not installed.
IMPORT_SCRIPT = """
import json, sys
import torch

class Recorder:
    def find_spec(self, name, path, target=None):
        asked.add(name.partition(".")[0])

def start_cuda():
    asked.add("a CUDA context")

asked = set()
sys.meta_path.insert(0, Recorder())
torch.cuda._lazy_init = torch._C._cuda_init = start_cuda
before = set(sys.modules)

import attnx

report = {"import": sorted(asked), "torch": [x for x in set(sys.modules) - before if x.startswith("torch.")]}
attnx._routing.registry.backends()
print(json.dumps({**report, "registry": sorted(asked), "has_context": torch.cuda.is_initialized()}))
"""


@pytest.fixture(scope="module")
def fresh_import():
    result = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("stage", ["import", "registry"])
def test_nothing_optional_is_loaded_and_no_gpu_touched(fresh_import, stage):
    assert set(fresh_import[stage]) - sys.stdlib_module_names <= {"attnx", "packaging", "torch"}
    assert "attnx" in fresh_import[stage]
    assert not fresh_import["has_context"]


def test_the_import_leaves_the_compiler_alone(fresh_import):
    assert [x for x in fresh_import["torch"] if x.startswith(("torch._dynamo", "torch._inductor"))] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_the_intended_ones(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [x for x in module.__all__ if not hasattr(module, x)] == []


def test_every_other_module_is_private():
    visible = {name for name in MODULES if "._" not in name and not name.startswith("attnx.backends")}
    assert visible == PUBLIC.keys()


def test_the_top_level_shows_nothing_else_of_ours():
    ours = {name for name, x in vars(attnx).items() if str(getattr(x, "__module__", "")).startswith("attnx")}
    assert {name for name in ours if not name.startswith("_")} <= set(attnx.__all__)
