"""From packed pictures to rows of patches, in an order that makes merging neighbours a reshape."""

import numpy as np
import torch

from mmproj.builders.builder import Builder
from mmproj.builders.layers.common import Tables, ceil_div
from mmproj.hir import Node, ops
from mmproj.spec.config import Settings

Colour = tuple[float, ...]

HALF = (0.5, 0.5, 0.5)
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Patches:
    """Declares a graph's pictures, and lays out their patches.

    The patches of a `merge` x `merge` block are adjacent. Blocks come in raster order, or with `window`, one
    square of that many blocks a side after another. An item is `frames` pictures of one size. With `stacked`
    they lie one below another as one picture, and `counts` says how many each item has.
    """

    def __init__(
        self, g: Builder, side: int, merge: int = 1, frames: int = 1, window: int | None = None, stacked: bool = False
    ) -> None:
        self.g, self.side, self.merge, self.frames, self.window = g, side, merge, frames, window
        self.stacked = stacked
        height, width, *counts = g.declare_sizes(2 + stacked)
        self.counts, sides = (
            counts[0] if stacked else ops.ones(height),
            ops.narrow(g.sizes, 1, 0, 2) if stacked else g.sizes,
        )
        block = side * merge
        self._guards = (
            g.guard(sides >= block, f"each side must be at least {block} pixels"),
            g.guard(ops.eq(sides % block, 0), f"each side must be a multiple of {block} pixels"),
        )
        self._rows, self._columns = height // block, width // block
        self._blocks = self._rows * self._columns
        self.rows, self.columns = self._rows * merge, self._columns * merge
        self.grid, self.block_grid = grid_of(self.rows, self.columns), grid_of(self._rows, self._columns)
        self.lengths = self._blocks * merge**2
        g.depends_on(patch=side, merge=merge, frames=frames)
        row, column = self._block_places()
        inner = ops.arange(merge**2)
        self.y = (row.reshape(-1, 1) * merge + inner // merge).reshape(-1)
        self.x = (column.reshape(-1, 1) * merge + inner % merge).reshape(-1)

    def _block_places(self) -> tuple[Node, Node]:
        number = ops.positions(self._blocks)
        rows, columns = ops.spread(self._rows, self._blocks), ops.spread(self._columns, self._blocks)
        if (window := self.window) is None:
            return number // columns, number % columns
        top, in_band = number // (columns * window) * window, number % (columns * window)
        area = ops.clamp(rows - top, high=window) * window
        left, in_window = in_band // area * window, in_band % area
        across = ops.clamp(columns - left, high=window)
        return top + in_window // across, left + in_window % across

    def each(self, per_item: Node) -> Node:
        """An item's value at each of its patches."""
        return ops.spread(per_item, self.lengths)

    def within_frames(self) -> tuple[Node, Node]:
        """Each patch's row within its frame, and for each item the rows of a frame."""
        rows = self.rows // self.counts if self.stacked else self.rows
        return self.y % self.each(rows) if self.stacked else self.y, rows

    def pixels(self, settings: Settings, mean: Colour = HALF, std: Colour = HALF, normalize: bool = True) -> Node:
        """Normalised patches, each flattened as (frame, row, column, channel). The keywords are defaults."""
        scale = np.full(3, settings.positive("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0)
        shift = np.zeros(3)
        if settings.get("do_normalize", normalize):
            deviation = per_channel(settings, "image_std", std)
            scale, shift = scale / deviation, per_channel(settings, "image_mean", mean) / deviation
        # Files write the same constants with more or fewer digits.
        self.g.depends_on(pixel_scale=_rounded(scale), pixel_shift=_rounded(shift))
        repeats = self.frames * self.side**2
        x = self.levels().to(torch.float32) * self.g.constant("pixel_scale", np.tile(scale, repeats))
        return x - self.g.constant("pixel_shift", np.tile(shift, repeats)) if shift.any() else x

    def levels(self) -> Node:
        """The patches as they are given, in uint8."""
        # One line of a patch is contiguous in its picture, so a single lookup of lines cuts every picture.
        side, lines_per_patch = self.side, self.frames * self.side
        pixels = ops.media("pixels", self.lengths * (lines_per_patch * side), torch.uint8, (3,))
        columns = self.each(self.columns)
        first = self.each(ops.starts(self.lengths)) * lines_per_patch + self.y * side * columns + self.x
        line = ops.arange(lines_per_patch)
        index = first.reshape(-1, 1) + columns.reshape(-1, 1) * (line % side)
        if self.frames > 1:
            index = index + self.each(self.lengths).reshape(-1, 1) * (line // side * side)
        return (
            ops.take(pixels.reshape(-1, side * 3), index).after(*self._guards).reshape(-1, lines_per_patch * side * 3)
        )

    def lookup(self, table: Node, place: Node) -> Node:
        """The rows of a table of positions along one axis, for `x` or `y`."""
        limit = table.extent(0) * self.side
        fits = self.g.guard(self.g.sizes <= limit, f"its position table reaches to {limit} pixels")
        return ops.take(table, place).after(fits)

    def fixed(self, size: int) -> Node:
        """The guard of a tower that takes one size."""
        return self.g.guard(ops.eq(self.g.sizes, size), f"it takes tiles of {size}x{size} pixels")

    def rotary(
        self,
        places: tuple[Node, Node],
        angles: int,
        theta: float,
        groups: int = 1,
        stagger: float = 0,
        alternating: bool = False,
    ) -> Tables:
        """With `angles` angles for each of the two axes, which follow one another unless they are `alternating`.

        The second axis turns `stagger` steps more slowly than the first.
        """
        parts = [
            place.to(torch.float32).reshape(-1, 1) * self.g.constant("rotary_rates", theta ** -(steps / angles))
            for place, steps in zip(places, (np.arange(angles), np.arange(angles) + stagger), strict=True)
        ]
        turns = (
            ops.concat(2, *(part.reshape(-1, angles, 1) for part in parts)) if alternating else ops.concat(1, *parts)
        )
        turns = turns.reshape(-1, groups, 2 * angles // groups)
        return ops.cos(turns), ops.sin(turns)

    def windows(self, window: int) -> Node:
        """The count of patches in each window."""
        across = ceil_div(self._columns, window)
        counts = ceil_div(self._rows, window) * across
        number = ops.positions(counts)
        rows, columns, across = (ops.spread(per_item, counts) for per_item in (self._rows, self._columns, across))
        height = ops.clamp(rows - number // across * window, high=window)
        return height * ops.clamp(columns - number % across * window, high=window) * self.merge**2

    def in_picture_order(self, x: Node) -> Node:
        """A value of one row per patch, or per block, in raster order."""
        if x.shape[0] == self.y.shape[0]:
            lengths, columns, (row, column) = self.lengths, self.columns, (self.y, self.x)
        else:
            lengths, columns, (row, column) = self._blocks, self._columns, self._block_places()
        return in_raster_order(x, lengths, columns, row, column)


def in_raster_order(x: Node, lengths: Node, columns: Node, row: Node, column: Node) -> Node:
    """From each item's count of rows and its width, and the place of each row of x in its item."""
    place = ops.spread(ops.starts(lengths), lengths) + row * ops.spread(columns, lengths) + column
    return ops.take(x, ops.argsort(place))


def grid_of(rows: Node, columns: Node) -> Node:
    """[pieces, 2], as a builder declares a grid."""
    return ops.concat(1, rows.reshape(-1, 1), columns.reshape(-1, 1))


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def per_channel(settings: Settings, key: str, default: Colour) -> np.ndarray:
    """A setting that has a number for each of red, green and blue."""
    if len(values := settings.get(key, default)) != 3:
        raise settings.refusal(key, "it needs one number for each of red, green and blue")
    return np.array(values)


def resize_filter(settings: Settings, default: int) -> str:
    """The filter that a processor names by Pillow's number for it."""
    settings.require(do_resize=True)
    return settings.choice("resample", default, {1: "lanczos", 2: "bilinear", 3: "bicubic"})
