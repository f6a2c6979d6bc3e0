"""Which stretches of a rendered conversation the assistant wrote, and so has to learn."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from mmproj.errors import PromptError
from mmproj.prompt.chat import Chat
from mmproj.prompt.template import Plain, Rendered

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


@dataclass(frozen=True)
class Answers:
    chat: Chat
    stops: Collection[str]
    """The tokens at which generating stops."""
    tool_results: re.Pattern[str]
    """What finds them within an assistant's turn."""

    def with_last_stop(self, whole: Rendered) -> Rendered:
        """Some models stop at the token that opens the next turn. A last answer has none, and would not teach it."""
        messages = self.chat.messages
        if whole.generated or messages[-1]["role"] != "assistant" or not (last := whole.turns.get(len(messages) - 1)):
            return whole
        if self._stops_within(whole.text[last.start :]):
            return whole
        reply = {"role": "tool" if messages[-1].get("tool_calls") else "user", "content": "-"}
        with suppress(KeyError, PromptError):
            longer = self.chat.render(False, [*messages, reply])
            return whole._replace(text=whole.text + self._stop_at(longer.text, longer.turns[len(messages)].start))
        return whole

    def within(self, whole: Rendered, ends_with_last_turn: bool, unlearnt: Collection[int]) -> list[range]:
        """The assistant's turns with the token that ends each, less what the generation prompt and the tools supply."""
        roles = [message["role"] for message in self.chat.messages]
        if unknown := next((role for role in roles if role not in _ROLES), None):
            raise PromptError(f'the role {unknown!r} would get no labels; use "assistant", "user" or "system"')
        numbers = [number for number, role in enumerate(roles) if number and role == "assistant"]
        if whole.generated and unlearnt:
            if len(whole.generated) != len(numbers):
                raise PromptError("this chat template marks its answers in a way that cannot leave some turns out")
            return [each for each, number in zip(whole.generated, numbers, strict=True) if number not in unlearnt]
        if whole.generated or not numbers:
            return whole.generated
        opening, stretches = self._opening(self.chat.messages[: numbers[0]]), list[range]()
        for number in (number for number in numbers if number not in unlearnt):
            start, stop = self._turn(whole, number)
            shared = _common_start(opening, whole.text[start : start + len(opening)])
            # The opening gets no label. If this turn differs from it in the middle of a word, that word gets one.
            shared = shared if shared == opening else re.sub(r"[^\s>]*\Z", "", shared)
            if ends_with_last_turn and number == len(roles) - 1 and not self._stops_within(whole.text[start:stop]):
                stop = len(whole.text)  # its end is written after the loop over the messages
            stop += len(self._stop_at(whole.text, stop))
            stretches += self._around_results(whole.text, start + len(shared), stop)
        return stretches

    def _opening(self, question: Plain) -> str:
        """The generation prompt."""
        asked = self.chat.render(True, question)
        if len(question) - 1 in asked.turns:
            return asked.text[asked.turns[len(question) - 1].stop :]
        return asked.text.removeprefix(self.chat.render(False, question).text)

    def _turn(self, whole: Rendered, number: int) -> tuple[int, int]:
        messages = self.chat.messages
        if own := whole.turns.get(number):
            is_alone = number + 1 in whole.turns or number + 1 == len(messages)
            if is_alone or self.tool_results.search(whole.text, own.start, own.stop):
                return own.start, own.stop
        # No loop gave this message a stretch of its own. So its history is rendered, which takes longer.
        before, through = (self.chat.render(False, messages[:count]).text for count in (number, number + 1))
        if not whole.text.startswith(through):
            raise PromptError("this chat template rewrites earlier turns, so its answers cannot be told apart")
        return len(_common_start(before, through)), len(through)

    def _around_results(self, text: str, start: int, stop: int) -> Iterator[range]:
        for results in self.tool_results.finditer(text, start, stop):
            yield range(start, results.start())
            start = results.end()
        yield range(start, stop)

    def _stops_within(self, text: str) -> bool:
        return any(stop in text for stop in self.stops)

    def _stop_at(self, text: str, place: int) -> str:
        return next((stop for stop in self.stops if text.startswith(stop, place)), "")


def _common_start(a: str, b: str) -> str:
    return a[: sum(takewhile(bool, map(str.__eq__, a, b)))]
