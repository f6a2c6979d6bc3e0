"""Resizing on the device, to the very pixels that torch gives on a CPU: its filters, in its fixed-point sums."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mmproj.runtime.cuda.rows import COMPILER_OPTIONS
from mmproj.runtime.proofs import Noise

Array = NDArray[Any]

_BLOCK = 1024


def _cubic(x: Array) -> Array:
    """Keys' kernel with a = -1/2."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# Each filter's radius, and its weight at a distance.
_FILTERS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


@lru_cache(maxsize=256)
def _table(before: int, after: int, filter: str) -> tuple[Tensor, int]:
    """For each new pixel, the first old one that counts and the weights from there on. Then their fraction bits."""
    radius, weigh = _FILTERS[filter]
    widening = max(before / after, 1)  # when shrinking, the filter widens so that every pixel counts
    centres = (np.arange(after)[:, None] + 0.5) * (before / after)
    first = np.maximum((centres - radius * widening + 0.5).astype(np.int64), 0)
    old = first + np.arange(math.ceil(radius * widening) * 2 + 1)
    distance = np.abs(old - centres + 0.5) / widening
    weights = np.where((distance < radius) & (old < before), weigh(distance), 0)
    weights /= weights.sum(1, keepdims=True)
    bits = next(bits for bits in range(22, 0, -1) if int(weights.max() * 2**bits + 0.5) < 2**15)
    whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    return torch.from_numpy(np.hstack([first, whole]).astype(np.int32)), bits


def resized(upload: Callable[[Tensor], Tensor], pixels: Tensor, size: tuple[int, int], filter: str) -> Tensor:
    """From uint8 [height, width, 3 or 4] to [*size, 3]. The width goes first, and each pass is rounded."""
    from mmproj.runtime.cuda import programs

    pixels = upload(pixels)
    for axis in (1, 0):
        if size[axis] != pixels.shape[axis]:
            table, bits = _table(pixels.shape[axis], size[axis], filter)
            out = pixels.new_empty((len(pixels) if axis else size[0], size[1], 3))
            layout = out.numel(), size[1], *pixels.stride()[:2], table.shape[1] - 1, bits, axis == 0, _BLOCK
            programs.resample[(-(-out.numel() // _BLOCK),)](pixels, upload(table), out, *layout, **COMPILER_OPTIONS)
            pixels = out
    return pixels


def trial(upload: Callable[[Tensor], Tensor], noise: Noise) -> tuple[Tensor, Tensor]:
    pixels, size = (noise(23, 31, 3).cpu().abs() * 100).clamp(max=255).to(torch.uint8), (37, 13)
    expected = F.interpolate(pixels[None].permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
    return resized(upload, pixels, size, "bicubic"), expected[0].permute(1, 2, 0)
