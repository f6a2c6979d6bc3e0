"""What lower precision does to embeddings, and to a model's greedy output, on real weights."""

import io
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageDraw

import mmproj
from benchmarks.timing import header, row
from tests.samples import saved

SMOLVLM, WHISPER = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-small"
PHOTOS = ["astronaut", "coffee", "chelsea", "rocket", "hubble_deep_field", "immunohistochemistry", "camera", "coins"]
SCANS = ["page", "text", "horse", "logo"]
WINDOW = 480_000


def _page(number):
    """A typeset page of the licence."""
    lines = textwrap.wrap(" ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()), 80)
    page = Image.new("RGB", (850, 1100), "white")
    ImageDraw.Draw(page).text((70, 70), "\n".join(lines[30 * number :][:30]), "black", font_size=19, spacing=12)
    return page


def _with_repeated_chroma(jpeg):
    """A 4:2:0 JPEG whose colour samples are each used four times, as in torchvision's nvJPEG, and not interpolated."""
    import av  # the quick benchmark runs without it

    with av.open(io.BytesIO(jpeg)) as file:
        planes = next(file.decode()).planes
    luma, *chroma = (np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width].astype(float) for p in planes)
    blue, red = (each.repeat(2, 0).repeat(2, 1)[: luma.shape[0], : luma.shape[1]] - 128 for each in chroma)
    colours = np.dstack([luma + 1.402 * red, luma - 0.344136 * blue - 0.714136 * red, luma + 1.772 * blue])
    return colours.round().clip(0, 255).astype(np.uint8)


def _variants(model, modality, items, decoded_otherwise=None, **options):
    """The same items in each precision, and through a store of int8."""
    found = {}
    for dtype in ("float32", "bfloat16", "int8"):
        front = mmproj.load(model, device="cpu", dtype=dtype, **options)
        found[f'`dtype="{dtype}"`'] = front.encode(modality, items)
        if dtype == "float32":
            with tempfile.TemporaryDirectory() as out:
                mmproj.embed(front, enumerate(items), out, storage="int8", progress=False)
                found['float32 through `storage="int8"`'] = [mmproj.open_store(out)[at] for at in range(len(items))]
            if decoded_otherwise:
                found["float32 with repeated chroma"] = front.encode(modality, list(map(decoded_otherwise, items)))
    return found


def _report(label, variants, answer):
    (_, exact), *others = variants.items()
    wanted, answers = torch.cat([each.tensor for each in exact]), list(map(answer, exact))
    for name, embeddings in others:
        rows = torch.cat([each.tensor for each in embeddings]).float()
        cosines, changed = F.cosine_similarity(rows, wanted), sum(map(list.__ne__, map(answer, embeddings), answers))
        error = (rows - wanted).norm() / wanted.norm()
        row(
            label, name, f"{error:.1e}", f"{cosines.mean():.5f}", f"{cosines.min():.4f}", f"{changed} of {len(answers)}"
        )


def _pictures():
    lm = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    prompter, five_tiles = mmproj.load_prompter(SMOLVLM), {"size": {"longest_edge": 1024}}

    def describe(embedding):
        prompt = prompter.prepare([{"role": "user", "content": [embedding, "Describe this image briefly."]}])
        return lm.generate(**prompt.for_transformers(lm), max_new_tokens=20, do_sample=False)[0].tolist()

    photos = [saved(mmproj.load_image(getattr(skimage.data, name)()), "JPEG", quality=90) for name in PHOTOS]
    _report("SmolVLM, photos", _variants(SMOLVLM, "image", photos, _with_repeated_chroma, **five_tiles), describe)
    documents = [getattr(skimage.data, name)() for name in SCANS] + list(map(_page, range(4)))
    _report("SmolVLM, documents", _variants(SMOLVLM, "image", documents, **five_tiles), describe)


def _speech(files):
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)

    def transcribe(embedding):
        heard = transformers.modeling_outputs.BaseModelOutput(embedding.tensor.float()[None])
        return whisper.generate(encoder_outputs=heard, max_new_tokens=16)[0].tolist()

    clips = [each[at : at + WINDOW] for each in map(mmproj.load_audio, files) for at in range(0, len(each), WINDOW)]
    windows = [(np.pad(clip, (0, WINDOW - len(clip))), 16_000) for clip in clips]  # its decoder expects whole ones
    _report("whisper-small, speech", _variants(WHISPER, "audio", windows), transcribe)


def run(args):
    header("model and input", "against float32", "error", "mean cosine", "worst token", "greedy outputs changed")
    _pictures()
    if args.speech:
        _speech(args.speech)
