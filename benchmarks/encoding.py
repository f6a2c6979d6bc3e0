"""From file to embedding, for every family and modality."""

import math
import re
import statistics
import time
from functools import partial
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

import torch

import mmproj
from benchmarks import media, models, peers
from benchmarks.peers import PEERS
from benchmarks.timing import header, peak_megabytes, race, row
from mmproj import builders
from mmproj.media import pieces
from mmproj.runtime.probing import ceiling
from mmproj.tools.reference import relative_error

ONE_TILE = {"do_image_splitting": False}
_EVERY_FRAME = {"video_min_pixels": 3136, "video_do_sample_frames": False}
_CHECKED = 8
"""The error is taken over this many of a row's files."""

# A model, an input, and options. Those marked "wide" also get the slow-to-start peers, as every row does on a GPU.
CPU_CASES = [
    ("SmolVLM-256M-Instruct", "web photo", ONE_TILE, "wide"),
    ("SmolVLM-256M-Instruct", "web photo", {}),
    ("whisper-tiny", "6 short clips", {}),
    ("whisper-base", "28 s clip", {}),
    ("whisper-small", "28 s clip", {}, "wide"),
    ("gemma-4-12B-it", "web photo", {}),
    ("gemma-4-12B-it", "12 MP photo", {}),
    ("gemma-4-12B-it", "12 MP portrait", {}),
    ("gemma-4-12B-it", "16 mixed photos", {}),
    ("gemma-4-12B-it", "5 min clip", {}),
    ("gemma-4-12B-it", "10 s 720p video", {}),
    ("gemma-4-E2B-it", "web photo", {}),
    ("gemma-4-E2B-it", "28 s clip", {}),
    ("gemma-4-E2B-it", "2 s small video", {"video_num_frames": 4}),
    ("gemma-3-4b-it", "web photo", {}),
    ("SmolVLM2-256M-Video-Instruct", "2 s small video", {}),
    ("llava-1.5-7b-hf", "12 MP photo", {}),
    ("llava-v1.6-mistral-7b-hf", "web photo", {}),
    ("llava-onevision-qwen2-7b-ov-hf", "web photo", ONE_TILE),
    ("llava-onevision-qwen2-7b-ov-hf", "2 s small video", {"video_num_frames": 2}),
    ("LFM2-VL-1.6B", "web photo", {}),
    ("Qwen2-VL-2B-Instruct", "6 thumbnails", {}),
    ("Qwen2-VL-2B-Instruct", "2 s small video", _EVERY_FRAME),
    ("Qwen2.5-VL-3B-Instruct", "web photo", {}),
    ("Qwen2.5-VL-3B-Instruct", "2 s small video", _EVERY_FRAME),
    ("Qwen3-VL-2B-Instruct", "web photo", {}),
    ("Qwen3-VL-2B-Instruct", "2 s small video", {}),
    ("Qwen3.5-9B", "web photo", {}),
    ("Qwen2-Audio-7B-Instruct", "5 s clip", {}),
    ("Voxtral-Mini-3B-2507", "28 s clip", {}),
    ("Qwen3-ASR-0.6B-hf", "28 s clip", {}),
    ("Qwen3-ASR-0.6B-hf", "6 short clips", {}),
    *models.MORE_CASES,
]
_CAPPED = {"max_pixels": 1280 * 28 * 28}
_SIGHTED = {
    **{name: {} for name in ["SmolVLM-256M-Instruct", "gemma-4-E2B-it", "gemma-3-4b-it", "llava-1.5-7b-hf"]},
    **dict.fromkeys(["Qwen2-VL-2B-Instruct", "Qwen2.5-VL-3B-Instruct", "Qwen3-VL-2B-Instruct", "Qwen3.5-9B"], _CAPPED),
}
_HEARING = [
    "whisper-small",
    "gemma-4-12B-it",
    "gemma-4-E2B-it",
    "Qwen3-ASR-0.6B-hf",
    "Qwen2-Audio-7B-Instruct",
    "Voxtral-Mini-3B-2507",
]
_WATCHING = ["gemma-4-12B-it", "SmolVLM2-256M-Video-Instruct", "Qwen3-VL-2B-Instruct"]
_GPU_INPUTS = [
    (["gemma-4-12B-it"], ["128 mixed photos", "web photo"]),
    (_SIGHTED, ["64 mixed photos", "web photo"]),
    (_HEARING, ["64 clips", "5 s clip"]),
    (_WATCHING, ["10 s 720p video"]),
]
GPU_MODELS = list(dict.fromkeys(name for names, _ in _GPU_INPUTS for name in names))
# A model's rows stand together, so that it is loaded once.
GPU_CASES = [
    (name, source, _SIGHTED.get(name, {}))
    for name in GPU_MODELS
    for names, sources in _GPU_INPUTS
    if name in names
    for source in sources
]
QUICK_SECONDS = 330
"""The quick form starts no row after this."""
_ON_OUR_EXPORT = "onnxruntime", "openvino", "openvino-int8"
DEFAULT_PEERS = {
    "cpu": ["transformers", "torchcodec", *_ON_OUR_EXPORT, "mmproj", "mmproj-unfused", "mmproj-int8"],
    "cuda": ["transformers", "workers", "on-device", "mmproj", "mmproj-compile"],
}
WIDE_PEERS = {"cpu": ["compiled", "onnxruntime-free", "onnxruntime-torch", "mmproj-compile"], "cuda": ["compiled"]}


