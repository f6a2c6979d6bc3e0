"""Resampling a grid of rows, such as a table of positions or a picture's tokens."""

import math
from collections.abc import Callable

import numpy as np
import torch

from mmproj.builders.layers.patches import Patches
from mmproj.hir import Node, ops

Taps = list[tuple[Node, Node]]
"""Along one axis: the old places that each new one draws on, and the share of each."""


def neighbours(place: Node, count: Node, old_count: Node, align_corners: bool = False) -> Taps:
    """The two old places around each of `count` new ones, as torch's bilinear interpolation finds them."""
    if align_corners:
        scaled, steps = place * (old_count - 1), ops.clamp(count - 1, low=1)
    else:
        scaled, steps = ops.clamp((2 * place + 1) * old_count - count, low=0), 2 * count
    share = (scaled % steps).to(torch.float32) / steps.to(torch.float32)
    return [(scaled // steps, 1 - share), (ops.clamp(scaled // steps + 1, high=old_count - 1), share)]


def fading(place: Node, count: Node, old_count: Node) -> Taps:
    """The `neighbours`, where zeros lie around the old grid."""
    centre = ((2 * place + 1) * old_count).to(torch.float32) / (2 * count).to(torch.float32)
    inside = ops.clamp(ops.clamp(centre, high=old_count.to(torch.float32) - centre) + 0.5, high=1)
    return [(old_place, share * inside) for old_place, share in neighbours(place, count, old_count)]


def cubic(place: Node, count: Node, old_count: Node) -> Taps:
    """The four old places around each new one, as torch's bicubic interpolation finds them."""
    # One more old step keeps this positive.
    scaled, steps = (2 * place + 1) * old_count + count, 2 * count
    past = (scaled % steps).to(torch.float32) / steps.to(torch.float32)
    left = 1 - past
    shares = [
        -0.75 * past * left * left,
        *((1.25 * d - 2.25) * d * d + 1 for d in (past, left)),
        -0.75 * left * past * past,
    ]
    places = (ops.clamp(ops.clamp(scaled // steps + by, low=0), high=old_count - 1) for by in range(-2, 2))
    return list(zip(places, shares, strict=True))


def blended(x: Node, rows: Taps, columns: Taps, index: Callable[[Node, Node], Node]) -> Node:
    """The weighted sum of some rows of x. `index` says where in x a place of the old grid lies."""
    first, *others = (
        ops.take(x, index(row, column)) * (row_share * column_share).reshape(-1, 1)
        for row, row_share in rows
        for column, column_share in columns
    )
    return sum(others, first)


def stretched(table: Node, patches: Patches, taps: Callable[[Node, Node, Node], Taps]) -> Node:
    """A square table of positions, stretched over each picture and sampled at its patches."""
    side = math.isqrt(table.extent(0))
    rows, columns = (
        taps(place, patches.each(count), ops.ones(place) * side)
        for place, count in (patches.within_frames(), (patches.x, patches.columns))
    )
    return blended(table, rows, columns, lambda row, column: row * side + column)


def slot_edges(slots: int) -> np.ndarray:
    """Where each of equal slots from 0 to 1 begins, but the first. They are rounded as torch rounds them."""
    return torch.arange(1 / slots, 1.0, 1 / slots, dtype=torch.float32, device="cpu").numpy()


def tent(place: Node, count: Node, old_count: int) -> Node:
    """[places, old_count]: the shares of antialiased bilinear interpolation, whose reach grows as it shrinks."""
    place, count = (each.to(torch.float32).reshape(-1, 1) for each in (place, count))
    step, old_centres = old_count / count, ops.arange(old_count).to(torch.float32) + 0.5
    distance = (old_centres - (place + 0.5) * step) / ops.clamp(step, low=1)
    shares = ops.clamp(ops.clamp(1 - distance, high=1 + distance), low=0)
    return shares / ops.reduce(shares, 1, "sum").reshape(-1, 1)


def weighted(table: Node, rows: Node, columns: Node) -> Node:
    """A table in raster order, summed with a share for each of its rows and for each of its columns."""
    shares = rows.reshape(-1, rows.width, 1) * columns.reshape(-1, 1, columns.width)
    return ops.matmul(shares.reshape(-1, table.extent(0)), table)
