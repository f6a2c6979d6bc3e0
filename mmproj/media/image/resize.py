"""Carrying out views, with the very pixels that transformers' torchvision processors give."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mmproj.media.image.pixels import Pixels, check_size, dense, rgb
from mmproj.spec.geometry import View

Resizer = Callable[[Tensor, tuple[int, int], str], Tensor]

_TORCH_HAS_LANCZOS = torch.__version__ >= "2.12"


def _steps(view: View) -> list[View]:
    """A view and all that it comes from, back to the picture."""
    return [view, *_steps(view.source)] if view.source else [view]


def check_view(view: View) -> None:
    """A thin picture can grow huge on its way to a small crop."""
    for step in _steps(view):
        check_size(step.height, step.width, "this model would resize it to")


def source_size(views: Sequence[View]) -> tuple[int, int]:
    """The size at which to draw a picture that has none of its own: that to which these views first resize it."""
    firsts = [_steps(view)[-2:][0] for view in views]
    if all(first.filter for first in firsts):
        return max(first.height for first in firsts), max(first.width for first in firsts)
    return _steps(views[0])[-1].size


def render(pixels: Pixels, views: Sequence[View], on_device: Resizer | None = None) -> Callable[[], list[Tensor]]:
    """A function that gives each view as uint8 [pixels, 3]. A step that views share is done once.

    The host does its work now. A device's is left to the function, so that it joins the queue of the thread that
    runs the graph. A picture that only shrinks, and by much, is quicker to resize here than to send.
    """
    largest = max(math.prod(step.size) for view in views for step in _steps(view)[:-1] or [view])
    if on_device is not None and math.prod(pixels.shape[:2]) <= 2 * largest:
        whole = torch.from_numpy(dense(pixels))
        return lambda: [each[..., :3].reshape(-1, 3) for each in _all_rendered(whole, views, on_device)]
    rendered = [torch.from_numpy(rgb(each)).view(-1, 3) for each in _all_rendered(pixels, views, _resized)]
    return lambda: rendered


def _all_rendered(pixels: Any, views: Sequence[View], resize: Callable[..., Any]) -> list[Any]:
    done: dict[View, Any] = {}
    return [_rendered(pixels, view, done, resize) for view in views]


def _rendered(pixels: Any, view: View, done: dict[View, Any], resize: Callable[..., Any]) -> Any:
    if view.source is not None and view not in done:
        source, (top, left) = _rendered(pixels, view.source, done, resize), view.corner
        if view.filter:
            done[view] = source if source.shape[:2] == view.size else resize(source, view.size, view.filter)
        elif view.fill and isinstance(source, Tensor):
            done[view] = _padded(source, view)
        elif view.fill:
            done[view] = _padded(torch.from_numpy(rgb(source)), view).numpy()
        else:
            done[view] = source[top : top + view.height, left : left + view.width]
    return done.get(view, pixels)


def _padded(pixels: Tensor, view: View) -> Tensor:
    source, (top, left) = pixels[..., :3], view.corner
    canvas = source.new_tensor(view.fill).repeat(*view.size, 1)
    canvas[top : top + source.shape[0], left : left + source.shape[1]] = source
    return canvas


def _resized(pixels: Pixels, size: tuple[int, int], filter: str) -> Pixels:
    """A photo that is stored on its side is stood up once it is small. At full size that takes as long as decoding."""
    is_on_its_side = abs(pixels.strides[0]) < abs(pixels.strides[1])
    if not is_on_its_side or 2 * math.prod(size) > math.prod(pixels.shape[:2]):
        return _interpolated(pixels, size, filter)
    # Each pass rounds to bytes, so they must keep their order: first the one along the upright rows.
    narrowed = _interpolated(pixels.swapaxes(0, 1), (size[1], len(pixels)), filter)
    return dense(_interpolated(narrowed, (size[1], size[0]), filter).swapaxes(0, 1))


def _interpolated(pixels: Pixels, size: tuple[int, int], filter: str) -> Pixels:
    if filter == "lanczos" and not _TORCH_HAS_LANCZOS:
        return np.array(Image.fromarray(rgb(pixels)).resize(size[::-1], Image.Resampling.LANCZOS))
    # uint8 with the channels last takes torch's vectorised path.
    batch = torch.from_numpy(dense(pixels))[None].permute(0, 3, 1, 2)
    return F.interpolate(batch, size, mode=filter, antialias=True)[0].permute(1, 2, 0).contiguous().numpy()
