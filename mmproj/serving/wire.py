"""A source as the body of a request, and back. A file goes as it is; what is in memory goes as safetensors."""

import os
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from mmproj.errors import MediaError, ServiceError
from mmproj.media import TimeRange
from mmproj.media.audio.reading import read_audio
from mmproj.media.image.pixels import rgb
from mmproj.media.image.reading import Drawn, read_image
from mmproj.media.pieces import read_picture
from mmproj.media.source import is_file, opened
from mmproj.media.video.reading import Sampled, open_video
from mmproj.spec.config import Modality

ARRAYS, FILE = "application/x-safetensors", "application/octet-stream"
EDITION = "mmproj-edition"
"""The header for `edition_of`."""


class Body(NamedTuple):
    content: bytes
    kind: str
    ranges: tuple[tuple[float, float], ...] = ()
    """The start and end of a part of it, then of a part of that, and so on."""


def check_bytes(count: int, most: int) -> None:
    if count > most:
        raise ServiceError(f"its {count:,} bytes are past the service's limit of {most:,}")


def body_of(modality: Modality, source: Any, geometry: Any, most_bytes: int) -> Body:
    """A page, or a part of a recording, is taken out here, so that the whole is not sent for each one."""
    if is_file(source):
        with opened(source) as file:
            check_bytes(file.seek(0, os.SEEK_END), most_bytes)
            file.seek(0)
            return Body(file.read(), FILE)
    if modality == "video" and isinstance(source, TimeRange):
        whole = body_of(modality, source.source, geometry, most_bytes)
        return whole._replace(ranges=(*whole.ranges, (float(source.start), float(source.end))))
    if modality == "image":
        pixels, size = read_picture(source, geometry)
        arrays = {"pixels": rgb(pixels), "size": np.array(size)}
    elif modality == "audio":
        arrays = {"samples": np.concatenate(list(read_audio(source, geometry.rate))), "rate": np.array(geometry.rate)}
    else:
        with open_video(source) as video:
            check_bytes(3 * len(video.times) * video.size[0] * video.size[1], most_bytes)
            frames = np.stack([rgb(frame) for frame in video.read(range(len(video.times)))])
        arrays = {"sampled" if isinstance(source, Sampled) else "frames": frames, "rate": np.array(float(source[1]))}
    check_bytes(len(content := safetensors.numpy.save(arrays)), most_bytes)
    return Body(content, ARRAYS)


def source_of(body: Body) -> Any:
    """It is never a string, so nothing that a client sends can name a file or an address."""
    source = _from_arrays(body.content) if body.kind == ARRAYS else body.content
    for start, end in body.ranges:
        source = TimeRange(source, start, end)
    return source


def _from_arrays(content: bytes) -> Any:
    try:
        match safetensors.numpy.load(content):
            case {"pixels": pixels, "size": size}:
                height, width = map(int, size)
                return Drawn(read_image(pixels), (height, width))
            case {"samples": values, "rate": rate} | {"frames": values, "rate": rate}:
                return values, rate.item()
            case {"sampled": frames, "rate": rate}:
                return Sampled(list(frames), rate.item())
    except (KeyError, OverflowError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise MediaError(f"its arrays cannot be read: {error}") from error
    raise MediaError("its arrays must be pixels and size, samples and rate, or frames and rate")