class Case(NamedTuple):
    name: str
    model: str
    modality: str
    files: list[str]
    options: dict
    scratch: Path


def run(args):
    cases = [
        (name, source, source + ", one tile" * (options == ONE_TILE), options, bool(wide))
        for name, source, options, *wide in (GPU_CASES if args.device == "cuda" else CPU_CASES)
    ]
    cases = [case for case in cases if re.search(args.only, f"{case[0]} {case[2]}")]
    checkpoints = models.checkpoints([case[0] for case in cases], args.scratch, args.offline)
    header("model", "input", "dtype", "contender", "ms", "speed-up", "error", "peak MB", "of ceiling")
    for name, own in groupby(cases, key=lambda case: case[0]):
        for _, source, label, options, wide in own:
            if args.quick and time.monotonic() - args.started > QUICK_SECONDS:
                row(name, label, "skipped: out of time")
                continue
            if "video" in source and not find_spec("av"):
                row(name, label, "skipped: PyAV is not installed")
                continue
            case = Case(name, checkpoints[name], *media.files(source, args.scratch), options, args.scratch)
            is_wide = not args.quick and (wide or args.device == "cuda")
            names = args.peers or DEFAULT_PEERS[args.device] + WIDE_PEERS[args.device] * is_wide
            _compare(case, label, names + ["pillow"] * (name == "gemma-4-12B-it"), args)
        peers.unload()


def _flops(case):
    config = mmproj.load_config(case.model, **case.options)
    geometry = builders.encoder_for(config, case.modality).geometry(config)
    sizes = [size for file in case.files for size in pieces.OUTLINERS[case.modality](file, geometry).sizes]
    return builders.build_graph(config, case.modality).hir.select(["embeddings"]).flops(sizes)


def _started(name, case, dtype, device):
    """A contender's call, once it has run. On a CPU it loads a model of its own, so that its memory can be told."""
    if device == "cpu":
        peers.forget()
    if run := PEERS[name](case, dtype, device):
        run(case.files)
    return run and partial(run, case.files)


def _compare(case, label, names, args):
    flops, exact = _flops(case), None
    peers.export(case, names)
    if args.dtypes[0] != "float32":
        exact = PEERS["transformers"](case, "float32", args.device)(case.files[:_CHECKED])
    for dtype in args.dtypes:
        calls, megabytes, rates = {}, {}, []
        for name in (name for name in PEERS if name in {"transformers", *names}):
            megabytes[name], call = peak_megabytes(partial(_started, name, case, dtype, args.device), args.device)
            calls |= {name: call} if call else {}

        def gauge(rates=rates, dtype=dtype):
            rates.append(ceiling(torch.device(args.device), getattr(torch, dtype)))

        seconds = 1 if args.quick else 2.5 * len(calls)
        timed = race(calls | {"ceiling": gauge}, args.device, seconds, warm_up=False, least=args.rounds)
        exact = exact or timed["transformers"].result[:_CHECKED]
        best, wanted = statistics.median(rates), torch.cat(exact)
        for name in calls:
            seconds, result = timed[name]
            ratio, error = (
                timed["transformers"].seconds / seconds,
                relative_error(torch.cat(result)[: len(wanted)], wanted),
            )
            figures = (
                f"{seconds * 1e3:.1f}",
                f"{ratio:.2f}" if math.isfinite(error) else "not the same work",
                f"{error:.1e}",
                megabytes[name],
                f"{flops / seconds / best:.0%}",
            )
            row(case.name, label, dtype, name, *figures)


def towers(args):
    """The network alone, on as many pieces as one batch takes."""
    header("model", "modality", "pieces", "dtype", "ms", "TFLOP/s", "of ceiling")
    names = [name for name in GPU_MODELS if re.search(args.only, name) and name != "gemma-4-12B-it"]
    for name, model in models.checkpoints(names, args.scratch, args.offline).items():
        checkpoint = mmproj.open_checkpoint(model)
        for modality, dtype in product(
            sorted({"image", "audio"} & {*builders.modalities(checkpoint.config)}), args.dtypes
        ):
            plan = mmproj.bind(builders.build_graph(checkpoint.config, modality), checkpoint, args.device, dtype)
            piece, (size,) = mmproj.graph_inputs(checkpoint.config, modality)
            count = max(plan.target.capacity // plan.measure(size).footprint, 1)
            call = partial(plan, torch.cat([piece] * count).to(args.device), [size] * count)
            seconds = race({name: call}, args.device, seconds=0.3)[name].seconds
            rate, best = plan.hir.flops([size] * count) / seconds, ceiling(plan.target.device, plan.target.dtype)
            row(name, modality, count, dtype, f"{seconds * 1e3:.1f}", f"{rate / 1e12:.1f}", f"{rate / best:.0%}")
