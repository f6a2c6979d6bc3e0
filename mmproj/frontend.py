"""A loaded front end: the place where a checkpoint, its graphs, the runtime and media meet."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, overload

import torch

from mmproj import builders, runtime
from mmproj.checkpoint import open_checkpoint
from mmproj.config import Config, Modality
from mmproj.embedding import Embedding
from mmproj.media import AudioSource, ImageSource, VideoSource
from mmproj.media.source import blaming, name_of
from mmproj.pipeline import Item, Pipeline, check_finite, modules_for
from mmproj.threads import ahead

Model = str | os.PathLike[str]


class FrontEnd:
    """Turns media into an LM's embeddings. `load` makes one, and threads may share it."""

    def __init__(self, config: Config, pipelines: Mapping[Modality, Pipeline]) -> None:
        self.config, self._pipelines = config, pipelines
        target = next(iter(pipelines.values())).plan.target
        self.device: torch.device = target.device
        self.dtype: torch.dtype = target.dtype
        self.modalities: tuple[Modality, ...] = tuple(pipelines)

    @overload
    def encode_image(self, source: ImageSource) -> Embedding: ...
    @overload
    def encode_image(self, source: list[Any]) -> list[Embedding]: ...
    def encode_image(self, source: Any) -> Embedding | list[Embedding]:
        """Encode a path, bytes, a file object, a PIL image, an array or a tensor. A list gives a list."""
        return self.encode("image", source)

    @overload
    def encode_audio(self, source: AudioSource) -> Embedding: ...
    @overload
    def encode_audio(self, source: list[Any]) -> list[Embedding]: ...
    def encode_audio(self, source: Any) -> Embedding | list[Embedding]:
        """Encode the whole of a path, bytes, a file object or (samples, sample_rate). A list gives a list."""
        return self.encode("audio", source)

    @overload
    def encode_video(self, source: VideoSource) -> Embedding: ...
    @overload
    def encode_video(self, source: list[Any]) -> list[Embedding]: ...
    def encode_video(self, source: Any) -> Embedding | list[Embedding]:
        """Encode the pictures of a path, bytes, a file object or (frames, frames_per_second). A list gives a list."""
        return self.encode("video", source)

    def encode(self, modality: Modality, source: Any) -> Any:
        if not isinstance(source, list):
            return self._encode(modality, [source], [name_of(source)])[0]
        return self._encode(modality, source, [f"item {at} ({name_of(each)})" for at, each in enumerate(source)])

    def pipeline(self, modality: Modality) -> Pipeline:
        builders.encoder_for(self.config, modality)
        return self._pipelines[modality]

    def _encode(self, modality: Modality, sources: Sequence[object], names: Sequence[str]) -> list[Embedding]:
        pipeline = self.pipeline(modality)

        def decode(at: int) -> Item:
            with blaming(names[at]):
                return pipeline.decode(sources[at])

        embeddings = list(pipeline.run((ahead if len(sources) > 1 else map)(decode, range(len(sources)))))
        for embedding, name in zip(embeddings, names, strict=True):
            check_finite(embedding, name)
        return embeddings

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"<FrontEnd {self.config.model_type} for {', '.join(self.modalities)}: {dtype} on {self.device}>"


def load_config(model: Model, revision: str | None = None, **options: Any) -> Config:
    """A model's settings, with any preprocessing options applied. It reads no weights."""
    return builders.with_options(open_checkpoint(model, revision).config, options)


def load(
    model: Model,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    compile: bool = False,
    revision: str | None = None,
    features: bool = False,
    **options: Any,
) -> FrontEnd:
    """Load the front end of a model on the Hub or in a folder. Its LM is neither fetched nor read.

    With `features`, embeddings are the tower's own, from before the projector. Other keywords are the family's
    preprocessing options.
    """
    checkpoint = open_checkpoint(model, revision)
    config = builders.with_options(checkpoint.config, options)
    geometries = {name: builders.encoder_for(config, name).geometry(config) for name in builders.modalities(config)}
    modules = {name: modules_for(builders.build_graph(config, name).hir, features) for name in geometries}
    flat = [module for each in modules.values() for module in each]
    plans = iter(runtime.bind_all(flat, checkpoint, device, dtype, compile))
    pipelines = {name: Pipeline(name, geometries[name], *islice(plans, len(modules[name]))) for name in modules}
    return FrontEnd(config, pipelines)
