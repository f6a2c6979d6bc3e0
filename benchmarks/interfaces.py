"""The rest of what users wait for: preprocessing, starting up, prompts, and bulk jobs."""

import shutil
import subprocess
import sys
import tempfile
from functools import partial

import torch
import transformers
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import mmproj
from benchmarks import media, models, peers
from benchmarks.encoding import ONE_TILE
from benchmarks.timing import header, race, row
from mmproj import builders
from mmproj.media.pieces import audio_pieces, image_pieces
from mmproj.plumbing.threads import WORKERS
from mmproj.tools.reference import Reference

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _versus(label, theirs, ours, **how):
    timed = race({"theirs": theirs, "ours": ours}, **how)
    row(
        label,
        *(f"{each.seconds * 1e3:.1f}" for each in timed.values()),
        f"{timed['theirs'].seconds / timed['ours'].seconds:.2f}",
    )


def preprocessing(args):
    header("from file to the network's input", "transformers, ms", "mmproj, ms", "speed-up")
    pictures = ["gemma-4-12B-it", "gemma-3-4b-it", "SmolVLM-256M-Instruct", "llava-1.5-7b-hf", "Qwen2.5-VL-3B-Instruct"]
    cases = [(name, source) for name in pictures for source in ("web photo", "12 MP photo")]
    for name, source in [*cases, ("gemma-4-12B-it", "28 s clip")]:
        model, (modality, (file,)) = (
            models.checkpoint(name, args.scratch, args.offline),
            media.files(source, args.scratch),
        )
        config = mmproj.load_config(model)
        geometry, processor = (
            builders.encoder_for(config, modality).geometry(config),
            Reference(model).stock(modality).processor,
        )
        read, cut = (peers.read_audio, audio_pieces) if modality == "audio" else (str, image_pieces)
        _versus(
            f"{name}, {source}",
            lambda processor=processor, read=read, file=file: processor([read(file)], return_tensors="pt"),
            lambda cut=cut, geometry=geometry, file=file: list(cut(file, geometry).read()),
            seconds=1.5,
        )


def startup(args):
    (file,) = media.files("web photo", args.scratch)[1]
    theirs = f"""
import torch, transformers
processor = transformers.AutoImageProcessor.from_pretrained({SMOLVLM!r}, do_image_splitting=False)
with torch.no_grad():
    transformers.AutoModel.from_pretrained({SMOLVLM!r}).get_image_features(**processor({file!r}, return_tensors="pt"))
"""
    ours = f"import mmproj; mmproj.load({SMOLVLM!r}, device='cpu', do_image_splitting=False).encode_image({file!r})"
    header("a new process", "transformers, ms", "mmproj, ms", "speed-up")
    programs = (
        lambda code=code: subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
        for code in (theirs, ours)
    )
    _versus("to the first SmolVLM embedding, one tile", *programs, seconds=30)


def _bind(name, source, options, args):
    model, (modality, (file,)) = models.checkpoint(name, args.scratch), media.files(source, args.scratch)
    reference, config = Reference(model, torch.bfloat16, **options), mmproj.load_config(model, **options)
    reference.model.to(args.device)
    stock = reference.stock(modality)
    theirs = peers.preprocessed(stock, modality, [file])
    run = mmproj.bind(builders.build_graph(config, modality), mmproj.open_checkpoint(model), args.device, "bfloat16")
    ours = mmproj.graph_inputs(config, modality, file)
    _versus(
        f"`bind`, the network alone: {name}", partial(stock.levels, theirs), partial(run, *ours), device=args.device
    )


def _prepare(name, args):
    (file,) = media.files("web photo", args.scratch)[1]
    front = mmproj.load(name, device=args.device, dtype="bfloat16", **ONE_TILE)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16).to(args.device)
    processor = transformers.AutoProcessor.from_pretrained(name, **ONE_TILE)
    content = [{"type": "image", "path": file}, {"type": "text", "text": "What is this?"}]
    messages = [{"role": "user", "content": content}]

    def theirs():
        inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        return model.get_image_features(inputs["pixel_values"].to(args.device))

    label = f"`prepare`, messages to ids and embeddings: {name.partition('/')[2]}"
    _versus(label, theirs, partial(front.prepare, messages, files=True), device=args.device)


@torch.no_grad()
def ways_in(args):
    header("bfloat16", "transformers, ms", "mmproj, ms", "speed-up")
    _bind("SmolVLM-256M-Instruct", "web photo", ONE_TILE, args)
    _bind("whisper-base", "28 s clip", {}, args)
    _bind("gemma-4-12B-it", "web photo", {}, args)
    _bind("llava-1.5-7b-hf", "web photo", {}, args)
    for name in (SMOLVLM, "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "ibm-granite/granite-docling-258M"):
        _prepare(name, args)


def _bulk(name, source, options, args):
    model, (modality, files) = models.checkpoint(name, args.scratch, args.offline), media.files(source, args.scratch)
    front = mmproj.load(model, device=args.device, dtype="bfloat16", **options)
    reference = Reference(model, torch.bfloat16, **options)
    reference.model.to(args.device)
    stock = reference.stock(modality)

    @torch.no_grad()
    def script():
        """Workers preprocess batches, and each batch's embeddings are saved as one file."""
        batches = DataLoader(files, 4, num_workers=WORKERS, collate_fn=partial(peers.preprocessed, stock, modality))
        with tempfile.TemporaryDirectory(dir=args.scratch) as out:
            for number, inputs in enumerate(batches):
                save_file({"rows": stock.levels(inputs)[0].cpu().contiguous()}, f"{out}/{number}")

    def job():
        mmproj.embed(front, files, out := tempfile.mkdtemp(dir=args.scratch), progress=False)
        shutil.rmtree(out)

    calls = {"script": script, "job": job, "no store": lambda: len(front.encode(modality, files))}
    timed = race(calls, args.device, seconds=5 if args.quick else 30)
    rates = (f"{len(files) / each.seconds:.1f}" for each in timed.values())
    row(f"{name}, {source}", *rates, f"{timed['script'].seconds / timed['job'].seconds:.2f}")


def bulk(args):
    header("items/s, bfloat16", "transformers with DataLoader workers", "`mmproj embed`", "with no store", "speed-up")
    _bulk("gemma-4-12B-it", "128 mixed photos", {}, args)
    if not args.quick:
        _bulk("SmolVLM-256M-Instruct", "16 mixed photos", ONE_TILE, args)
        _bulk("whisper-tiny", "64 clips", {}, args)
