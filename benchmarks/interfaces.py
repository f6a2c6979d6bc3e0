"""The rest of what users wait for: preprocessing, starting up, prompts, and bulk jobs."""

import shutil
import subprocess
import sys
import tempfile

import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import mmproj
from benchmarks import media, models, peers
from benchmarks.timing import header, race, row
from mmproj import builders
from mmproj.media.pieces import audio_pieces, image_pieces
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


def ways_in(args):
    (file,) = media.files("web photo", args.scratch)[1]
    front = mmproj.load(SMOLVLM, device=args.device, dtype="bfloat16", do_image_splitting=False)
    model = transformers.AutoModel.from_pretrained(SMOLVLM, dtype=torch.bfloat16).to(args.device).requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    messages = [
        {"role": "user", "content": [{"type": "image", "path": file}, {"type": "text", "text": "What is this?"}]}
    ]

    def features(inputs):
        return model.get_image_features(inputs["pixel_values"].to(args.device))

    run = mmproj.bind(mmproj.build_vision_projection_graph(front.config), front.checkpoint, args.device, "bfloat16")
    tile = Image.open(file).resize((512, 512))
    pixels, inputs = mmproj.load_image(tile), processor.image_processor(tile, return_tensors="pt")
    header("SmolVLM, one tile, bfloat16", "transformers, ms", "mmproj, ms", "speed-up")
    _versus(
        "`bind`: the network alone", lambda: features(inputs), lambda: run(pixels, [(512, 512)]), device=args.device
    )
    _versus(
        "`prepare`: messages to ids and embeddings",
        lambda: features(processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")),
        lambda: front.prepare(messages),
        device=args.device,
    )


def bulk(args):
    model, (_, files) = models.checkpoint("gemma-4-12B-it", args.scratch), media.files("128 mixed photos", args.scratch)
    front, reference = mmproj.load(model, device=args.device, dtype="bfloat16"), Reference(model, torch.bfloat16)
    reference.model.to(args.device)

    @torch.no_grad()
    def script():
        """Workers preprocess batches, and each batch's embeddings are saved as one file."""

        def collate(paths):
            return paths, reference.stock("image").processor(paths, return_tensors="pt")

        with tempfile.TemporaryDirectory(dir=args.scratch) as out:
            for number, (paths, inputs) in enumerate(
                DataLoader(files, 4, num_workers=mmproj.plumbing.threads.WORKERS, collate_fn=collate)
            ):
                rows = reference.stock("image").output(inputs).pooler_output
                save_file({path: each.cpu().clone() for path, each in zip(paths, rows, strict=True)}, f"{out}/{number}")

    def job():
        mmproj.embed(front, files, out := tempfile.mkdtemp(dir=args.scratch), progress=False)
        shutil.rmtree(out)

    timed = race(
        {
            "transformers with DataLoader workers": script,
            "`mmproj embed`": job,
            "`encode_image`, with no store": lambda: len(front.encode_image(files)),
        },
        args.device,
        seconds=5 if args.quick else 50,
    )
    header("Gemma 4 12B, 128 mixed photos, bfloat16", "photos/s", "speed-up")
    for name, each in timed.items():
        row(name, f"{len(files) / each.seconds:.1f}", f"{next(iter(timed.values())).seconds / each.seconds:.2f}")
