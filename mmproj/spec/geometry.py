"""How an item is cut into the pieces that a graph takes. Only sizes: builders state it, and `media` carries it out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

PieceRole = Literal["whole", "tile", "frame"]
"""All of a picture; a part of one; or a frame of a video, or as many frames as the model takes together."""

Sizing = Mapping[str, Any]
"""The settings that a geometry follows, as they were resolved, and under their options' names where they have any.

Embeddings that differ in these belong in separate stores, but one model takes them all.
"""


Rule = Mapping[str, Any]
"""Which of the rules in docs/rules.md a function follows, and its numbers, for programs that cannot call it."""


def rule(name: str, **numbers: Any) -> Rule:
    return {"rule": name, **numbers}


@dataclass(frozen=True)
class View:
    """A picture, or a resized, cropped or padded view of one."""

    height: int
    width: int
    source: View | None = None
    filter: str | None = None
    """How the source is resized, if it is."""
    corner: tuple[int, int] = (0, 0)
    """Where a crop lies in its source, or the source within its padding."""
    fill: tuple[int, ...] | None = None
    """The colour of the padding, if there is any."""

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def resize(self, height: int, width: int, filter: str) -> View:
        return self if (height, width) == self.size else View(height, width, self, filter)

    def crop(self, top: int, left: int, height: int, width: int) -> View:
        size = min(height, self.height - top), min(width, self.width - left)
        return self if size == self.size else View(*size, self, corner=(top, left))

    def pad(self, height: int, width: int, fill: tuple[int, ...] = (0, 0, 0), centred: bool = True) -> View:
        """This view in the middle of a larger one, or else at its top left."""
        corner = ((height - self.height) // 2, (width - self.width) // 2) if centred else (0, 0)
        return self if (height, width) == self.size else View(height, width, self, corner=corner, fill=fill)

    def divided(self, rows: int, columns: int) -> list[View]:
        """That many equal parts, in raster order."""
        height, width = self.height // rows, self.width // columns
        return [self.crop(y * height, x * width, height, width) for y, x in product(range(rows), range(columns))]

    def tiles(self, side: int, kept: int | None = None) -> list[View]:
        """The squares that it divides into, in raster order. Of each, only `kept` pixels a side may be wanted."""
        corners = product(range(0, self.height, side), range(0, self.width, side))
        return [self.crop(top, left, kept or side, kept or side) for top, left in corners]


class Cut(NamedTuple):
    """What is encoded of a picture."""

    views: Mapping[PieceRole, Sequence[View]]
    """In the order of their tokens."""
    tiles: tuple[int, int] = (0, 0)
    """The rows and columns of tiles, for a model that sees them besides the whole picture."""
    arrangement: tuple[int, ...] = ()
    """What the family's join is told of this picture, if it has one."""

    @property
    def pieces(self) -> list[View]:
        return [view for alike in self.views.values() for view in alike]


class Cutter(NamedTuple):
    """How a picture is cut."""

    cut: Callable[[View], Cut]
    sizing: Sizing
    rule: Rule | None = None

    @staticmethod
    def whole(view: Callable[[View], View], sizing: Sizing, rule: Rule | None = None) -> Cutter:
        """For a model that sees one view of a picture."""
        return Cutter(lambda picture: Cut({"whole": [view(picture)]}), sizing, rule)


class Sampler(NamedTuple):
    """Which frames of a video are encoded, and how."""

    pick: Callable[[int, float], Sequence[int]]
    """From the count of frames and the duration, rising indices as if the frame rate were constant."""
    view: Callable[[View, int], View | Cut]
    """From a frame and the count of picked frames, the view of it, or its several views."""
    sizing: Sizing
    group: int = 1
    """Frames to a piece. The last frame is repeated to fill the last piece."""
    stacked: bool = False
    """No frame is repeated. A piece's frames lie one below another, and its size ends with their count."""
    rules: tuple[Rule, Rule] | None = None
    """Those of `pick` and of `view`."""

    def cut(self, count: int, frame: View) -> Cut:
        """What is encoded of one of `count` frames."""
        views = self.view(frame, count)
        return views if isinstance(views, Cut) else Cut({"frame": [views]})


def evenly(count: int, frames: int) -> list[int]:
    """The indices of `count` frames, or of all if there are fewer, at equal steps from the first."""
    return [number * frames // min(count, frames) for number in range(min(count, frames))]


class Excerpt(NamedTuple):
    """The samples of a clip that make one piece, and that piece's row of the sizes."""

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
    sizing: Sizing = MappingProxyType({})

    def cut(self, samples: int) -> list[Excerpt]:
        """With context, an excerpt's size is its samples, and how many at its start and end are only context."""
        excerpts = []
        for first in range(0, samples, self.length):
            last = min(first + self.length, samples)
            start, stop = max(first - self.context, 0), min(last + self.lookahead, samples)
            size = (stop - start, first - start, stop - last) if self.context else (stop - start,)
            excerpts.append(Excerpt(start, stop, size))
        return excerpts
