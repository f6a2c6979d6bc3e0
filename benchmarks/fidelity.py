"""What lower precision does to embeddings, and to the LM's next-token distribution, on real weights."""

import io
import re
import tempfile
import textwrap
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageDraw

import mmproj
from benchmarks.timing import header, row
from mmproj import runtime
from mmproj.runtime.cpu.jit.instructions import INSTRUCTION_SETS
from mmproj.tools.reference import relative_error
from tests.emulation import running
from tests.samples import saved

SMOLVLM, DOCLING = "HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"
QUESTIONS = {SMOLVLM: "Describe this image.", DOCLING: "Convert this page to docling."}
WHISPERS = [f"openai/whisper-{size}" for size in ("tiny", "base", "small")]
TOKENS = 48
PHOTOS = ["astronaut", "coffee", "chelsea", "rocket", "hubble_deep_field", "immunohistochemistry", "camera", "coins"]
SCANS = ["page", "text", "horse", "logo"]
WINDOW = 480_000
SETS = {each.name: each for each in INSTRUCTION_SETS}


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
    is_native = runtime.target_for("cpu", "auto", stored="bfloat16").dtype == torch.bfloat16  # or it takes hours
    for dtype in ("float32", *["bfloat16"] * is_native, "int8"):
        front = mmproj.load(model, device="cpu", dtype=dtype, **options)
        found[f'`dtype="{dtype}"`'] = front.encode(modality, items)
        if dtype == "float32":
            with tempfile.TemporaryDirectory() as out:
                mmproj.embed(front, enumerate(items), out, storage="int8", progress=False)
                found['float32 through `storage="int8"`'] = [mmproj.open_store(out)[at] for at in range(len(items))]
            if decoded_otherwise:
                found["float32 with repeated chroma"] = front.encode(modality, list(map(decoded_otherwise, items)))
    return found


def _divergence(wanted, logits):
    """For each token, the KL divergence of a next-token distribution from the wanted one."""
    wanted, logits = (each.double().log_softmax(-1) for each in (wanted, logits))
    return F.kl_div(logits, wanted, reduction="none", log_target=True).sum(-1)


def _report(label, variants, load_lm, answer, logits_along):
    """`answer(lm, embedding)` is a greedy output. `logits_along(lm, embedding, tokens)` is fed one, token by token."""
    lm, ((_, exact), *others) = load_lm(dtype=torch.float32), variants.items()
    answers, wanted_rows = [answer(lm, each) for each in exact], torch.cat([each.tensor for each in exact])

    def logits(lm, embeddings):
        return torch.cat([logits_along(lm, *pair) for pair in zip(embeddings, answers, strict=True)])

    def moved(found):
        changed = (found.argmax(-1) != wanted.argmax(-1)).sum()
        return f"{_divergence(wanted, found).mean():.1e}", f"{changed} of {len(wanted)}"

    wanted = logits(lm, exact)
    for name, embeddings in others:
        rows = torch.cat([each.tensor for each in embeddings]).float()
        error, cosines = relative_error(rows, wanted_rows), F.cosine_similarity(rows, wanted_rows)
        row(label, name, f"{error:.1e}", f"{cosines.mean():.5f}", *moved(logits(lm, embeddings)))
    row(label, "**the LM in bfloat16**", "", "", *moved(logits(load_lm(dtype=torch.bfloat16), exact)))


def _pictures(model, kinds):
    load_lm = partial(transformers.AutoModelForImageTextToText.from_pretrained, model)
    prompter, five_tiles = mmproj.load_prompter(model), {"size": {"longest_edge": 1024}}

    def asked(lm, embedding):
        prompt = prompter.prepare([{"role": "user", "content": [embedding, QUESTIONS[model]]}])
        return prompt.for_transformers(lm)

    def answer(lm, embedding):
        how = {"max_new_tokens": TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(lm.generate(**asked(lm, embedding), **how, use_cache=True).logits).argmax(-1)

    def logits_along(lm, embedding, tokens):
        inputs = asked(lm, embedding)
        ids = torch.cat([inputs["input_ids"], tokens[None, :-1]], 1)
        return lm(**inputs | {"input_ids": ids, "attention_mask": None}, logits_to_keep=len(tokens)).logits[0]

    photos = [saved(mmproj.load_image(getattr(skimage.data, name)()), "JPEG", quality=90) for name in PHOTOS]
    documents = [getattr(skimage.data, name)() for name in SCANS] + list(map(_page, range(4)))
    inputs = {"photos": (photos, _with_repeated_chroma), "documents": (documents,)}
    for kind in kinds:
        variants = _variants(model, "image", *inputs[kind], **five_tiles)
        _report(f"{model.partition('/')[2]}, {kind}", variants, load_lm, answer, logits_along)


def _speech(model, files):
    def heard(lm, embedding):
        return transformers.modeling_outputs.BaseModelOutput(embedding.tensor.to(lm.dtype)[None])

    def answer(lm, embedding):
        how = {"max_new_tokens": TOKENS, "return_dict_in_generate": True}
        return lm.generate(encoder_outputs=heard(lm, embedding), **how).sequences

    def logits_along(lm, embedding, tokens):
        return lm(encoder_outputs=heard(lm, embedding), decoder_input_ids=tokens[:, :-1]).logits[0]

    clips = [each[at : at + WINDOW] for each in map(mmproj.load_audio, files) for at in range(0, len(each), WINDOW)]
    windows = [(np.pad(clip, (0, WINDOW - len(clip))), 16_000) for clip in clips]  # its decoder expects whole ones
    load_lm = partial(transformers.WhisperForConditionalGeneration.from_pretrained, model)
    _report(f"{model.partition('/')[2]}, speech", _variants(model, "audio", windows), load_lm, answer, logits_along)


@torch.no_grad()
def run(args):
    header("model and input", "against float32", "error", "mean cosine", "mean KL", "likeliest token changed")
    with running(SETS[args.instructions]) if args.instructions else nullcontext():
        for model, kinds in ((SMOLVLM, ["photos", "documents"]), (DOCLING, ["documents"])):
            if re.search(args.only, model):
                _pictures(model, kinds)
        for model in WHISPERS:
            if args.speech and re.search(args.only, model):
                _speech(model, args.speech)
