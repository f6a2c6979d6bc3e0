"""Resizing as two matrix products, which any device can do with the model's own filter.

torch has no Lanczos on a GPU, and bicubic in its place moves an embedding by several per cent.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _cubic(x: Tensor) -> Tensor:
    """Keys' kernel with a = -1/2."""
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# Each filter's radius, and its weight at a distance.
_FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: torch.sinc(x) * torch.sinc(x / 3)),
}


def _matrix(before: int, after: int, filter: str, device: torch.device) -> Tensor:
    """[before, after]. When shrinking, the filter widens so that every pixel counts."""
    radius, weigh = _FILTERS[filter]
    old, new = (torch.arange(count, dtype=torch.float32, device=device) + 0.5 for count in (before, after))
    distance = (old[:, None] - new * (before / after)).abs() / max(before / after, 1)
    weights = torch.where(distance < radius, weigh(distance), 0)
    return weights / weights.sum(0)


def resized_by_products(pixels: Tensor, size: tuple[int, int], filter: str) -> Tensor:
    """uint8 [height, width, channels]. Like the CPU's resize, it does the width first and rounds after each pass."""
    x = pixels[..., :3].permute(2, 0, 1).float()
    for after in size[::-1]:
        if after != x.shape[-1]:
            x = (x @ _matrix(x.shape[-1], after, filter, x.device)).add_(0.5).floor_().clamp_(0, 255)
        x = x.mT
    return x.permute(1, 2, 0).to(torch.uint8)
