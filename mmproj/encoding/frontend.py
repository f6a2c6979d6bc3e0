"""A loaded front end: the place where a checkpoint, its graphs, the runtime, media and prompts meet."""

import json
import math
import os
import traceback
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, Literal, overload

import torch

from mmproj import builders, runtime
from mmproj.checkpoint import Checkpoint
from mmproj.encoding.batcher import Batcher, Task
from mmproj.encoding.cache import Cache
from mmproj.encoding.identity import declared_settings, fingerprint_of, sizing_settings
from mmproj.encoding.opening import open_checkpoint
from mmproj.encoding.pipeline import Pipeline, check_finite
from mmproj.encoding.recipe import Recipe, modules_of, recipes_of
from mmproj.encoding.stream import AudioStream
from mmproj.encoding.version1 import Version1
from mmproj.errors import MediaError, NonFiniteError
from mmproj.hir import Module
from mmproj.hir.passes.pulsing import pulse
from mmproj.media import AudioSource, ImageSource, TimeRange, VideoSource, pages_of
from mmproj.media.digests import digested
from mmproj.media.documents import Pages
from mmproj.media.source import blaming, name_of
from mmproj.plumbing.threads import ahead
from mmproj.prompt import Prompter
from mmproj.prompt.parts import Media
from mmproj.prompt.towers import TowerSample
from mmproj.spec.config import Config, Modality
from mmproj.spec.embedding import Embedding

Model = str | os.PathLike[str]


@dataclass
class _Request(Task):
    """One source of a call."""

    source: object
    name: str
    cache_key: Hashable = None


