"""Rules for a picture's size that several families share. They compute in floats, to round as their makers do."""

import math
from collections.abc import Callable, Iterable

from mmproj.builders.layers.patches import resize_filter
from mmproj.errors import MediaError
from mmproj.spec.config import Settings
from mmproj.spec.geometry import Cut, Cutter, Sizing, View, rule

MOST_TILES = 256

Pair = tuple[int, int]
Tilings = Iterable[Pair]
Fit = Callable[[View, Pair, int], View]
"""Resizes a picture as if it had the given sides, so that a count of such frames have an area within bounds."""


def within_area(
    sides: tuple[int, int], token: int, least: int, most: int, frames: int = 1, fewest: int = 0
) -> tuple[int, int]:
    """The nearest sides in whole tokens, scaled if need be, so that the frames hold from `least` to `most` pixels.

    Before that is judged, a side is rounded to no less than `fewest` tokens.
    """
    area, (rows, columns) = frames * math.prod(sides), (max(round(side / token), fewest) for side in sides)
    if frames * rows * columns * token**2 > most:
        rows, columns = (max(math.floor(side / math.sqrt(area / most) / token), 1) for side in sides)
    elif frames * rows * columns * token**2 < least:
        rows, columns = (math.ceil(side * math.sqrt(least / area) / token) for side in sides)
    return rows * token, columns * token


def area_fitter(settings: Settings, token: int, least: int, most: int) -> tuple[Fit, Sizing]:
    """`within_area` with a processor's bounds, of which `least` and `most` are the defaults."""
    size, filter = settings.section("size"), resize_filter(settings, 3)
    least = settings.positive("min_pixels", size.positive("shortest_edge", size.positive("min_pixels", least)))
    most = settings.positive("max_pixels", size.positive("longest_edge", size.positive("max_pixels", most)))
    if least > most:
        raise settings.refusal("max_pixels", f"it is below min_pixels, which is {least}")

    def fit(picture: View, sides: tuple[int, int], frames: int) -> View:
        if max(sides) / min(sides) > 200:
            raise MediaError("its sides differ by more than this model's limit of 200 to 1; crop or pad it")
        return picture.resize(*within_area(sides, token, least, most, frames), filter)

    return fit, {"min_pixels": least, "max_pixels": most, "filter": filter}


def tilings(least: int, most: int) -> list[Pair]:
    """Each count of columns and of rows that makes from `least` to `most` tiles."""
    counts = range(1, most + 1)
    return [(columns, rows) for columns in counts for rows in counts if least <= columns * rows <= most]


def closest_tiling(picture: View, tile: int, choices: Tilings) -> Pair:
    """The rows and columns, of some `tilings`, whose shape is closest to the picture's.

    Of several that are equally close, it is the largest that the picture fills by more than half.
    """
    shapes = sorted(choices, key=math.prod)
    misses = [abs(picture.width / picture.height - columns / rows) for columns, rows in shapes]
    best = min(misses)
    first, *ties = (shape for shape, miss in zip(shapes, misses, strict=True) if miss == best)
    columns, rows = [first, *(each for each in ties if 2 * math.prod(picture.size) > math.prod(each) * tile**2)][-1]
    return rows, columns


def tiler(
    settings: Settings,
    tile: int,
    splits: bool,
    least: int,
    most: int,
    choose: Callable[[View, Tilings], Pair],
    name: str,
) -> Cutter:
    """Stretches a picture over the rows and columns of tiles that `choose` gives, and then over one tile.

    `name` is that of the rule.
    """
    settings.section("size").require(height=tile, width=tile)
    if not least <= most <= MOST_TILES:
        raise settings.refusal("max_patches", f"it must be from {least} to {MOST_TILES}")
    if not splits and (idle := settings.options & {"min_patches", "max_patches"}):
        raise settings.refusal(min(idle), "it has no effect with crop_to_patches=False")
    choices, filter = tilings(least, most) if splits else [(1, 1)], resize_filter(settings, 3)

    def cut(picture: View) -> Cut:
        whole, (rows, columns) = picture.resize(tile, tile, filter), choose(picture, choices)
        if rows * columns == 1:
            return Cut({"whole": [whole]})
        tiles = picture.resize(rows * tile, columns * tile, filter).tiles(tile)
        return Cut({"tile": tiles, "whole": [whole]}, (rows, columns))

    sizing = {"crop_to_patches": splits, "min_patches": least, "max_patches": most, "filter": filter}
    return Cutter(cut, sizing, rule(name, side=tile, tilings=choices))


def frame_rate(frames: int, duration: float) -> float:
    """Rounded, since the last digit of 30.000000000000004 would move frames."""
    return round(frames / duration, 10)
