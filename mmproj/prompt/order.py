"""The order of a conversation's media in its text. Some templates sort tools' results by their calls."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mmproj.errors import PromptError
from mmproj.prompt.chat import Chat
from mmproj.prompt.template import Plain

_MARK = re.compile(r"mmprojmessage(\d+)x")


def as_shown[T](items: Sequence[T], plain: Plain, chat: Chat) -> Sequence[T]:
    """One item for each media part of the plain messages, in the order in which the chat's text has those."""
    listed = ((number, message["content"]) for number, message in enumerate(plain))
    owners = [number for number, parts in listed if isinstance(parts, list) for part in parts if part["type"] != "text"]
    if len(numbers := set(owners)) < 2:
        return items
    marked = [{**m, "content": _marked(m["content"], at)} if at in numbers else m for at, m in enumerate(chat.messages)]
    with suppress(KeyError, PromptError):  # a template that shows no text beside media keeps their order
        places = {int(found[1]): found.start() for found in _MARK.finditer(chat.render(False, marked).text)}
        return [items[at] for at in sorted(range(len(items)), key=lambda at: places[owners[at]])]
    return items


def _marked(content: Any, number: int) -> Any:
    mark = f"mmprojmessage{number}x"
    return mark if isinstance(content, str) else [*content, {"type": "text", "text": mark}]
