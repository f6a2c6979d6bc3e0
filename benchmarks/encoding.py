"""From file to embedding, for every family and modality."""

import gc
import re
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import mmproj
from benchmarks import media, models
from benchmarks.peers import PEERS
from benchmarks.timing import header, race, row
from mmproj.reference import relative_error
from mmproj.runtime.probing import ceiling

ONE_TILE = {"do_image_splitting": False}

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
    ("Qwen2-VL-2B-Instruct", "6 thumbnails", {}),
    ("Qwen2-VL-2B-Instruct", "2 s small video", {"video_min_pixels": 3136}),
    ("Qwen2.5-VL-3B-Instruct", "web photo", {}),
    ("Qwen2.5-VL-3B-Instruct", "2 s small video", {"video_min_pixels": 3136}),
    ("Qwen3-VL-2B-Instruct", "web photo", {}),
    ("Qwen3-VL-2B-Instruct", "2 s small video", {}),
    ("Qwen3.5-9B", "web photo", {}),
    ("Qwen2-Audio-7B-Instruct", "5 s clip", {}),
    ("Voxtral-Mini-3B-2507", "28 s clip", {}),
    ("Qwen3-ASR-0.6B-hf", "28 s clip", {}),
    ("Qwen3-ASR-0.6B-hf", "6 short clips", {}),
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
# The quick form stops when its time is up, so what matters most comes first.
GPU_CASES = [
    ("gemma-4-12B-it", "128 mixed photos", {}),
    ("SmolVLM-256M-Instruct", "web photo", ONE_TILE, "wide"),
    *((name, "16 mixed photos", options) for name, options in _SIGHTED.items()),
    *((name, "32 clips", {}) for name in _HEARING),
    *((name, "10 s 720p video", {}) for name in _WATCHING),
    *((name, "web photo", {}) for name in ["gemma-4-12B-it", *_SIGHTED]),
    *((name, "5 s clip", {}) for name in _HEARING),
]
QUICK_SECONDS = 360
"""The quick form starts no row after this."""
DEFAULT_PEERS = {"cpu": ["transformers", "mmproj"], "cuda": ["transformers", "workers", "on-device", "mmproj"]}
WIDE_PEERS = {
    "cpu": ["compiled", "onnxruntime", "openvino", "mmproj-compile", "mmproj-int8"],
    "cuda": ["compiled", "mmproj-compile"],
}


class Case(NamedTuple):
    name: str
    model: str
    modality: str
    files: list[str]
    options: dict
    scratch: Path


def run(args):
    header("model", "input", "dtype", "contender", "ms", "speed-up", "error", "MB", "of ceiling")
    for name, source, options, *wide in GPU_CASES if args.device == "cuda" else CPU_CASES:
        label = source + ", one tile" * (options == ONE_TILE)
        if args.quick and time.monotonic() - args.started > QUICK_SECONDS:
            row(name, label, "skipped: out of time")
        elif re.search(args.only, f"{name} {label}"):
            model = models.checkpoint(name, args.scratch, args.offline)
            case = Case(name, model, *media.files(source, args.scratch), options, args.scratch)
            is_wide = bool(wide) or (args.device == "cuda" and not args.quick)
            peers = args.peers or DEFAULT_PEERS[args.device] + WIDE_PEERS[args.device] * is_wide
            _compare(case, label, peers + ["pillow"] * (name == "gemma-4-12B-it"), args)


def _compare(case, label, peers, args):
    front = mmproj.load(case.model, device="meta", dtype="float32", **case.options)
    pipeline = front.pipeline(case.modality)
    flops = sum(pipeline.plan.hir.flops(pipeline.decode(file).pieces.sizes) for file in case.files)
    exact = None
    if args.dtypes[0] != "float32":
        exact = torch.cat(PEERS["transformers"](case, "float32", args.device)(case.files)).cpu()
    for dtype in args.dtypes:
        contenders = {name: PEERS[name](case, dtype, args.device) for name in PEERS if name in {"transformers", *peers}}
        calls = {name: partial(run, case.files) for name, run in contenders.items() if run}
        timed = race(calls, args.device, seconds=1 if args.quick else len(calls) ** 2 + 4)
        exact = torch.cat(timed["transformers"].result).cpu() if exact is None else exact
        best = ceiling(torch.device(args.device), getattr(torch, dtype))
        for name, (seconds, megabytes, result) in timed.items():
            ratio, error = timed["transformers"].seconds / seconds, relative_error(torch.cat(result), exact)
            row(
                case.name,
                label,
                dtype,
                name,
                f"{seconds * 1e3:.0f}",
                f"{ratio:.2f}",
                f"{error:.1e}",
                megabytes,
                f"{flops / seconds / best:.0%}",
            )
        del contenders, timed
        gc.collect()
        torch.compiler.reset()
