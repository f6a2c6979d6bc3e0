"""A conversation split into plain messages and their media, with any media that were given beside it put in place."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmproj.errors import PromptError
from mmproj.media.documents import pages_if_document
from mmproj.plumbing.files import parse_json
from mmproj.prompt.access import Access
from mmproj.prompt.parts import Media, is_given, read_part, source_of
from mmproj.prompt.values import repacked
from mmproj.spec.config import Modality

Message = Mapping[str, Any]
Parts = list[str | Media]

BESIDE: dict[str, Modality] = {"image": "image", "audio": "audio", "video": "video"}
BESIDE |= {f"{key}s": modality for key, modality in BESIDE.items()}
"""The keywords, columns and keys of a message that hold media beside the text."""
_USUAL_NAMES = re.compile(r"(image|img|photo|picture|audio|speech|video)s?_?(path|url|file|filename)?s?", re.IGNORECASE)


class Unfilled(PromptError):
    """A placeholder for which no media were given."""


def modality_named(column: str) -> Modality | None:
    """That of a column with a usual name for media, such as img or audio_path."""
    found = _USUAL_NAMES.fullmatch(column)
    return BESIDE.get(found[1].lower().replace("speech", "audio"), "image") if found else None


def split(
    messages: Sequence[Message], beside: Mapping[str, Any], access: Access, modalities: Collection[Modality]
) -> tuple[list[dict[str, Any]], list[Media]]:
    """The messages with each media part reduced to its type, and those parts' media in order."""
    messages, beside = repacked(messages), {key: repacked(beside[key]) for key in beside.keys() & BESIDE.keys()}
    if not isinstance(messages, list | tuple) or not messages or not all(isinstance(m, Mapping) for m in messages):
        raise PromptError('messages must be a list such as [{"role": "user", "content": ...}]: one conversation')
    contents = [_parts(message, f"message {number}", access, modalities) for number, message in enumerate(messages)]
    asking = next((parts for m, parts in zip(messages, contents, strict=True) if m["role"] == "user"), None)
    for key, media in _beside(beside, "", access).items():
        if not _fill(contents, media, key):
            if asking is None or _hints_at_a_place(contents, BESIDE[key]):
                raise PromptError(
                    f'the messages have no place for {key}; mark each with a part {{"type": "{BESIDE[key]}"}} '
                    f"(<{BESIDE[key]}> in text is only text), or leave {key} out"
                )
            asking[:0] = media
    contents = [[page for part in parts for page in _by_page(part)] for parts in contents]
    media = [part for parts in contents for part in parts if isinstance(part, Media)]
    if empty := next((each for each in media if each.source is None), None):
        kind = empty.modality
        raise Unfilled(f'{empty.place} must give its {kind} once: as "{kind}", "path" or "url", or in {kind}s=')
    counts = Counter(each.modality for each in media)
    for each in media:
        each.is_alone = counts[each.modality] == 1
    return list(map(_plain, messages, contents)), media


def with_arguments_parsed(message: Message, number: int) -> Message:
    """The OpenAI API has a tool call's arguments as JSON text. Templates are written for the values."""

    def parsed(call: Any) -> Any:
        if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
            return {**call, "function": parsed(call["function"])}
        if not isinstance(call, Mapping) or not isinstance(text := call.get("arguments"), str):
            return call
        with suppress(ValueError):
            if isinstance(arguments := parse_json(text.strip() or "{}"), dict):
                return {**call, "arguments": arguments}
        raise PromptError(f"message {number} calls a tool with arguments that are no JSON object: {text!r:.80}")

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(parsed, calls))} if isinstance(calls, list | tuple) else message


def _parts(message: Message, place: str, access: Access, modalities: Collection[Modality]) -> Parts:
    content = message.get("content")
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list | tuple | None):
        raise PromptError(f"{place} needs a role, and content that is text or a list of parts")
    given = content if isinstance(content, list | tuple) else [content] if content else []
    parts = [read_part(part, f"{place}, part {at}", access, modalities) for at, part in enumerate(given)]
    for key, media in _beside(message, f"{place}, ", access).items():
        if not _fill([parts], media, f"{place}, {key}"):
            parts[:0] = media
    return parts


def _by_page(part: str | Media) -> Parts:
    """A document stands for its pages, each a picture of its own."""
    if isinstance(part, Media) and part.modality == "image" and (pages := pages_if_document(part.source)):
        return [replace(part, source=page) for page in pages]
    return [part]


def _beside(holder: Mapping[str, Any], place: str, access: Access) -> dict[str, list[Media]]:
    found = {}
    for key, modality in reversed(BESIDE.items()):  # each is put before the last, so pictures come first
        if is_given(value := holder.get(key)):
            # Under "video", a list is one video's frames.
            values = value if isinstance(value, list) and key != "video" else [value]
            named = {f"{place}{key}[{at}]": each for at, each in enumerate(values)}
            found[key] = [Media(modality, source_of(modality, each, at, access), at) for at, each in named.items()]
    return found


def _fill(contents: list[Parts], media: list[Media], name: str) -> bool:
    """Give each placeholder its media. False if there are no placeholders."""
    parts = (part for parts in contents for part in parts if isinstance(part, Media))
    if not (empty := [part for part in parts if part.source is None and part.modality == media[0].modality]):
        return False
    indices = [at if part.index is None else part.index for at, part in enumerate(empty)]
    if set(indices) != set(range(len(media))):
        raise PromptError(f"{name} holds {len(media)} items, which do not match the {len(empty)} placeholders for them")
    for part, index in zip(empty, indices, strict=True):
        part.source = media[index].source
    return True


def _hints_at_a_place(contents: list[Parts], modality: Modality) -> bool:
    """Media with no placeholders open the first question, unless the messages seem to mean them for somewhere else."""
    parts = (part for parts in contents for part in parts)
    return any(f"<{modality}>" in part if isinstance(part, str) else part.modality == modality for part in parts)


def _plain(message: Message, parts: Parts) -> dict[str, Any]:
    # A template may ask only whether a key is there, and both data sets and the OpenAI client fill absent ones in.
    rest = {key: x for key, x in message.items() if key not in BESIDE and (is_given(x) or isinstance(x, str))}
    if not isinstance(message.get("content"), list | tuple) and all(isinstance(part, str) for part in parts):
        return rest | {"content": "".join(map(str, parts))}
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": part.modality} for part in parts]
    return rest | {"content": content}
