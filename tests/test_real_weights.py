"""From file to embedding on published weights, against transformers reading the same files."""

import numpy as np
import pytest
import soundfile
import torch
import transformers as tf
from PIL import Image
from transformers.modeling_outputs import BaseModelOutput
from transformers.video_utils import load_video

import mmproj
from mmproj.media.image import resize
from mmproj.runtime.cpu import onednn
from mmproj.spec.stock import joined
from mmproj.tools.reference import Reference
from tests.samples import encoded_video, error, photo, voice
from tests.stock import Stock, text

pytestmark = pytest.mark.hub
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def compare(model, modality, files, read, **options):
    def both(dtype):
        front, reference = mmproj.load(model, device="cpu", dtype=dtype, **options), Reference(model, dtype, **options)
        theirs = [reference.encode(modality, read(file))[0] for file in files]
        return [embedding.tensor for embedding in front.encode(modality, files)], theirs

    ours, exact = both(torch.float32)
    assert max(map(error, ours, exact)) < 1e-4
    if onednn.has_bfloat16():  # elsewhere it takes minutes, and is left to the small checkpoints
        our_error, their_error = (error(torch.cat(side), torch.cat(exact)) for side in both(torch.bfloat16))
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


@pytest.mark.parametrize(
    ("model", "modality", "items", "options"),
    [
        (SMOLVLM, "image", [photo(400, 600, "coffee"), photo(191, 384, "page")], {"size": {"longest_edge": 1024}}),
        ("openai/whisper-small", "audio", [(voice(480_000), 16_000), (voice(90_000, seed=1), 16_000)], {}),
    ],
    ids=["smolvlm", "whisper"],
)
def test_int8_stays_close(model, modality, items, options):
    fronts = [mmproj.load(model, device="cpu", dtype=dtype, **options) for dtype in ("int8", "float32")]
    cosines = torch.cosine_similarity(
        *(torch.cat([each.tensor.float() for each in front.encode(modality, items)]) for front in fronts)
    )
    assert {"image": 0.999, "audio": 0.997}[modality] <= cosines.mean() < 0.9999  # bfloat16 is closer than that


def test_smolvlm2_video(tmp_path):
    still, path = photo(144, 256, "coffee"), tmp_path / "pan.mp4"
    path.write_bytes(encoded_video(np.stack([np.roll(still, 9 * number, axis=1) for number in range(8)]), 4))
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    reference = Reference(model)
    frames, _ = load_video(
        str(path),
        backend="pyav",
        sample_indices_fn=lambda metadata, **_: reference.stock("video").processor.sample_frames(metadata),
    )
    assert (
        error(mmproj.load(model, device="cpu").encode_video(path).tensor, reference.encode("video", frames)[0]) < 1e-4
    )


@pytest.mark.parametrize("size", ["tiny", "base", pytest.param("small", marks=pytest.mark.slow)])
def test_whisper(tmp_path, size):
    files = [tmp_path / "short.wav", tmp_path / "long.flac"]
    soundfile.write(files[0], voice(50_000), 16_000)
    soundfile.write(files[1], voice(500_000, seed=1), 16_000)
    compare(f"openai/whisper-{size}", "audio", files, lambda file: soundfile.read(file, dtype="float32")[0])


def test_whispers_decoder_gives_the_stock_transcript_from_our_rows():
    model, clips = "openai/whisper-tiny", [voice(20_000 + 30_000 * number, number) for number in range(3)]
    stock, front = tf.WhisperForConditionalGeneration.from_pretrained(model), mmproj.load(model, device="cpu")
    mels = tf.AutoFeatureExtractor.from_pretrained(model)(clips, sampling_rate=16_000, return_tensors="pt")
    rows = torch.stack([each.tensor for each in front.encode_audio([(clip, 16_000) for clip in clips])])
    ours = stock.generate(encoder_outputs=BaseModelOutput(rows), language="en", max_new_tokens=12)
    assert ours.tolist() == stock.generate(mels.input_features, language="en", max_new_tokens=12).tolist()


def test_granite_docling_converts_a_page_as_the_stock_pipeline_does(tmp_path):
    model, size, page = "ibm-granite/granite-docling-258M", {"longest_edge": 512}, tmp_path / "page.png"
    Image.fromarray(photo(191, 384, "page")).save(page)
    messages = [
        {"role": "user", "content": [{"type": "image", "image": str(page)}, text("Convert this page to docling.")]}
    ]
    theirs = Stock(model, size=size)
    prompt = mmproj.load(model, device="cpu", dtype="float32", size=size).prepare(messages, files=tmp_path)
    inputs, how = theirs.inputs([messages]), {"max_new_tokens": 32, "do_sample": False}
    assert prompt.input_ids.tolist() == inputs["input_ids"][0].tolist()
    with torch.no_grad():
        wanted = theirs.model.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output
    assert error(prompt.items[0].embedding.tensor, joined(wanted)) < 1e-4

    converted = theirs.model.generate(**inputs, **how)
    lm = mmproj.drop_tower(theirs.model)
    assert lm.generate(**prompt.for_transformers(lm), **how).tolist() == converted.tolist()
    assert theirs.processor.decode(converted[0, len(prompt) :]).startswith("<doctag><section_header")
