"""The main job through the installed command, and a prompt, against transformers' results on real weights."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import mmproj
from tests.prepared import EXAMPLES, QUESTION, SMOLVLM, WHISPER, write_stock_results
from tests.samples import error

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    folder = os.environ.get("MMPROJ_PREPARED") or write_stock_results(tmp_path_factory.mktemp("stock"))
    return load_file(Path(folder, "stock.safetensors"))


@pytest.mark.parametrize(
    ("model", "file", "options"),
    [(SMOLVLM, "harbour.png", ["-o", "do_image_splitting=False"]), (WHISPER, "chime.flac", [])],
)
def test_the_command_embeds_a_file_as_transformers_does(wanted, tmp_path, model, file, options):
    command = Path(sys.executable).with_name("mmproj")
    subprocess.run(
        [command, "embed", model, EXAMPLES / file, "--out", tmp_path, "--dtype", "float32", *options], check=True
    )
    subprocess.run([command, "verify", tmp_path], check=True)
    embedding = mmproj.open_store(tmp_path)[EXAMPLES / file]
    assert error(embedding.tensor, wanted[file]) < 5e-3  # torch before 2.12 leaves Lanczos to Pillow
    if model == SMOLVLM:
        prompt = mmproj.load_prompter(model).prepare(QUESTION, images=[embedding])
        assert prompt.input_ids.tolist() == wanted["ids"].tolist() and len(prompt.embedded().inputs_embeds) == len(
            prompt
        )
