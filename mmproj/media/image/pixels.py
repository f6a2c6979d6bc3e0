"""Every kind of pixel as 8-bit RGB on white.

A picture is held as Pillow holds it, four bytes a pixel with the last unused. So a decoder can write straight
into it, and turning it moves whole words.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image

from mmproj.errors import MediaError

Pixels = NDArray[np.uint8]
"""[height, width, 3], or with that fourth byte. It may be a cropped or turned view."""

MAX_PIXELS = 300_000_000
MAX_FRAMES = 5_000_000


def check_size(height: int, width: int, what: str = "it is") -> None:
    if min(height, width) < 1:
        raise MediaError("it has no pixels")
    if height * width > MAX_PIXELS:
        raise MediaError(f"{what} {width}x{height} pixels, past the limit of {MAX_PIXELS // 10**6} megapixels")


def check_frame_count(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise MediaError(f"its {frames} frames are past the limit of {MAX_FRAMES}; split it")


def canvas(size: tuple[int, int]) -> tuple[Pixels, Image.Image]:
    """An array, and an image over the same memory."""
    pixels = np.zeros((size[1], size[0], 4), np.uint8)
    return pixels, Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1)


def of_image(image: Image.Image) -> Pixels:
    image.load()
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    pixels, view = canvas(image.size)
    view.im.paste(image.im, (0, 0, *image.size))
    return pixels


def _eight_bit(image: Image.Image) -> Image.Image:
    """Deep grey, which Pillow's own conversion would clip."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F":
        return Image.fromarray(_levels(values))
    # Pillow widens 16-bit Netpbm to 32 bits. Elsewhere only the values can show that they are 16-bit.
    if image.mode == "I" and image.format != "PPM" and not (values.min() >= 0 and 255 < values.max() <= 65535):
        raise MediaError(
            f"its 32-bit values, {values.min()} to {values.max()}, have no known white; convert it to 8 bits"
        )
    bits = min(tags.get(ExifTags.Base.BitsPerSample, (16,))[0], 16)
    grey = _scaled(values, 2**bits - 1)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _scaled(values: NDArray[Any], white: float) -> Pixels:
    levels: Pixels = (values.astype(np.float32) * (255 / white)).round().astype(np.uint8)
    return levels


def _levels(values: NDArray[Any]) -> Pixels:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return _scaled(values, 65535)
    if values.dtype.kind not in "bf":
        raise MediaError(f"{values.dtype} has no known white; give uint8, uint16, or floats from 0 to 1")
    if not np.isfinite(values).all():
        raise MediaError("some pixels are not finite")
    if values.min() < -1e-3 or values.max() > 1 + 1e-3:
        raise MediaError(
            f"floats must be from 0 to 1, not {values.min():g} to {values.max():g}; scale them, or give uint8"
        )
    return _scaled(values, 1)


def channels_last(array: NDArray[Any] | torch.Tensor) -> NDArray[Any]:
    """A numpy array is [height, width, channels], and a tensor [channels, height, width]. Grey may have two axes."""
    shape, is_tensor = list(array.shape), isinstance(array, torch.Tensor)
    if len(shape) != 2 and not (len(shape) == 3 and shape[0 if is_tensor else 2] in (1, 3, 4)):
        layout = (
            "a tensor must be [channels, height, width]" if is_tensor else "an array must be [height, width, channels]"
        )
        raise MediaError(f"{layout} with 1, 3 or 4 channels, not {shape}; give several images as a list")
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
        array = array if array.ndim == 2 else array.transpose(1, 2, 0)
    check_size(*array.shape[:2])
    return array[..., 0] if array.shape[2:] == (1,) else array


def of_array(array: NDArray[Any] | torch.Tensor) -> Pixels:
    levels = _levels(channels_last(array))
    return np.array(levels, order="C") if levels.shape[2:] == (3,) else of_image(Image.fromarray(levels))


def turned(pixels: Pixels, transpose: bool, flip_rows: bool, flip_columns: bool) -> Pixels:
    """A view: transposed first, and then with the order of its rows or columns reversed."""
    return (pixels.swapaxes(0, 1) if transpose else pixels)[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]


def dense(pixels: Pixels) -> Pixels:
    """Contiguous. Moving whole pixels is several times faster than moving their bytes."""
    whole = pixels.view(np.uint32 if pixels.shape[2] == 4 else "V3")
    return whole.ravel().view(np.uint8).reshape(pixels.shape)


def rgb(pixels: Pixels) -> Pixels:
    """Without the fourth byte, and contiguous."""
    if (pixels := dense(pixels)).shape[2] == 3:
        return pixels
    return np.stack([pixels[..., channel] for channel in range(3)], axis=-1)  # several times faster than one copy