class FrontEnd(Prompter):
    """Turns media into an LM's embeddings, and messages into its prompts. `load` makes one; threads may share it.

    Attributes:
        modalities: Those that the model takes.
        device: Where it computes, and where its embeddings lie.
        dtype: That of its embeddings.
        fingerprint: A digest of its weights' values and of the settings that its graphs depend on.
        settings: All that an embedding depends on, besides its media and the weights.

    Example:
        front = mmproj.load("HuggingFaceTB/SmolVLM-256M-Instruct")
        photo = front.encode_image("photo.jpg")
        prompt = front.prepare([{"role": "user", "content": [photo, "What is this?"]}])
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        pipelines: Mapping[Modality, Pipeline],
        tower: TowerSample,
        cache: Cache | None,
    ) -> None:
        first = next(iter(pipelines.values()))
        dialect = None if first.recipe.features else builders.dialect_of(config)
        self.version1 = Version1(checkpoint, config, first.recipe.features)
        super().__init__(checkpoint, config, tuple(pipelines), first.fingerprint, self.version1.made, dialect, tower)
        self._pipelines, self._cache = pipelines, cache
        self.device: torch.device = first.plan.target.device
        self.dtype: torch.dtype = first.plan.target.dtype
        self.settings: dict[str, Any] = dict(first.settings)

    @overload
    def encode_image(self, source: ImageSource, *, return_exceptions: Literal[False] = False) -> Embedding: ...
    @overload
    def encode_image(self, source: list[Any], *, return_exceptions: Literal[False] = False) -> list[Embedding]: ...
    @overload
    def encode_image(self, source: Any, *, pages: Pages | None = None, return_exceptions: bool = False) -> Any: ...
    def encode_image(self, source: Any, *, pages: Pages | None = None, return_exceptions: bool = False) -> Any:
        """A picture's Embedding.

        Args:
            source: A path, bytes, a file object, a PIL image, an array or a tensor. A list gives a list.
            pages: For one PDF or TIFF: "all", or the numbers of some, counted from 1. It gives a list.
            return_exceptions: Give an item's error in the place of its embedding, and encode the others.

        Raises:
            MediaError: If an item cannot be read, or the model cannot take it.
            NonFiniteError: If a result holds inf or NaN.
            ConfigError: If the model takes no image.

        Example:
            front.encode_image("photo.jpg").tensor  # [tokens, width]
            front.encode_image("report.pdf", pages=range(1, 4))
        """
        sources = source if pages is None else pages_of(source, pages)
        return self.encode("image", sources, return_exceptions=return_exceptions)

    @overload
    def encode_audio(
        self,
        source: AudioSource,
        *,
        start: float = 0.0,
        end: float = math.inf,
        return_exceptions: Literal[False] = False,
    ) -> Embedding: ...
    @overload
    def encode_audio(
        self, source: list[Any], *, start: float = 0.0, end: float = math.inf, return_exceptions: Literal[False] = False
    ) -> list[Embedding]: ...
    @overload
    def encode_audio(
        self, source: Any, *, start: float = 0.0, end: float = math.inf, return_exceptions: bool = False
    ) -> Any: ...
    def encode_audio(
        self, source: Any, *, start: float = 0.0, end: float = math.inf, return_exceptions: bool = False
    ) -> Any:
        """The Embedding of a recording, or of a video's sound.

        Args:
            source: A path, bytes, a file object or (samples, sample_rate). A list gives a list.
            start, end: Take only the part between these seconds, of each item.
            return_exceptions: Give an item's error in the place of its embedding, and encode the others.

        Raises:
            MediaError: If an item cannot be read, or the model cannot take it.
            NonFiniteError: If a result holds inf or NaN.
            ConfigError: If the model takes no audio.

        Example:
            front.encode_audio(["a.flac", (samples, 44_100)])
        """
        return self.encode("audio", _within(source, start, end), return_exceptions=return_exceptions)

    @overload
    def encode_video(
        self,
        source: VideoSource,
        *,
        start: float = 0.0,
        end: float = math.inf,
        return_exceptions: Literal[False] = False,
    ) -> Embedding: ...
    @overload
    def encode_video(
        self, source: list[Any], *, start: float = 0.0, end: float = math.inf, return_exceptions: Literal[False] = False
    ) -> list[Embedding]: ...
    @overload
    def encode_video(
        self, source: Any, *, start: float = 0.0, end: float = math.inf, return_exceptions: bool = False
    ) -> Any: ...
    def encode_video(
        self, source: Any, *, start: float = 0.0, end: float = math.inf, return_exceptions: bool = False
    ) -> Any:
        """The Embedding of a video's pictures, sampled as the model's makers sample them.

        Args:
            source: A path, bytes, a file object or (frames, frames_per_second). A list gives a list.
            start, end: Take only the part between these seconds, of each item.
            return_exceptions: Give an item's error in the place of its embedding, and encode the others.

        Raises:
            MediaError: If an item cannot be read, or the model cannot take it.
            NonFiniteError: If a result holds inf or NaN.
            ConfigError: If the model takes no video.

        Example:
            front.encode_video("film.mp4", start=60, end=90).times  # of each sampled frame, from the start
        """
        return self.encode("video", _within(source, start, end), return_exceptions=return_exceptions)

    def encode(self, modality: Modality, source: Any, *, return_exceptions: bool = False) -> Any:
        """`encode_image`, `encode_audio` or `encode_video`, by the modality's name."""
        pipeline, is_list = self.pipeline(modality), isinstance(source, list)
        requests = [
            _Request(each, f"item {at} ({name_of(each)})" if is_list else name_of(each), pipeline=pipeline)
            for at, each in enumerate(source if is_list else [source])
        ]
        results = self._results(requests, return_exceptions)
        return results if is_list else results[0]

    def stream_audio(self, rate: int) -> AudioStream:
        """A stream for one clip whose chunks come at this sample rate.

        Raises:
            GraphError: If the model's tower needs a whole clip.
            MediaError: If the rate is not one that can be resampled.
        """
        return AudioStream.start(self._pulsed, rate, self.pipeline("audio").geometry.rate)

    @cached_property
    def _pulsed(self) -> runtime.Plan:
        plan = self.pipeline("audio").plan
        return plan.derived(pulse(plan.hir))

    def pipeline(self, modality: Modality, is_alone: bool = True) -> Pipeline:
        """The geometry and plans for an item, alone in its prompt or not. Raises ConfigError if there are none."""
        builders.encoder_for(self.config, modality)
        return (self._pipelines if is_alone else self._among_several)[modality]

    @cached_property
    def _among_several(self) -> dict[Modality, Pipeline]:
        """The same plans, for items that share a prompt, which some models cut differently."""
        pipelines = dict(self._pipelines)
        for modality, alone in self._pipelines.items():
            if (config := builders.among_several(self.config, modality)) is not self.config:
                recipe = Recipe(config, modality)
                settings = self.settings | sizing_settings({modality: recipe})
                pipelines[modality] = Pipeline(recipe, alone.plans, self.fingerprint, settings)
        return pipelines

    def _pipeline_for(self, media: Media) -> Pipeline:
        return self.pipeline(media.modality, media.is_alone)

    def _outline(self, media: Media) -> Embedding:
        with blaming(media.name):
            return self._pipeline_for(media).outline(media.source)

    def _encode_media(self, media: Sequence[Media]) -> list[Embedding]:
        return self._results([_Request(each.source, each.name, pipeline=self._pipeline_for(each)) for each in media])

    def _results(self, requests: Sequence[_Request], return_exceptions: bool = False) -> list[Any]:
        def fail(request: _Request, error: Exception) -> None:
            if isinstance(error, MediaError):
                cause, error = error, MediaError(f"{request.name}: {error}")
                error.__cause__ = cause.__cause__
            if not return_exceptions:
                raise error
            # Its frames would keep the item's pixels alive for as long as the caller keeps the list.
            for each in filter(None, (error, error.__cause__)):
                traceback.clear_frames(each.__traceback__)
            request.embedding, request.error = None, error

        def decoded(request: _Request) -> _Request:
            try:
                self._decode(request)
            except Exception as error:
                fail(request, error)
            return request

        work = (ahead if len(requests) > 1 else map)(decoded, requests)
        fresh = []
        for request in chain.from_iterable(Batcher().run(each for each in work if each.item)):
            if request.error is None:
                fresh.append(request)
            else:
                fail(request, request.error)
        for request in fresh:  # only now, since it waits for the device
            assert request.embedding is not None
            try:
                check_finite(request.embedding.levels, request.name)
                if self._cache is not None:
                    self._cache.put(request.cache_key, request.embedding)
            except NonFiniteError as error:
                fail(request, error)
        return [request.error or request.embedding for request in requests]

    def _decode(self, request: _Request) -> None:
        """Unless the cache has its embedding."""
        pipeline, source = request.pipeline, request.source
        assert pipeline is not None
        if self._cache is not None:
            digest, source = digested(source, modality := pipeline.recipe.modality)
            request.cache_key = digest, modality, self.fingerprint, json.dumps(pipeline.settings), self.device
            request.embedding = self._cache.get(request.cache_key)
        if request.embedding is None:
            request.item = pipeline.decode(source)

    def __copy__(self, memo: object = None) -> "FrontEnd":
        """It never changes, so it is its own copy."""
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        modalities = ", ".join(self.modalities)
        return f"<FrontEnd {self.config.model_type} for {modalities}: {self.settings['dtype']} on {self.device}>"


