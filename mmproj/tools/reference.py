"""transformers' own embeddings, to check ours against. Only `mmproj check` imports this module."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from mmproj.encoding.frontend import FrontEnd, load
from mmproj.media import load_audio, load_image
from mmproj.media.image.pixels import rgb
from mmproj.media.kinds import choose_kind
from mmproj.media.source import blaming
from mmproj.media.video.reading import open_video
from mmproj.prompt.engines.towerless import load_tower
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding

_PROCESSORS = {"image": "AutoImageProcessor", "video": "AutoVideoProcessor", "audio": "AutoFeatureExtractor"}
_WINDOWED = ("whisper", "qwen2_audio")
_INT8_BOUND = 0.045
"""The relative error at a cosine of 0.999."""


class Reference:
    """A transformers model with its processors. Options are mmproj's, which are named as transformers' are."""

    def __init__(self, model: Any, processors: Mapping[Modality, Any], trim_padding: bool = False) -> None:
        self.model, self.processors, self._trim_padding = model.eval(), processors, trim_padding

    @staticmethod
    def load(
        model: str | os.PathLike[str], dtype: torch.dtype = torch.float32, revision: str | None = None, **options: Any
    ) -> "Reference":
        loaded = load_tower(model, dtype, revision)
        return Reference(loaded, _Processors(model, revision, options), options.get("trim_padding", False))

    @torch.no_grad()
    def encode(self, modality: Modality, media: Any, **settings: Any) -> list[Tensor]:
        """One item's embedding, then any deepstack levels. `settings` go to the processor."""
        if modality == "audio":
            return [self._audio(media, **settings)]
        inputs = self.processors[modality]([media], return_tensors="pt", **settings)
        if modality == "video" and hasattr(self.model, "get_video_features"):
            output = self.call(self.model.get_video_features, inputs)
        else:
            output = self.call(self.model.get_image_features, inputs)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return [(level if isinstance(level, Tensor) else torch.cat(level)).flatten(0, -2) for level in levels]

    def call(self, function: Any, inputs: Mapping[str, Any]) -> Any:
        """Give a method of the model those of a processor's outputs that it takes."""
        taken = {name: value for name, value in inputs.items() if name in inspect.signature(function).parameters}
        return function(**{name: self._placed(value) for name, value in taken.items()}, return_dict=True)

    def _placed(self, value: Tensor) -> Tensor:
        return value.to(self.model.device, self.model.dtype if value.is_floating_point() else None)

    def _audio(self, samples: np.ndarray, **settings: Any) -> Tensor:
        """The whole clip: where a processor would cut it at 30 s, it is told not to, or given each window."""
        is_windowed = self.model.config.model_type in _WINDOWED
        window = self.processors["audio"].n_samples if is_windowed else len(samples)
        clips = np.split(samples, range(window, len(samples), window))
        return torch.cat([self.audio_features(self.audio_inputs([clip], **settings)) for clip in clips])

    def audio_inputs(self, clips: Sequence[np.ndarray], **settings: Any) -> Mapping[str, Tensor]:
        extractor, kind = self.processors["audio"], self.model.config.model_type
        extract = partial(extractor, sampling_rate=extractor.sampling_rate, return_tensors="pt", **settings)
        if kind in _WINDOWED:
            return dict(extract(clips, return_attention_mask=True))
        if kind == "voxtral":
            mel = extract(clips, padding=True, truncation=False, pad_to_multiple_of=extractor.n_samples).input_features
            windows = mel.unflatten(-1, (-1, extractor.nb_max_frames)).transpose(1, 2)
            return {"input_features": windows.flatten(0, 1)}
        if kind == "qwen3_asr":
            mel = extract(clips, padding=True, return_attention_mask=True)
            return {"input_features": mel.input_features, "input_features_mask": mel.attention_mask}
        return dict(extract(clips, truncation=False, max_length=None))

    def audio_features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """A batch's tokens, the clips end to end."""
        if self.model.config.model_type in _WINDOWED:
            return self._windows(self._placed(inputs["input_features"]), self._placed(inputs["attention_mask"]))
        output = self.call(self.model.get_audio_features, inputs)
        mask = getattr(output, "attention_mask", None)
        return output.pooler_output if mask is None else output.pooler_output[mask]

    def _windows(self, mel: Tensor, frames: Tensor) -> Tensor:
        heard = frames[:, ::2].bool()
        if self.model.config.model_type == "whisper":
            windows = self.model.encoder(mel).last_hidden_state
            return windows[heard] if self._trim_padding else windows.flatten(0, 1)
        mask = heard[:, None, None].expand(-1, 1, heard.shape[1], -1)
        features = self.model.audio_tower(mel, attention_mask=mask).last_hidden_state
        return self.model.multi_modal_projector(features)[heard[:, 1::2]]


class _Processors(dict[Modality, Any]):
    """Each is loaded when it is first needed."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None, options: Mapping[str, Any]) -> None:
        self._model, self._revision, self._options = model, revision, options

    def __missing__(self, modality: Modality) -> Any:
        own = {
            name.removeprefix("video_"): value
            for name, value in self._options.items()
            if modality == ("video" if name.startswith("video_") else "image")
        }
        loader = getattr(transformers, _PROCESSORS[modality])
        self[modality] = loader.from_pretrained(self._model, revision=self._revision, trust_remote_code=False, **own)
        return self[modality]


class Verdict(NamedTuple):
    file: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


def compare(model: str, files: Sequence[str], device: str, dtype: str, **options: Any) -> Iterator[Verdict]:
    """Both sides get the same decoded pixels, samples or sampled frames, and do all the rest themselves."""
    front, exact = load(model, device=device, dtype=dtype, **options), Reference.load(model, **options)
    rounded = None if dtype in ("float32", "int8") else Reference.load(model, front.dtype, **options)
    for file in files:
        with blaming(file):
            modality = choose_kind(file, front.modalities)
        ours = front.encode(modality, file)
        media, settings = _decoded(front, ours, file)
        wanted = torch.cat(exact.encode(modality, media, **settings))
        bound = 1e-3 if torch.__version__ >= "2.12" else 5e-3
        if dtype == "int8":
            bound = _INT8_BOUND
        elif rounded is not None:
            bound = 1.25 * relative_error(torch.cat(rounded.encode(modality, media, **settings)), wanted)
        yield Verdict(file, relative_error(torch.cat(ours.levels), wanted), bound)


def _decoded(front: FrontEnd, ours: Embedding, file: str) -> tuple[Any, dict[str, Any]]:
    if ours.modality == "image":
        return Image.fromarray(load_image(file)), {}
    if ours.modality == "audio":
        return load_audio(file, front.pipeline("audio").geometry.rate), {}
    with open_video(file) as footage:
        frames = footage.read([footage.times.index(time) for time in ours.times])
        return np.stack([rgb(frame) for frame in frames]), {"do_sample_frames": False}


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Relative L2. Infinite if the shapes differ."""
    if result.shape != expected.shape:
        return float("inf")
    result, expected = result.cpu().double(), expected.cpu().double()
    return float((result - expected).norm() / expected.norm())
