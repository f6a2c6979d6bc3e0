"""From plain messages and their embeddings to token ids, with each item laid out where its marker stands."""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np
import torch

from mmproj.checkpoint import Checkpoint
from mmproj.errors import PromptError
from mmproj.prompt.chat import Chat, check_variables
from mmproj.prompt.messages import with_arguments_parsed
from mmproj.prompt.placement import Placed
from mmproj.prompt.template import Plain, Template, compiled, published_template
from mmproj.prompt.values import for_template
from mmproj.prompt.vocabulary import Vocabulary, escaper
from mmproj.spec.dialect import Dialect, Speller, Weave
from mmproj.spec.embedding import Embedding, Piece

Escaper = Callable[[Any], Any]
_WOVEN = "video", "audio"


class _Laid(NamedTuple):
    """An item in the text, where one placeholder stands for each run of its rows."""

    embedding: Embedding
    start: int
    stop: int
    runs: dict[int, int]
    """From each placeholder's place in the text to its count of rows."""
    marker_stop: int
    """Where its marker ended, in the text as the template wrote it."""


class Written(NamedTuple):
    ids: torch.Tensor
    items: tuple[Placed, ...]
    chosen: torch.Tensor
    """Which tokens end within the stretches that were asked about."""


class Writer:
    """Knows one model's tokenizer, template and phrases."""

    def __init__(
        self, checkpoint: Checkpoint, dialect_of: Callable[[Speller], Dialect], modalities: Sequence[str]
    ) -> None:
        self.vocabulary = vocabulary = Vocabulary(checkpoint)
        self.dialect = dialect = dialect_of(vocabulary.spell)
        if dialect.adjust_tokenizer:
            dialect.adjust_tokenizer(vocabulary.tokenizer, vocabulary.settings)
        self._placeholders = {name: each for name, each in dialect.placeholders.items() if name in modalities}
        # A processor may add a placeholder that its tokenizer's file lacks.
        self._spelt = {
            name: vocabulary.tokenizer.id_to_token(each.token) or each.marker or vocabulary.spell(each.token)
            for name, each in self._placeholders.items()
        }
        vocabulary.reserve(self._spelt.values())
        self._markers = {name: each.marker or self._spelt[name] for name, each in self._placeholders.items()}
        self._pattern = re.compile("|".join([*self._woven_pattern(), *map(self._pattern_of, self._placeholders)]))
        self._escape_media = escaper(self._media_marks)
        self._escapers = lru_cache(maxsize=16)(self._escapers_for)
        self._published = published_template(checkpoint) or dialect.template

    @property
    def _media_marks(self) -> set[str]:
        return {*self._markers.values(), *self._spelt.values()}

    def _pattern_of(self, modality: str) -> str:
        before, after = map(re.escape, self._placeholders[modality].delimiters)
        return f"(?:{before})?(?P<{modality}>{re.escape(self._markers[modality])})(?:{after})?"

    def _woven_pattern(self) -> list[str]:
        if self.dialect.weave is None:
            return []
        both = (self._markers[name].join(self._placeholders[name].delimiters) for name in _WOVEN)
        return [f"(?P<woven>{re.escape(''.join(both))})"]

    def template(self, source: str | None, variables: Mapping[str, Any]) -> Template:
        """The caller's template or the model's, once it is known to use these variables."""
        if not (source := source or self._published) or not isinstance(source, str):
            raise PromptError("this checkpoint has no chat template; give one, as text, in chat_template=")
        check_variables(template := compiled(source), variables)
        return template

    def chat(self, messages: Plain, template: Template, variables: Mapping[str, Any], control_tokens: bool) -> Chat:
        """The conversation with all that was typed in it made safe."""
        in_answers, elsewhere = (self._escape_media,) * 2 if control_tokens else self._escapers(template)
        variables = {name: for_template(value, name) for name, value in variables.items()}
        plain = (
            {key: for_template(value, f"the {key!r} of message {number}") for key, value in message.items()}
            for number, message in enumerate(messages)
        )
        parsed = map(with_arguments_parsed, plain, count())  # first, since JSON's own escapes could hide a token
        escaped = [(in_answers if message["role"] == "assistant" else elsewhere)(message) for message in parsed]
        for message in escaped:
            if isinstance(message["content"], list):
                message["content"] = list(map(self._for_template, message["content"]))
        return Chat(
            template, escaped, self.vocabulary.named | elsewhere({"tools": None, "documents": None, **variables})
        )

    def _escapers_for(self, template: Template) -> tuple[Escaper, Escaper]:
        """For the assistant's text, and for all other.

        A model's own tags, such as those for boxes, keep their meaning. No text may hold a token that frames a turn,
        a text or an item. Those for thoughts and tool calls, which the template knows too, are the assistant's alone.
        """
        vocabulary, templates = self.vocabulary, [template, *map(compiled, filter(None, [self._published]))]
        turns = [self._empty_turns(each) or each.source for each in templates]
        framing = "\0".join([*turns, *self._sample_phrases(), *vocabulary.reserved])
        known = "\0".join([framing, *(each.source for each in templates), *vocabulary.named.values()])

        def escaper_for(text: str) -> Escaper:
            specials = (token for token in vocabulary.specials if token in text or not vocabulary.has_own_tags)
            return escaper([*self._media_marks, *specials])

        return escaper_for(framing), escaper_for(known)

    def _empty_turns(self, template: Template) -> str:
        """What a template writes around the turns of each role that it takes."""
        text = ""
        for roles in (["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool", "user"]):
            with suppress(PromptError):
                messages = [{"role": role, "content": "-"} for role in roles]
                text += Chat(template, messages, self.vocabulary.named).render(False).text
        return text

    def _sample_phrases(self) -> list[str]:
        """The text around an item of each modality, with more tiles than any model cuts."""
        pieces = (*[Piece("tile", 1, 1)] * 32**2, Piece("whole", 2, 2))
        item = Embedding(torch.empty(0, 0), "image", (2, 1, 1), (32, 32), (0.0,) * 8, 2.0, pieces=pieces)
        phrases = ((*each.delimiters, each.label(0), *each.phrase(item)) for each in self.dialect.placeholders.values())
        return [part for phrase in phrases for part in phrase if isinstance(part, str)]

    def _for_template(self, part: dict[str, str]) -> dict[str, str]:
        kind = part["type"]
        if kind == "text":
            return part
        # Some templates look at a part's type, and some at its keys.
        return (
            {"type": "text", "text": self._markers[kind]}
            if self._placeholders[kind].as_text
            else {"type": kind, kind: ""}
        )

    def write(self, rendered: str, embeddings: Sequence[Embedding], stretches: Sequence[range] = ()) -> Written:
        """Only the embeddings' layouts are read, and not their values."""
        text, laid = self._lay_out(rendered, embeddings)
        encoding = self.vocabulary.encode(text)
        ids, repeats = np.array(encoding.ids, np.int64), np.ones(len(encoding), np.int64)
        # An added first or last token has no place of its own.
        places = np.maximum.accumulate(np.array([stop - 1 for _, stop in encoding.offsets], np.int64))
        for item in laid:
            for place, rows in item.runs.items():
                at = np.searchsorted(places, place)
                ids[at], repeats[at] = self._placeholders[item.embedding.modality].token, rows
        first = [0, *accumulate(repeats.tolist())]

        def placed(item: _Laid) -> Placed:
            runs = tuple(range(first[at], first[at + 1]) for at in np.searchsorted(places, list(item.runs)))
            start, last = np.searchsorted(places, [item.start, item.stop - 1]).tolist()
            return Placed(item.embedding, runs, range(first[start], first[min(last + 1, len(ids))]))

        def token_at(place: int) -> int:
            before = bisect_right(laid, place, key=lambda item: item.marker_stop)
            return int(
                np.searchsorted(places, place + (before and laid[before - 1].stop - laid[before - 1].marker_stop))
            )

        chosen = np.zeros(len(ids), bool)
        for stretch in stretches:
            chosen[token_at(stretch.start) : token_at(stretch.stop)] = True
        expanded, chosen_rows = (torch.from_numpy(each.repeat(repeats)) for each in (ids, chosen))
        return Written(expanded, tuple(map(placed, laid)), chosen_rows)

    def _lay_out(self, rendered: str, embeddings: Sequence[Embedding]) -> tuple[str, list[_Laid]]:
        waiting = {
            name: list(enumerate(each for each in embeddings if each.modality == name)) for name in self._placeholders
        }
        marks = list(self._pattern.finditer(rendered))
        names = [_WOVEN if mark.lastgroup == "woven" else (str(mark.lastgroup),) for mark in marks]
        for name, given in waiting.items():
            if (found := sum(name in each for each in names)) != len(given):
                raise PromptError(f"the chat template places {found} of the messages' {len(given)} {name} parts")
        text, laid, done = "", [], 0
        for mark, own in zip(marks, names, strict=True):
            items, (first, last) = [waiting[name].pop(0) for name in own], mark.span(str(mark.lastgroup))
            start, runs = len(text) + mark.start() - done, {name: dict[int, int]() for name in own}
            text += rendered[done:first]
            for part in self._phrase(items):
                if not isinstance(part, str):
                    runs[part[0]][len(text)] = part[1]
                text += part if isinstance(part, str) else self._spelt[part[0]]
            text, done = text + rendered[last : mark.end()], mark.end()
            laid += [_Laid(each, start, len(text), runs[each.modality], done) for _, each in items]
        return text + rendered[done:], laid

    def _phrase(self, items: Sequence[tuple[int, Embedding]]) -> Weave:
        """For one item with its number among its kind, or for a video and its sound."""
        (number, item), *sound = items
        if self.dialect.weave is not None and item.modality == "video":
            if not sound:
                raise PromptError("with use_audio_in_video, each video needs its sound as the very next part")
            return self.dialect.weave(item, sound[0][1])
        own = self._placeholders[item.modality]
        return [
            own.label(number),
            *(part if isinstance(part, str) else (item.modality, part) for part in own.phrase(item)),
        ]
