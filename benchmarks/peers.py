"""Each contender as a function from files to embeddings, in the best form that we know for it."""

import contextlib
import gc
import io
import os
import shutil
import sys
from functools import partial
from itertools import filterfalse
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import soxr
import torch
from torch.utils.data import DataLoader
from transformers.image_utils import load_image
from transformers.video_utils import load_video

import mmproj
from mmproj import builders, runtime
from mmproj.encoding.recipe import Recipe
from mmproj.media import pieces
from mmproj.runtime.cpu.jit import instructions
from mmproj.tools.reference import Reference

_TOWERS = ("vision_model", "vision_tower", "visual", "audio_tower", "encoder", "embed_vision")


def read_audio(path):
    """What transformers' loader does through librosa, without librosa's overhead."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(sum(samples.T) / samples.shape[1], rate, 16_000)


def decoded(reference, modality, path, backend):
    """The media and the processor's settings. A processor reads an image's path with torchvision, its fastest way."""
    if modality != "video":
        return read_audio(path) if modality == "audio" else path, {}
    processor = reference.stock("video").processor
    samples = processor.do_sample_frames or processor.num_frames  # some leave it to their caller to ask
    pick = (lambda metadata, **_: processor.sample_frames(metadata)) if samples else None
    frames, metadata = load_video(path, backend=backend, sample_indices_fn=pick)
    return frames, {"video_metadata": [metadata], "do_sample_frames": False}


def preprocessed(stock, modality, paths):
    """A batch of pictures or clips, as the model takes it."""
    return stock.inputs(list(map(read_audio, paths)) if modality == "audio" else paths)


def _loop(reference, modality, files, backend="pyav", **more):
    items = (decoded(reference, modality, path, backend) for path in files)
    return [reference.encode(modality, media, **settings, **more)[0] for media, settings in items]


_loaded = {}


def _once(load, model, *args, **options):
    """Contenders and rows share what they load, until `forget`."""
    if (key := (load, model, *args, repr(options))) not in _loaded:
        _loaded[key] = load(model, *args, **options)
    return _loaded[key]


def forget():
    _loaded.clear()


def unload():
    forget()
    gc.collect()
    torch.compiler.reset()


def _reference(model, dtype, device, compiled, **options):
    reference = Reference(model, getattr(torch, dtype), **options)
    reference.model.to(device)
    for tower in filter(None, (getattr(reference.model, name, None) for name in _TOWERS if compiled)):
        tower.compile(options={"freezing": True})
    return reference


def transformers_eager(case, dtype, device, compiled=False):
    return partial(_loop, _once(_reference, case.model, dtype, device, compiled, **case.options), case.modality)


def transformers_pillow(case, dtype, device):
    """Pictures through its `load_image`, as model cards show: Pillow decodes them, in place of torchvision."""
    run = transformers_eager(case, dtype, device)
    return (lambda files: run(map(load_image, files))) if case.modality == "image" else None


def transformers_torchcodec(case, dtype, device):
    """Video through torchcodec, in place of PyAV. It needs FFmpeg's shared libraries."""
    return partial(transformers_eager(case, dtype, device), backend="torchcodec") if case.modality == "video" else None


def transformers_compiled(case, dtype, device):
    behind_workers = device == "cuda" and transformers_workers(case, dtype, device, compiled=True)
    return behind_workers or transformers_eager(case, dtype, device, compiled=True)


def transformers_on_device(case, dtype, device):
    """Its processors resize, or take the log-mel, on the GPU."""
    return partial(transformers_eager(case, dtype, device), device=device)


