"""An animated GIF, PNG, WebP or AVIF as a video, through Pillow."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import IO

from PIL import Image

from mmproj.media.image.pixels import Pixels, check_frame_count
from mmproj.media.image.reading import frame_of, open_image

_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_SHORTEST, _USUAL = 10, 100
"""In milliseconds. Browsers show a frame that asks for the first or less for the second."""


def holds_animation(file: IO[bytes]) -> bool:
    """A GIF counts even with one frame."""
    file.seek(0)
    with suppress(Exception):  # it is no picture, or a damaged one, as decoding it will explain
        image = open_image(file)
        return image.format == "GIF" or (image.format in _FORMATS and getattr(image, "is_animated", False))
    return False


class Animation:
    def __init__(self, image: Image.Image) -> None:
        self._image, count = image, getattr(image, "n_frames", 1)
        check_frame_count(count)
        # A PNG may start with a picture that is only for viewers that cannot animate.
        self._numbers, delays = range(bool(image.info.get("default_image")), count), []
        self.size = frame_of(image, self._numbers[0]).shape[:2]
        for number in self._numbers:
            image.seek(number)
            if image.format in ("WEBP", "AVIF"):  # they learn a frame's delay only by decoding it
                image.load()
            delays.append(delay if (delay := image.info.get("duration", 0)) > _SHORTEST else _USUAL)
        *self.times, self.duration = (elapsed / 1000 for elapsed in accumulate(delays, initial=0))

    def read(self, indices: Sequence[int]) -> Iterator[Pixels]:
        return (frame_of(self._image, self._numbers[index]) for index in indices)
