"""Video files as the frames that are really shown, with their true times."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from operator import length_hint
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from mmproj.errors import MediaError
from mmproj.media.cells import source_in
from mmproj.media.image.pixels import Pixels, rgb
from mmproj.media.image.reading import ImageSource, as_image, image_size, read_image
from mmproj.media.parts import TimeRange
from mmproj.media.source import File, blaming, is_file, name_of, opened
from mmproj.media.video.animation import Animation, holds_animation
from mmproj.spec.geometry import evenly

VideoSource = File | TimeRange | tuple[Sequence[ImageSource] | Any, float]

MAX_SAMPLED_PIXELS = 2_000_000_000
_INSTANT = 1e-6
"""Times that differ by less are the same, in seconds."""


class Video(NamedTuple):
    """What `load_video` gives.

    Attributes:
        frames: uint8 [frames, height, width, 3], upright.
        times: When each frame appears, in seconds from the first.
        duration: The seconds of the whole video.
    """

    frames: Pixels
    times: tuple[float, ...]
    duration: float


class Sampled(NamedTuple):
    """Frames that the caller has already picked, so that all of them are taken."""

    frames: Sequence[ImageSource]
    rate: float


class OpenVideo(Protocol):
    """An open video. Only `read` converts frames to pixels."""

    size: tuple[int, int]
    times: list[float]
    duration: float

    def read(self, indices: Sequence[int]) -> Iterator[Pixels]: ...


class _Stills:
    """A caller's own frames."""

    def __init__(self, frames: Sequence[ImageSource], given_rate: object) -> None:
        rate = float(given_rate) if isinstance(given_rate, Real) else 0.0
        if not 1e-6 <= rate <= 1e6 or not hasattr(frames, "__getitem__") or not length_hint(frames):
            raise MediaError("frames in memory are given as (frames, frames_per_second), with a list of at least one")
        self._frames, self.size = frames, image_size(frames[0])
        self.times, self.duration = [number / rate for number in range(len(frames))], len(frames) / rate

    def read(self, indices: Sequence[int]) -> Iterator[Pixels]:
        for index in indices:
            if (pixels := read_image(self._frames[index])).shape[:2] != self.size:
                raise MediaError(f"frame {index} differs in size from the first")
            yield pixels


class _Part:
    """The frames that are on show within a range, timed from its start."""

    def __init__(self, whole: OpenVideo, part: TimeRange) -> None:
        start, end = part.start + _INSTANT, min(part.end, whole.duration)
        if start >= whole.duration:
            raise part.too_late()
        self._whole, self._first, self.size = whole, bisect_right(whole.times, start) - 1, whole.size
        shown = whole.times[self._first : max(bisect_left(whole.times, end - _INSTANT), self._first + 1)]
        self.times, self.duration = [max(time - part.start, 0.0) for time in shown], end - part.start

    def read(self, indices: Sequence[int]) -> Iterator[Pixels]:
        return self._whole.read([self._first + index for index in indices])


@contextmanager
def open_video(source: object) -> Iterator[OpenVideo]:
    if isinstance(source, TimeRange):
        with open_video(source.source) as whole:
            yield _Part(whole, source)
    elif isinstance(source, tuple) and len(source) == 2:
        yield _Stills(*source)
    elif is_file(source):
        with opened(source) as file, (_animation if holds_animation(file) else _through_ffmpeg)(file) as video:
            yield video
    else:
        raise MediaError(
            "not a video: give a path, bytes, a file object or (frames, frames_per_second), and several as a list"
        )


@contextmanager
def _animation(file: IO[bytes]) -> Iterator[OpenVideo]:
    with as_image(file) as image:
        yield Animation(image)


@contextmanager
def _through_ffmpeg(file: IO[bytes]) -> Iterator[OpenVideo]:
    from mmproj.media.container import open_container  # FFmpeg is slow to load
    from mmproj.media.video.ffmpeg import FfmpegVideo

    with open_container(file, "a video") as container:
        yield FfmpegVideo(file, container)


def shown_at(video: OpenVideo, slots: Sequence[int]) -> list[int]:
    """The frames to take for indices that were picked as if the frame rate were constant.

    Each is the frame on show in the middle of its slot. Where that would repeat one, its neighbours stand in.
    """
    count = len(video.times)
    indices = [bisect_right(video.times, (slot + 0.5) * video.duration / count) - 1 for slot in slots]
    for at in range(len(indices)):
        earliest = indices[at - 1] + 1 if at else 0
        indices[at] = min(max(indices[at], earliest), count - len(indices) + at)
    return indices


def check_sampled(count: int, height: int, width: int, way_out: str) -> None:
    if count * height * width > MAX_SAMPLED_PIXELS:
        limit = f"the limit of {MAX_SAMPLED_PIXELS // 10**6} megapixels in all"
        raise MediaError(f"{count} frames of {width}x{height} are past {limit}; {way_out}")


def load_video(source: VideoSource, frames: int = 32) -> Video:
    """At most `frames` frames, spread evenly over the video's time.

    Args:
        source: A path, bytes, a file object or (frames, frames_per_second).
        frames: The most to take.

    Raises:
        MediaError: If it cannot be read, or is past a limit.
    """
    with blaming(name_of(source := source_in(source))), open_video(source) as video:
        if frames < 1:
            raise MediaError(f"cannot take {frames} frames")
        indices = shown_at(video, evenly(frames, len(video.times)))
        check_sampled(len(indices), *video.size, "ask for fewer")
        pixels = np.empty((len(indices), *video.size, 3), np.uint8)
        for slot, frame in zip(pixels, video.read(indices), strict=True):
            slot[...] = rgb(frame)
        return Video(pixels, tuple(video.times[index] for index in indices), video.duration)
