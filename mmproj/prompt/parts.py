"""One part of a message, however transformers, the OpenAI API or a data set spells it."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmproj.errors import PromptError
from mmproj.media.cells import decoder_of, source_in
from mmproj.media.kinds import choose_kind
from mmproj.media.parts import Page, TimeRange
from mmproj.media.source import blaming, is_seekable, name_of, opened
from mmproj.media.video.reading import Sampled
from mmproj.prompt.access import Access
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding

_TEXT = ("text", "input_text", "output_text")
_MODALITIES: dict[str, Modality] = {"image": "image", "image_url": "image", "input_image": "image"}
_MODALITIES |= {"audio": "audio", "audio_url": "audio", "input_audio": "audio", "video": "video", "video_url": "video"}
_FRAMES_A_SECOND = 24
"""What transformers takes a list of frames for, where no rate is given."""


@dataclass
class Media:
    modality: Modality
    source: Any
    """None for a placeholder, whose media are given beside the messages."""
    place: str
    index: int | None = None
    """Which of those a placeholder takes, if it says."""
    is_alone: bool = True
    """Whether its conversation has no other item of its modality."""

    @property
    def name(self) -> str:
        return f"{self.place} ({name_of(self.source)})"


def is_missing(value: object) -> bool:
    """pandas writes NaN for it."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_given(value: object) -> bool:
    """Data sets give every row and part every key, with None or nothing in the ones that it lacks."""
    return not is_missing(value) and not (isinstance(value, str | list | dict) and not value)


def is_media(value: object) -> bool:
    """Whether a value can be nothing else."""
    is_record = isinstance(value, Mapping) and ({"bytes", "path"} <= value.keys() or "sampling_rate" in value)
    is_object = isinstance(value, Embedding | Page | TimeRange | Image.Image | os.PathLike | bytes)
    return is_record or is_object or bool(decoder_of(value))


def read_part(part: Any, place: str, access: Access, modalities: Collection[Modality]) -> str | Media:
    """Its text, or its media as a source that names no file by a string."""
    if isinstance(part, str):
        return part
    if isinstance(part, Embedding):
        return Media(part.modality, part, place)
    if is_media(part) and not (isinstance(part, Mapping) and "type" in part):
        source = source_of("image", part, place, access)
        with blaming(place):
            return Media(decoder_of(part) or choose_kind(source, modalities), source, place)
    fields = {key: value for key, value in part.items() if is_given(value)} if isinstance(part, Mapping) else {}
    kind = str(fields.pop("type", None) or next((key for key in (*_MODALITIES, "text") if key in fields), None))
    if kind in _TEXT and isinstance(part.get("text"), str):
        _refuse_others(fields, {"text"}, place)
        return part["text"]
    if kind not in _MODALITIES:
        raise PromptError(f"{place} must have text, or one of the types {', '.join(_MODALITIES)}")
    return _media(_MODALITIES[kind], fields, place, access)


def _media(modality: Modality, fields: dict[str, Any], place: str, access: Access) -> Media:
    for wrapper in (f"{modality}_url", "input_audio"):
        if isinstance(fields.get(wrapper), Mapping):
            inner = {key: value for key, value in fields.pop(wrapper).items() if is_given(value)}
            if inner.keys() & fields.keys():
                raise _not_once(modality, place)
            fields |= inner
    fields.pop("format", None)  # the content decides
    if isinstance(fields.get("detail"), str) and fields["detail"] in ("auto", "high"):
        del fields["detail"]
    if "bytes" in fields:
        fields.pop("path", None)  # a data set keeps the file's name beside its content
    keys = [key for key in fields if key in (modality, f"{modality}_url", "url", "path", "base64", "data", "bytes")]
    if len(keys) > 1:
        raise _not_once(modality, place)
    if not keys:
        _refuse_others(fields, {"index"} if isinstance(fields.get("index"), int) else set(), place)
        return Media(modality, None, place, fields.get("index"))
    source = source_of(modality, fields[keys[0]], place, access, is_base64=keys[0] in ("base64", "data", "bytes"))
    if isinstance(source, Sampled):
        source = source._replace(rate=fields.pop("fps", source.rate))
    _refuse_others(fields, set(keys), place)
    return Media(modality, source, place)


def _not_once(modality: Modality, place: str) -> PromptError:
    return PromptError(f'{place} must give its {modality} once, as "{modality}", "path" or "url"')


def _refuse_others(fields: Mapping[str, Any], used: set[str], place: str) -> None:
    if others := fields.keys() - used:
        raise PromptError(
            f"{place} has {min(map(str, others))!r}, which would be ignored; "
            "give each medium a part of its own, and preprocessing options to load()"
        )


def source_of(modality: Modality, value: Any, place: str, access: Access, is_base64: bool = False) -> Any:
    """Every string that a decoder would open as a file goes through `access` here."""
    value = source_in(value) if decoder_of(value) or isinstance(value, TimeRange) else value
    if modality == "video" and (frames := _frames(value)) is not None:
        pictures, rate = frames
        if isinstance(pictures, list | tuple):
            pictures = [source_of("image", each, f"{place}, frame {at}", access) for at, each in enumerate(pictures)]
        elif not isinstance(pictures, np.ndarray | torch.Tensor):
            raise PromptError(f"{place} must give its frames as a list or an array")
        return Sampled(pictures, _FRAMES_A_SECOND) if rate is None else (pictures, rate)
    if isinstance(value, Mapping) and "array" not in value and {"bytes", "path"} & value.keys():
        is_base64 = is_given(value.get("bytes"))
        value = value.get("bytes" if is_base64 else "path")
    if isinstance(value, str):
        return access.resolve(value, place, is_base64)
    if hasattr(value, "read") and not is_seekable(value):  # its header is read first, and then all
        with blaming(place), opened(value) as file:
            return file.read()
    if value is None:
        raise _not_once(modality, place)
    return value


def _frames(value: Any) -> tuple[Any, float | None] | None:
    """From (frames, rate), or from frames alone."""
    if isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], Real):
        return value[0], value[1]  # type: ignore[return-value]
    return (value, None) if isinstance(value, list | tuple | np.ndarray | torch.Tensor) else None
