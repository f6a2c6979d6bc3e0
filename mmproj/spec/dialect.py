"""How a family writes items into a prompt, and what its LM must be told of them. Builders state it; `prompt` obeys."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mmproj.spec.embedding import Embedding

Speller = Callable[[int], str]
"""From a token's id to its text."""

Layout = Sequence[str | int]
"""Text, and counts of the item's rows, in order."""

LLAVA_TABLES = "language_model.model.embed_tokens", "model.language_model.embed_tokens"
"""The token table's names in the families that are put together as LLaVA is."""


class Slot(NamedTuple):
    """One modality's place in a prompt."""

    token: int
    """The id that stands for each of an item's rows."""
    lay_out: Callable[[Embedding], Layout] = lambda embedding: [len(embedding)]
    marker: str | None = None
    """What the chat template writes for an item, if that is not the token."""
    delimiters: tuple[str, str] = ("", "")
    """What the template writes around the marker. They belong to the item."""
    as_text: bool = False
    """The published template drops this modality, so its marker is passed to it as text."""


class Grids(NamedTuple):
    """For an LM that places tokens by time, row and column."""

    merge: int
    """Patches along a token's side: grids are counted in patches."""
    group: int
    """Frames to a piece."""
    per_second: float | None = None
    """Positions to a second of video. None if each piece takes one."""
    by_piece: bool = False
    """Each piece of a video is placed as a picture of its own."""


@dataclass(frozen=True)
class Handoff:
    """What the LM needs besides the ids."""

    tables: tuple[str, ...]
    """The names that its token table may have."""
    channels: Mapping[str, str] = field(default_factory=dict)
    """For each modality, the input of transformers' model that takes its rows. Audio LMs have none."""
    token_types: str | None = None
    """The argument that marks the media's tokens, if the LM treats them differently."""
    stacked: bool = False
    """It takes rows as [pieces, tokens, width]."""
    grids: Grids | None = None
    scaled: bool = False
    """Text embeddings are multiplied by the root of their width."""
    per_layer: tuple[int, int] | None = None
    """For an LM with a second table that feeds every layer: its width, and the id that media's tokens take."""
    vllm: Literal["media", "prompt_embeds"] | None = None
    """The form in which vLLM takes its embeddings faithfully, if any."""
    sglang: bool = False
    """Whether SGLang passes its precomputed image embeddings by the tower."""


@dataclass(frozen=True)
class Dialect:
    slots: Mapping[str, Slot]
    handoff: Handoff
    template: str | None = None
    """For checkpoints that publish none."""
    rebuilds_gpt2: bool = False
    """transformers replaces the pre-tokenizer of this family's GPT-2 tokenizers with GPT-2's own."""


def clock(seconds: float) -> str:
    return f"{int(seconds // 60):02}:{int(seconds % 60):02}"


def piece_times(film: Embedding, group: int) -> list[float]:
    """The middle of each group of frames."""
    last = len(film.times) - 1
    return [(film.times[at] + film.times[min(at + group - 1, last)]) / 2 for at in range(0, last + 1, group)]
