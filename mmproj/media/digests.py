"""Digests of media, for telling what has been encoded before."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mmproj.errors import MediaError
from mmproj.media.audio.reading import as_samples, check_rate
from mmproj.media.image.pixels import rgb
from mmproj.media.image.reading import read_image
from mmproj.media.kinds import kinds_of
from mmproj.media.parts import Page, TimeRange
from mmproj.media.source import is_file, opened
from mmproj.spec.config import Modality

HELD_BYTES = 64 << 20
"""A larger file is read twice instead of being held."""


def digested(source: Any, modality: Modality) -> tuple[str, Any]:
    """A digest of what would be decoded, and a source to decode that is that same content."""
    if is_file(source):
        return _of_file(source)
    if isinstance(source, Page):
        return _of_text(f"page {source.number} of {source.document.digest}"), source
    if isinstance(source, TimeRange):
        whole, content = digested(source.source, modality)
        return _of_text(f"{float(source.start)} to {float(source.end)} of {whole}"), replace(source, source=content)
    digest = hashlib.sha256(b"in memory")
    if modality == "image" or (pair := _as_pair(source)) is None:
        _add_picture(digest, source)
        return digest.hexdigest(), source
    values, rate = pair
    digest.update(f"{'tuple' if isinstance(source, Mapping) else type(source).__name__} of 2".encode())
    if modality == "audio":
        check_rate(rate)
        add_array(digest, as_samples(values))
    elif isinstance(values, Tensor) or (isinstance(values, np.ndarray) and not values.dtype.hasobject):
        add_array(digest, values)
    else:
        digest.update(f"list of {len(values)}".encode())
        for number in range(len(values)):
            _add_picture(digest, values[number])
    digest.update(f"<{rate!r}>".encode())
    return digest.hexdigest(), source


def snapshot(source: Any) -> Any:
    """The source as it is now, whatever its owner does with it next."""
    if isinstance(source, TimeRange):
        return (
            source if isinstance(source.source, str | os.PathLike) else replace(source, source=snapshot(source.source))
        )
    if isinstance(source, Image.Image):
        return rgb(read_image(source))
    if isinstance(source, Tensor):
        return source.detach().to("cpu", copy=True)
    if isinstance(source, np.ndarray):
        return source.copy()
    if is_file(source) and not isinstance(source, bytes):
        with opened(source) as file:
            return file.read()
    if (pair := _as_pair(source)) is None:
        return source
    values, rate = pair
    if kinds_of(source) == ["audio"]:
        return snapshot(as_samples(values)), rate
    return [snapshot(frame) for frame in values] if isinstance(values, list) else snapshot(values), rate


def _as_pair(source: Any) -> tuple[Any, Any] | None:
    if isinstance(source, Mapping) and {"array", "sampling_rate"} <= source.keys():
        return source["array"], source["sampling_rate"]
    return (source[0], source[1]) if isinstance(source, tuple) and len(source) == 2 else None


def _of_text(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()


def _of_file(source: Any) -> tuple[str, Any]:
    with opened(source) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size > HELD_BYTES and (file is source or (isinstance(source, str | os.PathLike) and os.path.isfile(source))):  # noqa: PTH113
            return hashlib.file_digest(file, "sha256").hexdigest(), source  # type: ignore[call-overload]
        content = file.read()
    return hashlib.sha256(content).hexdigest(), content


def _add_picture(digest: Any, picture: Any) -> None:
    if is_file(picture):
        digest.update(f"<{_of_file(picture)[0]}>".encode())
    else:
        add_array(digest, rgb(read_image(picture)) if isinstance(picture, Image.Image) else picture)


def add_array(digest: Any, value: Any) -> None:
    """It goes in after its dtype and shape, so that equal bytes in another form differ."""
    if isinstance(value, Tensor):
        digest.update(f"{value.dtype}{list(value.shape)}".encode())
        digest.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype.str}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
    else:
        raise MediaError(
            f"{type(value).__name__} is not media here: give a file, a PIL image, an array or a tensor of numbers, "
            "(samples, sample_rate) or (frames, frames_per_second)"
        )
