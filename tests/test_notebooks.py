"""The notebooks and the manual's examples, run from top to bottom on real weights."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.hub


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path):
    notebook = NotebookClient(nbformat.read(path, 4), timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].outputs


def run_examples(page, folder, monkeypatch):
    shutil.copytree(ROOT / "examples", folder / "examples")
    monkeypatch.chdir(folder)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names := {})
    return names


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    run_examples(ROOT / "README.md", tmp_path, monkeypatch)
    assert "boat" in capsys.readouterr().out.lower()


@pytest.mark.parametrize("page", ["encoding", "prompts", "training", "store", "graphs", "onnx", "kernels"])
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    """Blocks marked `python` run in order. Those marked `py` are fragments."""
    assert run_examples(ROOT / f"docs/{page}.md", tmp_path, monkeypatch).keys() & {"mmproj", "launch"}
