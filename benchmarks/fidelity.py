"""What lower precision does to embeddings, and to a model's greedy output, on real weights."""

import tempfile

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
import transformers

import mmproj
from benchmarks.timing import header, row

SMOLVLM, WHISPER = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-small"
PICTURES = [
    "astronaut",
    "coffee",
    "chelsea",
    "rocket",
    "camera",
    "coins",
    "page",
    "text",
    "horse",
    "logo",
    "clock",
    "brick",
]


def _variants(model, modality, items, **options):
    """The same items in each precision, and through a store of int8."""
    found = {}
    for dtype in ("float32", "bfloat16", "int8"):
        front = mmproj.load(model, device="cpu", dtype=dtype, **options)
        found[f'`dtype="{dtype}"`'] = front.encode(modality, items)
        if dtype == "float32":
            with tempfile.TemporaryDirectory() as out:
                mmproj.embed(front, enumerate(items), out, storage="int8", progress=False)
                found['float32 through `storage="int8"`'] = [mmproj.open_store(out)[at] for at in range(len(items))]
    return found


def _report(model, variants, answer):
    (_, exact), *others = variants.items()
    wanted, answers = torch.cat([each.tensor for each in exact]), list(map(answer, exact))
    for name, embeddings in others:
        rows = torch.cat([each.tensor for each in embeddings]).float()
        cosines, changed = F.cosine_similarity(rows, wanted), sum(map(list.__ne__, map(answer, embeddings), answers))
        error = (rows - wanted).norm() / wanted.norm()
        row(
            model, name, f"{error:.1e}", f"{cosines.mean():.5f}", f"{cosines.min():.4f}", f"{changed} of {len(answers)}"
        )


def run(args):
    header("model", "against float32", "error", "mean cosine", "worst token", "greedy outputs changed")
    lm, prompter = (
        transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32),
        mmproj.load_prompter(SMOLVLM),
    )

    def describe(embedding):
        prompt = prompter.prepare([{"role": "user", "content": [embedding, "Describe this image briefly."]}])
        return lm.generate(**prompt.for_transformers(lm), max_new_tokens=20, do_sample=False)[0].tolist()

    pictures = [getattr(skimage.data, name)() for name in PICTURES]
    _report("SmolVLM-256M", _variants(SMOLVLM, "image", pictures, do_image_splitting=False), describe)
    if not args.speech:
        return
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)

    def transcribe(embedding):
        heard = transformers.modeling_outputs.BaseModelOutput(embedding.tensor.float()[None])
        return whisper.generate(encoder_outputs=heard, language="en", max_new_tokens=16)[0].tolist()

    # Whole windows, as its decoder expects, that start at several places in each recording.
    clips = [
        samples[len(samples) * part // 8 :][:480_000]
        for samples in map(mmproj.load_audio, args.speech)
        for part in range(6)
    ]
    _report(
        "whisper-small",
        _variants(WHISPER, "audio", [(np.pad(clip, (0, 480_000 - len(clip))), 16_000) for clip in clips]),
        transcribe,
    )
