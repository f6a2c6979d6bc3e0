"""The calls that encode, which are the same whether the tower is in this process or behind a service."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

from mmproj import builders
from mmproj.encoding.recipe import Recipe
from mmproj.media import AudioSource, ImageSource, TimeRange, VideoSource, pages_of
from mmproj.media.cells import source_in
from mmproj.media.documents import Pages
from mmproj.media.source import blaming, name_of
from mmproj.prompt import Prompter
from mmproj.prompt.parts import Media
from mmproj.runtime.tracing import untraced
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding


class Request(NamedTuple):
    """One source of a call. Its errors carry its name."""

    modality: Modality
    source: Any
    name: str
    is_alone: bool = True
    """Whether its prompt has no other item of its modality."""


class EncodingCalls(Prompter):
    """A prompter that also encodes, given `_recipe` and `_results`."""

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

    @untraced
    def encode(self, modality: Modality, source: Any, *, return_exceptions: bool = False) -> Any:
        """`encode_image`, `encode_audio` or `encode_video`, by the modality's name."""
        builders.encoder_for(self.config, modality)
        if not isinstance(source, list):
            return self._results([Request(modality, source, _name(source))], return_exceptions)[0]
        requests = [Request(modality, each, f"item {at} ({_name(each)})") for at, each in enumerate(source)]
        return self._results(requests, return_exceptions)

    def _outline(self, media: Media) -> Embedding:
        with blaming(media.name):
            return self._recipe(media.modality, media.is_alone).outline_of(media.source)

    def _encode_media(self, media: Sequence[Media]) -> list[Embedding]:
        return self._results([Request(each.modality, each.source, each.name, each.is_alone) for each in media])

    def _recipe(self, modality: Modality, is_alone: bool) -> Recipe:
        raise NotImplementedError

    def _results(self, requests: Sequence[Request], return_exceptions: bool = False) -> list[Any]:
        """Each request's embedding, or else its error."""
        raise NotImplementedError

    def __copy__(self, memo: object = None) -> Any:
        """It never changes, so it is its own copy."""
        return self

    __deepcopy__ = __copy__


def _name(source: Any) -> str:
    return name_of(source_in(source, check_track=False))


def _within(source: Any, start: float, end: float) -> Any:
    if (start, end) == (0, math.inf):
        return source
    return (
        [TimeRange(each, start, end) for each in source] if isinstance(source, list) else TimeRange(source, start, end)
    )
