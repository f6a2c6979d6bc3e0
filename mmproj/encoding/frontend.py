"""A loaded front end: the place where a checkpoint, its graphs, the runtime, media and prompts meet."""

import json
import math
import traceback
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal, overload

import torch

from mmproj import builders, runtime
from mmproj.checkpoint import Checkpoint
from mmproj.encoding.batcher import Batcher, Task
from mmproj.encoding.cache import Cache
from mmproj.encoding.identity import sizing_settings
from mmproj.encoding.pipeline import Pipeline, check_finite
from mmproj.encoding.recipe import Recipe
from mmproj.encoding.stream import AudioStream
from mmproj.encoding.version1 import Version1
from mmproj.errors import MediaError, NonFiniteError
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
