"""One conversation under one template: all of it reaches the text, or it is refused. And where its answers lie."""

import re
from collections.abc import Callable, Collection, Mapping
from itertools import takewhile
from typing import Any

from mmproj.errors import PromptError
from mmproj.prompt.parts import is_given
from mmproj.prompt.template import Plain, Rendered, Template

_REASONING = ("reasoning_content", "thinking", "reasoning")
"""Three names for one thing. A template gets it under all of them."""
_BOOKKEEPING = {"id", "tool_call_id"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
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
        self._messages = self._in_a_form_that_shows(messages)

    def render(self, add_generation_prompt: bool, messages: Plain | None = None) -> Rendered:
        variables = {**self._variables, "add_generation_prompt": add_generation_prompt}
        return self._template.render(self._messages if messages is None else messages, variables)

    def continued(self) -> Rendered:
        """With the last message left open, for the model to go on with."""
        *earlier, last = self._messages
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
            raise PromptError(f"message {number} has {min(map(str, unread))!r}, which this chat template would ignore")
        return message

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

    def answers(self, whole: Rendered, ends_with_last_turn: bool, unlearnt: Collection[int] = ()) -> list[range]:
        """The stretches of the text that the assistant wrote: its turns, less what the generation prompt supplies."""
        roles = [message["role"] for message in self._messages]
        if unknown := next((role for role in roles if role not in _ROLES), None):
            raise PromptError(f'the role {unknown!r} would get no labels; use "assistant", "user" or "system"')
        numbers = [number for number, role in enumerate(roles) if number and role == "assistant"]
        if whole.generated and unlearnt:
            if len(whole.generated) != len(numbers):
                raise PromptError("this chat template marks its answers in a way that cannot leave some turns out")
            return [each for each, number in zip(whole.generated, numbers, strict=True) if number not in unlearnt]
        if whole.generated or not numbers:
            return whole.generated
        opening, stretches = self._opening(self._messages[: numbers[0]]), []
        for number in (number for number in numbers if number not in unlearnt):
            start, stop = self._turn(whole, number)
            shared = _common_start(opening, whole.text[start : start + len(opening)])
            # The opening gets no label. If this turn differs from it in the middle of a word, that word gets one.
            shared = shared if shared == opening else re.sub(r"[^\s>]*\Z", "", shared)
            is_last = ends_with_last_turn and number == len(roles) - 1
            stretches.append(range(start + len(shared), len(whole.text) if is_last else stop))
        return stretches

    def _opening(self, question: Plain) -> str:
        """The generation prompt."""
        asked = self.render(True, question)
        if len(question) - 1 in asked.turns:
            return asked.text[asked.turns[len(question) - 1].stop :]
        return asked.text.removeprefix(self.render(False, question).text)

    def _turn(self, whole: Rendered, number: int) -> tuple[int, int]:
        if number in whole.turns and (number + 1 in whole.turns or number + 1 == len(self._messages)):
            return whole.turns[number].start, whole.turns[number].stop
        # No loop gave this message a stretch of its own. So its history is rendered, which takes longer.
        before, through = (self.render(False, self._messages[:count]).text for count in (number, number + 1))
        if not whole.text.startswith(through):
            raise PromptError("this chat template rewrites earlier turns, so its answers cannot be told apart")
        return len(_common_start(before, through)), len(through)


def _common_start(a: str, b: str) -> str:
    return a[: sum(takewhile(bool, map(str.__eq__, a, b)))]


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
