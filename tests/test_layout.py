"""The package's own rules of layout."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "mmproj"
MAY_IMPORT = {
    "errors": set(),
    "plumbing": set(),
    "spec": {"plumbing"},
    "hir": set(),
    "runtime": {"hir"},
    "builders": {"spec", "plumbing", "hir"},
    "checkpoint": {"spec", "plumbing"},
    "media": {"spec", "plumbing"},
    "store": {"spec", "plumbing"},
    "prompt": {"spec", "plumbing", "checkpoint", "media", "store"},
    "encoding": {"spec", "plumbing", "hir", "runtime", "builders", "checkpoint", "media", "prompt"},
    "jobs": {"spec", "plumbing", "runtime", "builders", "media", "prompt", "encoding", "store"},
    "serving": {"spec", "plumbing", "builders", "checkpoint", "media", "prompt", "encoding", "store"},
    "export": {"spec", "plumbing", "hir", "runtime", "builders", "checkpoint", "media", "prompt", "encoding"},
    "tools": {"spec", "plumbing", "hir", "runtime", "builders", "checkpoint", "media", "prompt", "encoding", "export"},
}
"""All may import `errors` too."""
ENTRY_POINTS = {"__init__", "__main__", "cli", "plots", "projectors"}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Wherever they stand: in a function, or for type checking alone."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            found |= {name if (name := f"{node.module}.{each.name}") in MODULES else node.module for each in node.names}
    return found & MODULES.keys()


def test_the_top_holds_only_the_entry_points_and_the_packages_that_have_rules():
    assert {path.stem for path in PACKAGE.glob("*.py")} == ENTRY_POINTS - {"cli"} | {"errors"}
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == MAY_IMPORT.keys() - {"errors"} | {"cli"}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    own = [module for module in MODULES if f"{module}.".startswith(f"mmproj.{part}.")]
    imported = {f"{name}.".split(".")[1] for module in own for name in imports_of(module)}
    assert own and imported <= MAY_IMPORT[part] | {part, "errors"}


@pytest.mark.parametrize("graph", [MAY_IMPORT, {module: imports_of(module) for module in MODULES}])
def test_there_is_no_circle(graph):
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_only_builders_name_a_family():
    stems = {re.match("[a-z]+", path.stem)[0] for path in PACKAGE.glob("builders/families/[a-z]*.py")} - {"raw"}
    names = re.compile("|".join([*stems, "smolvlm"]), re.IGNORECASE)
    shared = (path for module, path in MODULES.items() if not module.startswith("mmproj.builders"))
    code = {path.name: re.sub(r"Example:.*?\"\"\"", "", path.read_text(), flags=re.DOTALL) for path in shared}
    assert {name for name, text in code.items() if names.search(text)} == set()