def transformers_workers(case, dtype, device, compiled=False):
    """A well-written script: DataLoader workers, already started, decode and preprocess while the model runs."""
    if len(case.files) < 8:
        return None
    reference = transformers_eager(case, dtype, device, compiled).args[0]
    stock = reference.stock(case.modality)

    collate = partial(preprocessed, stock, case.modality)
    workers = len(os.sched_getaffinity(0))
    how = {"num_workers": workers, "collate_fn": collate, "pin_memory": device == "cuda", "persistent_workers": True}
    loader = DataLoader(case.files, min(-(-len(case.files) // workers), 8), **how)

    @torch.no_grad()
    def run(files):
        return [stock.levels(inputs)[0] for inputs in loader]

    return run


class _Tile(torch.nn.Module):
    """SmolVLM's tower and projector on whole tiles, with none of the masking that exporters stumble on."""

    def __init__(self, model):
        super().__init__()
        self.tower, self.connector = model.vision_model, model.connector

    def forward(self, pixels):
        x = (
            self.tower.embeddings.patch_embedding(pixels).flatten(2).mT
            + self.tower.embeddings.position_embedding.weight
        )
        return self.connector(self.tower.post_layernorm(self.tower.encoder(x).last_hidden_state))


def _torchs_export(case):
    """The file of transformers' network for one piece, written once. None for a model that torch does not export."""
    if (kind := mmproj.load_config(case.model).model_type) not in ("idefics3", "whisper"):
        return None
    if not (path := case.scratch / f"{case.name}.onnx").exists():
        model = Reference(case.model).model
        network = model.encoder if kind == "whisper" else _Tile(model).eval()
        example = torch.zeros((1, 80, 3000) if kind == "whisper" else (1, 3, 512, 512))
        torch.onnx.export(network, (example,), path, verbose=False)
    return str(path)


def _our_export(case, free=False):
    """A row's recipe, whether its size is pinned, and the files of its graph and any join.

    It is pinned where all its pieces are alike. Only one row's files are kept, since they are large.
    """
    config = mmproj.load_config(case.model, **case.options)
    recipe, folder = Recipe(config, case.modality), case.scratch / "onnx" / f"{os.getpid()}-{hash(repr(case)):x}"
    if not folder.exists():
        shutil.rmtree(folder.parent, ignore_errors=True)
    sizes = {size for file in case.files for size in pieces.OUTLINERS[case.modality](file, recipe.geometry).sizes}
    is_pinned = len(sizes) == 1 and not free and recipe.peak is None
    graph = builders.build_graph(config, case.modality, list(sizes) if is_pinned else None)
    graphs = {folder / ("pinned.onnx" if is_pinned else "free.onnx"): graph}
    if recipe.join is not None:
        graphs[folder / "join.onnx"] = mmproj.ProjectionGraph.of(recipe.join)
    for path in filterfalse(Path.exists, graphs):
        mmproj.export_onnx(graphs[path], mmproj.open_checkpoint(case.model), path)
    return recipe, is_pinned, list(map(str, graphs))


def export(case, names):
    """Write the files that these contenders need ahead, so that doing so counts against no one's memory."""
    if "onnxruntime-torch" in names:
        _torchs_export(case)
    if "onnxruntime-free" in names:
        _our_export(case, free=True)
    if {"onnxruntime", "openvino", "openvino-int8"} & {*names}:
        _our_export(case)


def _on_our_export(case, compile_file, free=False):
    """A specialist runtime behind our decoding and resizing. `compile_file` gives a function of a file's inputs."""
    recipe, is_pinned, paths = _our_export(case, free)
    infer, *joins = map(compile_file, paths)

    def one(path):
        cut = pieces.CUTTERS[case.modality](path, recipe.geometry)
        calls = zip((piece.numpy() for piece in cut.read()), np.array(cut.sizes)[:, None], strict=True)
        if recipe.peak is not None:  # a clip's pieces share its peak, so they go in one call
            calls = [map(np.concatenate, zip(*calls, strict=True))]
        rows = np.concatenate([infer(piece) if is_pinned else infer(piece, size) for piece, size in calls])
        return torch.from_numpy(joins[0](rows, np.array([recipe.join_size(cut)])) if joins else rows)

    return lambda files: list(map(one, files))


def _onnx_session(path):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def onnx_runtime(case, dtype, device, free=False):
    return _on_our_export(case, _onnx_session, free) if dtype == "float32" else None


def onnx_runtime_on_torchs_export(case, dtype, device):
    """Behind transformers' own preprocessing."""
    if dtype != "float32" or not (file := _torchs_export(case)):
        return None
    processor = Reference(case.model, **case.options).stock(case.modality).processor
    gc.collect()  # that model is not needed
    infer = _onnx_session(file)

    def one(path):
        if case.modality == "audio":
            mel = processor(read_audio(path), sampling_rate=16_000, return_tensors="np").input_features
            return torch.from_numpy(infer(mel))[0]
        tiles = processor([path], return_tensors="pt").pixel_values[0]
        return torch.cat([torch.from_numpy(infer(tile[None].numpy()))[0] for tile in tiles])

    return lambda files: list(map(one, files))


def openvino(case, dtype, device, int8=False):
    # Its converter, which we do not need, sends telemetry as it is imported, and so would NNCF.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import openvino

    def compile_file(path):
        settings = {"INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[dtype]}
        model = (core := openvino.Core()).read_model(path)
        if int8:
            import nncf

            with contextlib.redirect_stdout(io.StringIO()):
                nncf.disable_logging()
                # Layers are Gemm nodes. A MatMul with a stored side is the spectrum or the mel, too fine for int8.
                model = nncf.compress_weights(model, ignored_scope=nncf.Scope(patterns=["MatMul_.*"], validate=False))
            settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "128"
        compiled = core.compile_model(model, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"})
        return lambda *inputs: compiled(inputs)[0]

    return _on_our_export(case, compile_file)


def openvino_int8(case, dtype, device):
    """Its dynamic int8: NNCF rounds the weights, and activations are rounded in groups as they come."""
    return openvino(case, dtype, device, int8=True) if dtype == "bfloat16" else None


def ours(case, dtype, device, **how):
    front = _once(mmproj.load, case.model, device=device, dtype=dtype, **case.options, **how)
    return lambda files: [embedding.tensor for embedding in front.encode(case.modality, files)]


def ours_unfused(case, dtype, device):
    """As on a platform that has oneDNN, and none of our own kernels."""
    with mock.patch.object(instructions, "chosen", lambda: None):
        return ours(case, dtype, device)


def ours_int8(case, dtype, device):
    """It races in the dtype that its other ops have on this CPU."""
    return ours(case, "int8", device) if getattr(torch, dtype) == runtime.target_for(device, "int8").dtype else None


PEERS = {
    "transformers": transformers_eager,
    "pillow": transformers_pillow,
    "torchcodec": transformers_torchcodec,
    "compiled": transformers_compiled,
    "workers": transformers_workers,
    "on-device": transformers_on_device,
    "onnxruntime": onnx_runtime,
    "onnxruntime-free": partial(onnx_runtime, free=True),
    "onnxruntime-torch": onnx_runtime_on_torchs_export,
    "openvino": openvino,
    "openvino-int8": openvino_int8,
    "mmproj": ours,
    "mmproj-unfused": ours_unfused,
    "mmproj-compile": partial(ours, compile=True),
    "mmproj-int8": ours_int8,
}
