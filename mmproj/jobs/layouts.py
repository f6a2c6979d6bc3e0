"""The ways in which data sets lay out a conversation and its media, each brought to messages with placeholders."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image

from mmproj.errors import ConfigError, PromptError
from mmproj.media.cells import decoder_of
from mmproj.media.kinds import named_like_media
from mmproj.prompt.collator import as_turns, check_answers
from mmproj.prompt.messages import BESIDE, modality_named
from mmproj.prompt.parts import is_given, is_missing
from mmproj.prompt.values import repacked
from mmproj.spec.config import Modality
from mmproj.store.keys import key_text

Columns = Mapping[str, str | Sequence[str] | None]

_TEXT_ROLES = ("messages", "prompt", "completion")
_MEDIA_ROLES: dict[str, Modality] = {"images": "image", "audios": "audio", "videos": "video"}
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "observation": "tool"}
_SPEAKERS |= {role: role for role in ("system", "user", "assistant", "tool")}
_TAG = re.compile(r"\n<(image|audio|video)>\s*\Z|<(image|audio|video)>\n?")
"""Many data sets put a line break between a tag and its text. A chat template adds its own."""
_NAMING_TAG = re.compile(r"<img>([^<>]+)</img>")


class Example(NamedTuple):
    """A row, whatever its layout."""

    turns: dict[str, list[Any]]
    """Its "messages", or its "prompt" and "completion", or nothing."""
    media: dict[str, list[Any]]
    """The "images", "audios" and "videos" that stand beside those."""
    others: dict[str, Any]


def checked_columns(columns: Columns) -> dict[str, list[str]]:
    found = {}
    for role, names in columns.items():
        if (role := f"{role}s" if f"{role}s" in _MEDIA_ROLES else role) not in (roles := (*_TEXT_ROLES, *_MEDIA_ROLES)):
            raise ConfigError(f"columns has {role!r}; it says which columns are the {', '.join(roles)}")
        found[role] = [names] if isinstance(names, str) else list(names or ())
        if role in _TEXT_ROLES and len(found[role]) > 1:
            raise ConfigError(f"one column holds the {role}, not {names!r}")
    return found


def example_of(row: Mapping[str, Any], named: Mapping[str, list[str]], typed: Mapping[str, Modality]) -> Example:
    """`named` are the columns that the caller chose, and `typed` those whose type says that they hold media."""
    row = {key_text(name): repacked(value) for name, value in row.items()}
    given = {name: value for name, value in row.items() if is_given(value)}
    typed = {**{name: kind for name, value in given.items() if (kind := _decoded_as(_listed(value)[0]))}, **typed}
    columns = _text_columns(row, named) | {role: _media_columns(role, given, named, typed) for role in _MEDIA_ROLES}
    used = {name for names in columns.values() for name in names}
    others = {name: value for name, value in row.items() if name not in {*used, *typed, *BESIDE}}
    if is_given(others.get("messages")) and "messages" not in columns:  # the collator would take them before the prompt
        others["original_messages"] = others.pop("messages")
    media = {
        role: [each for name in columns[role] if name in given for each in _listed(given[name], name == "video")]
        for role in _MEDIA_ROLES
    }
    turns = {role: _turns(row.get(columns[role][0]), role) for role in _TEXT_ROLES if columns.get(role)}
    if turns and isinstance(system := given.get("system"), str):
        opening, turn = next(iter(turns.values())), {"role": "system", "content": system}
        opening[:0] = [] if turn in opening[:1] else [turn]
        others.pop("system", None)
    is_marked = _mark_places([message for each in turns.values() for message in each], media)
    if not is_marked and any(media.values()) and "conversations" in used:
        raise PromptError("it has media, and no <image>, <audio> or <video> says where they stand")
    if not is_marked and not any(media.values()) and not typed and not named.keys() & _MEDIA_ROLES.keys():
        _refuse_strays(others)
    return Example(turns, media, others)


def _decoded_as(cell: Any) -> Modality | None:
    return "image" if isinstance(cell, Image.Image) else decoder_of(cell)


def _listed(value: Any, list_is_frames: bool = False) -> list[Any]:
    return value if isinstance(value, list) and not (list_is_frames and len(value) > 1) else [value]


def _text_columns(row: Mapping[str, Any], named: Mapping[str, list[str]]) -> dict[str, list[str]]:
    if named.keys() & {"prompt", "completion"}:
        return {role: named.get(role, [role]) for role in ("prompt", "completion")}
    if "messages" in named:
        return {"messages": named["messages"]}
    if len(found := [name for name in _CONVERSATIONS if is_given(row.get(name))]) > 1:
        raise _ambiguous("messages", found)
    if not found and "prompt" in row and "completion" in row:
        return {"prompt": ["prompt"], "completion": ["completion"]}
    if not found and isinstance(row.get("prompt"), list):
        raise PromptError(
            "it has a prompt and no completion; name that with columns={'completion': NAME}, "
            "or take the prompt alone with columns={'messages': 'prompt'}"
        )
    return {"messages": found}


def _media_columns(
    role: str, given: Mapping[str, Any], named: Mapping[str, list[str]], typed: Mapping[str, Modality]
) -> list[str]:
    """A column's type goes before its name, and a plain name before one like image_path."""
    if role in named:
        return named[role]
    modality, taken = _MEDIA_ROLES[role], {name for names in named.values() for name in names}
    free = [name for name in given if name not in taken]
    for found in (
        [name for name in free if typed.get(name) == modality],
        [name for name in free if BESIDE.get(name) == modality and name not in typed],
        [name for name in free if modality_named(name) == modality and modality not in typed.values()],
    ):
        if len(found) > 1:
            raise _ambiguous(role, found)
        if found:
            return found
    return []


