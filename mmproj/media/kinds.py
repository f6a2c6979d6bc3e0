"""Whether a source is an image, a recording or a video, by asking the decoders."""

import mimetypes
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import IO, Literal

from PIL import Image, ImageFile

from mmproj.errors import MediaError
from mmproj.media.audio.decoders import audio_header
from mmproj.media.image.reading import NotAnImage, open_image
from mmproj.media.parts import TimeRange
from mmproj.media.source import is_file, opened
from mmproj.media.video.animation import holds_animation

Kind = Literal["image", "video", "audio"]

# Suffixes that not every system's table of media types has.
_SUFFIXES = re.compile(
    r"\.(3fr|3g2|3gp|aac|ac3|amr|ape|apng|arw|avif|caf|cr2|cr3|dcm|dds|dng|dsf|dts|dv|emf|exr|f4v|flac|flv|h26[1-6]|hdr"
    r"|heic|heif|hevc|hif|ivf|j2k|jfif|jp2|jxl|jxr|m2ts|m2v|m4a|m4b|m4v|mjpe?g|mka|mkv|mpo|mts|mxf|nef|oga|ogg|ogv|opus"
    r"|orf|pcm|pcx|pef|psd|qoi|raf|raw|rm|rmvb|rw2|sgi|sph|spx|srw|tga|vob|webm|webp|wma|wmf|wmv|wv|y4m|yuv)$",
    re.IGNORECASE,
)
# How files of media start: ISO's boxes, RIFF, Matroska, Ogg, FLAC, MP3's tags, JPEG XL, OpenEXR and DICOM.
_SIGNATURES = re.compile(
    rb"....(ftyp|JXL )|RIFF....(AVI |WAVE|WEBP)|\x1aE\xdf\xa3|OggS\0|fLaC|ID3[\2-\4]|\xff\x0a|v/1\x01|.{128}DICM",
    re.DOTALL,
)


def kinds_of(source: object) -> list[Kind]:
    """What the source can be taken as, the most natural first. None of them, if it is not media."""
    if isinstance(source, TimeRange):
        return [kind for kind in kinds_of(source.source) if kind != "image"]
    if isinstance(source, Mapping):
        return ["audio"]
    if isinstance(source, tuple) and len(source) == 2:
        frames = isinstance(source[0], list) or getattr(source[0], "ndim", 0) > 2
        return ["video" if frames and not isinstance(next(iter(source[0]), 0), int | float) else "audio"]
    if not is_file(source):
        return ["image"]
    with opened(source) as file:
        try:
            open_image(file)
            return ["image", "video"] if holds_animation(file) else ["image"]
        except NotAnImage:
            return ["audio"] if audio_header(file)[0] else _tracks(file)
        except Exception:  # a damaged image, as decoding will explain
            return ["image"]


def _tracks(file: IO[bytes]) -> list[Kind]:
    from mmproj.media.container import main_stream, open_container

    kinds: tuple[Kind, ...] = "video", "audio"
    with suppress(MediaError), open_container(file, "media") as container:
        return [kind for kind in kinds if main_stream(container, kind)]
    return []


def choose_kind(source: object, wanted: Collection[Kind]) -> Kind:
    kinds = kinds_of(source)
    if not kinds:
        raise NotMedia(
            "not an image, a recording or a video in a format that mmproj reads, or truncated before its index"
        )
    if (kind := next((kind for kind in kinds if kind in wanted), None)) is None:
        raise OtherKind(f"it is {kinds[0]}, and this model takes {' and '.join(wanted)}")
    return kind


class OtherKind(MediaError):
    """Media, but of a kind that is not wanted."""


class NotMedia(MediaError):
    """No decoder claims it."""


def named_like_media(name: str) -> bool:
    """A name never decides a format. It only tells a broken photo from a caption that lies beside it."""
    kind = mimetypes.guess_type(name)[0] or ""
    return kind.startswith(("image/", "audio/", "video/")) or bool(_SUFFIXES.search(name))


def starts_like_media(source: object) -> bool:
    """Whether a file that we cannot read seems to be media all the same: damaged, or in a format that we lack."""
    with suppress(Exception), opened(source) as file:  # whatever Pillow's other readers make of it is only a hint
        if _SIGNATURES.match(file.read(132)):
            return True
        return not isinstance(Image.open(file), ImageFile.StubImageFile)  # a stub means data, such as HDF5
    return False
