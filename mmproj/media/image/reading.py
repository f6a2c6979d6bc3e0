"""Image files and objects as upright pixels."""

import importlib
import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageSequence

from mmproj.errors import MediaError
from mmproj.media.cells import source_in
from mmproj.media.image.pdf import PdfImage, is_pdf
from mmproj.media.image.pillow_limit import our_limit, unlimit_avif
from mmproj.media.image.pixels import Pixels, canvas, channels_last, check_size, of_array, of_image, rgb, turned
from mmproj.media.parts import Page
from mmproj.media.source import File, blaming, is_file, lock_for, name_of, on_disk, opened
from mmproj.plumbing.threads import reserve

Size = tuple[int, int]
ImageSource = File | Page | Image.Image | NDArray[Any] | torch.Tensor

_PLUGINS = {"JPEG": "Jpeg", "PNG": "Png", "WEBP": "WebP", "GIF": "Gif", "BMP": "Bmp", "PPM": "Ppm", "TIFF": "Tiff"}
_PLUGINS |= {"JPEG2000": "Jpeg2K", "AVIF": "Avif"}
_DAMAGE = (EOFError, IndexError, KeyError, OSError, RuntimeError, SyntaxError, TypeError, ValueError, struct.error)

# For each orientation tag: whether to transpose, to reverse the rows, and to reverse the columns.
_UPRIGHT = (False, False, False)
_TURNS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}

# Pillow brings a PNG's pixels to 8 bits, but not always its transparent colour. A grey's low bits hold it either way.
_KEY_DEPTHS: dict[str, Callable[[Any], Any]] = {
    "L;2": lambda grey: grey % 4 * 85,
    "L;4": lambda grey: grey % 16 * 17,
    "RGB;16B": lambda colour: tuple(channel >> 8 for channel in colour),
}


class NotAnImage(MediaError):
    """No decoder claims the file, as opposed to one finding it damaged."""


class ManyPages(MediaError):
    """A document, of which one image would be only a part."""


class Drawn(NamedTuple):
    """A picture's pixels, and its own size. They differ for a PDF, which is drawn at the size that is wanted."""

    pixels: Pixels
    size: Size


def load_image(source: ImageSource) -> Pixels:
    """An image as uint8 [height, width, 3]: upright, in RGB, and on white where it is transparent.

    Args:
        source: A path, bytes, a file object, a PIL image, an array or a tensor.

    Raises:
        MediaError: If it cannot be read, or is past a limit.
    """
    with blaming(name_of(source := source_in(source))):
        return rgb(read_image(source))


def read_image(source: ImageSource) -> Pixels:
    return read_sized(source, lambda size: size)[0]


def read_sized(source: ImageSource | Drawn, drawn_at: Callable[[Size], Size]) -> Drawn:
    if isinstance(source, Drawn):
        return source
    if isinstance(source, np.ndarray | torch.Tensor):
        pixels = of_array(source)
    else:
        with as_image(source) as image:
            if isinstance(image, PdfImage):
                height, width = drawn_at(image.size[::-1])
                reserve(4 * height * width)
                return Drawn(image.drawn(height, width), image.size[::-1])
            reserve(4 * image.width * image.height)
            pixels = turned(of_image(image) if image is source else _decode(image), *_turn(image))
    return Drawn(pixels, (pixels.shape[0], pixels.shape[1]))


def frame_of(animation: Image.Image, number: int) -> Pixels:
    """One frame of an animation that `as_image` has opened, upright."""
    animation.seek(number)
    return turned(of_image(animation), *_turn(animation))


def image_size(source: ImageSource | Drawn) -> tuple[int, int]:
    """The upright height and width, from the header."""
    if isinstance(source, Drawn):
        return source.size
    if isinstance(source, np.ndarray | torch.Tensor):
        height, width = channels_last(source).shape[:2]
        return height, width
    with as_image(source) as image:
        # Pillow turns a TIFF itself, and already reports the turned size.
        return image.size if image.format != "TIFF" and _turn(image)[0] else image.size[::-1]


@contextmanager
def as_image(source: object) -> Iterator[Image.Image]:
    with decoding():
        if isinstance(source, Image.Image):
            with lock_for(source):
                yield _checked(source)
        elif isinstance(source, Page):
            with source.document.lock, our_limit():
                page = source.document.turned_to(source.number)
                check_size(page.height, page.width)
                yield page
        elif is_file(source):
            with opened(source) as file, our_limit():
                yield _checked(open_image(file))
        else:
            raise MediaError(
                "not an image: give a path, bytes, a file object, a PIL image, an array or a tensor, "
                "and several as a list"
            )


