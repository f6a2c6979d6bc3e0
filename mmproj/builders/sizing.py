"""Rules for a picture's size that several families share. They compute in floats, to round as their makers do."""

import math
from itertools import product

from mmproj.spec.geometry import View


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


def closest_tiling(picture: View, tile: int, least: int, most: int) -> tuple[int, int]:
    """The rows and columns, of `least` to `most` tiles, whose shape is closest to the picture's.

    Of several that are equally close, it is the largest that the picture fills by more than half.
    """
    shapes = sorted(
        {pair for pair in product(range(1, most + 1), repeat=2) if least <= math.prod(pair) <= most}, key=math.prod
    )
    misses = [abs(picture.width / picture.height - columns / rows) for columns, rows in shapes]
    best = min(misses)
    first, *ties = (shape for shape, miss in zip(shapes, misses, strict=True) if miss == best)
    columns, rows = [first, *(each for each in ties if 2 * math.prod(picture.size) > math.prod(each) * tile**2)][-1]
    return rows, columns
