"""From plain messages and their embeddings to token ids, with each item laid out where its marker stands."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from mmproj.checkpoint import Checkpoint
from mmproj.dialect import Dialect, Speller
from mmproj.embedding import Embedding
from mmproj.errors import PromptError
from mmproj.prompt.prompt import Placed
from mmproj.prompt.template import compiled, published_template
from mmproj.prompt.vocabulary import Vocabulary, escaper

Plain = Sequence[Mapping[str, Any]]


class _Laid(NamedTuple):
    """An item in the text, where one placeholder stands for each run of its rows."""

    embedding: Embedding
    start: int
    stop: int
    runs: dict[int, int]
    """From each placeholder's place in the text to its count of rows."""


class Written(NamedTuple):
    ids: torch.Tensor
    items: tuple[Placed, ...]
    places: np.ndarray
    """Where in the text each token has its last character."""


class Writer:
    def __init__(
        self, checkpoint: Checkpoint, dialect_of: Callable[[Speller], Dialect], modalities: Sequence[str]
    ) -> None:
        self.vocabulary = vocabulary = Vocabulary(checkpoint)
        self.dialect = dialect = dialect_of(vocabulary.spell)
        if dialect.rebuilds_gpt2:
            vocabulary.rebuild_gpt2()
        self._slots = {name: slot for name, slot in dialect.slots.items() if name in modalities}
        # A processor may add a placeholder that its tokenizer's file lacks.
        self._placeholders = {
            name: vocabulary.tokenizer.id_to_token(slot.token) or slot.marker or vocabulary.spell(slot.token)
            for name, slot in self._slots.items()
        }
        vocabulary.reserve(self._placeholders.values())
        self._markers = {name: slot.marker or self._placeholders[name] for name, slot in self._slots.items()}
        self._pattern = re.compile("|".join(map(self._pattern_of, self._slots)))
        media = [*self._markers.values(), *self._placeholders.values()]
        self._escapers = {True: escaper(media), False: escaper([*media, *vocabulary.specials])}
        self._template = published_template(checkpoint) or dialect.template
        self._render = compiled(self._template) if self._template else None

    def _pattern_of(self, modality: str) -> str:
        before, after = map(re.escape, self._slots[modality].delimiters)
        return f"(?:{before})?(?P<{modality}>{re.escape(self._markers[modality])})(?:{after})?"

    def render(self, messages: Plain, control_tokens: bool, chat_template: str | None, **variables: Any) -> str:
        if (render := compiled(chat_template) if chat_template else self._render) is None:
            raise PromptError("this checkpoint has no chat template; give one as chat_template=")
        given = self._escapers[control_tokens]({"tools": None, "documents": None, **variables, "messages": messages})
        for message in given["messages"]:
            if isinstance(message["content"], list):
                message["content"] = list(map(self._for_template, message["content"]))
        return render(**self.vocabulary.named | given)

    def _for_template(self, part: dict[str, str]) -> dict[str, str]:
        kind = part["type"]
        if kind == "text":
            return part
        # Some templates look at a part's type, and some at its keys.
        return {"type": "text", "text": self._markers[kind]} if self._slots[kind].as_text else {"type": kind, kind: ""}

    def write(self, rendered: str, embeddings: Sequence[Embedding], expand: bool = True) -> Written:
        """Without `expand`, the markers are left as the template wrote them."""
        text, laid = self._lay_out(rendered, embeddings) if expand else (rendered, [])
        encoding = self.vocabulary.encode(text)
        ids, repeats = np.array(encoding.ids, np.int64), np.ones(len(encoding), np.int64)
        # An added first or last token has no place of its own.
        places = np.maximum.accumulate(np.array([stop - 1 for _, stop in encoding.offsets], np.int64))
        for item in laid:
            for place, rows in item.runs.items():
                at = np.searchsorted(places, place)
                ids[at], repeats[at] = self._slots[item.embedding.modality].token, rows
        first = [0, *accumulate(repeats.tolist())]

        def placed(item: _Laid) -> Placed:
            runs = tuple(range(first[at], first[at + 1]) for at in np.searchsorted(places, list(item.runs)))
            start, last = np.searchsorted(places, [item.start, item.stop - 1]).tolist()
            return Placed(item.embedding, runs, range(first[start], first[min(last + 1, len(ids))]))

        return Written(torch.from_numpy(ids.repeat(repeats)), tuple(map(placed, laid)), places.repeat(repeats))

    def _lay_out(self, rendered: str, embeddings: Sequence[Embedding]) -> tuple[str, list[_Laid]]:
        waiting = {name: [each for each in embeddings if each.modality == name] for name in self._slots}
        marks = list(self._pattern.finditer(rendered))
        for name, given in waiting.items():
            if (found := sum(mark.lastgroup == name for mark in marks)) != len(given):
                raise PromptError(f"the chat template places {found} of the messages' {len(given)} {name} parts")
        text, laid, done = "", [], 0
        for mark in marks:
            name, runs = str(mark.lastgroup), {}
            embedding, start = waiting[name].pop(0), len(text) + mark.start() - done
            text += rendered[done : mark.start(name)]
            for part in self._slots[name].lay_out(embedding):
                if isinstance(part, int):
                    runs[len(text)] = part
                text += part if isinstance(part, str) else self._placeholders[name]
            text, done = text + rendered[mark.end(name) : mark.end()], mark.end()
            laid.append(_Laid(embedding, start, len(text), runs))
        return text + rendered[done:], laid

    def answers(self, messages: Plain, embeddings: Sequence[Embedding], **how: Any) -> list[range]:
        """The stretches of the laid-out text that the assistant wrote, found by rendering each turn's history."""

        def text_of(count: int, add_generation_prompt: bool) -> str:
            parts = (part for m in messages[:count] if isinstance(m["content"], list) for part in m["content"])
            shown = embeddings[: sum(part["type"] != "text" for part in parts)]
            rendered = self.render(messages[:count], add_generation_prompt=add_generation_prompt, **how)
            return self._lay_out(rendered, shown)[0]

        whole, stretches = text_of(len(messages), False), []
        for number in (at for at, message in enumerate(messages) if at and message["role"] == "assistant"):
            if not whole.startswith(through := text_of(number + 1, False)):
                raise PromptError("this chat template rewrites earlier turns, so its answers cannot be told apart")
            asked = sum(1 for _ in takewhile(bool, map(operator.eq, text_of(number, True), through)))
            stretches.append(range(asked, len(through)))
        return stretches