@contextmanager
def decoding() -> Iterator[None]:
    """Whatever Pillow raises for a bad file becomes a MediaError."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise MediaError(f"Pillow refuses it by PIL.Image.MAX_IMAGE_PIXELS: {error}") from error
    except (*_DAMAGE, AssertionError) as error:
        raise MediaError(f"truncated or damaged image ({error or 'its file was closed'})") from error


@our_limit()
def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """Ask Pillow's decoders in turn. Unlike `Image.open`, this tells a damaged file from one that none claims."""
    start, refusal = file.read(16), None
    for decode, accepts in _decoders():
        if accepts is None or accepts(start) is True:
            file.seek(0)
            # Pillow asks a file's descriptor for its length. An archive's member has none, or has the archive's.
            file = file if isinstance(file, io.BytesIO) or on_disk(file) else io.BytesIO(file.read())
            try:
                return decode(file, "")
            except SyntaxError as error:  # AVIF and HEIC claim the same start
                refusal = error
    raise refusal or NotAnImage(f"not an image: mmproj reads {', '.join(_PLUGINS)}, HEIC and PDF")


def _decoders() -> Iterator[tuple[Callable[..., ImageFile.ImageFile], Callable[[bytes], bool | str] | None]]:
    for name, plugin in _PLUGINS.items():
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
        yield Image.OPEN[name]
    yield PdfImage, is_pdf
    import pi_heif  # used without being registered, which would change Pillow for the whole process

    yield pi_heif.HeifImageFile, pi_heif.is_supported


def _checked(image: Image.Image) -> Image.Image:
    check_size(image.height, image.width)
    # A caller who has moved to a later page has chosen it.
    if image.tell() == 0 and (frames := page_frames(image)) != [0]:
        if len(frames) > 1:
            way_out = 'pass pages="all" or their numbers, or give the sources that mmproj.pages_of makes'
            raise ManyPages(f"it is a document of {len(frames)} pages; {way_out}")
        raise MediaError("it starts with a thumbnail, as a camera's raw file does; export it as an ordinary image")
    return image


def page_frames(image: Image.Image) -> list[int]:
    """Which of its frames are pages. A TIFF may hold thumbnails among them."""
    if isinstance(image, PdfImage):
        return list(range(image.n_frames))
    if image.format != "TIFF":
        return [0]
    kinds = [page.getexif().get(ExifTags.Base.NewSubfileType, 0) for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return [frame for frame, kind in enumerate(kinds) if not kind & 1]


def _decode(image: Any) -> Pixels:
    """Decode an image that we opened ourselves, and so may steer."""
    if image.format == "HEIF":  # the plug-in's own `load` would hide a truncated file, as `_strict` describes
        import pi_heif

        image.fp.seek(0)
        return of_image(pi_heif.open_heif(image.fp).to_pillow())
    if image.format in ("JPEG", "MPO") and image.tile:
        image.load_read = _strict(image.fp.read)
        if image.mode == "RGB":  # copying a large photo out of Pillow would take longer than decoding it
            pixels, view = canvas(image.size)
            image.im = view.im
            image.load()
            return pixels
    elif image.format in ("PNG", "GIF", "BMP", "PPM", "TIFF") and image.tile:
        vars(image).pop("load_read", None)  # that of a document's last page
        image.load_read = _strict(getattr(image, "load_read", None) or image.fp.read)
    elif image.format == "AVIF":
        unlimit_avif(image)
    if (
        image.format == "PNG"
        and "transparency" in image.info
        and image.tile
        and (to_8_bits := _KEY_DEPTHS.get(image.tile[0].args))
    ):
        image.info["transparency"] = to_8_bits(image.info["transparency"])
    return of_image(image)


def _strict(read: Callable[[int], bytes]) -> Callable[[int], bytes]:
    """Running out of data is an error, even if some other library has set LOAD_TRUNCATED_IMAGES."""

    def read_or_refuse(count: int) -> bytes:
        with suppress(IndexError, struct.error):
            if data := read(count):
                return data
        raise MediaError("truncated: the file ends before the image does")

    return read_or_refuse


def _turn(image: Image.Image) -> tuple[bool, bool, bool]:
    try:
        # The base class's method, since PNG's own would decode the image.
        return _TURNS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1), _UPRIGHT)
    except _DAMAGE:
        return _UPRIGHT
