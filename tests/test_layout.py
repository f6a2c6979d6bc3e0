"""The package's own rules of layout."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "mmproj"
MAY_IMPORT = {
    "hir": {"errors"},
    "builders": {"errors", "spec", "hir"},
    "runtime": {"errors", "hir"},
    "checkpoint": {"errors", "spec", "plumbing"},
    "media": {"errors", "spec", "plumbing"},
    "prompt": {"errors", "checkpoint", "spec", "plumbing", "media"},
}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    nodes = [node for path in (PACKAGE / part).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = [f"{node.module}.{name.name}" for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names]
    names += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {name.split(".")[1] for name in names if name.startswith("mmproj.")} <= MAY_IMPORT[part] | {part}


@pytest.mark.parametrize("part", ["hir", "runtime", "checkpoint", "media"])
def test_no_family_is_named(part):
    text = "".join(path.read_text() for path in (PACKAGE / part).rglob("*.py"))
    assert re.findall("gemma|qwen|llava|smolvlm|idefics|voxtral|whisper", text, re.IGNORECASE) == []
