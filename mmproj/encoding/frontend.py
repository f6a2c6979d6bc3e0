"""A loaded front end: the place where a checkpoint, its graphs, the runtime, media and prompts meet."""

import json
import os
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from typing import Any, overload

import torch

from mmproj import builders, runtime
from mmproj.checkpoint import Checkpoint, open_checkpoint
from mmproj.encoding.cache import Cache
from mmproj.encoding.pipeline import Item, Pipeline, check_finite, modules_for
from mmproj.encoding.stream import AudioStream
from mmproj.hir import Module
from mmproj.hir.passes.pulsing import pulse
from mmproj.media import AudioSource, ImageSource, VideoSource
from mmproj.media.digests import digested, weights_fingerprint
from mmproj.media.source import blaming, name_of
from mmproj.plumbing.threads import ahead
from mmproj.prompt import Prompter
from mmproj.prompt.parts import Media
from mmproj.prompt.towers import TowerSample
from mmproj.spec.config import Config, Modality
from mmproj.spec.embedding import Embedding

Model = str | os.PathLike[str]


class FrontEnd(Prompter):
    """Turns media into an LM's embeddings, and messages into its prompts. `load` makes one; threads may share it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        pipelines: Mapping[Modality, Pipeline],
        fingerprint: str,
        tower: TowerSample,
        features: bool,
        cache: Cache | None,
    ) -> None:
        dialect = None if features else builders.dialect_of(config)
        super().__init__(checkpoint, config, tuple(pipelines), fingerprint, dialect, tower)
        self._pipelines, self._cache = pipelines, cache
        target = next(iter(pipelines.values())).plan.target
        self.device: torch.device = target.device
        self.dtype: torch.dtype = target.dtype
        self.settings: dict[str, Any] = {"dtype": target.precision, "features": features, **config.settings_read()}
        """All that an embedding depends on, besides its media and the weights."""
        if target.int8:
            self.settings["products"] = "int8"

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

    def stream_audio(self, rate: int) -> AudioStream:
        """A stream for one clip whose chunks come at this sample rate."""
        return AudioStream.start(self._pulsed, rate, self.pipeline("audio").geometry.rate)

    @cached_property
    def _pulsed(self) -> runtime.Plan:
        plan = self.pipeline("audio").plan
        return plan.derived(pulse(plan.hir))

    def pipeline(self, modality: Modality) -> Pipeline:
        builders.encoder_for(self.config, modality)
        return self._pipelines[modality]

    def _outline(self, media: Media) -> Embedding:
        with blaming(f"{media.place} ({name_of(media.source)})"):
            return self.pipeline(media.modality).outline(media.source)

    def _encode_media(self, media: Sequence[Media]) -> list[Embedding]:
        encoded = {}
        for modality in {each.modality for each in media}:
            own = [each for each in media if each.modality == modality]
            names = [f"{each.place} ({name_of(each.source)})" for each in own]
            encoded[modality] = iter(self._encode(modality, [each.source for each in own], names))
        return [next(encoded[each.modality]) for each in media]

    def _encode(self, modality: Modality, sources: Sequence[object], names: Sequence[str]) -> list[Embedding]:
        pipeline = self.pipeline(modality)
        keys: dict[int, Hashable] = {}
        results: dict[int, Embedding] = {}

        def decode(at: int) -> Item | None:
            with blaming(names[at]):
                source = sources[at]
                if self._cache is not None:
                    digest, source = digested(source, modality)
                    keys[at] = digest, modality, self.fingerprint, json.dumps(self.settings), self.device
                    if (known := self._cache.get(keys[at])) is not None:
                        results[at] = known
                        return None
                return pipeline.decode(source)

        items = (ahead if len(sources) > 1 else map)(decode, range(len(sources)))
        fresh = list(pipeline.run(filter(None, items)))
        for at, embedding in zip([at for at in range(len(sources)) if at not in results], fresh, strict=True):
            check_finite(embedding.levels, names[at])
            results[at] = embedding
            if self._cache is not None:
                self._cache.put(keys[at], embedding)
        return [results[at] for at in range(len(sources))]

    def __copy__(self, memo: object = None) -> "FrontEnd":
        """It never changes, so it is its own copy."""
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        modalities = ", ".join(self.modalities)
        return f"<FrontEnd {self.config.model_type} for {modalities}: {self.settings['dtype']} on {self.device}>"


def load_config(model: Model, revision: str | None = None, **options: Any) -> Config:
    """A model's settings, with any preprocessing options applied. It reads no weights."""
    return builders.with_options(open_checkpoint(model, revision).config, options)


def _modules(config: Config, features: bool) -> dict[Modality, list[Module]]:
    return {name: modules_for(builders.build_graph(config, name).hir, features) for name in builders.modalities(config)}


def _sample(modules: Sequence[Module], weights: Mapping[str, torch.Tensor]) -> TowerSample:
    return TowerSample(weights, {name: hir.names_for(name) for hir in modules for name in hir.weights})


def load(
    model: Model,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    compile: bool = False,
    revision: str | None = None,
    features: bool = False,
    cache: Cache | None = None,
    **options: Any,
) -> FrontEnd:
    """Load the front end of a model on the Hub or in a folder. Its LM is neither fetched nor read.

    With `features`, embeddings are the tower's own, from before the projector. Other keywords are the family's
    preprocessing options.
    """
    runtime.target_for(device, dtype)  # a typing error shows before any download
    checkpoint = open_checkpoint(model, revision)
    config = builders.with_options(checkpoint.config, options)
    geometries = {name: builders.encoder_for(config, name).geometry(config) for name in builders.modalities(config)}
    modules = _modules(config, features)
    flat = [module for each in modules.values() for module in each]
    weights = runtime.checked(flat, checkpoint)
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(weights_fingerprint, config.architecture, weights)
        plans = iter(runtime.bind_all(flat, weights, device, dtype, compile))
    pipelines = {
        name: Pipeline(name, geometries[name], hashing.result(), *islice(plans, len(modules[name]))) for name in modules
    }
    return FrontEnd(checkpoint, config, pipelines, hashing.result(), _sample(flat, weights), features, cache)


def load_prompter(model: Model, revision: str | None = None) -> Prompter:
    """Load only what makes prompts from stored embeddings. The tower is read once, to know it, and is not kept."""
    checkpoint = open_checkpoint(model, revision)
    config, modules = checkpoint.config, _modules(checkpoint.config, features=False)
    flat = [module for each in modules.values() for module in each]
    weights = runtime.checked(flat, Checkpoint(checkpoint.files))
    fingerprint = weights_fingerprint(config.architecture, weights)
    return Prompter(
        checkpoint, config, tuple(modules), fingerprint, builders.dialect_of(config), _sample(flat, weights)
    )
