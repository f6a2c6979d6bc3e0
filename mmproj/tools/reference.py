"""transformers' own embeddings, to check ours against. Only `mmproj check` imports this module."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from mmproj import builders
from mmproj.encoding.frontend import FrontEnd
from mmproj.encoding.loading import load, load_config
from mmproj.media import load_audio, load_image
from mmproj.media.image.pixels import rgb
from mmproj.media.kinds import choose_kind
from mmproj.media.source import blaming
from mmproj.media.video.reading import open_video
from mmproj.prompt.engines.towerless import load_tower
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding
from mmproj.spec.stock import Stock

_PROCESSORS = {"image": "AutoImageProcessor", "video": "AutoVideoProcessor", "audio": "AutoFeatureExtractor"}
_INT8_BOUNDS = {"image": 0.045, "video": 0.045, "audio": 0.078}
"""The relative errors at a cosine of 0.999, and for speech of 0.997."""


class Reference:
    """A transformers model with its processors. Options are mmproj's, which are named as transformers' are."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        dtype: torch.dtype = torch.float32,
        revision: str | None = None,
        **options: Any,
    ) -> None:
        config = load_config(model, revision, **options)
        kind = getattr(transformers, builders.family_of(config).stock_class)
        self.model = load_tower(model, dtype, revision, kind).eval()

        def stock(modality: Modality) -> Stock:
            own = {
                key: options[name]
                for name, (kind, key) in builders.options_of(config).items()
                if kind == modality and name in options
            }
            loader = getattr(transformers, _PROCESSORS[modality])
            processor = loader.from_pretrained(model, revision=revision, trust_remote_code=False, **own)
            return builders.encoder_for(config, modality).stock(self.model, processor, modality, config)

        self.stock = cache(stock)

    @torch.no_grad()
    def encode(self, modality: Modality, media: Any, **settings: Any) -> list[Tensor]:
        """One item's embedding, then any further levels. `settings` go to the processor."""
        return self.stock(modality).encode(media, **settings)


class Verdict(NamedTuple):
    file: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


def verdicts(model: str, files: Sequence[str], device: str, dtype: str, **options: Any) -> Iterator[Verdict]:
    """Both sides get the same decoded pixels, samples or sampled frames, and do all the rest themselves."""
    front, exact = load(model, device=device, dtype=dtype, **options), Reference(model, **options)
    rounded = None if dtype in ("float32", "int8") else Reference(model, front.dtype, **options)
    for file in files:
        with blaming(file):
            modality = choose_kind(file, front.modalities)
        ours = front.encode(modality, file)
        media, settings = _decoded(front, ours, file)
        wanted = torch.cat(exact.encode(modality, media, **settings))
        bound = 1e-3 if torch.__version__ >= "2.12" else 5e-3
        if dtype == "int8":
            bound = _INT8_BOUNDS[modality]
        elif rounded is not None:
            bound = 1.25 * relative_error(torch.cat(rounded.encode(modality, media, **settings)), wanted)
        yield Verdict(file, relative_error(torch.cat(ours.levels), wanted), bound)


def _decoded(front: FrontEnd, ours: Embedding, file: str) -> tuple[Any, dict[str, Any]]:
    if ours.modality == "image":
        return Image.fromarray(load_image(file)), {}
    if ours.modality == "audio":
        return load_audio(file, front.pipeline("audio").geometry.rate), {}
    with open_video(file) as video:
        frames = video.read([video.times.index(time) for time in ours.times])
        return np.stack([rgb(frame) for frame in frames]), {"do_sample_frames": False}


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Relative L2. Infinite if the shapes differ."""
    if result.shape != expected.shape:
        return float("inf")
    result, expected = result.cpu().double(), expected.cpu().double()
    return float((result - expected).norm() / expected.norm())
