"""Carrying out views, with the very pixels that transformers' torchvision processors give."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mmproj.geometry import View
from mmproj.media.filters import resized_by_products
from mmproj.media.pixels import Pixels, check_size, rgb

Upload = Callable[[Tensor], Tensor]

_TORCH_HAS_LANCZOS = torch.__version__ >= "2.12"


def check_view(view: View | None) -> None:
    """A thin picture can grow huge on its way to a small crop."""
    while view is not None:
        check_size(view.height, view.width, "this model would resize it to")
        view = view.source


def render(pixels: Pixels, views: Sequence[View], upload: Upload | None = None) -> list[Tensor]:
    """Each view as uint8 [pixels, 3]. A step that views share is done once. With `upload`, all is done on a device."""
    done: dict[View, Any] = {}
    if upload is None:
        return [torch.from_numpy(rgb(_rendered(pixels, view, done, _resized))).view(-1, 3) for view in views]
    whole = upload(torch.from_numpy(np.ascontiguousarray(pixels)))
    return [_rendered(whole, view, done, resized_by_products)[..., :3].reshape(-1, 3) for view in views]


def _rendered(pixels: Any, view: View, done: dict[View, Any], resize: Callable[..., Any]) -> Any:
    if view.source is not None and view not in done:
        source, (top, left) = _rendered(pixels, view.source, done, resize), view.corner
        crop = source[top : top + view.height, left : left + view.width]
        done[view] = resize(source, view.size, view.filter) if view.filter else crop
    return done.get(view, pixels)


def _resized(pixels: Pixels, size: tuple[int, int], filter: str) -> Pixels:
    if filter == "lanczos" and not _TORCH_HAS_LANCZOS:
        return np.array(Image.fromarray(rgb(pixels)).resize(size[::-1], Image.Resampling.LANCZOS))
    # uint8 with the channels last takes torch's vectorised path.
    batch = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    return F.interpolate(batch, size, mode=filter, antialias=True)[0].permute(1, 2, 0).numpy()
