"""Whether a source is an image, a recording or a video, by asking the decoders."""

import mimetypes
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import IO, Literal

from mmproj.errors import MediaError
from mmproj.media.image import NotAnImage, open_image
from mmproj.media.sound import sound_header
from mmproj.media.source import is_file, opened

Kind = Literal["image", "video", "audio"]

_SUFFIXES = (".webp", ".avif", ".heic", ".heif", ".flac", ".m4a", ".mkv", ".ogg", ".opus", ".webm")


def kinds_of(source: object) -> list[Kind]:
    """What the source can be taken as, the most natural first. None of them, if it is not media."""
    if isinstance(source, Mapping):
        return ["audio"]
    if isinstance(source, tuple) and len(source) == 2:
        frames = isinstance(source[0], list) or getattr(source[0], "ndim", 0) > 2
        return ["video" if frames and not isinstance(next(iter(source[0]), 0), int | float) else "audio"]
    if not is_file(source):
        return ["image"]
    with opened(source) as file:
        try:
            return ["image", "video"] if open_image(file).format == "GIF" else ["image"]
        except NotAnImage:
            return ["audio"] if sound_header(file)[0] else _tracks(file)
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
        raise MediaError("not an image, a recording or a video, or truncated before its index")
    if (kind := next((kind for kind in kinds if kind in wanted), None)) is None:
        raise OtherKind(f"it is {kinds[0]}, and this model takes {' and '.join(wanted)}")
    return kind


class OtherKind(MediaError):
    """Media, but of a kind that is not wanted."""


def named_like_media(name: str) -> bool:
    """A name never decides a format. It only tells a broken photo from a caption that lies beside it."""
    kind = mimetypes.guess_type(name)[0] or ""
    return kind.startswith(("image/", "audio/", "video/")) or name.lower().endswith(_SUFFIXES)
