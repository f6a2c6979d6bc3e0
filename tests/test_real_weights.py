"""From file to embedding on published weights, against transformers reading the same files."""

import pytest
import soundfile
import torch
from PIL import Image

import mmproj
from mmproj.media import resize
from mmproj.reference import Reference
from tests.samples import error, photo, voice

pytestmark = pytest.mark.hub
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def compare(model, modality, files, read, **options):
    ours, theirs = {}, {}
    for dtype in (torch.float32, torch.bfloat16):
        front, reference = (
            mmproj.load(model, device="cpu", dtype=dtype, **options),
            Reference.load(model, dtype, **options),
        )
        ours[dtype] = [embedding.tensor for embedding in front.encode(modality, files)]
        theirs[dtype] = [reference.encode(modality, read(file))[0] for file in files]
    assert max(map(error, ours[torch.float32], theirs[torch.float32])) < 1e-4
    our_error, their_error = (
        error(torch.cat(side[torch.bfloat16]), torch.cat(theirs[torch.float32])) for side in (ours, theirs)
    )
    assert our_error <= 1.25 * their_error


def test_smolvlm(tmp_path):
    files = [tmp_path / "coffee.jpg", tmp_path / "page.png"]
    Image.fromarray(photo(400, 900, "coffee")).save(files[0])
    Image.fromarray(photo(191, 384, "page")).convert("L").save(files[1])
    compare(SMOLVLM, "image", files, Image.open, size={"longest_edge": 1024})


def test_smolvlm_where_torch_has_no_lanczos(monkeypatch):
    front, picture = (
        mmproj.load(SMOLVLM, device="cpu", dtype="float32", do_image_splitting=False),
        photo(400, 600, "coffee"),
    )
    wanted = front.encode_image(picture).tensor
    monkeypatch.setattr(resize, "_TORCH_HAS_LANCZOS", False)
    assert error(front.encode_image(picture).tensor, wanted) < 5e-3


@pytest.mark.parametrize("size", ["tiny", "base", "small"])
def test_whisper(tmp_path, size):
    files = [tmp_path / "short.wav", tmp_path / "long.flac"]
    soundfile.write(files[0], voice(50_000), 16_000)
    soundfile.write(files[1], voice(500_000, seed=1), 16_000)
    compare(f"openai/whisper-{size}", "audio", files, lambda file: soundfile.read(file, dtype="float32")[0])