def _within(source: Any, start: float, end: float) -> Any:
    if (start, end) == (0, math.inf):
        return source
    return (
        [TimeRange(each, start, end) for each in source] if isinstance(source, list) else TimeRange(source, start, end)
    )


def load_config(model: Model, revision: str | None = None, **options: Any) -> Config:
    """A model's settings, for building graphs and counting tokens. It reads no weights.

    Args:
        model: A Hub id or a folder.
        revision: A branch, tag or commit on the Hub.
        options: The family's preprocessing options, as for `load`.

    Raises:
        ConfigError: If the model type or an option is not supported.
        CheckpointError: If the model cannot be reached.
    """
    return builders.with_options(open_checkpoint(model, revision).config, options)


def _sample(modules: Sequence[Module], weights: Mapping[str, torch.Tensor], checkpoint: Checkpoint) -> TowerSample:
    """What an adapter changes is left out: a model may hold it merged, rounded in its own way, or still apart."""
    spellings = {name: hir.names_for(name) for hir in modules for name in hir.weights}
    layers = {name: name.rpartition(".")[0] for name in weights}
    adapted = {layers[name] for name in weights if any(each in checkpoint.adapted for each in spellings[name])}
    plain = {name: tensor for name, tensor in weights.items() if layers[name] not in adapted}
    return TowerSample(plain, spellings)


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
    """Load the front end of a model. Its LM is neither fetched nor read.

    Args:
        model: A Hub id or a folder. That of a LoRA adapter gives its base's front end, with the adapter merged in.
        device: Any of torch's. "auto" is CUDA if that can compute, and else the CPU.
        dtype: "float32", "bfloat16", "float16" or "int8", which is for CPUs and is lossy. "auto" is the checkpoint's
            own where the device computes it natively, and else float32.
        compile: On CUDA, replay captured graphs. Elsewhere, use `torch.compile`.
        revision: A branch, tag or commit on the Hub.
        features: Give the tower's own rows, from before the projector. Such a front end makes no prompts.
        cache: Keep recent embeddings, so that an item is encoded once.
        options: The family's preprocessing options, such as `max_pixels`, named as transformers names them.

    Raises:
        ConfigError: If the model type, a setting, an option, the device or the dtype is not supported.
        CheckpointError: If the model cannot be reached, or its tensors do not fit its config.

    Example:
        front = mmproj.load("HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False)
        front.encode_image("photo.jpg").tensor
    """
    runtime.target_for(device, dtype)  # a typing error shows before any download
    checkpoint = open_checkpoint(model, revision)
    config = builders.with_options(checkpoint.config, options)
    recipes = recipes_of(config, features)
    weights = runtime.checked(modules := modules_of(recipes), checkpoint)
    if checkpoint.adapted and dtype == "auto":  # merged tensors are float32, whatever the base model's dtype
        dtype = runtime.target_for(device, dtype, config.stored_dtype).dtype
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(fingerprint_of, config, recipes, weights)
        plans = runtime.bind_all(modules, weights, device, dtype, compile)
    target, unused = plans[0].target, iter(plans)
    settings = {
        "dtype": target.precision,
        "features": features,
        **declared_settings(recipes),
        **sizing_settings(recipes),
    }
    if target.int8:
        settings["products"] = "int8 in every layer"  # 0.1.0 rounded only the late ones, and recorded "int8"
    pipelines = {
        modality: Pipeline(recipe, islice(unused, len(recipe.modules)), hashing.result(), settings)
        for modality, recipe in recipes.items()
    }
    return FrontEnd(checkpoint, config, pipelines, _sample(modules, weights, checkpoint), cache)


def load_prompter(model: Model, revision: str | None = None) -> Prompter:
    """Load only what makes prompts from stored embeddings. The tower is read once, to know it, and is not kept.

    Args:
        model: A Hub id or a folder.
        revision: A branch, tag or commit on the Hub.

    Raises:
        ConfigError: If the model type or a setting is not supported.
        CheckpointError: If the model cannot be reached, or its tensors do not fit its config.

    Example:
        photo = mmproj.open_store("embeddings")["photo.jpg"]
        mmproj.load_prompter(name).prepare([{"role": "user", "content": [photo, "What is this?"]}])
    """
    checkpoint = open_checkpoint(model, revision)
    config, recipes = checkpoint.config, recipes_of(checkpoint.config)
    weights = runtime.checked(modules := modules_of(recipes), copy(checkpoint))
    fingerprint, made_earlier = fingerprint_of(config, recipes, weights), Version1(checkpoint, config, False).made
    dialect = builders.dialect_of(config)
    return Prompter(
        checkpoint, config, tuple(recipes), fingerprint, made_earlier, dialect, _sample(modules, weights, checkpoint)
    )
