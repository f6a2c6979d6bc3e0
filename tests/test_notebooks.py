"""The notebooks and the manual's examples, run from top to bottom on real weights."""

import nbformat
import pytest
from nbclient import NotebookClient

import mmproj
from mmproj.serving.app import application
from tests.manual import ROOT, examples, run_examples
from tests.servers import serving

pytestmark = pytest.mark.hub


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path):
    notebook = NotebookClient(nbformat.read(path, 4), timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].outputs


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    run_examples(examples("README.md"), tmp_path, monkeypatch)
    assert "boat" in capsys.readouterr().out.lower()


@pytest.mark.parametrize("page", ["encoding", "prompts", "training", "store", "graphs", "onnx", "kernels"])
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    assert run_examples(examples(f"docs/{page}.md"), tmp_path, monkeypatch).keys() & {"mmproj", "launch"}


def test_the_example_of_the_service_runs(tmp_path, monkeypatch):
    """The page's other examples need engines, whose tests run them."""
    (block,) = (block for block in examples("docs/serving.md") if 'connect("' in block)
    with serving(application(mmproj.load("HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False))) as url:
        names = run_examples([block.replace("http://127.0.0.1:8300", url)], tmp_path, monkeypatch)
    assert len(names["prompt"]) > len(names["photo"]) == 64
