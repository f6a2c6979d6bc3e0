"""How an item is cut into the pieces that a graph takes. Only sizes: builders state it, and `media` carries it out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class View:
    """A picture, or a resized or cropped view of one."""

    height: int
    width: int
    source: View | None = None
    filter: str | None = None
    """How the source is resized. None for a crop."""
    corner: tuple[int, int] = (0, 0)

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def resize(self, height: int, width: int, filter: str) -> View:
        return self if (height, width) == self.size else View(height, width, self, filter)

    def crop(self, top: int, left: int, height: int, width: int) -> View:
        size = min(height, self.height - top), min(width, self.width - left)
        return self if size == self.size else View(*size, self, corner=(top, left))


class Cut(NamedTuple):
    """The views of an image that are encoded, in the order of their tokens."""

    views: tuple[View, ...]
    tiles: tuple[int, int] = (0, 0)
    """The rows and columns of tiles, for a model that sees them besides the whole picture."""


Cutter = Callable[[View], Cut]


class Sampler(NamedTuple):
    """Which frames of a video are encoded, and how."""

    pick: Callable[[int, float], Sequence[int]]
    """From the count of frames and the duration, rising indices as if the frame rate were constant."""
    view: Callable[[View, int], View]
    """From a frame and the count of picked frames, the view of it."""
    group: int = 1
    """Frames to a piece. The last frame is repeated to fill the last piece."""


class Excerpt(NamedTuple):
    start: int
    stop: int
    size: tuple[int, ...]


class Windows(NamedTuple):
    """A clip is encoded in excerpts of `length` samples, so that memory does not grow with it."""

    rate: int
    length: int
    context: int = 0
    """Samples before an excerpt that its tokens depend on."""
    lookahead: int = 0

    def cut(self, samples: int) -> list[Excerpt]:
        """With context, an excerpt's size is its samples, and how many at its start and end are only context."""
        excerpts = []
        for first in range(0, samples, self.length):
            last = min(first + self.length, samples)
            start, stop = max(first - self.context, 0), min(last + self.lookahead, samples)
            size = (stop - start, first - start, stop - last) if self.context else (stop - start,)
            excerpts.append(Excerpt(start, stop, size))
        return excerpts
