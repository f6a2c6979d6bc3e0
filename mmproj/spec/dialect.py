"""How a family writes items into a prompt. Builders state it, and `prompt` obeys."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenizers import Tokenizer, processors

from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Rule, rule
from mmproj.spec.handoff import Handoff

Speller = Callable[[int], str]
"""From a token's id to its text."""

Phrase = Sequence[str | int]
"""How one item reads in a prompt: text, and counts of the item's rows, in order."""

Weave = Sequence[str | tuple[Modality, int]]
"""The same for a video together with its sound, so each count says whose rows it is of."""

_ROWS = rule("rows")


class Placeholder(NamedTuple):
    """One modality's place in a prompt."""

    token: int
    """The id that stands for each of an item's rows."""
    phrase: Callable[[Embedding], Phrase] = lambda embedding: [len(embedding)]
    marker: str | None = None
    """What the chat template writes for an item, if that is not the token."""
    delimiters: tuple[str, str] = ("", "")
    """What the template writes around the marker. They belong to the item."""
    as_text: bool = False
    """The published template drops this modality, so its marker is passed to it as text."""
    label: Callable[[int], str] = lambda number: ""
    """What stands before the phrase, from the item's number among the prompt's items of its modality."""
    rule: Rule = _ROWS
    """That of the phrase and the label."""


@dataclass(frozen=True)
class Dialect:
    """All that prompts need to know of a family."""

    placeholders: Mapping[str, Placeholder]
    handoff: Handoff
    template: str | None = None
    """For checkpoints that publish none."""
    adjust_tokenizer: Callable[[Any, Mapping[str, Any]], None] | None = None
    """Given the tokenizer and its settings, changes it as transformers does for this family."""
    weave: Callable[[Embedding, Embedding], Weave] | None = None
    """If each video is followed by its sound: how the two read together, with their delimiters."""
    tool_results: re.Pattern[str] = re.compile("(?!)")
    """If the template writes them within the assistant's turn: what finds them there, so that they get no labels."""


def add_nothing(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """The `adjust_tokenizer` of a family whose processor leaves the first token to the template."""
    tokenizer.post_processor = processors.Sequence([])


def clock(seconds: float) -> str:
    """Minutes and seconds, as in 01:05."""
    return f"{int(seconds // 60):02}:{int(seconds % 60):02}"
