"""Chat messages, as transformers and the OpenAI API spell them, split into plain messages and their media."""

import base64
import urllib.request
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mmproj.config import Modality
from mmproj.embedding import Embedding
from mmproj.errors import MediaError, PromptError

Message = Mapping[str, Any]

MAX_DOWNLOAD = 1 << 30

_TEXT = ("text", "input_text", "output_text")
_MODALITIES: dict[str, Modality] = {"image": "image", "image_url": "image", "input_image": "image"}
_MODALITIES |= {"audio": "audio", "audio_url": "audio", "input_audio": "audio", "video": "video", "video_url": "video"}


class Access(NamedTuple):
    """Where a message may point."""

    files: bool
    fetch: bool


class Media(NamedTuple):
    modality: Modality
    source: Any
    place: str


def split(messages: Sequence[Message], access: Access) -> tuple[list[dict[str, Any]], list[Media]]:
    """The messages with each media part reduced to its type, and those parts' media in order."""
    if not isinstance(messages, list | tuple) or not messages or not all(isinstance(m, Mapping) for m in messages):
        raise PromptError('messages must be a list such as [{"role": "user", "content": ...}]: one conversation')
    plain, media = [], list[Media]()
    for number, message in enumerate(messages):
        content = message.get("content")
        if not isinstance(message.get("role"), str) or not isinstance(content, str | list | tuple | None):
            raise PromptError(f"message {number} needs a role, and content that is text or a list of parts")
        if isinstance(content, list | tuple):
            content = [_part(part, f"message {number}, part {at}", access, media) for at, part in enumerate(content)]
        plain.append({**message, "content": "" if content is None else content})
    return plain, media


def _part(part: Any, place: str, access: Access, media: list[Media]) -> dict[str, str]:
    if isinstance(part, Embedding):
        part = {"type": part.modality, part.modality: part}
    elif isinstance(part, str):
        part = {"type": "text", "text": part}
    # Data sets give every part every key, with None for the ones that it lacks.
    fields = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
    kind = str(fields.pop("type", None))
    if kind in _TEXT and isinstance(fields.get("text"), str):
        return {"type": "text", "text": fields["text"]}
    if kind not in _MODALITIES:
        raise PromptError(f"{place} must have text, or one of the types {', '.join(_MODALITIES)}")
    media.append(Media(_MODALITIES[kind], _source(_MODALITIES[kind], fields, place, access), place))
    return {"type": _MODALITIES[kind]}


def _source(modality: Modality, fields: dict[str, Any], place: str, access: Access) -> Any:
    for wrapper in (f"{modality}_url", "input_audio"):
        if isinstance(fields.get(wrapper), Mapping):
            fields |= fields.pop(wrapper)
    fields.pop("format", None)  # the content decides
    if fields.get("detail") in ("auto", "high"):
        del fields["detail"]
    keys = [key for key in fields if key in (modality, f"{modality}_url", "url", "path", "base64", "data")]
    if len(keys) != 1:
        raise PromptError(f'{place} must give its {modality} once, as "{modality}", "path" or "url"')
    if options := fields.keys() - keys:
        raise PromptError(f"{place} has {min(options)!r}, which would be ignored; give preprocessing options to load()")
    source = fields[keys[0]]
    try:
        if isinstance(source, str) and keys[0] in ("base64", "data") and not source.startswith("data:"):
            return base64.b64decode(source)
        return _resolved(source, place, access)
    except (OSError, ValueError) as error:
        raise MediaError(f"{place} cannot be read: {str(error)[:200]}") from error


def _resolved(source: Any, place: str, access: Access) -> Any:
    scheme = source.partition(":")[0].lower() if isinstance(source, str) and ":" in source[:6] else ""
    if scheme in ("http", "https") and not access.fetch:
        raise PromptError(f"{place} is an address, and addresses are fetched only with fetch=True")
    if scheme in ("http", "https", "data"):
        with urllib.request.urlopen(source, timeout=30) as response:
            if len(content := response.read(MAX_DOWNLOAD + 1)) > MAX_DOWNLOAD:
                raise MediaError(f"{place} is past the limit of {MAX_DOWNLOAD >> 30} GB for a download")
        return content
    if not access.files and _names_a_file(source):
        raise PromptError(f"{place} names a file, and files=False forbids that")
    return urllib.request.url2pathname(urlsplit(source).path) if scheme == "file" else source


def _names_a_file(source: Any) -> bool:
    return isinstance(source, str | PathLike) or (isinstance(source, list | tuple) and any(map(_names_a_file, source)))
