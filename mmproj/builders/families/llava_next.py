"""LLaVA-NeXT: a thumbnail, then the picture padded to a grid of tiles, whose tokens are read as lines of text are."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from mmproj.builders.builder import Builder
from mmproj.builders.families.llava import CLIP, SIGLIP, Tapped
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers.patches import resize_filter
from mmproj.builders.layers.resampling import blended, neighbours
from mmproj.builders.towers.vit import SPELLINGS, Vit
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.geometry import Cut, Cutter, Rule, View, rule
from mmproj.spec.handoff import Handoff

Sides = tuple[int, int]


class Arrangement(NamedTuple):
    """How the tiles' tokens become lines. With none, the thumbnail is followed by one empty line."""

    tiles_across: int = 1
    top: int = 0
    left: int = 0
    height: int = 1
    width: int = 1
    """These four are the tokens that show the picture, and not its padding."""
    lines: int = 1
    line: int = 0
    """The count and the length of the lines that those are resampled to."""


class AnyResolution(NamedTuple):
    """`most` is how many tiles' worth of tokens a picture keeps, if that is limited."""

    config: Config
    vit: Vit
    canvases: Sequence[Sides]
    most: int | None = None

    @staticmethod
    def read(config: Config, vit: Vit, canvases: tuple[Sides, ...], most: int | None = None) -> "AnyResolution":
        key = "image_grid_pinpoints"
        canvases = config.model.get(key, canvases)
        if not canvases or any(len(each) != 2 or min(each) < 1 or math.gcd(*each) % vit.image for each in canvases):
            raise config.model.refusal(key, f"each must be a height and a width in whole tiles of {vit.image} pixels")
        config.image.require(image_grid_pinpoints=canvases)
        return AnyResolution(config, vit, canvases, most)

    def stretcher(self, settings: Settings) -> tuple[Callable[[View], View], str]:
        """What makes one tile of a whole picture, and the filter for it."""
        tile, covered, filter = self.vit.image, self.vit.side * self.vit.patch, resize_filter(settings, 3)
        for key in ("size", "crop_size"):
            settings.section(key).require(height=tile, width=tile, shortest_edge=tile, longest_edge=None)
        return lambda picture: picture.resize(tile, tile, filter).crop(0, 0, covered, covered), filter

    def cutter(self) -> Cutter:
        tile, (thumbnail, filter) = self.vit.image, self.stretcher(self.config.image)

        def cut(picture: View) -> Cut:
            height, width = canvas = max(self.canvases, key=partial(_merit, picture))
            scale = min(height / picture.height, width / picture.width)
            sides = min(math.ceil(picture.height * scale), height), min(math.ceil(picture.width * scale), width)
            tiles = picture.resize(*sides, filter).pad(*canvas).tiles(tile, self.vit.side * self.vit.patch)
            grid = height // tile, width // tile
            return Cut({"whole": [thumbnail(picture)], "tile": tiles}, grid, self._arrangement(picture, *grid))

        sizing = {"canvases": list(map(list, self.canvases)), "most_tiles": self.most, "filter": filter}
        return Cutter(cut, sizing, self.rule("any_resolution", across=self.vit.side))

    def rule(self, name: str, **numbers: Any) -> Rule:
        """One that makes tiles of this tower's size."""
        return rule(name, side=self.vit.image, kept=self.vit.side * self.vit.patch, **numbers)

    def _arrangement(self, picture: View, rows: int, columns: int) -> Arrangement:
        height, width, top, left = rows * self.vit.side, columns * self.vit.side, 0, 0
        if picture.width / picture.height > width / height:
            top = (height - int(round(picture.height * (width / picture.width), 7))) // 2
        else:
            left = (width - int(round(picture.width * (height / picture.height), 7))) // 2
        lines, line = height, width = height - 2 * top, width - 2 * left
        if self.most and (excess := math.sqrt(height * width / (self.most * self.vit.side**2))) > 1.1:
            lines, line = int(height // excess), int(width // excess)
        return Arrangement(columns, top, left, height, width, lines, line)


def in_lines(g: Builder, side: int, channels: int, resampled: bool = False) -> Node:
    """The thumbnail's tokens, then the lines, each ended by a learned row. A piece is `side` tokens a side."""
    area = side**2
    x, numbers = g.rows(channels, len(Arrangement._fields))
    lengths = area + numbers[-2] * (numbers[-1] + 1)
    first, across, top, left, height, width, lines, line = (
        ops.spread(each, lengths) for each in (ops.starts(x.lengths), *numbers)
    )
    place = ops.positions(lengths)
    # Conditions are 1 or 0 for each token of the result, so that multiplying by one chooses.
    is_in_line = ops.clamp(place + 1 - area, 0, 1)
    row, column = is_in_line * (place - area) // (line + 1), is_in_line * (place - area) % (line + 1)
    ends_line = is_in_line * ops.clamp(column + 1 - line, low=0)
    is_in_tile = is_in_line - ends_line

    def index(y: Node, x: Node) -> Node:
        y, x = y + top, x + left
        in_tiles = (1 + y // side * across + x // side) * area + y % side * side + x % side
        return first + is_in_tile * in_tiles + (1 - is_in_line) * place

    if resampled:
        rows = neighbours(row, ops.clamp(lines, low=1), height)
        x = blended(x, rows, neighbours(column, ops.clamp(line, low=1), width), index)
    else:
        x = ops.take(x, index(row, column))
    return with_newlines(g, x, ends_line)


def _merit(picture: View, canvas: Sides) -> tuple[int, int]:
    """The best canvas keeps the most of the picture's pixels, and is then the smallest."""
    scale = min(canvas[0] / picture.height, canvas[1] / picture.width)
    return min(int(picture.height * scale) * int(picture.width * scale), math.prod(picture.size)), -math.prod(canvas)


def with_newlines(g: Builder, x: Node, is_newline: Node) -> Node:
    """The learned row wherever `is_newline` is 1."""
    share = is_newline.to(torch.float32).reshape(-1, 1)
    return x * (1 - share) + share * g.weights("image_newline")(x.width)


_CANVASES = (336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008)
_tower = partial(Tapped.read, kinds=[CLIP, SIGLIP], layer=-2, strategy="default")


def cutter(config: Config) -> Cutter:
    return AnyResolution.read(config, _tower(config).vit, _CANVASES).cutter()


def vision(config: Config, g: Builder) -> Node:
    x, patches = _tower(config).tokens(g, config.image, lm_width(config, 4096))
    return g.tokens(x, patches.grid)


def join(config: Config, g: Builder) -> Node:
    return in_lines(g, _tower(config).vit.side, lm_width(config, 4096))


def dialect(config: Config, spell: Speller) -> Dialect:
    return Dialect({"image": Placeholder(token_id(config, "image", 32_000))}, Handoff())


FAMILY = Family(
    ("llava_next",),
    image=Encoder(vision, cutter, "vision_config", join=join),
    dialect=dialect,
    spellings=SPELLINGS,
)
