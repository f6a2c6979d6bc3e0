"""Filling a batch of pictures up to one of a bounded set of sizes, so that a CUDA graph can be used again."""

import math
from collections.abc import Callable, Sequence

from mmproj.errors import MediaError
from mmproj.hir import Size


def bucket(count: int) -> int:
    """The next number with at most four significant bits: eight to each doubling, so an eighth is wasted at most."""
    step = 1 << max(count.bit_length() - 4, 0)
    return -(-count // step) * step


def fillers(sizes: Sequence[Size], pixels_of: Callable[[Size], int]) -> list[Size]:
    """Dummy pictures that bring the total to a bucket: one strip, or copies of a tower's only size.

    The graph's own guards, which `pixels_of` runs, say what it takes.
    """

    def fits(size: Size) -> bool:
        try:
            return bool(pixels_of(size))
        except MediaError:
            return False

    common = math.gcd(*(side for size in sizes for side in size))
    side = next(side for side in range(1, common + 1) if common % side == 0 and fits((side, side)))
    units = sum(map(pixels_of, sizes)) // pixels_of((side, side))
    if not (gap := bucket(units) - units):
        return []
    return [(side, side * gap)] if fits((side, side * gap)) else [(side, side)] * gap