def _ambiguous(role: str, names: list[str]) -> ConfigError:
    return ConfigError(
        f"the columns {' and '.join(map(repr, names))} could each hold the {role}; "
        f"say which with columns={{{role!r}: {names[0]!r}}}, or --column {role}={names[0]}"
    )


def _refuse_strays(others: Mapping[str, Any]) -> None:
    for name, value in others.items():
        first = _listed(value)[0] if is_given(value) else None
        if isinstance(first, bytes) or (
            isinstance(first, str) and re.fullmatch(r"\S+", first) and named_like_media(first)
        ):
            raise PromptError(
                f"its {name!r} seems to hold media that would be left out; "
                f"name it in columns= as the 'images', 'audios' or 'videos', or pass columns={{'images': None}}"
            )


def _turns(value: Any, role: str) -> list[Any]:
    """In transformers' form, from ShareGPT's too."""
    turns = as_turns(value, role)
    for at, turn in enumerate(turns):
        turn = {key: each for key, each in turn.items() if not is_missing(each)}
        if "from" in turn:
            if (speaker := str(turn.pop("from")).strip().lower()) not in _SPEAKERS:
                raise PromptError(f"turn {at} is from {speaker!r}, which is none of {', '.join(_SPEAKERS)}")
            turn |= {"role": _SPEAKERS[speaker], "content": turn.pop("value", None)}
        elif (speaker := str(turn.get("role")).strip().lower()) != "observation" and speaker in _SPEAKERS:
            turn["role"] = _SPEAKERS[speaker]  # some templates know an observation by that name
        turns[at] = turn
    check_answers(turns)
    return turns


def _mark_places(messages: list[Any], media: Mapping[str, list[Any]]) -> bool:
    """Turn tags such as <image> into parts, unless there are parts already. Returns whether there are any places."""
    parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
    if any(map(_is_place, parts)) or any(is_given(each.get(key)) for each in messages for key in BESIDE):
        return True
    asking = [each for each in messages if each.get("role") != "assistant"]
    found = (name for each in asking for text in _texts(each) for name in _NAMING_TAG.findall(text))
    if file := next(filter(named_like_media, found), None):
        raise PromptError(f"its <img>{file}</img> would be only text; write <image>, and list the file in 'images'")
    tags = Counter(a or b for each in asking for text in _texts(each) for a, b in _TAG.findall(text))
    has = Counter({modality: len(media[role]) for role, modality in _MEDIA_ROLES.items()})
    meant = (
        {"image": "video"} if tags.keys() == {"image"} and +has == {"video": tags["image"]} else {}
    )  # some mark a video so
    if tags and not meant and tags != has:
        modality = next(each for each in has if tags[each] != has[each])
        way_out = f"; if a column has them, name it with columns={{'{modality}s': NAME}}" * (not has[modality])
        raise PromptError(f"it has {tags[modality]} <{modality}> in its text, for {has[modality]} {modality}s{way_out}")
    for message in asking:
        if any(map(_TAG.search, _texts(message))):
            pieces = (piece for text in _texts(message) for piece in enumerate(_TAG.split(text)) if piece[1])
            message["content"] = [{"type": meant.get(piece, piece)} if at % 3 else piece for at, piece in pieces]
    return bool(tags)


def _is_place(part: Any) -> bool:
    is_text = (
        isinstance(part, Mapping) and isinstance(part.get("text"), str) and "text" in str(part.get("type", "text"))
    )
    return not is_text and not isinstance(part, str)


def _texts(message: Mapping[str, Any]) -> list[str]:
    parts = content if isinstance(content := message.get("content"), list) else [content]
    return [text for part in parts if isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str)]
