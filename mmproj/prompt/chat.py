"""One conversation under one template: all of it reaches the text, or it is refused."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from mmproj.errors import PromptError
from mmproj.prompt.parts import is_given
from mmproj.prompt.template import Plain, Rendered, Template

_REASONING: tuple[str, ...] = ("reasoning_content", "thinking", "reasoning")
"""Three names for one thing. A template gets it under all of them."""
_BOOKKEEPING = {"id", "tool_call_id"}
_STAND_IN = re.compile(r"('text': ')?mmproj(\d+)x(\d+)text", re.IGNORECASE)
_CUT_HERE = "mmprojcuthere "


def check_variables(template: Template, variables: Mapping[str, Any]) -> None:
    """A mistyped keyword would otherwise pass for a variable, and do nothing."""
    if unused := [name for name, value in variables.items() if name not in template.variables and is_given(value)]:
        own = ", ".join(sorted(template.variables - {"messages", "add_generation_prompt"})) or "none"
        raise PromptError(
            f"{unused[0]}= would be ignored: it is no keyword of prepare, nor a variable of this chat template, "
            f"which has {own}. Correct it or leave it out; preprocessing options go to load()"
        )


class Chat:
    def __init__(self, template: Template, messages: Plain, variables: Mapping[str, Any]) -> None:
        self._template, self._variables = template, variables
        messages = [self._with_known_keys(message, number) for number, message in enumerate(messages)]
        self.messages = self._in_a_form_that_shows(messages)
        self._check_keys_show()

    def render(self, add_generation_prompt: bool, messages: Plain | None = None) -> Rendered:
        variables = {**self._variables, "add_generation_prompt": add_generation_prompt}
        return self._template.render(self.messages if messages is None else messages, variables)

    def continued(self) -> Rendered:
        """With the last message left open, for the model to go on with."""
        *earlier, last = self.messages
        if (final := max(_texts(last), default=None)) is None:
            raise PromptError("continue_final_message needs a last message with text")
        marked = _with_texts(last, lambda at, text: text + _CUT_HERE * (at == final))
        rendered = self.render(False, [*earlier, marked])
        before, found, after = rendered.text.rpartition(_CUT_HERE.strip())
        if not found:
            raise PromptError("this chat template does not show the end of the last message, so it cannot go on")
        return rendered._replace(text=before if after.startswith(" ") else before.rstrip())  # as the template trims

    def _with_known_keys(self, message: Mapping[str, Any], number: int) -> Mapping[str, Any]:
        given = {key for key, value in message.items() if is_given(value)} - {"role", "content", *_BOOKKEEPING}
        if (reasoning := next((key for key in _REASONING if key in given), None)) is not None:
            message = {**message, **{key: message[reasoning] for key in _REASONING if key not in given}}
            given -= set(_REASONING) if self._template.keys.intersection(_REASONING) else set()
        if unread := given - self._template.keys - ({"name"} if message["role"] == "tool" else set()):
            raise _ignored(number, min(map(str, unread)))
        if message["role"] == "developer" and "developer" not in self._template.keys:  # OpenAI's name for it
            return {**message, "role": "system"}
        return message

    def _check_keys_show(self) -> None:
        """A template can know a key and still pass it over: a name unless it is a tool's, or calls by a user.

        Models are meant to forget their earlier thoughts, so only the last message's have to show.
        """
        doubted: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
        for number, message in enumerate(self.messages):
            role = message["role"]
            keys = [("name",)] * (role != "tool") + [("tool_calls",)] * (role != "assistant")
            for names in keys + [_REASONING] * (number == len(self.messages) - 1):
                if is_given(message.get(names[0])):
                    doubted[role, names].append(number)
        whole = cache(lambda: self.render(False).text)
        for (_, names), numbers in doubted.items():
            bare = list(self.messages)
            for number in numbers:
                bare[number] = {key: value for key, value in bare[number].items() if key not in names}
            try:
                is_ignored = self.render(False, bare).text == whole()
            except PromptError:  # it cannot do without them
                continue
            if is_ignored:
                raise _ignored(numbers[0], names[0])

    def _in_a_form_that_shows(self, messages: Plain) -> Plain:
        """Some templates show only plain strings, and some only lists of parts. They drop the other in silence."""
        everything, refusal = range(len(messages)), None
        try:
            if not (lost := self._lost(messages)):
                return messages
        except PromptError as error:
            lost, refusal = set(), error
        for as_strings, as_parts in ((lost, lost), (everything, ()), ((), everything)):
            changed = [_reformed(m, at in as_strings, at in as_parts) for at, m in enumerate(messages)]
            try:
                if not self._lost(changed):
                    return changed
            except PromptError:
                continue
        role = messages[min(lost, default=0)]["role"]
        raise refusal or PromptError(f"this chat template would drop text of message {min(lost)}, whose role is {role}")

    def _lost(self, messages: Plain) -> set[int]:
        """The messages with text that does not reach the prompt, or only as Python's picture of a list."""
        probes = [_with_texts(m, f"mmproj{number}x{{0}}text".format) for number, m in enumerate(messages)]
        found = _STAND_IN.findall(self.render(False, probes).text)
        shown = {(int(number), int(at)) for quoted, number, at in found if not quoted}
        texts = ((number, at, text) for number, message in enumerate(messages) for at, text in _texts(message).items())
        return {number for number, at, text in texts if text.strip() and (number, at) not in shown}


def _ignored(number: int, key: str) -> PromptError:
    return PromptError(f"message {number} has {key!r}, which this chat template would ignore")


def _texts(message: Mapping[str, Any]) -> dict[int, str]:
    if isinstance(content := message["content"], str):
        return {0: content}
    return {at: part["text"] for at, part in enumerate(content) if part["type"] == "text"}


def _with_texts(message: Mapping[str, Any], change: Callable[[int, str], str]) -> Mapping[str, Any]:
    if isinstance(content := message["content"], str):
        return {**message, "content": change(0, content)}
    texts = _texts(message)
    parts = [part | {"text": change(at, texts[at])} if at in texts else part for at, part in enumerate(content)]
    return {**message, "content": parts}


def _reformed(message: Mapping[str, Any], to_string: bool, to_parts: bool) -> Mapping[str, Any]:
    if isinstance(content := message["content"], str):
        return {**message, "content": [{"type": "text", "text": content}]} if to_parts else message
    texts = _texts(message)
    return {**message, "content": "".join(texts.values())} if to_string and len(texts) == len(content) else message
